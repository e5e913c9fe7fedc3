"""One layer's entries in a state_dict, made and checked apart from any model."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from hemibit import sparse
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn import serialization
from hemibit.nn.linear import is_conv1d
from hemibit.nn.serialization import key_of
from hemibit.nn.weight import QuantizedWeight, from_rows
from hemibit.quantize.convert import QuantizedLayer, prepare_, quantize_, recipes_of
from hemibit.quantize.report import SkippedWeight
from hemibit.recipes import FP8, SparseActivationFP8, SparseFP8
from hemibit.table_recipes import AnyRecipe, IntRows

Entries: TypeAlias = dict[str, Tensor]
"""`weight` and the tensors that go with it, without the layer's name and without the bias."""

_E4M3: TypeAlias = FP8 | SparseFP8 | SparseActivationFP8


@dataclass(frozen=True)
class StoredLayer:
    """A layer that a checkpoint holds in some other form than a plain dense weight."""

    name: str
    parts: Mapping[str, StoredTensor]
    recipe: AnyRecipe
    """The recipe that it gets unless another is asked for."""
    holds: AnyRecipe | None
    """The recipe whose entries `read` gives, or None if it gives a dense `weight`."""
    read: Callable[[], Entries]
    outline: Entries
    """What `read` gives, on the meta device."""
    rounded_as: str | None
    """The format to which its values have been rounded, if they have."""

    def check(self, shape: Sequence[int], recipe: AnyRecipe | None, requantize: bool) -> None:
        """Refuses what the headers show to be no [N, K] weight for `recipe`; None stands for a dense one."""
        if self.holds is not None:
            check_entries(self.name, self.outline, self.holds, shape)
        elif (stored := self.outline["weight"].shape) != tuple(shape):
            raise ValueError(f"layer {self.name!r}: weight must be {list(shape)}, got {list(stored)}")
        if recipe is not None and self.rounded_as and not self._keeps_codes(recipe) and not requantize:
            raise ValueError(
                f"layer {self.name!r} is stored as {self.rounded_as}, so making it {recipe.name} rounds its "
                "weight a second time; accept that with --requantize, or requantize=True in Python"
            )

    def entries(self, shape: Sequence[int], recipe: AnyRecipe) -> tuple[Entries, float]:
        """Its checked entries for `recipe`, and the relative error that this adds."""
        if self.holds is None or not self._keeps_codes(recipe):
            return quantize(self.name, self.dense(shape), recipe)
        if not self.is_stored_as(recipe):
            with naming(self.name):
                return _recode(self._loaded(self.holds, shape).weight, recipe)
        stored = self.read()
        check_entries(self.name, stored, recipe, shape)
        if "weight_scale" in stored:
            stored["weight_scale"] = stored["weight_scale"].flatten().float()
        optional = entries_of(_empty(recipe, (0, shape[1]), "cpu"))  # for its weight_format
        return optional | stored, 0.0

    def dense(self, shape: Sequence[int]) -> Tensor:
        if self.holds is None:
            return self.read()["weight"]
        weight: Tensor = self._loaded(self.holds, shape).dequantize()
        return weight

    def is_stored_as(self, recipe: AnyRecipe) -> bool:
        """Whether `read` gives that recipe's entries."""
        return self.holds is not None and _storage(self.holds) == _storage(recipe)

    def _keeps_codes(self, recipe: AnyRecipe) -> bool:
        return self.is_stored_as(recipe) or (isinstance(self.holds, _E4M3) and isinstance(recipe, _E4M3))

    def _loaded(self, recipe: AnyRecipe, shape: Sequence[int]) -> Any:
        layer = _empty(recipe, shape, "cpu")
        _load(self.name, layer, self.read())
        return layer


def is_quantized(module: nn.Module) -> bool:
    return isinstance(module, QuantizedLayer)


def recipe_names(model: nn.Module) -> str:
    """Such as "fp6" or "fp6+fp8"; empty if no layer is quantized."""
    return "+".join(dict.fromkeys(recipe.name for recipe in recipes_of(model).values()))


def main_reason(skipped: Sequence[SkippedWeight]) -> str:
    """For the end of a message: why most of these were left alone."""
    return "".join(f": {reason}" for reason, _ in Counter(each.reason for each in skipped).most_common(1))


def weight_shape(module: Any) -> tuple[int, ...]:
    """[N, K] of a layer, quantized or not."""
    return tuple(module.weight.shape)[:: -1 if is_conv1d(module) else 1]


def entries_of(module: nn.Module) -> Entries:
    return {key: tensor for key, tensor in module.state_dict().items() if key.startswith("weight")}


def outline(recipe: AnyRecipe, shape: Sequence[int]) -> Entries:
    """The entries of an [N, K] layer, on the meta device."""
    return entries_of(_empty(recipe, shape, "meta"))


def quantize(name: str, weight: Tensor, recipe: AnyRecipe) -> tuple[Entries, float]:
    """The entries for a dense [N, K] weight, and their relative error."""
    layer = _dense_layer(weight, recipe)
    with naming(name):
        report = quantize_(layer, {"": recipe})
    return entries_of(layer), report.converted[0].error


def check_entries(name: str, entries: Entries, recipe: AnyRecipe, shape: Sequence[int]) -> None:
    """Refuses what such a layer would refuse to load."""
    with warnings.catch_warnings(action="ignore"):  # that a copy to the meta device does nothing
        _load(name, _empty(recipe, shape, "meta"), entries)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which layer was refused."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"layer {name!r}: {error}") from error


def _storage(recipe: AnyRecipe) -> object:
    """Equal for recipes that differ only in their activations."""
    return recipe if isinstance(recipe, IntRows) else recipe.format


def _recode(weight: QuantizedWeight, recipe: Any) -> tuple[Entries, float]:
    """Moves e4m3 codes between the dense form and 2:4. The error is that of pruning, if any is done."""
    values = replace(weight, scale=torch.ones_like(weight.scale)).dequantize(torch.bfloat16)
    codes = values.to(torch.float8_e4m3fn)
    if not isinstance(recipe, SparseFP8):
        dense = from_rows(codes.view(torch.uint8), weight.scale, recipe, weight.in_features, weight.dtype)
        return serialization.save(dense), 0.0
    pruned, error = sparse.weight_from(codes, weight.scale, recipe, weight.dtype), 0.0
    if recipe.prune and (norm := (before := weight.dequantize()).norm()) > 0:
        error = float(before.sub_(pruned.dequantize()).norm() / norm)
    return serialization.save(pruned), error


def _load(name: str, layer: nn.Module, entries: Entries) -> None:
    errors: list[str] = []
    state = {key_of(name, key): tensor for key, tensor in entries.items()}
    layer._load_from_state_dict(state, key_of(name, ""), {}, True, [], [], errors)
    if errors or not entries:
        raise ValueError(errors[0] if errors else f"layer {name!r} has no weight in the checkpoint")


def _empty(recipe: AnyRecipe, shape: Sequence[int], device: str) -> Any:
    layer = _dense_layer(torch.empty((), dtype=torch.float32, device=device).expand(*shape), recipe)
    prepare_(layer, {"": recipe})
    return layer


def _dense_layer(weight: Tensor, recipe: AnyRecipe) -> nn.Module:
    if isinstance(recipe, IntRows):
        table: nn.Module = nn.Embedding.from_pretrained(weight)
        return table
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
