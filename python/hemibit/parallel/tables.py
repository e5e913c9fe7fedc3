"""A collection of embedding bags whose tables lie on different ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final, Literal, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from hemibit.checkpoint.mapped_tables import holds_table, stored_table
from hemibit.checkpoint.reader import Checkpoint
from hemibit.nn.collection import EmbeddingBagCollection
from hemibit.nn.embedding import EmbeddingBag
from hemibit.nn.table import QuantizedTable, table_of
from hemibit.parallel.slices import check_mesh, own_slice

SPLIT: Final = "rows"
Place: TypeAlias = int | Literal["rows"]
"""The rank that holds a whole table, or SPLIT."""


class TablewiseParallel(ParallelStyle):
    """Spreads the tables of an hb.EmbeddingBagCollection over the ranks.

    `placement` gives some tables, by name, a rank or "rows". Of the others, a table that is larger than a
    rank's share of all bytes is split by rows, and the rest go whole to the rank that holds the least.
    """

    def __init__(self, placement: Mapping[str, Place] | None = None) -> None:
        super().__init__()
        self.placement = dict(placement or {})

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        check_mesh(device_mesh)
        if type(module) is not EmbeddingBagCollection:
            raise TypeError(
                f"TablewiseParallel takes an hb.EmbeddingBagCollection, got {type(module).__name__}"
            )
        # A bag that is there under two names is one table, and goes by the first.
        bags: dict[str, Any] = dict(module.named_children())
        for name, bag in bags.items():
            if type(bag) is not EmbeddingBag:
                raise TypeError(
                    f"table {name!r} must be a whole hb.EmbeddingBag, got {type(bag).__module__}."
                    f"{type(bag).__name__}; quantize a model before sharding it"
                )
        sizes = {name: bag.weight.nbytes for name, bag in bags.items()}
        places = place_tables(sizes, device_mesh.size(), self.placement)
        for name, bag in bags.items():
            TableShard.shard_(bag, device_mesh, places[name], self.src_data_rank)
        module.__class__ = ParallelEmbeddingBagCollection
        vars(module).update(mesh=device_mesh, placement=places)
        return module


def place_tables(sizes: Mapping[str, int], ranks: int, given: Mapping[str, Place]) -> dict[str, Place]:
    """Where each table goes, given its bytes. Every rank computes the same."""
    for name, place in given.items():
        if name not in sizes:
            raise ValueError(f"the placement names {name!r}, which is no table of the collection")
        if place != SPLIT and not (type(place) is int and 0 <= place < ranks):
            raise ValueError(f"table {name!r} needs a rank below {ranks} or {SPLIT!r}, got {place!r}")
    share = sum(sizes.values()) / ranks
    places: dict[str, Place] = {name: SPLIT for name, size in sizes.items() if size > share}
    places |= given
    loads = [sum(sizes[name] for name in places if places[name] == rank) for rank in range(ranks)]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        if name not in places:
            places[name] = rank = loads.index(min(loads))
            loads[rank] += sizes[name]
    return {name: places[name] for name in sizes}


class TableShard(EmbeddingBag):
    """One rank's rows of a table, which may be all or none. `num_embeddings` counts the whole table's."""

    mesh: DeviceMesh
    own_rows: slice

    @classmethod
    def shard_(cls, bag: Any, mesh: DeviceMesh, place: Place, src_data_rank: int | None) -> None:
        table = bag.weight
        if place == SPLIT:
            own = own_slice(len(table), mesh)
        else:
            own = slice(0, len(table) if place == mesh.get_local_rank() else 0)
        with torch.inference_mode(False):
            rows = table.rows
            if src_data_rank is not None and not rows.is_meta:
                rows = rows.to(mesh.device_type, copy=True)
                dist.broadcast(rows, group=mesh.get_group(), group_src=src_data_rank)
            if own.stop - own.start < len(rows):
                rows = rows[own].clone()  # a view would keep the whole table alive
            if not rows.is_meta:
                rows = rows.to(mesh.device_type)
        bag.__class__ = cls
        bag.mesh, bag.own_rows, bag.num_embeddings = mesh, own, len(table)
        bag.hold_(table_of(rows, table.recipe, table.dtype))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        raise RuntimeError("this is one rank's shard of a table; call its collection")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rows {self.own_rows.start} to {self.own_rows.stop}"

    # The keys say which rows they hold. Otherwise one rank's shard could be taken for another's, or for a
    # tensor that is the same on every rank.
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, self._own(prefix), keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, self._own(prefix), *others)

    def _own(self, prefix: str) -> str:
        return f"{prefix}rows_{self.own_rows.start}_{self.own_rows.stop}."


def read_shards(model: nn.Module, checkpoint: Checkpoint) -> dict[str, QuantizedTable]:
    """This rank's rows of each of the model's sharded tables. A mesh of CPUs maps them."""
    tables = {}
    for name, shard in model.named_modules():
        if isinstance(shard, TableShard):
            if not holds_table(layer := checkpoint.layers[name], shard.recipe):
                raise ValueError(f"table {name!r} must be stored as {shard.recipe.name} to be read in parts")
            mmap = None if shard.mesh.device_type == "cpu" else False
            tables[name] = stored_table(layer, shard.recipe, shard.dtype, mmap=mmap, rows=shard.own_rows)
    return tables


def hold_shards_(model: nn.Module, tables: Mapping[str, QuantizedTable]) -> None:
    for name, table in tables.items():
        shard: Any = model.get_submodule(name)
        shard.hold_(table)


class ParallelEmbeddingBagCollection(EmbeddingBagCollection):
    """Every rank passes the same batch, sums the rows that it holds, and gets the whole result."""

    mesh: DeviceMesh
    placement: dict[str, Place]

    def _pool(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        # Each rank checks the whole batch, so that all of them refuse a bad one and none is left waiting.
        batch, shards = self._checked_batch(indices, offsets, weights), self._bags()
        tables = [shard.weight for shard in shards]
        dtype = self._dtype_of(tables)
        means = [shard.mode == "mean" for shard in shards]
        if weights is not None and any(means):
            label = self._label(means.index(True))
            raise RuntimeError(f"{label}: per-sample weights need the mode sum, got mean")

        indices = indices[: int(offsets[-1])]
        counts = offsets[torch.arange(len(shards) + 1, device=offsets.device) * batch].diff()
        features = torch.repeat_interleave(counts.long())
        limits = [(s.num_embeddings, s.own_rows.start, s.own_rows.stop, _padding_of(s)) for s in shards]
        rows, first, end, padding = torch.tensor(limits, device=indices.device)[features].unbind(1)
        if len(outside := ((indices < 0) | (indices >= rows)).nonzero()):
            at = int(outside[0])
            raise RuntimeError(
                f"{self._label(int(features[at]))}: index {indices[at]} at position {at} is outside a table "
                f"of {rows[at]} rows"
            )

        counted = indices != padding
        own = counted & (indices >= first) & (indices < end)
        own_weights = None if weights is None else weights[: len(own)][own]
        no_means, no_paddings = [False] * len(shards), [-1] * len(shards)
        own_bags = (indices - first)[own], _offsets_among(own, offsets), own_weights
        sums = self._pool_tables(tables, no_means, no_paddings, *own_bags, torch.float32)
        dist.all_reduce(sums, group=self.mesh.get_group())

        if any(means):
            sizes = _offsets_among(counted, offsets).diff().clamp_(min=1).view(len(shards), batch, 1)
            for part, size, mean in zip(sums.split(self.feature_widths, dim=1), sizes, means, strict=True):
                if mean:
                    part.div_(size)
        return sums.to(dtype)


def _padding_of(shard: TableShard) -> int:
    return -1 if shard.padding_idx is None else shard.padding_idx


def _offsets_among(kept: Tensor, offsets: Tensor) -> Tensor:
    """The offsets of the same bags, once only the `kept` indices are left."""
    return F.pad(kept.cumsum(0), (1, 0))[offsets]
