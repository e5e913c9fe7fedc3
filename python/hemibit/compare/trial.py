"""The measurements that every variant of a model goes through."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor

from hemibit._text import Progress, Step
from hemibit.compare import samples
from hemibit.compare.sources import Source
from hemibit.integrations.transformers.config import shortened
from hemibit.integrations.transformers.limits import context_length
from hemibit.measure import decoding, timer
from hemibit.measure.decoding import DecodeMode, choose_mode, prefill
from hemibit.measure.distance import Distance, Inputs, call_of
from hemibit.measure.quality import Evaluator, Quality, encode, start_tokens
from hemibit.measure.shapes import model_bytes
from hemibit.nn.module import QuantizedModule
from hemibit.nn.serialization import outline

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
    """The original or one candidate. A figure that was not measured is None."""

    recipe: str
    bytes: int
    conversion: Conversion | None
    quality: Quality | None = None
    distance: float | None = None
    prefill_tokens_per_s: float | None = None
    prefill_kernel: str | None = None
    decode_tokens_per_s: float | None = None
    decode_spread: float | None = None
    decode_kernel: str | None = None
    sample: str | None = None
    pass_seconds: float | None = None
    """Of one call, for a model that does not decode as a language model does."""
    bits_per_weight: float | None = None
    """The mean over the quantized weights, with their scales."""
    calibrated: bool = False


@dataclass(frozen=True)
class Workload:
    """What every variant is given."""

    decode_mode: DecodeMode | None = None
    decode_steps: int | None = None
    prefill_tokens: int | None = None
    prompt: str | None = None
    text_tokens: int | None = None
    distance_on: str | None = None
    pass_on: str | None = None


class Trial:
    """The measurements, fixed once from the original model."""

    def __init__(self, model: Any, source: Source, text: str, mode: DecodeMode | None, timed: bool) -> None:
        self.workload = Workload()
        self._tokenizer = tokenizer = source.tokenizer
        self._evaluator: Evaluator | None = None
        self._distance: Distance | None = None
        self._timed_inputs: Inputs | None = None
        if source.predicts_tokens and timed:
            self._prepare_decoding(model, mode)
        if source.predicts_tokens and tokenizer is not None:
            self._head = _head_sample(model)
            self._evaluator = Evaluator.of_text(model, tokenizer, text)
            self.workload = replace(self.workload, text_tokens=self._evaluator.predicted_tokens)
        if source.processor is not None or not source.predicts_tokens:
            given = _samples(model, source, text)
            self._distance = Distance(given.inputs)
            self.workload = replace(self.workload, distance_on=given.description)
            if timed and not source.predicts_tokens:
                self._timed_inputs = first = given.inputs[0]
                what = given.description if source.processor else f"{first['input_ids'].numel()} tokens"
                self.workload = replace(self.workload, pass_on=what)

    def _prepare_decoding(self, model: Any, mode: DecodeMode | None) -> None:
        context, tokenizer = context_length(model), self._tokenizer
        if tokenizer is None:
            self._prompt = decoding.random_tokens(model, decoding.PROMPT_TOKENS)
        else:
            start = start_tokens(tokenizer)
            self._prompt = torch.tensor([start + encode(model, tokenizer, PROMPT)], device=model.device)
        if context <= self._prompt.shape[1]:
            raise ValueError(f"the model's context of {context} tokens is too short to continue a prompt")
        self.workload = Workload(
            decode_mode=choose_mode(model, mode),
            decode_steps=min(decoding.STEPS, context - self._prompt.shape[1]),
            prefill_tokens=min(_PREFILL_TOKENS[model.device.type], context),
            prompt=None if tokenizer is None else PROMPT,
        )

    @torch.no_grad()
    def measure(self, model: Any, name: str, conversion: Conversion | None, progress: Progress) -> Variant:
        # The evaluator keeps the original's hidden states, and makes its logits again with each model's head.
        if self._evaluator is not None and _head_sample(model) != self._head:
            raise ValueError(
                f"cannot compare {name}: its output head is not the original's, so it is another model or "
                "quantizes the head"
            )
        work, variant = (
            self.workload,
            Variant(name, model_bytes(model), conversion, bits_per_weight=_bits(model)),
        )
        # For the time left, timing counts as the first half of the work.
        first = 0.5 if work.decode_mode or work.pass_on else 0.0

        def reading(step: str) -> None:
            progress(Step(step, first + (1 - first) * getattr(step, "done", 0)))

        variant = self._time_decoding(model, variant, progress)
        if self._timed_inputs is not None:
            progress(f"timing a pass over {work.pass_on}")
            time = timer.long_call_time(call_of(model, self._timed_inputs), model.device)
            variant = replace(variant, pass_seconds=time.us * 1e-6)
        if self._distance is not None:
            reading(f"reading {work.distance_on}")
            variant = replace(variant, distance=self._distance.measure(model, reading))
        if self._evaluator is not None:
            reading(f"reading {work.text_tokens} tokens of text")
            variant = replace(variant, quality=self._evaluator.measure(model, reading))
        return variant

    def _time_decoding(self, model: Any, variant: Variant, progress: Progress) -> Variant:
        work = self.workload
        if work.decode_mode is None or work.decode_steps is None or work.prefill_tokens is None:
            return variant
        progress(f"timing decode ({work.decode_mode}) and prefill")
        step, tokens = decoding.time_decoding(model, self._prompt, work.decode_steps, work.decode_mode)
        run_prompt = partial(prefill, model, decoding.random_tokens(model, work.prefill_tokens))
        prompt_time = timer.long_call_time(run_prompt, model.device)
        return replace(
            variant,
            prefill_tokens_per_s=work.prefill_tokens * 1e6 / prompt_time.us,
            prefill_kernel=decoding.kernels_used(model, work.prefill_tokens),
            decode_tokens_per_s=1e6 / step.us,
            decode_spread=step.spread,
            decode_kernel=decoding.kernels_used(model, 1),
            sample=None if self._tokenizer is None else _sample(self._tokenizer, tokens),
        )


@torch.no_grad()
def _samples(model: Any, source: Source, text: str) -> samples.Samples:
    """The inputs for the distance, once the original model has been seen to take them."""
    what = "a text" if source.processor is None else "a picture"
    try:
        if source.processor is None:
            given = samples.of_text(model, source.tokenizer, text)
        else:
            given = samples.of_picture(model, source.processor, source.tokenizer)
        call_of(model, given.inputs[0])()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that needs other inputs fails in its own way
        raise ValueError(f"cannot run {source.name} on {what}: {shortened(str(error))}") from error
    return given


def _bits(model: Any) -> float | None:
    weights = [each.weight for each in model.modules() if isinstance(each, QuantizedModule)]
    stored = sum(part.nbytes for each in weights for part in outline(each.recipe, each.shape).values())
    return 8 * stored / count if (count := sum(each.numel() for each in weights)) else None


def _head_sample(model: Any) -> list[float] | None:
    """Enough of the output head's weight to tell it from another, or None if it is quantized."""
    weight = getattr(model.get_output_embeddings(), "weight", None)
    return weight.flatten()[:: weight.numel() // 1000 + 1].tolist() if isinstance(weight, Tensor) else None


def _sample(tokenizer: Any, tokens: list[int]) -> str:
    # Timing goes on past the end of the text; the sample does not.
    end = tokens.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in tokens else len(tokens)
    return str(tokenizer.decode(tokens[:end]))
