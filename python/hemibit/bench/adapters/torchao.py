"""torchao's row-wise FP8 layers. Written against torchao 0.18."""

from collections.abc import Callable
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hemibit.recipes import FPx, Recipe, SparseActivationFP8, SparseFP8

# This is torchao's recommended tuning without its search in all directions, which compiles dozens of
# variants of each kernel. One compile thread is enough, since the suite's processes fill the cores.
_INDUCTOR: Final[dict[str, Any]] = {"coordinate_descent_tuning": True, "compile_threads": 1}
_MOST_TOKEN_COUNTS: Final = 256


def obstacle(recipe: Recipe, device: torch.device) -> str | None:
    if isinstance(recipe, FPx):
        return "it has no kernel for FPx weights with a scale per row"
    if isinstance(recipe, SparseActivationFP8):
        return "it has no layer with 2:4 activations"
    if recipe.batch_invariant:
        return "it has no batch-invariant mode"
    if isinstance(recipe, SparseFP8) and recipe.name != "fp8-sparse-fast":
        return "its 2:4 layer accumulates fast, so it is compared with fp8-sparse-fast alone"
    if recipe.fp8_activations and device.type != "cuda":
        return "its FP8 activations need a GPU"
    return None


def build(weight: Tensor, recipe: Recipe) -> Tensor:
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Linear(1, 1, bias=False, device="meta"))
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    quantize_(model, _config(recipe))
    quantized = model.get_parameter("0.weight")
    if type(quantized) is nn.Parameter:
        raise ValueError(f"torchao leaves a weight of shape {list(weight.shape)} unquantized")
    return quantized


def rounded(rows: Tensor, recipe: Recipe) -> Tensor:
    from torchao.quantization import Float8Tensor, PerRow

    values: Tensor = Float8Tensor.from_hp(rows, granularity=PerRow()).dequantize(torch.float32)
    return values


def settings(layer: object, recipe: Recipe, m: int) -> dict[str, Callable[..., Tensor]]:
    from torch._dynamo import config

    config.recompile_limit = _MOST_TOKEN_COUNTS
    compiled = torch.compile(_linear, fullgraph=True, dynamic=False, options=_INDUCTOR)
    # Without FP8 activations, an eager call writes the whole weight out in float32.
    return {"compiled": compiled, "eager": _linear} if recipe.fp8_activations else {"compiled": compiled}


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def _config(recipe: Recipe) -> Any:
    from torchao import quantization
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import Float8PackingFormat

    if not recipe.fp8_activations:
        return quantization.Float8WeightOnlyConfig(set_inductor_config=False)
    sparse = isinstance(recipe, SparseFP8)
    return quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=quantization.PerRow(),
        packing_format=Float8PackingFormat.SPARSE_CUTLASS if sparse else Float8PackingFormat.PLAIN,
        mm_config=Float8MMConfig(use_fast_accum=recipe.fast_accum),
        set_inductor_config=False,
    )
