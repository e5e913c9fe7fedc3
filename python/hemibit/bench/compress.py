"""The `compress` suite: dense FP8 to 2:4, beside a copy of as many bytes and the other compressors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Final

import torch
from torch import Tensor

from hemibit import sparse
from hemibit._text import Step
from hemibit.bench import columns, floor
from hemibit.bench.driver import Rows, Suite, many
from hemibit.bench.layers import Shape
from hemibit.console.options import as_matrix_shape
from hemibit.console.output import Column, figure, percent, print_table
from hemibit.measure import timer
from hemibit.measure.machine import require_memory, with_shares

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


class Compress(Suite[Row]):
    """Time compressing FP8 to 2:4 beside a copy and cuSPARSELt."""

    example = "--shapes 4096x8192"
    shapes = many(as_matrix_shape, "2048x8192,4096x8192,8192x8192", cpu="2048x2048", metavar="RxK,RxK")

    def run(self) -> Rows[Row]:
        for done, shape in with_shares(self.shapes):
            self.progress(Step(f"Timing the compressor at {shape[0]}x{shape[1]}", done))
            yield _measure(_random_input(shape, self.device))

    def profile(self) -> str:
        rows, cols = self.shapes[0]
        timer.profile_launch(partial(_compress, _random_input((rows, cols), self.device)))
        return f"compressor, {rows}x{cols}"

    def print(self, rows: Sequence[Row]) -> None:
        print_table("Compressing e4m3 to 2:4, unchecked", _COLUMNS, rows)
        columns.print_legend(
            "The copy moves as many bytes: 1.625 for each element. A dash marks a library that is absent or "
            "refuses the case."
        )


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
        variants = {name: partial(function, q) for name, function in _compressors().items()}
        accepted = {name: call for name, call in variants.items() if timer.is_accepted(call)}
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


_COLUMNS: list[Column[Row]] = [
    Column("shape", lambda row: f"{row.rows}x{row.cols}"),
    Column("copy", lambda row: figure(row.copy_us)),
    columns.HEMIBIT,
    columns.SPREAD,
    columns.GB_PER_S,
    Column("share of copy", lambda row: percent(row.share_of_copy)),
    Column("eager hemibit", lambda row: figure(row.hemibit_wall_us)),
    Column("eager cuSPARSELt", lambda row: figure(row.cusparselt_wall_us)),
    Column("eager torchao", lambda row: figure(row.torchao_wall_us)),
    columns.OK,
]
