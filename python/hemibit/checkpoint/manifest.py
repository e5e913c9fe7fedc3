"""What makes safetensors files a hemibit checkpoint: a versioned list of recipes, and a guard."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from torch import Tensor

from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import key_of
from hemibit.table_recipes import AnyRecipe, as_any_recipe

VERSION: Final = 1
METHOD: Final = "hemibit"
"""The `quant_method` in a config.json, and the key in a file's metadata."""


def describe(recipes: Mapping[str, AnyRecipe]) -> dict[str, Any]:
    """The manifest, which is also a config.json's `quantization_config`."""
    layers = {name: recipe.name for name, recipe in recipes.items()}
    return {"quant_method": METHOD, "version": VERSION, "layers": layers}


def metadata(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The manifest as a file's metadata. transformers looks for `format`."""
    return {"format": "pt", METHOD: json.dumps(manifest, separators=(",", ":"))}


def recipes_in(manifest: object, where: object) -> dict[str, AnyRecipe]:
    """Each quantized layer's recipe, or a ValueError that names `where` the manifest came from."""
    version = manifest.get("version") if isinstance(manifest, Mapping) else None
    if not isinstance(manifest, Mapping) or type(version) is not int or version < 1:
        raise ValueError(f"{where} must give hemibit's format version as a whole number, got {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{where} has format version {version}, and this hemibit reads up to {VERSION}; upgrade hemibit"
        )
    if not isinstance(layers := manifest.get("layers"), Mapping):
        raise ValueError(f"{where} must give 'layers', a recipe for each quantized layer")
    recipes = {}
    for name, recipe in layers.items():
        try:
            recipes[name] = as_any_recipe(recipe)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}, layer {name!r}: {error}") from None
    return recipes


def guard(codes: Tensor, shape: Sequence[int]) -> Tensor:
    """A layer's `weight` as it is stored.

    A loader that does not know hemibit would take codes of the dense weight's `shape` for its values. A third
    dimension of size 1 makes it fail, as the narrower codes do.
    """
    return codes[..., None] if codes.shape == tuple(shape) else codes


def keyed(name: str, entries: Mapping[str, Tensor], shape: Sequence[int]) -> dict[str, Tensor]:
    """The entries of the [N, K] layer `name`, as they are stored and under their full keys."""
    stored = {**entries, "weight": guard(entries["weight"], shape)}
    return {key_of(name, key): tensor for key, tensor in stored.items()}


def unguard(codes: StoredTensor) -> StoredTensor:
    return replace(codes, shape=codes.shape[:2]) if codes.shape[2:] == (1,) else codes
