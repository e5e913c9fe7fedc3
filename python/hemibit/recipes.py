"""Recipes: how a layer's weights are stored, and what becomes of its input."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from hemibit.ops.formats import FAMILY_FP8, FAMILY_FP8_SPARSE, Format
from hemibit.ops.native import (
    ACCUMULATE_ACCURATE,
    ACCUMULATE_FAST,
    ACCUMULATE_INVARIANT,
    ACTIVATIONS_E4M3,
    ACTIVATIONS_E5M2,
    ACTIVATIONS_SPARSE,
    ACTIVATIONS_UNTOUCHED,
)


def fpx_format(ebits: int, mbits: int, min_bits: int = 2) -> Format:
    """The checked format eXmY."""
    if type(ebits) is not int or type(mbits) is not int:
        raise TypeError(f"ebits and mbits must be integers, got {ebits!r} and {mbits!r}")
    if ebits < 1 or mbits < 0 or not min_bits <= 1 + ebits + mbits <= 8:
        raise ValueError(
            f"a format needs ebits >= 1, mbits >= 0 and {min_bits} to 8 bits with the sign, "
            f"got e{ebits}m{mbits} ({1 + ebits + mbits} bits)"
        )
    return Format(ebits, mbits)


def accumulation(fast_accum: bool, batch_invariant: bool) -> int:
    """The checked value of hemibit::Accumulation."""
    if fast_accum and batch_invariant:
        raise ValueError("batch_invariant accumulates accurately, so it cannot go with fast_accum")
    return ACCUMULATE_FAST if fast_accum else ACCUMULATE_INVARIANT if batch_invariant else ACCUMULATE_ACCURATE


@dataclass(frozen=True, kw_only=True)
class _Activations:
    """What a recipe does with a layer's input."""

    fp8_activations: bool = False
    """Quantize each token to e4m3, and multiply on the FP8 tensor cores."""
    fast_accum: bool = False
    """Accumulate in the FP8 tensor cores, which keep only 13 bits of the sum."""
    batch_invariant: bool = False
    """Make each token's result independent of the other tokens and of their number."""

    def __post_init__(self) -> None:
        accumulation(self.fast_accum, self.batch_invariant)
        if (self.fast_accum or self.batch_invariant) and not self.fp8_activations:
            raise ValueError("fast_accum and batch_invariant need fp8_activations=True")

    @property
    def options(self) -> tuple[int, int]:
        """hemibit::LinearOptions, as the native operators take it."""
        return self._activations, accumulation(self.fast_accum, self.batch_invariant)

    @property
    def is_plain_fp8(self) -> bool:
        """Whether weights are e4m3, and activations are only quantized to it."""
        return not isinstance(self, FPx) and self._activations == ACTIVATIONS_E4M3

    @property
    def _activations(self) -> int:
        return ACTIVATIONS_E4M3 if self.fp8_activations else ACTIVATIONS_UNTOUCHED

    def _with_mode(self, name: str) -> str:
        return name + ("-fast" if self.fast_accum else "-invariant" if self.batch_invariant else "")


@dataclass(frozen=True)
class FPx(_Activations):
    """Minifloat weights of 3 to 8 bits with a scale per row. Only e3m2 can have FP8 activations."""

    ebits: int
    mbits: int

    def __post_init__(self) -> None:
        super().__post_init__()
        fpx_format(self.ebits, self.mbits, min_bits=3)
        if self.fp8_activations and (self.ebits, self.mbits) != (3, 2):
            raise ValueError(f"fp8_activations needs e3m2 weights, got e{self.ebits}m{self.mbits}")

    @property
    def format(self) -> Format:
        return Format(self.ebits, self.mbits)

    @property
    def name(self) -> str:
        if self.fp8_activations:
            return self._with_mode("fp6-a8")
        return "fp6" if (self.ebits, self.mbits) == (3, 2) else f"e{self.ebits}m{self.mbits}"


@dataclass(frozen=True)
class FP8(_Activations):
    """OCP e4m3 weights with a scale per row, and by default e4m3 activations with a scale per token."""

    fast_accum: bool = False
    fp8_activations: bool = field(default=True, kw_only=True)

    @property
    def format(self) -> Format:
        return Format(4, 3, FAMILY_FP8)

    @property
    def name(self) -> str:
        return self._with_mode("fp8") if self.fp8_activations else "fp8-a16"


@dataclass(frozen=True, kw_only=True)
class _Sparse(_Activations):
    """A recipe for the sparse tensor cores, which need both operands in FP8."""

    fp8_activations: bool = field(default=True, init=False, repr=False)


@dataclass(frozen=True)
class SparseFP8(_Sparse):
    """e4m3 weights of which two in each four are zero, stored in five bits each, with FP8 activations."""

    prune: bool = False
    """Keep the two largest magnitudes of each four. Otherwise a weight that is not 2:4 is refused."""
    fast_accum: bool = False
    activation_dtype: torch.dtype = field(default=torch.float8_e4m3fn, kw_only=True)

    def __init__(
        self,
        prune: bool = False,
        fast_accum: bool = False,
        *,
        batch_invariant: bool = False,
        activation_dtype: torch.dtype = torch.float8_e4m3fn,
    ) -> None:
        # Written out, as a dataclass would put the inherited fast_accum before prune.
        if activation_dtype not in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise TypeError(f"activation_dtype must be float8_e4m3fn or float8_e5m2, got {activation_dtype}")
        object.__setattr__(self, "prune", prune)
        object.__setattr__(self, "activation_dtype", activation_dtype)
        super().__init__(fast_accum=fast_accum, batch_invariant=batch_invariant)

    @property
    def format(self) -> Format:
        return Format(4, 3, FAMILY_FP8_SPARSE)

    @property
    def name(self) -> str:
        return self._with_mode("fp8-sparse" if self._activations == ACTIVATIONS_E4M3 else "fp8-sparse-e5m2")

    @property
    def _activations(self) -> int:
        return ACTIVATIONS_E4M3 if self.activation_dtype == torch.float8_e4m3fn else ACTIVATIONS_E5M2


@dataclass(frozen=True)
class SparseActivationFP8(_Sparse):
    """e4m3 weights in a layer that keeps two of each four values of a squared ReLU's output."""

    fast_accum: bool = False
    applies_activation: bool = field(default=True, kw_only=True, compare=False)
    """Whether the layer applies the squared ReLU itself. It does not where the model has one before it."""

    @property
    def format(self) -> Format:
        return Format(4, 3, FAMILY_FP8)

    @property
    def name(self) -> str:
        return self._with_mode("fp8-sparse-act")

    @property
    def dense(self) -> FP8:
        """The recipe for the layer before the activation."""
        return FP8(self.fast_accum, batch_invariant=self.batch_invariant)

    @property
    def _activations(self) -> int:
        return ACTIVATIONS_SPARSE


Recipe: TypeAlias = FPx | FP8 | SparseFP8 | SparseActivationFP8

_MODES: tuple[dict[str, Any], ...] = ({}, {"fast_accum": True}, {"batch_invariant": True})
_RECIPES: tuple[Recipe, ...] = (
    FPx(3, 2),
    FP8(fp8_activations=False),
    *(FP8(**mode) for mode in _MODES),
    *(FPx(3, 2, fp8_activations=True, **mode) for mode in _MODES),
    *(SparseFP8(**mode) for mode in _MODES),
    *(SparseFP8(activation_dtype=torch.float8_e5m2, **mode) for mode in _MODES),
    *(SparseActivationFP8(**mode) for mode in _MODES),
)
_NAMED = {recipe.name: recipe for recipe in _RECIPES} | {
    f"{recipe.name}-accurate": recipe
    for recipe in _RECIPES
    if recipe.fp8_activations and not (recipe.fast_accum or recipe.batch_invariant)
}


def as_recipe(recipe: Recipe | str, prune: bool = False) -> Recipe:
    """The recipe that a name stands for, or a recipe as it is. `prune` lets one with 2:4 weights prune."""
    found = _find(recipe)
    return replace(found, prune=True) if prune and isinstance(found, SparseFP8) else found


def _find(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(
            f"a recipe must be a name, or an object such as hb.FPx or hb.FP8, got {type(recipe).__name__}"
        )
    if recipe.lower() in _NAMED:
        return _NAMED[recipe.lower()]
    if match := re.fullmatch(r"e([0-9]{1,2})m([0-9]{1,2})", recipe.lower()):
        return FPx(int(match[1]), int(match[2]))
    raise ValueError(
        f"unknown recipe {recipe!r}; expected fp6, fp8-a16, fp8, fp6-a8, fp8-sparse, fp8-sparse-act, one of "
        "their modes (-fast, -accurate, -invariant), or eXmY with 3 to 8 bits, such as e2m3"
    )
