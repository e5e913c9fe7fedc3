"""Patterns of layer names, in which `*`, `?` and `[0-3]` mean what they do in a shell."""

import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Final, Self, TypeAlias

PatternList: TypeAlias = str | Iterable[str] | None
"""One pattern, several, or none."""


@dataclass(frozen=True)
class Patterns:
    """Narrows a choice of layers to those that match one of `only`, if there are any, and none of `skip`."""

    skip: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    @classmethod
    def of(cls, skip: PatternList, only: PatternList) -> Self:
        return cls(_as_tuple("skip", skip), _as_tuple("only", only))

    def __bool__(self) -> bool:
        return bool(self.skip or self.only)

    def objection(self, name: str) -> str | None:
        """Why this layer is left out, if it is."""
        for pattern in self.skip:
            if matches(pattern, name):
                return f"skipped by the pattern {pattern!r}"
        if self.only and not any(matches(pattern, name) for pattern in self.only):
            return f"not matched by {' or '.join(map(repr, self.only))}"
        return None


NO_PATTERNS: Final = Patterns()


def has_wildcard(text: str) -> bool:
    return any(character in text for character in "*?[")


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches this layer, or a module that holds it. `*` matches dots too."""
    paths = accumulate(name.split("."), lambda parent, child: f"{parent}.{child}")
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)


def singles_out(pattern: str, name: str) -> bool:
    """Whether the pattern ends in the layer's own name, as `lm_head` and `*.wo` do."""
    return pattern == name or (
        fnmatchcase(name, pattern) and pattern.rpartition(".")[2] == name.rpartition(".")[2]
    )


def check_matches(pattern: str, names: Collection[str]) -> None:
    """Refuses a pattern that matches none of a model's names, and suggests one that does."""
    if pattern and any(matches(pattern, name) for name in names):
        return
    core = pattern.removesuffix(".weight")
    guesses = (core, f"*.{core}", f"*{core.strip('*.')}*") if core else ()
    working = (guess for guess in guesses if any(matches(guess, name) for name in names))
    guess = next(working, None) or next(iter(difflib.get_close_matches(core, names, 1)), None)
    example = max(names, key=len)
    advice = f"did you mean {guess!r}?" if guess else f"its names look like {example!r}"
    raise ValueError(f"the pattern {pattern!r} matches no layer of the model; {advice}")


def _as_tuple(what: str, given: PatternList) -> tuple[str, ...]:
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if given is not None and not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{what} must be a list of patterns such as '*.mlp.*', got {given!r}")
    return tuple(pattern for pattern in patterns if pattern is not None)
