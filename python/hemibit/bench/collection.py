"""The `tables` suite: a collection of tables in one call, beside a loop over its bags and beside FBGEMM."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit import rowwise
from hemibit._text import Step
from hemibit.bench import columns
from hemibit.bench.accuracy import TOLERANCE
from hemibit.bench.driver import Rows, many, one
from hemibit.bench.tables import TableSuite, as_size, has_fbgemm
from hemibit.console.options import as_bits, one_of, whole_number
from hemibit.console.output import Column, figure, print_table, ratio
from hemibit.measure import timer
from hemibit.measure.machine import require_memory, with_shares
from hemibit.measure.timer import Method
from hemibit.nn.collection import EmbeddingBagCollection
from hemibit.nn.embedding import EmbeddingBag

Batch: TypeAlias = tuple[Tensor, Tensor]
"""Indices and offsets."""

_WIDTHS: Final = (8, 16, 32, 64, 128, 256)
_PARETO_SHAPE: Final = 1.2
_MOST_BATCHES: Final = 32


@dataclass(frozen=True)
class Workload:
    tables: int
    rows: int
    bits: int
    bags: int
    bag_size: int
    lengths: str

    @property
    def widths(self) -> list[int]:
        return list(itertools.islice(itertools.cycle(_WIDTHS), self.tables))

    @property
    def lookups(self) -> int:
        return self.tables * self.bags * self.bag_size

    @property
    def row_bytes(self) -> int:
        """Of one row from each table."""
        return sum(rowwise.row_bytes(width, self.bits) for width in self.widths)

    def batch(self, device: torch.device) -> Batch:
        """Every feature has as many lookups, however they are spread over its bags."""
        shape = self.tables, self.bags
        shares = (
            torch.ones(shape) if self.lengths == "even" else (1 - torch.rand(shape)) ** (-1 / _PARETO_SHAPE)
        )
        ends = shares.double().cumsum(1)
        ends = (ends / ends[:, -1:] * self.bags * self.bag_size).round()
        ends += torch.arange(self.tables)[:, None] * self.bags * self.bag_size
        indices = torch.randint(self.rows, (self.lookups,), dtype=torch.int32)
        return indices.to(device), F.pad(ends.flatten(), (1, 0)).int().to(device)


@dataclass(frozen=True)
class Row:
    tables: int
    rows: int
    bits: int
    bags: int
    bag_size: int
    lengths: str
    correct: bool
    """Whether the result has the bits of the loop's, and is close to FBGEMM's."""
    hemibit_us: float
    hemibit_spread: float
    loop_us: float
    """Each table's own bag on indices that are split already, and a `cat`."""
    speedup_over_loop: float
    fbgemm_us: float | None
    speedup_over_fbgemm: float | None


class Tables(TableSuite[Row]):
    """Time a collection of tables beside a loop over its bags, and on a CPU beside FBGEMM."""

    example = "--num-tables 26 --bits 4"
    num_tables = many(whole_number(1, 4096), "26,256", "Their widths go 8, 16 .. 256, and round again.")
    rows = one(as_size, "100000", "Rows in each table.")
    bits = many(as_bits, "8,4")
    batch_size = one(as_size, "512", "Bags for each table.")
    bag_size = one(as_size, "20", "Rows in a bag, on average.")
    lengths = many(one_of(("even", "power")), "even,power", "Bags of one size, or sizes by a power law.")

    def workloads(self) -> list[Workload]:
        cases = itertools.product(self.num_tables, self.bits, self.lengths)
        workloads = [
            Workload(n, self.rows, bits, self.batch_size, self.bag_size, each) for n, bits, each in cases
        ]
        for each in workloads:
            if each.lookups >= 2**31:
                raise ValueError(f"a batch may have under 2^31 lookups, got {each.lookups}")
            # This allows for FBGEMM's copy of the tables, a float table, four results, and the batches.
            size = each.rows * (2 * each.row_bytes + 4 * max(_WIDTHS)) + 16 * each.bags * sum(each.widths)
            require_memory(
                f"a collection of {each.tables} tables", size + 8 * _MOST_BATCHES * each.lookups, self.device
            )
        return workloads

    def run(self) -> Rows[Row]:
        for done, workload in with_shares(self.workloads()):
            self.progress(Step(f"Timing {workload.tables} tables at {workload.bits} bits", done))
            yield _measure(workload, self.device, self.method)

    def profile(self) -> str:
        workload = self.workloads()[0]
        timer.profile_launch(partial(_collection(workload, self.device), *workload.batch(self.device)))
        return (
            f"int{workload.bits}, {workload.tables} tables, {workload.bags} bags of {workload.bag_size} rows"
        )

    def print(self, rows: Sequence[Row]) -> None:
        title = f"Summing {self.batch_size} bags of {self.bag_size} rows from each table of {self.rows} rows"
        print_table(title, _COLUMNS, rows)
        columns.print_legend(
            "spread: the range of hemibit's samples. loop: each table's own bag, and a cat. FBGEMM: "
            "IntNBitTableBatchedEmbeddingBagsCodegen with the same values."
        )


def _random_rows(workload: Workload, width: int, device: torch.device) -> Tensor:
    """FBGEMM's scales and biases are float16 at 8 bits too, so these are rounded to values that it holds."""
    x = torch.empty(workload.rows, width, device=device).uniform_(-1, 1)
    rows = rowwise.quantize(x, workload.bits)
    if workload.bits == 8:
        rows[:, width:] = rows[:, width:].contiguous().view(torch.float32).half().float().view(torch.uint8)
    return rows


def _collection(workload: Workload, device: torch.device) -> EmbeddingBagCollection:
    """Tables of one width have the same values, in memory of their own."""
    torch.manual_seed(0)
    packed = {width: _random_rows(workload, width, device) for width in dict.fromkeys(workload.widths)}
    recipe = f"int{workload.bits}-rows"
    return EmbeddingBagCollection(
        EmbeddingBag.from_pretrained(packed[width].clone(), recipe=recipe, mode="sum")
        for width in workload.widths
    )


def _fbgemm(tables: EmbeddingBagCollection, bits: int) -> Callable[[Tensor, Tensor], Tensor]:
    """FBGEMM's module with the same values."""
    fbgemm: Any = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
    kind, host = fbgemm.SparseType[f"INT{bits}"], fbgemm.EmbeddingLocation.HOST
    size = rowwise.row_bytes(0, bits)
    weights = []
    for bag in tables:
        codes, scales = bag.weight.rows[:, :-size], bag.weight.rows[:, -size:]
        weights.append(
            (codes, scales.contiguous().view(torch.float32).half().view(torch.uint8) if bits == 8 else scales)
        )
    module: Callable[[Tensor, Tensor], Tensor] = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", *bag.weight.shape, kind, host) for bag in tables],
        weight_lists=weights,
        device="cpu",
        output_dtype=fbgemm.SparseType.FP32,
    )
    return module


def _by_table(batch: Batch, workload: Workload) -> Iterator[Batch]:
    indices, offsets = batch
    starts = offsets[:-1].view(workload.tables, -1)
    return zip(indices.view(workload.tables, -1), starts - starts[:, :1], strict=True)


def _measure(workload: Workload, device: torch.device, method: Method) -> Row:
    tables = _collection(workload, device)

    def loop(batches: Sequence[Batch]) -> Tensor:
        return torch.cat([bag(*batch) for bag, batch in zip(tables, batches, strict=True)], dim=1)

    # With the same indices each time, the rows that they name would be found in cache.
    read = workload.bags * workload.bag_size * workload.row_bytes
    batches = timer.cold_copies(
        workload.batch(device), read, lambda _: workload.batch(device), method.cold_bytes, _MOST_BATCHES
    )
    variants = {
        "hemibit": [partial(tables, *batch) for batch in batches],
        "loop": [partial(loop, list(_by_table(batch, workload))) for batch in batches],
    }
    sums = variants["hemibit"][0]()
    correct = torch.equal(sums, variants["loop"][0]())
    if device.type == "cpu" and has_fbgemm():
        peer = _fbgemm(tables, workload.bits)
        variants["fbgemm"] = [partial(peer, *batch) for batch in batches]
        # No value is beyond 1, so a bag's length bounds its summed magnitudes.
        tolerance = TOLERANCE[torch.float32]
        lengths = batches[0][1].diff().view(workload.tables, -1, 1)
        errors = (sums - variants["fbgemm"][0]()).abs_().split(workload.widths, dim=1)
        correct &= all((error <= tolerance * n).all() for error, n in zip(errors, lengths, strict=True))

    times = method.times(variants, device)
    us, fbgemm_us = times["hemibit"].us, times["fbgemm"].us if "fbgemm" in times else None
    return Row(
        **vars(workload),
        correct=correct,
        hemibit_us=us,
        hemibit_spread=times["hemibit"].spread,
        loop_us=times["loop"].us,
        speedup_over_loop=times["loop"].us / us,
        fbgemm_us=fbgemm_us,
        speedup_over_fbgemm=fbgemm_us and fbgemm_us / us,
    )


_COLUMNS: list[Column[Row]] = [
    Column("tables", lambda row: str(row.tables)),
    Column("bits", lambda row: str(row.bits)),
    Column("lengths", lambda row: row.lengths, words=True),
    columns.HEMIBIT,
    columns.SPREAD,
    Column("loop", lambda row: figure(row.loop_us)),
    Column("speed-up", lambda row: ratio(row.speedup_over_loop)),
    Column("FBGEMM", lambda row: figure(row.fbgemm_us)),
    Column("speed-up", lambda row: ratio(row.speedup_over_fbgemm)),
    columns.OK,
]
