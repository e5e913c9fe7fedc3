"""What the readers of other tools' checkpoints have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, NamedTuple, Self

import torch
from torch import Tensor

from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import Entries, key_of
from hemibit.recipes import Recipe

E4M3: Final = torch.float8_e4m3fn
FLOATS: Final = (torch.float32, torch.float16, torch.bfloat16)
INPUT_SCALES: Final = ("input_scale", "activation_scale", "input_global_scale", "input_zero_point")
"""Fixed scales for a layer's input, which no recipe uses."""
EVERY_LAYER: Final = ".*"


class Stored(NamedTuple):
    """What one of a layer's tensors must be. A message names the first shape and the first dtype."""

    dtypes: Sequence[torch.dtype]
    shapes: Sequence[tuple[int, ...]]
    required: bool = True


@dataclass(frozen=True)
class Scheme(ABC):
    """How another tool stores one layer."""

    recipe: Recipe
    """What the layer runs as."""
    is_exact: ClassVar[bool] = True
    """Whether the recipe can hold the stored values. If not, `entries` gives a dense `weight`."""

    @abstractmethod
    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        """The tensors of an [n, k] weight, by their keys within the layer. The first holds its codes."""

    @abstractmethod
    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        """N and K of a layer that has every required tensor, and whose codes are a matrix."""

    @abstractmethod
    def entries(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Entries:
        """Tensors that have passed `check`, as the recipe stores them. Nothing is rounded."""

    def for_scales(self, parts: Mapping[str, StoredTensor]) -> Self:
        """The scheme whose recipe has room for these tensors' scales."""
        return self

    def for_float32_model(self) -> Self:
        """The same, for a reader that must choose before it has seen the tensors."""
        return self

    def check(self, tensors: Mapping[str, Tensor | StoredTensor], n: int, k: int, name: str = "") -> None:
        for key, wanted in self.tensors(n, k).items():
            found = tensors.get(key)
            if found is not None and (found.dtype not in wanted.dtypes or found.shape not in wanted.shapes):
                kind = "floats" if wanted.dtypes[0] in FLOATS else wanted.dtypes[0]
                raise ValueError(
                    f"{key_of(name, key)} must be {list(wanted.shapes[0])} {kind}, "
                    f"got {found.dtype} {list(found.shape)}"
                )


@dataclass(frozen=True)
class Settings:
    """What a `quantization_config` says of a model's linear layers."""

    rules: Sequence[tuple[str, Scheme | None]]
    """The first regular expression that matches the start of a layer's name decides. None leaves it dense."""
    has_head: bool = False
    """Whether the rules cover the output head. If not, it is dense."""
    notes: Sequence[str] = ()
    """How hemibit runs the model differently, as the ends of sentences about the checkpoint."""

    def __post_init__(self) -> None:
        for pattern, _ in self.rules:
            re.compile(pattern)

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme is not None))

    def scheme_of(self, name: str) -> Scheme | None:
        return next((scheme for pattern, scheme in self.rules if re.match(pattern, name)), None)


def dense_rules(names: Iterable[str] | None) -> list[tuple[str, None]]:
    """For a list that may give a layer's parent, or only the end of its name, and may have wildcards."""
    patterns = (re.escape(name).replace(r"\*", ".*") for name in names or ())
    return [(rf"(.*\.)?{pattern}(\.|\Z)", None) for pattern in patterns]


def choice(settings: Mapping[str, Any], key: str, *known: Any) -> Any:
    """A setting that must have one of the known values. The first is its default."""
    value = known[0] if settings.get(key) is None else settings[key]
    if value not in known:
        raise ValueError(f"hemibit reads {key} = {' or '.join(map(repr, known))}, got {value!r}")
    return value


def refuse_unknown(settings: Mapping[str, Any], known: Collection[str]) -> None:
    """A setting that is turned on, and whose meaning is unknown, may change what the tensors stand for."""
    for key, value in settings.items():
        if value and key not in known:
            raise ValueError(f"hemibit does not know the setting {key} = {value!r}")


def in_16_bits(activations: str) -> str:
    return f"quantizes activations to {activations}, which hemibit leaves in the model's own dtype"


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
