"""Random layers and their checked quantized forms, for the suites that time whole layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemibit.bench.accuracy import layer_tolerance, multiplied_input, reference_linear, relative_error
from hemibit.measure import timer
from hemibit.measure.machine import require_memory
from hemibit.measure.timer import Call
from hemibit.nn.linear import Linear
from hemibit.nn.weight import QuantizedWeight
from hemibit.recipes import Recipe

Shape: TypeAlias = tuple[int, int]
"""N and K: output and input features."""


@dataclass(frozen=True)
class Case:
    """A quantized layer and an input whose result has been checked."""

    layer: Linear
    x: Tensor
    error: float

    @property
    def correct(self) -> bool:
        return self.error < layer_tolerance(self.layer.recipe, self.layer.dtype)


def require_room(shape: Shape, m: int, recipes: int, device: torch.device) -> None:
    n, k = shape
    # The dense weight, its float32 and bfloat16 forms, and each recipe's codes and bytes to read.
    weights = n * k * (10 + 2 * recipes)
    activations = m * (16 * k + (16 + 4 * recipes) * n)
    copies = timer.cold_bytes(device) * (recipes + 2)
    require_memory(f"{n}x{k} at M = {m}", weights + activations + copies, device)


def random_layer(n: int, k: int, dtype: torch.dtype, device: torch.device) -> nn.Linear:
    torch.manual_seed(0)
    layer = nn.Linear(k, n, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.empty(n, k, dtype=dtype, device=device).normal_(std=k**-0.5), False)
    return layer


def checked_cases(dense: nn.Linear, recipes: Sequence[Recipe], tokens: Sequence[int]) -> list[list[Case]]:
    """For each number of tokens, a case for each recipe. The inputs are the first rows of the largest."""
    x = dense.weight.new_empty(max(tokens), dense.in_features).normal_()
    layers = [Linear.from_float(dense, recipe) for recipe in recipes]
    references = [
        reference_linear(multiplied_input(x, layer.recipe), layer.dequantize(torch.float32))
        for layer in layers
    ]
    return [
        [
            Case(layer, x[:m], relative_error(layer(x[:m]), reference[:m]))
            for layer, reference in zip(layers, references, strict=True)
        ]
        for m in tokens
    ]


def linear_calls(x: Tensor, weights: Sequence[Tensor | QuantizedWeight]) -> list[Call]:
    return [partial(F.linear, x, weight) for weight in weights]  # type: ignore[arg-type]
