"""The shapes of the 2:4 and feed-forward operators, and the check that a matrix is 2:4."""

import math
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.ops.native import check_devices, linear_shape, ops

HOW_TO_PRUNE: Final = "to drop the smaller ones, use hb.SparseFP8(prune=True), or --prune"


def check_sparse(name: str, matrix: Tensor, remedy: str) -> None:
    """Refuses a float or FP8 tensor that has a group of more than two non-zeros, and names the first."""
    if matrix.is_meta:
        return
    places = ops.survey(matrix.detach(), False)[:, 2]
    if len(rows := (places >= 0).nonzero()):
        row = int(rows[0])
        column = int(places[row])
        raise ValueError(
            f"{name} is not 2:4 sparse: row {row} has more than two non-zeros among the four from column "
            f"{column}; {remedy}"
        )


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _compressed(dense: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    *rows, k = dense.shape
    return (
        dense.new_empty((*rows, _round_up(k, 32) // 2), dtype=dtype),
        dense.new_empty((_round_up(math.prod(rows), 64), _round_up(k, 128) // 8), dtype=torch.uint8),
    )


@torch.library.register_fake("hemibit::prune")
def _prune_shape(w: Tensor) -> Tensor:
    return w.new_empty(w.shape)


@torch.library.register_fake("hemibit::survey")
def _survey_shape(x: Tensor, _: bool) -> Tensor:
    return x.new_empty((math.prod(x.shape[:-1]), 3), dtype=torch.int64)


@torch.library.register_fake("hemibit::compress")
def _compress_shape(q: Tensor) -> tuple[Tensor, Tensor]:
    return _compressed(q, q.dtype)


@torch.library.register_fake("hemibit::decompress")
def _decompress_shape(values: Tensor, meta: Tensor, cols: int) -> Tensor:
    check_devices(values, meta)
    return values.new_empty((*values.shape[:-1], cols))


@torch.library.register_fake("hemibit::sparsify")
def _sparsify_shape(x: Tensor, scale: Tensor | None, dtype: torch.dtype, *_: bool) -> tuple[Tensor, ...]:
    check_devices(x, scale)
    return *_compressed(x, dtype), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


@torch.library.register_fake("hemibit::mlp")
def _mlp_shape(x: Tensor, *layers: Any) -> Tensor:
    for codes, scale, bias, description in (layers[:4], layers[4:]):
        x = linear_shape(x, codes, scale, bias, *description)
    return x
