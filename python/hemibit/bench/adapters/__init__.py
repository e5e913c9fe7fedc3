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
    """The name of its Python package."""
    distribution: str
    adapter: str


PEERS: Final = {
    "humming": Peer("humming", "humming-kernels", "hemibit.bench.adapters.humming"),
    "torchao": Peer("torchao", "torchao", "hemibit.bench.adapters.torchao"),
}


class Adapter(Protocol):
    """An adapter must import, and its `obstacle` must run, even if its library is not installed."""

    def obstacle(self, recipe: Recipe, device: torch.device) -> str | None:
        """The reason that the library cannot be compared under this recipe, or None if it can."""

    def build(self, weight: Tensor, recipe: Recipe) -> object:
        """The library's layer for an [N, K] weight, in memory of its own."""

    def rounded(self, rows: Tensor, recipe: Recipe) -> Tensor:
        """The values that such a layer holds for these rows of a weight."""

    def settings(self, layer: object, recipe: Recipe, m: int) -> dict[str, Callable[..., Tensor]]:
        """The ways to run `m` tokens that are worth timing. Each is a function of the input and a layer."""
