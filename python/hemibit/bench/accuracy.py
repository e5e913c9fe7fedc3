"""The check that a result passes before it is timed."""

from typing import Final

import torch
from torch import Tensor

from hemibit import fp8, sparse
from hemibit.recipes import Recipe, SparseActivationFP8, SparseFP8

TOLERANCE: Final = {torch.float16: 1e-3, torch.bfloat16: 1e-2, torch.float32: 1e-4}
_CHUNK_ROWS: Final = 2048


def fp8_tolerance(fast_accum: bool) -> float:
    """FP8 tensor cores truncate their accumulators, whatever the dtype of the output."""
    return 1e-2 if fast_accum else 5e-3


def layer_tolerance(recipe: Recipe, dtype: torch.dtype) -> float:
    return fp8_tolerance(recipe.fast_accum) if recipe.fp8_activations else TOLERANCE[dtype]


def multiplied_input(x: Tensor, recipe: Recipe) -> Tensor:
    """The values that a layer with this recipe multiplies by its weight."""
    if isinstance(recipe, SparseActivationFP8):
        values, meta, scale = sparse.sparsify(x)
        return fp8.dequantize(sparse.decompress(values, meta, x.shape[-1]), scale, torch.float32)
    dtype = recipe.activation_dtype if isinstance(recipe, SparseFP8) else torch.float8_e4m3fn
    return fp8.dequantize(*fp8.quantize(x, dtype), torch.float32) if recipe.fp8_activations else x


def reference_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight^T in float64, so that PyTorch's TF32 and reduced-precision settings cannot affect it."""
    wide = x.double()
    return torch.cat([(wide @ chunk.double().T).float() for chunk in weight.split(_CHUNK_ROWS)], dim=-1)


def relative_error(y: Tensor, reference: Tensor) -> float:
    """mean|y - reference| / mean|reference|."""
    return float((y.float() - reference).abs().mean() / reference.abs().mean())
