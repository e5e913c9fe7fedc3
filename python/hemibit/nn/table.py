"""A quantized embedding table."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, NoReturn

import torch
from torch import Tensor

from hemibit import rowwise
from hemibit.ops.native import check_device, check_dtype, check_float
from hemibit.ops.row_error import relative_error
from hemibit.table_recipes import BITS, IntRows

VERSION: Final = 1
"""Of a stored table: its packed rows, and beside them `format_tensor`."""


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTable:
    """Packed rows, as `hb.rowwise` takes them, and the dtype in which they are looked up.

    It is not a tensor, so that code which reads a module's weight cannot take its bytes for values.
    """

    rows: Tensor
    recipe: IntRows
    dtype: torch.dtype

    def __post_init__(self) -> None:
        check_device("a quantized table", self.rows.device)
        check_dtype("a quantized table", self.dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows.shape[0], rowwise.width_of(self.rows.shape[1], self.recipe.bits)))

    @property
    def device(self) -> torch.device:
        return self.rows.device

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense table, by default in the table's dtype."""
        return rowwise.dequantize(self.rows, self.recipe.bits, dtype or self.dtype)

    def __repr__(self) -> str:
        return f"QuantizedTable({self.recipe.name}, {list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"a quantized table is read by calling its module, not by {func.__name__}; "
            "use its dequantize(), or leave the layer out with filter_fn"
        )


def empty_table(
    recipe: IntRows, n: int, width: int, device: torch.device, dtype: torch.dtype
) -> QuantizedTable:
    """A table whose rows are yet to be written."""
    # A table that was made under inference_mode must still load a state_dict outside it.
    with torch.inference_mode(False):
        rows = torch.empty(n, rowwise.row_bytes(width, recipe.bits), dtype=torch.uint8, device=device)
    return QuantizedTable(rows, recipe, dtype)


def check_table(name: str, x: Tensor, recipe: IntRows, first_row: int = 0) -> None:
    """Refuses what cannot be quantized. `x` may be the part of a table that starts at `first_row`."""
    check_float(name, x)
    if x.ndim != 2:
        raise ValueError(f"{name} must have shape [rows, width], got {list(x.shape)}")
    try:
        rowwise.row_bytes(x.shape[1], recipe.bits)
    except ValueError as error:
        raise ValueError(f"{name} cannot be {recipe.name}: {error}") from None
    if x.is_meta or x.numel() == 0:
        return
    x = x.detach()
    if all(abs(extreme) <= torch.finfo(torch.float16).max for extreme in map(float, torch.aminmax(x))):
        return
    # A row's extremes alone decide its scale and bias. Four values fill whole bytes at any bit rate.
    extremes = torch.stack([*torch.aminmax(x, dim=1)] * 2, dim=1)
    if (row := _first_not_finite(extremes)) is not None:
        raise ValueError(f"{name} must be finite, but row {first_row + row} holds NaN or infinity")
    if (row := _first_not_finite(_decode_ends(rowwise.quantize(extremes, recipe.bits), recipe))) is not None:
        low, high = extremes[row, :2].tolist()
        raise ValueError(
            f"{name} cannot be {recipe.name}: row {first_row + row} runs from {low:g} to {high:g}, "
            f"which overflows its {'float32' if recipe.bits == 8 else 'float16'} scale or bias"
        )


def check_rows(name: str, rows: Tensor, recipe: IntRows, first_row: int = 0) -> None:
    """Refuses what is not a table of packed rows, as far as their scales and biases show."""
    if rows.dtype != torch.uint8 or rows.ndim != 2:
        raise ValueError(f"{name} must be torch.uint8 [rows, bytes], got {rows.dtype} {list(rows.shape)}")
    try:
        rowwise.width_of(rows.shape[1], recipe.bits)
    except ValueError as error:
        raise ValueError(f"{name} is not {recipe.name}: {error}") from None
    if not rows.is_meta and (row := _first_not_finite(_decode_ends(rows, recipe))) is not None:
        raise ValueError(
            f"{name} is damaged or is not {recipe.name}: "
            f"the scale or bias of row {first_row + row} is not finite"
        )


def quantize_table(x: Tensor, recipe: IntRows) -> tuple[QuantizedTable, float]:
    """Quantizes a table that passed `check_table`, and returns its relative error in Frobenius norm too."""
    table = empty_table(recipe, x.shape[0], x.shape[1], x.device, x.dtype)
    rowwise.quantize(x.detach(), recipe.bits, out=table.rows)
    if x.is_meta:
        return table, math.nan
    return table, relative_error(rowwise.errors(x.detach(), table.rows, recipe.bits).sum(0))


def format_tensor(recipe: IntRows, device: torch.device) -> Tensor:
    return torch.tensor([VERSION, recipe.bits], dtype=torch.uint8, device=device)


def stored_recipe(name: str, stored_format: Tensor) -> IntRows:
    """The recipe that a `format_tensor` stands for."""
    stored = stored_format.flatten()[:8].tolist()
    if stored_format.is_complex() or len(stored) != 2 or stored[0] != VERSION or stored[1] not in BITS:
        raise ValueError(
            f"{name} must be [{VERSION}, bits] for a table, got {stored}; "
            "a later version of hemibit may read it"
        )
    return IntRows(int(stored[1]))


def _decode_ends(rows: Tensor, recipe: IntRows) -> Tensor:
    """The values in each row's last byte of codes, which with the scale and bias is a row of its own."""
    return rowwise.dequantize(rows[:, -rowwise.row_bytes(8 // recipe.bits, recipe.bits) :], recipe.bits)


def _first_not_finite(values: Tensor) -> int | None:
    bad = values.isfinite().all(dim=1).logical_not_().nonzero()
    return int(bad[0]) if len(bad) else None
