"""Calibrating a model from its checkpoint. The results wait on disk until they are written."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from hemibit._text import Progress
from hemibit.integrations.transformers.skeleton import Placement, Skeleton
from hemibit.integrations.transformers.streaming import streaming_model
from hemibit.quantize.calibration import Rounded, calibrate
from hemibit.quantize.calibration.batches import Calibration, as_batches
from hemibit.recipes import Recipe


@dataclass(frozen=True)
class Request:
    batches: Callable[[Any], Calibration]
    """Is given the model on the meta device."""
    device: torch.device
    progress: Callable[[], AbstractContextManager[Progress]]


class Results:
    def __init__(self, folder: Path) -> None:
        self.nearest: dict[str, str] = {}
        """The reason for each layer that must be rounded to nearest."""
        self._folder = folder
        self._kept: dict[str, tuple[Path, float]] = {}

    def keep(self, name: str, _: Recipe, rounded: Rounded) -> None:
        path = self._folder / str(len(self._kept))
        save_file({str(index): each.cpu().contiguous() for index, each in enumerate(rounded[0])}, path)
        self._kept[name] = path, rounded[1]

    def get(self, name: str) -> Rounded | None:
        if name not in self._kept or name in self.nearest:
            return None
        path, error = self._kept[name]
        tensors = load_file(path)
        return tuple(tensors[key] for key in sorted(tensors)), error


@contextmanager
def calibrated(
    request: Request,
    skeleton: Skeleton,
    placement: Placement,
    recipes: Mapping[str, Recipe],
    weight_of: Callable[[str], Tensor],
    scratch: Path,
) -> Iterator[Results]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        results = Results(Path(folder))
        with request.progress() as progress:
            progress("preparing the text for calibration")
            batches = as_batches(request.batches(skeleton.model))
            results.nearest = calibrate(
                streaming_model(skeleton, placement, request.device),
                {name: [recipe] for name, recipe in recipes.items()},
                batches,
                results.keep,
                progress,
                request.device,
                lambda name: weight_of(name).to(request.device),
            )
        yield results
