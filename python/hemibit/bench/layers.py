"""What the suites of linear layers share: their options, random layers, and checked quantized copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemibit.bench.accuracy import layer_tolerance, multiplied_input, reference_linear, relative_error
from hemibit.bench.driver import many
from hemibit.console.options import RECIPES_HELP, as_count, as_matrix_shape
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, require_memory
from hemibit.measure.timer import Call
from hemibit.nn.linear import Linear
from hemibit.nn.weight import QuantizedWeight
from hemibit.recipes import Recipe, as_recipe

Shape: TypeAlias = tuple[int, int]
"""N and K: output and input features."""

LLAMA_70B: Final = "8192x8192,10240x8192,57344x8192,8192x28672"


def recipes_option(default: str) -> list[Recipe]:
    """--recipes. The weights are random, so a sparse recipe is allowed to prune them."""
    return many(partial(as_recipe, prune=True), default, RECIPES_HELP)


def shapes_option(gpu: str | None, cpu: str | None, help: str = "Output by input features.") -> list[Shape]:
    return many(as_matrix_shape, gpu, help, cpu=cpu, metavar="NxK,NxK")


def tokens_option(gpu: str | None, cpu: str | None, help: str = "Tokens a call.") -> list[int]:
    return many(as_count, gpu, help, cpu=cpu, metavar="M,M")


def powers_of_two(first: int, last: int) -> str:
    return ",".join(str(1 << power) for power in range(first.bit_length() - 1, last.bit_length()))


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
    # This allows for the dense weight in three dtypes, and each recipe's codes and buffer for timing reads.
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
    return [partial(F.linear, x, weight) for weight in weights]


@torch.no_grad()
def profile_layer(recipe: Recipe, shape: Shape, m: int, dtype: torch.dtype, device: torch.device) -> str:
    """Launches one case for a profiler, and describes it."""
    n, k = shape
    require_room(shape, m, 1, device)
    layer = Linear.from_float(random_layer(n, k, dtype, device), recipe)
    timer.profile_launch(partial(layer, torch.randn(m, k, dtype=dtype, device=device)))
    return f"{recipe.name}, {n}x{k}, {DTYPE_NAMES[dtype]}, M = {m}, kernel {layer.kernel_for(m)}"
