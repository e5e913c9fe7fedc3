"""A recipe for each layer, and the file that holds it."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Final, Self, TypeVar

from hemibit._atomic import new_file
from hemibit._text import format_bytes, read_text
from hemibit.recipes import SparseFP8, as_recipe
from hemibit.table_recipes import AnyRecipe, as_any_recipe

ORIGINAL: Final = "original"
"""Stands in place of a recipe, for a layer that stays as it is."""

_VERSION_KEY: Final = "hemibit_plan"
_VERSION: Final = 1
_MAX_FILE_BYTES: Final = 16 << 20

_Record = TypeVar("_Record", "Goal", "Outcome")


@dataclass(frozen=True)
class Goal:
    """What a plan was made for."""

    model: str
    dtype: str
    device: str
    tokens: int
    max_kl: float | None
    max_bytes: int | None
    text_tokens: int
    calibrated: bool | None = None
    """Whether the KL is that of calibrated weights. A file need not say."""


@dataclass(frozen=True)
class Outcome:
    """What an assignment of recipes makes of the model."""

    kl: float
    """KL(original || converted) in nats a token, measured on the sample text."""
    bytes: int
    """The size of all the model's parameters."""
    seconds: float
    """The predicted time of one call of each layer that was planned."""
    speedup: float
    hardware_bound: bool
    """Whether the time is that of an ideal kernel, because hemibit has no tuned one."""
    kl_ceiling: float | None = None
    """`kl` with a margin for other text, which is what a budget limits. A file need not say."""


class Plan(Mapping[str, AnyRecipe]):
    """Maps names of layers, or patterns, to recipes. `quantize_` takes it in place of a recipe.

    `goal`, `outcome` and `singles`, the outcome of each recipe used alone, are the planner's record of how it
    came about. Converting does not read them.
    """

    def __init__(
        self,
        layers: Mapping[str, AnyRecipe | str],
        *,
        prune: bool = False,
        goal: Goal | None = None,
        outcome: Outcome | None = None,
        singles: Mapping[str, Outcome] | None = None,
    ) -> None:
        self._recipes = {
            name: _recipe_of(name, each, prune)
            for name, each in layers.items()
            if str(each).lower() != ORIGINAL
        }
        self._names = tuple(layers)
        self.goal = goal
        self.outcome = outcome
        self.singles = dict(singles or {})

    def __getitem__(self, name: str) -> AnyRecipe:
        return self._recipes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    @property
    def layers(self) -> dict[str, str]:
        """The name of every layer's recipe, with "original" for those that stay as they are."""
        return {name: self[name].name if name in self else ORIGINAL for name in self._names}

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(self.layers.values()).most_common())
        if (result := self.outcome) is None:
            return f"Plan({counts})"
        size = format_bytes(result.bytes)
        return f"Plan({counts}; KL {result.kl:.3g}, {size}, predicted {result.speedup:.2f}x)"

    def document(self) -> dict[str, Any]:
        """What `save` writes as JSON."""
        prunes = any(isinstance(recipe, SparseFP8) and recipe.prune for recipe in self.values())
        return {
            _VERSION_KEY: _VERSION,
            "goal": self.goal and _entries(self.goal),
            "outcome": self.outcome and _entries(self.outcome),
            "singles": {name: _entries(outcome) for name, outcome in self.singles.items()},
            **({"prune": True} if prunes else {}),
            "layers": self.layers,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps(self.document(), indent=2, allow_nan=False)
        with new_file(Path(path).expanduser()) as draft:
            draft.write_text(f"{text}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        text = read_text(Path(path).expanduser(), _MAX_FILE_BYTES)
        try:
            return cls._from_document(json.loads(text, object_pairs_hook=_without_repeats))
        except json.JSONDecodeError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        except RecursionError as error:
            raise ValueError(f"cannot use {path} as a plan: it is nested too deeply") from error
        except ValueError as error:
            raise ValueError(f"cannot use {path} as a plan: {error}") from error

    @classmethod
    def _from_document(cls, document: object) -> Self:
        if not isinstance(document, dict) or _VERSION_KEY not in document:
            raise ValueError(f'it lacks "{_VERSION_KEY}": {_VERSION}')
        if (version := document[_VERSION_KEY]) != _VERSION:
            raise ValueError(f"it has version {version!r}, and this hemibit reads version {_VERSION}")
        layers, singles = document.get("layers"), document.get("singles", {})
        if not isinstance(layers, dict) or not all(isinstance(each, str) for each in layers.values()):
            raise ValueError('"layers" must give the name of a recipe for the name of each layer')
        if not isinstance(singles, dict):
            raise ValueError('"singles" must give an outcome for each recipe; mend it, or delete it')
        if not isinstance(prune := document.get("prune", False), bool):
            raise ValueError(f'"prune" must be true or false, got {prune!r}')
        goal, outcome = document.get("goal"), document.get("outcome")
        return cls(
            {layer: recipe.strip() for layer, recipe in layers.items()},
            prune=prune,
            goal=None if goal is None else _record(Goal, "goal", goal),
            outcome=None if outcome is None else _record(Outcome, "outcome", outcome),
            singles={name: _record(Outcome, "singles", each) for name, each in singles.items()},
        )


def _recipe_of(layer: str, recipe: AnyRecipe | str, prune: bool) -> AnyRecipe:
    if not isinstance(layer, str):
        raise ValueError(f"a layer's name must be a string, got {layer!r}")
    try:
        found = as_any_recipe(recipe)
    except ValueError as error:
        raise ValueError(f"layer {layer!r}: {error}") from error
    return as_recipe(found, prune) if isinstance(found, SparseFP8) else found


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON parsers let the last of two equal keys win, which would hide half of an edit."""
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it names {repeated[0]!r} more than once")
    return dict(pairs)


def _entries(record: Goal | Outcome) -> dict[str, Any]:
    """A record's fields, without the optional ones that it does not have."""
    optional = {field.name for field in fields(record) if field.default is None}
    return {
        name: value for name, value in asdict(record).items() if value is not None or name not in optional
    }


def _record(kind: type[_Record], key: str, entries: object) -> _Record:
    types: dict[str, Any] = {field.name: field.type for field in fields(kind)}
    values: dict[str, Any] = {
        name: entries.get(name) if isinstance(entries, dict) else None for name in types
    }
    for name, value in values.items():
        # Other programs write 1.0 as 1, and 1 as 1.0.
        if type(value) is float and value.is_integer() and isinstance(1, types[name]):
            values[name] = int(value)
        elif not isinstance(value, types[name]) and not (type(value) is int and isinstance(1.0, types[name])):
            found = "no value" if value is None else repr(value)
            raise ValueError(f'"{key}" has {found} for "{name}"; mend it, or delete "{key}"')
    return kind(**values)
