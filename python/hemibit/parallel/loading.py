"""Loading a checkpoint into a sharded model, each rank reading only its slice."""

import copy
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from hemibit.checkpoint.layer import StoredLayer, checked_portable, weight_shape
from hemibit.checkpoint.model import dense_state, match, materialize_, prepare_missing_, tied_groups
from hemibit.checkpoint.reader import Checkpoint, open_checkpoint
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import key_of
from hemibit.parallel.layers import ParallelLinear
from hemibit.parallel.slices import check_mesh, from_slice, own_slice
from hemibit.parallel.tables import hold_shards_, read_shards
from hemibit.table_recipes import AnyRecipe

Styles: TypeAlias = ParallelStyle | dict[str, ParallelStyle]


def load_(
    model: nn.Module,
    path: str | os.PathLike[str],
    mesh: DeviceMesh,
    styles: Styles,
    *,
    requantize: bool = False,
) -> None:
    """`hb.load_` and `parallelize_module(model, mesh, styles)` in one, for a model on the meta device.

    Every rank of the mesh calls it. If any rank refuses anything, all of them raise and no model is changed.
    """
    check_mesh(mesh)
    with _together(mesh):
        if any(isinstance(layer, ParallelLinear) for layer in model.modules()):
            raise ValueError("the model is sharded already; pass the whole one, on the meta device")
        checkpoint, recipes = match(model, open_checkpoint(Path(path).expanduser()), requantize)
        rehearsal = copy.deepcopy(model)
        _shard(rehearsal, recipes, mesh, styles)
        wanted = rehearsal.state_dict()
        slices = _read_dense(model, checkpoint, wanted)
        tables = read_shards(rehearsal, checkpoint)
        for name, recipe in recipes.items():
            if name in tables:
                continue
            whole, own = (weight_shape(each.get_submodule(name)) for each in (model, rehearsal))
            sources = _sources(checkpoint.layers[name], whole, recipe)
            entries = {key: _read(source, wanted[key_of(name, key)]) for key, source in sources.items()}
            checked_portable(name, entries, recipe, own)
            slices[name] |= entries

    _shard(model, recipes, mesh, styles)
    hold_shards_(model, tables)
    materialize_(model, mesh.device_type)
    while slices:
        name, entries = slices.popitem()
        state = {key: _like(local, wanted[key_of(name, key)]) for key, local in entries.items()}
        model.get_submodule(name).load_state_dict(state, strict=False)
    model.to(mesh.device_type)  # what was never on the meta device, such as a rotary embedding's table


@contextmanager
def _together(mesh: DeviceMesh) -> Iterator[None]:
    """Raises on every rank if the block raises on any, so that none is left waiting for the others."""
    refusals: list[str | None] = [None] * mesh.size()
    try:
        yield
    except Exception as error:
        dist.all_gather_object(refusals, str(error), mesh.get_group())
        raise
    dist.all_gather_object(refusals, None, mesh.get_group())
    for rank, refusal in enumerate(refusals):
        if refusal is not None:
            raise ValueError(f"on rank {rank} of the mesh: {refusal}")


def _shard(model: nn.Module, recipes: Mapping[str, AnyRecipe], mesh: DeviceMesh, styles: Styles) -> None:
    prepare_missing_(model, recipes)
    parallelize_module(model, mesh, styles, src_data_rank=None)


def _read_dense(
    model: nn.Module, checkpoint: Checkpoint, wanted: Mapping[str, Tensor]
) -> dict[str, dict[str, Tensor]]:
    """This rank's part of all that is not a quantized weight, by module."""
    slices: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for keys in tied_groups(dense_state(model)):
        # Only one of a tied group is stored, and a style unties what it shards.
        if stored := [checkpoint.tensors[key] for key in keys if key in checkpoint.tensors]:
            for key in keys:
                name, _, own_key = key.rpartition(".")
                slices[name][own_key] = _read(stored[0], wanted[key])
    return slices


def _sources(
    layer: StoredLayer, shape: tuple[int, ...], recipe: AnyRecipe
) -> Mapping[str, StoredTensor | Tensor]:
    """The layer's entries: in their file if they lie there as they are, and otherwise converted whole."""
    if layer.is_stored_as(recipe):
        parts = {key: layer.parts[key] for key in layer.outline if key in layer.parts}
        if all(key in parts and math.prod(parts[key].shape) == t.numel() for key, t in layer.outline.items()):
            return parts
    return layer.entries(shape, recipe)[0]


def _read(source: StoredTensor | Tensor, wanted: Tensor) -> Tensor:
    """This rank's part of a tensor, on the CPU."""
    index = [slice(None)] * max(2, wanted.ndim)
    if isinstance(wanted, DTensor) and isinstance(placement := wanted.placements[0], Shard):
        index[placement.dim] = own_slice(wanted.shape[placement.dim], wanted.device_mesh)
    if isinstance(source, StoredTensor):
        source, index[:2] = source.read(*index[:2]), [slice(None)] * 2
    shape = (wanted.to_local() if isinstance(wanted, DTensor) else wanted).shape
    return source[tuple(index[: source.ndim])].reshape(shape).clone()  # scales may be stored as [N, 1]


def _like(local: Tensor, wanted: Tensor) -> Tensor:
    if not isinstance(wanted, DTensor):
        return local
    return from_slice(local, wanted.device_mesh, wanted.placements[0], wanted.shape)
