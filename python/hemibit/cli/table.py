"""`hemibit table`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from hemibit._text import folded, format_bytes, size_change
from hemibit.console import options
from hemibit.console.options import as_bits, as_bytes, as_dtype, parse_one
from hemibit.console.output import Column, percent, print_json, print_table, print_text, ratio
from hemibit.console.paths import check_outputs, printing_beside
from hemibit.console.progress import progress_bar
from hemibit.table_files import stream
from hemibit.table_files.plan import Plan, make_plan
from hemibit.table_files.stream import Outcome

_COLUMNS: list[Column[Outcome]] = [
    Column("table", lambda table: table.name, words=True),
    Column("shape", lambda table: f"{table.rows}x{table.width}"),
    Column("from", lambda table: table.before, words=True),
    Column("size", lambda table: format_bytes(table.bytes_before)),
    Column("to", lambda table: table.after, words=True),
    Column("size", lambda table: format_bytes(table.bytes_after)),
]
_LOSS_COLUMNS: list[Column[Outcome]] = [
    Column("smaller", lambda table: ratio(table.bytes_before / table.bytes_after if table.rows else None)),
    Column("error", lambda table: percent(table.error, 2)),
]


def command(
    source: Annotated[
        Path, typer.Argument(metavar="IN", parser=options.as_path, help="A .npy or safetensors file.")
    ],
    target: Annotated[
        Path,
        typer.Argument(metavar="OUT", parser=options.as_path, help="Its name ends in .npy or .safetensors."),
    ],
    bits: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]N",
            help="8, 4 or 2. Default: 8. Restoring needs it unless the file records it. With NAME, which may "
            "hold * and ?, it is the rate of those tables. It may be repeated, and the last match wins.",
        ),
    ] = None,
    max_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Lower the bit rates, with the least error, until the tables fit this, such as 2GiB.",
        ),
    ] = None,
    range_search: Annotated[
        bool, typer.Option("--range-search", help="Search each row's range, for less error at 4 and 2 bits.")
    ] = False,
    restore: Annotated[
        bool,
        typer.Option("--restore", help="Turn packed rows into floats. Implied if IN has no float table."),
    ] = False,
    dtype: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Of restored tables: fp32, fp16 or bf16. Default: fp32."),
    ] = None,
    tensor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Convert only this table of a safetensors file. It may hold * and ?, and may be repeated.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a file of embedding tables, or restore one."""
    check_outputs(target, inputs=[source])
    size = None if max_bytes is None else parse_one("--max-bytes", max_bytes, as_bytes)
    given = [text.rpartition("=") for text in bits or ()]
    rates = [(name if equals else None, parse_one("--bits", rate, as_bits)) for name, equals, rate in given]
    plan = make_plan(
        source,
        target,
        bits=dict(rates).get(None),
        rates=[(name, rate) for name, rate in rates if name is not None],
        range_search=range_search,
        restore=restore,
        dtype=None if dtype is None else parse_one("--dtype", dtype, as_dtype),
        patterns=tensor or (),
    )
    restores = plan.tables[0].restores
    if restores and (range_search or size is not None):
        raise ValueError(
            "--range-search and --max-bytes are for quantizing, but the tables are packed already"
        )
    if size is not None:
        with progress_bar("Measuring", sum(table.source.nbytes for table in plan.tables)) as advance:
            plan = stream.fitted(plan, size, advance)
    with progress_bar("Restoring" if restores else "Quantizing", plan.bytes_to_read) as advance:
        outcomes, size = stream.run(plan, advance)
    with printing_beside(target):
        _report(source, plan, outcomes, size, as_json)


def _together(name: str, tables: list[Outcome]) -> Outcome:
    """One row for tables that are alike, with their total sizes and their largest error."""
    if len(tables) == 1:
        return tables[0]
    return replace(
        max(tables, key=lambda table: table.error or 0),
        name=f"{name} ({len(tables)} tables)",
        bytes_before=sum(table.bytes_before for table in tables),
        bytes_after=sum(table.bytes_after for table in tables),
    )


def _report(source: Path, plan: Plan, outcomes: list[Outcome], after: int, as_json: bool) -> None:
    before = source.stat().st_size
    if as_json:
        print_json(
            {
                "input": str(source),
                "output": str(plan.target),
                "bytes_before": before,
                "bytes_after": after,
                "tables": outcomes,
                "copied": [other.name for other in plan.copied],
            }
        )
        return
    print_text(f"Wrote {plan.target}: {size_change(before, after)}")
    if plan.copied:
        size = format_bytes(sum(other.nbytes for other in plan.copied))
        print_text(f"Other tensors, copied unchanged: {len(plan.copied)} ({size})")
    alike = folded(
        outcomes, lambda table: table.name, lambda table: (table.rows, table.width, table.before, table.after)
    )
    outcomes = [_together(name, tables) for name, tables in alike]
    if plan.tables[0].restores:
        print_table("Restored", _COLUMNS, outcomes)
    else:
        print_table("Quantized; the error is |x - restored x| / |x|", _COLUMNS + _LOSS_COLUMNS, outcomes)
