"""`hemibit bench models`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

from hemibit.bench import models as sweep
from hemibit.bench.model_layers import MODELS, layer_shapes
from hemibit.bench.models import CLIFF_SAVING, LARGE_WEIGHTS, LEAST_SPEEDUP, Row
from hemibit.cli.bench_fpx import profile_layer
from hemibit.cli.suite import Suite, fail_if_wrong
from hemibit.console import options
from hemibit.console.options import as_count, as_matrix_shape, one_of, parse_list
from hemibit.console.output import Column, figure, percent, print_table, print_text, progress_lines, ratio
from hemibit.measure.shapes import default_dtype
from hemibit.recipes import as_recipe


def command(
    recipes: options.Recipes = "fp6,fp8,fp6-a8,fp8-sparse,fp8-sparse-fast",
    models: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help=f"Of {', '.join(MODELS)}. Default: llama-3-8b,qwen2.5-7b,gpt2 on a GPU, gpt2 on a CPU.",
        ),
    ] = None,
    ways: Annotated[
        str | None,
        typer.Option(metavar="R,R", help="Tensor-parallel ranks. Default: 1,2,4,8 on a GPU, 1 on a CPU."),
    ] = None,
    shapes: Annotated[
        str | None, typer.Option(metavar="NxK,NxK", help="Output by input features, instead of models.")
    ] = None,
    tokens: Annotated[
        str | None,
        typer.Option(metavar="M,M", help="Default: 3,8,16,17,32,33, and on a GPU eight more up to 1024."),
    ] = None,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Sweep real models' layers and their shards for cliffs and slow points."""
    suite = Suite.start("models", device, as_json, outfile, profile)
    kind = suite.device.type
    recipe_list = parse_list("--recipes", recipes, partial(as_recipe, prune=True))
    token_list = sweep.TOKENS[kind] if tokens is None else parse_list("--tokens", tokens, as_count)
    if shapes is None:
        layers = layer_shapes(
            sweep.MODELS[kind] if models is None else parse_list("--models", models, one_of(MODELS)),
            sweep.WAYS[kind] if ways is None else parse_list("--ways", ways, as_count),
        )
    elif models is None and ways is None:
        layers = dict.fromkeys(parse_list("--shapes", shapes, as_matrix_shape), "")
    else:
        raise typer.BadParameter("it replaces --models and --ways; give it alone", param_hint="--shapes")
    dtype = default_dtype(suite.device)

    if profile:
        profile_layer(suite, recipe_list[0], next(iter(layers)), token_list[0], dtype)
        return

    rows = sweep.run(recipe_list, layers, token_list, dtype, suite.device, progress_lines())
    suite.report(rows, print_tables)
    fail_if_wrong(rows)


_POINT: list[Column[Row]] = [
    Column("recipe", lambda row: row.recipe, words=True),
    Column("shape", lambda row: f"{row.n}x{row.k}"),
    Column("M", lambda row: str(row.m)),
    Column("us", lambda row: figure(row.hemibit_us)),
    Column("kernel", lambda row: row.kernel, words=True),
]
_SLOW: list[Column[Row]] = [
    Column("dense", lambda row: figure(row.baseline_us)),
    Column("speed-up", lambda row: ratio(row.speedup)),
    Column("again", lambda row: ratio(row.second_speedup)),
]


def print_tables(rows: Sequence[Row]) -> None:
    for recipe in dict.fromkeys(row.recipe for row in rows):
        _print_speedups([row for row in rows if row.recipe == recipe])
    if cliffs := [row for row in rows if row.cliff_m is not None]:
        _print_cliffs(cliffs, rows)
    if slow := [row for row in rows if row.too_slow]:
        print_table("Slow points", _POINT + _SLOW, slow)
    if wrong := [row for row in rows if not row.correct]:
        print_table("WRONG results", [*_POINT, Column("error", lambda row: figure(row.error))], wrong)

    large = [row for row in rows if row.n * row.k >= LARGE_WEIGHTS]
    print_text()
    print_text(
        f"Cliffs, where more tokens cost over {CLIFF_SAVING:.0%} less: {len(cliffs)} of {len(rows)} points."
    )
    print_text(
        f"Slow points, under {LEAST_SPEEDUP}x of dense {rows[0].dtype} on a layer of at least "
        f"{LARGE_WEIGHTS // 10**6}M weights: {len(slow)} of {len(large)}."
    )
    if lowest := min(large, key=lambda row: row.speedup, default=None):
        where = f"{lowest.recipe}, {lowest.n}x{lowest.k}, M = {lowest.m}"
        print_text(f"The lowest speed-up on such a layer is {ratio(lowest.speedup)}: {where}.")
    retimed = sum(row.second_us is not None for row in rows)
    print_text(f"A point counts if it fails in two timings; {retimed} were timed again.")


def _print_speedups(rows: Sequence[Row]) -> None:
    """One recipe's rows: a line for each shape, and a column for each number of tokens."""
    lines: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in rows:
        lines[f"{row.n}x{row.k}"][row.m] = row

    def speedup(m: int, shape: str) -> str:
        return f"{lines[shape][m].speedup:.2f}"

    columns: list[Column[str]] = [
        Column("shape", str),
        *(Column(str(m), partial(speedup, m)) for m in sorted({row.m for row in rows})),
        Column("layers", lambda shape: lines[shape][rows[0].m].layers, words=True),
    ]
    print_table(f"{rows[0].recipe}: speed-up over dense {rows[0].dtype}, by tokens", columns, lines)


def _print_cliffs(cliffs: Sequence[Row], rows: Sequence[Row]) -> None:
    by_point: dict[object, Row] = {(row.recipe, row.n, row.k, row.m): row for row in rows}

    def foot(row: Row) -> Row:
        return by_point[row.recipe, row.n, row.k, row.cliff_m]

    columns: list[Column[Row]] = [
        *_POINT,
        Column("more", lambda row: str(row.cliff_m)),
        Column("us", lambda row: figure(foot(row).hemibit_us)),
        Column("kernel", lambda row: foot(row).kernel, words=True),
        Column("saving", lambda row: percent(row.cliff_saving, 1)),
    ]
    print_table("Cliffs", columns, cliffs)
