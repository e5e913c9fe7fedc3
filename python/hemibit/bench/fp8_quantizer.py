"""The `fp8` suite's quantizer, beside a copy that moves as many bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hemibit import fp8
from hemibit.bench import floor
from hemibit.measure import timer
from hemibit.measure.machine import Progress, require_memory


@dataclass(frozen=True)
class Row:
    m: int
    k: int
    correct: bool
    mismatches: int
    """Codes and scales that differ from those of `plain_quantize`."""
    baseline: str
    baseline_us: float
    baseline_spread: float
    hemibit_us: float
    hemibit_spread: float
    gb_per_s: float
    share_of_copy: float


def plain_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """What `fp8.quantize` gives for finite bfloat16 rows, bit for bit."""
    top = torch.finfo(torch.float8_e4m3fn).max
    scale = (x.abs().amax(-1, keepdim=True) / top).float()
    scale[scale == 0] = 1
    return x.float().div_(scale).clamp_(-top, top).to(torch.float8_e4m3fn), scale


def run(shapes: Sequence[tuple[int, int]], device: torch.device, progress: Progress) -> list[Row]:
    """Checks and times each shape, M by K."""
    rows = []
    for m, k in shapes:
        progress(f"Timing the quantizer at {m}x{k}")
        rows.append(_measure(_random_input(m, k, device)))
    return rows


def profile(m: int, k: int, device: torch.device) -> None:
    """Launches one case for a profiler."""
    timer.profile_launch(partial(fp8.quantize, _random_input(m, k, device)))


def _random_input(m: int, k: int, device: torch.device) -> Tensor:
    # The input, its float32 form, two sets of codes, and the count of their differences.
    require_memory(f"quantizing {m}x{k}", 16 * m * k + timer.cold_bytes(device), device)
    torch.manual_seed(0)
    return torch.randn(m, k, dtype=torch.bfloat16, device=device)


def _measure(x: Tensor) -> Row:
    (codes, scale), (plain_codes, plain_scale) = fp8.quantize(x), plain_quantize(x)
    mismatches = int(
        (codes.view(torch.uint8) != plain_codes.view(torch.uint8)).sum() + (scale != plain_scale).sum()
    )
    moved = x.nbytes + codes.nbytes + scale.nbytes
    ours, copy = floor.beside_copy(fp8.quantize, x, moved)
    return Row(
        m=x.shape[0],
        k=x.shape[1],
        correct=mismatches == 0,
        mismatches=mismatches,
        baseline="copy",
        baseline_us=copy.us,
        baseline_spread=copy.spread,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        gb_per_s=moved / ours.us / 1e3,
        share_of_copy=copy.us / ours.us,
    )
