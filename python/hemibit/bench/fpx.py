"""The `fpx` suite: a whole layer beside PyTorch's dense one. The `fp8` suite times its layers here too."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemibit._text import Step
from hemibit.bench import columns, floor, pytorch_int4
from hemibit.bench.driver import Rows, Suite, many, switch
from hemibit.bench.layers import (
    LLAMA_70B,
    Case,
    checked_cases,
    linear_calls,
    powers_of_two,
    profile_layer,
    random_layer,
    recipes_option,
    require_room,
    shapes_option,
    tokens_option,
)
from hemibit.console.options import as_dtype
from hemibit.console.output import Column, figure, percent, print_table, ratio
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, with_shares
from hemibit.measure.timer import Call, Timing


@dataclass(frozen=True)
class Row:
    """One case. The times of the variants that were not run are None."""

    recipe: str
    dtype: str
    n: int
    k: int
    m: int
    kernel: str
    correct: bool
    error: float
    baseline: str
    baseline_us: float
    baseline_spread: float
    hemibit_us: float
    hemibit_spread: float
    speedup: float
    gb_per_s: float
    tflops: float
    weight_bytes: int
    read_us: float
    share_of_read: float
    between_baseline_us: float | None = None
    between_hemibit_us: float | None = None
    between_speedup: float | None = None
    eager_baseline_us: float | None = None
    eager_hemibit_us: float | None = None
    eager_speedup: float | None = None


class FPx(Suite[Row]):
    """Time weight-only layers beside PyTorch's dense ones."""

    example = "--shapes 4096x4096 --tokens 1,16"
    recipes = recipes_option("fp6")
    shapes = shapes_option(LLAMA_70B, "8192x8192")
    tokens = tokens_option(powers_of_two(1, 512), "1,16,256")
    dtypes = many(as_dtype, "fp16,bf16", cpu="bf16,fp32")
    eager = switch("On a GPU, add wall times beside nn.Linear.")

    def check(self) -> None:
        if self.eager:
            self.require_gpu("--eager")

    @torch.no_grad()
    def run(self) -> Rows[Row]:
        for shape in self.shapes:
            require_room(shape, max(self.tokens), len(self.recipes), self.device)
        for done, ((n, k), dtype) in with_shares(itertools.product(self.shapes, self.dtypes)):
            self.progress(Step(f"Timing layers of {n}x{k} in {DTYPE_NAMES[dtype]}", done))
            dense = random_layer(n, k, dtype, self.device)
            cases = checked_cases(dense, self.recipes, self.tokens)
            on_gpu = self.device.type == "cuda"
            yield from _time_on_gpu(dense, cases, self.eager) if on_gpu else _time_on_cpu(dense, cases)

    def profile(self) -> str:
        return profile_layer(self.recipes[0], self.shapes[0], self.tokens[0], self.dtypes[0], self.device)

    def print(self, rows: Sequence[Row]) -> None:
        for title, group in columns.grouped(rows, lambda r: f"{r.recipe}, {r.n}x{r.k}, {r.dtype}").items():
            print_table(f"{title}; reading the weights takes {figure(group[0].read_us)} us", _TIMES, group)
        columns.print_kernel_between(_CASE, "dense", rows)
        if self.eager:
            print_table("Eager wall time", _CASE + _EAGER, rows)
        baselines = sorted({row.baseline for row in rows})
        dense = baselines[0] if len(baselines) == 1 else f"the faster of {' and '.join(baselines)}"
        columns.print_legend(
            f"dense: {dense}. spread: the larger of the two ranges of samples. read: speed as a "
            "share of merely reading the packed weights."
        )


def _row(case: Case, baseline: str, theirs: Timing, ours: Timing, read_us: float) -> Row:
    weight, m = case.layer.weight, len(case.x)
    n, k = weight.shape
    moved = weight.nbytes + m * (n + k) * case.x.element_size()
    return Row(
        recipe=weight.recipe.name,
        dtype=DTYPE_NAMES[weight.dtype],
        n=n,
        k=k,
        m=m,
        kernel=weight.kernel_for(m),
        correct=case.correct,
        error=case.error,
        baseline=baseline,
        baseline_us=theirs.us,
        baseline_spread=theirs.spread,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        speedup=theirs.us / ours.us,
        gb_per_s=moved / ours.us / 1e3,
        tflops=2 * m * n * k / ours.us / 1e6,
        weight_bytes=weight.nbytes,
        read_us=read_us,
        share_of_read=read_us / ours.us,
    )


def _time_on_gpu(dense: nn.Linear, table: list[list[Case]], eager: bool) -> Iterator[Row]:
    device = dense.weight.device
    dense_copies = timer.cold_copies(dense.weight.detach(), dense.weight.nbytes, Tensor.clone)
    weights = [case.layer.weight for case in table[0]]
    packed_copies = [timer.cold_weights(weight) for weight in weights]
    for cases in table:
        x = cases[0].x
        dense_calls = linear_calls(x, dense_copies)
        baseline = timer.graph_time(dense_calls)
        between = None
        if len(x) in timer.TOKENS_WITH_KERNEL_BETWEEN:
            between = timer.graph_time(dense_calls, kernel_between=True).us
        for case, copies in zip(cases, packed_copies, strict=True):
            calls = linear_calls(x, copies)
            read_us = floor.gpu_read_us(copies[0].nbytes, device)
            row = _row(case, "cuBLAS", baseline, timer.graph_time(calls), read_us)
            if between is not None:
                ours = timer.graph_time(calls, kernel_between=True).us
                row = replace(
                    row, between_baseline_us=between, between_hemibit_us=ours, between_speedup=between / ours
                )
            yield _with_wall_times(row, dense, case) if eager else row


def _with_wall_times(row: Row, dense: nn.Linear, case: Case) -> Row:
    times = timer.wall_times({layer: partial(layer, case.x) for layer in (dense, case.layer)}, case.x.device)
    theirs, ours = times[dense].us, times[case.layer].us
    return replace(row, eager_baseline_us=theirs, eager_hemibit_us=ours, eager_speedup=theirs / ours)


def _time_on_cpu(dense: nn.Linear, table: list[list[Case]]) -> Iterator[Row]:
    # Which of PyTorch's two dtypes is faster depends on the processor and on M.
    baselines = {DTYPE_NAMES[dtype]: dense.weight.to(dtype) for dtype in (torch.bfloat16, torch.float32)}
    reads = [floor.cpu_read(case.layer.weight.nbytes) for case in table[0]]
    for cases in table:
        x = cases[0].x
        variants: dict[object, Call] = {
            name: partial(F.linear, x.to(w.dtype), w) for name, w in baselines.items()
        }
        rivals = [pytorch_int4.calls(case.layer.recipe, dense.weight.shape, x) for case in cases]
        for case, read, own in zip(cases, reads, rivals, strict=True):
            variants |= {case.layer: partial(case.layer, x), read: read}
            variants |= {(name, case.layer): call for name, call in own.items()}
        times = timer.cpu_times(variants)
        for case, read, own in zip(cases, reads, rivals, strict=True):
            theirs = {name: times[name] for name in baselines} | {
                name: times[name, case.layer] for name in own
            }
            faster = min(theirs, key=lambda name: theirs[name].us)
            yield _row(case, f"PyTorch {faster}", theirs[faster], times[case.layer], times[read].us)


_CASE: list[Column[Row]] = [
    columns.RECIPE,
    columns.SHAPE,
    Column("dtype", lambda row: row.dtype, words=True),
    columns.M,
]
_TIMES: list[Column[Row]] = [
    columns.M,
    Column("dense", lambda row: figure(row.baseline_us)),
    columns.HEMIBIT,
    Column("spread", lambda row: percent(max(row.baseline_spread, row.hemibit_spread))),
    columns.SPEEDUP,
    columns.GB_PER_S,
    Column("TFLOPS", lambda row: figure(row.tflops)),
    Column("read", lambda row: percent(row.share_of_read)),
    columns.OK,
    columns.KERNEL,
]
_EAGER: list[Column[Row]] = [
    Column("nn.Linear", lambda row: figure(row.eager_baseline_us)),
    Column("hb.Linear", lambda row: figure(row.eager_hemibit_us)),
    Column("speed-up", lambda row: ratio(row.eager_speedup)),
]
