"""OCP FP8 with a scale per row, and the product of two such matrices."""

import torch
from torch import Tensor

from hemibit.ops import scaled_rows
from hemibit.ops.formats import FAMILY_FP8, Format
from hemibit.ops.native import check_dtype, ops
from hemibit.recipes import accumulation

__all__ = ["dequantize", "kernel_for", "matmul", "quantize"]

FORMATS: dict[torch.dtype, Format] = {
    torch.float8_e4m3fn: Format(4, 3, FAMILY_FP8),
    torch.float8_e5m2: Format(5, 2, FAMILY_FP8),
}


def quantize(x: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    """Codes of the shape of `x`, and a float32 scale [..., 1] for each row (its last dimension).

    A row that holds NaN or infinity gets a NaN scale.
    """
    codes, scale = scaled_rows.quantize("x", x, format_of("dtype", dtype))
    return codes.view(dtype), scale.unsqueeze(-1)


def dequantize(q: Tensor, scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Each code times its row's scale, which has shape [...] or [..., 1]; one scale may serve all rows."""
    number_format = format_of("q", getattr(q, "dtype", type(q).__name__))
    check_dtype("dtype", dtype)
    if isinstance(scale, Tensor) and scale.numel() == 1:
        scale = scale.reshape(()).expand(q.shape[:-1])
    return scaled_rows.dequantize(q.detach().view(torch.uint8), scale, number_format, dtype)


def matmul(
    xq: Tensor,
    x_scale: Tensor,
    wq: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """(xq @ wq^T) * x_scale * w_scale + bias, for xq [..., K] and wq [N, K], rounded once.

    A scale is float32: one value for each row of its operand, or one in all. `bias` is [N], in `out_dtype`.
    """
    return product(xq, x_scale, wq, w_scale, bias, out_dtype, accumulation(fast_accum, batch_invariant))


def product(
    xq: Tensor,
    x_scale: Tensor,
    wq: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    mode: int,
    x_meta: Tensor | None = None,
    w_meta: Tensor | None = None,
) -> Tensor:
    """The checked call behind this module's `matmul` and `hb.sparse`'s."""
    tensors = {"xq": xq, "x_scale": x_scale, "wq": wq, "w_scale": w_scale}
    for name, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"matmul has no gradient; pass {name}.detach(), or use torch.no_grad()")
    check_dtype("out_dtype", out_dtype)
    format_of("xq", xq.dtype)
    check_scale("xq", xq, "x_scale", x_scale)
    format_of("wq", wq.dtype)
    check_scale("wq", wq, "w_scale", w_scale)
    y: Tensor = ops.matmul(xq, x_scale, wq, w_scale, bias, out_dtype, mode, x_meta, w_meta)
    return y


def kernel_for(
    xq: Tensor,
    wq: Tensor,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    *,
    batch_invariant: bool = False,
) -> str:
    """The name of the kernel that `matmul` would run."""
    return str(ops.matmul_kernel(xq, wq, out_dtype, accumulation(fast_accum, batch_invariant)))


def format_of(name: str, dtype: object) -> Format:
    if not isinstance(dtype, torch.dtype) or dtype not in FORMATS:
        raise TypeError(f"{name} must be float8_e4m3fn or float8_e5m2, got {dtype}")
    return FORMATS[dtype]


def check_scale(name: str, q: Tensor, scale_name: str, scale: Tensor) -> None:
    rows = tuple(q.shape[:-1])
    shapes = [rows, (*rows, 1), *([(1, *rows)] if name == "wq" else [])]
    if scale.dtype != torch.float32 or (scale.numel() != 1 and tuple(scale.shape) not in shapes):
        error = ValueError if scale.dtype == torch.float32 else TypeError
        raise error(
            f"{name} of shape {list(q.shape)} needs a float32 {scale_name} of shape {[*rows, 1]}, "
            f"{list(rows)} or [], got {scale.dtype} {list(scale.shape)}"
        )
