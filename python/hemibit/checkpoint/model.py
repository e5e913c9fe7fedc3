"""Saving and loading any nn.Module, a layer at a time."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import torch
from torch import Tensor, nn

from hemibit import _atomic
from hemibit._text import some_of
from hemibit.checkpoint import manifest, tensor_files
from hemibit.checkpoint.foreign.bitmask import Bitmasked
from hemibit.checkpoint.layer import weight_shape
from hemibit.checkpoint.mapped_tables import holds_table, stored_table
from hemibit.checkpoint.reader import (
    Checkpoint,
    check_tensor,
    is_only_for_training,
    open_checkpoint,
    own_layer,
)
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.module import QuantizedModule
from hemibit.nn.serialization import entries_of, key_of, keyed, outline
from hemibit.nn.table import QuantizedTable, stored_recipe
from hemibit.ops.native import check_device
from hemibit.quantize.choice import choose
from hemibit.quantize.convert import install_, prepare_, recipes_of
from hemibit.table_recipes import AnyRecipe, IntRows

_BATCH_BYTES: Final = 64 << 20


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the model's state and its layers' recipes as one safetensors file.

    An existing file is replaced only by a complete one.
    """
    others = dense_state(model)
    recipes = recipes_of(model)
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in recipes}
    codes = {key_of(name, "weight"): layer.weight.codes for name, layer in layers.items()}
    if sharded := [name for name, layer in layers.items() if hasattr(layer, "mesh")]:
        raise ValueError(
            f"cannot save {sharded[0]}, which is one rank's shard; save a model before sharding it"
        )
    for key, tensor in (others | codes).items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"cannot save {key}: safetensors holds only plain tensors")
        if type(tensor) not in (Tensor, nn.Parameter):
            raise ValueError(
                f"cannot save {key}, which is a {type(tensor).__name__}; save a model before sharding it"
            )
        if tensor.is_meta:
            raise ValueError(f"cannot save {key}: it is on the meta device and has no values")
    others = {keys[0]: others[keys[0]] for keys in tied_groups(others)}
    layout = dict(others)
    for name, layer in layers.items():
        layout |= keyed(name, outline(recipes[name], weight_shape(layer)))
    columns = {name: weight_shape(layer)[1] for name, layer in layers.items()}
    metadata = manifest.metadata(manifest.describe(recipes) | {"columns": columns})
    with (
        _atomic.new_file(Path(path).expanduser()) as draft,
        tensor_files.writing(draft, layout, metadata) as out,
    ):
        for key, tensor in others.items():
            out.write(key, tensor)
        for name, layer in layers.items():
            for key, tensor in keyed(name, entries_of(layer.weight)).items():
                out.write(key, tensor)


def load_(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    requantize: bool = False,
    mmap: bool | None = None,
) -> None:
    """Loads a checkpoint's file or folder, and quantizes the layers that are quantized there.

    Layers that are quantized already keep their recipe and their storage. Tensors keep their dtype and
    device, but those on the meta device go to `device`. `requantize` allows weights that a recipe cannot hold
    exactly, such as int4 for an fp6 layer, to be rounded again. If anything is refused, nothing changes.

    On a CPU, a table that has no storage of its own yet is mapped from the file if that is safe from other
    writers. `mmap` makes it always or never so.
    """
    checkpoint, recipes = match(model, open_checkpoint(Path(path).expanduser()), requantize)
    check_device("a model", torch.empty(0, device=device).device)

    def entries(name: str) -> dict[str, Tensor]:
        shape = weight_shape(model.get_submodule(name))
        return checkpoint.layers[name].entries(shape, recipes[name])[0]

    mapped = (
        _mapped_tables(model, checkpoint, recipes, torch.device(device), mmap) if mmap is not False else {}
    )
    copied = [name for name in recipes if name not in mapped]
    for name in copied:
        entries(name)  # reads the values, to refuse damage that the headers do not show
    for stored in checkpoint.tensors.values():
        if isinstance(stored, Bitmasked):
            stored.read()
    install_(model, mapped)
    prepare_missing_(model, recipes)
    materialize_(model, device)
    for name in copied:
        model.get_submodule(name).load_state_dict(entries(name), strict=False)
    for batch in _batches(checkpoint.tensors):
        model.load_state_dict({key: stored.read() for key, stored in batch.items()}, strict=False)


def _mapped_tables(
    model: nn.Module,
    checkpoint: Checkpoint,
    recipes: Mapping[str, AnyRecipe],
    device: torch.device,
    mmap: bool | None,
) -> dict[str, QuantizedTable]:
    """The tables that will be on a CPU, and have no storage to keep."""
    tables = {}
    for name, recipe in recipes.items():
        layer, weight = checkpoint.layers[name], model.get_submodule(name).weight
        if not (isinstance(recipe, IntRows) and isinstance(weight, Tensor) and holds_table(layer, recipe)):
            continue
        if (
            device.type == "cpu"
            if weight.is_meta
            else weight.is_cpu and not isinstance(weight, QuantizedTable)
        ):
            tables[name] = stored_table(layer, recipe, weight.dtype, mmap=mmap)
    return tables


def _marked_tables(model: nn.Module, tensors: Mapping[str, StoredTensor]) -> dict[str, AnyRecipe]:
    """The recipes of the model's tables, where a file records them as `hemibit table` does."""
    names = [name for name, each in model.named_modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    keys = {name: key_of(name, "weight_format") for name in names}
    return {name: stored_recipe(key, tensors[key].read()) for name, key in keys.items() if key in tensors}


def match(
    model: nn.Module, checkpoint: Checkpoint, requantize: bool = False
) -> tuple[Checkpoint, dict[str, AnyRecipe]]:
    """The checkpoint as this model sees it, and the recipes that its layers will have.

    Refuses one whose names, shapes or dtypes are not the model's. Reads no weight and changes nothing.
    """
    expected = dense_state(model)
    present = recipes_of(model)
    # A file that was written from a state_dict has no manifest, but the model knows its own recipes.
    known = _marked_tables(model, checkpoint.tensors) | present
    bare = [
        own_layer(name, r, checkpoint.tensors) for name, r in known.items() if name not in checkpoint.layers
    ]
    taken = {part.name for layer in bare for part in layer.parts.values()}
    taken |= checkpoint.spare - expected.keys()
    tensors = {key: stored for key, stored in checkpoint.tensors.items() if key not in taken}
    layers = checkpoint.layers | {layer.name: layer for layer in bare}
    recipes = {name: layer.recipe for name, layer in layers.items()} | present
    try:
        choose(model, {name: recipe for name, recipe in recipes.items() if name not in present})
        for name, layer in layers.items():
            shape = weight_shape(model.get_submodule(name))
            if (columns := checkpoint.columns.get(name, shape[1])) != shape[1]:
                raise ValueError(
                    f"layer {name!r} takes {shape[1]} inputs, but the stored one takes {columns}"
                )
            layer.check(shape, recipes[name], requantize)
    except (ValueError, AttributeError) as error:  # a pattern is no layer's name
        raise ValueError(f"cannot load {checkpoint.path}: {error}") from None

    replaced = {key_of(name, "weight") for name in layers}
    groups = tied_groups(expected)
    absent = (keys[0] for keys in groups if not any(key in tensors or key in replaced for key in keys))
    if missing := [key for key in absent if not is_only_for_training(key)]:
        raise ValueError(f"{checkpoint.path} lacks {some_of(missing)}")
    if unexpected := [key for key in tensors if key not in expected or key in replaced]:
        raise ValueError(f"{checkpoint.path} holds {some_of(unexpected)}, which the model has no place for")
    for key, stored in tensors.items():
        check_tensor(stored, expected[key])
    if unsaved := [key for key, buffer in model.named_buffers() if buffer.is_meta and key not in expected]:
        raise ValueError(
            f"no checkpoint holds the model's buffer {unsaved[0]}, which is on the meta device; give it its "
            "values first, or load a transformers model with from_pretrained"
        )
    return replace(checkpoint, layers=layers, tensors=tensors), recipes


def prepare_missing_(model: nn.Module, recipes: Mapping[str, AnyRecipe]) -> None:
    """Makes quantized layers, yet to be loaded, of those named that are still dense."""
    present = recipes_of(model)
    prepare_(model, {name: recipe for name, recipe in recipes.items() if name not in present})


def dense_state(model: nn.Module) -> dict[str, Tensor]:
    """The live tensors of the state_dict, without the quantized weights."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    quantized = {id(layer.weight) for layer in model.modules() if isinstance(layer, QuantizedModule)}
    return {key: t for key, t in model.state_dict(keep_vars=True).items() if id(t) not in quantized}


def tied_groups(state: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups the keys that name the same tensor. A checkpoint needs one key of each group."""
    groups: dict[int, list[str]] = {}
    for key, tensor in state.items():
        groups.setdefault(id(tensor), []).append(key)
    return list(groups.values())


def materialize_(model: nn.Module, device: torch.device | str) -> None:
    """Gives memory to the tensors that are on the meta device. Unlike `to_empty`, it keeps their ties."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        if isinstance(module, QuantizedModule):
            module._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t, recurse=False)
            continue
        own = (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        )
        for key, tensor in own:
            if tensor.is_meta and tensor not in made:
                empty = torch.empty_like(tensor, device=device)
                is_parameter = isinstance(tensor, nn.Parameter)
                made[tensor] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
            if tensor.is_meta:
                setattr(module, key, made[tensor])


def _batches(tensors: Mapping[str, StoredTensor]) -> Iterator[dict[str, StoredTensor]]:
    """Batches whole modules' tensors, because each call of `load_state_dict` walks the whole model."""
    modules: dict[str, dict[str, StoredTensor]] = {}
    for key, stored in tensors.items():
        modules.setdefault(key.rpartition(".")[0], {})[key] = stored
    batch: dict[str, StoredTensor] = {}
    size = 0
    for own in modules.values():
        batch |= own
        size += sum(stored.nbytes for stored in own.values())
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    yield batch
