"""The forms in which a checkpoint can hold one linear layer, and how each becomes the tensors of a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hemibit import sparse
from hemibit.checkpoint.foreign import bitmask
from hemibit.checkpoint.foreign.integers import Integers
from hemibit.checkpoint.foreign.scheme import INPUT_SCALES, Scheme
from hemibit.nn.serialization import Entries, entries_of, format_entry, from_entries, stored_parts, to_entries
from hemibit.nn.slicing import step_of
from hemibit.nn.weight import QuantizedWeight
from hemibit.ops.native import FLOAT_DTYPES
from hemibit.recipes import FP8, Recipe, SixBit, SparseFP8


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

    @property
    def is_by_row(self) -> bool:
        """Whether a rank can take its rows from each tensor as that arrives. If not, it converts them all."""
        return True

    @abstractmethod
    def tensors(self) -> tuple[Key, ...]: ...

    @abstractmethod
    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        """Checks the tensors of [N, K] whole rows, and returns them as the recipe stores them."""

    def check_optional(self, key: str, tensor: Tensor) -> None:
        """Checks a tensor that `entries` can do without, and that may arrive after it."""
        return


@dataclass(frozen=True)
class Dense(Form):
    """A weight that is quantized, if at all, as it arrives."""

    @property
    def is_by_row(self) -> bool:
        # Every rank must choose the same format for 6bit, so each judges by all rows.
        return self.recipe is None or (
            self.recipe.format.is_row_scaled and not isinstance(self.recipe, SixBit)
        )

    def tensors(self) -> tuple[Key, ...]:
        return (Key("weight"),)

    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        weight = self.checked(tensors, shape)
        if self.recipe is None:
            return {"weight": weight}
        return to_entries(QuantizedWeight.encode(weight, self.recipe)[0], self.recipe, shape)

    def checked(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Tensor:
        weight = tensors["weight"]
        if weight.dtype not in FLOAT_DTYPES or weight.shape != shape:
            raise ValueError(
                f"weight must be dense, with {shape[1]} columns, got {weight.dtype} {list(weight.shape)}; "
                "a checkpoint that is quantized already takes no recipe"
            )
        if self.recipe is not None:
            QuantizedWeight.check("the weight", weight, self.recipe)
        return weight


@dataclass(frozen=True)
class Codes(Form):
    """A layer of a hemibit checkpoint."""

    recipe: Recipe

    @property
    def is_by_row(self) -> bool:
        return step_of(self.recipe, 0) == 1

    def tensors(self) -> tuple[Key, ...]:
        parts = stored_parts(self.recipe, (0, 0)).items()
        return tuple(
            Key(name, self.is_by_row and part.split_axes[0] == 0, part.required) for name, part in parts
        )

    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        return to_entries(from_entries(tensors, self.recipe, shape), self.recipe, shape)


@dataclass(frozen=True)
class Foreign(Form):
    """A layer as another tool stores it. Nothing is rounded again."""

    recipe: Recipe
    scheme: Scheme

    @property
    def is_by_row(self) -> bool:
        return False

    def tensors(self) -> tuple[Key, ...]:
        stored = {key: each.required for key, each in self.scheme.tensors(0, 0).items()}
        return tuple(
            Key(key, False, required)
            for key, required in (stored | dict.fromkeys(INPUT_SCALES, False)).items()
        )

    def entries(self, tensors: Mapping[str, Tensor], shape: tuple[int, int]) -> Entries:
        self.scheme.check(tensors, *shape)
        entries = self.scheme.entries(tensors, *shape)
        return entries | format_entry(self.recipe, entries["weight"].device)

    def check_optional(self, key: str, tensor: Tensor) -> None:
        if key == "g_idx" and isinstance(self.scheme, Integers):
            self.scheme.order(tensor)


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
