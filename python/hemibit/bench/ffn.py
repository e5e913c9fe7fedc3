"""The `ffn` suite: Linear, squared ReLU, Linear, with everything that a call needs included."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemibit import fp8, sparse
from hemibit._text import Progress, Step
from hemibit.bench import columns
from hemibit.bench.accuracy import reference_linear
from hemibit.bench.driver import Rows, Suite, many, one
from hemibit.bench.fp8_operands import Operand, rotation_times, sample_of, scaled_mm
from hemibit.bench.layers import Shape, powers_of_two, tokens_option
from hemibit.console.options import as_matrix_shape, one_of
from hemibit.console.output import Column, figure, percent, ratio, verdict
from hemibit.measure import timer
from hemibit.measure.machine import require_memory, with_shares
from hemibit.nn.mlp import SquaredReLUMLP
from hemibit.recipes import FP8, Recipe, SparseActivationFP8, SparseFP8

BF16: Final = "bf16 eager"
BF16_COMPILED: Final = "bf16 compiled"
BASELINE: Final = "torch fp8"
RECIPES: Final[dict[str, Callable[..., Recipe]]] = {
    "fp8": FP8,
    "sparse-weights": partial(SparseFP8, prune=True),
    "sparse-activations": SparseActivationFP8,
}
"""Each takes `fast_accum`."""
TOLERANCE: Final = 3e-2


@dataclass(frozen=True)
class Row:
    variant: str
    accumulation: str
    """The mode of every FP8 variant, PyTorch's included. The bf16 variants are timed again for each mode."""
    features: int
    hidden: int
    m: int
    us: float
    spread: float
    speedup: float | None
    """The speed-up over the baseline, or None if PyTorch refuses the case."""
    speedup_over_bf16: float
    error_against_bf16: float
    """What quantizing and sparsity cost, as a relative norm. Pruning random weights costs a great deal."""
    error: float | None
    """The distance from the documented arithmetic in float64. Only hemibit's variants have one."""
    correct: bool
    kernel: str | None


class FFN(Suite[Row]):
    """Time the squared-ReLU feed-forward block beside PyTorch's."""

    example = "--tokens 64,4096"
    variants = many(one_of(RECIPES), ",".join(RECIPES), "hemibit's; PyTorch's are always timed.")
    sizes = one(as_matrix_shape, "8192x8192", "", cpu="1024x1024", metavar="FEATURESxHIDDEN")
    tokens = tokens_option(powers_of_two(64, 4096), "16,256")
    accumulations = many(one_of(("accurate", "fast")), "accurate,fast", "Of every FP8 variant.")

    def run(self) -> Rows[Row]:
        for mode in self.accumulations:
            yield from _run_mode(self.variants, mode, self.sizes, self.tokens, self.device, self.progress)

    def profile(self) -> str:
        variant, mode, m, (features, hidden) = (
            self.variants[0],
            self.accumulations[0],
            self.tokens[0],
            self.sizes,
        )
        recipe = RECIPES[variant](fast_accum=mode == "fast")
        block = SquaredReLUMLP.from_float(*_random_layers(self.sizes, m, self.device), recipe)
        timer.profile_launch(
            partial(block, torch.randn(m, features, dtype=torch.bfloat16, device=self.device))
        )
        return f"{variant} block, {mode}, {features}x{hidden}, M = {m}, kernels {block.kernel_for(m)}"

    def print(self, rows: Sequence[Row]) -> None:
        columns.print_groups(
            _COLUMNS, rows, lambda r: f"{r.features}x{r.hidden}, {r.m} tokens, {r.accumulation}"
        )
        columns.print_legend(
            f"The speed-up is over {BASELINE}: row-wise _scaled_mm after quantizers that are compiled on a "
            "GPU. Every FP8 variant accumulates as the title says. The weights are random, so sparsity costs "
            f"far more error than in a model trained for it. ok: within {TOLERANCE:.0%} of the documented "
            "arithmetic."
        )


def _run_mode(
    variants: Sequence[str],
    accumulation: str,
    sizes: Shape,
    tokens: Sequence[int],
    device: torch.device,
    progress: Progress,
) -> Iterator[Row]:
    """Times PyTorch's three variants and these of hemibit's. Only a GPU's baselines are compiled."""
    fast = accumulation == "fast"
    layers = _random_layers(sizes, max(tokens), device)
    dense = _copies([layer.weight for layer in layers], sum(layer.weight.nbytes for layer in layers), device)
    operands = [Operand(*fp8.quantize(layer.weight)) for layer in layers]
    quantized = _copies(operands, sum(operand.codes.nbytes for operand in operands), device)
    blocks = {name: _block_copies(layers, RECIPES[name](fast_accum=fast), device) for name in variants}

    for done, m in with_shares(tokens):
        progress(Step(f"Timing the block at {m} tokens, {accumulation}", done))
        x = torch.randn(m, sizes[0], dtype=torch.bfloat16, device=device)
        calls: dict[str, list[Callable[[], Tensor]]] = {
            BF16: [partial(_bf16_block, _squared_relu, x, *weights) for weights in dense]
        }
        build: Callable[..., Any] = _as_it_is
        if device.type == "cuda":
            torch.compiler.reset()  # each size gets kernels of its own, however many sizes there are
            build = partial(torch.compile, fullgraph=True, dynamic=False)
            activation = build(_squared_relu)
            calls[BF16_COMPILED] = [partial(_bf16_block, activation, x, *weights) for weights in dense]
        if all(timer.is_accepted(partial(scaled_mm, fast, weight[:16], weight)) for weight in operands):
            quantizers = build(_quantize), build(_activate_and_quantize)
            calls[BASELINE] = [partial(_fp8_block, fast, *quantizers, x, *weights) for weights in quantized]
        calls |= {name: [partial(block, x) for block in copies] for name, copies in blocks.items()}
        yield from _measure(
            calls, {name: copies[0] for name, copies in blocks.items()}, x, sizes[1], accumulation
        )


def _random_layers(sizes: Shape, m: int, device: torch.device) -> tuple[nn.Linear, nn.Linear]:
    features, hidden = sizes
    nbytes = 24 * features * hidden + 24 * m * (features + hidden) + 5 * timer.cold_bytes(device)
    require_memory(f"a block of {features}x{hidden} at M = {m}", nbytes, device)
    torch.manual_seed(0)
    up, down = (
        nn.Linear(k, n, False, device, torch.bfloat16).requires_grad_(False) for k, n in (sizes, sizes[::-1])
    )
    return up, down


def _copies(weights: Any, nbytes: int, device: torch.device) -> list[Any]:
    return timer.cold_copies(weights, nbytes, copy.deepcopy, timer.cold_bytes(device))


def _block_copies(
    layers: tuple[nn.Linear, nn.Linear], recipe: Recipe, device: torch.device
) -> list[SquaredReLUMLP]:
    block = SquaredReLUMLP.from_float(*layers, recipe)
    return _copies(block, block.up_proj.weight.nbytes + block.down_proj.weight.nbytes, device)


def _measure(
    calls: dict[str, list[Callable[[], Tensor]]],
    blocks: dict[str, SquaredReLUMLP],
    x: Tensor,
    hidden: int,
    accumulation: str,
) -> Iterator[Row]:
    m, features = x.shape
    sample = sample_of(m)
    outputs = {name: rotation[0]()[sample] for name, rotation in calls.items()}
    errors = {name: _distance(outputs[name], _documented(block, x[sample])) for name, block in blocks.items()}
    times = rotation_times(calls, x.device)
    bf16_us = min(time.us for name, time in times.items() if name in (BF16, BF16_COMPILED))
    for name, time in times.items():
        yield Row(
            variant=name,
            accumulation=accumulation,
            features=features,
            hidden=hidden,
            m=m,
            us=time.us,
            spread=time.spread,
            speedup=times[BASELINE].us / time.us if BASELINE in times else None,
            speedup_over_bf16=bf16_us / time.us,
            error_against_bf16=_distance(outputs[name], outputs[BF16]),
            error=errors.get(name),
            correct=errors.get(name, 0) < TOLERANCE,
            kernel=blocks[name].kernel_for(m) if name in blocks else None,
        )


def _documented(block: SquaredReLUMLP, x: Tensor) -> Tensor:
    def multiply(tokens: Tensor, weight: Tensor) -> Tensor:
        return reference_linear(fp8.dequantize(*fp8.quantize(tokens), torch.float32), weight)

    hidden = _squared_relu(multiply(x, block.up_proj.dequantize(torch.float32))).bfloat16()
    if isinstance(block.down_proj.recipe, SparseActivationFP8):
        hidden = sparse.prune(hidden)
    return multiply(hidden, block.down_proj.dequantize(torch.float32))


def _distance(y: Tensor, reference: Tensor) -> float:
    return float((y.float() - reference.float()).norm() / reference.float().norm())


def _as_it_is(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def _squared_relu(x: Tensor) -> Tensor:
    return x.relu().square()


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    top = torch.finfo(torch.float8_e4m3fn).max
    scale = (x.abs().amax(-1, keepdim=True).float() / top).clamp(min=1e-12)
    return (x.float() / scale).clamp(-top, top).to(torch.float8_e4m3fn), scale


def _activate_and_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    return _quantize(_squared_relu(x))


def _bf16_block(activation: Callable[[Tensor], Tensor], x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(activation(F.linear(x, up)), down)


def _fp8_block(
    fast: bool, first: Callable[..., Any], second: Callable[..., Any], x: Tensor, up: Operand, down: Operand
) -> Tensor:
    return scaled_mm(fast, Operand(*second(scaled_mm(fast, Operand(*first(x)), up))), down)


_COLUMNS: list[Column[Row]] = [
    Column("variant", lambda row: row.variant, words=True),
    Column("time", lambda row: figure(row.us)),
    Column("spread", lambda row: percent(row.spread)),
    Column("speed-up", lambda row: ratio(row.speedup)),
    Column("over bf16", lambda row: ratio(row.speedup_over_bf16)),
    Column("error vs bf16", lambda row: percent(row.error_against_bf16, 1)),
    Column("ok", lambda row: "" if row.error is None else verdict(row.correct), words=True),
    Column("kernels", lambda row: row.kernel or "", words=True),
]
