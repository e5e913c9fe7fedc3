"""2:4 sparsity in FP8: of each four neighbours in the last dimension, two are kept.

A compressed tensor is `(values, meta)` in torchao's layout. Wherever two of four are chosen, the lower index
wins a tie, and negative zero is zero.
"""

from typing import Literal

import torch
from torch import Tensor

from hemibit import fp8
from hemibit.nn.weight import QuantizedWeight, rows_shape
from hemibit.ops import sparse_ops
from hemibit.ops.native import LAYOUT_BYTES, LAYOUT_ROWS, check_dtype, check_float, ops
from hemibit.recipes import Recipe, SparseFP8, accumulation, as_recipe

__all__ = [
    "compress",
    "decompress",
    "dropped_share",
    "kernel_for",
    "matmul",
    "prune",
    "sparsify",
    "weight_from",
]


def prune(w: Tensor) -> Tensor:
    """`w` with all but the two largest magnitudes of each group zeroed. It has no gradient."""
    if isinstance(w, Tensor) and w.dtype in fp8.FORMATS:
        return decompress(*compress(w, check=False), w.shape[-1])
    check_float("w", w)
    pruned: Tensor = ops.prune(w.detach())
    return pruned


def compress(q: Tensor, check: bool = True) -> tuple[Tensor, Tensor]:
    """The values [..., ceil(K / 32) * 16] and the metadata of an FP8 tensor [..., K].

    With `check`, a group of more than two non-zeros raises. Without, it keeps its two largest magnitudes, and
    the call never synchronises.
    """
    _check_fp8("q", q)
    if check:
        sparse_ops.check_sparse("q", q, "prune it first, or pass check=False to keep the two largest")
    values, meta = ops.compress(q.detach())
    return values, meta


def decompress(values: Tensor, meta: Tensor, cols: int) -> Tensor:
    """The dense FP8 tensor [..., cols]."""
    _check_fp8("values", values)
    _check_meta(meta)
    dense: Tensor = ops.decompress(values.detach(), meta, cols)
    return dense


def sparsify(
    x: Tensor,
    activation: Literal["srelu", "identity"] = "srelu",
    scale: Tensor | None = None,
    *,
    algo: Literal["largest", "largest_abs"] = "largest",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps two of each four values of `x`, applies the activation, and quantizes: `(values, meta, scale)`.

    `algo` keeps the largest signed values or the largest magnitudes. `scale` is float32, for each row or
    one in all; by default it brings each row's largest result to the top of `dtype`.
    """
    check_float("x", x)
    fp8.format_of("dtype", dtype)
    squared_relu = _is_squared_relu(activation)
    if algo not in ("largest", "largest_abs"):
        raise ValueError(f"algo must be 'largest' or 'largest_abs', got {algo!r}")
    if scale is not None:
        check_float("scale", scale)
        fp8.check_scale("x", x, "scale", scale)
        shape = (*x.shape[:-1], 1)
        scale = (
            scale.detach().reshape(()).expand(shape) if scale.numel() == 1 else scale.detach().reshape(shape)
        )
    values, meta, scales = ops.sparsify(x.detach(), scale, dtype, squared_relu, algo == "largest_abs")
    return values, meta, scales


def dropped_share(x: Tensor, activation: Literal["srelu", "identity"] = "srelu") -> float:
    """The share of the non-zeros of `activation(x)` that 2:4 sparsity loses; 0 if it has none."""
    check_float("x", x)
    squared_relu = _is_squared_relu(activation)
    nonzeros, excess, _ = ops.survey(x.detach(), squared_relu).sum(0).tolist()
    return float(excess / nonzeros) if nonzeros else 0.0


def matmul(
    xq: Tensor,
    x_scale: Tensor,
    values: Tensor,
    meta: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    *,
    sparse: Literal["weights", "activations"] = "weights",
    batch_invariant: bool = False,
) -> Tensor:
    """`hb.fp8.matmul` with one operand compressed; `meta` is that operand's. The output is row-major.

    By default `values` are the weight's. With `sparse="activations"`, `xq` holds the values that `sparsify`
    gave, and `values` is the dense weight [N, K].
    """
    _check_meta(meta)
    sums = accumulation(fast_accum, batch_invariant)
    return fp8.product(xq, x_scale, values, w_scale, bias, out_dtype, sums, *_sides(meta, sparse))


def kernel_for(
    xq: Tensor,
    values: Tensor,
    meta: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    *,
    sparse: Literal["weights", "activations"] = "weights",
    batch_invariant: bool = False,
) -> str:
    """The name of the kernel that `matmul` would run."""
    sums = accumulation(fast_accum, batch_invariant)
    return str(ops.matmul_kernel(xq, values, out_dtype, sums, *_sides(meta, sparse)))


def weight_from(
    q: Tensor, scale: Tensor, recipe: Recipe | str = "fp8-sparse", dtype: torch.dtype = torch.bfloat16
) -> QuantizedWeight:
    """The weight of existing e4m3 codes [N, K] and their row scales, without rounding them again."""
    recipe = as_recipe(recipe)
    if not isinstance(recipe, SparseFP8):
        raise ValueError(f"the recipe must be fp8-sparse or one of its modes, got {recipe.name}")
    _check_fp8("q", q)
    if q.dtype != torch.float8_e4m3fn or q.ndim != 2:
        raise ValueError(f"q must be float8_e4m3fn [N, K], got {q.dtype} {list(q.shape)}")
    check_float("scale", scale)
    check_dtype("dtype", dtype)
    scale = scale.float()
    fp8.check_scale("q", q, "scale", scale)
    if not recipe.prune:
        sparse_ops.check_sparse("q", q, sparse_ops.HOW_TO_PRUNE)
    n, k = q.shape
    codes = q.detach().view(torch.uint8).contiguous()
    rows = codes.new_empty(rows_shape(recipe, n, k))
    ops.repack(codes, recipe.format.id, LAYOUT_BYTES, n, k, LAYOUT_ROWS, rows)
    return QuantizedWeight.from_portable((rows, scale), recipe, (n, k), dtype)


def _is_squared_relu(activation: str) -> bool:
    if activation not in ("srelu", "identity"):
        raise ValueError(f"activation must be 'srelu' or 'identity', got {activation!r}")
    return activation == "srelu"


def _sides(meta: Tensor, sparse: str) -> tuple[Tensor | None, Tensor | None]:
    if sparse not in ("weights", "activations"):
        raise ValueError(f"sparse must be 'weights' or 'activations', got {sparse!r}")
    return (None, meta) if sparse == "weights" else (meta, None)


def _check_fp8(name: str, q: Tensor) -> None:
    fp8.format_of(name, getattr(q, "dtype", type(q).__name__))


def _check_meta(meta: Tensor) -> None:
    if not isinstance(meta, Tensor) or meta.dtype != torch.uint8:
        raise TypeError(f"meta must be a uint8 tensor, got {getattr(meta, 'dtype', type(meta).__name__)}")
