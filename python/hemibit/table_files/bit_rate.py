"""Checks packed rows against the bit rate that the user gave for them.

Rows from FBGEMM and PyTorch do not record their rate, and at a wrong one they decode to garbage without an
error. Both checks here refuse only on evidence, so rows that show nothing pass.
"""

from typing import Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bytes: TypeAlias = NDArray[np.uint8]
Mask: TypeAlias = NDArray[np.bool_]

_ENOUGH_ROWS: Final = 40
"""Chance makes this many independent rows agree once in 2^40 tables."""
_GPU_PADDING: Final = 3
"""FBGEMM's CUDA kernel pads 8-bit codes with up to this many uninitialized bytes."""


def impossible_rows(rows: Bytes, bits: int) -> Mask:
    """The rows whose scale no quantizer would write at this rate. Wrong rates give about half of them."""
    codes, scale, bias = _split(rows, bits)
    if bits == 8:
        # The epsilon in the quantizer's divisor makes all codes zero in a row this narrow.
        negative, vanishing, codes = scale < 0, scale < 1e-27, codes[:, :-_GPU_PADDING]
    else:
        # A scale is negative only where rounding to float16 lifted the bias above the row's maximum.
        negative, vanishing = scale < -(abs(bias) * 2.0**-10 + 2.0**-24), scale == 0
    impossible: Mask = negative | (vanishing & codes.any(1))
    return impossible


def other_rate(sample: Bytes, bits: int) -> str | None:
    """The rate that the codes of a sample of rows show, if it is clearly not `bits`.

    A row's minimum and maximum get the lowest and the highest code, so at the right rate every row has both.
    That alone proves nothing against a rate, because FBGEMM can also quantize to limits that it is given.
    """
    codes, scale, bias = _split(sample, 4)
    # In the other rows, rounding the scale and bias to float16 can keep the extremes from those codes.
    precise = (scale >= 2.0**-14) & (abs(bias) * 2.0**-10 < scale) & codes.any(1)
    rows, codes = sample[precise], np.unique(codes[precise], axis=0)
    if len(codes) < _ENOUGH_ROWS or not _has_extremes(_unpack(codes, 2), 2).all():
        return None
    if bits == 8:
        return "4 or 2" if _has_half_scales(rows) and not impossible_rows(sample, 4).any() else None
    if _extremes_are_aligned(codes, 8) or _has_float_scales(rows):
        return "8"
    # Read as pairs of 2-bit codes, the low half of a 4-bit code is noise and its high half follows the data.
    low, high = (np.isin(_unpack(codes, 2)[:, half::2], (1, 2)).mean() for half in (0, 1))
    lacking = np.count_nonzero(~_has_extremes(_unpack(codes, 4), 4))
    if bits == 4:
        return "2" if lacking >= _ENOUGH_ROWS and low > 0.56 and abs(high - low) < 0.05 else None
    halves_differ = lacking == 0 and 0.45 < low < 0.55 and high > 0.7
    return "4" if halves_differ or _extremes_are_aligned(codes, 4) else None


def _split(rows: Bytes, bits: int) -> tuple[Bytes, NDArray[np.float64], NDArray[np.float64]]:
    """The codes, the scale and the bias."""
    dtype = np.dtype("<f4" if bits == 8 else "<f2")
    start = rows.shape[1] - 2 * dtype.itemsize
    with np.errstate(invalid="ignore"):  # the bytes may be a signalling NaN
        scale, bias = np.nan_to_num(
            rows[:, start:].copy().view(dtype).astype(np.float64), posinf=0, neginf=0
        ).T
    return rows[:, :start], scale, bias


def _unpack(codes: Bytes, bits: int) -> Bytes:
    parts = [(codes >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(len(codes), -1).astype(np.uint8, copy=False)


def _has_extremes(codes: Bytes, bits: int) -> Mask:
    both: Mask = (codes == 0).any(1) & (codes == 2**bits - 1).any(1)
    return both


def _has_half_scales(rows: Bytes) -> bool:
    """Whether many rows, each with a bias of its own, lack the extreme codes that 8-bit rows would have."""
    codes, scale, bias = _split(rows, 8)
    lacking = (scale > 1e-7) & ~_has_extremes(codes, 8)  # narrower rows do not reach the highest code
    return len(np.unique(bias[lacking])) >= _ENOUGH_ROWS


def _has_float_scales(rows: Bytes) -> bool:
    """Whether every row reads as 8-bit values around zero. This finds clipped rows, which share one bias."""
    if rows.shape[1] <= 8:
        return False
    codes, scale, bias = _split(rows, 8)
    return bool((_has_extremes(codes, 8) & (-bias < 255 * scale) & (255 * scale < -8 * bias)).all())


def _extremes_are_aligned(packed: Bytes, bits: int) -> bool:
    """Whether every row has the extreme codes of this rate, and many lose them when shifted by half a code.

    Pairs of narrower codes would show the extremes equally often at either offset, unless the columns come in
    equal pairs. Those use few of the codes.
    """
    codes, half = _unpack(packed, bits), bits // 2
    shifted = (codes >> half) | (np.roll(codes, -1, 1) & (2**half - 1)) << half
    return bool(
        _has_extremes(codes, bits).all()
        and np.count_nonzero(~_has_extremes(shifted.astype(np.uint8), bits)) >= _ENOUGH_ROWS
        and len(np.unique(codes)) > 0.75 * 2**bits
    )
