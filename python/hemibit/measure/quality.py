"""Perplexity, and how far a converted model's predictions are from the original's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Self

import torch
from torch import Tensor

from hemibit._text import Progress, Step
from hemibit.integrations.transformers.limits import check_vocabulary, context_length

WINDOW: Final = 512
_LOGIT_ROWS: Final = 128
_WINDOWS_PER_NOTICE: Final = 16


@dataclass(frozen=True)
class Quality:
    perplexity: float
    kl: float
    """KL(original || converted) in nats, the mean over tokens."""
    top1_agreement: float


def start_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, for a tokenizer that opens every text with one."""
    bos = tokenizer.bos_token_id
    return [bos] if tokenizer.encode("a")[:1] == [bos] else []


def encode(model: Any, tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text, in which nothing is read as a special token."""
    tokens: list[int] = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    if len(tokens) < 2:
        raise ValueError(f"a text needs at least 2 tokens, got {len(tokens)}")
    check_vocabulary(model, tokens)
    return tokens


def split_windows(tokens: list[int], start: list[int], context: int) -> list[list[int]]:
    """Windows that predict every token but the first once. Each opens with `start`, such as a BOS token."""
    stride = min(WINDOW, context) - len(start) - 1
    return [start + tokens[first : first + stride + 1] for first in range(0, len(tokens) - 1, stride)]


class Passage(NamedTuple):
    """Up to 128 neighbouring tokens, and the sums of their figures."""

    window: int
    tokens: int
    loss: float
    kl: float
    agreements: float


class Evaluator:
    """Measures the original model first, then any number of conversions of it.

    Of the original it keeps only what enters the output head, which is far smaller than the logits. No recipe
    changes the head, so each later model can turn that back into the original's logits, a window at a time.
    """

    def __init__(self, tokens: list[int], start: list[int], context: int) -> None:
        self.windows = split_windows(tokens, start, context)
        self.unscored = len(start)
        self._head_inputs: list[Tensor] = []
        self.predicted_tokens = len(tokens) - 1

    @classmethod
    def of_text(cls, model: Any, tokenizer: Any, text: str) -> Self:
        return cls(encode(model, tokenizer, text), start_tokens(tokenizer), context_length(model))

    def measure(self, model: Any, progress: Progress) -> Quality:
        sums = torch.tensor([each[2:] for each in self.passages(model, progress)], dtype=torch.float64)
        loss, kl, agreement = sums.sum(0) / self.predicted_tokens
        return Quality(float(loss.exp()), float(kl), float(agreement) if math.isfinite(kl) else math.nan)

    @torch.no_grad()
    def passages(self, model: Any, progress: Progress) -> list[Passage]:
        found: list[Passage] = []
        for index, window in enumerate(self.windows):
            if index and index % _WINDOWS_PER_NOTICE == 0:
                progress(Step(f"window {index} of {len(self.windows)}", index / len(self.windows)))
            scores = self._score(model, index, torch.tensor([window], device=model.device))
            found += [Passage(index, tokens, *sums.tolist()) for tokens, sums in scores]
        return found

    def _score(self, model: Any, index: int, window: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The number of tokens, and sums of the loss, the divergence and the agreements, by passage."""
        inputs, head = window[:, :-1], model.get_output_embeddings()
        if index == len(self._head_inputs):
            with head.register_forward_pre_hook(lambda _, args: self._head_inputs.append(args[0].cpu())):
                logits = original = _logits(model, inputs)
        else:
            logits = _logits(model, inputs)
            # This runs the whole model and not just the head, because some models scale or cap their logits.
            with head.register_forward_pre_hook(lambda *_: self._head_inputs[index].to(model.device)):
                original = _logits(model, inputs[:, :1])

        columns = (tensor[self.unscored :].split(_LOGIT_ROWS) for tensor in (logits, original, window[0, 1:]))
        for ours, theirs, targets in zip(*columns, strict=True):
            log_q, log_p = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            loss = -log_q.gather(1, targets[:, None]).sum()
            kl = torch.where(log_p == -math.inf, 0, log_p.exp() * (log_p - log_q)).sum()
            yield len(targets), torch.stack([loss, kl, (ours.argmax(-1) == theirs.argmax(-1)).sum()])


def _logits(model: Any, tokens: Tensor) -> Tensor:
    logits: Tensor = model(input_ids=tokens, use_cache=False).logits[0]
    return logits
