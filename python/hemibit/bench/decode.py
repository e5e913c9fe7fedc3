"""The `decode` suite: a whole model's tokens a second at batch 1. `hemibit compare` shares its code."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Tensor, nn

from hemibit.bench import shapes, timer
from hemibit.bench.decoder import DecodeMode, choose_mode, make_decoder
from hemibit.bench.machine import DTYPE_NAMES, Progress
from hemibit.nn.linear import Linear
from hemibit.quantize.convert import quantize_
from hemibit.recipes import Recipe

ORIGINAL: Final = "original"
PROMPT_TOKENS: Final = 16
STEPS: Final = 32
ROUNDS: Final = 3


@dataclass(frozen=True)
class Row:
    shape: str
    recipe: str
    dtype: str
    mode: str
    kernel: str
    bytes: int
    step_us: float
    step_spread: float
    tokens_per_s: float
    speedup: float


def run(
    shape: str,
    recipes: Sequence[Recipe],
    dtype: torch.dtype,
    device: torch.device,
    mode: DecodeMode | None,
    progress: Progress,
) -> list[Row]:
    """The original's row, then each recipe's."""
    rows: list[Row] = []
    for recipe in (None, *recipes):
        name = ORIGINAL if recipe is None else recipe.name
        progress(f"{name}: making {shape}")
        model = _build(shape, recipe, dtype, device)
        mode = choose_mode(model, mode)
        progress(f"{name}: decoding ({mode})")
        step, _ = time_decoding(model, random_tokens(model, PROMPT_TOKENS), STEPS, mode)
        rows.append(
            Row(
                shape=shape,
                recipe=name,
                dtype=DTYPE_NAMES[dtype],
                mode=mode,
                kernel=kernels_used(model, 1),
                bytes=shapes.model_bytes(model),
                step_us=step.us,
                step_spread=step.spread,
                tokens_per_s=1e6 / step.us,
                speedup=rows[0].step_us / step.us if rows else 1.0,
            )
        )
        del model
        release_models()
    return rows


def profile(
    shape: str, recipe: Recipe, dtype: torch.dtype, device: torch.device, mode: DecodeMode | None
) -> str:
    """Launches one step for a profiler, and returns the names of its layers' kernels."""
    model = _build(shape, recipe, dtype, device)
    decoder = make_decoder(model, random_tokens(model, PROMPT_TOKENS), STEPS, choose_mode(model, mode))
    decoder.restart()
    timer.profile_launch(decoder.step)
    return kernels_used(model, 1)


def time_decoding(model: Any, prompt: Tensor, steps: int, mode: DecodeMode) -> tuple[timer.Timing, list[int]]:
    """The time of a step, and the tokens that the timed steps produced."""
    decoder = make_decoder(model, prompt, steps, mode)
    return decoder.time_step(ROUNDS), decoder.tokens()


def random_tokens(model: Any, count: int) -> Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings
    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0)).to(model.device)


def kernels_used(model: nn.Module, m: int) -> str:
    """The kernels that the model's quantized layers run for `m` tokens."""
    names = {layer.kernel_for(m) for layer in model.modules() if isinstance(layer, Linear)}
    return ", ".join(sorted(names)) or "PyTorch"


def release_models() -> None:
    """Frees the models that only the compiler's caches or reference cycles still hold."""
    torch.compiler.reset()
    gc.collect()


def _build(shape: str, recipe: Recipe | None, dtype: torch.dtype, device: torch.device) -> Any:
    config = shapes.shape_config(shape)
    shapes.require_room(shape, config, dtype, device)
    model = shapes.random_model(config, dtype, device)
    if recipe is not None:
        quantize_(model, recipe)
    return model
