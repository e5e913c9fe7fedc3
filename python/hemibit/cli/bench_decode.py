"""`hemibit bench decode`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from hemibit._text import format_bytes
from hemibit.bench import decode
from hemibit.bench.decode import Row
from hemibit.cli.suite import Suite
from hemibit.console import models, options
from hemibit.console.options import as_dtype, parse_list, parse_one
from hemibit.console.output import Column, figure, kernels_column, print_table, progress_lines, ratio
from hemibit.measure.machine import DTYPE_NAMES
from hemibit.measure.shapes import SHAPES, as_shape, default_dtype
from hemibit.recipes import as_recipe

_DEFAULT_SHAPES = {"cuda": "llama-3-8b", "cpu": "llama-3.2-1b"}


def command(
    shape: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"One of {', '.join(SHAPES)}. "
            f"Default: {_DEFAULT_SHAPES['cuda']} on a GPU, {_DEFAULT_SHAPES['cpu']} on a CPU.",
        ),
    ] = None,
    recipes: options.Recipes = "fp6",
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="fp16, bf16 or fp32. Default: bf16 where it is fast.")
    ] = None,
    decode_mode: models.Mode = None,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
    profile: options.Profile = False,
) -> None:
    """Time a whole model's decode step at batch 1, with random weights."""
    suite = Suite.start("decode", device, as_json, outfile, profile)
    name = _DEFAULT_SHAPES[suite.device.type] if shape is None else parse_one("--shape", shape, as_shape)
    recipe_list = parse_list("--recipes", recipes, as_recipe)
    precision = default_dtype(suite.device) if dtype is None else parse_one("--dtype", dtype, as_dtype)
    models.prepare_transformers()

    if profile:
        kernel = decode.profile(name, recipe_list[0], precision, suite.device, decode_mode)
        suite.report_profiled(f"{recipe_list[0].name}, {name}, {DTYPE_NAMES[precision]}, kernel {kernel}")
    else:
        rows = decode.run(name, recipe_list, precision, suite.device, decode_mode, progress_lines())
        suite.report(rows, _print_table)


_COLUMNS: list[Column[Row]] = [
    Column("recipe", lambda row: row.recipe, words=True),
    Column("size", lambda row: format_bytes(row.bytes)),
    Column("step (ms)", lambda row: figure(row.step_us / 1e3)),
    Column("spread", lambda row: f"{row.step_spread:.0%}"),
    Column("tokens/s", lambda row: figure(row.tokens_per_s)),
    Column("speed-up", lambda row: ratio(row.speedup)),
    kernels_column("kernel", lambda row: row.kernel),
]


def _print_table(rows: Sequence[Row]) -> None:
    print_table(f"{rows[0].shape} in {rows[0].dtype}: {rows[0].mode} decode at batch 1", _COLUMNS, rows)
