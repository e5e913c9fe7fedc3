"""The `fp8` suite: the GEMM beside `torch._scaled_mm`, whole layers, and the quantizer beside a copy."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Final, TypeAlias

import torch
import typer
from torch import Tensor

from hemibit import fp8
from hemibit._text import Step
from hemibit.bench import columns, floor, fpx
from hemibit.bench.accuracy import fp8_tolerance
from hemibit.bench.driver import Rows, Suite, many
from hemibit.bench.fp8_operands import Check, Gemm, Operand, rotation_times, scaled_mm
from hemibit.bench.layers import LLAMA_70B, Shape, recipes_option, shapes_option, tokens_option
from hemibit.console.options import as_matrix_shape, one_of
from hemibit.console.output import Column, figure, percent, print_table, ratio
from hemibit.measure import timer
from hemibit.measure.machine import require_memory, with_shares
from hemibit.measure.timer import Call

ACCUMULATIONS: Final = {
    "accurate": {"fast_accum": False, "batch_invariant": False},
    "fast": {"fast_accum": True, "batch_invariant": False},
    "invariant": {"fast_accum": False, "batch_invariant": True},
}
BASELINES: Final = {"cuda": "_scaled_mm, row-wise", "cpu": "_scaled_mm, then the row scales"}
"""By device type. On a CPU, PyTorch takes only one scale for each operand."""

_THEIR_ACCURATE: Final = "baseline, accurate"
_THEIR_FAST: Final = "baseline, fast"
_GEMM_TOKENS: Final = {"cuda": (1, *(1 << power for power in range(4, 14))), "cpu": (1, 16, 256)}
_LAYER_TOKENS: Final = {"cuda": (1, 16, 64, 128, 256, 1024, 4096), "cpu": (1, 16, 256)}

# The summary has a line for each range of tokens, and for the GEMM also hemibit's mode and the baseline's.
_FEW: Final = ("M <= 128", range(1, 129))
_MANY: Final = ("M >= 256", range(256, 1 << 63))
_GEMM_RANGES: Final = (("accurate", "fast", _FEW), ("fast", "fast", _MANY), ("accurate", "accurate", _MANY))
_LAYER_RANGES: Final = (("M <= 64", range(1, 65)), ("64 < M < 256", range(65, 256)), _MANY)


@dataclass(frozen=True)
class GemmRow:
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
    baseline_error: float | None
    baseline_uniform_error: float | None
    baseline_us: float | None
    baseline_spread: float | None
    speedup: float | None
    fast_baseline_us: float | None
    speedup_over_fast: float | None
    between_baseline_us: float | None
    """This and `between_speedup` refer to the baseline's fast mode."""
    between_hemibit_us: float | None
    between_speedup: float | None


@dataclass(frozen=True)
class QuantizerRow:
    m: int
    k: int
    correct: bool
    mismatches: int
    """Codes and scales that differ from those of `plain_quantize`."""
    baseline: str
    baseline_us: float
    baseline_spread: float
    hemibit_us: float
    hemibit_spread: float
    gb_per_s: float
    share_of_copy: float


@dataclass(frozen=True)
class Summary:
    measured: str
    against: str
    tokens: str
    points: int
    geometric_mean: float
    worst: float
    worst_case: str


Row: TypeAlias = GemmRow | fpx.Row | QuantizerRow
_PARTS: Final = {GemmRow: "gemm", fpx.Row: "layers", QuantizerRow: "quantizer"}


class FP8(Suite[Row]):
    """Time FP8 GEMMs, layers and quantizing beside PyTorch."""

    example = "--parts gemm --shapes 4096x4096"
    parts = many(one_of(_PARTS.values()), "gemm,layers,quantizer", "gemm is the GEMM without quantizing.")
    shapes = shapes_option(LLAMA_70B, "2048x2048", "For gemm and layers.")
    tokens = tokens_option(
        None,
        None,
        "Default on a GPU: 1,16,32 .. 8192 for gemm, 1,16,64,128,256,1024,4096 for layers. "
        "On a CPU: 1,16,256.",
    )
    accumulations = many(one_of(ACCUMULATIONS), "accurate,fast", "For gemm: accurate, fast or invariant.")
    recipes = recipes_option("fp8,fp8-invariant,fp6-a8")
    eager = fpx.FPx.eager
    quantizer_shapes = many(as_matrix_shape, "8192x8192", cpu="2048x2048", metavar="MxK,MxK")

    def check(self) -> None:
        if self.eager and "layers" not in self.parts:
            raise typer.BadParameter("it times layers, which --parts leaves out", param_hint="--eager")
        self._gemm_tokens = self.tokens or _GEMM_TOKENS[self.device.type]
        self._layers = fpx.FPx(
            self.device,
            recipes=self.recipes,
            shapes=self.shapes,
            tokens=self.tokens or _LAYER_TOKENS[self.device.type],
            dtypes=[torch.bfloat16],
            eager=self.eager,
        )

    def run(self) -> Rows[Row]:
        self._layers.progress = self.progress  # the driver sets it after `check`
        for part in self.parts:
            if part == "layers":
                yield from self._layers.run()
            else:
                yield from self._gemm() if part == "gemm" else self._quantizer()

    def _gemm(self) -> Iterator[GemmRow]:
        """Checks every combination on normal and on uniform [0, 1) data, and times it on the normal."""
        for shape in self.shapes:
            _require_memory(shape, max(self._gemm_tokens), self.device)
        for done, (n, k) in with_shares(self.shapes):
            self.progress(Step(f"Timing the GEMM alone at {n}x{k}", done))
            yield from _run_shape(self.accumulations, (n, k), self._gemm_tokens, self.device)

    def _quantizer(self) -> Iterator[QuantizerRow]:
        for done, (m, k) in with_shares(self.quantizer_shapes):
            self.progress(Step(f"Timing the quantizer at {m}x{k}", done))
            yield _time_quantizer(_quantizer_input(m, k, self.device))

    def profile(self) -> str:
        if self.parts[0] == "layers":
            return self._layers.profile()
        if self.parts[0] == "quantizer":
            m, k = self.quantizer_shapes[0]
            timer.profile_launch(partial(fp8.quantize, _quantizer_input(m, k, self.device)))
            return f"quantizer, {m}x{k}"
        mode, (n, k), m = self.accumulations[0], self.shapes[0], self._gemm_tokens[0]
        _require_memory((n, k), m, self.device)
        x, w = _operands(torch.randn, (n, k), m, self.device)
        timer.profile_launch(partial(_matmul, mode, x, w))
        return f"{mode} GEMM, {n}x{k}, M = {m}, kernel {_kernel(mode, x, w)}"

    def record(self, row: Any) -> dict[str, Any]:
        return {"part": _PARTS[type(row)]} | asdict(row)

    def summary(self, rows: Sequence[Row]) -> list[Summary]:
        lines: list[Summary] = []
        gemms = [row for row in rows if isinstance(row, GemmRow)]
        for ours, theirs, tokens in _GEMM_RANGES:
            own = [row for row in gemms if row.accumulation == ours]
            speedups = {row: row.speedup_over_fast if theirs == "fast" else row.speedup for row in own}
            lines += _summarize(f"{ours} GEMM", f"torch {theirs}", *tokens, speedups)
        layers = [row for row in rows if isinstance(row, fpx.Row)]
        for recipe, group in columns.grouped(layers, lambda row: row.recipe).items():
            for tokens in _LAYER_RANGES:
                lines += _summarize(recipe, "dense", *tokens, {row: row.speedup for row in group})
        return lines

    def print(self, rows: Sequence[Row]) -> None:
        printers: dict[str, Callable[[Sequence[Any]], None]] = {
            "gemm": _print_gemm,
            "layers": self._layers.print,
            "quantizer": partial(print_table, _QUANTIZER_TITLE, _QUANTIZER),
        }
        for part, group in columns.grouped(rows, lambda row: _PARTS[type(row)]).items():
            printers[part](group)
        if summary := self.summary(rows):
            print_table("Speed-ups over all shapes", _SUMMARY, summary)


def _require_memory(shape: Shape, m: int, device: torch.device) -> None:
    n, k = shape
    # This allows for both kinds of data, one still in bf16, the outputs and the float64 reference.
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
) -> Iterator[GemmRow]:
    x, w = _operands(torch.randn, shape, max(tokens), device)
    uniform_x, uniform_w = _operands(torch.rand, shape, max(tokens), device)
    copies = timer.cold_copies(w, w.codes.nbytes, Operand.clone) if device.type == "cuda" else [w]
    for m in tokens:
        yield from _run_case(accumulations, Check.of(x[:m], w), Check.of(uniform_x[:m], uniform_w), copies)


def _run_case(
    accumulations: Sequence[str], normal: Check, uniform: Check, copies: Sequence[Operand]
) -> Iterator[GemmRow]:
    x, w = normal.x, normal.w
    device = x.codes.device
    baseline_names = {name: _THEIR_FAST if name == "fast" else _THEIR_ACCURATE for name in accumulations}
    gemms: dict[str, Gemm] = {name: partial(_matmul, name) for name in accumulations}
    for variant in sorted({_THEIR_FAST, *baseline_names.values()}):
        baseline = partial(scaled_mm, variant == _THEIR_FAST)
        if timer.is_accepted(partial(baseline, x, w)):
            gemms[variant] = baseline

    errors = {variant: (normal.error(gemm), uniform.error(gemm)) for variant, gemm in gemms.items()}
    calls: dict[str, list[Call]] = {
        variant: [partial(gemm, x, copy) for copy in copies] for variant, gemm in gemms.items()
    }
    times = rotation_times(calls, device)
    between: dict[str, float] = {}
    if device.type == "cuda" and len(x.codes) in timer.TOKENS_WITH_KERNEL_BETWEEN:
        variants = [variant for variant in calls if variant != _THEIR_ACCURATE]
        between = {variant: timer.graph_time(calls[variant], kernel_between=True).us for variant in variants}

    (m, k), n, fastest = x.codes.shape, len(w.codes), times.get(_THEIR_FAST)
    for name in accumulations:
        (error, uniform_error), ours, theirs = errors[name], times[name], times.get(baseline_names[name])
        their_error, their_uniform_error = errors.get(baseline_names[name], (None, None))
        limit = fp8_tolerance(name == "fast")
        yield GemmRow(
            accumulation=name,
            n=n,
            k=k,
            m=m,
            kernel=_kernel(name, x, w),
            # Fast accumulation promises nothing for a sum whose terms all have one sign.
            correct=error < limit and (name == "fast" or uniform_error < limit),
            error=error,
            uniform_error=uniform_error,
            hemibit_us=ours.us,
            hemibit_spread=ours.spread,
            tflops=2 * m * n * k / ours.us / 1e6,
            baseline=BASELINES[device.type],
            baseline_error=their_error,
            baseline_uniform_error=their_uniform_error,
            baseline_us=theirs.us if theirs else None,
            baseline_spread=theirs.spread if theirs else None,
            speedup=theirs.us / ours.us if theirs else None,
            fast_baseline_us=fastest.us if fastest else None,
            speedup_over_fast=fastest.us / ours.us if fastest else None,
            between_baseline_us=between.get(_THEIR_FAST),
            between_hemibit_us=between.get(name),
            between_speedup=between[_THEIR_FAST] / between[name] if _THEIR_FAST in between else None,
        )


def _matmul(accumulation: str, x: Operand, w: Operand) -> Tensor:
    return fp8.matmul(x.codes, x.scale, w.codes, w.scale, None, torch.bfloat16, **ACCUMULATIONS[accumulation])


def _kernel(accumulation: str, x: Operand, w: Operand) -> str:
    return fp8.kernel_for(x.codes, w.codes, torch.bfloat16, **ACCUMULATIONS[accumulation])


def plain_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """What `fp8.quantize` gives for finite bfloat16 rows, bit for bit."""
    top = torch.finfo(torch.float8_e4m3fn).max
    scale = (x.abs().amax(-1, keepdim=True) / top).float()
    scale[scale == 0] = 1
    return x.float().div_(scale).clamp_(-top, top).to(torch.float8_e4m3fn), scale


def _quantizer_input(m: int, k: int, device: torch.device) -> Tensor:
    # The input, its float32 form, two sets of codes, and the count of their differences.
    require_memory(f"quantizing {m}x{k}", 16 * m * k + timer.cold_bytes(device), device)
    torch.manual_seed(0)
    return torch.randn(m, k, dtype=torch.bfloat16, device=device)


def _time_quantizer(x: Tensor) -> QuantizerRow:
    (codes, scale), (plain_codes, plain_scale) = fp8.quantize(x), plain_quantize(x)
    mismatches = int(
        (codes.view(torch.uint8) != plain_codes.view(torch.uint8)).sum() + (scale != plain_scale).sum()
    )
    moved = x.nbytes + codes.nbytes + scale.nbytes
    ours, copy = floor.beside_copy(fp8.quantize, x, moved)
    return QuantizerRow(
        m=x.shape[0],
        k=x.shape[1],
        correct=mismatches == 0,
        mismatches=mismatches,
        baseline="copy",
        baseline_us=copy.us,
        baseline_spread=copy.spread,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        gb_per_s=moved / ours.us / 1e3,
        share_of_copy=copy.us / ours.us,
    )


def _summarize(
    measured: str, against: str, label: str, tokens: range, by_row: Mapping[Any, float | None]
) -> Iterator[Summary]:
    """Summarizes the rows in this range of tokens that have a baseline. Yields nothing if there are none."""
    speedups = {
        f"{row.n}x{row.k}, M = {row.m}": value for row, value in by_row.items() if value and row.m in tokens
    }
    if speedups:
        worst = min(speedups, key=speedups.__getitem__)
        mean = statistics.geometric_mean(speedups.values())
        yield Summary(measured, against, label, len(speedups), mean, speedups[worst], worst)


def _print_gemm(rows: Sequence[GemmRow]) -> None:
    groups = columns.grouped(rows, lambda row: f"{row.n}x{row.k}, {row.accumulation}")
    for title, group in groups.items():
        print_table(f"GEMM only, {title}", _GEMM, group)
    mode: Column[GemmRow] = Column("accumulation", lambda row: row.accumulation, words=True)
    columns.print_kernel_between([mode, columns.SHAPE, columns.M], "torch fast", rows)
    uniform: list[Column[str]] = [
        Column("case", str, words=True),
        Column("torch", lambda title: _largest(row.baseline_uniform_error for row in groups[title])),
        Column("hemibit", lambda title: _largest(row.uniform_error for row in groups[title])),
    ]
    print_table("The largest error on uniform [0, 1) data", uniform, groups)
    columns.print_legend(
        f"torch: {rows[0].baseline}, fast beside hemibit's fast mode and otherwise accurate; a dash where it "
        "refuses the case. over fast: the speed-up over its fast mode. Errors are relative to float64."
    )


def _largest(errors: Iterable[float | None]) -> str:
    known = [error for error in errors if error is not None]
    # Unlike Python's, a tensor's maximum keeps a NaN.
    return percent(float(torch.tensor(known).max()) if known else None, 2)


_GEMM: list[Column[GemmRow]] = [
    columns.M,
    Column("torch", lambda row: figure(row.baseline_us)),
    columns.HEMIBIT,
    Column("spread", lambda row: percent(max(row.baseline_spread or 0, row.hemibit_spread))),
    Column("speed-up", lambda row: ratio(row.speedup)),
    Column("over fast", lambda row: ratio(row.speedup_over_fast)),
    Column("torch error", lambda row: percent(row.baseline_error, 2)),
    Column("error", lambda row: percent(row.error, 2)),
    columns.OK,
    columns.KERNEL,
]
_QUANTIZER_TITLE: Final = "Quantizing bf16 to e4m3, beside a copy that moves as many bytes"
_QUANTIZER: list[Column[QuantizerRow]] = [
    Column("shape", lambda row: f"{row.m}x{row.k}"),
    Column("copy (us)", lambda row: figure(row.baseline_us)),
    Column("hemibit (us)", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(max(row.baseline_spread, row.hemibit_spread))),
    columns.GB_PER_S,
    Column("share of copy", lambda row: percent(row.share_of_copy)),
    columns.OK,
]
_SUMMARY: list[Column[Summary]] = [
    Column("measured", lambda line: line.measured, words=True),
    Column("against", lambda line: line.against, words=True),
    Column("tokens", lambda line: line.tokens, words=True),
    Column("points", lambda line: str(line.points)),
    Column("geometric mean", lambda line: ratio(line.geometric_mean)),
    Column("worst", lambda line: ratio(line.worst)),
    Column("at", lambda line: line.worst_case, words=True),
]
