"""Lays out a table as lines that fit a terminal. No figure is ever cut short or left out."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Final

from rich.cells import cell_len, chop_cells

from hemibit._text import WIDTH

_GAP: Final = "  "
_WIDEST_WORD: Final = 38
_WIDEST_KEYS: Final = WIDTH - _WIDEST_WORD - len(_GAP)


@dataclass
class Cells:
    """A column's text."""

    heading: str
    rows: list[str]
    words: bool
    """Words are aligned to the left and may wrap. Figures are aligned to the right."""
    width: int = 0

    def narrowest(self) -> int:
        pieces = [word for row in self.rows for word in row.split()] if self.words else self.rows
        return min(_WIDEST_WORD, max(map(cell_len, [*self.heading.split(), *pieces, " "])))

    def widest(self) -> int:
        return max(map(cell_len, [self.heading, *self.rows, " "]))


def lay_out(columns: Sequence[Cells], sections: Sequence[str]) -> Iterator[str]:
    """`sections` has a title, which may be empty, for each row. A title is printed where it changes.

    A table that is too wide even when wrapped goes on below itself, with its first columns repeated.
    """
    for column in columns:
        column.width = column.narrowest()
    keys = _key_columns(columns, sections)
    parts = [list(keys)]
    for column in columns[len(keys) :]:
        if _width([*parts[-1], column]) > WIDTH:
            parts.append(list(keys))
        parts[-1].append(column)
    for index, part in enumerate(parts):
        if index:
            yield ""
        yield from _lines(part, sections)


def _width(columns: Sequence[Cells]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _key_columns(columns: Sequence[Cells], sections: Sequence[str]) -> Sequence[Cells]:
    """The fewest first columns that tell the rows apart, as far as there is room for them."""
    count = 1
    while count < len(columns) and _width(columns[: count + 1]) <= _WIDEST_KEYS:
        if len(set(zip(sections, *(column.rows for column in columns[:count]), strict=True))) == len(
            sections
        ):
            break
        count += 1
    return columns[:count]


def _lines(columns: Sequence[Cells], sections: Sequence[str]) -> Iterator[str]:
    for column in columns:
        column.width = column.narrowest()
    # Spare room unwraps the rows first, and then the headings.
    for headings in (False, True):
        for column in columns:
            wanted = column.widest() if headings else max(map(cell_len, column.rows), default=0)
            column.width += max(0, min(wanted - column.width, WIDTH - _width(columns)))
    yield from _row(columns, [column.heading for column in columns], at_bottom=True)
    yield "─" * _width(columns)
    for index, section in enumerate(sections):
        if index == 0 or section != sections[index - 1]:
            yield from _wrap(section, WIDTH) if section else ()
        yield from _row(columns, [column.rows[index] for column in columns])


def _row(columns: Sequence[Cells], texts: Sequence[str], at_bottom: bool = False) -> Iterator[str]:
    step = -1 if at_bottom else 1
    wrapped = [_wrap(text, column.width)[::step] for column, text in zip(columns, texts, strict=True)]
    for line in list(zip_longest(*wrapped, fillvalue=""))[::step]:
        yield _GAP.join(map(_pad, columns, line)).rstrip()


def _wrap(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [piece for line in lines for piece in chop_cells(line, width)]


def _pad(column: Cells, text: str) -> str:
    space = " " * (column.width - cell_len(text))
    return text + space if column.words else space + text
