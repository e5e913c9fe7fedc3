"""Joins transformers when its models are first imported, be that before or after hemibit.

Importing it here would add seconds to every `import hemibit`.
"""

import functools
import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final

from hemibit.quantize.convert import METHOD, dequantize_, recipes_of

_MODELS: Final = "transformers.modeling_utils"


def install() -> None:
    if _MODELS in sys.modules:
        _join(sys.modules[_MODELS])
    else:
        sys.meta_path.insert(0, _Watcher())


def integration() -> ModuleType:
    """`hemibit.integrations.transformers.quantizer`, which registers itself as it is imported."""
    try:
        return importlib.import_module("hemibit.integrations.transformers.quantizer")
    except ImportError as error:
        raise ImportError(
            f"this needs transformers ({error}); install it with pip install 'transformers>=5.17'"
        ) from error


def _join(models: Any) -> None:
    save_pretrained, dequantize = models.PreTrainedModel.save_pretrained, models.PreTrainedModel.dequantize

    # transformers asks a quantizer only about models that it quantized itself. Those converted afterwards
    # would be saved without their recipes, and their codes would load as unscaled weights.
    @functools.wraps(save_pretrained)
    def save_with_recipes(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not recipes_of(model) and vars(model).get("quantization_method") != METHOD:
            return save_pretrained(model, *args, **kwargs)
        return integration().save_quantized(save_pretrained, model, *args, **kwargs)

    @functools.wraps(dequantize)
    def dequantize_ours(model: Any, dtype: Any = None) -> Any:
        if not recipes_of(model):
            return dequantize(model, dtype)
        dequantize_(model, dtype)
        return model

    models.PreTrainedModel.save_pretrained = save_with_recipes
    models.PreTrainedModel.dequantize = dequantize_ours
    # A transformers that is too old must go on working. It refuses a hemibit checkpoint by its shapes.
    with suppress(ImportError):
        integration()


class _Watcher:
    """An import finder that leaves the finding to the others, and joins once the module has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODELS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Watcher))
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if spec is not None:
            spec.loader = _JoiningLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _JoiningLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _join(module)
