"""Draws the README's chart from the tables of docs/performance.md: python scripts/draw_speedups.py"""

import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Final, TypeAlias

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS: Final = Path(__file__).resolve().parents[1] / "docs"
# The background is the reader's, so every colour has a contrast of 3 or more against both white and black.
_INK: Final = "#768390"
_STYLES: Final = {"fp6": ("#2f81f7", "o"), "fp6-a8": ("#1f9d6b", "^"), "fp8": ("#d9690f", "s")}
_SETTINGS: Final[dict[Any, Any]] = {
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",
    "svg.hashsalt": "hemibit",
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
}

Table: TypeAlias = dict[str, dict[int, float]]
"""The speed-up by shape and number of tokens."""


def read_card(page: str) -> str:
    if match := re.search(r"GPU figures are from one (.+?) with", page):
        return match[1]
    raise ValueError("the page must name its card, as in 'GPU figures are from one H100 with ...'")


def read_table(page: str, recipe: str) -> Table:
    """The table after the paragraph that starts with "`recipe` over cuBLAS"."""
    match = re.search(rf"^`{recipe}` over cuBLAS(?:.*\S\n)+\n((?:\|.*\n)+)", page, re.MULTILINE)
    if match is None:
        raise ValueError(f"the page has no table after a paragraph that starts with '`{recipe}` over cuBLAS'")
    (_, *tokens), _, *rows = (line.strip("| ").split(" | ") for line in match[1].splitlines())
    return {shape: dict(zip(map(int, tokens), map(float, cells), strict=True)) for shape, *cells in rows}


def read_speedups(page: str) -> dict[str, dict[int, list[float]]]:
    """For each recipe and number of tokens, the speed-ups on the shapes that all recipes were timed on."""
    tables = {recipe: read_table(page, recipe) for recipe in _STYLES}
    shapes = sorted(set.intersection(*map(set, tables.values())))
    return {
        recipe: {m: [table[shape][m] for shape in shapes] for m in table[shapes[0]]}
        for recipe, table in tables.items()
    }


def describe(page: str) -> str:
    """All that the chart shows. The SVG holds this, so that a test can tell when it is out of date."""
    return json.dumps([read_card(page), read_speedups(page)], separators=(",", ":"))


def draw(page: str, path: Path) -> None:
    speedups = read_speedups(page)
    with mpl.rc_context(_SETTINGS):
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        axes = figure.subplots()
        for recipe, points in speedups.items():
            colour, marker = _STYLES[recipe]
            tokens, values = list(points), points.values()
            axes.plot(tokens, [*map(geometric_mean, values)], color=colour, marker=marker, label=recipe)
            axes.fill_between(tokens, [*map(min, values)], [*map(max, values)], color=colour, alpha=0.2, lw=0)
        axes.axhline(1, color=_INK, linestyle="--", linewidth=1, label="cuBLAS, 16 bits")
        ticks = sorted({m for points in speedups.values() for m in points})
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.set_xlabel("Tokens a call. Lines are geometric means over the layers, and bands their range")
        axes.set_title(f"Speed-up of Llama-70B's linear layers on an {read_card(page)}", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, ncols=4, loc="lower left")
        figure.savefig(path, transparent=True, metadata={"Date": None, "Description": describe(page)})


if __name__ == "__main__":
    draw((DOCS / "performance.md").read_text(encoding="utf-8"), DOCS / "speedups.svg")
