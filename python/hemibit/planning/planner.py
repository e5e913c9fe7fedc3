"""`hb.plan`: a recipe for each layer of a language model, within a budget."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from typing import Any, Final

import torch
from torch import nn

from hemibit._text import Progress, Step, format_bytes
from hemibit.measure.machine import DTYPE_NAMES
from hemibit.measure.quality import Evaluator
from hemibit.measure.shapes import model_bytes
from hemibit.measure.text import bundled_text
from hemibit.nn.linear import Linear, float_weight
from hemibit.nn.tensor import Portable
from hemibit.nn.weight import check_weight, resident_layout
from hemibit.ops.formats import Format
from hemibit.ops.native import ops
from hemibit.planning.margin import Divergence, divergence_of
from hemibit.planning.plan import ORIGINAL, Goal, Outcome, Plan
from hemibit.planning.search import Choice, Cost, Search, sum_of
from hemibit.planning.sensitivity import sensitivities
from hemibit.quantize.calibration import Rounded, calibrate_in_memory, evaluating
from hemibit.quantize.calibration.batches import Calibration
from hemibit.quantize.choice import Filter, choose
from hemibit.quantize.roles import merged_with
from hemibit.recipes import Recipe, SixBit, SparseActivationFP8, as_recipe
from hemibit.roofline.devices import Device, DeviceLike, find_device
from hemibit.roofline.estimates import BF16, check_size, estimate

DEFAULT_RECIPES: Final = ("fp8-a16", "fp8", "e2m3", "fp6", "fp6-a8", "e2m2", "e2m1")
MAX_LAYERS: Final = 4096
"""hemibit::kMaxAssignedLayers."""
_EXPECTED_MIXES: Final = 5
"""For the time left: a guess at how many mixes of recipes the search will measure."""


def plan(
    model: nn.Module,
    tokenizer: Any,
    *,
    tokens: int = 1,
    max_kl: float | None = None,
    max_bytes: int | None = None,
    text: str | None = None,
    recipes: Sequence[Recipe | str] = DEFAULT_RECIPES,
    device: DeviceLike = None,
    filter_fn: Filter | None = None,
    calibration: Calibration | None = None,
    progress: Progress | None = None,
) -> Plan:
    """Chooses a recipe, or none, for each linear layer of a language model, which is left as it is.

    With `max_kl`, the plan is the fastest found for calls of `tokens` tokens on `device` (see `hb.roofline`)
    whose KL divergence from the model, measured on `text`, is within it by a margin for other text.
    `max_bytes` limits the size of all parameters; alone, it gives the plan of the lowest KL that fits.
    `filter_fn(module, name)` keeps layers out of the plan. Layers that serving engines merge (Q, K and V;
    gate and up) get the same recipe. With `calibration`, the plan holds for a model that `quantize_`
    converts with the same batches.
    """
    check_budget(max_kl, max_bytes)
    if not hasattr(tokenizer, "bos_token_id"):
        raise TypeError(f"tokenizer must be the model's tokenizer, got {type(tokenizer).__name__}")
    if text is not None and not isinstance(text, str):
        raise TypeError(f"text must be the sample text itself, got {type(text).__name__}")
    options = _options(recipes)
    layers = _layers(model, options, filter_fn)
    first = float_weight(next(iter(layers.values())))
    card = find_device(first.device if device is None and first.is_cuda else device)
    tell = progress or (lambda _: None)
    check_size("tokens", tokens)
    _check_fits(model, layers, options, max_bytes)
    evaluator = Evaluator.of_text(model, tokenizer, bundled_text() if text is None else text)

    with evaluating(model):
        tell(f"{ORIGINAL}: reading {evaluator.predicted_tokens} tokens of text")
        if math.isnan(evaluator.measure(model, lambda step: tell(f"{ORIGINAL}: {step}")).kl):
            raise ValueError("the model's own predictions are not finite; try bfloat16 or float32")
        estimated = sensitivities(model, layers, options, evaluator, tell)
        if not estimated:
            raise ValueError("the text reaches none of the layers that could be converted")
        reached = {name: layers[name] for name in estimated}
        _check_fits(model, reached, options, max_bytes)
        rounded: Mapping[tuple[str, Recipe], Rounded] = {}
        if calibration is not None:
            # Recipes that differ only in their activations have the same codes.
            by_format = {each.format: each for each in options}.values()
            rounded = calibrate_in_memory(model, dict.fromkeys(reached, by_format), calibration, tell)[0]
        codes = {(name, each.format): portable for (name, each), (portable, _) in rounded.items()}
        trials = _Trials(
            model, reached, options, estimated, codes, evaluator, card, tokens, tell, max_kl is not None
        )
        # Each recipe alone is a candidate too, so the plan is never worse than one of those.
        singles = {each.name: trials.outcome(trials.single(each)) for each in options}
        best = trials.best(max_kl, max_bytes)
        outcome = trials.outcome(best)

    name = str(getattr(model, "name_or_path", "") or type(model).__name__)
    goal = Goal(
        name,
        DTYPE_NAMES[first.dtype],
        card.name,
        int(tokens),
        max_kl and float(max_kl),
        max_bytes and int(max_bytes),
        evaluator.predicted_tokens,
        calibration is not None,
    )
    return Plan(
        {**dict.fromkeys(layers, ORIGINAL), **trials.recipes(best)},
        goal=goal,
        outcome=outcome,
        singles={name: single for name, single in singles.items() if math.isfinite(single.kl)},
    )


def check_budget(max_kl: float | None, max_bytes: int | None) -> None:
    if max_kl is None and max_bytes is None:
        raise ValueError("a plan needs a budget: max_kl, max_bytes or both")
    if max_kl is not None and not (isinstance(max_kl, Real) and 0 < max_kl < math.inf):
        raise ValueError(f"the KL budget must be a positive number of nats, such as 0.02, got {max_kl!r}")
    if max_bytes is not None and not (isinstance(max_bytes, Real) and 0 < max_bytes < math.inf):
        raise ValueError(f"the byte budget must be a positive number, got {max_bytes!r}")


class _Trials:
    """Measures the model under a choice of options. Option 0 leaves a layer alone; the recipes follow."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        options: Sequence[Recipe],
        estimated: Mapping[str, Sequence[float]],
        calibrated: Mapping[tuple[str, Format], Portable],
        evaluator: Evaluator,
        card: Device,
        tokens: int,
        progress: Progress,
        has_kl_budget: bool,
    ) -> None:
        self._model, self._layers, self._options = model, layers, options
        self._evaluator, self._progress, self._trials = evaluator, progress, 0
        self._calibrated = calibrated
        self._other_bytes = _other_bytes(model, layers)
        costs: dict[str, list[Cost]] = {}
        for name, layer in layers.items():
            if not all(map(math.isfinite, estimated[name])):
                raise ValueError(f"the gradient of layer {name!r} is not finite; try bfloat16 or float32")
            n, k = float_weight(layer).shape
            times = [estimate(tokens, k, n, each, card).seconds for each in (BF16, *options)]
            costs[name] = list(map(Cost, times, (0, *estimated[name]), _sizes(layer, options)))
        self._ideal = [estimate(1, 1, 1, each, card).hardware_bound for each in (BF16, *options)]
        self._groups = _merged_groups(layers)
        by_group = [list(map(sum_of, zip(*(costs[n] for n in names), strict=True))) for names in self._groups]
        self._measure = cache(self._divergence)
        self._search = Search(
            by_group,
            lambda choice: self._measure(choice).ceiling if has_kl_budget else self._measure(choice).mean,
        )

    def single(self, recipe: Recipe) -> Choice:
        return (self._options.index(recipe) + 1,) * len(self._groups)

    def recipes(self, choice: Choice) -> dict[str, Recipe]:
        chosen = zip(self._groups, choice, strict=True)
        return {name: self._options[i - 1] for names, i in chosen if i > 0 for name in names}

    def best(self, max_kl: float | None, max_bytes: int | None) -> Choice:
        return self._search.best(max_kl or math.inf, (max_bytes or math.inf) - self._other_bytes)

    def outcome(self, choice: Choice) -> Outcome:
        total, original = self._search.total(choice), self._search.total((0,) * len(choice))
        self._search.kl(choice)  # makes it a candidate
        return Outcome(
            kl=self._measure(choice).mean,
            kl_ceiling=self._measure(choice).ceiling,
            bytes=self._other_bytes + int(total.bytes),
            seconds=total.seconds,
            speedup=original.seconds / total.seconds,
            hardware_bound=any(self._ideal[index] for index in choice),
        )

    def _converted(self, name: str, recipe: Recipe) -> Linear:
        layer = Linear.from_float(self._layers[name], recipe)
        if codes := self._calibrated.get((name, recipe.format)):
            layer.weight.load_(codes)
        return layer

    def _divergence(self, choice: Choice) -> Divergence:
        if not (recipes := self.recipes(choice)):
            return Divergence(0.0, 0.0)
        label = next(iter(recipes.values())).name if len(set(choice)) == 1 else "a mix"
        self._trials += 1
        done = self._trials / (max(self._trials, len(self._options) + _EXPECTED_MIXES) + 1)
        self._progress(Step(f"{label}: measuring; estimated KL {self._search.total(choice).kl:.3g}", done))
        try:
            for name, recipe in recipes.items():
                vars(self._layers[name])["forward"] = self._converted(name, recipe).forward
            passages = self._evaluator.passages(self._model, lambda step: self._progress(f"{label}: {step}"))
            return divergence_of(passages)
        finally:
            for name in recipes:
                vars(self._layers[name]).pop("forward", None)


def _layers(model: nn.Module, options: Sequence[Recipe], filter_fn: Filter | None) -> dict[str, nn.Module]:
    """The layers that `quantize_` converts by default. Measuring the KL needs the output head unchanged."""
    if not isinstance(model, nn.Module) or getattr(model, "get_output_embeddings", lambda: None)() is None:
        raise TypeError(f"model must be a causal language model of transformers, got {type(model).__name__}")
    if any(parameter.is_meta or parameter.is_inference() for parameter in model.parameters()):
        raise ValueError("planning needs gradients, so load the weights, and not under torch.inference_mode")
    layers = {name: model.get_submodule(name) for name in choose(model, DEFAULT_RECIPES[0])[0]}
    layers = {name: layer for name, layer in layers.items() if filter_fn is None or filter_fn(layer, name)}
    if not 0 < len(layers) <= MAX_LAYERS:
        raise ValueError(f"a plan needs 1 to {MAX_LAYERS} layers that can be converted, got {len(layers)}")
    for name, layer in layers.items():
        for recipe in options:
            check_weight(f"the weight of layer {name!r}", float_weight(layer), recipe)
    return layers


def _merged_groups(layers: Iterable[str]) -> list[list[str]]:
    """The layers in groups that get one recipe, so that an engine can run each group as one product."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in layers:
        groups.setdefault(merged_with(name), []).append(name)
    return list(groups.values())


def _options(recipes: Sequence[Recipe | str]) -> list[Recipe]:
    if isinstance(recipes, str) or not recipes:
        raise ValueError(f"recipes must be a list of at least one recipe, got {recipes!r}")
    given = map(as_recipe, recipes)
    options: list[Recipe] = list(
        dict.fromkeys(
            each for one in given for each in (one.candidates if isinstance(one, SixBit) else [one])
        )
    )
    if changing := [each.name for each in options if isinstance(each, SparseActivationFP8)]:
        raise ValueError(f"{changing[0]} changes what a layer computes, so the planner cannot choose it")
    return options


def _sizes(layer: nn.Module, options: Sequence[Recipe]) -> list[int]:
    """The weight's bytes for each option. A CPU and a GPU pad differently, and the larger counts."""
    w = float_weight(layer)

    def size(recipe: Recipe, device: str) -> int:
        layout = resident_layout(recipe, torch.device(device), w.dtype)
        return int(ops.packed_bytes(recipe.format.id, layout, *w.shape)) + 4 * math.prod(
            recipe.format.scale_shape(*w.shape)
        )

    return [w.nbytes, *(max(size(recipe, "cpu"), size(recipe, "cuda")) for recipe in options)]


def _other_bytes(model: nn.Module, layers: Mapping[str, nn.Module]) -> int:
    return model_bytes(model) - sum(float_weight(layer).nbytes for layer in layers.values())


def _check_fits(
    model: nn.Module, layers: Mapping[str, nn.Module], options: Sequence[Recipe], max_bytes: int | None
) -> None:
    other = _other_bytes(model, layers)
    least = other + sum(min(_sizes(layer, options)) for layer in layers.values())
    if max_bytes is not None and max_bytes < least:
        raise ValueError(
            f"the budget of {format_bytes(int(max_bytes))} cannot be met: with these recipes the model "
            f"takes at least {least} bytes ({format_bytes(least)}), of which {format_bytes(other)} is not "
            "converted"
        )
