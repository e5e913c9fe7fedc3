"""Draws a survey: the roofline, and for the model and each weight the speed-up against tokens."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final

from hemibit._text import printable
from hemibit.measure.figures import save_plot
from hemibit.roofline.estimates import BF16, Shape, estimate
from hemibit.roofline.survey import Survey

_MAX_PANELS: Final = 6
_LEAST_TOKEN_RANGE: Final = 4096


def plot(survey: Survey, path: Path) -> None:
    from matplotlib.figure import Figure

    first = 1 if survey.model is None else 2
    weights = _weights(survey, _MAX_PANELS - first)
    panels = first + len(weights)
    rows = 1 if panels <= 3 else 2
    columns = math.ceil(panels / rows)
    figure = Figure(figsize=(5 * columns, 4 * rows + 0.8), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    _draw_roofline(axes[0], survey)
    if survey.model is not None:
        _draw_model(axes[1], survey)
    for each, (k, n) in zip(axes[first:], weights, strict=True):
        _draw_weight(each, survey, k, n)
        each.sharey(axes[1])
    axes[1].set_ylim(0, 1.08 * max(each.dataLim.y1 for each in axes[1:]))
    for each in axes:
        each.grid(alpha=0.25)
    figure.suptitle(_title(survey), parse_math=False)
    figure.legend(handles=_legend(survey), loc="outside lower center", ncols=8, frameon=False)
    save_plot(figure, path)


def _weights(survey: Survey, most: int) -> list[tuple[int, int]]:
    """A few of the distinct (K, N), from the smallest to the largest."""
    every = sorted({(case.shape.k, case.shape.n) for case in survey.cases}, key=lambda s: (s[0] * s[1], s))
    last = len(every) - 1
    return [every[i] for i in sorted({round(step * last / (most - 1)) for step in range(most)})]


def _colors(survey: Survey) -> dict[str, str]:
    return {BF16: "0.4"} | {recipe: f"C{index}" for index, recipe in enumerate(survey.recipes)}


def _title(survey: Survey) -> str:
    title = f"{printable(survey.device.name)}, by {'torchao' if survey.torchao else 'hemibit'}'s model"
    if survey.model is not None:
        title = f"{printable(survey.model.name)} on {title}"
    bounds = survey.hardware_bounds()
    return title + (f"\nHardware bounds, not hemibit's speed: {', '.join(bounds)}" if bounds else "")


def _legend(survey: Survey) -> list[Any]:
    from matplotlib.lines import Line2D

    handles = [
        Line2D([], [], color=color, linewidth=3, label=name) for name, color in _colors(survey).items()
    ]
    handles.append(Line2D([], [], color="black", marker="o", fillstyle="none", label="predicted"))
    if survey.measured:
        handles.append(Line2D([], [], color="black", marker="x", linestyle="none", label="measured"))
    return handles


def _draw_roofline(axes: Any, survey: Survey) -> None:
    shapes = [case.shape for case in survey.cases]
    teraflops = [2e-12 * math.prod(shape) for shape in shapes]
    size = 28 if len(shapes) <= 64 else 8
    for recipe, color in _colors(survey).items():
        intensity = [2 * math.prod(s) / estimate(*s, recipe, survey.device).bytes for s in shapes]
        rates = [work / survey.predict(s, recipe).seconds for work, s in zip(teraflops, shapes, strict=True)]
        axes.scatter(intensity, rates, s=size, facecolors="none", edgecolors=color)
        if survey.measured:
            rates = [work / survey.measured[s, recipe] for work, s in zip(teraflops, shapes, strict=True)]
            axes.scatter(intensity, rates, s=size, color=color, marker="x", zorder=3)

    bandwidth, bf16, fp8 = (
        survey.device.figures[key].value for key in ("memory_tb_s", "bf16_tflops", "fp8_tflops")
    )
    roofs = {"bf16": bf16} | ({"FP8": fp8} if fp8 else {})
    if any("sparse" in recipe for recipe in survey.recipes):
        roofs["2:4"] = 2 * (fp8 or bf16)
    left = min(axes.dataLim.x0 / 1.5, bf16 / bandwidth / 8)
    right = max(axes.dataLim.x1 * 1.5, max(roofs.values()) / bandwidth * 12)
    for name, peak in roofs.items():
        axes.plot([left, peak / bandwidth, right], [left * bandwidth, peak, peak], color="black", linewidth=1)
        axes.annotate(name, (right, peak), (3, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set(xscale="log", yscale="log", xlim=(left, right), xlabel="operations per byte", ylabel="TFLOP/s")
    axes.set_title(f"Roofline: {bandwidth:g} TB/s, {bf16:g} TFLOP/s in bf16")


def _draw_model(axes: Any, survey: Survey) -> None:
    def speedup(m: int, recipe: str) -> float:
        return survey.model_seconds(m, BF16) / survey.model_seconds(m, recipe)

    _draw_speedups(axes, survey, sorted({case.shape.m for case in survey.cases}), speedup)
    axes.set_title("The whole model:\nall converted layers together")


def _draw_weight(axes: Any, survey: Survey, k: int, n: int) -> None:
    cases = [case for case in survey.cases if (case.shape.k, case.shape.n) == (k, n)]
    tokens = [case.shape.m for case in cases]
    _draw_speedups(axes, survey, tokens, lambda m, recipe: survey.speedup(Shape(m, k, n), recipe))
    for recipe in survey.recipes if survey.measured else ():
        speedups = [survey.measured_speedup(case.shape, recipe) for case in cases]
        axes.scatter(tokens, speedups, color=_colors(survey)[recipe], marker="x", zorder=3)
    name = textwrap.shorten(printable(cases[0].name), 45, placeholder=" ...")
    axes.set_title(f"{name}\nK = {k}, N = {n}".strip(), parse_math=False)


def _draw_speedups(
    axes: Any, survey: Survey, asked: Sequence[int], speedup: Callable[[int, str], float]
) -> None:
    most = max(_LEAST_TOKEN_RANGE, *asked)
    # Between powers of two a partly filled tile makes a saw-tooth, which would hide the trend.
    tokens = sorted({1 << power for power in range(most.bit_length())} | set(asked))
    marked = [tokens.index(m) for m in asked]
    axes.axhline(1, color=_colors(survey)[BF16], linewidth=1)
    for recipe in survey.recipes:
        speedups = [speedup(m, recipe) for m in tokens]
        axes.plot(
            tokens, speedups, color=_colors(survey)[recipe], marker="o", fillstyle="none", markevery=marked
        )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="tokens", ylabel="speed-up over bf16")
