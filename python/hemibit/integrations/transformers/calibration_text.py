"""Batches for calibrating a language model, from a file of texts or chats, or from the model itself."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from hemibit._text import read_text
from hemibit.integrations.transformers.config import shortened
from hemibit.integrations.transformers.limits import check_vocabulary, usable_context
from hemibit.integrations.transformers.tasks import is_causal, takes
from hemibit.nn.linear import float_weight, is_linear
from hemibit.nn.module import QuantizedModule

Document: TypeAlias = str | list[dict[str, Any]]
"""A text, or the messages of a chat."""

MAX_BYTES: Final = 64 << 20
_WINDOW: Final = 512
_WINDOWS_PER_BATCH: Final = 4
_LEAST_WINDOWS: Final = 16
_TOKENS_PER_INPUT: Final = 4
"""A layer's Hessian needs several tokens for each of its columns."""
_PIECE_CHARACTERS: Final = 2048
_MOST_CHARACTERS_PER_TOKEN: Final = 8


def read_documents(path: Path) -> list[Document]:
    """A file of JSON Lines has a text or a chat on each line. Any other file is plain text."""
    text = read_text(path, MAX_BYTES)
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS)]
    lines = enumerate(text.split("\n"), 1)
    return [_document(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _document(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}, is not valid JSON; each line must be one record ({error})") from None
    found = record.get("messages") or record.get("text") if isinstance(record, dict) else record
    is_chat = isinstance(found, list) and all(isinstance(each, dict) and "role" in each for each in found)
    if not isinstance(found, str | list) or not (isinstance(found, str) or (is_chat and found)):
        raise ValueError(
            f'{where}, must have a "text", or "messages" that each have a "role" and a "content"'
        )
    return found


def batches_of(model: Any, tokenizer: Any, documents: Sequence[Document] | None) -> list[dict[str, Tensor]]:
    """Windows from all over the documents. Without any, the model writes its own, so it must be loaded."""
    if tokenizer is None or not takes(type(model), "input_ids"):
        raise ValueError("--calibrate needs a model that reads text; calibrate any other with hb.quantize_")
    length = min(_WINDOW, usable_context(model))
    layers = (each for each in model.modules() if is_linear(each) and not isinstance(each, QuantizedModule))
    widest = max((float_weight(layer).shape[1] for layer in layers), default=0)
    count = max(_LEAST_WINDOWS, math.ceil(_TOKENS_PER_INPUT * widest / length))
    bare, marked = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    start = marked[: marked.index(bare[0])]
    if documents is None:
        windows = _written(model, tokenizer, start, count, length)
    else:
        windows = _windows(tokenizer, documents, start, count, length)
        check_vocabulary(model, [int(windows.max())])
    keys = ("input_ids", "decoder_input_ids") if model.config.is_encoder_decoder else ("input_ids",)
    return [dict.fromkeys(keys, batch) for batch in windows.split(_WINDOWS_PER_BATCH)]


def _windows(
    tokenizer: Any, documents: Sequence[Document], start: list[int], count: int, length: int
) -> Tensor:
    characters = sum(len(str(each)) for each in documents)
    step = max(1, characters // (count * length * _MOST_CHARACTERS_PER_TOKEN))
    tokens = [token for each in documents[::step] for token in _encode(tokenizer, each)]
    if not tokens:
        raise ValueError("the text for calibration has no tokens")
    stride = min(length - len(start), len(tokens))
    whole = len(tokens) // stride
    firsts = (index * whole // min(count, whole) * stride for index in range(min(count, whole)))
    return torch.tensor([start + tokens[first : first + stride] for first in firsts])


def _encode(tokenizer: Any, document: Document) -> list[int]:
    is_text = isinstance(document, str)
    if not is_text and not tokenizer.chat_template:
        raise ValueError(
            "the file for calibration holds chats, and the model has no chat template; give it texts"
        )
    try:
        text = document if is_text else tokenizer.apply_chat_template(document, tokenize=False)
    except Exception as error:  # a template refuses in its own way
        raise ValueError(f"the model's chat template refuses a chat: {shortened(str(error))}") from error
    tokens: list[int] = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=is_text, verbose=False
    )
    return tokens


@torch.no_grad()
def _written(model: Any, tokenizer: Any, start: list[int], count: int, length: int) -> Tensor:
    """The model continues random tokens, by sampling from its own predictions."""
    if not is_causal(model.config):
        raise ValueError(
            "only a language model can write its own text for calibration; give --calibrate a file"
        )
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(len(tokenizer), model.get_input_embeddings().num_embeddings)
    batches = []
    for seeds in torch.randint(vocabulary, (count, 1), generator=generator).split(_LEAST_WINDOWS):
        written = fresh = torch.cat([torch.tensor(start, dtype=torch.long).expand(len(seeds), -1), seeds], 1)
        cache = None
        while written.shape[1] < length:
            output = model(input_ids=fresh.to(model.device), past_key_values=cache, use_cache=True)
            if (cache := getattr(output, "past_key_values", None)) is None:
                raise ValueError(
                    "this model has no key-value cache to write text with; give --calibrate a file"
                )
            cumulative = output.logits[:, -1, :vocabulary].float().softmax(-1).cumsum(-1).cpu()
            drawn = torch.rand(len(seeds), 1, generator=generator)
            fresh = torch.searchsorted(cumulative, drawn).clamp(max=vocabulary - 1)
            written = torch.cat([written, fresh], 1)
        batches.append(written)
    return torch.cat(batches)
