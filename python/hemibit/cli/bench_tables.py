"""`hemibit bench rowwise`, `mixdim` and `bag`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Final

import torch
import typer

from hemibit.bench import bag, mixdim, rowwise
from hemibit.bench.rowwise import DIRECTIONS, SHAPE_SETS, Row, Shape
from hemibit.bench.rowwise_summary import Summary, summarize
from hemibit.bench.tables import CODECS
from hemibit.cli.suite import Suite, fail_if_wrong
from hemibit.cli.table import as_bits
from hemibit.console import options
from hemibit.console.options import as_dtype, as_matrix_shape, one_of, parse_list
from hemibit.console.output import (
    Column,
    figure,
    percent,
    print_table,
    print_text,
    progress_lines,
    ratio,
    verdict,
)
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES

_MOST: Final = 1_000_000


def _number(flag: str, help: str, least: int = 1, most: int = _MOST) -> Any:
    """An option that is spelled with - or with _, since FBGEMM's benchmarks have both."""
    spellings = dict.fromkeys((f"--{flag}", f"--{flag.replace('-', '_')}"))
    return typer.Option(*spellings, metavar="N", min=least, max=most, help=help)


_Iters = Annotated[
    int | None, _number("iters", "Calls in each sample. Default: the timer's rule.", most=10_000)
]
_WarmupRuns = Annotated[int, _number("warmup-runs", "Untimed calls before the samples.", 0, 10_000)]
_FlushMb = Annotated[
    int, _number("flush-gpu-cache-size-mb", "MiB of operands to rotate over. 0 leaves the cache warm.", 0)
]
_Dtypes = Annotated[str, typer.Option(metavar="A,B", help="fp32, fp16 or bf16.")]
_COLD_MB: Final = timer.COLD_BYTES >> 20


def rowwise_command(
    codecs: Annotated[str, typer.Option(metavar="A,B")] = ",".join(CODECS),
    shapes: Annotated[
        str,
        typer.Option(
            metavar="RxC,SET", help="Rows by columns, or the sets small (16x16 .. 512x512), large and odd."
        ),
    ] = "small,large,odd",
    dtypes: _Dtypes = "fp32",
    directions: Annotated[str, typer.Option(metavar="A,B")] = ",".join(DIRECTIONS),
    iters: _Iters = None,
    warmup_runs: _WarmupRuns = 2,
    flush_mb: _FlushMb = _COLD_MB,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time the codecs of embedding tables beside a copy and PyTorch."""
    suite = Suite.start("rowwise", device, as_json, outfile, profile)
    names = parse_list("--codecs", codecs, one_of(CODECS))
    groups = parse_list("--shapes", shapes, partial(_as_shapes, suite.device))
    shape_list = list(dict.fromkeys(shape for group in groups for shape in group))
    dtype_list = parse_list("--dtypes", dtypes, as_dtype)
    direction_list = parse_list("--directions", directions, one_of(DIRECTIONS))

    if profile:
        name, direction, shape, dtype = names[0], direction_list[0], shape_list[0], dtype_list[0]
        rowwise.profile(name, direction, shape, dtype, suite.device)
        suite.report_profiled(f"{name} {direction}, {shape[0]}x{shape[1]}, {DTYPE_NAMES[dtype]}")
        return

    method = timer.Method(iters, warmup_runs, flush_mb << 20)
    rows = rowwise.run(names, direction_list, shape_list, dtype_list, suite.device, method, progress_lines())
    summaries = summarize(rows, suite.device.type == "cuda")
    suite.report_records(
        [asdict(row) for row in rows], partial(_print_rowwise, rows, summaries), summary=summaries
    )
    fail_if_wrong(rows)


def mixdim_command(
    batch_size: Annotated[int, _number("batch-size", "Rows.")] = 512,
    num_tables: Annotated[int, _number("num-tables", "Tables side by side in each row.")] = 256,
    min_dim: Annotated[int, _number("min-dim", "The least width, in units of 8 columns.")] = 1,
    max_dim: Annotated[int, _number("max-dim", "The greatest width, in units of 8 columns.")] = 128,
    dtypes: _Dtypes = "fp32,fp16",
    iters: _Iters = None,
    warmup_runs: _WarmupRuns = 2,
    flush_mb: _FlushMb = _COLD_MB,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time restoring many tables of mixed widths at once."""
    suite = Suite.start("mixdim", device, as_json, outfile, profile)
    if min_dim > max_dim:
        raise typer.BadParameter(f"{min_dim} is above --max-dim, {max_dim}", param_hint="--min-dim")
    workload = mixdim.Workload(batch_size, num_tables, min_dim, max_dim)
    dtype_list = parse_list("--dtypes", dtypes, as_dtype)

    if profile:
        mixdim.profile(workload, dtype_list[0], suite.device)
        suite.report_profiled(f"{num_tables} tables, batch {batch_size}, {DTYPE_NAMES[dtype_list[0]]}")
        return

    method = timer.Method(iters, warmup_runs, flush_mb << 20)
    rows = mixdim.run(workload, dtype_list, suite.device, method, progress_lines())
    suite.report(rows, partial(_print_mixdim, num_tables))
    fail_if_wrong(rows)


def bag_command(
    bits: Annotated[str, typer.Option(metavar="A,B", help="8, 4 or 2.")] = "8,4,2",
    shapes: Annotated[str, typer.Option(metavar="RxC,RxC", help="The tables.")] = "4000000x128,4096x128",
    batch_size: Annotated[int, _number("batch-size", "Bags.")] = 8192,
    bag_size: Annotated[int, _number("bag-size", "Rows in each bag.")] = 64,
    iters: _Iters = None,
    warmup_runs: _WarmupRuns = 2,
    flush_mb: _FlushMb = _COLD_MB,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time embedding bags beside PyTorch's dense and quantized ones."""
    suite = Suite.start("bag", device, as_json, outfile, profile)
    bit_rates = parse_list("--bits", bits, as_bits)
    shape_list = parse_list("--shapes", shapes, as_matrix_shape)
    workloads = [bag.Workload(shape, batch_size, bag_size) for shape in shape_list]
    title = f"{batch_size} bags of {bag_size} rows"

    if profile:
        bag.profile(bit_rates[0], workloads[0], suite.device)
        suite.report_profiled(f"int{bit_rates[0]}, {title} from {shape_list[0][0]}x{shape_list[0][1]}")
        return

    method = timer.Method(iters, warmup_runs, flush_mb << 20)
    rows = bag.run(bit_rates, workloads, suite.device, method, progress_lines())
    suite.report(rows, partial(_print_bags, title))
    fail_if_wrong(rows)


def _as_shapes(device: torch.device, text: str) -> tuple[Shape, ...]:
    sets = SHAPE_SETS[device.type]
    return (as_matrix_shape(text),) if text[:1].isdigit() else tuple(sets[one_of(sets)(text)])


_SHAPE: Column[Any] = Column("shape", lambda row: f"{row.rows}x{row.width}")
_OURS: list[Column[Any]] = [
    Column("hemibit", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(row.hemibit_spread)),
    Column("GB/s", lambda row: figure(row.gb_per_s)),
]
_TORCH: list[Column[Any]] = [
    Column("torch", lambda row: figure(row.torch_us)),
    Column("speed-up", lambda row: ratio(row.speedup)),
]
_FBGEMM: list[Column[Any]] = [
    Column("FBGEMM", lambda row: figure(row.fbgemm_us)),
    Column("speed-up", lambda row: ratio(row.speedup_over_fbgemm)),
]
_OK: Column[Any] = Column("ok", lambda row: verdict(row.correct), words=True)
_SUMMARY: list[Column[Summary]] = [
    Column("measure", lambda line: line.measure, words=True),
    Column("cases", lambda line: line.cases, words=True),
    Column("points", lambda line: str(line.points)),
    Column("mean", lambda line: figure(line.geometric_mean)),
    Column("worst", lambda line: figure(line.worst)),
    Column("at", lambda line: line.worst_case, words=True),
]
_CODEC_LEGEND: Final = (
    "Times are medians in microseconds. spread: the range of hemibit's samples. GB/s: bytes read plus "
    "written. copy: speed as a share of a copy that moves as many."
)


def _codec_columns(rows: Sequence[Row]) -> list[Column[Row]]:
    return [
        _SHAPE,
        *_OURS,
        Column("copy", lambda row: percent(row.share_of_copy)),
        *(_TORCH if any(row.torch_us for row in rows) else ()),
        *(_FBGEMM if any(row.fbgemm_us for row in rows) else ()),
        _OK,
    ]


def _print_rowwise(rows: Sequence[Row], summaries: Sequence[Summary]) -> None:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[f"{row.codec} {row.direction}, {row.dtype}"].append(row)
    for title, group in groups.items():
        print_table(title, _codec_columns(group), group)
    if summaries:
        print_table("Over all shapes; the mean is geometric", _SUMMARY, summaries)
    print_text()
    print_text(_CODEC_LEGEND)


def _print_mixdim(num_tables: int, rows: Sequence[Row]) -> None:
    case: list[Column[Row]] = [
        Column("rows", lambda row: row.codec, words=True),
        Column("to", lambda row: row.dtype, words=True),
    ]
    print_table(f"Restoring {num_tables} tables of 8-bit rows", case + _codec_columns(rows), rows)
    print_text()
    print_text(f"{_CODEC_LEGEND} one width: the same bytes, taken as a single table.")


def _print_bags(title: str, rows: Sequence[bag.Row]) -> None:
    columns: list[Column[bag.Row]] = [
        _SHAPE,
        Column("bits", lambda row: str(row.bits)),
        *_OURS,
        Column("fp16", lambda row: figure(row.dense_us)),
        Column("speed-up", lambda row: ratio(row.speedup_over_dense)),
        *_TORCH,
        _OK,
    ]
    print_table(f"Summing {title}", columns, rows)
    print_text()
    print_text(
        "Times are medians in microseconds. spread: the range of hemibit's samples. fp16: F.embedding_bag on "
        "the dense table. torch: PyTorch's quantized operator on the same packed rows."
    )
