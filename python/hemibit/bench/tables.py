"""The codecs of the `rowwise` suite, and the operators of PyTorch and FBGEMM that do the same."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from hemibit import hfp8, rowwise

Function: TypeAlias = Callable[[Tensor], Tensor]
Pair: TypeAlias = tuple[Function, Function]
"""Quantizing, and restoring what that gave."""

FBGEMM_DTYPES: Final = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}
_TORCH_NAMES: Final = {8: "byte", 4: "4bit", 2: "2bit"}


@dataclass(frozen=True)
class Codec:
    ours: Pair
    half_step: float
    """The most by which the format can change a value of a row that lies within [-1, 1]."""
    fbgemm: Pair
    """Only for calling if `has_fbgemm()`."""
    pytorch: Pair | None = None
    """For a CPU. It restores to float32, whatever the dtype."""
    width_multiple: int = 1


def pytorch_operator(bits: int, job: str) -> Any:
    return getattr(torch.ops.quantized, f"embedding_bag_{_TORCH_NAMES[bits]}_{job}").default


@cache
def has_fbgemm() -> bool:
    """Whether the real fbgemm_gpu loads. After `hb.compat.install_fbgemm_ops()` it does not."""
    try:
        importlib.import_module("fbgemm_gpu")
    except (ImportError, OSError, RuntimeError, AttributeError):  # the last three: built for another PyTorch
        return False
    return True


def fbgemm_operator(name: str, *arguments: object) -> Function:
    operator = cache(lambda: getattr(torch.ops.fbgemm, name).default)
    return lambda tensor: operator()(tensor, *arguments)


def _integers(bits: int, half_scales: bool, dtype: torch.dtype) -> Codec:
    layout, rate = ("NBitRowwiseQuantizedSBHalf", (bits,)) if half_scales else ("8BitRowwiseQuantized", ())
    in_pytorch = half_scales == (bits < 8)
    return Codec(
        ours=(
            lambda x: rowwise.quantize(x, bits, half_scales=half_scales),
            lambda q: rowwise.dequantize(q, bits, dtype, half_scales=half_scales),
        ),
        half_step=1 / (2**bits - 1),
        fbgemm=(
            fbgemm_operator(f"FloatOrHalfToFused{layout}", *rate),
            fbgemm_operator(f"Fused{layout}ToFloatOrHalf", *rate, FBGEMM_DTYPES[dtype]),
        ),
        pytorch=(pytorch_operator(bits, "prepack"), pytorch_operator(bits, "unpack")) if in_pytorch else None,
        width_multiple=8 // bits,
    )


def _hfp8(ebits: int, bias: int, max_pos: float, dtype: torch.dtype) -> Codec:
    return Codec(
        ours=(
            lambda x: hfp8.quantize(x, ebits, bias, max_pos),
            lambda q: hfp8.dequantize(q, ebits, bias, dtype),
        ),
        half_step=2.0 ** (ebits - 9),
        fbgemm=(
            fbgemm_operator("FloatToHFP8Quantized", ebits, bias, max_pos),
            fbgemm_operator("HFP8QuantizedToFloat", ebits, bias),
        ),
    )


def _fp8_rows(dtype: torch.dtype) -> Codec:
    return Codec(
        ours=(rowwise.quantize_fp8, lambda q: rowwise.dequantize_fp8(q, dtype=dtype)),
        half_step=2.0**-5 / 0.9375,
        fbgemm=(
            fbgemm_operator("FloatToFP8RowwiseQuantized", True),
            fbgemm_operator("FP8RowwiseQuantizedToFloat", True, FBGEMM_DTYPES[dtype]),
        ),
    )


CODECS: Final[dict[str, Callable[[torch.dtype], Codec]]] = {
    "int8": partial(_integers, 8, False),
    "int4": partial(_integers, 4, True),
    "int2": partial(_integers, 2, True),
    "int8-half": partial(_integers, 8, True),
    "hfp8-e4": partial(_hfp8, 4, 14, 1.875),
    "hfp8-e5": partial(_hfp8, 5, 30, 1.75),
    "fp8-rows": _fp8_rows,
}
"""Each makes the codec for the dtype that is quantized and restored."""
