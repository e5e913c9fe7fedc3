"""The Python interface of hemibit's cost model, and of torchao's."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from hemibit.ops.native import ops
from hemibit.recipes import Recipe, as_recipe
from hemibit.roofline.devices import (
    MEANINGS,
    ORIGINS,
    Device,
    DeviceLike,
    Figure,
    checked_natively,
    find_device,
)

BF16: Final = "bf16"
"""Stands in place of a recipe, for a layer that is not quantized."""

_BOUNDS: Final = ("memory", "compute", "launch", "quantizing")  # as in hemibit::roofline::Bound
_MAX_SIZE: Final = 1 << 30


class Shape(NamedTuple):
    """`m` tokens through a layer of `k` inputs and `n` outputs."""

    m: int
    k: int
    n: int


@dataclass(frozen=True, repr=False)
class Estimate:
    """The GPU time of one call with a cold L2. Memory and compute time overlap, and the other parts add."""

    seconds: float
    speedup: float
    """The speed-up over bf16 on the same device."""
    quantizing_seconds: float
    launch_seconds: float
    memory_seconds: float
    compute_seconds: float
    bytes: float
    """The bytes that the GEMM reads and writes."""
    bound: str
    """The largest part: "memory", "compute", "launch" or "quantizing"."""
    hardware_bound: bool
    """hemibit has no tuned kernel for this device or format, so the time is that of an ideal one."""
    device: Device

    def __repr__(self) -> str:
        caveat = "; a hardware bound, as hemibit has no tuned kernel for it" if self.hardware_bound else ""
        return (
            f"Estimate({self.seconds * 1e6:.1f} us on {self.device.name}, {self.speedup:.2f}x bf16, "
            f"bound by {self.bound}{caveat})"
        )


class TorchaoEstimate(NamedTuple):
    bf16_gemm_s: float
    fp8_gemm_s: float
    fp8_ovhd_s: float


def estimate(m: int, k: int, n: int, recipe: Recipe | str, device: DeviceLike = None) -> Estimate:
    """Predicts a layer of `k` inputs and `n` outputs on `m` tokens. `recipe` may be "bf16".

    `device` is a card's name or a TOML file; by default the present GPU, or an H100 SXM where there is none.
    """
    card = find_device(device)
    with checked_natively():
        parts, bound, ideal = ops.roofline_estimate(card.hopper, card.values, _case(Shape(m, k, n), recipe))
    seconds, speedup, quantizing, launch, memory, compute, moved = parts
    return Estimate(seconds, speedup, quantizing, launch, memory, compute, moved, _BOUNDS[bound], ideal, card)


def torchao_estimate(m: int, k: int, n: int, device: DeviceLike = None) -> TorchaoEstimate:
    """What torchao's FP8 inference roofline predicts for its recipe "rowwise"."""
    card = find_device(device)
    with checked_natively():
        return TorchaoEstimate(*ops.roofline_torchao(card.name, card.values, *_sizes(Shape(m, k, n))))


def formulas(*, torchao: bool = False) -> str:
    """What `estimate` or `torchao_estimate` computes, in terms of a device's figures."""
    return str(ops.roofline_formulas(torchao))


def fit(start: Device, seconds: Mapping[tuple[Shape, str], float]) -> Device:
    """The device whose estimates are nearest to these times. Figures that they do not depend on are kept."""
    cases = [word for shape, recipe in seconds for word in _case(shape, recipe)]
    with checked_natively():
        values, origins = ops.roofline_fit(start.hopper, start.values, cases, list(seconds.values()))
    fitted = {
        key: Figure(float(f"{value:.4g}"), "measured")
        for key, value, origin in zip(MEANINGS, values, origins, strict=True)
        if ORIGINS[origin] == "measured"
    }
    return Device.of(start.name, start.hopper, {**start.figures, **fitted})


def recipe_name(recipe: Recipe | str) -> str:
    """The checked name of a recipe, or "bf16"."""
    return BF16 if str(recipe).lower() == BF16 else as_recipe(recipe).name


def check_size(name: str, size: int) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{name} must be an integer, got {size!r}")
    if not 1 <= size <= _MAX_SIZE:
        raise ValueError(f"{name} must be a positive size of at most {_MAX_SIZE}, got {size}")
    return operator.index(size)


def _sizes(shape: Shape) -> list[int]:
    return list(map(check_size, Shape._fields, shape))


def _case(shape: Shape, recipe: Recipe | str) -> list[int]:
    """Encodes a shape and a recipe as the integers that the native operators take."""
    if str(recipe).lower() == BF16:
        return [*_sizes(shape), 0, 0, 0]
    known = as_recipe(recipe)
    return [*_sizes(shape), known.format.id, *known.options]
