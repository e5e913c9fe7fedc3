"""Language models of well-known shapes with random weights, for measuring speed without a download."""

from typing import Any, Final

import torch

from hemibit.measure.machine import require_memory
from hemibit.quantize.convert import model_bytes as model_bytes

_FIELDS: Final = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES: Final = {
    "tiny": ("llama", 2, 256, 768, 4, 2, 1024, False),
    "llama-3.2-1b": ("llama", 16, 2048, 8192, 32, 8, 128256, True),
    "llama-3.2-3b": ("llama", 28, 3072, 8192, 24, 8, 128256, True),
    "qwen2.5-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064, False),
    "llama-3-8b": ("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "qwen2.5-32b": ("qwen2", 64, 5120, 27648, 40, 8, 152064, False),
}
_CONTEXT: Final = 8192


def as_shape(name: str) -> str:
    if name not in SHAPES:
        raise ValueError(f"unknown shape {name!r}; expected one of {', '.join(SHAPES)}")
    return name


def default_dtype(device: torch.device) -> torch.dtype:
    """bf16, except on a processor on which PyTorch would emulate it."""
    native = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def shape_fields(name: str) -> dict[str, Any]:
    return dict(zip(_FIELDS, SHAPES[as_shape(name)], strict=True))


def shape_config(name: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**shape_fields(name), max_position_embeddings=_CONTEXT)


def random_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The model, its weights drawn on the device itself and the same on every call."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()


def require_room(name: str, config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Refuses a model that would not fit with a tenth to spare for converting and running it."""
    weights = model_bytes(random_model(config, dtype, torch.device("meta")))
    require_memory(name, weights + weights // 10, device)
