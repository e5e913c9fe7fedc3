"""Embedding tables with a scale and a bias in each row, byte for byte as FBGEMM and PyTorch pack them.

`bits` is 8, 4 or 2. The scale and bias are float32 at 8 bits, unless `half_scales`, and float16 below.
They follow the codes, unless `scale_first`. A packed table does not record any of this.
"""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hemibit.ops import table_ops
from hemibit.ops.native import check_float, ops
from hemibit.ops.table_ops import (
    FP8_BACKWARD,
    FP8_FORWARD,
    HALF_INT8,
    INT2,
    INT4,
    INT8,
    checked_weights,
    dtype_code,
    entry_points,
    write,
)

__all__ = [
    "dequantize",
    "dequantize_fp8",
    "dequantize_mixed",
    "embedding",
    "embedding_bag",
    "errors",
    "quantize",
    "quantize_fp8",
    "row_bytes",
    "to_torchrec",
    "width_of",
]

_quantize: Final = entry_points("quantize_table")
_dequantize: Final = entry_points("dequantize_table")
_dequantize_mixed: Final = entry_points("dequantize_mixed")
_errors: Final = entry_points("table_errors")
_embedding: Final = entry_points("embedding")
_embedding_bag: Final = entry_points("embedding_bag")


def quantize(
    x: Tensor,
    bits: int,
    *,
    half_scales: bool = False,
    scale_first: bool = False,
    range_search: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Packs each row of `x` (its last dimension) into `row_bytes` of uint8.

    `range_search` lowers the error at 4 and 2 bits, by clipping a row's extremes where that pays.
    """
    if range_search and bits != 8:
        return _quantize_searched(x, _format(bits, half_scales, scale_first), out)
    if out is None:
        return _quantize[is_dynamo_compiling()](x, _format(bits, half_scales, scale_first))
    return write(ops.quantize_table_out, out, x, _format(bits, half_scales, scale_first))


def dequantize(
    q: Tensor,
    bits: int,
    dtype: torch.dtype | None = None,
    *,
    half_scales: bool = False,
    scale_first: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """code * scale + bias for each packed row, in `dtype`: by default that of `out`, or else float32."""
    row_format = _format(bits, half_scales, scale_first)
    if out is not None:
        return write(ops.dequantize_table_out, out, q, row_format, dtype_code(dtype, out))
    operator = _dequantize[is_dynamo_compiling()]
    if dtype is not None and dtype is not torch.float32:
        return operator(q, row_format, dtype_code(dtype))
    # Each argument left at its default saves a small table a tenth of its time.
    return operator(q) if row_format == INT8 else operator(q, row_format)


def dequantize_mixed(
    q: Tensor, offsets: Tensor | Sequence[int], dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Decodes 8-bit tables that lie side by side: table t has bytes offsets[t] to offsets[t + 1] of each row.

    Bad offsets are an error, unless they are on a GPU, where they make the whole result NaN.
    """
    if not isinstance(offsets, Tensor):
        offsets = torch.tensor(offsets, device="meta" if q.is_meta else "cpu")
    if out is None:
        return _dequantize_mixed[is_dynamo_compiling()](q, offsets, dtype_code(dtype))
    return write(ops.dequantize_mixed_out, out, q, offsets, dtype_code(dtype, out))


def quantize_fp8(x: Tensor, forward: bool = True, *, out: Tensor | None = None) -> Tensor:
    """FBGEMM's FP8 rows: a scale a row, and codes with 4 exponent bits if `forward`, or else 5."""
    row_format = FP8_FORWARD if forward else FP8_BACKWARD
    if out is None:
        return _quantize[is_dynamo_compiling()](x, row_format)
    return write(ops.quantize_table_out, out, x, row_format)


def dequantize_fp8(
    q: Tensor, forward: bool = True, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Decodes FP8 rows. Their width was padded with zeros to a multiple of 4, and so is the result's."""
    row_format = FP8_FORWARD if forward else FP8_BACKWARD
    if out is None:
        return _dequantize[is_dynamo_compiling()](q, row_format, dtype_code(dtype))
    return write(ops.dequantize_table_out, out, q, row_format, dtype_code(dtype, out))


def embedding(
    q: Tensor,
    bits: int,
    indices: Tensor,
    dtype: torch.dtype | None = None,
    *,
    half_scales: bool = False,
    scale_first: bool = False,
) -> Tensor:
    """dequantize(q)[indices], decoding only those rows.

    An index outside the table is an error on a CPU. On a GPU it gives a row of NaN.
    """
    lookup, row_format = _embedding[is_dynamo_compiling()], _format(bits, half_scales, scale_first)
    if getattr(indices, "layout", None) is torch.jagged:
        jagged = _without_gaps(indices)
        rows = lookup(q, row_format, jagged.values(), dtype_code(dtype))
        return torch.nested.nested_tensor_from_jagged(rows, jagged.offsets())
    return lookup(q, row_format, indices, dtype_code(dtype))


def embedding_bag(
    q: Tensor,
    bits: int,
    indices: Tensor,
    offsets: Tensor | None = None,
    mode: str = "sum",
    per_sample_weights: Tensor | None = None,
    *,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    dtype: torch.dtype | None = None,
    half_scales: bool = False,
    scale_first: bool = False,
) -> Tensor:
    """The sum or mean of each bag of rows, with the arguments of `torch.nn.functional.embedding_bag`.

    A bad index or offset is an error on a CPU. On a GPU it makes its bag NaN.
    """
    if mode not in ("sum", "mean"):
        raise ValueError(f"mode must be 'sum' or 'mean', got {mode!r}")
    if per_sample_weights is not None and mode != "sum":
        raise ValueError(f"per_sample_weights need mode='sum', got {mode!r}")
    if getattr(indices, "is_nested", False):
        indices, offsets, per_sample_weights = _jagged_bags(indices, offsets, per_sample_weights)
        include_last_offset = True
    weights = None if per_sample_weights is None else checked_weights(per_sample_weights, indices)
    if offsets is None:
        if indices.ndim != 2:
            raise ValueError(f"indices of shape {list(indices.shape)} need offsets; only 2-d ones do not")
        offsets = torch.arange(indices.shape[0], device=indices.device) * indices.shape[1]
        indices, include_last_offset = indices.reshape(-1), False
    padding = -1 if padding_idx is None else _padding_row(padding_idx, q.shape[0])
    row_format = _format(bits, half_scales, scale_first)
    return _embedding_bag[is_dynamo_compiling()](
        q,
        row_format,
        indices,
        offsets,
        dtype_code(dtype),
        weights,
        mode == "mean",
        include_last_offset,
        padding,
    )


def errors(
    x: Tensor, q: Tensor, bits: int, *, half_scales: bool = False, scale_first: bool = False
) -> Tensor:
    """float64 [..., 2]: for each row, the sums of (x - dequantize(q))^2 and of x^2. Nothing is restored."""
    return _errors[is_dynamo_compiling()](x, q, _format(bits, half_scales, scale_first))


def to_torchrec(q: Tensor, bits: int, *, half_scales: bool = False, alignment: int = 16) -> Tensor:
    """The rows as TorchRec's tables hold them: scale and bias first, then zeros up to `alignment` bytes."""
    if _format(bits, half_scales, False) == INT8:
        raise ValueError("TorchRec's rows have float16 scales even at 8 bits; quantize with half_scales=True")
    if not isinstance(q, Tensor) or q.dtype != torch.uint8 or q.ndim == 0:
        raise TypeError(f"q must be rows of uint8, got {getattr(q, 'dtype', type(q).__name__)}")
    if alignment < 1:
        raise ValueError(f"alignment must be at least 1, got {alignment}")
    width_of(q.shape[-1], bits, half_scales=True)  # refuses rows that are too short
    padding = q.new_zeros((*q.shape[:-1], -q.shape[-1] % alignment))
    return torch.cat([q[..., -4:], q[..., :-4], padding], dim=-1)


def row_bytes(width: int, bits: int, *, half_scales: bool = False) -> int:
    """The size of a packed row of `width` elements."""
    return table_ops.row_bytes(width, _format(bits, half_scales, False))


def width_of(row_bytes: int, bits: int, *, half_scales: bool = False) -> int:
    """The number of elements in a packed row of `row_bytes`."""
    return table_ops.width_of(row_bytes, _format(bits, half_scales, False))


def _format(bits: int, half_scales: bool, scale_first: bool) -> int:
    if bits == 8:
        codec = HALF_INT8 if half_scales else INT8
    elif bits == 4:
        codec = INT4
    elif bits == 2:
        codec = INT2
    else:
        raise ValueError(f"bits must be 8, 4 or 2, got {bits!r}")
    return codec + 1 if scale_first else codec


def _quantize_searched(x: Tensor, row_format: int, out: Tensor | None) -> Tensor:
    """The search has no GPU kernel, so a GPU's rows go through the CPU."""
    check_float("x", x)
    rows: Tensor = ops.quantize_table_searched(x.cpu() if x.is_cuda else x, row_format)
    if out is None:
        return rows.to(x.device)
    if not isinstance(out, Tensor) or (out.dtype, out.shape, out.device) != (
        rows.dtype,
        rows.shape,
        x.device,
    ):
        raise ValueError(f"out must be {rows.dtype} {list(rows.shape)} on {x.device}")
    return out.copy_(rows)


def _jagged_bags(indices: Any, offsets: Tensor | None, weights: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The indices, the offsets with the end of the last bag, and the weights of nested tensors."""
    if indices.layout != torch.jagged or indices.ndim != 2 or offsets is not None:
        raise ValueError("nested indices must be 2-d, have layout=torch.jagged, and come without offsets")
    if weights is not None and not (getattr(weights, "is_nested", False) and weights.shape == indices.shape):
        raise ValueError("per_sample_weights must be a jagged tensor with the offsets of the indices")
    indices = _without_gaps(indices)
    return indices.values(), indices.offsets(), None if weights is None else _without_gaps(weights).values()


def _without_gaps(jagged: Any) -> Any:
    if jagged.lengths() is None:
        return jagged
    return torch.nested.as_nested_tensor(list(jagged.unbind()), layout=torch.jagged)


def _padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx must be within a table of {rows} rows, got {padding_idx}")
    return padding_idx % rows
