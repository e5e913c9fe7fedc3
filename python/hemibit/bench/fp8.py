"""The `fp8` suite's products of operands that are already quantized, beside `torch._scaled_mm`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import torch
from torch import Tensor

from hemibit import fp8
from hemibit.bench.accuracy import fp8_tolerance
from hemibit.bench.fp8_operands import Check, Operand, Product, rotation_times, scaled_mm
from hemibit.bench.layers import Shape
from hemibit.measure import timer
from hemibit.measure.machine import Progress, require_memory
from hemibit.measure.timer import Call, Timing

ACCUMULATIONS: Final = {
    "accurate": {"fast_accum": False, "batch_invariant": False},
    "fast": {"fast_accum": True, "batch_invariant": False},
    "invariant": {"fast_accum": False, "batch_invariant": True},
}
BASELINES: Final = {"cuda": "_scaled_mm, row-wise", "cpu": "_scaled_mm, then the row scales"}
"""By device type. On a CPU, PyTorch takes only one scale for each operand."""

_THEIR_ACCURATE: Final = "baseline, accurate"
_THEIR_FAST: Final = "baseline, fast"


@dataclass(frozen=True)
class Row:
    """One case in one accumulation. What the baseline refused, or what was not run, is None."""

    accumulation: str
    n: int
    k: int
    m: int
    kernel: str
    correct: bool
    error: float
    uniform_error: float
    hemibit_us: float
    hemibit_spread: float
    tflops: float
    baseline: str
    baseline_error: float | None = None
    baseline_uniform_error: float | None = None
    baseline_us: float | None = None
    baseline_spread: float | None = None
    speedup: float | None = None
    fast_baseline_us: float | None = None
    speedup_over_fast: float | None = None
    between_baseline_us: float | None = None
    """This and `between_speedup` refer to the baseline's fast mode."""
    between_hemibit_us: float | None = None
    between_speedup: float | None = None


@dataclass(frozen=True)
class _Result:
    error: float
    uniform_error: float
    time: Timing


def run(
    accumulations: Sequence[str],
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    device: torch.device,
    progress: Progress,
) -> list[Row]:
    """Checks every combination on normal and on uniform [0, 1) data, and times it on the normal."""
    for shape in shapes:
        _require_memory(shape, max(tokens), device)
    rows: list[Row] = []
    for n, k in shapes:
        progress(f"Timing the GEMM alone at {n}x{k}")
        rows += _run_shape(accumulations, (n, k), tokens, device)
    return rows


def profile(accumulation: str, shape: Shape, m: int, device: torch.device) -> str:
    """Launches one case for a profiler, and returns the name of its kernel."""
    _require_memory(shape, m, device)
    x, w = _operands(torch.randn, shape, m, device)
    timer.profile_launch(partial(_matmul, accumulation, x, w))
    return _kernel(accumulation, x, w)


def _require_memory(shape: Shape, m: int, device: torch.device) -> None:
    n, k = shape
    # Two kinds of data, one of them still in bf16; outputs; and the reference's panels in float64.
    nbytes = 4 * (n + m) * k + 10 * m * n + 8 * min(n, 4096) * k
    require_memory(f"{n}x{k} at M = {m}", nbytes + timer.cold_bytes(device), device)


def _operands(
    draw: Callable[..., Tensor], shape: Shape, m: int, device: torch.device
) -> tuple[Operand, Operand]:
    n, k = shape
    torch.manual_seed(0)
    return Operand.random(draw, m, k, device), Operand.random(draw, n, k, device)


def _run_shape(
    accumulations: Sequence[str], shape: Shape, tokens: Sequence[int], device: torch.device
) -> Iterator[Row]:
    x, w = _operands(torch.randn, shape, max(tokens), device)
    uniform_x, uniform_w = _operands(torch.rand, shape, max(tokens), device)
    copies = timer.cold_copies(w, w.codes.nbytes, Operand.clone) if device.type == "cuda" else [w]
    for m in tokens:
        yield from _run_case(accumulations, Check.of(x[:m], w), Check.of(uniform_x[:m], uniform_w), copies)


def _run_case(
    accumulations: Sequence[str], normal: Check, uniform: Check, copies: Sequence[Operand]
) -> Iterator[Row]:
    x, w = normal.x, normal.w
    device = x.codes.device
    rivals = {name: _THEIR_FAST if name == "fast" else _THEIR_ACCURATE for name in accumulations}
    products: dict[str, Product] = {name: partial(_matmul, name) for name in accumulations}
    for side in sorted({_THEIR_FAST, *rivals.values()}):
        baseline = partial(scaled_mm, side == _THEIR_FAST)
        if timer.is_accepted(partial(baseline, x, w)):
            products[side] = baseline

    errors = {side: (normal.error(product), uniform.error(product)) for side, product in products.items()}
    calls: dict[str, list[Call]] = {
        side: [partial(product, x, copy) for copy in copies] for side, product in products.items()
    }
    times = rotation_times(calls, device)
    results = {side: _Result(*errors[side], times[side]) for side in products}
    between: dict[str, float] = {}
    if device.type == "cuda" and len(x.codes) in timer.TOKENS_WITH_KERNEL_BETWEEN:
        sides = [side for side in calls if side != _THEIR_ACCURATE]
        between = {side: timer.graph_time(calls[side], kernel_between=True).us for side in sides}

    for name in accumulations:
        row = _row(name, x, w, results[name])
        if theirs := results.get(rivals[name]):
            row = _beside(row, theirs)
        if fastest := times.get(_THEIR_FAST):
            row = replace(row, fast_baseline_us=fastest.us, speedup_over_fast=fastest.us / row.hemibit_us)
        yield replace(
            row,
            between_baseline_us=between.get(_THEIR_FAST),
            between_hemibit_us=between.get(name),
            between_speedup=between[_THEIR_FAST] / between[name] if _THEIR_FAST in between else None,
        )


def _row(accumulation: str, x: Operand, w: Operand, ours: _Result) -> Row:
    (m, k), n = x.codes.shape, len(w.codes)
    fast = ACCUMULATIONS[accumulation]["fast_accum"]
    limit = fp8_tolerance(fast)
    return Row(
        accumulation=accumulation,
        n=n,
        k=k,
        m=m,
        kernel=_kernel(accumulation, x, w),
        # Fast accumulation promises nothing for a sum whose terms all have one sign.
        correct=ours.error < limit and (fast or ours.uniform_error < limit),
        error=ours.error,
        uniform_error=ours.uniform_error,
        hemibit_us=ours.time.us,
        hemibit_spread=ours.time.spread,
        tflops=2 * m * n * k / ours.time.us / 1e6,
        baseline=BASELINES[x.codes.device.type],
    )


def _beside(row: Row, theirs: _Result) -> Row:
    return replace(
        row,
        baseline_error=theirs.error,
        baseline_uniform_error=theirs.uniform_error,
        baseline_us=theirs.time.us,
        baseline_spread=theirs.time.spread,
        speedup=theirs.time.us / row.hemibit_us,
    )


def _matmul(accumulation: str, x: Operand, w: Operand) -> Tensor:
    return fp8.matmul(x.codes, x.scale, w.codes, w.scale, None, torch.bfloat16, **ACCUMULATIONS[accumulation])


def _kernel(accumulation: str, x: Operand, w: Operand) -> str:
    return fp8.kernel_for(x.codes, w.codes, torch.bfloat16, **ACCUMULATIONS[accumulation])
