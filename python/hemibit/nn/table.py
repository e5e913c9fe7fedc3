"""A quantized embedding table."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit import rowwise
from hemibit.nn.tensor import Portable, QuantizedTensor
from hemibit.ops.native import check_device, check_dtype, check_float
from hemibit.ops.row_error import relative_error
from hemibit.table_recipes import BITS, IntRows

VERSION: Final = 1
"""The version of a stored table, which is its packed rows and a `format_tensor`."""


class QuantizedTable(QuantizedTensor):
    """A table as packed rows, which are the same on every device. Its dtype is that of its lookups."""

    inner_names = ("codes",)

    recipe: IntRows
    # A module reads these two on every call, and plain attributes are quicker to read than a tensor's own.
    bits: int
    lookup_dtype: torch.dtype

    @classmethod
    def around(
        cls, inner: Sequence[Tensor], recipe: IntRows, shape: Sequence[int], dtype: torch.dtype
    ) -> Self:
        (rows,) = inner
        check_device("a quantized table", rows.device)
        check_dtype("a quantized table", dtype)
        table = cls._blank(shape, rows.device, dtype)
        table.codes, table.recipe, table.bits, table.lookup_dtype = rows, recipe, recipe.bits, dtype
        return table

    @classmethod
    def empty(cls, recipe: IntRows, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Self:
        size = shape[0], rowwise.row_bytes(shape[1], recipe.bits)
        # A table that was made under inference_mode must still load a state_dict outside it.
        with torch.inference_mode(False):
            return cls.around([torch.empty(size, dtype=torch.uint8, device=device)], recipe, shape, dtype)

    @classmethod
    def from_portable(
        cls, portable: Portable, recipe: IntRows, shape: Sequence[int], dtype: torch.dtype
    ) -> Self:
        """The table of these rows, which it uses without a copy."""
        if portable[0].is_inference():
            return super().from_portable(portable, recipe, shape, dtype)
        return cls.around([portable[0].contiguous()], recipe, shape, dtype)

    @staticmethod
    def check(name: str, values: Tensor, recipe: IntRows) -> None:
        check_table(name, values, recipe)

    @staticmethod
    def encode(values: Tensor, recipe: IntRows, range_search: bool = False) -> tuple[Portable, float]:
        rows = QuantizedTable.empty(recipe, values.shape, values.device, values.dtype).rows
        rowwise.quantize(values.detach(), recipe.bits, range_search=range_search, out=rows)
        if values.is_meta:
            return (rows,), math.nan
        return (rows,), relative_error(rowwise.errors(values.detach(), rows, recipe.bits).sum(0))

    @property
    def rows(self) -> Tensor:
        """The packed rows, as `hb.rowwise` takes them."""
        return self.codes

    def portable(self) -> Portable:
        return (self.codes,)

    def load_(self, portable: Portable) -> None:
        self.codes.copy_(portable[0])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return rowwise.dequantize(self.codes, self.bits, dtype or self.lookup_dtype)

    def has_layout_for(self, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and isinstance(table := args[1], cls) and kwargs["max_norm"] is None:
            return rowwise.embedding(table.codes, table.bits, args[0], dtype=table.lookup_dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def table_of(rows: Tensor, recipe: IntRows, dtype: torch.dtype) -> QuantizedTable:
    """The table of these packed rows, without a copy."""
    shape = len(rows), rowwise.width_of(rows.shape[1], recipe.bits)
    return QuantizedTable.around([rows.detach().contiguous()], recipe, shape, dtype)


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
    """Decodes only each row's last byte of codes, which is enough to show a bad scale or bias."""
    return rowwise.dequantize(rows[:, -rowwise.row_bytes(8 // recipe.bits, recipe.bits) :], recipe.bits)


def _first_not_finite(values: Tensor) -> int | None:
    bad = values.isfinite().all(dim=1).logical_not_().nonzero()
    return int(bad[0]) if len(bad) else None
