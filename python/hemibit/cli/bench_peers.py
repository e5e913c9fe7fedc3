"""`hemibit bench peers`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Annotated

import typer

from hemibit.bench import fpx
from hemibit.bench import workers as runner
from hemibit.bench.adapters import PEERS
from hemibit.bench.peers import Row
from hemibit.cli.bench_fpx import Shapes, print_between_table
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


def command(
    peers: Annotated[str, typer.Option(metavar="A,B", help="The other libraries.")] = ",".join(PEERS),
    recipes: options.Recipes = runner.RECIPES,
    shapes: Shapes = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="M,M", help="Default: 1,16,64,128,256,1024 on a GPU, 1,16 on a CPU.")
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Layers compiled at once. Default: two a core, memory allowing."
        ),
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, metavar="SECONDS", help="Give a layer up if a step takes longer.")
    ] = 600,
    device: options.Device = None,
    as_json: options.Json = False,
    outfile: options.Outfile = None,
) -> None:
    """Time layers beside those of Humming and torchao, where they are installed."""
    suite = Suite.start("peers", device, as_json, outfile, profile=False)
    kind = suite.device.type
    results = runner.run(
        [PEERS[name] for name in parse_list("--peers", peers, one_of(PEERS))],
        parse_list("--recipes", recipes, partial(as_recipe, prune=True)),
        fpx.SHAPES[kind] if shapes is None else parse_list("--shapes", shapes, as_matrix_shape),
        runner.TOKENS[kind] if tokens is None else parse_list("--tokens", tokens, as_count),
        suite.device,
        processes=processes or runner.default_processes(suite.device),
        timeout_s=timeout,
        progress=progress_lines(),
    )
    rows: list[Row] = []
    with closing(results):
        for more in results:
            rows += more
            if any(row.speedup is not None for row in rows):
                suite.save_so_far(rows)
    suite.report(rows, print_tables)
    fail_if_wrong([row for row in rows if row.correct is not None])


_CASE: list[Column[Row]] = [
    Column("recipe", lambda row: row.recipe, words=True),
    Column("shape", lambda row: f"{row.n}x{row.k}"),
    Column("M", lambda row: str(row.m)),
]
_TIMES: list[Column[Row]] = [
    Column("peer", lambda row: figure(row.peer_us)),
    Column("hemibit", lambda row: figure(row.hemibit_us)),
    Column("spread", lambda row: percent(row.spread)),
    Column("speed-up", lambda row: ratio(row.speedup)),
    Column("ok", lambda row: f"{verdict(bool(row.peer_correct))}, {verdict(bool(row.correct))}", words=True),
    Column("setting", lambda row: row.setting or "", words=True),
]


def print_tables(rows: Sequence[Row]) -> None:
    for peer in dict.fromkeys(row.peer for row in rows):
        own = [row for row in rows if row.peer == peer]
        if timed := [row for row in own if row.speedup is not None]:
            print_table(f"{peer} {timed[0].peer_version or ''}", _CASE + _TIMES, timed)
            print_between_table(_CASE, "peer", timed)
        print_text()
        _print_summary(peer, own)
    if any(row.speedup is not None for row in rows):
        print_text()
        print_text(
            "Times are medians in microseconds, in bf16. ok: the peer's result, then hemibit's. setting: "
            "the peer's fastest. The summaries leave wrong results out."
        )


def _print_summary(peer: str, rows: Sequence[Row]) -> None:
    speedups: dict[str, list[float]] = defaultdict(list)
    notes: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row.speedup is not None and row.correct and row.peer_correct:
            speedups[row.recipe].append(row.speedup)
        if row.note:
            notes[row.note].append(row.recipe)
    for recipe, each in speedups.items():
        print_text(
            f"{recipe} is {ratio(min(each))} to {ratio(max(each))} as fast as {peer}, and slower at "
            f"{sum(speedup < 1 for speedup in each)} of {len(each)} points."
        )
    for note, recipes in notes.items():
        print_text(f"Left out for {peer} ({', '.join(dict.fromkeys(recipes))}): {note}")
