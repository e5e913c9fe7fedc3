"""Times layers on a GPU, by the method of every benchmark: from a graph, with cold weights."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit import fp8
from hemibit._text import Progress, Step
from hemibit.measure import timer
from hemibit.measure.machine import require_memory
from hemibit.nn.weight import quantize_weight
from hemibit.recipes import as_recipe
from hemibit.roofline.estimates import BF16, Shape

FP8_GEMM: Final = "fp8, GEMM only"
"""Stands in place of a recipe, for the GEMM of operands that are already quantized."""

Measured: TypeAlias = dict[tuple[Shape, str], float]
"""Seconds, by shape and recipe."""


@torch.no_grad()
def measure(
    shapes: Sequence[Shape], recipes: Sequence[str], device: torch.device, progress: Progress
) -> Measured:
    tokens_of: dict[tuple[int, int], list[int]] = defaultdict(list)
    for m, k, n in dict.fromkeys(shapes):
        tokens_of[k, n].append(m)
    for (k, n), tokens in tokens_of.items():
        # This allows for each operand in bf16 and quantized, and for a result inside and outside a graph.
        nbytes = 6 * n * k + 4 * max(tokens) * (k + n) + 2 * timer.cold_bytes(device)
        require_memory(f"timing {n}x{k} at M = {max(tokens)}", nbytes, device)
    measured: Measured = {}
    for index, ((k, n), tokens) in enumerate(tokens_of.items()):
        progress(Step(f"Timing {n}x{k} ({index + 1} of {len(tokens_of)})", index / len(tokens_of)))
        measured |= _measure_weight(k, n, tokens, recipes, device)
    return measured


def _measure_weight(
    k: int, n: int, tokens: Sequence[int], recipes: Sequence[str], device: torch.device
) -> Measured:
    generator = torch.Generator(device).manual_seed(0)
    w, x = (
        torch.randn(rows, k, dtype=torch.bfloat16, device=device, generator=generator)
        for rows in (n, max(tokens))
    )
    measured: Measured = {}
    for recipe in recipes:
        calls_for = _gemm_calls(w) if recipe == FP8_GEMM else _layer_calls(w, recipe)
        for m in tokens:
            measured[Shape(m, k, n), recipe] = timer.graph_time(calls_for(x[:m])).us * 1e-6
        del calls_for  # frees this recipe's copies of the weight before the next one's are made
    return measured


def _layer_calls(w: Tensor, recipe: str) -> Callable[[Tensor], list[timer.Call]]:
    copies: list[Any] = (
        timer.cold_copies(w, w.nbytes, Tensor.clone)
        if recipe == BF16
        else timer.cold_weights(quantize_weight(w, as_recipe(recipe, prune=True)))
    )
    return lambda x: [partial(F.linear, x, copy) for copy in copies]


def _gemm_calls(w: Tensor) -> Callable[[Tensor], list[timer.Call]]:
    codes, scale = fp8.quantize(w)
    copies = timer.cold_copies(codes, codes.nbytes, Tensor.clone)

    def calls_for(x: Tensor) -> list[timer.Call]:
        x_codes, x_scale = fp8.quantize(x)
        return [partial(fp8.matmul, x_codes, x_scale, copy, scale) for copy in copies]

    return calls_for
