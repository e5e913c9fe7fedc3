"""The FPx codec, one code a byte. Format eXmY has a sign, X exponent bits, Y mantissa bits and no NaN."""

import torch
from torch import Tensor

from hemibit.ops import scaled_rows
from hemibit.ops.native import check_float, ops
from hemibit.recipes import fpx_format

__all__ = ["decode", "dequantize", "encode", "quantize"]


def encode(x: Tensor, ebits: int, mbits: int) -> Tensor:
    """The nearest code to each element, unscaled: ties go to even, and large values saturate."""
    check_float("x", x)
    codes: Tensor = ops.encode(x.detach(), fpx_format(ebits, mbits).id)
    return codes


def decode(codes: Tensor, ebits: int, mbits: int) -> Tensor:
    """The exact float32 value of each code. Bits above the format's width are ignored."""
    _check_codes(codes)
    values: Tensor = ops.decode(codes, fpx_format(ebits, mbits).id)
    return values


def quantize(w: Tensor, ebits: int, mbits: int) -> tuple[Tensor, Tensor]:
    """Codes of the shape of `w`, and one scale in its dtype for each row (its last dimension).

    A row that holds NaN or infinity gets a NaN scale.
    """
    codes, scale = scaled_rows.quantize("w", w, fpx_format(ebits, mbits))
    return codes, scale.to(w.dtype)


def dequantize(codes: Tensor, scale: Tensor, ebits: int, mbits: int) -> Tensor:
    """Each code times its row's scale, in the dtype of `scale`, which may keep a last dimension of 1."""
    _check_codes(codes)
    check_float("scale", scale)
    return scaled_rows.dequantize(codes, scale, fpx_format(ebits, mbits), scale.dtype)


def _check_codes(codes: object) -> None:
    if not isinstance(codes, Tensor) or codes.dtype != torch.uint8:
        raise TypeError(f"codes must be a uint8 tensor, got {getattr(codes, 'dtype', type(codes).__name__)}")
