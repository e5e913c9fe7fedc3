"""The tensors in which a quantized weight or table is stored; docs/formats.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit import rowwise
from hemibit.nn import groups, table
from hemibit.nn.table import QuantizedTable
from hemibit.nn.tensor import Portable, QuantizedTensor
from hemibit.nn.weight import QuantizedWeight
from hemibit.ops.formats import GROUP_STEP, SCALE_E8M0, Format
from hemibit.recipes import Recipe, as_recipe, is_scattered
from hemibit.table_recipes import AnyRecipe, IntRows

VERSION: Final = 1
ORDER: Final = "weight_order"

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
    codes = n, number_format.row_sections(k)[0]
    parts = {"weight": StoredPart(dtype, _guarded(codes, shape), (0, 1))}
    if number_format.group_scale != SCALE_E8M0:  # e8m0 spans float32's range, so MX needs no row scale
        parts["weight_scale"] = StoredPart(torch.float32, number_format.scale_shape(n, k), scale_axes)
    count, group_axes = number_format.groups(k), (0, 1 if number_format.group_size else None)
    if number_format.group_dtype:
        parts[groups.SCALES] = StoredPart(number_format.group_dtype, (n, count), group_axes)
    if number_format.zero_points:
        parts[groups.ZERO_POINTS] = StoredPart(
            torch.uint8, (-(-n * number_format.bits // 8), count), group_axes
        )
    if is_scattered(recipe):
        parts[ORDER] = StoredPart(torch.int32, (k,), (None, None))
    # For a row-scaled weight, the dtype float8_e4m3fn already identifies the format.
    is_plain = is_fp8 and number_format.is_row_scaled_minifloat
    stated = StoredPart(torch.uint8, (len(_stated(recipe)),), (None, None), required=not is_plain)
    return parts | {"weight_format": stated}


def _guarded(codes: tuple[int, int], dense: Sequence[int]) -> tuple[int, ...]:
    """A loader would take codes of the dense weight's shape for its values. A third axis makes it fail."""
    return (*codes, 1) if codes == tuple(dense) else codes


def _stated(recipe: Recipe) -> list[int]:
    """The contents of `weight_format`. A row-scaled minifloat has only its element."""
    fields = recipe.format._replace(group_size=recipe.format.group_size // GROUP_STEP)
    return [VERSION, *(fields[:3] if fields.is_row_scaled_minifloat else (*fields, is_scattered(recipe)))]


def format_entry(recipe: Recipe, device: torch.device) -> Entries:
    return {"weight_format": torch.tensor(_stated(recipe), dtype=torch.uint8, device=device)}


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
    rows, *others = portable
    parts = stored_parts(recipe, shape)
    if isinstance(recipe, IntRows):
        entries = {"weight_format": table.format_tensor(recipe, rows.device)}
    else:
        rows, entries = groups.split_rows(rows, recipe.format, shape[1])
        entries |= dict(zip(("weight_scale", ORDER), others, strict=False)) | format_entry(
            recipe, rows.device
        )
    entries["weight"] = rows.view(parts["weight"].dtype).view(parts["weight"].shape)
    return {key: entries[key] for key in parts}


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
    if "weight_scale" in parts:
        scale = _scale(entries["weight_scale"], parts["weight_scale"].shape)
    else:
        scale = rows.new_ones(len(rows), dtype=torch.float32)
    if not rows.is_meta and rows.numel() > 0:
        _check_codes(rows, recipe.format)
    for key in parts.keys() & {groups.SCALES, groups.ZERO_POINTS, ORDER}:
        found, part = entries[key], parts[key]
        if (found.dtype, found.shape) != (part.dtype, part.shape):
            raise ValueError(
                f"{key} must be {part.dtype} {list(part.shape)}, got {found.dtype} {list(found.shape)}"
            )
    order = [_order(entries[ORDER])] if ORDER in parts else []
    return groups.join_rows(rows, entries, recipe.format), scale, *order


def weight_from_codes(
    codes: Tensor,
    scale: Tensor | None,
    recipe: Recipe | str,
    in_features: int,
    dtype: torch.dtype = torch.bfloat16,
    *,
    group_scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    order: Tensor | None = None,
) -> QuantizedWeight:
    """The weight of existing codes and scales, as a state_dict holds them. Nothing is rounded.

    It lies on the device of the codes, and takes activations of `dtype`.
    """
    recipe = as_recipe(recipe)
    given = {"weight_scale": scale, groups.SCALES: group_scale, groups.ZERO_POINTS: zero_point, ORDER: order}
    entries = {key: tensor for key, tensor in given.items() if tensor is not None} | {"weight": codes}
    if not all(isinstance(each, Tensor) for each in entries.values()) or codes.ndim == 0:
        raise TypeError("codes and scale must be tensors with a row for each output")
    shape = len(codes), in_features
    entries |= format_entry(recipe, codes.device)
    if entries.keys() != (parts := stored_parts(recipe, shape)).keys():
        names = (key.removeprefix("weight_") for key in parts if key in given)
        raise TypeError(
            f"beside its codes, a weight in {recipe.name} takes exactly these: {', '.join(names)}"
        )
    return QuantizedWeight.from_portable(from_entries(entries, recipe, shape), recipe, shape, dtype)


def _order(order: Tensor) -> Tensor:
    if not order.is_meta and not order.sort().values.equal(torch.arange(len(order)).to(order)):
        raise ValueError(f"{ORDER} must name each column once")
    return order.detach()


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
        numbers = stated.flatten()[:16].tolist()
        if len(numbers) not in (4, 2 + len(Format._fields)) or numbers[0] != VERSION:
            raise ValueError(
                f"weight_format must be [{VERSION}, ebits, mbits, family], got {numbers}; "
                "a later version of hemibit may read it"
            )
        stored = Format(*numbers[1 : 1 + len(Format._fields)])
        name = stored._replace(group_size=stored.group_size * GROUP_STEP).name
        fits, name = numbers == _stated(recipe), name + (" (scattered)" if any(numbers[9:]) else "")
    if not fits:
        raise ValueError(f"the layer's recipe is {recipe.name}, but the stored weight is {name}")
