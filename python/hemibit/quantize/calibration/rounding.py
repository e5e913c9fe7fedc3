"""Rounds one weight so that its layer's outputs change least: a scale search, then GPTQ's error feedback.

With the inputs' Hessian H = X^T X and the rounding errors E, the outputs' squared error is trace(E H E^T).
Let H = R R^T, with R upper triangular. Then column j adds R[j, j]^2 times the square of its own error plus
the earlier columns' errors, weighted by R[:j, j] / R[j, j]. So the columns are rounded in turn, each to the
value that cancels that sum. Those with the largest inputs go first, while many are left to make up for them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit import sparse
from hemibit.nn.tensor import Portable
from hemibit.nn.weight import unsorted
from hemibit.ops.native import LAYOUT_ROWS, ops
from hemibit.recipes import FP8, Recipe, SparseFP8

_BLOCK: Final = 128
_TOKENS_AT_ONCE: Final = 4096
_COLUMNS_AT_ONCE: Final = 384
_DAMPING: Final = 0.05
"""The share by which the Hessian's diagonal is raised, which keeps the feedback from fitting noise."""
_LEAST_RANK: Final = 0.05
"""A Hessian counts as singular if a smaller share of its columns adds more than the damping does."""


class UnusableError(Exception):
    """The inputs cannot guide the rounding. The message is the reason that a report gives."""


@dataclass(frozen=True)
class Feedback:
    energy: Tensor
    """The Hessian's diagonal, over its largest."""
    order: Tensor
    """The columns in the order of rounding."""
    shares: Tensor
    """In that order, R with each column divided by its diagonal, and R's squared diagonal in its place."""


def hessian_of(inputs: Iterable[Tensor], k: int, device: torch.device) -> Tensor:
    """X^T X for the tokens of all inputs, or a ValueError if those are not finite.

    Each token is scaled to a length of 1. A language model has a few tokens that are thousands of times
    longer than the others, and the rounding would otherwise serve those alone.
    """
    hessian, tokens = torch.zeros(k, k, dtype=torch.float32, device=device), 0
    for x in (part for each in inputs for part in each.reshape(-1, k).split(_TOKENS_AT_ONCE)):
        x, tokens = x.to(device, torch.float32), tokens + len(x)
        x = F.normalize(x, eps=torch.finfo(x.dtype).tiny)
        for start in range(0, k, _COLUMNS_AT_ONCE):  # the upper triangle is enough
            end = start + _COLUMNS_AT_ONCE
            hessian[start:end, start:].addmm_(x[:, start:end].T, x[:, start:])
    if not hessian.diagonal().isfinite().all():
        raise ValueError("its input holds NaN or infinity while calibrating; try bfloat16 or float32")
    if tokens < k:
        raise UnusableError("it saw fewer tokens than it has inputs" if tokens else "no token reached it")
    return hessian.triu_().add_(hessian.triu(1).T)


def feedback_of(hessian: Tensor, by_fours: bool) -> Feedback:
    """`by_fours` keeps each 2:4 group together in the order."""
    if not (energy := hessian.diagonal()).all():
        raise UnusableError("one of its inputs was always zero")
    order = _order(energy, by_fours)
    # The Cholesky factor of the reversed matrix is R, reversed. Scaling to a diagonal of 1 keeps it accurate.
    backwards = order.flip(0)
    size = energy[backwards].sqrt()
    correlation = hessian[backwards][:, backwards].div_(size).div_(size[:, None])
    correlation.diagonal().add_(_DAMPING)
    lower, failed = torch.linalg.cholesky_ex(correlation)
    del correlation
    pivots = lower.diagonal().square()
    if failed or (pivots > 2 * _DAMPING).float().mean() < _LEAST_RANK:
        raise UnusableError("its inputs were too much alike, which makes their Hessian singular")
    shares = lower.mul_(size[:, None] / size.max()).flip(0, 1).contiguous()
    diagonal = shares.diagonal().clone()
    shares.div_(diagonal).diagonal().copy_(diagonal.square())
    return Feedback(energy / energy.max(), order, shares)


def _order(energy: Tensor, by_fours: bool) -> Tensor:
    width = 4 if by_fours else 1
    whole = len(energy) // width * width
    columns = torch.arange(len(energy), device=energy.device)
    runs = energy[:whole].view(-1, width).sum(1).argsort(descending=True, stable=True)
    order = columns[:whole].view(-1, width)[runs]
    within = energy[order].argsort(dim=1, descending=True, stable=True)
    return torch.cat([order.gather(1, within).flatten(), columns[whole:]])


def round_weight(w: Tensor, recipe: Recipe, feedback: Feedback) -> tuple[Portable, float]:
    """The codes and scales of a weight that passed `check_weight`, and their relative error."""
    (n, k), prunes = w.shape, isinstance(recipe, SparseFP8)
    number_format = FP8().format if prunes else recipe.format
    if prunes:  # the kept weights grow to stand in for the others, and e4m3 has range to spare
        rows, scale, _ = ops.quantize(w, number_format.id, LAYOUT_ROWS, False)
        scale *= 4
    else:
        rows, scale = ops.search_scales(w, feedback.energy, number_format.id)
    errors = w.index_select(1, feedback.order).float()
    norm = torch.linalg.vector_norm(errors)
    for start in range(0, k, _BLOCK):
        block = slice(start, start + _BLOCK)
        own = errors[:, block].clone(memory_format=torch.contiguous_format)
        targets = torch.addmm(own, errors[:, :start], feedback.shares[:start, block])
        columns, shares = feedback.order[block].int(), feedback.shares[block, block].contiguous()
        ops.round_columns(rows, scale, number_format.id, n, k, columns, own, targets, shares, prunes)
        errors[:, block] = own
    error = float(torch.linalg.vector_norm(errors) / norm) if norm > 0 else 0.0
    if prunes:
        return sparse.weight_from(rows.view(torch.float8_e4m3fn), scale, recipe).portable(), error
    return (rows, scale.view(number_format.scale_shape(n, k)), *unsorted(recipe, k, w.device)), error
