"""The libraries that the `peers` suite times.

A peer is a row in `PEERS` and a module that is an `Adapter`. None of them is a dependency.
"""

from collections.abc import Callable
from typing import Final, NamedTuple, Protocol

import torch
from torch import Tensor

from hemibit.recipes import Recipe


class Peer(NamedTuple):
    name: str
    """What it is imported as."""
    distribution: str
    adapter: str


PEERS: Final = {
    "humming": Peer("humming", "humming-kernels", "hemibit.bench.adapters.humming"),
    "torchao": Peer("torchao", "torchao", "hemibit.bench.adapters.torchao"),
}


class Adapter(Protocol):
    """Importing one, and `obstacle`, must work without its library."""

    def obstacle(self, recipe: Recipe, device: torch.device) -> str | None:
        """Why the library has no layer to set beside this recipe's, if it has none."""

    def build(self, weight: Tensor, recipe: Recipe) -> object:
        """The library's layer for an [N, K] weight, in memory of its own."""

    def rounded(self, rows: Tensor, recipe: Recipe) -> Tensor:
        """The values that such a layer holds for these rows of a weight."""

    def settings(self, layer: object, recipe: Recipe, m: int) -> dict[str, Callable[..., Tensor]]:
        """The ways worth trying to run `m` tokens: functions of the input and of any layer like this one."""
