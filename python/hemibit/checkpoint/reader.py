"""An opened checkpoint, whichever tool wrote it. Opening reads headers only."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.checkpoint import files, foreign, manifest
from hemibit.checkpoint.layer import StoredLayer
from hemibit.checkpoint.tensor_files import Header, StoredTensor
from hemibit.nn.serialization import key_of, stored_parts
from hemibit.table_recipes import AnyRecipe

_FLOATS: Final = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    layers: dict[str, StoredLayer]
    tensors: dict[str, StoredTensor]
    """The tensors that do not belong to `layers`."""
    foreign: bool
    """Whether another tool has quantized or pruned it."""
    columns: dict[str, int]
    """K of each layer, if the checkpoint states it. The packed width alone fits several values of K."""
    spare: frozenset[str]
    """The keys of tensors that were copied along though the model had no place for them."""


def open_checkpoint(path: Path) -> Checkpoint:
    """A safetensors file, a shard index, or a model's folder."""
    header = files.read_weights(path)
    config_path = (path if path.is_dir() else path.parent) / files.CONFIG
    # A config.json describes the model's own weight files, and not other files in the same folder.
    own = path.is_dir() or path.name in (files.WEIGHTS, files.INDEX)
    has_config = own and config_path.exists()
    settings = quantization_of(files.read_json(config_path)) if has_config else None
    # An open file cannot change, but several files could be of different versions of the folder.
    opened = {tensor.file for tensor in header.tensors.values()}
    if (has_config or len(opened) > 1) and any(file.is_replaced() for file in opened):
        raise ValueError(f"{path} was replaced while it was being opened; try again")
    if settings:
        return from_header(path, header, settings, config_path)
    text = header.metadata.get(manifest.METHOD)
    # A side file may have been copied along with weights that are dense again.
    has_codes = any(key.endswith((".qweight", ".weight_scale")) for key in header.tensors)
    if has_config and has_codes and not text and (side := foreign.side_settings(config_path.parent)):
        return from_header(path, header, *side)
    return from_header(path, header, text and files.parse_json(text, f"the metadata of {path}"), path)


def quantization_of(config: Mapping[str, Any]) -> Any:
    """A config.json's description of its quantized layers, if it has one."""
    text_config = config.get("text_config")
    nested = text_config.get("quantization_config") if isinstance(text_config, Mapping) else None
    return config.get("quantization_config") or config.get("compression_config") or nested


def from_header(path: Path, header: Header, settings: Any, where: object) -> Checkpoint:
    """Interprets a header's tensors by the quantization `settings`. `where` names those in errors."""
    columns, spare, is_foreign = {}, [], False
    tensors: Mapping[str, StoredTensor] = header.tensors
    if not settings:
        layers: list[StoredLayer] = []
    elif not isinstance(settings, Mapping):
        raise ValueError(f"{where} must describe its quantization as a JSON object")
    elif settings.get("quant_method") == manifest.METHOD:
        recipes = manifest.recipes_in(settings, where)
        layers = [own_layer(name, recipe, tensors) for name, recipe in recipes.items()]
        if not isinstance(columns := settings.get("columns", {}), dict):
            raise ValueError(f"{where} must give 'columns' as a number for each layer")
        if not isinstance(spare := settings.get("spare", []), list) or any(type(k) is not str for k in spare):
            raise ValueError(f"{where} must give 'spare' as a list of tensors' names")
    else:
        layers, tensors = foreign.read(settings, tensors, where)
        is_foreign = True
        # AutoGPTQ gave every layer a bias, which is zero where the model has none.
        spare = [key_of(each.name, "bias") for each in layers if "qweight" in each.parts]
    taken = {part.name for layer in layers for part in layer.parts.values()}
    others = {name: tensor for name, tensor in tensors.items() if name not in taken}
    return Checkpoint(
        path, {layer.name: layer for layer in layers}, others, is_foreign, columns, frozenset(spare)
    )


def own_layer(name: str, recipe: AnyRecipe, tensors: Mapping[str, StoredTensor]) -> StoredLayer:
    """A layer in hemibit's format. Its parts have the shapes of a state_dict's entries, and can be sliced."""
    parts = {
        key: tensors[full] for key in stored_parts(recipe, (0, 0)) if (full := key_of(name, key)) in tensors
    }
    return StoredLayer(
        name,
        parts,
        recipe=recipe,
        holds=recipe,
        read=lambda: {key: part.read() for key, part in parts.items()},
        outline={key: part.meta() for key, part in parts.items()},
        rounded_as=recipe.name,
    )


def is_only_for_training(key: str) -> bool:
    """Whether this parameter stands in for masked inputs while pretraining. Many checkpoints leave it out."""
    return key.rpartition(".")[2] in ("masked_spec_embed", "mask_token")


def check_tensor(stored: StoredTensor, expected: Tensor, any_shape: bool = False) -> None:
    """Refuses a tensor that cannot stand for the model's. Ordinary float types stand for each other."""
    fits = stored.dtype == expected.dtype or (stored.dtype in _FLOATS and expected.dtype in _FLOATS)
    if not fits or not (any_shape or stored.shape == expected.shape):
        raise ValueError(
            f"{stored.path} holds {stored.name} as {stored.dtype} {list(stored.shape)}, "
            f"but the model needs {expected.dtype} {list(expected.shape)}"
        )
