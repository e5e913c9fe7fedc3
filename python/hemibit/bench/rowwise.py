"""The `rowwise` suite: each table codec in both directions, beside a copy, PyTorch and FBGEMM."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit import hfp8, rowwise
from hemibit._text import Step
from hemibit.bench import columns, floor, tables
from hemibit.bench.driver import Rows, many
from hemibit.bench.layers import Shape
from hemibit.bench.tables import (
    FBGEMM_DTYPES,
    CodecRow,
    Function,
    TableSuite,
    codec_row,
    fbgemm_operator,
    has_fbgemm,
    pytorch_operator,
    sampled_indices,
)
from hemibit.console.options import as_dtype, as_matrix_shape, one_of
from hemibit.console.output import Column, figure, print_table
from hemibit.kernels import limit_kernels
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, DTYPES, require_memory, with_shares
from hemibit.measure.timer import Method

Pair: TypeAlias = tuple[Function, Function]
"""A function that quantizes, and one that restores its result."""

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
class Codec:
    ours: Pair
    half_step: float
    """The most by which the format can change a value of a row that lies within [-1, 1]."""
    fbgemm: Pair
    """These can be called only if `has_fbgemm()`."""
    pytorch: Pair | None = None
    """These run on a CPU only, and always restore to float32."""
    width_multiple: int = 1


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


@dataclass(frozen=True)
class Summary:
    measure: str
    cases: str
    points: int
    geometric_mean: float
    worst: float
    worst_case: str


def _as_shape_or_set(text: str) -> Shape | str:
    return as_matrix_shape(text) if text[:1].isdigit() else one_of(SHAPE_SETS["cpu"])(text)


class Rowwise(TableSuite[CodecRow]):
    """Time the codecs of embedding tables beside a copy and PyTorch."""

    example = "--codecs int8,int4 --shapes large"
    codecs = many(one_of(CODECS), ",".join(CODECS))
    shapes = many(
        _as_shape_or_set,
        "small,large,odd",
        "Rows by columns, or a set; small is 16x16 .. 512x512.",
        metavar="RxC,SET",
    )
    dtypes = many(as_dtype, "fp32", "fp32, fp16 or bf16.")
    directions = many(one_of(DIRECTIONS), ",".join(DIRECTIONS))

    def check(self) -> None:
        sets = SHAPE_SETS[self.device.type]
        groups = (sets[each] if isinstance(each, str) else [each] for each in self.shapes)
        self._shapes = list(dict.fromkeys(shape for group in groups for shape in group))

    def run(self) -> Rows[CodecRow]:
        """A width that a codec cannot hold is rounded up to the next that it can."""
        device, method = self.device, self.method
        for rows, width in self._shapes:
            # This allows for three inputs, all packed rows, a check's results and one variant's copies.
            cold = 2 * method.cold_bytes if device.type == "cuda" else 0
            require_memory(f"a table of {rows}x{width}", 40 * rows * (width + 4) + cold, device)
        results: list[CodecRow] = []
        for done, (dtype, shape) in with_shares(itertools.product(self.dtypes, self._shapes)):
            self.progress(Step(f"Timing {shape[0]}x{shape[1]} in {DTYPE_NAMES[dtype]}", done))
            results += _measure(_random_tables(self.codecs, shape, dtype, device), self.directions, method)
        for row in results:  # counting launches can slow later ones, so it comes after all the timing
            yield (
                _with_launches(row, device) if device.type == "cuda" and LAUNCH_SHAPE in self._shapes else row
            )

    def profile(self) -> str:
        name, direction, (rows, width), dtype = (
            self.codecs[0],
            self.directions[0],
            self._shapes[0],
            self.dtypes[0],
        )
        require_memory(f"a table of {rows}x{width}", 12 * rows * (width + 4), self.device)
        timer.profile_launch(_call(name, direction, (rows, width), dtype, self.device))
        return f"{name} {direction}, {rows}x{width}, {DTYPE_NAMES[dtype]}"

    def summary(self, rows: Sequence[CodecRow]) -> list[Summary]:
        own = _gpu_summary(rows) if self.device.type == "cuda" else _cpu_summary(rows)
        return [*own, *_summarize("speed-up over FBGEMM", "all", rows, lambda row: row.speedup_over_fbgemm)]

    def print(self, rows: Sequence[CodecRow]) -> None:
        for title, group in columns.grouped(rows, lambda r: f"{r.codec} {r.direction}, {r.dtype}").items():
            print_table(title, tables.codec_columns(group), group)
        if summary := self.summary(rows):
            print_table("Over all shapes; the mean is geometric", _SUMMARY, summary)
        columns.print_legend(tables.CODEC_LEGEND)


def _random_tables(
    names: Sequence[str], shape: Shape, dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """Each codec's input. Codecs that take the same width share one."""
    rows, width = shape
    widths = {name: width + -width % CODECS[name](dtype).width_multiple for name in names}
    torch.manual_seed(0)
    inputs = {
        each: torch.empty(rows, each, dtype=dtype, device=device).uniform_(-1, 1)
        for each in set(widths.values())
    }
    return {name: inputs[each] for name, each in widths.items()}


def _call(name: str, direction: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> timer.Call:
    x = _random_tables([name], shape, dtype, device)[name]
    quantize, restore = CODECS[name](dtype).ours
    return partial(quantize, x) if direction == "quantize" else partial(restore, quantize(x))


def _with_launches(row: CodecRow, device: torch.device) -> CodecRow:
    if (row.rows, row.width) != LAUNCH_SHAPE:
        return row
    call = _call(row.codec, row.direction, LAUNCH_SHAPE, DTYPES[row.dtype], device)
    return replace(row, launches=timer.count_launches(call))


def _measure(inputs: Mapping[str, Tensor], directions: Sequence[str], method: Method) -> Iterator[CodecRow]:
    """The rows of one shape. All its codecs take turns, so that their times can be compared too."""
    variants: dict[str, dict[tuple[str, str], tuple[Function, Tensor]]] = {each: {} for each in DIRECTIONS}
    for name, x in inputs.items():
        for variant, (quantize, restore) in _variants(CODECS[name](x.dtype), x):
            packed = quantize(x)  # on a GPU FBGEMM pads its rows, so each variant restores its own
            variants["quantize"][name, variant] = quantize, x
            if variant == "hemibit" or _restores(restore, packed, x.dtype):
                variants["restore"][name, variant] = restore, packed
    packed_tables = {name: variants["restore"][name, "hemibit"][1] for name in inputs}
    correct = {name: _is_correct(CODECS[name](x.dtype), x, packed_tables[name]) for name, x in inputs.items()}
    times = {direction: method.times_of(variants[direction]) for direction in directions}
    for name, x in inputs.items():
        moved = x.nbytes + packed_tables[name].nbytes
        copy = floor.copy_us(moved, x.device, method)
        for direction in directions:
            own = {variant: time for (codec, variant), time in times[direction].items() if codec == name}
            yield codec_row(name, direction, x, moved, correct[name], own, copy)


def _variants(codec: Codec, x: Tensor) -> Iterator[tuple[str, Pair]]:
    yield "hemibit", codec.ours
    if codec.pytorch and x.is_cpu and timer.is_accepted(partial(codec.pytorch[0], x)):
        yield "torch", codec.pytorch
    if has_fbgemm() and timer.is_accepted(partial(codec.fbgemm[0], x)):
        yield "fbgemm", codec.fbgemm


def _restores(restore: Function, packed: Tensor, dtype: torch.dtype) -> bool:
    return timer.is_accepted(partial(restore, packed)) and restore(packed).dtype == dtype


def _is_correct(codec: Codec, x: Tensor, q: Tensor) -> bool:
    """Whether every value is restored to within half a step, and sampled rows match a reference exactly."""
    y = codec.ours[1](q)
    error = y[:, : x.shape[1]].float().sub(x).abs_().max()
    checked = sampled_indices(len(x), max(2, _CHECKED_VALUES // x.shape[1]), x.device)
    quantize, restore = codec.pytorch or codec.ours
    with limit_kernels(cpu="portable"):
        expected = quantize(x[checked].float().cpu())
        restored = restore(expected).to(x.dtype)
    return (
        float(error) <= codec.half_step + _ROUNDING
        and torch.equal(q[checked].cpu(), expected)
        and torch.equal(y[checked].cpu(), restored)
    )


def _gpu_summary(rows: Sequence[CodecRow]) -> Iterator[Summary]:
    large = [row for row in rows if row.rows * row.width > LARGE_VALUES // 2]
    even = [row for row in large if row.width % 16 == 0]
    for cases, group in (
        ("large, scaled rows", [row for row in even if not _is_hfp8(row)]),
        ("large, HFP8", [row for row in even if _is_hfp8(row)]),
        ("large, odd widths", [row for row in large if row.width % 16]),
    ):
        yield from _summarize("share of copy", cases, group, lambda row: row.share_of_copy)
    short = [row for row in rows if (row.rows, row.width) == LAUNCH_SHAPE]
    yield from _summarize("microseconds", "512x512", short, lambda row: row.hemibit_us, max)
    yield from _summarize("launches", "512x512", short, lambda row: row.launches, max)


def _cpu_summary(rows: Sequence[CodecRow]) -> Iterator[Summary]:
    yield from _summarize("speed-up over PyTorch", "all", rows, lambda row: row.speedup)
    for direction in dict.fromkeys(row.direction for row in rows):
        group = [row for row in rows if row.direction == direction]
        yield from _summarize("speed-up over PyTorch", direction, group, lambda row: row.speedup)
    int8_us = {_case(row): row.hemibit_us for row in rows if row.codec == "int8"}
    hfp8 = [row for row in rows if _is_hfp8(row) and _case(row) in int8_us]
    yield from _summarize(
        "time over int8's", "HFP8", hfp8, lambda row: row.hemibit_us / int8_us[_case(row)], max
    )


def _summarize(
    measure: str,
    cases: str,
    rows: Sequence[CodecRow],
    figure_of: Callable[[CodecRow], float | None],
    worst_of: Callable[[list[tuple[float, str]]], tuple[float, str]] = min,
) -> Iterator[Summary]:
    """Summarizes the rows that have the figure. Yields nothing if there are none."""
    points = [(value, f"{row.codec} {_case(row)}") for row in rows if (value := figure_of(row)) is not None]
    if points:
        mean = statistics.geometric_mean(value for value, _ in points)
        yield Summary(measure, cases, len(points), mean, *worst_of(points))


def _case(row: CodecRow) -> str:
    return f"{row.direction}, {row.rows}x{row.width}, {row.dtype}"


def _is_hfp8(row: CodecRow) -> bool:
    return row.codec.startswith("hfp8")


_SUMMARY: list[Column[Summary]] = [
    Column("measure", lambda line: line.measure, words=True),
    Column("cases", lambda line: line.cases, words=True),
    Column("points", lambda line: str(line.points)),
    Column("mean", lambda line: figure(line.geometric_mean)),
    Column("worst", lambda line: figure(line.worst)),
    Column("at", lambda line: line.worst_case, words=True),
]
