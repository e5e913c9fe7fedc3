"""Generating text as a stream, and timing it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import TextStreamer

from hemibit.checkpoint.layer import recipe_names
from hemibit.integrations.transformers.limits import check_vocabulary, context_length


@dataclass(frozen=True)
class Generation:
    recipes: str
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_s: float
    tokens_per_s: float | None
    """Over the tokens after the first, which has the prompt's time in it."""


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
    chat: bool,
    show: Callable[[str], None],
) -> Generation:
    """Runs the model's own `generate`, up to the end of its context, and passes each word to `show`."""
    tokens = torch.tensor([_encode(model, tokenizer, prompt, chat)], device=model.device)
    room = context_length(model) - tokens.shape[1]
    if room < 1:
        raise ValueError(
            f"the prompt has {tokens.shape[1]} tokens, and the model's context is {context_length(model)}"
        )
    torch.manual_seed(torch.seed() if seed is None else seed)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    stream = _Stream(tokenizer, show)
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=min(max_new_tokens, room),
        num_beams=1,
        streamer=stream,
        **sampling,
    )
    start, *times = stream.times
    return Generation(
        recipes=recipe_names(model) or "original",
        text="".join(stream.pieces),
        prompt_tokens=tokens.shape[1],
        new_tokens=len(times),
        first_token_s=times[0] - start,
        tokens_per_s=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
    )


def _encode(model: Any, tokenizer: Any, prompt: str, chat: bool) -> list[int]:
    if prompt.encode(errors="replace").decode() != prompt:
        raise ValueError("the prompt is not valid UTF-8")
    templated = chat and bool(tokenizer.chat_template)
    if templated:
        message = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    tokens: list[int] = tokenizer.encode(prompt, add_special_tokens=not templated, verbose=False)
    if not tokens:
        raise ValueError("the prompt is empty")
    check_vocabulary(model, tokens)
    return tokens


class _Stream(TextStreamer):
    """Notes when the prompt and each token arrive."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self.pieces: list[str] = []
        self._show = show

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.pieces.append(text)
        self._show(text)
