"""`hemibit bench fpx`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import torch
import typer

from hemibit.bench import fpx
from hemibit.bench.fpx import Row
from hemibit.bench.layers import Shape
from hemibit.cli.suite import Suite, fail_if_wrong
from hemibit.console import options
from hemibit.console.options import as_count, as_dtype, as_matrix_shape, parse_list
from hemibit.console.output import Column, figure, print_table, print_text, progress_lines, ratio, verdict
from hemibit.measure.machine import DTYPE_NAMES
from hemibit.recipes import Recipe, as_recipe

Shapes = Annotated[
    str | None,
    typer.Option(
        metavar="NxK,NxK",
        help="Output by input features. Default: Llama-70B's four on a GPU, 8192x8192 on a CPU.",
    ),
]


def command(
    recipes: options.Recipes = "fp6",
    shapes: Shapes = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="M,M", help="Default: 1,2,4 .. 512 on a GPU, 1,16,256 on a CPU.")
    ] = None,
    dtypes: Annotated[
        str | None, typer.Option(metavar="A,B", help="Default: fp16,bf16 on a GPU, bf16,fp32 on a CPU.")
    ] = None,
    eager: options.Eager = False,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time weight-only layers beside PyTorch's dense ones."""
    suite = Suite.start("fpx", device, as_json, outfile, profile)
    if eager:
        suite.require_gpu("--eager")
    kind = suite.device.type
    recipe_list = parse_list("--recipes", recipes, partial(as_recipe, prune=True))
    shape_list = fpx.SHAPES[kind] if shapes is None else parse_list("--shapes", shapes, as_matrix_shape)
    token_list = fpx.TOKENS[kind] if tokens is None else parse_list("--tokens", tokens, as_count)
    dtype_list = fpx.DTYPES[kind] if dtypes is None else parse_list("--dtypes", dtypes, as_dtype)

    if profile:
        profile_layer(suite, recipe_list[0], shape_list[0], token_list[0], dtype_list[0])
        return

    rows = fpx.run(
        recipe_list, shape_list, token_list, dtype_list, suite.device, eager=eager, progress=progress_lines()
    )
    suite.report(rows, print_tables)
    fail_if_wrong(rows)


def profile_layer(suite: Suite, recipe: Recipe, shape: Shape, m: int, dtype: torch.dtype) -> None:
    n, k = shape
    kernel = fpx.profile(recipe, shape, m, dtype, suite.device)
    suite.report_profiled(f"{recipe.name}, {n}x{k}, {DTYPE_NAMES[dtype]}, M = {m}, kernel {kernel}")


_TIMES: list[Column[Row]] = [
    Column("M", lambda row: str(row.m)),
    Column("dense", lambda row: figure(row.baseline_us)),
    Column("hemibit", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: f"{max(row.baseline_spread, row.hemibit_spread):.0%}"),
    Column("speed-up", lambda row: ratio(row.speedup)),
    Column("GB/s", lambda row: figure(row.gb_per_s)),
    Column("TFLOPS", lambda row: figure(row.tflops)),
    Column("read", lambda row: f"{row.share_of_read:.0%}"),
    Column("ok", lambda row: verdict(row.correct), words=True),
    Column("kernel", lambda row: row.kernel, words=True),
]
_CASE: list[Column[Row]] = [
    Column("recipe", lambda row: row.recipe, words=True),
    Column("shape", lambda row: f"{row.n}x{row.k}"),
    Column("dtype", lambda row: row.dtype, words=True),
    Column("M", lambda row: str(row.m)),
]
_EAGER: list[Column[Row]] = [
    Column("nn.Linear", lambda row: figure(row.eager_baseline_us)),
    Column("hb.Linear", lambda row: figure(row.eager_hemibit_us)),
    Column("speed-up", lambda row: ratio(row.eager_speedup)),
]


def print_tables(rows: Sequence[Row]) -> None:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[f"{row.recipe}, {row.n}x{row.k}, {row.dtype}"].append(row)
    for title, group in groups.items():
        print_table(f"{title}; reading the weights takes {figure(group[0].read_us)} us", _TIMES, group)
    print_between_table(_CASE, "dense", rows)
    if eager := [row for row in rows if row.eager_speedup is not None]:
        print_table("Eager wall time", _CASE + _EAGER, eager)

    baselines = sorted({row.baseline for row in rows})
    dense = baselines[0] if len(baselines) == 1 else f"the faster of {' and '.join(baselines)}"
    print_text()
    print_text(
        f"Times are medians in microseconds. dense: {dense}. spread: the range of the samples, on the less "
        "steady side. read: speed as a share of merely reading the packed weights."
    )


def print_between_table(case: Sequence[Column[Any]], baseline: str, rows: Sequence[Any]) -> None:
    """The rows that were also timed with a kernel between calls, if there are any."""
    columns: list[Column[Any]] = [
        *case,
        Column(baseline, lambda row: figure(row.between_baseline_us)),
        Column("hemibit", lambda row: figure(row.between_hemibit_us)),
        Column("speed-up", lambda row: ratio(row.between_speedup)),
    ]
    if between := [row for row in rows if row.between_hemibit_us is not None]:
        print_table("With a small kernel after each call, its time included", columns, between)
