"""The printed columns and tables that several suites have."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final, TypeVar

from hemibit.console.output import Column, figure, percent, print_table, print_text, ratio, verdict

Row = TypeVar("Row")

RECIPE: Final[Column[Any]] = Column("recipe", lambda row: row.recipe, words=True)
SHAPE: Final[Column[Any]] = Column("shape", lambda row: f"{row.n}x{row.k}")
M: Final[Column[Any]] = Column("M", lambda row: str(row.m))
HEMIBIT: Final[Column[Any]] = Column("hemibit", lambda row: figure(row.hemibit_us))
SPREAD: Final[Column[Any]] = Column("spread", lambda row: percent(row.hemibit_spread))
SPEEDUP: Final[Column[Any]] = Column("speed-up", lambda row: ratio(row.speedup))
GB_PER_S: Final[Column[Any]] = Column("GB/s", lambda row: figure(row.gb_per_s))
OK: Final[Column[Any]] = Column("ok", lambda row: verdict(row.correct), words=True)
KERNEL: Final[Column[Any]] = Column("kernel", lambda row: row.kernel, words=True)


def grouped(rows: Iterable[Row], title: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        groups[title(row)].append(row)
    return groups


def print_groups(columns: Sequence[Column[Row]], rows: Iterable[Row], title: Callable[[Row], str]) -> None:
    """One table for each distinct title."""
    for text, group in grouped(rows, title).items():
        print_table(text, columns, group)


def print_legend(text: str) -> None:
    print_text()
    print_text(f"Times are medians in microseconds. {text}")


def print_kernel_between(case: Sequence[Column[Any]], baseline: str, rows: Sequence[Any]) -> None:
    """The rows that were also timed with a kernel between calls, if there are any."""
    columns: list[Column[Any]] = [
        *case,
        Column(baseline, lambda row: figure(row.between_baseline_us)),
        Column("hemibit", lambda row: figure(row.between_hemibit_us)),
        Column("speed-up", lambda row: ratio(row.between_speedup)),
    ]
    if between := [row for row in rows if row.between_hemibit_us is not None]:
        print_table("With a small kernel after each call, its time included", columns, between)
