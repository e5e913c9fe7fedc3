"""Humming's layers, with a scale per row and per token. Written against humming-kernels 0.1.21."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hemibit.recipes import FP8, FPx, Recipe


def obstacle(recipe: Recipe, device: torch.device) -> str | None:
    if device.type != "cuda":
        return "it needs a GPU"
    if not isinstance(recipe, FPx | FP8):
        return "it has no 2:4 kernel"
    if recipe.fp8_activations and not recipe.fast_accum:
        return "it leaves row-wise FP8 sums in the tensor cores, as the -fast recipes do"
    return None


def build(weight: Tensor, recipe: Recipe) -> Any:
    from humming.layer import HummingLayer

    inputs = {"dtype": "float8e4m3"} if recipe.fp8_activations else None
    with weight.device:
        layer = HummingLayer(*weight.shape, _schema(recipe), inputs, torch_dtype=weight.dtype)
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def rounded(rows: Tensor, recipe: Recipe) -> Tensor:
    schema = _schema(recipe)
    values: Tensor = schema.dequant_tensors(schema.quant_tensor(rows, schema, rows.dtype))
    return values


def settings(layer: Any, recipe: Recipe, m: int) -> dict[str, Callable[..., Tensor]]:
    """Humming's choice of kernel, with and without programmatic dependent launch."""
    from humming.tune import get_heuristics_config

    # Without an explicit configuration, Humming would compile the kernels for every M.
    chosen = get_heuristics_config(layer.humming_config, shape_m=m)
    return {
        "default": _forward(chosen, None),
        "dependent launch": _forward(chosen | {"use_pdl": True}, True),
    }


def _schema(recipe: Recipe) -> Any:
    from humming.schema import HummingWeightSchema

    ebits, mbits = recipe.format.ebits, recipe.format.mbits
    return HummingWeightSchema(b_dtype=f"float{1 + ebits + mbits}e{ebits}m{mbits}")


def _forward(kernel: dict[str, Any], quantizer_pdl: bool | None) -> Callable[..., Tensor]:
    tuning, compute = json.dumps(kernel), json.dumps({"gemm_type": "dense"})
    return lambda x, layer: layer(x, compute_config=compute, tuning_config=tuning, use_pdl=quantizer_pdl)
