"""What kind of model a config describes, and so how it can be run."""

import inspect
from typing import Any

from hemibit.integrations.transformers.config import saved_class


def is_causal(config: Any) -> bool:
    """Whether AutoModelForCausalLM makes a model of it that predicts the next token."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    kind = saved_class(config)
    if kind is not None and kind.can_generate():
        return True
    # A decoder that was saved without its head has one all the same if that is tied to the embeddings.
    has_head = kind is None or (
        kind.__name__.endswith("Model") and getattr(config, "tie_word_embeddings", False)
    )
    return has_head and (
        type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)
    )


def is_vision_language(config: Any) -> bool:
    """Whether it is a language model that can be shown pictures too."""
    kind = saved_class(config)
    return (
        kind is not None
        and kind.can_generate()
        and not config.is_encoder_decoder
        and kind.main_input_name == "input_ids"
        and takes(kind, "pixel_values")
        and takes(kind, "past_key_values")
    )


def takes(kind: Any, argument: str) -> bool:
    """Whether a model of this class has an input of this name."""
    return argument in inspect.signature(kind.forward).parameters
