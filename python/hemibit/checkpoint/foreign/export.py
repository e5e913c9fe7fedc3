"""Writing layers in compressed-tensors' formats."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.checkpoint.foreign.compressed_tensors import FP8_ELEMENT, METHOD
from hemibit.nn import groups
from hemibit.nn.serialization import Entries
from hemibit.ops import bit_streams
from hemibit.recipes import FP8, MX, NVFP4, BlockFP8, Int, Recipe

RECIPES: Final = (
    "fp8 or fp8-a16, fp8-block, int4 or int8 without scattered groups, mxfp4, mxfp6, mxfp8 or nvfp4"
)


def can_hold(recipe: object) -> bool:
    if (
        not isinstance(recipe, FP8 | BlockFP8 | Int | MX | NVFP4)
        or recipe.fast_accum
        or recipe.batch_invariant
    ):
        return False
    return not isinstance(recipe, Int) or (recipe.bits in (4, 8) and not recipe.scattered)


def settings(recipe: Recipe, ignore: Iterable[str]) -> dict[str, Any]:
    """The `quantization_config` for this recipe in every nn.Linear but those to `ignore`."""
    stored_as, weights = _weights(recipe)
    by = {"strategy": "group", "group_size": 128} if isinstance(recipe, BlockFP8) else {"strategy": "token"}
    group = {
        "targets": ["Linear"],
        "weights": weights | {"dynamic": False},
        "input_activations": FP8_ELEMENT | by | {"dynamic": True} if recipe.fp8_activations else None,
        "format": stored_as,
    }
    return {
        "quant_method": METHOD,
        "format": stored_as,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def _weights(recipe: Recipe) -> tuple[str, dict[str, Any]]:
    number_format = recipe.format
    size = number_format.group_size
    element = {
        "num_bits": number_format.bits,
        "type": "int" if number_format.is_integer else "float",
        "symmetric": not number_format.zero_points,
        **({"strategy": "group", "group_size": size} if size else {"strategy": "channel"}),
    }
    if isinstance(recipe, Int):
        return "pack-quantized", element
    if isinstance(recipe, MX):
        name = "mxfp8-quantized" if recipe.bits == 8 else f"mxfp{recipe.bits}-pack-quantized"
        return name, element | {"scale_dtype": "torch.uint8"}
    if isinstance(recipe, NVFP4):
        return "nvfp4-pack-quantized", element | {
            "strategy": "tensor_group",
            "scale_dtype": "torch.float8_e4m3fn",
        }
    if isinstance(recipe, BlockFP8):
        return "float-quantized", element | {"strategy": "block", "block_structure": [128, 128]}
    return "float-quantized", element


def scales_of(entries: Entries, recipe: Recipe) -> Tensor:
    """The float32 matrix of scales that an FP8 or integer weight is exported with."""
    scales = entries["weight_scale"].float()
    scales = scales if isinstance(recipe, BlockFP8) else scales.reshape(-1, 1)
    return scales * entries[groups.SCALES] if groups.SCALES in entries else scales


def tensors(entries: Entries, recipe: Recipe, shape: Sequence[int], scale_dtype: torch.dtype) -> Entries:
    """A layer's tensors by their keys within it. An NVFP4 weight must have one scale for all rows."""
    codes = entries["weight"].flatten(1)
    if isinstance(recipe, MX):
        return {
            "weight" if recipe.bits == 8 else "weight_packed": codes,
            "weight_scale": entries[groups.SCALES],
        }
    if isinstance(recipe, NVFP4):
        divisor = entries["weight_scale"][:1].reciprocal()
        return {
            "weight_packed": codes,
            "weight_scale": entries[groups.SCALES],
            "weight_global_scale": divisor,
        }
    scales = scales_of(entries, recipe).to(scale_dtype)
    if not isinstance(recipe, Int):
        return {"weight": codes, "weight_scale": scales}
    packed = {
        "weight_packed": bit_streams.from_bytes(codes, torch.int32),
        "weight_scale": scales,
        "weight_shape": torch.tensor(list(shape), device=codes.device),
    }
    if recipe.zero_points:
        packed["weight_zero_point"] = bit_streams.from_bytes(entries[groups.ZERO_POINTS].t(), torch.int32).t()
    return packed


def with_one_scale(entries: Entries, merged: Iterable[Entries]) -> Entries:
    """An NVFP4 weight whose rows share a scale, and share it with the layers that engines merge it with.

    The rows' scales differ by powers of two, which move into the scales of their groups. That is exact,
    except for groups so far below the largest that their scales become subnormal.
    """
    own = entries["weight_scale"]
    shared = torch.cat([each["weight_scale"] for each in merged]).max()
    if ((own / shared).frexp().mantissa != 0.5).any():  # another tool gave these layers unrelated scales
        shared = own.max()
    if ((own / shared).frexp().mantissa != 0.5).any():
        raise ValueError("its rows have unrelated scales, and compressed-tensors' NVFP4 has one for a layer")
    scales = entries[groups.SCALES]
    rescaled = (scales.float() * (own / shared)[:, None]).to(scales.dtype)
    return entries | {"weight_scale": shared.expand(len(own)), groups.SCALES: rescaled}
