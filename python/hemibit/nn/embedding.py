"""The quantized embedding modules. docs/formats.md describes their entries in a state_dict."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Final, Self

import torch
from torch import Tensor, nn

from hemibit import rowwise
from hemibit.nn.table import (
    QuantizedTable,
    check_rows,
    check_table,
    empty_table,
    format_tensor,
    quantize_table,
    stored_recipe,
)
from hemibit.table_recipes import IntRows, as_table_recipe

_KEYS: Final = ("weight", "weight_format")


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


def take_over(module: Any, table: QuantizedTable) -> None:
    """Turns a float module into a quantized one in place, so its hooks and all references to it hold."""
    del module.weight
    module.__class__ = EmbeddingBag if isinstance(module, nn.EmbeddingBag) else Embedding
    module._hold(table)


class _TableModule(nn.Module):
    """What the two modules share: the table, and how it is made, moved, saved and loaded."""

    recipe: IntRows
    dtype: torch.dtype
    weight_rows: nn.Parameter
    _float_class: ClassVar[type[nn.Module]]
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
        outline = self._float_class(num_embeddings, embedding_dim, *arguments, **options, device="meta")
        vars(self).update(vars(outline))
        if not self._parameters.pop("weight").is_meta:  # type: ignore[union-attr]
            raise TypeError("the constructor makes a table of zeros; from_pretrained takes a weight")
        if reason := unsupported_option(self):
            raise ValueError(reason)
        like = torch.empty(0, device=device, dtype=dtype)
        self._hold(
            empty_table(as_table_recipe(recipe), num_embeddings, embedding_dim, like.device, like.dtype)
        )
        self.reset_parameters()

    @classmethod
    def from_float(cls, module: nn.Module, recipe: IntRows | str) -> Self:
        """A quantized copy of PyTorch's module of the same name, which is left as it is."""
        dense = float_table(module)
        if not isinstance(module, cls._float_class):
            raise TypeError(f"expected an nn.{cls._float_class.__name__}, got {type(module).__name__}")
        options = {option: getattr(module, option) for option in cls._options}
        return cls.from_pretrained(dense, recipe=recipe, **options).train(module.training)

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, *, recipe: IntRows | str, dtype: torch.dtype | None = None, **options: Any
    ) -> Self:
        """A module for a float table, which is quantized, or for uint8 rows that are in the recipe already.

        Those are used without a copy, and are looked up in the default dtype unless `dtype` names another.
        """
        recipe = as_table_recipe(recipe)
        if isinstance(embeddings, Tensor) and embeddings.dtype == torch.uint8:
            check_rows("the table", embeddings, recipe)
            table = QuantizedTable(embeddings.contiguous(), recipe, dtype or torch.get_default_dtype())
        else:
            check_table("the table", embeddings, recipe)
            table = replace(quantize_table(embeddings, recipe)[0], dtype=dtype or embeddings.dtype)
        module = cls(*table.shape, device="meta", recipe=recipe, **options)
        module._hold(table)
        return module

    def _hold(self, table: QuantizedTable) -> None:
        self.recipe = table.recipe
        self.dtype = table.dtype
        self.weight_rows = nn.Parameter(table.rows, requires_grad=False)

    @property
    def weight(self) -> QuantizedTable:
        """A view of the packed rows, for code that reads a module's weight."""
        return QuantizedTable(self.weight_rows, self.recipe, self.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense table, by default in the module's dtype."""
        return self.weight.dequantize(dtype)

    def reset_parameters(self) -> None:
        """Makes the table zero."""
        self.weight_rows.zero_()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # An empty tensor shows where `fn` is going, so that a refusal comes before any change.
        rows = self.weight_rows
        target = fn(torch.empty(0, device=rows.device, dtype=self.dtype))
        empty_table(self.recipe, 0, 0, target.device, target.dtype)
        casts_bytes = fn(rows.new_empty(0)).dtype != rows.dtype  # as Module.type does
        super()._apply(lambda t: t.to(target.device) if casts_bytes and t is rows else fn(t), recurse)
        self.dtype = target.dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination.pop(prefix + "weight_rows")
        destination[prefix + "weight_format"] = format_tensor(self.recipe, self.weight_rows.device)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # The base class loads the rows, under the parameter's name, which is no part of a state_dict.
        own_name = prefix + "weight_rows"
        if state_dict.pop(own_name, None) is not None:
            unexpected_keys.append(own_name)
        if entries := {key: state_dict.pop(prefix + key) for key in _KEYS if prefix + key in state_dict}:
            try:
                state_dict[own_name] = self._stored_rows(entries)
            except ValueError as error:
                error_msgs.append(f"layer {prefix.removesuffix('.')!r}: {error}")
                return
        missing: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in missing if key != own_name)
        if not entries:
            missing_keys.extend(prefix + key for key in _KEYS)

    def _stored_rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        if missing := [key for key in _KEYS if not isinstance(entries.get(key), Tensor)]:
            raise ValueError(
                f"expected the tensors {', '.join(_KEYS)}, but there is no {' or '.join(missing)}; "
                "a dense checkpoint must be loaded before quantizing"
            )
        rows, stored_format = entries["weight"], entries["weight_format"]
        if not stored_format.is_meta:
            stored = stored_recipe("weight_format", stored_format)
            if stored != self.recipe:
                raise ValueError(
                    f"the layer's recipe is {self.recipe.name}, but the stored weight is {stored.name}"
                )
        if rows.shape != self.weight_rows.shape:
            raise ValueError(f"weight must have shape {list(self.weight_rows.shape)}, got {list(rows.shape)}")
        check_rows("weight", rows, self.recipe)
        return rows.contiguous()


class Embedding(_TableModule, nn.Embedding):  # type: ignore[misc]
    """An nn.Embedding whose table is quantized and frozen.

    `from_float` converts a module. The constructor makes one of zeros, to load a state_dict into.
    """

    _float_class = nn.Embedding
    _options = ("padding_idx", "max_norm")

    def forward(self, input: Tensor) -> Tensor:
        return rowwise.embedding(self.weight_rows, self.recipe.bits, input, dtype=self.dtype)


class EmbeddingBag(_TableModule, nn.EmbeddingBag):  # type: ignore[misc]
    """An nn.EmbeddingBag whose table is quantized and frozen. As there, the default mode is "mean".

    `from_float` converts a module. The constructor makes one of zeros, to load a state_dict into.
    """

    _float_class = nn.EmbeddingBag
    _options = ("padding_idx", "max_norm", "mode", "include_last_offset")

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        return rowwise.embedding_bag(
            self.weight_rows,
            self.recipe.bits,
            input,
            offsets,
            self.mode,
            per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            dtype=self.dtype,
        )
