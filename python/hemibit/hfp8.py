"""FBGEMM's HFP8: a sign, `ebits` of exponent and the rest fraction, with any bias. All codes are finite."""

from typing import Final

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from hemibit.ops.native import ops
from hemibit.ops.table_ops import dtype_code, entry_points, write

__all__ = ["dequantize", "quantize"]

_encode: Final = entry_points("encode_hfp8")
_decode: Final = entry_points("decode_hfp8")


def quantize(x: Tensor, ebits: int, bias: int, max_pos: float, *, out: Tensor | None = None) -> Tensor:
    """The nearest code to each element, as uint8. Magnitudes above `max_pos`, and NaN, count as `max_pos`."""
    if out is None:
        return _encode[is_dynamo_compiling()](x, ebits, bias, max_pos)
    return write(ops.encode_hfp8_out, out, x, ebits, bias, max_pos)


def dequantize(
    q: Tensor, ebits: int, bias: int, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """The value of each code, in `dtype`: by default that of `out`, or else float32."""
    if out is None:
        return _decode[is_dynamo_compiling()](q, ebits, bias, dtype_code(dtype))
    return write(ops.decode_hfp8_out, out, q, ebits, bias, dtype_code(dtype, out))
