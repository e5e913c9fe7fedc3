"""The `sparse` suite: GEMMs with a 2:4 operand, beside cuSPARSELt and beside dense FP8."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal, TypeAlias

import torch
import typer
from torch import Tensor

from hemibit import fp8, sparse
from hemibit._text import Step
from hemibit.bench import columns
from hemibit.bench.accuracy import fp8_tolerance, relative_error
from hemibit.bench.driver import Rows, Suite, many, switch
from hemibit.bench.fp8_operands import Check, Operand, rotation_times, scaled_mm
from hemibit.bench.layers import Shape, powers_of_two, shapes_option, tokens_option
from hemibit.console.options import one_of
from hemibit.console.output import Column, figure, percent, ratio
from hemibit.measure import timer
from hemibit.measure.machine import require_memory, with_shares
from hemibit.measure.timer import Call

SparseOperand: TypeAlias = Literal["weights", "activations"]

OPERANDS: Final[tuple[SparseOperand, ...]] = ("weights", "activations")

# PyTorch plans each cuSPARSELt call on the host, so its eager time cannot choose the graph's length.
_GRAPH_CALLS: Final = 48


@dataclass(frozen=True)
class Row:
    """A baseline's figures are None if it refused the case."""

    sparse: str
    accumulation: str
    fast_accum: bool
    n: int
    k: int
    m: int
    kernel: str
    correct: bool
    error: float
    hemibit_us: float
    hemibit_spread: float
    tflops: float
    """Counts the zeros too, as a dense GEMM would."""
    cusparselt_us: float | None
    cusparselt_error: float | None
    speedup: float | None
    dense_us: float
    """The faster of hemibit's and PyTorch's dense FP8 GEMMs."""
    speedup_over_dense: float


@dataclass(frozen=True)
class _Case:
    operand: SparseOperand
    fast: bool
    x: Operand
    w: Operand

    @classmethod
    def random(
        cls, operand: SparseOperand, fast: bool, shape: Shape, m: int, device: torch.device
    ) -> "_Case":
        n, k = shape
        require_memory(
            f"{n}x{k} at M = {m}", 8 * (n + m) * k + 10 * m * n + 2 * timer.cold_bytes(device), device
        )
        torch.manual_seed(0)

        def draw_sparse(*size: int, **kwargs: Any) -> Tensor:
            return sparse.prune(torch.randn(*size, **kwargs))

        draw_x, draw_w = (torch.randn, draw_sparse) if operand == "weights" else (draw_sparse, torch.randn)
        return cls(operand, fast, Operand.random(draw_x, m, k, device), Operand.random(draw_w, n, k, device))

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, the weight and the metadata, as `sparse.matmul` takes them."""
        values, meta = sparse.compress((self.w if self.operand == "weights" else self.x).codes)
        return (self.x.codes, values, meta) if self.operand == "weights" else (values, self.w.codes, meta)

    def multiply(self, xq: Tensor, wq: Tensor, meta: Tensor) -> Tensor:
        return sparse.matmul(
            xq, self.x.scale, wq, meta, self.w.scale, fast_accum=self.fast, sparse=self.operand
        )

    def kernel(self) -> str:
        return sparse.kernel_for(*self.tensors(), fast_accum=self.fast, sparse=self.operand)


class Sparse(Suite[Row]):
    """Time 2:4 FP8 GEMMs beside cuSPARSELt and dense FP8."""

    example = "--operands weights --tokens 16,512"
    operands = many(one_of(OPERANDS), ",".join(OPERANDS), "Which operand is 2:4.")
    shapes = shapes_option("8192x8192", "2048x2048")
    tokens = tokens_option(powers_of_two(16, 4096), "1,16,256")
    accumulations = many(one_of(("accurate", "fast")), None, "Default: accurate,fast.")
    accurate = switch("Short for --accumulations accurate.")

    def check(self) -> None:
        if self.accurate and self.accumulations:
            raise typer.BadParameter(
                "it is short for --accumulations accurate; give only one", param_hint="--accurate"
            )
        self._modes = self.accumulations or (["accurate"] if self.accurate else ["accurate", "fast"])
        self._operands = [operand for operand in OPERANDS if operand in self.operands]

    def run(self) -> Rows[Row]:
        for done, (mode, operand, shape) in with_shares(
            itertools.product(self._modes, self._operands, self.shapes)
        ):
            self.progress(Step(f"Timing sparse {operand} at {shape[0]}x{shape[1]}, {mode}", done))
            for m in self.tokens:
                yield _measure(_Case.random(operand, mode == "fast", shape, m, self.device))

    def profile(self) -> str:
        mode, operand, (n, k), m = self._modes[0], self._operands[0], self.shapes[0], self.tokens[0]
        case = _Case.random(operand, mode == "fast", (n, k), m, self.device)
        timer.profile_launch(partial(case.multiply, *case.tensors()))
        return f"sparse {operand}, {mode}, {n}x{k}, M = {m}, kernel {case.kernel()}"

    def print(self, rows: Sequence[Row]) -> None:
        columns.print_groups(
            _COLUMNS, rows, lambda r: f"GEMM only, sparse {r.sparse}, {r.n}x{r.k}, {r.accumulation}"
        )
        columns.print_legend(
            "cuSPARSELt runs the best algorithm of its search, without scales, and has no choice of "
            "accumulation; a dash marks a case that it refuses. over dense: beside the faster of hemibit's "
            "and PyTorch's dense FP8, in the same accumulation. Errors are relative to float64."
        )


def _copies(weight: Tensor) -> list[Tensor]:
    return timer.cold_copies(weight, weight.nbytes, Tensor.clone) if weight.is_cuda else [weight]


def _measure(case: _Case) -> Row:
    x, w = case.x, case.w
    check = Check.of(x, w)
    xq, wq, meta = case.tensors()
    error = check.error(lambda *_: case.multiply(xq, wq, meta))
    dense = [Operand(codes, w.scale) for codes in _copies(w.codes)]
    calls: dict[str, list[Call]] = {
        "hemibit": [
            partial(case.multiply, xq, copy, meta.clone() if case.operand == "weights" else meta)
            for copy in _copies(wq)
        ],
        "dense": [
            partial(fp8.matmul, x.codes, x.scale, c.codes, c.scale, fast_accum=case.fast) for c in dense
        ],
    }
    if timer.is_accepted(partial(scaled_mm, case.fast, x, w)):
        calls["their dense"] = [partial(scaled_mm, case.fast, x, copy) for copy in dense]
    their_error = None
    if cusparselt := _cusparselt(case):
        gemm, weight = cusparselt
        y = gemm(weight).T if case.operand == "weights" else gemm(weight)
        their_error = relative_error(y[check.sample] * x.scale[check.sample] * w.scale.T, check.reference)
        calls["cusparselt"] = [partial(gemm, copy) for copy in _copies(weight)]

    times = rotation_times(calls, x.codes.device, _GRAPH_CALLS)
    ours, theirs = times["hemibit"], times.get("cusparselt")
    dense_us = min(time.us for name, time in times.items() if name.endswith("dense"))
    (m, k), n = x.codes.shape, len(w.codes)
    return Row(
        sparse=case.operand,
        accumulation="fast" if case.fast else "accurate",
        fast_accum=case.fast,
        n=n,
        k=k,
        m=m,
        kernel=case.kernel(),
        correct=error < fp8_tolerance(case.fast),
        error=error,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        tflops=2 * m * n * k / ours.us / 1e6,
        cusparselt_us=None if theirs is None else theirs.us,
        cusparselt_error=their_error,
        speedup=None if theirs is None else theirs.us / ours.us,
        dense_us=dense_us,
        speedup_over_dense=dense_us / ours.us,
    )


def _cusparselt(case: _Case) -> tuple[Callable[[Tensor], Tensor], Tensor] | None:
    """cuSPARSELt's best GEMM as a function of the weight, and that weight. None if it refuses the case.

    It applies no scales, and writes the output in its own orientation: sparse rows by dense rows.
    """
    is_weight = case.operand == "weights"
    compressed, dense = (case.w.codes, case.x.codes) if is_weight else (case.x.codes, case.w.codes)
    search = getattr(getattr(torch._C, "_cusparselt", None), "mm_search", None)
    if not dense.is_cuda or search is None:
        return None
    try:
        packed = torch._cslt_compress(compressed)
        algorithm, split_k, split_mode, _ = search(packed, dense.T, None, None, torch.bfloat16, False)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError:
        return None

    def gemm(weight: Tensor) -> Tensor:
        a, b = (weight, dense) if is_weight else (packed, weight)
        return torch._cslt_sparse_mm(
            a, b.T, None, None, torch.bfloat16, False, algorithm, split_k, split_mode
        )

    return gemm, packed if is_weight else dense


_COLUMNS: list[Column[Row]] = [
    columns.M,
    Column("cuSPARSELt", lambda row: figure(row.cusparselt_us)),
    columns.HEMIBIT,
    columns.SPREAD,
    Column("speed-up", lambda row: ratio(row.speedup)),
    Column("over dense", lambda row: ratio(row.speedup_over_dense)),
    Column("error", lambda row: percent(row.error, 2)),
    columns.OK,
    columns.KERNEL,
]
