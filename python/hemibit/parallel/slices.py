"""A rank's slice of a tensor, on a mesh of one dimension."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}; see DeviceMesh.from_group")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, got {mesh.ndim}; pass a part, such as mesh['tp']")


def own_slice(size: int, mesh: DeviceMesh) -> slice:
    """This rank's part of a dimension, as DTensor splits it: the last parts may be short or empty."""
    step, rank = -(-size // mesh.size()), mesh.get_local_rank()
    return slice(min(size, rank * step), min(size, (rank + 1) * step))


def from_slice(local: Tensor, mesh: DeviceMesh, placement: Placement, shape: Sequence[int]) -> DTensor:
    """The DTensor of a slice. The whole shape must be given, since an uneven slice does not imply it."""
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, [placement], shape=whole.shape, stride=whole.stride())
