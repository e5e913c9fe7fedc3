"""Measures the original model and each recipe in turn."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from hemibit._text import Progress
from hemibit.checkpoint.layer import main_reason, recipe_names
from hemibit.compare.sources import Source
from hemibit.compare.trial import Conversion, Trial, Variant, Workload
from hemibit.measure import decoding
from hemibit.measure.decoding import DecodeMode
from hemibit.measure.machine import DTYPE_NAMES, Environment, part_of, synchronize
from hemibit.nn.linear import float_weight
from hemibit.nn.weight import check_weight
from hemibit.planning.plan import ORIGINAL
from hemibit.quantize.calibration.batches import Calibration
from hemibit.quantize.choice import Assignment, choose
from hemibit.quantize.convert import quantize_
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.recipes import SparseFP8
from hemibit.table_recipes import AnyRecipe

CALIBRATED: Final = " calibrated"
"""Ends the name of a calibrated variant."""


@dataclass(frozen=True)
class Comparison:
    model: str
    random_weights: bool
    dtype: str
    environment: Environment
    workload: Workload
    variants: list[Variant]


@dataclass(frozen=True)
class NamedPlan:
    name: str
    recipes: Assignment


def compare(
    source: Source,
    candidates: Sequence[AnyRecipe | NamedPlan | Source],
    text: str,
    mode: DecodeMode | None,
    progress: Progress,
    patterns: Patterns = NO_PATTERNS,
    timed: bool = True,
    batches: Callable[[Any], Calibration] | None = None,
) -> Comparison:
    """A candidate is applied to the source's model, or is itself the source of a converted one.

    With `batches`, which makes them from the original model, each recipe is measured calibrated too.
    """
    progress(f"{ORIGINAL}: loading {source.name}")
    model = source.make()
    for candidate in candidates:
        if not isinstance(candidate, Source):
            _check(model, candidate, patterns)
    environment = Environment.of(model.device)
    trial = Trial(model, source, text, mode, timed)
    calibration = None
    if batches is not None:
        progress("preparing the text for calibration")
        calibration = batches(model)
    runs = [
        (candidate, data)
        for candidate in candidates
        for data in ([None] if calibration is None or isinstance(candidate, Source) else [None, calibration])
    ]
    name, count = recipe_names(model) or ORIGINAL, 1 + len(runs)
    variants = [trial.measure(model, name, None, part_of(progress, name, 0, count))]
    for index, (candidate, data) in enumerate(runs, 1):
        name = candidate.name + ("" if data is None else CALIBRATED)
        tell = part_of(progress, name, index, count)
        del model
        decoding.release_models()
        if isinstance(candidate, Source):
            tell("loading")
            model, conversion = candidate.make(), None
        else:
            tell("converting")
            model = source.make()
            conversion = _convert(model, candidate, patterns, data, tell)
        variants.append(replace(trial.measure(model, name, conversion, tell), calibrated=data is not None))
    random_weights = source.tokenizer is None and source.processor is None
    return Comparison(
        source.name, random_weights, DTYPE_NAMES[source.dtype], environment, trial.workload, variants
    )


def _check(model: Any, recipe: AnyRecipe | NamedPlan, patterns: Patterns) -> None:
    """Refuses a candidate before anything has been measured."""
    chosen, skipped = choose(
        model, recipe.recipes if isinstance(recipe, NamedPlan) else recipe, patterns=patterns
    )
    if not chosen:
        raise ValueError(f"the model has no layer that {recipe.name} can convert{main_reason(skipped)}")
    for name, each in chosen.items():
        if isinstance(each, SparseFP8):
            check_weight(f"the weight of layer {name!r}", float_weight(model.get_submodule(name)), each)


def _convert(
    model: Any,
    recipe: AnyRecipe | NamedPlan,
    patterns: Patterns,
    calibration: Calibration | None,
    progress: Progress,
) -> Conversion:
    device = model.device
    on_gpu = device.type == "cuda"
    synchronize(device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_allocated(device) if on_gpu else 0
    start = time.perf_counter()
    chosen = recipe.recipes if isinstance(recipe, NamedPlan) else recipe
    report = quantize_(model, chosen, **vars(patterns), calibration=calibration, progress=progress)
    if nearest := [layer for layer in report.converted if layer.why_nearest]:
        warnings.warn(
            f"{len(nearest)} layers were rounded to nearest; {nearest[0].name} as {nearest[0].why_nearest}",
            stacklevel=2,
        )
    synchronize(device)
    seconds = time.perf_counter() - start
    return Conversion(
        seconds=seconds,
        layers=len(report.converted),
        largest_layer_bytes=max(layer.bytes_before for layer in report.converted),
        peak_extra_bytes=torch.cuda.max_memory_allocated(device) - held if on_gpu else None,
    )
