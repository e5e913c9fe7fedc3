"""What the FP8 suites share: quantized operands, the check of a GEMM's result, and PyTorch's GEMM."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit import fp8
from hemibit.bench.accuracy import reference_linear, relative_error
from hemibit.measure import timer
from hemibit.measure.timer import Call, Timing

_CHECKED_TOKENS: Final = 64


@dataclass(frozen=True)
class Operand:
    codes: Tensor
    scale: Tensor

    @classmethod
    def random(cls, draw: Callable[..., Tensor], rows: int, k: int, device: torch.device) -> "Operand":
        return cls(*fp8.quantize(draw(rows, k, dtype=torch.bfloat16, device=device)))

    def __getitem__(self, rows: slice) -> "Operand":
        return Operand(self.codes[rows], self.scale[rows])

    def clone(self) -> "Operand":
        return Operand(self.codes.clone(), self.scale.clone())


Gemm: TypeAlias = Callable[[Operand, Operand], Tensor]


def sample_of(m: int) -> slice:
    """The tokens to check, the last included. An odd stride samples a different row of each tile."""
    step = math.ceil(m / _CHECKED_TOKENS) | 1
    return slice((m - 1) % step, m, step)


@dataclass(frozen=True)
class Check:
    """A GEMM's operands, and its exact result for a sample of the tokens."""

    x: Operand
    w: Operand
    sample: slice
    reference: Tensor

    @classmethod
    def of(cls, x: Operand, w: Operand) -> "Check":
        sample = sample_of(len(x.codes))
        return cls(x, w, sample, reference_linear(x.codes[sample], w.codes) * x.scale[sample] * w.scale.T)

    def error(self, gemm: Gemm) -> float:
        return relative_error(gemm(self.x, self.w)[self.sample], self.reference)


def scaled_mm(fast: bool, x: Operand, w: Operand) -> Tensor:
    multiply = partial(torch._scaled_mm, x.codes, w.codes.T, use_fast_accum=fast)
    if x.codes.is_cuda:
        return multiply(x.scale, w.scale.view(1, -1), out_dtype=torch.bfloat16)
    one = torch.ones(())
    return multiply(one, one, out_dtype=torch.float32).mul_(x.scale).mul_(w.scale.T).bfloat16()


def rotation_times(
    calls: Mapping[str, Sequence[Call]], device: torch.device, least_calls: int | None = None
) -> dict[str, Timing]:
    """A GPU rotates over each variant's calls, one for each cold copy; a CPU makes only the first."""
    if device.type == "cuda":
        return timer.graph_times(calls, least_calls=least_calls)
    return timer.cpu_times({variant: rotation[0] for variant, rotation in calls.items()})
