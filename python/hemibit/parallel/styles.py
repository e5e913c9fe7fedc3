"""The styles for `parallelize_module`. PyTorch's own cannot split a layer's resident codes."""

from typing import Any, TypeGuard

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import parallel

from hemibit.nn.linear import Linear
from hemibit.nn.module import QuantizedModule
from hemibit.parallel.layers import ColumnParallelLinear, RowParallelLinear


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style of this name, which also turns an hb.Linear into a ColumnParallelLinear."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _is_ours(module):
            return super()._apply(module, device_mesh)
        return ColumnParallelLinear.shard_(module, device_mesh, **_options(self))


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style of this name, which also turns an hb.Linear into a RowParallelLinear."""

    def __init__(self, *, reduce_dtype: torch.dtype = torch.float32, **options: Any) -> None:
        super().__init__(**options)
        self.reduce_dtype = reduce_dtype

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _is_ours(module):
            return super()._apply(module, device_mesh)
        return RowParallelLinear.shard_(module, device_mesh, reduce_dtype=self.reduce_dtype, **_options(self))


def _is_ours(module: nn.Module) -> TypeGuard[Linear]:
    if isinstance(module, QuantizedModule) and not isinstance(module, Linear):
        raise TypeError(
            "a quantized embedding table cannot be sharded by this style; without one it stays whole, "
            "and TablewiseParallel shards an hb.EmbeddingBagCollection"
        )
    return isinstance(module, Linear)


def _options(style: ColwiseParallel | RowwiseParallel) -> dict[str, Any]:
    return {
        "input_layout": style.input_layouts[0],
        "output_layout": style.output_layouts[0],
        "use_local_output": style.use_local_output,
        "src_data_rank": style.src_data_rank,
    }
