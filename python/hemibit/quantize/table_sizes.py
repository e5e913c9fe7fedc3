"""Choosing the bit rates with which tables fit a size and lose the least."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from torch import Tensor

from hemibit import rowwise
from hemibit._text import format_bytes
from hemibit.ops.native import ops
from hemibit.table_recipes import BITS, IntRows

_CHUNK_VALUES: Final = 1 << 21


@dataclass(frozen=True)
class FloatTable:
    shape: Sequence[int]
    highest: IntRows
    """The recipe that the table keeps if there is room."""
    read: Callable[[slice], Tensor]
    """Gives some of its rows, which `highest` can hold."""

    def rates(self) -> list[int]:
        return [bits for bits in BITS if bits <= self.highest.bits and self.shape[1] * bits % 8 == 0]

    def bytes_at(self, bits: int) -> int:
        return self.shape[0] * rowwise.row_bytes(self.shape[1], bits)

    def chunks(self) -> Iterator[Tensor]:
        step = max(1, _CHUNK_VALUES // max(1, self.shape[1]))
        return (self.read(slice(start, start + step)) for start in range(0, self.shape[0], step))


def fit_tables(tables: Sequence[FloatTable], max_bytes: int, range_search: bool) -> list[IntRows]:
    """A recipe for each table, so that their rows fit `max_bytes` with the least sum of squared errors.

    The errors are measured, on every row at every rate.
    """
    if isinstance(max_bytes, bool) or not isinstance(max_bytes, int | float) or not max_bytes >= 0:
        raise ValueError(f"the tables' size must be a number of bytes, got {max_bytes!r}")
    if sum(table.bytes_at(table.highest.bits) for table in tables) <= max_bytes:
        return [table.highest for table in tables]
    _check_room(tables, [table.rates() for table in tables], max_bytes)
    errors = [_errors(table, range_search) for table in tables]
    _check_room(tables, [list(each) for each in errors], max_bytes)

    # The search takes as many options for every table, so a table with fewer repeats its last.
    options = [[*each, *[min(each)] * len(BITS)][: len(BITS)] for each in errors]
    costs = [
        cost
        for table, error, rates in zip(tables, errors, options, strict=True)
        for bits in rates
        for cost in (0.0, error[bits], float(table.bytes_at(bits)))
    ]
    chosen = ops.assign(costs, len(BITS), math.inf, float(max_bytes))
    return [IntRows(rates[index]) for rates, index in zip(options, chosen, strict=True)]


def _check_room(tables: Sequence[FloatTable], rates: Sequence[Sequence[int]], max_bytes: int) -> None:
    least = sum(table.bytes_at(min(each)) for table, each in zip(tables, rates, strict=True))
    if least > max_bytes:
        raise ValueError(
            f"the tables cannot fit {format_bytes(int(max_bytes))}: at their lowest bit rates they take "
            f"{format_bytes(least)} ({least} bytes)"
        )


def _errors(table: FloatTable, range_search: bool) -> dict[int, float]:
    """The squared error at each rate that can hold the table. At the others a scale overflows float16."""
    errors = dict.fromkeys(table.rates(), 0.0)
    for x in table.chunks():
        for bits in errors:
            rows = rowwise.quantize(x, bits, range_search=range_search)
            errors[bits] += float(rowwise.errors(x, rows, bits)[:, 0].sum())
    return {bits: error for bits, error in errors.items() if math.isfinite(error)}
