"""Measures this GPU's figures. The shapes that check the fit share no weight with those that make it."""

from typing import Final

import torch

from hemibit._text import Progress
from hemibit.kernels import kernel_limits
from hemibit.roofline.cases import GENERATORS
from hemibit.roofline.devices import Device, Figure, lookup
from hemibit.roofline.estimates import BF16, Shape, fit
from hemibit.roofline.measure import Measured, measure

_WEIGHTS: Final = ((768, 3072), (2560, 2560), (5120, 5120), (14336, 4096), (6144, 12288), (7168, 28672))
SHAPES: Final = (
    *(Shape(m, k, n) for k, n in _WEIGHTS for m in (1, 16, 64, 128, 256, 1280)),
    # These are bound by the launch, by the epilogue (K is short), and by the card's power limit.
    *(Shape(m, 1280, 1280) for m in (8, 1280)),
    Shape(12288, 1536, 6144),
    Shape(6144, 5120, 5120),
    Shape(16384, 6144, 12288),
    Shape(14336, 7168, 28672),
)
RECIPES: Final = (BF16, "fp6", "fp8", "fp8-fast", "fp6-a8", "fp8-sparse-fast")
"""Every figure affects the time of at least one of these."""

HELD_OUT_CASES: Final = (*GENERATORS["pow2"], *GENERATORS["llama"], *GENERATORS["fpx"])
HELD_OUT_RECIPES: Final = ("fp8", "fp6", "fp8-sparse", "fp8-sparse-fast")


def calibrate(gpu: torch.device, progress: Progress) -> tuple[Device, Measured]:
    """The card's figures, and the timings that they were fitted to. `gpu` is the current device."""
    card = torch.cuda.get_device_properties(gpu)
    capability = card.major, card.minor
    hopper = capability == (9, 0) and kernel_limits()[1] == "hopper"
    # The portable kernels have no model, so bf16 alone shows what another card can reach.
    measured = measure(SHAPES, RECIPES if hopper else (BF16,), gpu, progress)
    known = lookup(card.name)
    if known and (known.hopper, known.figures["sm_count"].value) == (hopper, card.multi_processor_count):
        start = Device(card.name, hopper, known.figures)
    else:
        peaks = _peaks(measured, card.multi_processor_count, has_fp8=capability >= (8, 9))
        start = Device.of(card.name, hopper, peaks)
    return fit(start, measured), measured


def _peaks(measured: Measured, sm_count: int, has_fp8: bool) -> dict[str, Figure]:
    """Without a datasheet, the best rates seen stand in for its peaks."""
    dense = [(shape, seconds) for (shape, recipe), seconds in measured.items() if recipe == BF16]
    tflops = round(max(2 * m * k * n / seconds for (m, k, n), seconds in dense) / 1e12, 1)
    return {
        "sm_count": Figure(sm_count, "measured"),
        "memory_tb_s": Figure(
            round(max(2 * s.k * s.n / seconds for s, seconds in dense) / 1e12, 3), "measured"
        ),
        "bf16_tflops": Figure(tflops, "measured"),
        "fp8_tflops": Figure(2 * tflops if has_fp8 else 0, "assumed"),
    }
