"""What a quantized matrix is: hemibit::Format, as the native operators take it."""

from typing import Final, NamedTuple, Self

import torch

# The values of hemibit::Family and hemibit::GroupScale. A state_dict stores them, so they never change.
FAMILY_FPX: Final = 0
FAMILY_FP8: Final = 1
FAMILY_FP8_SPARSE: Final = 2
FAMILY_INT: Final = 3
SCALE_NONE: Final = 0
SCALE_FLOAT16: Final = 1
SCALE_FLOAT32: Final = 2
SCALE_E8M0: Final = 3
SCALE_E4M3: Final = 4

GROUP_STEP: Final = 16
"""A group's size is a multiple of this."""
_FIELD_BITS: Final = (4, 4, 4, 14, 14, 16, 4, 1)
_SCALE_DTYPES: Final = {
    SCALE_FLOAT16: torch.float16,
    SCALE_FLOAT32: torch.float32,
    SCALE_E8M0: torch.uint8,
    SCALE_E4M3: torch.float8_e4m3fn,
}


class Format(NamedTuple):
    """An element of `ebits` and `mbits`, the block that shares a float32 scale, and the groups in a row.

    A size of 0 spans the matrix.
    """

    ebits: int
    mbits: int
    family: int = FAMILY_FPX
    scale_rows: int = 1
    scale_columns: int = 0
    group_size: int = 0
    group_scale: int = SCALE_NONE
    zero_points: int = False

    @property
    def id(self) -> int:
        """All fields in one integer, as src/formats/format_id.hpp reads it."""
        number = 0
        for value, bits in zip(self[::-1], _FIELD_BITS[::-1], strict=True):
            number = (number << bits) | value
        return number

    @classmethod
    def from_id(cls, number: int) -> Self:
        fields = []
        for bits in _FIELD_BITS:
            number, value = divmod(number, 1 << bits)
            fields.append(value)
        return cls(*fields)

    @property
    def name(self) -> str:
        element = "fp8-sparse" if self.is_sparse else "fp8" if self.is_ocp else f"e{self.ebits}m{self.mbits}"
        return (
            (f"int{self.bits}" if self.is_integer else element)
            + ("" if self.is_row_scaled else f" in blocks of {self.scale_rows} x {self.scale_columns}")
            + (f" in groups of {self.group_size}" if self.group_size else "")
            + (" with float32 scales" if self.group_scale == SCALE_FLOAT32 else "")
            + (" with zero points" if self.zero_points else "")
        )

    @property
    def bits(self) -> int:
        return 1 + self.ebits + self.mbits

    @property
    def is_integer(self) -> bool:
        return self.family == FAMILY_INT

    @property
    def is_sparse(self) -> bool:
        return self.family == FAMILY_FP8_SPARSE

    @property
    def is_ocp(self) -> bool:
        """Whether the element is OCP FP8, whose last code is NaN."""
        return self.family in (FAMILY_FP8, FAMILY_FP8_SPARSE)

    @property
    def is_row_scaled(self) -> bool:
        return (self.scale_rows, self.scale_columns) == (1, 0)

    @property
    def has_groups(self) -> bool:
        return bool(self.group_size or self.zero_points)

    @property
    def is_row_scaled_minifloat(self) -> bool:
        """Whether the element is a minifloat, and a row's scale is its only one."""
        return self.is_row_scaled and not self.is_integer and not self.has_groups

    @property
    def group_dtype(self) -> torch.dtype | None:
        """The dtype in which the scales of groups are stored. e8m0 is stored as bytes."""
        return _SCALE_DTYPES.get(self.group_scale)

    @property
    def largest_code(self) -> float:
        """The largest magnitude of an element before its scales are applied."""
        if self.is_integer:
            return 2.0**self.bits - 1 if self.zero_points else 2.0**self.mbits
        if self.is_ocp:
            return 448.0 if self.ebits == 4 else 57344.0
        return (2 - 2.0**-self.mbits) * 2.0 ** (1 << (self.ebits - 1))

    def groups(self, k: int) -> int:
        return -(-k // self.group_size) if self.group_size else 1

    def row_sections(self, k: int) -> tuple[int, int, int]:
        """The bytes that a row of k columns has in the portable layout: codes, scales and zero points."""
        return (
            (k + 7) // 8 * 5 if self.is_sparse else (k * self.bits + 7) // 8,
            self.groups(k) * self.group_dtype.itemsize if self.group_dtype else 0,
            (self.groups(k) * self.bits + 7) // 8 if self.zero_points else 0,
        )

    def row_bytes(self, k: int) -> int:
        return sum(self.row_sections(k))

    def scale_shape(self, n: int, k: int) -> tuple[int, ...]:
        """The shape of an [n, k] matrix's scales. It has a second axis only if a row has several."""
        rows = -(-n // self.scale_rows) if self.scale_rows else min(n, 1)
        return (rows, -(-k // self.scale_columns)) if self.scale_columns else (rows,)


class Description(NamedTuple):
    """What the native linear operators need to know of a weight beside its codes and scales."""

    format_id: int
    layout: int
    out_features: int
    in_features: int
    activations: int
    accumulation: int

    @property
    def matrix(self) -> tuple[int, int, int, int]:
        """The fields that describe the weight itself, without what becomes of its input."""
        return self.format_id, self.layout, self.out_features, self.in_features
