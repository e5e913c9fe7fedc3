"""e4m3 weights with scales for rows or blocks, and the method `fp8` of transformers, vLLM and DeepSeek."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import torch
from torch import Tensor

from hemibit.checkpoint.foreign.scheme import (
    E4M3,
    EVERY_LAYER,
    FLOATS,
    Scheme,
    Settings,
    Stored,
    ceil_div,
    choice,
    dense_rules,
)
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import Entries
from hemibit.recipes import FP8, BlockFP8

SCALE_KEYS: Final = ("weight_scale", "weight_scale_inv")  # despite its name, the second is a factor too
_SCALE_DTYPES: Final = (*FLOATS, torch.float64, torch.float8_e8m0fnu, torch.uint8)


@dataclass(frozen=True)
class Rows(Scheme):
    """A scale for each row, or one for all."""

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        return {
            "weight": Stored([E4M3], [(n, k)]),
            "weight_scale": Stored(_SCALE_DTYPES, [(n, 1), (n,), (1,), ()]),
        }

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        if (codes := parts["weight"]).dtype != E4M3:
            raise ValueError(f"{codes.name} has a scale, so it must be an e4m3 matrix; got {codes.dtype}")
        return codes.shape[0], codes.shape[1]

    def entries(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Entries:
        return {
            "weight": tensors["weight"],
            "weight_scale": _widen(tensors["weight_scale"]).flatten().expand(n),
        }


@dataclass(frozen=True)
class Blocks(Scheme):
    block: tuple[int, int]
    scale_key: str

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        grid = ceil_div(n, self.block[0]), ceil_div(k, self.block[1])
        return {"weight": Stored([E4M3], [(n, k)]), self.scale_key: Stored(_SCALE_DTYPES, [grid])}

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        return Rows(self.recipe).shape(parts)

    def entries(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Entries:
        return {"weight": tensors["weight"], "weight_scale": _widen(tensors[self.scale_key])}


@dataclass(frozen=True)
class OtherBlocks(Blocks):
    """Blocks of a size that no recipe has."""

    is_exact: ClassVar[bool] = False

    def entries(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Entries:
        weight = tensors["weight"].float()
        column_blocks = torch.arange(k) // self.block[1]
        for rows, scales in zip(weight.split(self.block[0]), _widen(tensors[self.scale_key]), strict=True):
            rows.mul_(scales[column_blocks])
        return {"weight": weight}


def scheme(block: Any, fp8_activations: bool, scale_key: str) -> Scheme:
    """`block` is the size of a block of weights with one scale, or None."""
    if block is None:
        return Rows(FP8(fp8_activations=fp8_activations))
    if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise ValueError(f"a block's size must be two positive whole numbers, got {block!r}")
    recipe = BlockFP8(fp8_activations=fp8_activations)
    if tuple(block) == (recipe.format.scale_rows, recipe.format.scale_columns):
        return Blocks(recipe, tuple(block), scale_key)
    return OtherBlocks(FP8(fp8_activations=fp8_activations), tuple(block), scale_key)


def parse(settings: Mapping[str, Any]) -> Settings:
    choice(settings, "fmt", "e4m3")
    choice(settings, "scale_fmt", "float", "ue8m0")
    choice(settings, "activation_scheme", "dynamic", "static")
    dense = [name for key in ("ignored_layers", "modules_to_not_convert") for name in settings.get(key) or ()]
    stored = scheme(settings.get("weight_block_size"), True, "weight_scale_inv")
    return Settings([*dense_rules(dense), (EVERY_LAYER, stored)])


def _widen(scale: Tensor) -> Tensor:
    return (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
