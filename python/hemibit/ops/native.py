"""Loads the native library, and tells PyTorch the shapes and derivatives of its operators."""

from collections.abc import Callable
from importlib.resources import files
from types import SimpleNamespace
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.ops.formats import Description, Format

# The values of hemibit::Accumulation, and of the two Layouts that are not private to a kernel.
ACCUMULATE_ACCURATE: Final = 0
ACCUMULATE_FAST: Final = 1
ACCUMULATE_INVARIANT: Final = 2
LAYOUT_BYTES: Final = 0
LAYOUT_ROWS: Final = 1

# What the linear operators do with their input.
ACTIVATIONS_UNTOUCHED: Final = 0
ACTIVATIONS_E4M3: Final = 1
ACTIVATIONS_E5M2: Final = 2
ACTIVATIONS_SPARSE: Final = 3
ACTIVATIONS_E4M3_GROUPS: Final = 4

FLOAT_DTYPES: Final = (torch.float32, torch.float16, torch.bfloat16)

try:
    torch.ops.load_library(str(files("hemibit") / "libhemibit_torch.so"))
except OSError as error:
    raise ImportError(
        f"hemibit's native library did not load under PyTorch {torch.__version__}. It needs PyTorch 2.11 or "
        f"later and an installed package (`pip install .`, or `make build` in a checkout): {error.__cause__}"
    ) from error


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """Raises PyTorch's own error for a full GPU, which native code on the stable ABI cannot throw."""
    if str(error).startswith("out of memory") and "cuda" in str(error):
        raise torch.OutOfMemoryError(f"CUDA {error}") from None


def reporting_out_of_memory(native: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return native(*args, **kwargs)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    return call


_NAMES: Final = [
    name.partition("::")[2] for name in torch._C._dispatch_get_all_op_names() if name.startswith("hemibit::")
]
ops: Any = SimpleNamespace(
    **{name: reporting_out_of_memory(getattr(torch.ops.hemibit, name).default) for name in _NAMES}
)
"""The operators of `torch.ops.hemibit`."""


def check_float(name: str, tensor: object) -> None:
    """Refuses anything but a dense tensor of a dtype and device that the kernels take."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    check_dtype(name, tensor.dtype)
    check_device(name, tensor.device)
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, float16 or bfloat16, got {dtype}")


def check_device(name: str, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{name} must be on a CPU or a CUDA device, got {device}")


def check_devices(x: Tensor, *others: Tensor | None, name: str = "x") -> None:
    # One meta operand sends a call to its shape function, which would return garbage for real ones.
    for operand in others:
        if operand is not None and operand.device != x.device:
            raise RuntimeError(
                f"{name} must be on the device of the other operands, {operand.device}, got {x.device}"
            )


@torch.library.register_fake("hemibit::encode")
def _encode_shape(x: Tensor, *_: int) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.uint8)


@torch.library.register_fake("hemibit::decode")
def _decode_shape(codes: Tensor, *_: int) -> Tensor:
    return codes.new_empty(codes.shape, dtype=torch.float32)


@torch.library.register_fake("hemibit::quantize")
def _quantize_shape(w: Tensor, format_id: int, layout: int, errors: bool) -> tuple[Tensor, ...]:
    (n, k), number_format = w.shape, Format.from_id(format_id)
    return (
        w.new_empty((n, k if layout == LAYOUT_BYTES else number_format.row_bytes(k)), dtype=torch.uint8),
        w.new_empty(number_format.scale_shape(n, k), dtype=torch.float32).flatten(),
        w.new_empty((n if errors else 0, 2), dtype=torch.float64),
    )


@torch.library.register_fake("hemibit::search_scales")
def _search_scales_shape(w: Tensor, importance: Tensor, format_id: int) -> tuple[Tensor, ...]:
    check_devices(w, importance, name="w")
    shapes: tuple[Tensor, ...] = _quantize_shape(w, format_id, LAYOUT_ROWS, False)
    return shapes[:2]


@torch.library.register_fake("hemibit::round_columns")
def _round_columns_shape(codes: Tensor, *others: Any) -> None:
    check_devices(codes, *(each for each in others if isinstance(each, Tensor)), name="codes")


@torch.library.register_fake("hemibit::repack")
def _repack_shape(codes: Tensor, *others: Any) -> None:
    check_devices(others[-1], codes, name="out")


@torch.library.register_fake("hemibit::dequantize")
def _dequantize_shape(codes: Tensor, scale: Tensor, *description: Any) -> Tensor:
    n, k, dtype = description[-3:]
    check_devices(scale, codes, name="scale")
    return codes.new_empty((n, k), dtype=dtype)


@torch.library.register_fake("hemibit::matmul")
def _matmul_shape(
    xq: Tensor,
    x_scale: Tensor,
    wq: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    _: int,
    x_meta: Tensor | None = None,
    w_meta: Tensor | None = None,
) -> Tensor:
    is_sparse = x_meta is not None or w_meta is not None
    torch._check(
        xq.ndim > 0 and wq.ndim == 2 and (is_sparse or xq.shape[-1] == wq.shape[1]),
        lambda: f"xq and wq must have shapes [..., K] and [N, K], got {list(xq.shape)} and {list(wq.shape)}",
    )
    check_devices(xq, x_scale, wq, w_scale, bias, x_meta, w_meta)
    return xq.new_empty((*xq.shape[:-1], wq.shape[0]), dtype=dtype)


def linear_shape(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, *description: int) -> Tensor:
    *_, n, k = Description(*description).matrix
    torch._check(
        x.ndim > 0 and x.shape[-1] == k, lambda: f"x must have shape [..., {k}], got {list(x.shape)}"
    )
    check_devices(x, codes, scale, bias)
    return x.new_empty((*x.shape[:-1], n))


def _linear_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, codes, scale, _, *description = inputs
    ctx.description = Description(*description)
    ctx.save_for_backward(codes, scale, x if ctx.description.activations == ACTIVATIONS_SPARSE else None)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # The quantizing of FP8 activations counts as the identity: the straight-through estimate.
    needs_x, _, needs_scale, needs_bias = ctx.needs_input_grad[:4]
    if needs_scale:
        raise RuntimeError("a quantized weight cannot be trained: its scale must not require a gradient")
    codes, scale, x = ctx.saved_tensors
    grad_x = grad @ ops.dequantize(codes, scale, *ctx.description.matrix, grad.dtype) if needs_x else None
    if grad_x is not None and x is not None:  # the layer applied squared ReLU, and kept two in four
        grad_x = grad_x * (2 * ops.prune(x.detach().relu()))
    grad_bias = grad.sum_to_size(ctx.description.out_features) if needs_bias else None
    return grad_x, None, None, grad_bias, *[None] * len(ctx.description)


torch.library.register_fake("hemibit::linear", linear_shape)
torch.library.register_fake("hemibit::linear_no_grad", linear_shape)
torch.library.register_autograd("hemibit::linear", _linear_backward, setup_context=_linear_save)
