"""What makes safetensors files a hemibit checkpoint: a versioned list of recipes."""

import json
from collections.abc import Mapping
from typing import Any, Final

from hemibit.quantize.convert import METHOD as METHOD
from hemibit.recipes import SixBit
from hemibit.table_recipes import AnyRecipe, as_any_recipe

VERSION: Final = 1
_SHARD: Final = {"quant_method": METHOD, "version": VERSION, "shard": True}


def describe(recipes: Mapping[str, AnyRecipe]) -> dict[str, Any]:
    """The manifest, which is also a config.json's `quantization_config`."""
    layers = {name: recipe.name for name, recipe in recipes.items()}
    return {"quant_method": METHOD, "version": VERSION, "layers": layers}


def metadata(manifest: Mapping[str, Any]) -> dict[str, str]:
    """The manifest as a file's metadata. transformers looks for `format`."""
    return {"format": "pt", METHOD: json.dumps(manifest, separators=(",", ":"))}


def for_shards(whole: Mapping[str, str]) -> dict[str, str]:
    """The metadata of each shard, given that of a single file.

    A mark stands in for the manifest, so that a shard's codes are never read as a dense model's weights.
    """
    return metadata(_SHARD) if METHOD in whole else dict(whole)


def with_manifest(index: Mapping[str, Any], whole: Mapping[str, str]) -> dict[str, Any]:
    """A shard index that holds the manifest, given the metadata of a single file."""
    own = {METHOD: whole[METHOD]} if METHOD in whole else {}
    return {**index, "metadata": index["metadata"] | own}


def recipes_in(manifest: object, where: object) -> dict[str, AnyRecipe]:
    """Each quantized layer's recipe, or a ValueError that names `where` the manifest came from."""
    version = manifest.get("version") if isinstance(manifest, Mapping) else None
    if not isinstance(manifest, Mapping) or type(version) is not int or version < 1:
        raise ValueError(f"{where} must give hemibit's format version as a whole number, got {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{where} has format version {version}, and this hemibit reads up to {VERSION}; upgrade hemibit"
        )
    if manifest.get("shard"):
        raise ValueError(
            f"{where} holds shards of a hemibit checkpoint without their recipes, which are in the "
            "config.json and the index that were written with them; open the whole folder"
        )
    if not isinstance(layers := manifest.get("layers"), Mapping):
        raise ValueError(f"{where} must give 'layers', a recipe for each quantized layer")
    recipes = {}
    for name, recipe in layers.items():
        try:
            recipes[name] = as_any_recipe(recipe)
            if isinstance(recipes[name], SixBit):
                raise ValueError("a stored layer is e2m3 or fp6, which 6bit does not tell apart")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}, layer {name!r}: {error}") from None
    return recipes
