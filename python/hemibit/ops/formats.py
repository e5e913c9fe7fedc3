"""What a quantized matrix is: hemibit::Format, as the native operators take it."""

from typing import Final, NamedTuple, Self

# The values of hemibit::Family. A state_dict stores them, so they never change.
FAMILY_FPX: Final = 0
FAMILY_FP8: Final = 1
FAMILY_FP8_SPARSE: Final = 2

_FIELD_BITS: Final = (8, 8, 8, 16, 16)


class Format(NamedTuple):
    """An element of `ebits` and `mbits`, and the block that shares a scale. A side of 0 spans the matrix."""

    ebits: int
    mbits: int
    family: int = FAMILY_FPX
    scale_rows: int = 1
    scale_columns: int = 0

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
        return element + (
            "" if self.is_row_scaled else f" in blocks of {self.scale_rows} x {self.scale_columns}"
        )

    @property
    def is_sparse(self) -> bool:
        return self.family == FAMILY_FP8_SPARSE

    @property
    def is_ocp(self) -> bool:
        """Whether the element is OCP FP8, whose last code is NaN."""
        return self.family != FAMILY_FPX

    @property
    def is_row_scaled(self) -> bool:
        return (self.scale_rows, self.scale_columns) == (1, 0)

    @property
    def largest_code(self) -> float:
        """The largest magnitude of an element before its scale is applied."""
        if self.is_ocp:
            return 448.0 if self.ebits == 4 else 57344.0
        return (2 - 2.0**-self.mbits) * 2.0 ** (1 << (self.ebits - 1))

    def row_bytes(self, k: int) -> int:
        """The size of a row of k codes in the portable layout."""
        return (k + 7) // 8 * 5 if self.is_sparse else (k * (1 + self.ebits + self.mbits) + 7) // 8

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
