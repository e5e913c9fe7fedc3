"""Rows of small codes, packed from the lowest bit up or spread to a byte each."""

import torch
from torch import Tensor

from hemibit.ops.formats import FAMILY_INT, Format
from hemibit.ops.native import LAYOUT_BYTES, LAYOUT_ROWS, ops


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [R, C] as uint8 [R, ceil(C * bits / 8)]. Bits above a code's width are ignored."""
    out = codes.new_empty(len(codes), -(-codes.shape[1] * bits // 8))
    ops.repack(codes.contiguous(), _id(bits), LAYOUT_BYTES, *codes.shape, LAYOUT_ROWS, out)
    return out


def unpack(rows: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes in each row of a matrix, whose integers may be of any width."""
    out = rows.new_empty(len(rows), count, dtype=torch.uint8)
    ops.repack(trim(rows, bits, count), _id(bits), LAYOUT_ROWS, *out.shape, LAYOUT_BYTES, out)
    return out


def trim(rows: Tensor, bits: int, count: int) -> Tensor:
    """The bytes that hold each row's first `count` codes."""
    return as_bytes(rows)[:, : -(-count * bits // 8)].contiguous()


def as_bytes(matrix: Tensor) -> Tensor:
    # A dimension of size 1 may have any stride, which view() would refuse.
    n, k = matrix.shape
    return matrix.detach().contiguous().as_strided((n, k), (k, 1)).view(torch.uint8)


def from_bytes(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of uint8 rows as wider elements. Each row is padded with zeros to a whole one."""
    out = rows.new_zeros(len(rows), -(-rows.shape[1] // dtype.itemsize), dtype=dtype)
    as_bytes(out)[:, : rows.shape[1]] = rows
    return out


def _id(bits: int) -> int:
    return Format(0, bits - 1, FAMILY_INT).id
