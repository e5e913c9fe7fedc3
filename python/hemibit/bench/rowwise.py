"""The `rowwise` suite: each table codec in both directions, beside a copy, PyTorch and FBGEMM."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit.bench import floor
from hemibit.bench import tables as codecs
from hemibit.bench.tables import CODECS, Codec, Function, Pair
from hemibit.kernels import limit_kernels
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, DTYPES, Progress, require_memory
from hemibit.measure.timer import Method, Timing

Shape: TypeAlias = tuple[int, int]

DIRECTIONS: Final = ("quantize", "restore")
LARGE_VALUES: Final = 1 << 26
LAUNCH_SHAPE: Final = (512, 512)
"""The largest of FBGEMM's shapes. On a GPU its launches are counted."""
_SMALL: Final = [(1 << rows, 1 << width) for rows in range(4, 10) for width in range(4, 10)]
_ODD_WIDTHS: Final = (17, 101, 257, 1001, 4089)
SHAPE_SETS: Final[Mapping[str, Mapping[str, Sequence[Shape]]]] = {
    "cuda": {
        "small": _SMALL,
        "large": [(LARGE_VALUES >> power, 1 << power) for power in range(4, 13)],
        "odd": [(LARGE_VALUES // width, width) for width in _ODD_WIDTHS],
    },
    "cpu": {
        "small": _SMALL,
        "large": [(4096, 128), (65536, 16), (1024, 4096), (65536, 128), (524288, 128)],
        "odd": [((1 << 20) // width, width) for width in _ODD_WIDTHS],
    },
}
_CHECKED_VALUES: Final = 1 << 20
_ROUNDING: Final = 2.0**-8  # of a float16 scale and bias, and of a bfloat16 result


@dataclass(frozen=True)
class Row:
    codec: str
    direction: str
    rows: int
    width: int
    dtype: str
    correct: bool
    hemibit_us: float
    hemibit_spread: float
    gb_per_s: float
    """Of bytes read plus written."""
    copy_us: float
    share_of_copy: float
    torch_us: float | None
    speedup: float | None
    fbgemm_us: float | None
    speedup_over_fbgemm: float | None
    launches: int | None = None


def run(
    names: Sequence[str],
    directions: Sequence[str],
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    method: Method,
    progress: Progress,
) -> list[Row]:
    """Checks and times every case. A width that a codec cannot hold is rounded up to the next that it can."""
    for rows, width in shapes:
        # Up to three inputs, every side's packed rows, a check's three results, and one side's copies.
        cold = 2 * method.cold_bytes if device.type == "cuda" else 0
        require_memory(f"a table of {rows}x{width}", 40 * rows * (width + 4) + cold, device)
    results: list[Row] = []
    for dtype, shape in itertools.product(dtypes, shapes):
        progress(f"Timing {shape[0]}x{shape[1]} in {DTYPE_NAMES[dtype]}")
        results += _measure(_random_tables(names, shape, dtype, device), directions, method)
    if device.type == "cuda" and LAUNCH_SHAPE in shapes:
        results = [_with_launches(row, device) for row in results]
    return results


def profile(name: str, direction: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
    """Launches one case for a profiler."""
    require_memory(f"a table of {shape[0]}x{shape[1]}", 12 * shape[0] * (shape[1] + 4), device)
    timer.profile_launch(_call(name, direction, shape, dtype, device))


def make_row(
    codec: str, direction: str, x: Tensor, moved: int, correct: bool, times: Mapping[str, Timing], copy: float
) -> Row:
    """`x` is the float side of the case, and `times` has "hemibit" and the baselines that took it."""
    ours = times["hemibit"]
    pytorch, fbgemm = (times[side].us if side in times else None for side in ("torch", "fbgemm"))
    return Row(
        codec=codec,
        direction=direction,
        rows=x.shape[0],
        width=x.shape[1],
        dtype=DTYPE_NAMES[x.dtype],
        correct=correct,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        gb_per_s=moved / ours.us / 1e3,
        copy_us=copy,
        share_of_copy=copy / ours.us,
        torch_us=pytorch,
        speedup=pytorch and pytorch / ours.us,
        fbgemm_us=fbgemm,
        speedup_over_fbgemm=fbgemm and fbgemm / ours.us,
    )


def _random_tables(
    names: Sequence[str], shape: Shape, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """Each codec's input. Codecs that take the same width share one."""
    rows, width = shape
    widths = {name: width + -width % CODECS[name](dtype).width_multiple for name in names}
    torch.manual_seed(0)
    tables = {
        each: torch.empty(rows, each, dtype=dtype, device=device).uniform_(-1, 1)
        for each in set(widths.values())
    }
    return {name: tables[each] for name, each in widths.items()}


def _call(name: str, direction: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> timer.Call:
    x = _random_tables([name], shape, dtype, device)[name]
    quantize, restore = CODECS[name](dtype).ours
    return partial(quantize, x) if direction == "quantize" else partial(restore, quantize(x))


def _with_launches(row: Row, device: torch.device) -> Row:
    if (row.rows, row.width) != LAUNCH_SHAPE:
        return row
    call = _call(row.codec, row.direction, LAUNCH_SHAPE, DTYPES[row.dtype], device)
    return replace(row, launches=timer.count_launches(call))


def _measure(tables: Mapping[str, Tensor], directions: Sequence[str], method: Method) -> Iterator[Row]:
    """The rows of one shape. All its codecs take turns, so that their times can be compared too."""
    sides: dict[str, dict[tuple[str, str], tuple[Function, Tensor]]] = {each: {} for each in DIRECTIONS}
    for name, x in tables.items():
        for side, (quantize, restore) in _sides(CODECS[name](x.dtype), x):
            packed = quantize(x)  # on a GPU FBGEMM pads its rows, so each side restores its own
            sides["quantize"][name, side] = quantize, x
            if side == "hemibit" or _restores(restore, packed, x.dtype):
                sides["restore"][name, side] = restore, packed
    packed_tables = {name: sides["restore"][name, "hemibit"][1] for name in tables}
    correct = {name: _is_correct(CODECS[name](x.dtype), x, packed_tables[name]) for name, x in tables.items()}
    times = {direction: method.times_of(sides[direction]) for direction in directions}
    for name, x in tables.items():
        moved = x.nbytes + packed_tables[name].nbytes
        copy = floor.copy_us(moved, x.device, method)
        for direction in directions:
            own = {side: time for (codec, side), time in times[direction].items() if codec == name}
            yield make_row(name, direction, x, moved, correct[name], own, copy)


def _sides(codec: Codec, x: Tensor) -> Iterator[tuple[str, Pair]]:
    yield "hemibit", codec.ours
    if codec.pytorch and x.is_cpu and timer.is_accepted(partial(codec.pytorch[0], x)):
        yield "torch", codec.pytorch
    if codecs.has_fbgemm() and timer.is_accepted(partial(codec.fbgemm[0], x)):
        yield "fbgemm", codec.fbgemm


def _restores(restore: Function, packed: Tensor, dtype: torch.dtype) -> bool:
    return timer.is_accepted(partial(restore, packed)) and restore(packed).dtype == dtype


def _is_correct(codec: Codec, x: Tensor, q: Tensor) -> bool:
    """Every value returns to within half a step, and a spread of rows has a reference's exact bytes."""
    y = codec.ours[1](q)
    error = y[:, : x.shape[1]].float().sub(x).abs_().max()
    checked = spread_indices(len(x), max(2, _CHECKED_VALUES // x.shape[1]), x.device)
    quantize, restore = codec.pytorch or codec.ours
    with limit_kernels(cpu="portable"):
        expected = quantize(x[checked].float().cpu())
        restored = restore(expected).to(x.dtype)
    return (
        float(error) <= codec.half_step + _ROUNDING
        and torch.equal(q[checked].cpu(), expected)
        and torch.equal(y[checked].cpu(), restored)
    )


def spread_indices(length: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` evenly spread indices below `length`, the first and the last among them."""
    return torch.linspace(0, length - 1, min(length, count), dtype=torch.float64).round().long().to(device)
