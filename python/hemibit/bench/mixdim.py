"""The `mixdim` suite: restoring 8-bit rows of many widths that lie side by side."""

import itertools
import random
from collections.abc import Sequence
from functools import partial
from typing import Final

import torch
import typer
from torch import Tensor

from hemibit import rowwise
from hemibit.bench import columns, floor, tables
from hemibit.bench.driver import Rows, many, one
from hemibit.bench.rowwise import CODECS
from hemibit.bench.tables import (
    FBGEMM_DTYPES,
    CodecRow,
    Function,
    TableSuite,
    as_size,
    codec_row,
    fbgemm_operator,
    has_fbgemm,
    pytorch_operator,
)
from hemibit.console.options import as_dtype
from hemibit.console.output import Column, print_table
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, require_memory
from hemibit.measure.timer import Method

_DIM_UNIT: Final = 8


class MixDim(TableSuite[CodecRow]):
    """Time restoring many tables of mixed widths at once."""

    example = "--num_tables 64"
    batch_size = one(as_size, "512", "Rows.")
    num_tables = one(as_size, "256", "Tables side by side in each row.")
    min_dim = one(as_size, "1", "The least width, in units of 8 columns.")
    max_dim = one(as_size, "128", "The greatest width, in units of 8 columns.")
    dtypes = many(as_dtype, "fp32,fp16", "fp32, fp16 or bf16.")

    def check(self) -> None:
        if self.min_dim > self.max_dim:
            raise typer.BadParameter(
                f"{self.min_dim} is above --max-dim, {self.max_dim}", param_hint="--min-dim"
            )

    def run(self) -> Rows[CodecRow]:
        """The mixed rows to each dtype, and then the same bytes taken as rows of one width."""
        q, offsets = self._random_rows(self.method.cold_bytes)
        for dtype in self.dtypes:
            self.progress(f"Timing {self.num_tables} tables to {DTYPE_NAMES[dtype]}")
            yield _measure("mixed", q, _mixed_variants(offsets, dtype), dtype, self.method)
        self.progress("Timing the same bytes as one width")
        yield _measure("one width", q, _plain_variants(self.dtypes[0]), self.dtypes[0], self.method)

    def profile(self) -> str:
        q, offsets = self._random_rows(timer.COLD_BYTES)
        timer.profile_launch(partial(rowwise.dequantize_mixed, q, offsets, self.dtypes[0]))
        return f"{self.num_tables} tables, batch {self.batch_size}, {DTYPE_NAMES[self.dtypes[0]]}"

    def print(self, rows: Sequence[CodecRow]) -> None:
        case: list[Column[CodecRow]] = [
            Column("rows", lambda row: row.codec, words=True),
            Column("to", lambda row: row.dtype, words=True),
        ]
        print_table(
            f"Restoring {self.num_tables} tables of 8-bit rows", case + tables.codec_columns(rows), rows
        )
        columns.print_legend(f"{tables.CODEC_LEGEND} one width: the same bytes, taken as a single table.")

    def widths(self) -> list[int]:
        """The same widths that FBGEMM's benchmark draws."""
        draw = random.Random(0)
        return [_DIM_UNIT * draw.randint(self.min_dim, self.max_dim) for _ in range(self.num_tables)]

    def _random_rows(self, cold_bytes: int) -> tuple[Tensor, Tensor]:
        row_bytes = [rowwise.row_bytes(width, 8) for width in self.widths()]
        if sum(row_bytes) >= 1 << 31:
            raise ValueError(f"the tables' offsets are int32, and cannot reach {sum(row_bytes)} bytes")
        # The packed rows, and up to four float32 forms of them. The check runs on the CPU.
        nbytes = 18 * self.batch_size * sum(row_bytes)
        require_memory("checking these tables", nbytes, torch.device("cpu"))
        if self.device.type == "cuda":
            require_memory("restoring these tables", nbytes + 2 * cold_bytes, self.device)
        torch.manual_seed(0)
        parts = [rowwise.quantize(torch.randn(self.batch_size, width), 8) for width in self.widths()]
        offsets = torch.tensor([0, *itertools.accumulate(row_bytes)], dtype=torch.int32)
        return torch.cat(parts, dim=1).to(self.device), offsets.to(self.device)


def _mixed_variants(offsets: Tensor, dtype: torch.dtype) -> dict[str, Function]:
    unpack, row_bytes = pytorch_operator(8, "unpack"), offsets.diff().tolist()
    return {
        "hemibit": lambda q: rowwise.dequantize_mixed(q, offsets, dtype),
        "torch": lambda q: torch.cat(
            [unpack(part.contiguous()).to(dtype) for part in q.split(row_bytes, 1)], 1
        ),
        "fbgemm": fbgemm_operator("Fused8BitRowwiseQuantizedToFloatMixedDim", offsets, FBGEMM_DTYPES[dtype]),
    }


def _plain_variants(dtype: torch.dtype) -> dict[str, Function]:
    int8, unpack = CODECS["int8"](dtype), pytorch_operator(8, "unpack")
    return {"hemibit": int8.ours[1], "torch": lambda q: unpack(q).to(dtype), "fbgemm": int8.fbgemm[1]}


def _measure(
    name: str, q: Tensor, variants: dict[str, Function], dtype: torch.dtype, method: Method
) -> CodecRow:
    y = variants["hemibit"](q)
    correct = y.dtype == dtype and torch.equal(y.cpu(), variants["torch"](q.cpu()))
    if q.is_cuda:
        del variants["torch"]
    if not (has_fbgemm() and timer.is_accepted(partial(variants["fbgemm"], q))):
        del variants["fbgemm"]
    times = method.times_of({variant: (function, q) for variant, function in variants.items()})
    moved = q.nbytes + y.nbytes
    return codec_row(name, "restore", y, moved, correct, times, floor.copy_us(moved, q.device, method))
