"""Tensor parallelism for quantized layers; docs/parallel.md describes it."""

from hemibit.parallel.layers import ColumnParallelLinear, RowParallelLinear
from hemibit.parallel.loading import load_
from hemibit.parallel.styles import ColwiseParallel, RowwiseParallel
from hemibit.parallel.tables import TablewiseParallel

__all__ = [
    "ColumnParallelLinear",
    "ColwiseParallel",
    "RowParallelLinear",
    "RowwiseParallel",
    "TablewiseParallel",
    "load_",
]
