"""Many embedding bags that are pooled in one call."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from hemibit._text import some_of
from hemibit.nn.table import QuantizedTable
from hemibit.nn.tracing import TracedWhole
from hemibit.ops import table_ops

_embedding_bags: Final = table_ops.entry_points("embedding_bags")


class EmbeddingBagCollection(TracedWhole):
    """Pools a batch of bags for each of several features, and joins the results: [B, the sum of the widths].

    `bags` are modules by name, or in a list. They become its children as they are, so they share their memory
    with it. `features` gives the name or the position of each feature's table; by default each table has one.
    While any bag is not quantized, as in training, the bags are called one by one.
    """

    def __init__(
        self,
        bags: Mapping[str, nn.EmbeddingBag] | Iterable[nn.EmbeddingBag],
        features: Sequence[str | int] | None = None,
    ) -> None:
        super().__init__()
        named = bags.items() if isinstance(bags, Mapping | nn.ModuleDict) else enumerate(bags)
        for name, bag in named:
            if not isinstance(bag, nn.EmbeddingBag):
                raise TypeError(f"table {name!r} must be an EmbeddingBag, got {type(bag).__name__}")
            self.add_module(str(name), bag)
        self._features = tuple(map(self._name_of, self._modules if features is None else features))
        if not self._features:
            raise ValueError("a collection needs at least one table and one feature")

    @property
    def feature_tables(self) -> tuple[str, ...]:
        """The name of each feature's table."""
        return self._features

    @property
    def feature_widths(self) -> list[int]:
        """The columns of each feature in the result, as `split` takes them."""
        return [bag.weight.shape[1] for bag in self._bags()]

    def __getitem__(self, table: str | int) -> Any:
        return self._modules[self._name_of(table)]

    def __contains__(self, name: str) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        """The bags come feature after feature. Give their F * B + 1 `offsets`, or their F * B `lengths`."""
        if isinstance(indices, Proxy):
            return self.record_call(indices, offsets, per_sample_weights, lengths)
        if (offsets is None) == (lengths is None):
            raise TypeError("give either the bags' offsets or their lengths")
        if offsets is None:
            offsets = self._offsets_of(lengths)
        return self._pool(indices, offsets, per_sample_weights)

    def _name_of(self, table: str | int) -> str:
        if not isinstance(table, str) and -len(self) <= operator.index(table) < len(self):
            return list(self._modules)[table]
        if table not in self._modules:
            raise KeyError(f"there is no table {table!r}; the tables: {some_of(list(self._modules), 5)}")
        return str(table)

    def _bags(self) -> list[Any]:
        """Each feature's bag."""
        modules = self._modules
        return [modules[name] for name in self._features]

    def _offsets_of(self, lengths: Any) -> Tensor:
        count = len(self._features)
        if not isinstance(lengths, Tensor) or lengths.dtype not in (torch.int32, torch.int64):
            got = getattr(lengths, "dtype", type(lengths).__name__)
            raise TypeError(f"lengths must be a tensor of int32 or int64, got {got}")
        if lengths.numel() % count != 0 or lengths.shape[:-1] not in ((), (count,)):
            raise ValueError(
                f"lengths must have shape [{count} * B] or [{count}, B], for B bags of each feature, "
                f"got {list(lengths.shape)}"
            )
        return F.pad(lengths.flatten().cumsum(0), (1, 0))

    def _pool(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        bags = self._bags()
        # Reading the weights as attributes would cost a microsecond for each table.
        tables = [bag._parameters.get("weight") for bag in bags]
        if not all(isinstance(table, QuantizedTable) for table in tables):
            return self._pool_one_by_one(indices, offsets, weights)
        means = [bag.mode == "mean" for bag in bags]
        paddings = [-1 if bag.padding_idx is None else bag.padding_idx for bag in bags]
        return self._pool_tables(tables, means, paddings, indices, offsets, weights, self._dtype_of(tables))

    def _pool_tables(
        self,
        tables: Sequence[QuantizedTable],
        means: Sequence[bool],
        paddings: Sequence[int],
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """The native call. Each sequence has an item for each feature."""
        options: list[int] = []
        for table, mean, padding in zip(tables, means, paddings, strict=True):
            options += table_ops.FORMAT_OF_BITS[table.bits], int(mean), padding
        return _embedding_bags[is_dynamo_compiling()](
            [table.codes for table in tables],
            options,
            "\n".join(self._features),
            indices,
            offsets,
            table_ops.dtype_code(dtype),
            None if weights is None else table_ops.checked_weights(weights, indices),
        )

    def _dtype_of(self, tables: Sequence[QuantizedTable]) -> torch.dtype:
        dtype = tables[0].lookup_dtype
        for name, table in zip(self._features, tables, strict=True):
            if table.lookup_dtype != dtype:
                raise TypeError(
                    f"table {name!r} gives {table.lookup_dtype}, but table {self._features[0]!r} gives "
                    f"{dtype}; choose one with the collection's .to(dtype)"
                )
        return dtype

    def _pool_one_by_one(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        batch = self._checked_batch(indices, offsets, weights)
        pooled = []
        for feature, bag in enumerate(self._bags()):
            own = offsets[feature * batch : (feature + 1) * batch + 1]
            part = slice(int(own[0]), int(own[-1]))
            starts = (own if bag.include_last_offset else own[:-1]) - part.start
            try:
                pooled.append(bag(indices[part], starts, None if weights is None else weights[part]))
            except (IndexError, RuntimeError, ValueError) as error:
                raise type(error)(f"{self._label(feature)}: {error}") from error
        return torch.cat(pooled, dim=1)

    def _checked_batch(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> int:
        """B, after the checks that the native call would make of the offsets. On a GPU this waits."""
        for name, vector in ("indices", indices), ("offsets", offsets):
            if vector.ndim != 1 or vector.dtype not in (torch.int32, torch.int64):
                raise RuntimeError(
                    f"{name} must be a vector of int32 or int64, got {vector.dtype} {list(vector.shape)}"
                )
        if weights is not None and weights.shape != indices.shape:
            raise ValueError("per_sample_weights must have the shape of the indices")
        batch, rest = divmod(len(offsets) - 1, len(self._features))
        if batch < 0 or rest:
            raise RuntimeError(
                f"offsets must have {len(self._features)} * B + 1 elements, for B bags of each feature and "
                f"the end of the last, got {len(offsets)}"
            )
        faults = torch.cat([offsets[:1] != 0, (offsets.diff() < 0) | (offsets[1:] > len(indices))]).nonzero()
        if len(faults):
            position = int(faults[0])
            raise RuntimeError(
                f"{self._label(position and (position - 1) // batch)}: offsets must start at 0 and rise to "
                f"at most the {len(indices)} indices, got {offsets[position]} at position {position}"
            )
        return batch

    def _label(self, feature: int) -> str:
        return f"table {self._features[feature]!r} (feature {feature})"
