"""Writing a suite's rows as CSV."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

from hemibit._atomic import new_file
from hemibit._text import printable


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Replaces the file in one step, so that a failure leaves an earlier one as it was."""
    with new_file(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run text that starts like a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
