"""The forms in which a checkpoint can hold one linear layer, and how each becomes the tensors of a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hemibit import sparse
from hemibit.checkpoint import bitmask
from hemibit.nn.serialization import Entries, entries_of, from_entries, stored_parts, to_entries
from hemibit.nn.weight import QuantizedWeight
from hemibit.ops.native import FLOAT_DTYPES
from hemibit.recipes import FP8, Recipe, SparseFP8


@dataclass(frozen=True)
class Key:
    """One of a stored layer's tensors."""

    name: str
    by_row: bool = True
    """Whether its first axis has an entry for each output."""
    required: bool = True
    may_be_scalar: bool = False
    """Whether one value may stand for all rows."""


@dataclass(frozen=True)
class Form(ABC):
    recipe: Recipe | None
    """What the layer runs as. With None it stays dense."""

    @abstractmethod
    def tensors(self) -> tuple[Key, ...]: ...

    @abstractmethod
    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        """Checks the tensors of [N, K] whole rows, and returns them as the recipe stores them."""


@dataclass(frozen=True)
class Dense(Form):
    """A weight that is quantized, if at all, as it arrives."""

    def tensors(self) -> tuple[Key, ...]:
        return (Key("weight"),)

    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        weight = tensors["weight"]
        if weight.dtype not in FLOAT_DTYPES or weight.shape != shape:
            raise ValueError(
                f"weight must be dense, with {shape[1]} columns, got {weight.dtype} {list(weight.shape)}; "
                "a checkpoint that is quantized already takes no recipe"
            )
        if self.recipe is None:
            return {"weight": weight}
        QuantizedWeight.check("the weight", weight, self.recipe)
        return to_entries(QuantizedWeight.encode(weight, self.recipe)[0], self.recipe, shape)


@dataclass(frozen=True)
class Codes(Form):
    """A layer of a hemibit checkpoint."""

    recipe: Recipe

    def tensors(self) -> tuple[Key, ...]:
        parts = stored_parts(self.recipe, (0, 0)).items()
        return tuple(Key(name, part.split_axes[0] == 0, part.required) for name, part in parts)

    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        return to_entries(from_entries(tensors, self.recipe, shape), self.recipe, shape)


@dataclass(frozen=True)
class ForeignFP8(Form):
    """Another tool's e4m3 codes, with a scale for each row or one for all. Nothing is rounded again."""

    recipe: Recipe
    bitmasked: bool = False

    def tensors(self) -> tuple[Key, ...]:
        masked = Key("compressed"), Key("bitmask"), Key("shape", by_row=False, required=False)
        return (
            *(masked if self.bitmasked else (Key("weight"),)),
            Key("weight_scale", may_be_scalar=True),
            # The kernels compute a scale for each token in place of this fixed one.
            Key("input_scale", by_row=False, required=False),
        )

    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        codes = self._decompress(tensors, shape[1]) if self.bitmasked else tensors["weight"]
        rows, scale = from_entries({"weight": codes, "weight_scale": tensors["weight_scale"]}, FP8(), shape)
        if isinstance(self.recipe, SparseFP8):
            return entries_of(sparse.weight_from(rows.view(torch.float8_e4m3fn), scale, self.recipe))
        return to_entries((rows, scale), self.recipe, shape)

    @staticmethod
    def _decompress(tensors: Mapping[str, Tensor], k: int) -> Tensor:
        values, mask = tensors["compressed"], tensors["bitmask"]
        if values.shape[1:] != (k // 2,) or mask.shape[1:] != (-(-k // 8),) or mask.dtype != torch.uint8:
            raise ValueError(
                f"compressed must have {k // 2} columns and bitmask {-(-k // 8)} bytes a row, "
                f"got {list(values.shape)} and {mask.dtype} {list(mask.shape)}"
            )
        return bitmask.decompress(values, mask, "bitmask")
