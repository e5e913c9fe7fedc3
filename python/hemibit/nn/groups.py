"""The scales and zero points of groups: within a portable weight's rows, and as tensors of their own."""

from collections.abc import Mapping
from typing import Final

import torch
from torch import Tensor

from hemibit.ops import bit_streams
from hemibit.ops.formats import SCALE_E8M0, Format

SCALES: Final = "weight_group_scale"
ZERO_POINTS: Final = "weight_zero_point"
_TOP_EXPONENT: Final = 15
"""A row's largest float16 scale lies just below two to this power."""


def split_rows(rows: Tensor, number_format: Format, k: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The codes alone, and the entries of the groups."""
    if not number_format.has_groups:
        return rows, {}
    codes, scales, zero_points = rows.split(list(number_format.row_sections(k)), dim=1)
    entries = {}
    if dtype := number_format.group_dtype:
        entries[SCALES] = bit_streams.from_bytes(scales, dtype)
    if number_format.zero_points:
        spread = bit_streams.unpack(zero_points, number_format.bits, number_format.groups(k))
        entries[ZERO_POINTS] = pack_down(spread, number_format.bits)
    return codes.contiguous(), entries


def join_rows(codes: Tensor, entries: Mapping[str, Tensor], number_format: Format) -> Tensor:
    """The inverse of `split_rows`, for entries of the right dtypes and shapes."""
    sections = [codes]
    if number_format.group_dtype:
        _check_finite(entries[SCALES], number_format)
        sections.append(bit_streams.as_bytes(entries[SCALES]))
    if number_format.zero_points:
        spread = unpack_down(entries[ZERO_POINTS], number_format.bits, len(codes))
        sections.append(bit_streams.pack(spread, number_format.bits))
    return torch.cat([each.to(codes.device) for each in sections], dim=1) if len(sections) > 1 else codes


def pack_down(zero_points: Tensor, bits: int) -> Tensor:
    """Packs [N, G] along N, so that a weight can be cut between any two groups."""
    return bit_streams.pack(zero_points.t(), bits).t().contiguous()


def unpack_down(packed: Tensor, bits: int, n: int) -> Tensor:
    return bit_streams.unpack(packed.t(), bits, n).t()


def as_float16(scales: Tensor) -> tuple[Tensor, Tensor]:
    """[N, G] scales as float16, and the power of two for each row that restores them.

    That is exact for float16, and for bfloat16 unless a row's scales differ by a factor of over 2^31.
    """
    scales = scales.float()
    largest = scales.abs().amax(dim=1) if scales.shape[1] else scales.new_zeros(len(scales))
    exponent = (torch.frexp(largest).exponent - _TOP_EXPONENT).clamp(min=-126)
    row_scale = ((torch.where(largest > 0, exponent, 0) + 127) << 23).view(torch.float32)
    return (scales / row_scale[:, None]).half(), row_scale


def _check_finite(scales: Tensor, number_format: Format) -> None:
    if scales.is_meta:
        return
    is_nan = scales == 0xFF if number_format.group_scale == SCALE_E8M0 else ~scales.float().isfinite()
    if is_nan.any():
        raise ValueError("the scales of its groups must be finite, but hold NaN or infinity")
