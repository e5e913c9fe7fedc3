"""The table and HFP8 operators: how they spell a row format, their shapes, and their `out` variants."""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hemibit.ops.native import FLOAT_DTYPES, check_dtype, check_float, ops, reporting_out_of_memory

# A format is twice the value of hemibit::RowCodec, plus one if the scale comes first.
INT8, HALF_INT8, INT4, INT2, FP8_FORWARD, FP8_BACKWARD = range(0, 12, 2)
FORMAT_OF_BITS: Final = {8: INT8, 4: INT4, 2: INT2}
"""The formats of the modules' tables."""

# For each codec: the bits in a code, the bytes of scale and bias, and the multiple that codes are padded to.
_LAYOUTS: Final = ((8, 8, 1), (8, 4, 1), (4, 4, 1), (2, 4, 1), (8, 8, 4), (8, 8, 4))
_DTYPE_CODES: Final = {dtype: code for code, dtype in enumerate(FLOAT_DTYPES)}


def row_bytes(width: int, row_format: int) -> int:
    bits, scale_bytes, multiple = _LAYOUTS[row_format // 2]
    if width < 0 or width * bits % 8 != 0:
        raise ValueError(f"rows of {bits} bits need a width that is a multiple of {8 // bits}, got {width}")
    return (width * bits // 8 + multiple - 1) // multiple * multiple + scale_bytes


def width_of(size: int, row_format: int) -> int:
    bits, scale_bytes, multiple = _LAYOUTS[row_format // 2]
    if size < scale_bytes:
        raise ValueError(f"a packed row has {scale_bytes} bytes of scale and bias, got {size} bytes")
    if size % multiple != 0:
        raise ValueError(f"an FP8 row has a multiple of {multiple} bytes, got {size}")
    return (size - scale_bytes) * (8 // bits)


def entry_points(name: str) -> dict[bool, Callable[..., Tensor]]:
    """An operator's two ways in, to be indexed by `is_dynamo_compiling()`.

    A small table takes less time than a call. So eager code skips the operator's Python wrapper, which only
    Dynamo needs, and the operators check their own tensors.
    """
    operator = getattr(torch.ops.hemibit, name).default
    return {False: reporting_out_of_memory(getattr(operator, "_op", operator)), True: operator}


def dtype_code(dtype: torch.dtype | None, out: Tensor | None = None) -> int:
    """The hemibit::DType of a result: `dtype`, or else that of `out`, or else float32."""
    if dtype is None:
        if out is None:
            return 0
        dtype = getattr(out, "dtype", torch.float32)
    if dtype not in _DTYPE_CODES:
        check_dtype("the output", dtype)
    return _DTYPE_CODES[dtype]


def checked_weights(weights: Tensor, indices: Tensor) -> Tensor:
    """Per-sample weights as the operators take them."""
    check_float("per_sample_weights", weights)
    if weights.shape != indices.shape:
        raise ValueError(
            f"per_sample_weights must have the shape of the indices, {list(indices.shape)}, "
            f"got {list(weights.shape)}"
        )
    if weights.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("embedding_bag has no gradient; detach per_sample_weights, or use torch.no_grad()")
    return weights.float().flatten()


def write(operator: Callable[..., None], out: Tensor, *arguments: object) -> Tensor:
    """Runs the `_out` variant of an operator."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, got {type(out).__name__}")
    if out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("out must not require a gradient; pass out.detach(), or use torch.no_grad()")
    operator(*arguments, out)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def _with_cols(rows: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], cols), dtype=dtype)


def _embedding_bag_shape(
    q: Tensor, form: int, _: Tensor, offsets: Tensor, dtype: int, *options: Any
) -> Tensor:
    _, _, include_last_offset, _ = options
    bags = offsets.shape[0] - int(include_last_offset)
    return q.new_empty((bags, width_of(q.shape[-1], form)), dtype=FLOAT_DTYPES[dtype])


def _embedding_bags_shape(
    tables: list[Tensor], options: list[int], names: str, indices: Tensor, offsets: Tensor, dtype: int, _: Any
) -> Tensor:
    width = sum(width_of(q.shape[-1], form) for q, form in zip(tables, options[::3], strict=True))
    return indices.new_empty(((offsets.shape[0] - 1) // len(tables), width), dtype=FLOAT_DTYPES[dtype])


def _packed_shape(x: Tensor, form: int) -> Tensor:
    return _with_cols(x, row_bytes(x.shape[-1], form), torch.uint8)


_SHAPES: Final[dict[str, Callable[..., Tensor]]] = {
    "quantize_table": _packed_shape,
    "quantize_table_searched": _packed_shape,
    "dequantize_table": lambda q, form=INT8, dtype=0: _with_cols(
        q, width_of(q.shape[-1], form), FLOAT_DTYPES[dtype]
    ),
    "dequantize_mixed": lambda q, offsets, dtype: _with_cols(
        q, q.shape[-1] - 8 * (offsets.shape[0] - 1), FLOAT_DTYPES[dtype]
    ),
    "encode_hfp8": lambda x, *_: x.new_empty(x.shape, dtype=torch.uint8),
    "decode_hfp8": lambda q, ebits, bias, dtype: q.new_empty(q.shape, dtype=FLOAT_DTYPES[dtype]),
    "table_errors": lambda x, q, form: _with_cols(q, 2, torch.float64),
    "embedding": lambda q, form, indices, dtype: q.new_empty(
        (*indices.shape, width_of(q.shape[-1], form)), dtype=FLOAT_DTYPES[dtype]
    ),
    "embedding_bag": _embedding_bag_shape,
    "embedding_bags": _embedding_bags_shape,
}

_library: Final = torch.library.Library("hemibit", "FRAGMENT")


def _register(name: str, shape: Callable[..., Tensor | None]) -> None:
    def checked_shape(*arguments: Any) -> Tensor | None:
        # A meta operand brings a call here even when the others are real, which would give garbage.
        if (
            len({each.device.type == "meta" for each in tree_leaves(arguments) if isinstance(each, Tensor)})
            > 1
        ):
            raise RuntimeError(f"{name} got both tensors on the meta device and tensors with data")
        return shape(*arguments)

    torch.library.register_fake(f"hemibit::{name}", checked_shape, lib=_library)
    # None of these has a gradient, and autograd's fallback costs as much as coding a small table.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")


for _name, _shape in _SHAPES.items():
    _register(_name, _shape)
    if hasattr(ops, f"{_name}_out"):
        _register(f"{_name}_out", lambda *_: None)
