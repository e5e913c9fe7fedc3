"""What a language model can be given."""

import sys
from typing import Any


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def usable_context(model: Any) -> int:
    """Some models number their positions from 2, and so hold fewer tokens than their config says."""
    return context_length(model) - 2


def check_vocabulary(model: Any, tokens: list[int]) -> None:
    if max(tokens) >= (vocabulary := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"the tokenizer gives token {max(tokens)}, but the model has only {vocabulary}")
