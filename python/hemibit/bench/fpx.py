"""The `fpx` suite: a whole layer beside PyTorch's dense one. The `fp8` suite times its layers here too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemibit.bench import floor
from hemibit.bench.layers import Case, Shape, checked_cases, linear_calls, random_layer, require_room
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, Progress
from hemibit.measure.timer import Call, Timing
from hemibit.nn.linear import Linear
from hemibit.recipes import Recipe

# The defaults, by device type.
SHAPES: Final = {"cuda": ((8192, 8192), (10240, 8192), (57344, 8192), (8192, 28672)), "cpu": ((8192, 8192),)}
TOKENS: Final = {"cuda": tuple(1 << power for power in range(10)), "cpu": (1, 16, 256)}
DTYPES: Final = {"cuda": (torch.float16, torch.bfloat16), "cpu": (torch.bfloat16, torch.float32)}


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


@torch.no_grad()
def run(
    recipes: Sequence[Recipe],
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    *,
    eager: bool,
    progress: Progress,
) -> list[Row]:
    """Checks and times every combination. `eager` adds wall times to those of a GPU."""
    for shape in shapes:
        require_room(shape, max(tokens), len(recipes), device)
    rows: list[Row] = []
    for n, k in shapes:
        for dtype in dtypes:
            progress(f"Timing layers of {n}x{k} in {DTYPE_NAMES[dtype]}")
            dense = random_layer(n, k, dtype, device)
            cases = checked_cases(dense, recipes, tokens)
            rows += _time_on_gpu(dense, cases, eager) if device.type == "cuda" else _time_on_cpu(dense, cases)
    return rows


@torch.no_grad()
def profile(recipe: Recipe, shape: Shape, m: int, dtype: torch.dtype, device: torch.device) -> str:
    """Launches one case for a profiler, and returns the name of its kernel."""
    require_room(shape, m, 1, device)
    layer = Linear.from_float(random_layer(*shape, dtype, device), recipe)
    timer.profile_launch(partial(layer, torch.randn(m, shape[1], dtype=dtype, device=device)))
    return layer.kernel_for(m)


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
        sides: dict[object, Call] = {
            name: partial(F.linear, x.to(w.dtype), w) for name, w in baselines.items()
        }
        for case, read in zip(cases, reads, strict=True):
            sides |= {case.layer: partial(case.layer, x), read: read}
        times = timer.cpu_times(sides)
        faster = min(baselines, key=lambda name: times[name].us)
        for case, read in zip(cases, reads, strict=True):
            yield _row(case, f"PyTorch {faster}", times[faster], times[case.layer], times[read].us)
