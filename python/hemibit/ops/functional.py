"""The calls that quantized layers make: autocast, the dtype check and the choice of operator."""

from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hemibit.ops.formats import Description
from hemibit.ops.native import FLOAT_DTYPES, check_float, ops, raise_if_out_of_memory

_linear = torch.ops.hemibit.linear.default
_linear_no_grad = torch.ops.hemibit.linear_no_grad.default._op  # without the wrapper that only Dynamo needs
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_is_compiling = torch.compiler.is_compiling


Operands: TypeAlias = tuple[Tensor, Tensor, Tensor | None, Description]
"""A layer's codes, scale, bias and description."""


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a linear layer on this tensor's device, if it is on."""
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def linear(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    description: Description,
    dtype: torch.dtype,
) -> Tensor:
    """x @ W^T + bias. `dtype` is the layer's."""
    # The host's time decides a small layer's speed, so the usual call passes as few tests as it can.
    is_usual = type(x) is Tensor and x.dtype is dtype and not _is_any_autocast_enabled()
    if not is_usual and (cast := _cast_for(x, dtype)) is not None:
        x, bias = x.to(cast), _to(bias, cast)
    operator = _linear if _is_compiling() or wants_gradient(x, bias) else _linear_no_grad
    try:
        y: Tensor = operator(x, codes, scale, bias, *description)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise
    return y


def keep_two_of_four(x: Tensor) -> Tensor:
    """x with all but the two largest magnitudes of each four zeroed. Gradients reach the values kept."""
    check_float("x", x)
    pruned: Tensor = ops.prune(x.detach())
    return x * (pruned != 0) if wants_gradient(x) else pruned


def sort_columns(x: Tensor, order: Tensor) -> Tensor:
    """x in the order of a weight whose groups are scattered."""
    check_float("x", x)
    if x.shape[-1:] != order.shape:
        raise RuntimeError(f"x must have shape [..., {len(order)}], got {list(x.shape)}")
    return x.index_select(-1, order)


def mlp(x: Tensor, up: Operands, down: Operands, dtype: torch.dtype) -> Tensor:
    """The fused feed-forward block, which has no gradient."""
    if (cast := _cast_for(x, dtype)) is not None:
        x = x.to(cast)
        up, down = (
            (codes, scale, _to(bias, cast), description) for codes, scale, bias, description in (up, down)
        )
    y: Tensor = ops.mlp(x, *up, *down)
    return y


def _cast_for(x: Tensor, dtype: torch.dtype) -> torch.dtype | None:
    """The dtype that autocast asks for, or None once x is known to have the layer's."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    cast = autocast_dtype(x)
    if cast is not None and x.dtype in FLOAT_DTYPES:
        return cast
    if x.dtype != dtype:
        raise TypeError(f"x must be {dtype}, as the layer is, got {x.dtype}; convert one of them with .to()")
    return None


def _to(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if bias is None else bias.to(dtype)


def wants_gradient(*tensors: object) -> bool:
    # Custom operators drop tangents without a word, which would read as a derivative of zero.
    if forward_ad._current_level >= 0 and any(
        isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        raise NotImplementedError("quantized layers have reverse-mode gradients only, not forward-mode ones")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False
