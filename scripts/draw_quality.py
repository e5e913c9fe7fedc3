"""Draws docs/quality.svg from the table in docs/recipes.md: python scripts/draw_quality.py"""

import re
from pathlib import Path
from typing import Final

import matplotlib as mpl

from hemibit.compare.plot import Point, draw

DOCS: Final = Path(__file__).resolve().parents[1] / "docs"
_MODELS: Final = ("SmolLM2-135M-Instruct", "GPT-2")


def read_points(page: str) -> dict[str, list[Point]]:
    table = page.partition("| Recipe | Bits a weight |")[2].partition("\n\n")[0]
    points: dict[str, list[Point]] = {model: [] for model in _MODELS}
    for recipe, cells in re.findall(r"^\| `(.+)` \| (.+) \|$", table, re.MULTILINE):
        bits, *figures = map(float, cells.split(" | "))
        for index, kl in enumerate(figures):
            points[_MODELS[index // 2]].append(Point(recipe, bits, kl, calibrated=index % 2 == 1))
    return points


if __name__ == "__main__":
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hemibit"}):
        figure = draw(read_points((DOCS / "recipes.md").read_text(encoding="utf-8")))
        figure.savefig(DOCS / "quality.svg", metadata={"Date": None})
