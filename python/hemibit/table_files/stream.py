"""Carrying out a plan, a chunk of rows at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit import _atomic, rowwise
from hemibit.checkpoint import tensor_files
from hemibit.nn.table import check_rows, check_table, format_tensor
from hemibit.ops.row_error import relative_error
from hemibit.quantize.table_sizes import FloatTable, fit_tables
from hemibit.table_files import bit_rate, npy
from hemibit.table_files.plan import FORMAT_SUFFIX, Plan, Table

Advance: TypeAlias = Callable[[int], object]
"""Is called with the number of further bytes of the input that are done."""

_CHUNK_VALUES: Final = 1 << 21
_SAMPLE_BYTES: Final = 1 << 20
_ROUNDING_ROOM: Final = 1.01
_SAMPLE_RUNS: Final = 8


@dataclass(frozen=True)
class Outcome:
    name: str
    rows: int
    width: int
    before: str
    """A dtype or a recipe, as is `after`."""
    after: str
    bytes_before: int
    bytes_after: int
    error: float | None
    """|x - restored x| / |x| in the Frobenius norm. None when restoring, since x is not known then."""


def fitted(plan: Plan, max_bytes: int, advance: Advance) -> Plan:
    """The plan with lower bit rates, if its packed tables would be larger than `max_bytes`."""

    def read(table: Table, rows: slice) -> Tensor:
        chunk = table.source.read(rows)
        advance(chunk.nbytes)
        return _checked_floats(table, chunk, rows.start)

    tables = [FloatTable(table.source.shape, table.recipe, partial(read, table)) for table in plan.tables]
    recipes = fit_tables(tables, max_bytes, plan.range_search)
    return replace(plan, tables=list(map(Table.packed_as, plan.tables, recipes)))


def run(plan: Plan, advance: Advance) -> tuple[list[Outcome], int]:
    """Writes the target, which appears whole or not at all. Returns the outcomes and the file's size."""
    with _atomic.new_file(plan.target) as draft:
        with _writing(plan, draft) as write:
            outcomes = [
                _convert(table, plan.range_search, partial(write, table.name), advance)
                for table in plan.tables
            ]
            for other in plan.copied:
                for chunk in replace(other, shape=(math.prod(other.shape),)).chunks():
                    write(other.name, chunk)
                    advance(chunk.nbytes)
        return outcomes, draft.stat().st_size


@contextmanager
def _writing(plan: Plan, draft: Path) -> Iterator[Callable[[str, Tensor], object]]:
    layout = {table.name: table.result for table in plan.tables} | {t.name: t.meta() for t in plan.copied}
    _atomic.check_room(plan.target, draft, sum(tensor.nbytes for tensor in layout.values()))
    if plan.writes_npy:
        (table,) = plan.tables
        with npy.writing(draft, table.result, None if table.restores else table.recipe.name) as append:
            yield lambda _, rows: append(rows)
        return
    formats = {
        table.name + FORMAT_SUFFIX: format_tensor(table.recipe, torch.device("cpu"))
        for table in plan.tables
        if not table.restores
    }
    with tensor_files.writing(draft, layout | formats, plan.metadata) as writer:
        for name, tensor in formats.items():
            writer.write(name, tensor)
        yield writer.write


def _convert(
    table: Table, range_search: bool, write: Callable[[Tensor], object], advance: Advance
) -> Outcome:
    height = table.source.shape[0]
    step = max(1, _CHUNK_VALUES // max(1, table.width))
    sums = torch.zeros(2, dtype=torch.float64)
    if table.restores and not table.recorded and height > 0:
        _check_rate(table)
    for start in range(0, height, step):
        chunk = table.source.read(slice(start, start + step))
        if table.restores:
            write(_restore(table, chunk, start))
        else:
            x = _checked_floats(table, chunk, start)
            write(rows := rowwise.quantize(x, table.recipe.bits, range_search=range_search))
            sums += rowwise.errors(x, rows, table.recipe.bits).sum(0)
        advance(chunk.nbytes)

    before, after = (
        table.recipe.name if dtype == torch.uint8 else str(dtype).removeprefix("torch.")
        for dtype in (table.source.dtype, table.result.dtype)
    )
    error = None if table.restores else relative_error(sums)
    return Outcome(
        table.name, height, table.width, before, after, table.source.nbytes, table.result.nbytes, error
    )


def _checked_floats(table: Table, x: Tensor, first_row: int) -> Tensor:
    label = table.label
    if x.dtype == torch.float64:
        x, label = x.float(), f"{label}, as float32,"
    check_table(label, x, table.recipe, first_row)
    return x


def _check_rate(table: Table) -> None:
    """Refuses rows whose codes show another bit rate, judging by runs of rows from all over the table."""
    height, row_bytes = table.source.shape
    stride = math.ceil(height / _SAMPLE_RUNS)
    length = min(stride, math.ceil(_SAMPLE_BYTES / _SAMPLE_RUNS / row_bytes))
    sample = torch.cat(
        [table.source.read(slice(start, start + length)) for start in range(0, height, stride)]
    )
    if rate := bit_rate.other_rate(sample.numpy(), table.recipe.bits):
        raise ValueError(f"{table.label} is not {table.recipe.name}: its codes show rows of {rate} bits")


def _largest_magnitude(x: Tensor) -> float:
    return max(abs(float(end)) for end in torch.aminmax(x)) if x.numel() else 0.0


def _restore(table: Table, rows: Tensor, first_row: int) -> Tensor:
    check_rows(table.label, rows, table.recipe, first_row)
    if not table.recorded and (impossible := bit_rate.impossible_rows(rows.numpy(), table.recipe.bits)).any():
        raise ValueError(
            f"{table.label} is damaged or is not {table.recipe.name}: no quantizer writes the scale of "
            f"row {first_row + int(impossible.argmax())} at that rate; check --bits"
        )
    x = rowwise.dequantize(rows, table.recipe.bits, table.result.dtype)
    # Restoring saturates. That may mend the rounding of a value at the end of the range, but no more.
    if (top := torch.finfo(x.dtype).max) == _largest_magnitude(x):
        exact = rowwise.dequantize(rows, table.recipe.bits)
        if _largest_magnitude(exact) > top * _ROUNDING_ROOM:
            raise ValueError(f"{table.label} holds values beyond the range of {x.dtype}")
    return x
