"""Recipes: how a layer's weights are stored, and what becomes of its input."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Final, TypeAlias

import torch

from hemibit.ops.formats import (
    FAMILY_FP8,
    FAMILY_FP8_SPARSE,
    FAMILY_INT,
    GROUP_STEP,
    SCALE_E4M3,
    SCALE_E8M0,
    SCALE_FLOAT16,
    SCALE_FLOAT32,
    SCALE_NONE,
    Format,
)
from hemibit.ops.native import (
    ACCUMULATE_ACCURATE,
    ACCUMULATE_FAST,
    ACCUMULATE_INVARIANT,
    ACTIVATIONS_E4M3,
    ACTIVATIONS_E4M3_GROUPS,
    ACTIVATIONS_E5M2,
    ACTIVATIONS_SPARSE,
    ACTIVATIONS_UNTOUCHED,
)

_LARGEST_GROUP: Final = 2048
_MX_ELEMENTS: Final = {4: Format(2, 1), 6: Format(2, 3), 8: Format(4, 3, FAMILY_FP8)}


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
        """Whether weights are e4m3 with a scale per row, and activations are only quantized to it."""
        return isinstance(self, FP8 | SparseFP8) and self._activations == ACTIVATIONS_E4M3

    @property
    def _activations(self) -> int:
        return ACTIVATIONS_E4M3 if self.fp8_activations else ACTIVATIONS_UNTOUCHED

    def _with_mode(self, name: str) -> str:
        return name + ("-fast" if self.fast_accum else "-invariant" if self.batch_invariant else "")

    def _with_activations(self, name: str) -> str:
        return self._with_mode(f"{name}-a8") if self.fp8_activations else name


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
        is_fp6 = (self.ebits, self.mbits) == (3, 2)
        return self._with_activations("fp6" if is_fp6 else f"e{self.ebits}m{self.mbits}")


@dataclass(frozen=True)
class SixBit(_Activations):
    """e2m3 or e3m2, whichever fits a layer's weights better. The layer gets the recipe that was chosen."""

    fp8_activations: bool = field(default=False, init=False, repr=False)
    candidates: ClassVar[tuple[FPx, ...]] = (FPx(2, 3), FPx(3, 2))

    @property
    def format(self) -> Format:
        """Both candidates have this format's size and speed."""
        return self.candidates[0].format

    @property
    def name(self) -> str:
        return "6bit"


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


@dataclass(frozen=True)
class Int(_Activations):
    """Integer weights of 2 to 8 bits, with a scale for each group of a row's columns, or for the row."""

    bits: int
    group_size: int | None = None
    zero_points: bool = False
    """Give each group the code that stands for zero, so that its range need not be symmetric."""
    float32_scales: bool = field(default=False, kw_only=True)
    """Keep the scales of groups in 32 bits and not in 16, as a float32 model's checkpoint may."""
    scattered: bool = field(default=False, kw_only=True)
    """A group's columns need not be neighbours, as after GPTQ's activation ordering."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"integer weights need 2 to 8 bits, got {self.bits!r}")
        size = self.group_size
        if size is not None and (
            type(size) is not int or size % GROUP_STEP or not 0 < size <= _LARGEST_GROUP
        ):
            raise ValueError(
                f"a group's size must be a multiple of {GROUP_STEP} up to {_LARGEST_GROUP}, got {size!r}"
            )
        if size is None and (self.float32_scales or self.scattered):
            raise ValueError("float32_scales and scattered need a group_size")

    @property
    def format(self) -> Format:
        scale = SCALE_FLOAT32 if self.float32_scales else SCALE_FLOAT16 if self.group_size else SCALE_NONE
        return Format(0, self.bits - 1, FAMILY_INT, 1, 0, self.group_size or 0, scale, bool(self.zero_points))

    @property
    def name(self) -> str:
        suffixes = {
            f"-g{self.group_size}": self.group_size,
            "-zp": self.zero_points,
            "-f32": self.float32_scales,
            "-scattered": self.scattered,
        }
        return self._with_activations(f"int{self.bits}" + "".join(key for key, on in suffixes.items() if on))


@dataclass(frozen=True)
class MX(_Activations):
    """OCP's MXFP4, MXFP6 (e2m3) or MXFP8 (e4m3): 32 columns share a scale that is a power of two."""

    bits: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.bits) is not int or self.bits not in _MX_ELEMENTS:
            raise ValueError(f"MX weights need 4, 6 or 8 bits, got {self.bits!r}")

    @property
    def format(self) -> Format:
        return _MX_ELEMENTS[self.bits]._replace(group_size=32, group_scale=SCALE_E8M0)

    @property
    def name(self) -> str:
        return self._with_activations(f"mxfp{self.bits}")


@dataclass(frozen=True)
class NVFP4(_Activations):
    """e2m1 weights with an e4m3 scale for each 16 columns."""

    fp8_activations: bool = field(default=False, init=False, repr=False)

    @property
    def format(self) -> Format:
        return Format(2, 1, group_size=16, group_scale=SCALE_E4M3)

    @property
    def name(self) -> str:
        return "nvfp4"


@dataclass(frozen=True)
class BlockFP8(_Activations):
    """e4m3 weights with a scale for each 128 x 128, and by default e4m3 activations with one for each 128."""

    fp8_activations: bool = field(default=True, kw_only=True)

    @property
    def format(self) -> Format:
        return Format(4, 3, FAMILY_FP8, scale_rows=128, scale_columns=128)

    @property
    def name(self) -> str:
        return self._with_mode("fp8-block") if self.fp8_activations else "fp8-block-a16"

    @property
    def _activations(self) -> int:
        return ACTIVATIONS_E4M3_GROUPS if self.fp8_activations else ACTIVATIONS_UNTOUCHED


Recipe: TypeAlias = FPx | SixBit | FP8 | SparseFP8 | SparseActivationFP8 | Int | MX | NVFP4 | BlockFP8

_MODES: tuple[dict[str, Any], ...] = ({}, {"fast_accum": True}, {"batch_invariant": True})
_RECIPES: tuple[Recipe, ...] = (
    FPx(3, 2),
    SixBit(),
    FP8(fp8_activations=False),
    *(FP8(**mode) for mode in _MODES),
    *(FPx(3, 2, fp8_activations=True, **mode) for mode in _MODES),
    *(SparseFP8(**mode) for mode in _MODES),
    *(SparseFP8(activation_dtype=torch.float8_e5m2, **mode) for mode in _MODES),
    *(SparseActivationFP8(**mode) for mode in _MODES),
    *(MX(bits) for bits in _MX_ELEMENTS),
    *(MX(bits, fp8_activations=True, **mode) for bits in _MX_ELEMENTS for mode in _MODES),
    NVFP4(),
    BlockFP8(fp8_activations=False),
    *(BlockFP8(**mode) for mode in _MODES),
)
_INT_NAME: Final = re.compile(
    r"int([0-9]{1,2})(?:-g([0-9]{1,5}))?(-zp)?(-f32)?(-scattered)?(?:(-a8)(-fast|-accurate|-invariant)?)?"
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
    if match := _INT_NAME.fullmatch(recipe.lower()):
        bits, size, zero_points, float32, scattered, fp8, mode = match.groups()
        return Int(
            int(bits),
            int(size) if size else None,
            bool(zero_points),
            float32_scales=bool(float32),
            scattered=bool(scattered),
            fp8_activations=bool(fp8),
            fast_accum=mode == "-fast",
            batch_invariant=mode == "-invariant",
        )
    raise ValueError(
        f"unknown recipe {recipe!r}; expected fp6, fp8-a16, fp8, fp6-a8, fp8-sparse, fp8-sparse-act, "
        "fp8-block, one of their modes (-fast, -accurate, -invariant), 6bit, mxfp4, mxfp6, mxfp8, nvfp4, "
        "intB-gG such as int4-g128, or eXmY with 3 to 8 bits, such as e2m3"
    )


def is_scattered(recipe: object) -> bool:
    return isinstance(recipe, Int) and recipe.scattered
