"""What `hemibit roofline` prints for people."""

from collections.abc import Sequence
from functools import partial

from hemibit._text import size_change
from hemibit.console.output import Column, figure, percent, print_table, print_text, ratio
from hemibit.roofline.cases import Case
from hemibit.roofline.devices import Device
from hemibit.roofline.estimates import BF16
from hemibit.roofline.survey import Accuracy, Survey

_ACCURACY: list[Column[Accuracy]] = [
    Column("recipe", lambda row: row.recipe, words=True),
    Column("points", lambda row: str(row.points)),
    Column("median", lambda row: percent(row.median_error, 1)),
    Column("worst", lambda row: percent(row.worst_error, 1)),
    Column("at", lambda row: row.worst_case, words=True),
]


def print_survey(survey: Survey) -> None:
    if (model := survey.model) is not None:
        print_text(f"{model.name}, the whole model from bf16:")
        for recipe in survey.recipes:
            label = f"  {recipe.ljust(max(map(len, survey.recipes)))}  "
            print_text(size_change(model.size(BF16), model.size(recipe)), label=label)
        print_text()
    print_text(f"{survey.device.name}, by torchao's model" if survey.torchao else _describe(survey.device))

    def predicted(recipe: str, case: Case) -> str:
        if recipe == BF16:
            return figure(survey.predict(case.shape, BF16).seconds * 1e6)
        return f"{ratio(survey.speedup(case.shape, recipe))} {survey.predict(case.shape, recipe).bound or ''}"

    def measured(recipe: str, case: Case) -> str:
        if recipe == BF16:
            return figure(survey.measured[case.shape, BF16] * 1e6)
        return ratio(survey.measured_speedup(case.shape, recipe))

    def total(recipe: str, m: int) -> str:
        dense = survey.model_seconds(m, BF16)
        return figure(dense * 1e6) if recipe == BF16 else ratio(dense / survey.model_seconds(m, recipe))

    headings = {BF16: "bf16, us"} | {recipe: recipe for recipe in survey.recipes}
    if survey.model is not None:
        print_table(
            "Predicted speed-up of all converted layers together, each on M tokens, without attention, the "
            "output head or the host's time",
            [Column("M", str), *(Column(text, partial(total, each)) for each, text in headings.items())],
            dict.fromkeys(case.shape.m for case in survey.cases),
        )
    _print_cases(
        f"Predicted speed-up over bf16{'' if survey.torchao else ', and what takes the most time'}",
        [Column(text, partial(predicted, each), words=each != BF16) for each, text in headings.items()],
        survey.cases,
    )
    if survey.measured:
        columns = [Column(text, partial(measured, each)) for each, text in headings.items()]
        _print_cases("Measured", columns, survey.cases)
    print_accuracy(survey)


def print_accuracy(survey: Survey) -> None:
    """How far the predictions are to be trusted."""
    if survey.measured:
        print_table("Error of the predicted times", _ACCURACY, survey.accuracy())
    if bounds := survey.hardware_bounds():
        print_text()
        print_text(
            f"hemibit has no tuned kernel for {', '.join(bounds)} on this card. Those predictions are a "
            "hardware bound: what an ideal kernel would reach, and not hemibit's own speed."
        )


def _print_cases(title: str, columns: Sequence[Column[Case]], cases: Sequence[Case]) -> None:
    """Named layers stand as titles over their rows, and other shapes have columns for their sizes."""

    def layer(case: Case) -> str:
        count = "" if case.layers == 1 else f"{case.layers} x "
        return case.name and f"{count}{case.name} (K = {case.shape.k}, N = {case.shape.n})"

    sizes: list[Column[Case]] = [
        Column("M", lambda case: str(case.shape.m)),
        Column("K", lambda case: str(case.shape.k)),
        Column("N", lambda case: str(case.shape.n)),
    ]
    named = all(case.name for case in cases)
    print_table(title, [*sizes[: 1 if named else None], *columns], cases, layer)


def _describe(device: Device) -> str:
    sm_count, bandwidth, bf16, fp8 = device.values[:4]
    peaks, shares = (device.figures[key].origin for key in ("memory_tb_s", "dense_share"))
    rates = f"{bf16:g} TFLOP/s in bf16 and " + (f"{fp8:g} in FP8" if fp8 else "no FP8")
    return (
        f"{device.name}: {sm_count:g} SMs, {bandwidth:g} TB/s, {rates} ({peaks}). "
        f"How near kernels come to that is {shares}; --figures has the details."
    )
