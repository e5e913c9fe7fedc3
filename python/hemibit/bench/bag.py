"""The `bag` suite: summing rows of a packed table, beside PyTorch's dense and quantized bags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit import rowwise
from hemibit.bench import tables as codecs
from hemibit.bench.accuracy import TOLERANCE
from hemibit.bench.rowwise import Shape, spread_indices
from hemibit.measure import timer
from hemibit.measure.machine import Progress, require_memory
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
    """Of the rows and indices read, and the sums written."""
    dense_us: float
    """F.embedding_bag on the fp16 table."""
    speedup_over_dense: float
    torch_us: float | None
    """PyTorch's quantized operator on the same packed table."""
    speedup: float | None


def run(
    bit_rates: Sequence[int],
    workloads: Sequence[Workload],
    device: torch.device,
    method: Method,
    progress: Progress,
) -> list[Row]:
    """Checks and times each bit rate on each workload."""
    for workload in workloads:
        _check_workload(workload, bit_rates, device, method.cold_bytes)
    rows = []
    for workload in workloads:
        progress(f"Timing bags from {workload.shape[0]}x{workload.shape[1]}")
        dense = _random_table(workload, device)
        rows += [_measure(bits, workload, dense, method) for bits in bit_rates]
    return rows


def profile(bits: int, workload: Workload, device: torch.device) -> None:
    """Launches one case for a profiler."""
    _check_workload(workload, [bits], device, timer.COLD_BYTES)
    q = rowwise.quantize(_random_table(workload, device), bits)
    timer.profile_launch(
        partial(rowwise.embedding_bag, q, bits, workload.indices(device), workload.offsets(device))
    )


def _check_workload(workload: Workload, bit_rates: Sequence[int], device: torch.device, cold: int) -> None:
    rows, width = workload.shape
    tables = rows * (2 * width + max(rowwise.row_bytes(width, bits) for bits in bit_rates))
    # Indices for three sides and the dense one's scratch, two results, and the rows of the least check.
    others = 48 * workload.lookups + 3 * cold + (8 * workload.bags + 16 * workload.bag_size) * width
    require_memory(f"bags from a table of {rows}x{width}", tables + others, device)


def _random_table(workload: Workload, device: torch.device) -> Tensor:
    torch.manual_seed(0)
    return torch.empty(workload.shape, dtype=torch.float16, device=device).uniform_(-1, 1)


def _measure(bits: int, workload: Workload, dense: Tensor, method: Method) -> Row:
    device = dense.device
    q, offsets = rowwise.quantize(dense, bits), workload.offsets(device)

    def side(table: Tensor, bag: Callable[[Tensor], Tensor]) -> list[Call]:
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

    sides = {
        "hemibit": side(q, ours),
        "dense": side(dense, lambda indices: F.embedding_bag(indices, dense, offsets, mode="sum")),
    }
    quantized = partial(codecs.pytorch_operator(bits, "rowwise_offsets"), q, offsets=offsets)
    if timer.is_accepted(partial(quantized, indices)):
        sides["torch"] = side(q, quantized)
    times = method.times(sides, device)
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
    """That of the worst in a spread of bags, against float64 sums of rows that PyTorch restores."""
    count, size = bags.shape
    checked = spread_indices(count, max(2, _CHECKED_VALUES // (size * sums.shape[1])), q.device)
    rows = codecs.pytorch_operator(bits, "unpack")(q[bags[checked].flatten()].cpu())
    terms = rows.view(len(checked), size, -1).double()
    return float(((sums[checked].cpu() - terms.sum(1)).abs().amax(1) / terms.abs().sum(1).amax(1)).max())
