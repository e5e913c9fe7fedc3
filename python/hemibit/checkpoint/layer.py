"""One layer's stored tensors, read and converted apart from any model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from hemibit import sparse
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.linear import is_conv1d
from hemibit.nn.serialization import Entries, entries_of, from_entries, tensor_class, to_entries
from hemibit.nn.tensor import Portable
from hemibit.quantize.convert import recipes_of
from hemibit.quantize.report import SkippedWeight
from hemibit.recipes import FP8, SparseActivationFP8, SparseFP8, is_scattered
from hemibit.table_recipes import AnyRecipe, IntRows

_E4M3: TypeAlias = FP8 | SparseFP8 | SparseActivationFP8


@dataclass(frozen=True)
class StoredLayer:
    """A layer that a checkpoint holds in some other form than a plain dense weight."""

    name: str
    parts: Mapping[str, StoredTensor]
    recipe: AnyRecipe
    """The recipe that the layer gets by default."""
    holds: AnyRecipe | None
    """The recipe whose entries `read` gives, or None if it gives a dense `weight`."""
    read: Callable[[], Entries]
    outline: Entries
    """What `read` gives, on the meta device."""
    rounded_as: str | None
    """The format to which its values have been rounded, if they have."""
    shape: tuple[int, int] | None = None
    """N and K, if its tensors tell them."""

    def check(self, shape: Sequence[int], recipe: AnyRecipe | None, requantize: bool) -> None:
        """Checks by the headers that this [N, K] weight may become `recipe`, or dense if that is None."""
        if self.shape not in (None, tuple(shape)):
            raise ValueError(
                f"layer {self.name!r}: weight must be {list(shape)}, got {list(self.shape or ())}"
            )
        if self.holds is not None:
            checked_portable(self.name, self.outline, self.holds, shape)
        if recipe is not None and self.rounded_as and not self.keeps_codes(recipe) and not requantize:
            raise ValueError(
                f"layer {self.name!r} is stored as {self.rounded_as}, so making it {recipe.name} rounds its "
                "weight a second time; accept that with --requantize, or requantize=True in Python"
            )

    def entries(self, shape: Sequence[int], recipe: AnyRecipe) -> tuple[Entries, float]:
        """The layer's checked entries in `recipe`, and the relative error that converting adds."""
        if self.holds is None or not self.keeps_codes(recipe):
            portable, error = quantize(self.name, self.dense(shape), recipe)
            return to_entries(portable, recipe, shape), error
        if not self.is_stored_as(recipe):
            weight = self._weight(self.holds, shape)
            with naming(self.name):
                return _recode(weight, recipe)
        return to_entries(checked_portable(self.name, self.read(), recipe, shape), recipe, shape), 0.0

    def dense(self, shape: Sequence[int]) -> Tensor:
        if self.holds is None:
            return self.read()["weight"]
        weight: Tensor = self._weight(self.holds, shape).dequantize()
        return weight

    def is_stored_as(self, recipe: AnyRecipe) -> bool:
        """Whether `read` gives that recipe's entries."""
        return self.holds is not None and _storage(self.holds) == _storage(recipe)

    def keeps_codes(self, recipe: AnyRecipe) -> bool:
        return self.is_stored_as(recipe) or (isinstance(self.holds, _E4M3) and isinstance(recipe, _E4M3))

    def _weight(self, recipe: AnyRecipe, shape: Sequence[int]) -> Any:
        portable = checked_portable(self.name, self.read(), recipe, shape)
        return tensor_class(recipe).from_portable(portable, recipe, shape, torch.float32)


def recipe_names(model: nn.Module) -> str:
    """Such as "fp6" or "fp6+fp8"; empty if no layer is quantized."""
    return "+".join(dict.fromkeys(recipe.name for recipe in recipes_of(model).values()))


def main_reason(skipped: Sequence[SkippedWeight]) -> str:
    """The most common reason for leaving these weights alone, as the end of a message."""
    return "".join(f": {reason}" for reason, _ in Counter(each.reason for each in skipped).most_common(1))


def weight_shape(module: Any) -> tuple[int, ...]:
    """[N, K] of a layer, quantized or not."""
    return tuple(module.weight.shape)[:: -1 if is_conv1d(module) else 1]


def quantize(name: str, weight: Tensor, recipe: AnyRecipe) -> tuple[Portable, float]:
    """The codes and scales for a layer's dense [N, K] weight, and their relative error."""
    kind = tensor_class(recipe)
    with naming(name):
        kind.check("the weight", weight, recipe)
    return kind.encode(weight, recipe)


def checked_portable(name: str, entries: Entries, recipe: AnyRecipe, shape: Sequence[int]) -> Portable:
    """The codes and scales in a layer's entries. Refuses what such a layer would refuse to load."""
    if not entries:
        raise ValueError(f"layer {name!r} has no weight in the checkpoint")
    with naming(name):
        return from_entries(entries, recipe, shape)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Adds the layer's name to an error that the block raises."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"layer {name!r}: {error}") from error


def _storage(recipe: AnyRecipe) -> object:
    """A key that is equal for recipes that differ only in their activations."""
    return recipe if isinstance(recipe, IntRows) else (recipe.format, is_scattered(recipe))


def _recode(weight: Any, recipe: Any) -> tuple[Entries, float]:
    """Moves e4m3 codes between the dense form and 2:4. The error is that of pruning, if any is done."""
    inner = weight.codes, torch.ones_like(weight.scale)
    unscaled = weight.around(inner, weight.recipe, weight.shape, weight.dtype)
    codes = unscaled.dequantize(torch.bfloat16).to(torch.float8_e4m3fn)
    if not isinstance(recipe, SparseFP8):
        return to_entries((codes, weight.scale), recipe, weight.shape), 0.0
    pruned, error = sparse.weight_from(codes, weight.scale, recipe, weight.dtype), 0.0
    if recipe.prune and (norm := (before := weight.dequantize()).norm()) > 0:
        error = float(before.sub_(pruned.dequantize()).norm() / norm)
    return entries_of(pruned), error
