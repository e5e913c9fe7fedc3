"""Inputs for any model that reads text, pictures or both."""

from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.integrations.transformers.limits import usable_context
from hemibit.integrations.transformers.tasks import takes
from hemibit.measure.distance import Inputs
from hemibit.measure.quality import WINDOW, encode

_CAPTION: Final = "Describe the colours and the shapes in this picture."
_PICTURE_SIDE: Final = 224


@dataclass(frozen=True)
class Samples:
    inputs: list[Inputs]
    description: str


def of_text(model: Any, tokenizer: Any, text: str) -> Samples:
    """The text in windows, each with the special tokens that the model expects around it."""
    length = min(WINDOW, tokenizer.model_max_length, usable_context(model))
    tokens, stride = encode(model, tokenizer, text), max(1, length - tokenizer.num_special_tokens_to_add())
    pieces = [tokenizer.decode(tokens[first : first + stride]) for first in range(0, len(tokens), stride)]
    windows = [
        tokenizer(piece, truncation=True, max_length=length, return_tensors="pt").input_ids
        for piece in pieces
    ]
    inputs = [{"input_ids": ids} | _decoder_inputs(model, ids) for ids in windows]
    return Samples(inputs, f"{len(tokens)} tokens of text")


def of_picture(model: Any, processor: Any, tokenizer: Any) -> Samples:
    """A synthetic picture, with a short text if the model reads one."""
    options = {"images": [_picture()], "return_tensors": "pt"}
    if tokenizer is not None and takes(type(model), "input_ids") and hasattr(processor, "tokenizer"):
        options["text"] = [_prompt(processor)]
    inputs = dict(processor(**options))
    if tokenizer is not None:
        inputs |= _decoder_inputs(model, tokenizer(_CAPTION, return_tensors="pt").input_ids)
    return Samples([inputs], "a synthetic picture")


def _decoder_inputs(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """A decoder is given these tokens as its own output so far, so that every model sees the same."""
    if not (model.config.is_encoder_decoder and takes(type(model), "decoder_input_ids")):
        return {}
    start = getattr(model.config, "decoder_start_token_id", None) or 0
    return {"decoder_input_ids": torch.cat([ids.new_full((1, 1), start), ids[:, :-1]], 1)}


def _prompt(processor: Any) -> str:
    if getattr(processor, "chat_template", None):
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _CAPTION}]}
        return str(processor.apply_chat_template([message], add_generation_prompt=True, tokenize=False))
    return f"{getattr(processor, 'boi_token', None) or getattr(processor, 'image_token', '')}{_CAPTION}"


def _picture() -> Any:
    """Patches of colour at several scales, with the coarse ones strongest, as in a photograph."""
    from PIL import Image

    generator = torch.Generator().manual_seed(0)
    layers = (
        torch.randn(1, 3, side, side, generator=generator) / side**0.5 for side in (2, 4, 8, 16, 32, 64)
    )
    field = torch.cat(
        [torch.nn.functional.interpolate(each, _PICTURE_SIDE, mode="bicubic") for each in layers]
    )
    return Image.fromarray(field.sum(0).sigmoid().mul(255).byte().permute(1, 2, 0).numpy())
