"""Rows of one code a byte with a scale each, for tensors of any rank: what `fpx` and `fp8` share."""

import math

import torch
from torch import Tensor

from hemibit.ops.formats import Format
from hemibit.ops.native import LAYOUT_BYTES, check_float, ops


def quantize(name: str, x: Tensor, number_format: Format) -> tuple[Tensor, Tensor]:
    """uint8 codes of the shape of `x`, and float32 scales of that shape without its last dimension."""
    check_float(name, x)
    codes, scale, _ = ops.quantize(_as_matrix(name, x.detach()), number_format.id, LAYOUT_BYTES, False)
    return codes.view(x.shape), scale.view(x.shape[:-1])


def dequantize(codes: Tensor, scale: Tensor, number_format: Format, dtype: torch.dtype) -> Tensor:
    check_float("scale", scale)
    rows = _as_matrix("codes", codes).contiguous()
    if scale.shape not in (codes.shape[:-1], (*codes.shape[:-1], 1)):
        raise ValueError(
            f"codes of shape {list(codes.shape)} need a scale of shape {list(codes.shape[:-1])}, "
            f"got {list(scale.shape)}"
        )
    if scale.device != codes.device:
        raise ValueError(f"scale must be on the device of the codes, {codes.device}, got {scale.device}")
    if scale.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("dequantize has no gradient; pass scale.detach()")
    scales = scale.reshape(-1).to(torch.float32, copy=True).contiguous()
    values: Tensor = ops.dequantize(rows, scales, number_format.id, LAYOUT_BYTES, *rows.shape, dtype)
    return values.view(codes.shape)


def _as_matrix(name: str, tensor: Tensor) -> Tensor:
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have at least one dimension, got a scalar")
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
