"""How vLLM merges stored layers into one, and splits that over its ranks."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeAlias

from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hemibit.integrations.vllm.assembly import Cut
from hemibit.quantize.roles import MERGED

ShardId: TypeAlias = str | int | tuple[int, ...] | None
"""vLLM's word for the parts of a merged layer that a stored tensor holds. None stands for all."""

_KNOWN: Final = (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    ParallelLMHead,
)


def stored_names(prefix: str, merged: Mapping[str, Sequence[str]]) -> list[str]:
    """The layers that the engine's layer may be merged from, given the model's own list of merges."""
    parent, dot, leaf = prefix.rpartition(".")
    return [f"{parent}{dot}{name}" for name in merged.get(leaf) or MERGED.get(leaf) or [leaf]]


def is_known(layer: Any) -> bool:
    """Whether the layer is split as this module says. A few models have classes with rules of their own."""
    is_padded = isinstance(layer, MergedColumnParallelLinear) and getattr(layer, "padding_size", 0) > 0
    return not is_padded and any(type(layer).weight_loader is kind.weight_loader for kind in _KNOWN)


def row_cuts(layer: Any, sizes: Sequence[int]) -> list[Cut]:
    """The stored rows that each part takes, given their number on this rank."""
    if isinstance(layer, ParallelLMHead):
        return [Cut(layer.org_vocab_size, layer.shard_indices.org_vocab_start_index, sizes[0])]
    if not isinstance(layer, ColumnParallelLinear):
        return [Cut(size, 0, size) for size in sizes]
    # With more ranks than key-value heads, neighbouring ranks hold the same head.
    kv_copies = layer.num_kv_head_replicas if isinstance(layer, QKVParallelLinear) else 1
    copies = [1, *[kv_copies] * (len(sizes) - 1)]
    return [
        Cut(size * layer.tp_size // count, layer.tp_rank // count * size, size)
        for size, count in zip(sizes, copies, strict=True)
    ]


def column_cut(layer: Any, whole: int, size: int) -> Cut:
    return Cut(whole, 0 if size == whole else layer.tp_rank * size, size)


def parts_in(shard_id: ShardId, count: int) -> Sequence[int]:
    """The indices of the parts that a tensor holds, in a layer of `count` parts."""
    if shard_id is None:
        return range(count)
    if isinstance(shard_id, str):
        return ["qkv".index(shard_id)]
    return [shard_id] if isinstance(shard_id, int) else shard_id
