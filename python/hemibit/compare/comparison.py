"""Measures the original model and each recipe in turn."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.checkpoint.layer import main_reason, recipe_names
from hemibit.compare.sources import Source
from hemibit.integrations.transformers.limits import context_length
from hemibit.measure import decoding, timer
from hemibit.measure.decoding import DecodeMode, choose_mode, prefill
from hemibit.measure.machine import DTYPE_NAMES, Environment, Progress, synchronize
from hemibit.measure.quality import Evaluator, Quality, encode, start_tokens
from hemibit.measure.shapes import model_bytes
from hemibit.nn.linear import float_weight
from hemibit.nn.weight import check_weight
from hemibit.planning.plan import ORIGINAL
from hemibit.quantize.choice import Assignment, choose
from hemibit.quantize.convert import quantize_
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.recipes import SparseFP8
from hemibit.table_recipes import AnyRecipe

PROMPT: Final = "The best way to learn a new language is"
# A GPU needs a long prompt before its time, and not the host's, is what is measured.
_PREFILL_TOKENS: Final = {"cuda": 2048, "cpu": 256}


@dataclass(frozen=True)
class Conversion:
    seconds: float
    layers: int
    largest_layer_bytes: int
    peak_extra_bytes: int | None
    """The most GPU memory that converting took above the original model's; None on a CPU."""


@dataclass(frozen=True)
class Variant:
    """The original or one candidate. With random weights there is no quality and no sample."""

    recipe: str
    bytes: int
    conversion: Conversion | None
    quality: Quality | None
    prefill_tokens_per_s: float
    prefill_kernel: str
    decode_tokens_per_s: float
    decode_spread: float
    decode_kernel: str
    sample: str | None


@dataclass(frozen=True)
class Workload:
    """What every variant is given."""

    decode_mode: DecodeMode
    decode_steps: int
    prefill_tokens: int
    prompt: str | None
    text_tokens: int | None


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
) -> Comparison:
    """A candidate is applied to the source's model, or is itself the source of a converted one."""
    progress(f"{ORIGINAL}: loading {source.name}")
    model = source.make()
    for candidate in candidates:
        if not isinstance(candidate, Source):
            _check(model, candidate, patterns)
    environment = Environment.of(model.device)
    trial = _Trial(model, source.tokenizer, text, mode, progress)
    variants = [trial.measure(model, recipe_names(model) or ORIGINAL, None)]
    for candidate in candidates:
        del model
        decoding.release_models()
        if isinstance(candidate, Source):
            progress(f"{candidate.name}: loading")
            model, conversion = candidate.make(), None
        else:
            progress(f"{candidate.name}: converting")
            model = source.make()
            conversion = _convert(model, candidate, patterns)
        variants.append(trial.measure(model, candidate.name, conversion))
    random_weights = source.tokenizer is None
    return Comparison(
        source.name, random_weights, DTYPE_NAMES[source.dtype], environment, trial.workload, variants
    )


class _Trial:
    """The measurements, fixed once from the original model."""

    def __init__(
        self, model: Any, tokenizer: Any, text: str, mode: DecodeMode | None, progress: Progress
    ) -> None:
        context = context_length(model)
        self._head = _head_sample(model)
        self._tokenizer = tokenizer
        self._progress = progress
        self._evaluator: Evaluator | None = None
        if tokenizer is None:
            self._prompt = decoding.random_tokens(model, decoding.PROMPT_TOKENS)
        else:
            start = start_tokens(tokenizer)
            self._prompt = torch.tensor([start + encode(model, tokenizer, PROMPT)], device=model.device)
            self._evaluator = Evaluator.of_text(model, tokenizer, text)
        if context <= self._prompt.shape[1]:
            raise ValueError(f"the model's context of {context} tokens is too short to continue a prompt")
        self.workload = Workload(
            decode_mode=choose_mode(model, mode),
            decode_steps=min(decoding.STEPS, context - self._prompt.shape[1]),
            prefill_tokens=min(_PREFILL_TOKENS[model.device.type], context),
            prompt=None if tokenizer is None else PROMPT,
            text_tokens=None if self._evaluator is None else self._evaluator.predicted_tokens,
        )

    @torch.no_grad()
    def measure(self, model: Any, name: str, conversion: Conversion | None) -> Variant:
        work = self.workload
        # The evaluator keeps the original's hidden states, and makes its logits again with each model's head.
        if self._evaluator is not None and _head_sample(model) != self._head:
            raise ValueError(
                f"cannot compare {name}: its output head is not the original's, so it is another model or "
                "quantizes the head"
            )
        self._progress(f"{name}: timing decode ({work.decode_mode}) and prefill")
        step, tokens = decoding.time_decoding(model, self._prompt, work.decode_steps, work.decode_mode)
        run_prompt = partial(prefill, model, decoding.random_tokens(model, work.prefill_tokens))
        prompt_time = timer.long_call_time(run_prompt, model.device)
        quality = None
        if self._evaluator is not None:
            self._progress(f"{name}: reading {work.text_tokens} tokens of text")
            quality = self._evaluator.measure(model, lambda step: self._progress(f"{name}: {step}"))
        return Variant(
            recipe=name,
            bytes=model_bytes(model),
            conversion=conversion,
            quality=quality,
            prefill_tokens_per_s=work.prefill_tokens * 1e6 / prompt_time.us,
            prefill_kernel=decoding.kernels_used(model, work.prefill_tokens),
            decode_tokens_per_s=1e6 / step.us,
            decode_spread=step.spread,
            decode_kernel=decoding.kernels_used(model, 1),
            sample=None if self._tokenizer is None else _sample(self._tokenizer, tokens),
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


def _convert(model: Any, recipe: AnyRecipe | NamedPlan, patterns: Patterns) -> Conversion:
    device = model.device
    on_gpu = device.type == "cuda"
    synchronize(device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_allocated(device) if on_gpu else 0
    start = time.perf_counter()
    report = quantize_(model, recipe.recipes if isinstance(recipe, NamedPlan) else recipe, **vars(patterns))
    synchronize(device)
    seconds = time.perf_counter() - start
    return Conversion(
        seconds=seconds,
        layers=len(report.converted),
        largest_layer_bytes=max(layer.bytes_before for layer in report.converted),
        peak_extra_bytes=torch.cuda.max_memory_allocated(device) - held if on_gpu else None,
    )


def _head_sample(model: Any) -> list[float] | None:
    """Enough of the output head's weight to tell it from another, or None if it is quantized."""
    weight = getattr(model.get_output_embeddings(), "weight", None)
    return weight.flatten()[:: weight.numel() // 1000 + 1].tolist() if isinstance(weight, Tensor) else None


def _sample(tokenizer: Any, tokens: list[int]) -> str:
    # Timing goes on past the end of the text; the sample does not.
    end = tokens.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in tokens else len(tokens)
    return str(tokenizer.decode(tokens[:end]))
