"""Text for people, and the text files that they write."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Final, Self, TypeAlias, TypeVar

MAX_BYTES: Final = 1 << 20
WIDTH: Final = 80
"""The columns that reports and tables fit."""

_NUMBER: Final = re.compile(r"(?<![^. ])[0-9]+(?![^.])")
_MOST_UNFOLDED: Final = 2

Item = TypeVar("Item")


Progress: TypeAlias = Callable[[str], None]
"""Is called with a description of each step of long work, before the step starts."""


class Step(str):
    """A step's description that also tells what share of the whole work is `done` before it."""

    __slots__ = ("done",)
    done: float

    def __new__(cls, text: str, done: float) -> Self:
        step = super().__new__(cls, text)
        step.done = done
        return step


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A UTF-8 file, without its byte-order mark or outer blank space, and with `\\n` for every line end."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise ValueError(f"{path} is over the limit of {max_bytes >> 20} MiB; pass a smaller file")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} is not valid UTF-8 at line {line}; save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not plain text; save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal does not act on them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def some_of(names: Collection[str], most: int = 3) -> str:
    """For a message: the first few names, and how many more there are."""
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def without_numbers(name: str) -> str:
    """A layer's name with `*` in place of the number of each block that holds it."""
    return _NUMBER.sub("*", name)


def common_pattern(names: Sequence[str]) -> str:
    """For names that differ only in their numbers: the name with `*` where they differ."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def folded(
    items: Sequence[Item], name: Callable[[Item], str], kind: Callable[[Item], Hashable]
) -> Iterator[tuple[str, list[Item]]]:
    """A name and its items for each line of a list. Those of a kind that blocks repeat share a line."""
    alike = defaultdict(list)
    keys = [(without_numbers(name(item)), kind(item)) for item in items]
    for key, item in zip(keys, items, strict=True):
        alike[key].append(item)
    for key, item in zip(keys, items, strict=True):
        if len(group := alike[key]) <= _MOST_UNFOLDED:
            yield name(item), [item]
        elif item is group[0]:
            yield common_pattern(list(map(name, group))), group


def size_change(before: int, after: int) -> str:
    share = f" ({after / before:.0%})" if before else ""
    return f"{format_bytes(before)} -> {format_bytes(after)}{share}"


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"
