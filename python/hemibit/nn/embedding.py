"""The quantized embedding modules."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from hemibit import rowwise
from hemibit.nn.module import QuantizedModule
from hemibit.nn.table import QuantizedTable, check_rows, check_table, table_of
from hemibit.table_recipes import IntRows, as_table_recipe


def float_table(module: nn.Module) -> Tensor:
    """The weight of an nn.Embedding or an nn.EmbeddingBag."""
    if isinstance(module, _TableModule) or not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(
            f"expected an unquantized nn.Embedding or nn.EmbeddingBag, got {type(module).__module__}."
            f"{type(module).__name__}"
        )
    return module.weight


def unsupported_option(module: nn.Module) -> str | None:
    """Why a quantized table cannot do what this float one does, if it cannot."""
    if module.max_norm is not None:
        return "max_norm rewrites rows as they are read, and a quantized table is frozen"
    if getattr(module, "mode", "sum") not in ("sum", "mean"):
        return f"a quantized bag has the modes 'sum' and 'mean', not {module.mode!r}"
    return None


class _TableModule(QuantizedModule):
    """How the two modules are made."""

    dense_class: type[nn.Module]
    """PyTorch's module of the same name."""
    _options: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *arguments: Any,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        recipe: IntRows | str = "int8-rows",
        **options: Any,
    ) -> None:
        # PyTorch's own constructor checks the options and gives the attributes that other code expects.
        outline = self.dense_class(num_embeddings, embedding_dim, *arguments, **options, device="meta")
        vars(self).update(vars(outline))
        if not self._parameters.pop("weight").is_meta:  # type: ignore[union-attr]
            raise TypeError("the constructor makes a table of zeros; from_pretrained takes a weight")
        if reason := unsupported_option(self):
            raise ValueError(reason)
        like = torch.empty(0, device=device, dtype=dtype)
        shape = num_embeddings, embedding_dim
        self.hold_(QuantizedTable.empty(as_table_recipe(recipe), shape, like.device, like.dtype))
        self.reset_parameters()

    @classmethod
    def from_float(cls, module: nn.Module, recipe: IntRows | str, *, range_search: bool = False) -> Self:
        """A quantized copy of PyTorch's module of the same name, which is left as it is."""
        dense = float_table(module)
        if not isinstance(module, cls.dense_class):
            raise TypeError(f"expected an nn.{cls.dense_class.__name__}, got {type(module).__name__}")
        options = {option: getattr(module, option) for option in cls._options}
        return cls.from_pretrained(dense, recipe=recipe, range_search=range_search, **options).train(
            module.training
        )

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        *,
        recipe: IntRows | str,
        dtype: torch.dtype | None = None,
        range_search: bool = False,
        **options: Any,
    ) -> Self:
        """A module for a float table, which is quantized, or for uint8 rows that are in the recipe already.

        Those are used without a copy, and are looked up in the default dtype unless `dtype` names another.
        """
        recipe = as_table_recipe(recipe)
        if isinstance(embeddings, Tensor) and embeddings.dtype == torch.uint8:
            check_rows("the table", embeddings, recipe)
            table = table_of(embeddings, recipe, dtype or torch.get_default_dtype())
        else:
            check_table("the table", embeddings, recipe)
            (rows,), _ = QuantizedTable.encode(embeddings, recipe, range_search)
            table = table_of(rows, recipe, dtype or embeddings.dtype)
        module = cls(*table.shape, device="meta", recipe=recipe, **options)
        module.hold_(table)
        return module

    def reset_parameters(self) -> None:
        """Makes the table zero."""
        self.weight.rows.zero_()

    def _moved_weight(self, device: torch.device, dtype: torch.dtype) -> Any:
        table = self.weight
        if device != table.device or dtype == table.dtype:
            return table.moved(device, dtype)
        return table_of(table.rows, table.recipe, dtype)  # without a copy, so that mapped rows stay mapped


class Embedding(_TableModule, nn.Embedding):  # type: ignore[misc]
    """An nn.Embedding whose table is quantized and frozen.

    `from_float` converts a module. The constructor makes one of zeros, to load a state_dict into.
    """

    dense_class = nn.Embedding
    _options = ("padding_idx", "max_norm")

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return self.record_call(input)
        table = self.weight
        if not isinstance(table, QuantizedTable):  # torch.func and DataParallel put dense values in its place
            return super().forward(input)
        return rowwise.embedding(table.codes, table.bits, input, dtype=table.lookup_dtype)


class EmbeddingBag(_TableModule, nn.EmbeddingBag):  # type: ignore[misc]
    """An nn.EmbeddingBag whose table is quantized and frozen. As there, the default mode is "mean".

    `from_float` converts a module. The constructor makes one of zeros, to load a state_dict into.
    """

    dense_class = nn.EmbeddingBag
    _options = ("padding_idx", "max_norm", "mode", "include_last_offset")

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if isinstance(input, Proxy):
            return self.record_call(input, offsets, per_sample_weights)
        table = self.weight
        if not isinstance(table, QuantizedTable):
            return super().forward(input, offsets, per_sample_weights)
        return rowwise.embedding_bag(
            table.codes,
            table.bits,
            input,
            offsets,
            self.mode,
            per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            dtype=table.lookup_dtype,
        )
