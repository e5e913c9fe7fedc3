"""`hemibit bench fp8`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Final

import torch
import typer

from hemibit.bench import fp8 as fp8_gemm
from hemibit.bench import fp8_quantizer, fp8_summary, fpx
from hemibit.bench.fp8_summary import Summary
from hemibit.bench.layers import Shape
from hemibit.cli import bench_fpx
from hemibit.cli.suite import Suite, fail_if_wrong
from hemibit.console import options
from hemibit.console.options import as_count, as_matrix_shape, one_of, parse_list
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
from hemibit.recipes import as_recipe

# The defaults, by device type.
_SHAPES: Final = {"cuda": fpx.SHAPES["cuda"], "cpu": ((2048, 2048),)}
_QUANTIZER_SHAPES: Final = {"cuda": ((8192, 8192),), "cpu": ((2048, 2048),)}
_GEMM_TOKENS: Final = {"cuda": (1, *(1 << power for power in range(4, 14))), "cpu": fpx.TOKENS["cpu"]}
_LAYER_TOKENS: Final = {"cuda": (1, 16, 64, 128, 256, 1024, 4096), "cpu": fpx.TOKENS["cpu"]}


def command(
    parts: Annotated[
        str, typer.Option(metavar="A,B", help="gemm (the product alone), layers (whole) or quantizer.")
    ] = "gemm,layers,quantizer",
    shapes: Annotated[
        str | None,
        typer.Option(
            metavar="NxK,NxK",
            help="For gemm and layers. Default: Llama-70B's four on a GPU, 2048x2048 on a CPU.",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            metavar="M,M",
            help="Default on a GPU: 1,16,32 .. 8192 for gemm, 1,16,64,128,256,1024,4096 for layers. "
            "On a CPU: 1,16,256.",
        ),
    ] = None,
    accumulations: Annotated[
        str, typer.Option(metavar="A,B", help="For gemm: accurate, fast or invariant.")
    ] = "accurate,fast",
    recipes: options.Recipes = "fp8,fp8-invariant,fp6-a8",
    eager: options.Eager = False,
    quantizer_shapes: Annotated[
        str | None, typer.Option(metavar="MxK,MxK", help="Default: 8192x8192 on a GPU, 2048x2048 on a CPU.")
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time FP8 products, layers and quantizing beside PyTorch."""
    suite = Suite.start("fp8", device, as_json, outfile, profile)
    part_list = parse_list("--parts", parts, one_of(_PRINTERS))
    if eager:
        if "layers" not in part_list:
            raise typer.BadParameter("it times layers, which --parts leaves out", param_hint="--eager")
        suite.require_gpu("--eager")
    kind = suite.device.type
    shape_list = _SHAPES[kind] if shapes is None else parse_list("--shapes", shapes, as_matrix_shape)
    token_list = None if tokens is None else parse_list("--tokens", tokens, as_count)
    gemm_tokens, layer_tokens = token_list or _GEMM_TOKENS[kind], token_list or _LAYER_TOKENS[kind]
    modes = parse_list("--accumulations", accumulations, one_of(fp8_gemm.ACCUMULATIONS))
    recipe_list = parse_list("--recipes", recipes, partial(as_recipe, prune=True))
    inputs = (
        _QUANTIZER_SHAPES[kind]
        if quantizer_shapes is None
        else parse_list("--quantizer-shapes", quantizer_shapes, as_matrix_shape)
    )

    if profile:
        if part_list[0] == "gemm":
            _profile_gemm(suite, modes[0], shape_list[0], gemm_tokens[0])
        elif part_list[0] == "layers":
            bench_fpx.profile_layer(suite, recipe_list[0], shape_list[0], layer_tokens[0], torch.bfloat16)
        else:
            _profile_quantizer(suite, *inputs[0])
        return

    progress = progress_lines()
    runs: dict[str, Callable[[], Sequence[Any]]] = {
        "gemm": lambda: fp8_gemm.run(modes, shape_list, gemm_tokens, suite.device, progress),
        "layers": lambda: fpx.run(
            recipe_list,
            shape_list,
            layer_tokens,
            [torch.bfloat16],
            suite.device,
            eager=eager,
            progress=progress,
        ),
        "quantizer": lambda: fp8_quantizer.run(inputs, suite.device, progress),
    }
    _report(suite, {part: runs[part]() for part in part_list})


def _profile_gemm(suite: Suite, accumulation: str, shape: Shape, m: int) -> None:
    n, k = shape
    kernel = fp8_gemm.profile(accumulation, shape, m, suite.device)
    suite.report_profiled(f"{accumulation} GEMM, {n}x{k}, M = {m}, kernel {kernel}")


def _profile_quantizer(suite: Suite, m: int, k: int) -> None:
    fp8_quantizer.profile(m, k, suite.device)
    suite.report_profiled(f"quantizer, {m}x{k}")


def _report(suite: Suite, results: dict[str, Sequence[Any]]) -> None:
    summary = fp8_summary.of_gemm(results.get("gemm", ())) + fp8_summary.of_layers(results.get("layers", ()))

    def print_tables() -> None:
        for part, rows in results.items():
            _PRINTERS[part](rows)
        if summary:
            print_table("Speed-ups over all shapes", _SUMMARY, summary)

    records = [{"part": part} | asdict(row) for part, rows in results.items() for row in rows]
    suite.report_records(records, print_tables, summary=summary)
    fail_if_wrong([row for rows in results.values() for row in rows])


_GEMM_CASE: list[Column[fp8_gemm.Row]] = [
    Column("accumulation", lambda row: row.accumulation, words=True),
    Column("shape", lambda row: f"{row.n}x{row.k}"),
    Column("M", lambda row: str(row.m)),
]
_GEMM_TIMES: list[Column[fp8_gemm.Row]] = [
    _GEMM_CASE[-1],
    Column("torch", lambda row: figure(row.baseline_us)),
    Column("hemibit", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(max(row.baseline_spread or 0, row.hemibit_spread))),
    Column("speed-\nup", lambda row: ratio(row.speedup)),
    Column("over\nfast", lambda row: ratio(row.speedup_over_fast)),
    Column("torch\nerror", lambda row: percent(row.baseline_error, 2)),
    Column("error", lambda row: percent(row.error, 2)),
    Column("ok", lambda row: verdict(row.correct), words=True),
    Column("kernel", lambda row: row.kernel, words=True),
]
_QUANTIZER: list[Column[fp8_quantizer.Row]] = [
    Column("shape", lambda row: f"{row.m}x{row.k}"),
    Column("copy (us)", lambda row: figure(row.baseline_us)),
    Column("hemibit (us)", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(max(row.baseline_spread, row.hemibit_spread))),
    Column("GB/s", lambda row: figure(row.gb_per_s)),
    Column("share of copy", lambda row: percent(row.share_of_copy)),
    Column("ok", lambda row: verdict(row.correct), words=True),
]
_SUMMARY: list[Column[Summary]] = [
    Column("measured", lambda line: line.measured, words=True),
    Column("against", lambda line: line.against, words=True),
    Column("tokens", lambda line: line.tokens, words=True),
    Column("points", lambda line: str(line.points)),
    Column("geometric\nmean", lambda line: ratio(line.geometric_mean)),
    Column("worst", lambda line: ratio(line.worst)),
    Column("at", lambda line: line.worst_case, words=True),
]


def _print_gemm(rows: Sequence[fp8_gemm.Row]) -> None:
    groups: dict[str, list[fp8_gemm.Row]] = defaultdict(list)
    for row in rows:
        groups[f"{row.n}x{row.k}, {row.accumulation}"].append(row)
    for title, group in groups.items():
        print_table(f"GEMM only, {title}", _GEMM_TIMES, group)
    bench_fpx.print_between_table(_GEMM_CASE, "torch fast", rows)
    uniform: list[Column[str]] = [
        Column("case", str, words=True),
        Column("torch", lambda title: _largest(row.baseline_uniform_error for row in groups[title])),
        Column("hemibit", lambda title: _largest(row.uniform_error for row in groups[title])),
    ]
    print_table("The largest error on uniform [0, 1) data", uniform, groups)
    print_text()
    print_text(
        f"Times are medians in microseconds. torch: {rows[0].baseline}, fast beside hemibit's fast mode and "
        "otherwise accurate; a dash where it refuses the case. over fast: the speed-up over its fast mode. "
        "Errors are relative to float64."
    )


def _largest(errors: Iterable[float | None]) -> str:
    known = [error for error in errors if error is not None]
    # Unlike Python's, a tensor's maximum keeps a NaN.
    return percent(float(torch.tensor(known).max()) if known else None, 2)


def _print_quantizer(rows: Sequence[fp8_quantizer.Row]) -> None:
    print_table("Quantizing bf16 to e4m3, beside a copy that moves as many bytes", _QUANTIZER, rows)


_PRINTERS: Final[dict[str, Callable[[Sequence[Any]], None]]] = {
    "gemm": _print_gemm,
    "layers": bench_fpx.print_tables,
    "quantizer": _print_quantizer,
}
