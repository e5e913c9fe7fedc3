"""The `decode` suite: a whole model's tokens a second at batch 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hemibit.measure import shapes, timer
from hemibit.measure.decoding import (
    PROMPT_TOKENS,
    STEPS,
    DecodeMode,
    choose_mode,
    kernels_used,
    make_decoder,
    random_tokens,
    release_models,
    time_decoding,
)
from hemibit.measure.machine import DTYPE_NAMES, Progress
from hemibit.planning.plan import ORIGINAL
from hemibit.quantize.convert import quantize_
from hemibit.recipes import Recipe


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


def _build(shape: str, recipe: Recipe | None, dtype: torch.dtype, device: torch.device) -> Any:
    config = shapes.shape_config(shape)
    shapes.require_room(shape, config, dtype, device)
    model = shapes.random_model(config, dtype, device)
    if recipe is not None:
        quantize_(model, recipe)
    return model
