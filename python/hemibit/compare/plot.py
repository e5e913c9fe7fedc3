"""Draws what each recipe costs in quality: the KL divergence against the bits of a converted weight."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hemibit._text import printable
from hemibit.compare.comparison import CALIBRATED, Comparison
from hemibit.measure.figures import save_plot


class Point(NamedTuple):
    recipe: str
    bits: float
    kl: float
    calibrated: bool


def plot(comparison: Comparison, path: Path) -> None:
    points = [
        Point(each.recipe.removesuffix(CALIBRATED), each.bits_per_weight, each.quality.kl, each.calibrated)
        for each in comparison.variants
        if each.quality and each.bits_per_weight
    ]
    save_plot(draw({comparison.model: points}), path)


def draw(models: Mapping[str, Sequence[Point]]) -> Any:
    """A figure with a panel for each model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(models), 4.5), layout="constrained")
    for index, (model, points) in enumerate(models.items(), 1):
        axes = figure.add_subplot(1, len(models), index)
        for recipe in dict.fromkeys(point.recipe for point in points):
            own = [point for point in points if point.recipe == recipe]
            axes.plot([point.bits for point in own], [point.kl for point in own], color="0.75", zorder=1)
            place = own[0].bits, own[0].kl
            axes.annotate(
                printable(recipe), place, (5, 2), textcoords="offset points", size=8, parse_math=False
            )
        for calibrated, label, marker in (False, "nearest", "o"), (True, "calibrated", "v"):
            if own := [point for point in points if point.calibrated == calibrated]:
                axes.scatter(
                    [point.bits for point in own], [point.kl for point in own], label=label, marker=marker
                )
        axes.set(xlabel="bits a converted weight", ylabel="KL from the original (nats)", yscale="log")
        axes.set_title(printable(model), parse_math=False)
        axes.margins(x=0.15)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    return figure
