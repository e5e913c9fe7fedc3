"""The tensors in which a quantized weight or table is stored; docs/formats.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit import rowwise
from hemibit.nn import table
from hemibit.nn.table import QuantizedTable
from hemibit.nn.tensor import Portable, QuantizedTensor
from hemibit.nn.weight import QuantizedWeight, rows_shape
from hemibit.ops.formats import Format
from hemibit.recipes import Recipe, as_recipe
from hemibit.table_recipes import AnyRecipe, IntRows

VERSION: Final = 1

Entries: TypeAlias = dict[str, Tensor]
"""A layer's `weight` and the tensors that go with it, without the layer's name and without the bias."""


@dataclass(frozen=True)
class StoredPart:
    """One of the tensors in which an [N, K] weight is stored."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    split_axes: tuple[int | None, int | None]
    """The axis that is cut when the weight is split along N, and along K. With None it stays whole."""
    required: bool = True


def stored_parts(recipe: AnyRecipe, shape: Sequence[int]) -> dict[str, StoredPart]:
    """The tensors that hold an [N, K] weight in this recipe, by their keys in a state_dict."""
    n, k = shape
    if isinstance(recipe, IntRows):
        rows = _guarded((n, rowwise.row_bytes(k, recipe.bits)), shape)
        return {
            "weight": StoredPart(torch.uint8, rows, (0, None)),
            "weight_format": StoredPart(torch.uint8, (2,), (None, None)),
        }
    number_format = recipe.format
    is_fp8 = number_format.is_ocp and not number_format.is_sparse
    scale_axes = 0 if number_format.scale_rows else None, 1 if number_format.scale_columns else None
    dtype = torch.float8_e4m3fn if is_fp8 else torch.uint8
    return {
        "weight": StoredPart(dtype, _guarded(rows_shape(recipe, n, k), shape), (0, 1)),
        "weight_scale": StoredPart(torch.float32, number_format.scale_shape(n, k), scale_axes),
        # The dtype float8_e4m3fn says what the codes are; packed bytes do not.
        "weight_format": StoredPart(
            torch.uint8, (len(_stated(number_format)),), (None, None), required=not is_fp8
        ),
    }


def _guarded(codes: tuple[int, int], dense: Sequence[int]) -> tuple[int, ...]:
    """A loader would take codes of the dense weight's shape for its values. A third axis makes it fail."""
    return (*codes, 1) if codes == tuple(dense) else codes


def _stated(number_format: Format) -> list[int]:
    """The contents of `weight_format`. The scale's block is left out if it is one row."""
    return [VERSION, *(number_format[:3] if number_format.is_row_scaled else number_format)]


def key_of(name: str, key: str) -> str:
    """The key of a layer's tensor in its model's state_dict."""
    return f"{name}.{key}" if name else key


def keyed(name: str, entries: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A layer's entries under their keys in its model's state_dict."""
    return {key_of(name, key): tensor for key, tensor in entries.items()}


def tensor_class(recipe: AnyRecipe) -> type[QuantizedTensor]:
    return QuantizedTable if isinstance(recipe, IntRows) else QuantizedWeight


def outline(recipe: AnyRecipe, shape: Sequence[int]) -> Entries:
    """The entries of an [N, K] weight, on the meta device."""
    parts = stored_parts(recipe, shape)
    return {key: torch.empty(part.shape, dtype=part.dtype, device="meta") for key, part in parts.items()}


def to_entries(portable: Portable, recipe: AnyRecipe, shape: Sequence[int]) -> Entries:
    rows, *scale = portable
    parts = stored_parts(recipe, shape)
    codes = rows.view(parts["weight"].dtype).view(parts["weight"].shape)
    if isinstance(recipe, IntRows):
        stated = table.format_tensor(recipe, rows.device)
    else:
        stated = torch.tensor(_stated(recipe.format), dtype=torch.uint8, device=rows.device)
    return dict(zip(parts, (codes, *scale, stated), strict=True))


def entries_of(weight: QuantizedTensor) -> Entries:
    return to_entries(weight.portable(), weight.recipe, weight.shape)


def from_entries(entries: Mapping[str, Tensor], recipe: AnyRecipe, shape: Sequence[int]) -> Portable:
    """The codes and scales in `entries`, or a ValueError if they are no [N, K] weight in this recipe."""
    parts = stored_parts(recipe, shape)
    needed = [key for key, part in parts.items() if part.required]
    if missing := [key for key in needed if not isinstance(entries.get(key), Tensor)]:
        raise ValueError(
            f"expected the tensors {', '.join(needed)}, but there is no {' or '.join(missing)}; "
            "a dense checkpoint must be loaded before quantizing"
        )
    if "weight_format" in entries and not entries["weight_format"].is_meta:
        _check_format(entries["weight_format"], recipe)
    rows = _rows(entries["weight"], parts["weight"])
    if isinstance(recipe, IntRows):
        table.check_rows("weight", rows, recipe)
        return (rows,)
    scale = _scale(entries["weight_scale"], parts["weight_scale"].shape)
    if not rows.is_meta and rows.numel() > 0:
        _check_codes(rows, recipe.format)
    return rows, scale


def weight_from_codes(
    codes: Tensor, scale: Tensor, recipe: Recipe | str, in_features: int, dtype: torch.dtype = torch.bfloat16
) -> QuantizedWeight:
    """The weight of existing codes and row scales, as a state_dict holds them. Nothing is rounded.

    It lies on the device of the codes, and takes activations of `dtype`.
    """
    recipe = as_recipe(recipe)
    if not isinstance(codes, Tensor) or not isinstance(scale, Tensor) or codes.ndim == 0:
        raise TypeError("codes and scale must be tensors with a row for each output")
    shape = len(codes), in_features
    entries = outline(recipe, shape) | {"weight": codes, "weight_scale": scale}
    return QuantizedWeight.from_portable(from_entries(entries, recipe, shape), recipe, shape, dtype)


def _rows(codes: Tensor, part: StoredPart) -> Tensor:
    matrix = part.shape[:2]
    if codes.dtype != part.dtype or codes.shape not in (matrix, (*matrix, 1)):
        raise ValueError(f"weight must be {part.dtype} {list(matrix)}, got {codes.dtype} {list(codes.shape)}")
    return codes.detach().view(torch.uint8).reshape(matrix)


def _scale(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not scale.is_floating_point() or scale.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"weight_scale must be {list(shape)} or {[*shape, 1]} floats, "
            f"got {scale.dtype} {list(scale.shape)}"
        )
    scale = scale.detach().reshape(shape).float()
    if not scale.is_meta and not scale.isfinite().all():
        raise ValueError("weight_scale must be finite, but holds NaN or infinity")
    return scale


def _check_codes(rows: Tensor, number_format: Format) -> None:
    if number_format.is_sparse:
        octets = rows.unflatten(1, (-1, 5))
        rows, nibbles = octets[..., :4], torch.stack((octets[..., 4] & 0xF, octets[..., 4] >> 4))
        if ((nibbles & 3) >= (nibbles >> 2)).any():
            raise ValueError("weight holds 2:4 metadata that names no two columns")
    if number_format.is_ocp and (rows | 0x80).max() == 0xFF:
        raise ValueError("weight must be finite, but holds NaN")


def _check_format(stated: Tensor, recipe: AnyRecipe) -> None:
    if isinstance(recipe, IntRows):
        found = table.stored_recipe("weight_format", stated)
        fits, name = found == recipe, found.name
    else:
        numbers = stated.flatten()[:8].tolist()
        if len(numbers) not in (4, 1 + len(Format._fields)) or numbers[0] != VERSION:
            raise ValueError(
                f"weight_format must be [{VERSION}, ebits, mbits, family], got {numbers}; "
                "a later version of hemibit may read it"
            )
        stored = Format(*numbers[1:])
        fits, name = stored == recipe.format, stored.name
    if not fits:
        raise ValueError(f"the layer's recipe is {recipe.name}, but the stored weight is {name}")
