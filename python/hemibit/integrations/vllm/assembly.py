"""Builds one rank's share of a layer, which may be several merged, from tensors that arrive one by one."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor

from hemibit.integrations.vllm.forms import Dense, Form, Key
from hemibit.nn.serialization import Entries, from_entries, to_entries
from hemibit.nn.six_bits import Contest
from hemibit.nn.slicing import can_join, cut_columns, cut_rows, step_of
from hemibit.nn.tensor import Portable
from hemibit.nn.weight import QuantizedWeight
from hemibit.recipes import Recipe, SixBit, as_recipe

DAMAGED: Final = "the checkpoint does not match its config.json, so download or convert it again"


@dataclass(frozen=True)
class Cut:
    """A rank's share of one axis: `size` entries from `start` on, of the `whole` that are stored."""

    whole: int
    start: int
    size: int


@dataclass(frozen=True)
class Part:
    """The rows of a merged layer that come from one stored layer, such as its keys."""

    name: str
    form: Form
    rows: Cut


class Assembly:
    """A part is converted as soon as its tensors have arrived, so at most one is held dense.

    Its rows are quantized whole, and their columns are cut afterwards. A rank therefore gets the codes and
    scales that converting the model on one device gives, without talking to the other ranks.
    """

    def __init__(self, parts: Sequence[Part], columns: Cut, device: torch.device, dtype: torch.dtype) -> None:
        self.parts, self.dtype = parts, dtype
        self._columns, self._device = columns, device
        self._keys = [{key.name: key for key in part.form.tensors()} for part in parts]
        self._arrived: list[Entries] = [{} for _ in parts]
        self._converted: dict[int, dict[Recipe | None, Portable]] = {}
        """Each part in its recipe, or in both of those that 6bit chooses from."""
        self._contest = Contest()
        self.six_bits: Recipe | None = None
        """What 6bit has chosen. A reload keeps it, as compiled graphs hold the format."""
        self._weights: list[Tensor] | None = None
        for part in parts if columns.size != columns.whole else ():
            with _naming(part):
                if (recipe := part.form.recipe) and columns.size % (step := step_of(recipe, 1)):
                    raise ValueError(
                        f"a rank would get {columns.size} of its {columns.whole} columns, but codes can be "
                        f"cut only at multiples of {step}; "
                        "change --tensor-parallel-size, or leave this layer dense"
                    )

    def expected(self) -> Counter[str]:
        """For each tensor's key, the number of parts that need it, which is 0 if it is optional."""
        counts: Counter[str] = Counter()
        for keys in self._keys:
            counts.update({name: int(key.required) for name, key in keys.items()})
        return counts

    def needing(self, name: str, indices: Sequence[int]) -> int:
        """How many of these parts need a tensor."""
        return sum(name in self._keys[index] and self._keys[index][name].required for index in indices)

    def receive(self, name: str, tensor: Tensor, indices: Sequence[int]) -> None:
        """Takes a stored tensor, which holds the parts at `indices` one after the other."""
        whole, offset = sum(self.parts[index].rows.whole for index in indices), 0
        for index in indices:
            part, keys, arrived = self.parts[index], self._keys[index], self._arrived[index]
            with _naming(part):
                if name not in keys:
                    raise ValueError(f"it should have no {name}")
                if not keys[name].required:
                    part.form.check_optional(name, tensor)
                by_row = part.form.is_by_row
                own = _own_rows(keys[name], tensor, whole, offset, part.rows) if by_row else tensor
                # A copy, since some loaders reuse their buffer for the next tensor.
                arrived[name] = own.to(self._device, memory_format=torch.contiguous_format, copy=True)
                if not self._missing(index):
                    rows = Cut(whole, offset + part.rows.start, part.rows.size)
                    self._convert(index, part.form, None if by_row else rows)
            offset += part.rows.whole

    def invent(self) -> None:
        """Makes up small random weights, for timing a model without its checkpoint."""
        generator = torch.Generator(self._device).manual_seed(0)
        for index, part in enumerate(self.parts):
            weight = torch.empty(part.rows.size, self._columns.whole, device=self._device, dtype=self.dtype)
            weight.uniform_(-1e-3, 1e-3, generator=generator)
            self._arrived[index] = {"weight": weight}
            recipe = part.form.recipe
            self._convert(index, Dense(recipe and as_recipe(recipe, prune=True)), None)

    def take(self) -> list[Tensor]:
        """A weight for each run of parts that can be one matrix. Another load may then begin."""
        weights, self._weights = self._weights, None
        if weights is None:
            index = next(index for index in range(len(self.parts)) if index not in self._converted)
            lacking = " and ".join(self._missing(index))
            self._arrived, self._converted = [{} for _ in self.parts], {}
            raise ValueError(f"layer {self.parts[index].name!r} lacks its {lacking}; {DAMAGED}")
        return weights

    def _missing(self, index: int) -> list[str]:
        keys = self._keys[index].values()
        return [key.name for key in keys if key.required and key.name not in self._arrived[index]]

    def _convert(self, index: int, form: Form, rows: Cut | None) -> None:
        """`rows` are this rank's among those that have arrived, unless only its own were kept."""
        tensors, self._arrived[index] = self._arrived[index], {}
        shape = self.parts[index].rows.size if rows is None else rows.whole, self._columns.whole
        made: dict[Recipe | None, Entries]
        if isinstance(form, Dense) and isinstance(form.recipe, SixBit):
            encoded = self._contest.enter(form.checked(tensors, shape))
            made = {recipe: to_entries(portable, recipe, shape) for recipe, portable in encoded.items()}
        else:
            made = {form.recipe: form.entries(tensors, shape)}
        del tensors
        self._converted[index] = {
            recipe: self._cut(each, recipe, shape, rows) for recipe, each in made.items()
        }
        if len(self._converted) == len(self.parts):
            self._weights = [self._join(run) for run in self._runs()]

    def _cut(
        self, entries: Entries, recipe: Recipe | None, shape: tuple[int, int], rows: Cut | None
    ) -> Portable:
        start, size = self._columns.start, self._columns.size
        if recipe is None:
            return (entries["weight"].narrow(1, start, size),)
        portable = from_entries(cut_columns(entries, recipe, shape, start, size), recipe, (shape[0], size))
        return portable if rows is None else cut_rows(portable, recipe, rows.start, rows.size)

    def _runs(self) -> Iterator[range]:
        """The neighbouring parts that can be one matrix."""
        start = 0
        for index, (before, part) in enumerate(itertools.pairwise(self.parts), 1):
            recipe = part.form.recipe
            if recipe != before.form.recipe or (recipe and not can_join(recipe, before.rows.size)):
                yield range(start, index)
                start = index
        yield range(start, len(self.parts))

    def _join(self, indices: Sequence[int]) -> Tensor:
        recipe = self.parts[indices[0]].form.recipe
        if isinstance(recipe, SixBit):
            recipe = self.six_bits = self.six_bits or self._contest.winner
        pieces = zip(*(self._converted.pop(index)[recipe] for index in indices), strict=True)
        portable = tuple(torch.cat(each) if len(each) > 1 or recipe is None else each[0] for each in pieces)
        del pieces
        if recipe is None:
            return portable[0].to(self.dtype)
        shape = len(portable[0]), self._columns.size
        return QuantizedWeight.from_portable(portable, recipe, shape, self.dtype)


def _own_rows(key: Key, tensor: Tensor, whole: int, offset: int, rows: Cut) -> Tensor:
    """This rank's rows of the part that begins at `offset`, in a tensor that should have `whole` rows."""
    if not key.by_row:
        return tensor
    if key.may_be_scalar and tensor.numel() == 1:
        return tensor.reshape(1).expand(rows.size)
    if tensor.shape[:1] != (whole,):
        raise ValueError(f"{key.name} must have {whole} rows, got {list(tensor.shape)}")
    own = tensor[offset : offset + rows.whole][rows.start : rows.start + rows.size]
    if padding := rows.size - len(own):
        # vLLM pads the vocabulary and discards those logits. Zeros would not be valid in every format.
        return torch.cat([own, tensor[-1:].expand(padding, *tensor.shape[1:])])
    return own


@contextmanager
def _naming(part: Part) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        # An error that has a second clause gives its own way out.
        advice = "" if "; " in str(error) else f"; {DAMAGED}"
        raise ValueError(f"layer {part.name!r}: {error}{advice}") from None
