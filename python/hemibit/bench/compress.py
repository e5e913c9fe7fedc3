"""The `compress` suite: dense FP8 to 2:4, beside a copy of as many bytes and the other compressors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Final

import torch
from torch import Tensor

from hemibit import sparse
from hemibit.bench import floor
from hemibit.bench.layers import Shape
from hemibit.measure import timer
from hemibit.measure.machine import Progress, require_memory

SHAPES: Final = {"cuda": ((2048, 8192), (4096, 8192), (8192, 8192)), "cpu": ((2048, 2048),)}

_compress: Final = partial(sparse.compress, check=False)


@dataclass(frozen=True)
class Row:
    rows: int
    cols: int
    correct: bool
    copy_us: float
    hemibit_us: float
    hemibit_spread: float
    gb_per_s: float
    share_of_copy: float
    hemibit_wall_us: float | None
    """The other compressors are not known to work in a graph, so beside them hemibit is timed eagerly too."""
    cusparselt_wall_us: float | None
    torchao_wall_us: float | None


def run(shapes: Sequence[Shape], device: torch.device, progress: Progress) -> list[Row]:
    rows = []
    for shape in shapes:
        progress(f"Timing the compressor at {shape[0]}x{shape[1]}")
        rows.append(_measure(_random_input(shape, device)))
    return rows


def profile(shape: Shape, device: torch.device) -> None:
    timer.profile_launch(partial(_compress, _random_input(shape, device)))


def _random_input(shape: Shape, device: torch.device) -> Tensor:
    """One value from [1, 2) at a random place in each pair of columns, as in torchao's benchmark."""
    rows, cols = shape
    require_memory(f"compressing {rows}x{cols}", 12 * rows * cols + timer.cold_bytes(device), device)
    torch.manual_seed(0)
    first = torch.rand(rows, (cols + 1) // 2, device=device) < 0.5
    mask = torch.stack((first, ~first), -1).flatten(1)[:, :cols]
    return torch.rand(shape, device=device).add_(1).mul_(mask).to(torch.float8_e4m3fn)


def _measure(q: Tensor) -> Row:
    restored = sparse.decompress(*_compress(q), q.shape[1])
    correct = torch.equal(restored.view(torch.uint8), q.view(torch.uint8))
    moved = q.numel() * 13 // 8
    ours, copy = floor.beside_copy(_compress, q, moved)
    walls: dict[str, float] = {}
    if q.is_cuda:
        sides = {name: partial(function, q) for name, function in _compressors().items()}
        accepted = {name: call for name, call in sides.items() if timer.is_accepted(call)}
        walls = {name: time.us for name, time in timer.wall_times(accepted, q.device).items()}
    return Row(
        rows=q.shape[0],
        cols=q.shape[1],
        correct=correct,
        copy_us=copy.us,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        gb_per_s=moved / ours.us / 1e3,
        share_of_copy=copy.us / ours.us,
        hemibit_wall_us=walls.get("hemibit"),
        cusparselt_wall_us=walls.get("cusparselt"),
        torchao_wall_us=walls.get("torchao"),
    )


def _compressors() -> dict[str, Callable[[Tensor], object]]:
    found: dict[str, Callable[[Tensor], object]] = {"hemibit": _compress, "cusparselt": torch._cslt_compress}
    try:
        return found | {"torchao": import_module("torchao.ops").to_sparse_semi_structured_cutlass_sm9x_f8}
    except (ImportError, AttributeError):
        return found
