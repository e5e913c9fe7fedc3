"""Calibrated rounding: one pass over sample inputs, which rounds each layer when the pass comes to it."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor, nn

from hemibit._text import Progress, Step
from hemibit.nn.linear import float_weight
from hemibit.nn.tensor import Portable
from hemibit.quantize.calibration.batches import Batch, Calibration, as_batches
from hemibit.quantize.calibration.lockstep import Lockstep, Stop
from hemibit.quantize.calibration.rounding import (
    Feedback,
    UnusableError,
    feedback_of,
    hessian_of,
    round_weight,
)
from hemibit.recipes import Recipe, SparseFP8

Rounded: TypeAlias = tuple[Portable, float]
"""A weight's codes and scales, and their relative error."""


def calibrate(
    model: nn.Module,
    recipes: Mapping[str, Collection[Recipe]],
    batches: Sequence[Batch],
    keep: Callable[[str, Recipe, Rounded], None],
    progress: Progress,
    device: torch.device,
    weight_of: Callable[[str], Tensor],
) -> dict[str, str]:
    """Rounds each layer in each of its recipes, gives the results to `keep`, and leaves the model as it is.

    Returns the reason for each layer that must be rounded to nearest instead, whatever `keep` was given.
    """
    layers = {name: module for name, module in model.named_modules() if name in recipes}
    nearest = dict.fromkeys(layers, "no token reached it")
    lockstep = Lockstep(layers, getattr(model, "get_output_embeddings", lambda: None)())
    statistics = _Statistics(batches)
    calls = [partial(batch.run, model, device) for batch in batches]
    with evaluating(model), torch.no_grad(), lockstep.running(calls) as stops:
        for count, stop in enumerate(stops):
            progress(Step(f"calibrating {stop.name}", count / len(layers)))
            w = weight_of(stop.name)
            try:
                for recipe in recipes[stop.name]:
                    keep(stop.name, recipe, round_weight(w, recipe, statistics.feedback(stop, w, recipe)))
                del nearest[stop.name]
            except UnusableError as error:
                nearest[stop.name] = str(error)
            except ValueError as error:
                raise ValueError(f"layer {stop.name!r}: {error}") from None
    return nearest | dict.fromkeys(lockstep.repeated, "it runs more than once in a pass")


def calibrate_in_memory(
    model: nn.Module, recipes: Mapping[str, Collection[Recipe]], calibration: Calibration, progress: Progress
) -> tuple[dict[tuple[str, Recipe], Rounded], dict[str, str]]:
    """The results of `calibrate` by layer and recipe, and the reason for each layer that has none."""
    batches = as_batches(calibration)
    if not recipes:
        raise ValueError("calibration needs a linear layer to convert, and none was chosen")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("calibration runs the model, so load its weights first")
    results: dict[tuple[str, Recipe], Rounded] = {}

    def keep(name: str, recipe: Recipe, rounded: Rounded) -> None:
        results[name, recipe] = rounded

    def weight_of(name: str) -> Tensor:
        return float_weight(model.get_submodule(name)).detach()

    nearest = calibrate(model, recipes, batches, keep, progress, next(model.parameters()).device, weight_of)
    return {key: rounded for key, rounded in results.items() if key[0] not in nearest}, nearest


class _Statistics:
    """Layers that read the same tensors, as Q, K and V do, share their feedback."""

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = batches
        self._inputs: list[weakref.ref[Tensor]] = []
        self._key: object = None
        self._feedback: Feedback | None = None

    def feedback(self, stop: Stop, w: Tensor, recipe: Recipe) -> Feedback:
        by_fours = isinstance(recipe, SparseFP8)
        key = (
            by_fours,
            w.device,
            [(index, id(x), x.is_inference() or x._version) for index, x in stop.inputs.items()],
        )
        if self._feedback is None or key != self._key or any(each() is None for each in self._inputs):
            self._feedback = None
            inputs = (self._batches[index].without_padding(x) for index, x in stop.inputs.items())
            self._feedback = feedback_of(hessian_of(inputs, w.shape[1], w.device), by_fours)
            self._key, self._inputs = key, list(map(weakref.ref, stop.inputs.values()))
        return self._feedback


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.inference_mode(False):
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
