"""Printing. Results go to stdout and all else to stderr; no text is ever read as markup or terminal codes."""

import json
import math
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from functools import partial
from typing import Final, Generic, TypeVar

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hemibit._text import format_bytes, printable
from hemibit.measure.machine import Progress

Record = TypeVar("Record")

_LOG_INTERVAL_S: Final = 2


@dataclass(frozen=True)
class Column(Generic[Record]):
    heading: str
    cell: Callable[[Record], str]
    words: bool = False
    """True aligns the column to the left, and False to the right."""
    max_width: int | None = None
    """A longer cell goes on over more lines."""


def kernels_column(heading: str, cell: Callable[[Record], str]) -> Column[Record]:
    """For lists of kernel names. Two such columns and a recipe's name fit in 100 characters."""
    return Column(heading, cell, words=True, max_width=38)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def progress_lines() -> Progress:
    """A line for each step. An animated display would need a thread, which would disturb the timings."""
    start = time.monotonic()
    return lambda step: note(f"[{time.monotonic() - start:4.0f} s] {step}")


@contextmanager
def progress_bar(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts more bytes as done. A terminal shows a bar, and a log up to ten lines."""
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (
            progress.TextColumn(printable(title), markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=console, transient=True) as bar:
            yield partial(bar.advance, bar.add_task(title, total=total_bytes))
        return
    log, done, next_bytes, next_time = progress_lines(), 0, 0, time.monotonic() + _LOG_INTERVAL_S

    def advance(count: int) -> None:
        nonlocal done, next_bytes, next_time
        done += count
        if done >= next_bytes and time.monotonic() >= next_time:
            log(f"{title}: {format_bytes(done)} of {format_bytes(total_bytes)}")
            next_bytes, next_time = done + total_bytes // 10, time.monotonic() + _LOG_INTERVAL_S

    yield advance


def write(text: str, end: str = "\n") -> None:
    """For text that is safe to print as it is."""
    # A model may write characters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def print_text(text: str = "", *, label: str = "") -> None:
    """A paragraph, wrapped to the terminal and hanging from its label."""
    width = max(40, min(shutil.get_terminal_size().columns, 100))
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
    )
    write("\n".join(lines) or label.rstrip())


def print_table(title: str, columns: Sequence[Column[Record]], records: Iterable[Record]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for column in columns:
        table.add_column(
            Text(column.heading),
            justify="left" if column.words else "right",
            max_width=column.max_width,
            overflow="fold",
        )
    for record in records:
        table.add_row(*(Text(printable(column.cell(record))) for column in columns))
    # Wider than any table, because Rich would cut figures short to fit a narrow terminal.
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(table)
    print_text()
    print_text(title)
    write("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(document: object) -> None:
    """Strict JSON: NaN and infinity become null."""
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def figure(value: float | None) -> str:
    """At least three significant digits, with no exponent unless the value is extreme."""
    if value is None:
        return "-"
    if not 1e-5 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def percent(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else f"{value:.{digits}%}"


def verdict(correct: bool) -> str:
    return "yes" if correct else "NO"


def _plain(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
