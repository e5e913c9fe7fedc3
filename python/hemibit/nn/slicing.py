"""Cutting a quantized weight along N or K without rounding it again."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hemibit.nn.serialization import Entries, stored_parts
from hemibit.nn.tensor import Portable
from hemibit.recipes import Recipe, is_scattered


def step_of(recipe: Recipe, dim: int) -> int:
    """All stored tensors can be cut at the multiples of this many rows, for `dim` 0, or columns."""
    number_format = recipe.format
    if dim == 0:
        return (
            8 // math.gcd(8, number_format.bits)
            if number_format.zero_points
            else number_format.scale_rows or 1
        )
    if is_scattered(recipe):
        raise ValueError(
            f"the groups of {recipe.name} are scattered over all columns, so it cannot be cut between them; "
            "leave the layer whole, or give it another recipe"
        )
    return math.lcm(8, number_format.group_size or 1, number_format.scale_columns or 1)


def cut_columns(entries: Entries, recipe: Recipe, shape: Sequence[int], start: int, size: int) -> Entries:
    """The entries of `size` columns from `start` on. Both ends are multiples of `step_of`, or K itself."""
    before, own = (stored_parts(recipe, (shape[0], count)) for count in (start, size))
    cut = dict(entries)
    for key, part in own.items():
        if (axis := part.split_axes[1]) is not None:
            cut[key] = entries[key].narrow(axis, before[key].shape[axis], part.shape[axis]).contiguous()
    return cut


def cut_rows(portable: Portable, recipe: Recipe, start: int, size: int) -> Portable:
    """`size` rows from `start` on. Those past the end repeat the last, as zeros are not always valid."""
    rows, scale, *order = portable
    block = recipe.format.scale_rows
    if start % block and start % block + size > block:
        raise ValueError(
            f"a rank would get {size} rows from row {start} on, but {recipe.name} can be cut only at "
            f"multiples of {block}; use another number of ranks, or another recipe"
        )

    def take(tensor: Tensor, first: int, count: int) -> Tensor:
        return tensor[torch.arange(first, first + count, device=tensor.device).clamp(max=len(tensor) - 1)]

    return take(rows, start, size), take(scale, start // block, -(-size // block)), *order


def can_join(recipe: Recipe, rows_before: int) -> bool:
    """Whether a weight can be put below one of `rows_before` rows in the same recipe, as one matrix."""
    return not is_scattered(recipe) and rows_before % recipe.format.scale_rows == 0
