"""A quantized weight's entries in a state_dict; docs/formats.md describes them."""

from collections.abc import Mapping
from typing import Final

import torch
from torch import Tensor

from hemibit.nn.weight import QuantizedWeight, rows_shape
from hemibit.ops.native import FAMILY_FP8, FAMILY_FP8_SPARSE

VERSION: Final = 1
KEYS: Final = ("weight", "weight_scale", "weight_format")


def key_of(name: str, key: str) -> str:
    """The key of a layer's tensor in its model's state_dict."""
    return f"{name}.{key}" if name else key


def save(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {
        "weight": weight.rows().view(_storage_dtype(weight)),
        "weight_scale": weight.scale.detach(),
        "weight_format": torch.tensor(
            [VERSION, *weight.recipe.format], dtype=torch.uint8, device=weight.device
        ),
    }


def read(entries: Mapping[str, Tensor], weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The portable codes and the scales in `entries`, or a ValueError if they do not fit `weight`."""
    # float8_e4m3fn says what it holds; packed bytes do not.
    needed = KEYS[:2] if _storage_dtype(weight) != torch.uint8 else KEYS
    if missing := [key for key in needed if not isinstance(entries.get(key), Tensor)]:
        raise ValueError(
            f"expected the tensors {', '.join(needed)}, but there is no {' or '.join(missing)}; "
            "a dense checkpoint must be loaded before quantizing"
        )
    if "weight_format" in entries and not entries["weight_format"].is_meta:
        _check_format(entries["weight_format"].flatten().tolist(), weight)

    rows, scale = entries["weight"], entries["weight_scale"]
    n, k = weight.shape
    dtype, shape = _storage_dtype(weight), rows_shape(weight.recipe, n, k)
    if rows.dtype != dtype or rows.shape != shape:
        raise ValueError(f"weight must be {dtype} {list(shape)}, got {rows.dtype} {list(rows.shape)}")
    if not scale.is_floating_point() or scale.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"weight_scale must be [{n}] or [{n}, 1] floats, got {scale.dtype} {list(scale.shape)}"
        )
    rows, scale = rows.detach().view(torch.uint8), scale.detach().reshape(n).float()
    if not scale.is_meta and not scale.isfinite().all():
        raise ValueError("weight_scale must be finite, but holds NaN or infinity")
    if not rows.is_meta and rows.numel() > 0:
        _check_codes(rows, weight.recipe.format[2])
    return rows, scale


def _check_codes(rows: Tensor, family: int) -> None:
    if family == FAMILY_FP8_SPARSE:
        octets = rows.unflatten(1, (-1, 5))
        rows, nibbles = octets[..., :4], torch.stack((octets[..., 4] & 0xF, octets[..., 4] >> 4))
        if ((nibbles & 3) >= (nibbles >> 2)).any():
            raise ValueError("weight holds 2:4 metadata that names no two columns")
    if family in (FAMILY_FP8, FAMILY_FP8_SPARSE) and (rows | 0x80).max() == 0xFF:
        raise ValueError("weight must be finite, but holds NaN")


def _storage_dtype(weight: QuantizedWeight) -> torch.dtype:
    return torch.float8_e4m3fn if weight.recipe.format[2] == FAMILY_FP8 else torch.uint8


def _check_format(stored: list[int], weight: QuantizedWeight) -> None:
    if len(stored) != 4 or stored[0] != VERSION:
        raise ValueError(
            f"weight_format must be [{VERSION}, ebits, mbits, family], got {stored[:8]}; "
            "a later version of hemibit may read it"
        )
    if tuple(stored[1:]) != weight.recipe.format:
        name = {FAMILY_FP8: "fp8", FAMILY_FP8_SPARSE: "fp8-sparse"}.get(
            stored[3], f"e{stored[1]}m{stored[2]}"
        )
        raise ValueError(f"the layer's recipe is {weight.recipe.name}, but the stored weight is {name}")
