"""The calibration data that a caller gives, as calls of the model."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor, nn

Calibration: TypeAlias = Tensor | Mapping[str, Any] | Iterable[Tensor | Mapping[str, Any] | Sequence[Tensor]]
"""Batches, or one. Each is the model's input, such as token ids, or its keyword or positional arguments."""

MAX_BATCHES: Final = 1024
"""Each batch has a thread."""


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run(self, model: Any, device: torch.device) -> None:
        def placed(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        # The key-value cache of a transformers model would hold every block's keys for every batch.
        uncached = {"use_cache": False} if getattr(getattr(model, "config", None), "use_cache", False) else {}
        model(
            *map(placed, self.args), **uncached | {key: placed(value) for key, value in self.kwargs.items()}
        )

    def without_padding(self, x: Tensor) -> Tensor:
        mask = self.kwargs.get("attention_mask")
        is_masked = isinstance(mask, Tensor) and mask.ndim == 2 and x.shape[:-1] == mask.shape
        return x[mask.to(x.device, torch.bool)] if isinstance(mask, Tensor) and is_masked else x


def as_batches(calibration: Calibration) -> list[Batch]:
    if isinstance(calibration, str | bytes | nn.Module) or not isinstance(calibration, Iterable):
        raise _not_a_batch(calibration)
    given = [calibration] if isinstance(calibration, Tensor | Mapping) else calibration
    batches = list(map(_as_batch, itertools.islice(given, MAX_BATCHES + 1)))
    if not 0 < len(batches) <= MAX_BATCHES:
        found = "more; pass fewer and larger ones" if batches else "none"
        raise ValueError(f"calibration takes 1 to {MAX_BATCHES} batches, got {found}")
    return batches


def _as_batch(batch: object) -> Batch:
    if isinstance(batch, Tensor):
        return Batch((batch,), {})
    if isinstance(batch, Mapping):
        return Batch((), dict(batch))
    if isinstance(batch, tuple | list) and any(isinstance(each, Tensor) for each in batch):
        return Batch(tuple(batch), {})
    raise _not_a_batch(batch)


def _not_a_batch(found: object) -> TypeError:
    return TypeError(
        "calibration takes batches of the model's inputs, such as token ids [B, T] or its keyword arguments, "
        f"got {type(found).__name__}"
    )
