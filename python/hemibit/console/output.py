"""Printing. Results go to stdout and all else to stderr; no text is ever read as markup or terminal codes."""

import json
import math
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from typing import Generic, TypeVar

from hemibit._text import WIDTH, printable
from hemibit.console.layout import Cells, lay_out

Record = TypeVar("Record")


@dataclass(frozen=True)
class Column(Generic[Record]):
    heading: str
    cell: Callable[[Record], str]
    words: bool = False
    """True aligns the column to the left, and False to the right."""


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def write(text: str, end: str = "\n") -> None:
    """For text that is safe to print as it is."""
    # A model may write characters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


def print_text(text: str = "", *, label: str = "") -> None:
    """A paragraph, wrapped to the terminal and hanging from its label."""
    width = max(40, min(shutil.get_terminal_size().columns, WIDTH))
    lines = textwrap.wrap(
        printable(text),
        width,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_on_hyphens=False,
    )
    write("\n".join(lines) or label.rstrip())


def print_table(
    title: str,
    columns: Sequence[Column[Record]],
    records: Iterable[Record],
    section: Callable[[Record], str] = lambda _: "",
) -> None:
    """Rows that follow each other with the same `section` stand under it as a title."""
    rows = list(records)
    cells = [
        Cells(printable(each.heading), [printable(each.cell(row)) for row in rows], each.words)
        for each in columns
    ]
    print_text()
    print_text(title)
    write("\n".join(lay_out(cells, [printable(section(row)) for row in rows])))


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
