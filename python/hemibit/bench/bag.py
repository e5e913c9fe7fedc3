"""The `bag` suite: summing rows of a packed table, beside PyTorch's dense and quantized bags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit import rowwise
from hemibit._text import Step
from hemibit.bench import columns, tables
from hemibit.bench.accuracy import TOLERANCE
from hemibit.bench.driver import Rows, many, one
from hemibit.bench.layers import Shape
from hemibit.bench.tables import TableSuite, as_size, pytorch_operator, sampled_indices
from hemibit.console.options import as_bits, as_matrix_shape
from hemibit.console.output import Column, figure, print_table, ratio
from hemibit.measure import timer
from hemibit.measure.machine import require_memory, with_shares
from hemibit.measure.timer import Call, Method

_CHECKED_VALUES: Final = 1 << 22


@dataclass(frozen=True)
class Workload:
    shape: Shape
    bags: int
    bag_size: int

    @property
    def lookups(self) -> int:
        return self.bags * self.bag_size

    def indices(self, device: torch.device) -> Tensor:
        return torch.randint(self.shape[0], (self.lookups,), device=device)

    def offsets(self, device: torch.device) -> Tensor:
        return torch.arange(0, self.lookups, self.bag_size, device=device)

    def bytes_read(self, table: Tensor) -> int:
        return self.lookups * (table[0].nbytes + torch.int64.itemsize)


@dataclass(frozen=True)
class Row:
    bits: int
    rows: int
    width: int
    bags: int
    bag_size: int
    correct: bool
    error: float
    hemibit_us: float
    hemibit_spread: float
    gb_per_s: float
    """Counts the rows and indices that are read, and the sums that are written."""
    dense_us: float
    """F.embedding_bag on the fp16 table."""
    speedup_over_dense: float
    torch_us: float | None
    """PyTorch's quantized operator on the same packed table."""
    speedup: float | None


class Bag(TableSuite[Row]):
    """Time embedding bags beside PyTorch's dense and quantized ones."""

    example = "--shapes 1000000x64 --bits 4"
    bits = many(as_bits, "8,4,2")
    shapes = many(as_matrix_shape, "4000000x128,4096x128", "The tables.", metavar="RxC,RxC")
    batch_size = one(as_size, "8192", "Bags.")
    bag_size = one(as_size, "64", "Rows in each bag.")

    def run(self) -> Rows[Row]:
        workloads = [Workload(shape, self.batch_size, self.bag_size) for shape in self.shapes]
        for workload in workloads:
            _check_workload(workload, self.bits, self.device, self.method.cold_bytes)
        for done, workload in with_shares(workloads):
            self.progress(Step(f"Timing bags from {workload.shape[0]}x{workload.shape[1]}", done))
            dense = _random_table(workload, self.device)
            yield from (_measure(bits, workload, dense, self.method) for bits in self.bits)

    def profile(self) -> str:
        bits, (rows, width), device = self.bits[0], self.shapes[0], self.device
        workload = Workload((rows, width), self.batch_size, self.bag_size)
        _check_workload(workload, [bits], device, timer.COLD_BYTES)
        q = rowwise.quantize(_random_table(workload, device), bits)
        timer.profile_launch(
            partial(rowwise.embedding_bag, q, bits, workload.indices(device), workload.offsets(device))
        )
        return f"int{bits}, {self.batch_size} bags of {self.bag_size} rows from {rows}x{width}"

    def print(self, rows: Sequence[Row]) -> None:
        print_table(f"Summing {self.batch_size} bags of {self.bag_size} rows", _COLUMNS, rows)
        columns.print_legend(
            "spread: the range of hemibit's samples. fp16: F.embedding_bag on the dense table. torch: "
            "PyTorch's quantized operator on the same packed rows."
        )


def _check_workload(workload: Workload, bit_rates: Sequence[int], device: torch.device, cold: int) -> None:
    rows, width = workload.shape
    both_tables = rows * (2 * width + max(rowwise.row_bytes(width, bits) for bits in bit_rates))
    # This allows for three variants' indices, the dense one's scratch, two results and two checked bags.
    others = 48 * workload.lookups + 3 * cold + (8 * workload.bags + 16 * workload.bag_size) * width
    require_memory(f"bags from a table of {rows}x{width}", both_tables + others, device)


def _random_table(workload: Workload, device: torch.device) -> Tensor:
    torch.manual_seed(0)
    return torch.empty(workload.shape, dtype=torch.float16, device=device).uniform_(-1, 1)


def _measure(bits: int, workload: Workload, dense: Tensor, method: Method) -> Row:
    device = dense.device
    q, offsets = rowwise.quantize(dense, bits), workload.offsets(device)

    def variant(table: Tensor, bag: Callable[[Tensor], Tensor]) -> list[Call]:
        # With the same indices each time, the rows that they name would be found in cache.
        sets = timer.cold_copies(
            workload.indices(device),
            workload.bytes_read(table),
            lambda _: workload.indices(device),
            method.cold_bytes,
        )
        return [partial(bag, indices) for indices in sets]

    def ours(indices: Tensor) -> Tensor:
        return rowwise.embedding_bag(q, bits, indices, offsets)

    indices = workload.indices(device)
    sums = ours(indices)
    error = _error(sums, q, bits, indices.view(workload.bags, -1))

    variants = {
        "hemibit": variant(q, ours),
        "dense": variant(dense, lambda indices: F.embedding_bag(indices, dense, offsets, mode="sum")),
    }
    quantized = partial(pytorch_operator(bits, "rowwise_offsets"), q, offsets=offsets)
    if timer.is_accepted(partial(quantized, indices)):
        variants["torch"] = variant(q, quantized)
    times = method.times(variants, device)
    us, torch_us = times["hemibit"].us, times["torch"].us if "torch" in times else None
    return Row(
        bits=bits,
        rows=workload.shape[0],
        width=workload.shape[1],
        bags=workload.bags,
        bag_size=workload.bag_size,
        correct=error < TOLERANCE[torch.float32],
        error=error,
        hemibit_us=us,
        hemibit_spread=times["hemibit"].spread,
        gb_per_s=(workload.bytes_read(q) + sums.nbytes) / us / 1e3,
        dense_us=times["dense"].us,
        speedup_over_dense=times["dense"].us / us,
        torch_us=torch_us,
        speedup=torch_us and torch_us / us,
    )


def _error(sums: Tensor, q: Tensor, bits: int, bags: Tensor) -> float:
    """The largest error in a sample of the bags, against float64 sums of rows that PyTorch restores."""
    count, size = bags.shape
    checked = sampled_indices(count, max(2, _CHECKED_VALUES // (size * sums.shape[1])), q.device)
    rows = pytorch_operator(bits, "unpack")(q[bags[checked].flatten()].cpu())
    terms = rows.view(len(checked), size, -1).double()
    return float(((sums[checked].cpu() - terms.sum(1)).abs().amax(1) / terms.abs().sum(1).amax(1)).max())


_COLUMNS: list[Column[Row]] = [
    tables.SHAPE,
    Column("bits", lambda row: str(row.bits)),
    *tables.OURS,
    Column("fp16", lambda row: figure(row.dense_us)),
    Column("speed-up", lambda row: ratio(row.speedup_over_dense)),
    *tables.TORCH,
    columns.OK,
]
