"""The options that commands share, and their parsers."""

import os
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Final, TypeVar

import torch
import typer

from hemibit.measure.machine import DTYPES
from hemibit.planning.plan import Plan
from hemibit.table_recipes import BITS, AnyRecipe, as_any_recipe

Item = TypeVar("Item")

RECIPES_HELP: Final = (
    "Weights only: 6bit, fp6, fp8-a16, any eXmY of 3 to 8 bits, intB-gG such as int4-g128 (-zp adds zero "
    "points), mxfp4, mxfp6, mxfp8 or nvfp4. With FP8 activations: fp8, fp6-a8, fp8-block, "
    "int4-g128-a8, mxfp4-a8, or with 2:4 sparsity fp8-sparse and fp8-sparse-act. These accumulate "
    "accurately; the suffix -fast asks for fast accumulation, and -invariant for batch invariance."
)
_UNITS: Final = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def as_path(text: str) -> Path:
    """A shell leaves `~` alone after `--flag=` and in quotes, so it is expanded here."""
    return Path(os.path.expanduser(text))  # noqa: PTH111, since Path.expanduser raises for a name like ~a.txt


Device = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if one can be used."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def parse_one(flag: str, text: str, parse: Callable[[str], Item]) -> Item:
    try:
        return parse(text.strip().lower())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from error


def parse_list(flag: str, text: str, parse: Callable[[str], Item]) -> list[Item]:
    """The distinct values of a comma-separated option, in order."""
    items = [parse_one(flag, word, parse) for word in text.split(",") if word.strip()]
    if not items:
        raise typer.BadParameter(f"expected at least one value, got {text!r}", param_hint=flag)
    return list(dict.fromkeys(items))


def parse_recipe(flag: str, text: str) -> AnyRecipe | Plan:
    """A recipe by its name, or a plan by its file's."""
    if text.strip().lower().endswith(".json"):
        return Plan.load(as_path(text.strip()))
    return parse_one(flag, text, as_any_recipe)


def one_of(names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in names:
            raise ValueError(f"expected one of {', '.join(names)}, got {text!r}")
        return text

    return parse


def as_dtype(text: str) -> torch.dtype:
    for name, dtype in DTYPES.items():
        if text in (name, str(dtype).removeprefix("torch.")):
            return dtype
    raise ValueError(f"expected one of {', '.join(DTYPES)}, got {text!r}")


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
            raise ValueError(f"expected a whole number from {least} to {most}, got {text!r}")
        return int(text)

    return parse


as_count: Final = whole_number(1, 999_999_999)


def as_bits(text: str) -> int:
    return int(one_of([str(bits) for bits in BITS])(text))


def as_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?(?:e[0-9]{1,2})?) ?([a-z]*)", text)
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"expected a positive size such as 150000000, 150MB or 6.5GiB, got {text!r}")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def as_matrix_shape(text: str) -> tuple[int, int]:
    sizes = text.split("x")
    if len(sizes) != 2:
        raise ValueError(f"expected NxK, such as 8192x28672, got {text!r}")
    return as_count(sizes[0]), as_count(sizes[1])
