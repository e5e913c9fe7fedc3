"""Quantized linear layers that are split over the ranks of a device mesh."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from hemibit.nn.linear import Linear
from hemibit.nn.serialization import entries_of, from_entries, stored_parts
from hemibit.nn.slicing import step_of
from hemibit.nn.weight import QuantizedWeight, linear
from hemibit.ops import functional
from hemibit.ops.formats import SCALE_E8M0, SCALE_FLOAT32
from hemibit.ops.native import check_dtype, check_float
from hemibit.parallel.slices import check_mesh, from_slice, own_slice

_FLOAT16_ROOM = 2.0**15
_LARGEST_DIVISOR = 2.0**11
"""A part that is any larger has a rounding error beyond float16's range, so its sum would mean nothing."""


class ParallelLinear(Linear):
    """One rank's shard of a layer. `weight`, `in_features` and `out_features` describe the shard."""

    mesh: DeviceMesh
    full_shape: torch.Size
    """[N, K] of the whole layer."""
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool

    _weight_placement: ClassVar[Shard]
    _vector_placement: ClassVar[Placement]
    """The placement of the bias."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{type(self).__name__} is made from an hb.Linear, by its shard_(layer, mesh)")

    @classmethod
    def _shard(
        cls,
        layer: Any,
        mesh: DeviceMesh,
        input_layout: Placement,
        output_layout: Placement,
        use_local_output: bool,
        src_data_rank: int | None,
    ) -> Self:
        _check_arguments(layer, mesh, input_layout, output_layout)
        weight, dim = layer.weight, cls._weight_placement.dim
        shape = list(weight.shape)
        shape[dim] = _own_size(weight, dim, mesh)

        def own(tensor: Tensor, placement: Placement) -> Tensor:
            # A broadcast writes into its argument, and a view would keep the whole tensor alive.
            shared = distribute_tensor(
                tensor.detach().clone(), mesh, [placement], src_data_rank=src_data_rank
            )
            return shared.to_local().clone()

        entries = entries_of(weight)
        for key, part in stored_parts(weight.recipe, weight.shape).items():
            axis, stored = part.split_axes[dim], entries[key]
            # Not every backend can send FP8.
            sent = stored.view(torch.uint8) if stored.element_size() == 1 else stored
            entries[key] = own(sent, Replicate() if axis is None else Shard(axis)).view(stored.dtype)
        portable = from_entries(entries, weight.recipe, shape)
        shard = QuantizedWeight.from_portable(portable, weight.recipe, shape, weight.dtype)
        if layer.bias is not None:
            layer.bias = nn.Parameter(own(layer.bias, cls._vector_placement), layer.bias.requires_grad)
        layer.__class__ = cls
        sharded: Self = layer
        sharded.hold_(shard)
        sharded.mesh, sharded.full_shape = mesh, weight.shape
        sharded.input_layout, sharded.output_layout = input_layout, output_layout
        sharded.use_local_output = use_local_output
        return sharded

    def extra_repr(self) -> str:
        shard = f"shard {self.mesh.get_local_rank()} of {self.mesh.size()} of {list(self.full_shape)}"
        return f"{super().extra_repr()}, {shard}"

    def _distributed(self, local: Tensor, placement: Placement, last: int) -> DTensor:
        """An activation as a DTensor. `last` is its whole last dimension, which may be split unevenly."""
        if not _splits_features(placement, local):
            return DTensor.from_local(local, self.mesh, [placement])
        return from_slice(local, self.mesh, Shard(local.ndim - 1), (*local.shape[:-1], last))

    def _local_input(self, x: Tensor, placement: Placement, gradient: Placement) -> Tensor:
        if not isinstance(x, DTensor):
            x = self._distributed(x, self.input_layout, self.full_shape[1])
        return x.redistribute(placements=[placement]).to_local(grad_placements=[gradient])

    def _stored_layouts(self) -> dict[str, tuple[Placement, tuple[int, ...]]]:
        """The placement and the whole shape of each entry of the state_dict that is split or may be."""
        layouts: dict[str, tuple[Placement, tuple[int, ...]]] = {}
        for key, part in stored_parts(self.recipe, self.full_shape).items():
            if part.split_axes != (None, None):
                axis = part.split_axes[self._weight_placement.dim]
                layouts[key] = Replicate() if axis is None else Shard(axis), part.shape
        if self.bias is not None:
            layouts["bias"] = self._vector_placement, (self.full_shape[0],)
        return layouts

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # torch.distributed.checkpoint would take plain tensors for replicas, and keep only one rank's.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, (placement, shape) in () if keep_vars else self._stored_layouts().items():
            local = destination[prefix + key]
            local = local.reshape(*local.shape[:2], *shape[2:])  # the whole layer decides on the third axis
            destination[prefix + key] = from_slice(local, self.mesh, placement, shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        errors: list[str] = args[-1]
        for key, (placement, shape) in self._stored_layouts().items():
            stored = state_dict.get(prefix + key)
            if not isinstance(stored, Tensor) or isinstance(stored, QuantizedWeight):
                continue
            if stored.shape not in (shape, shape[:2], (*shape, 1)):
                errors.append(
                    f"{prefix}{key} must be the whole layer's, {list(shape)}, got {list(stored.shape)}"
                )
                return
            if isinstance(stored, DTensor):
                stored = stored.redistribute(self.mesh, [placement]).to_local()
            elif isinstance(placement, Shard):
                own = own_slice(shape[placement.dim], self.mesh)
                stored = stored.narrow(placement.dim, own.start, own.stop - own.start)
            state_dict[prefix + key] = stored
        super()._load_from_state_dict(state_dict, prefix, *args)


class ColumnParallelLinear(ParallelLinear):
    """Each rank holds some rows of the [N, K] weight, and computes those outputs from the whole input."""

    _weight_placement = _vector_placement = Shard(0)

    @classmethod
    def shard_(
        cls,
        layer: Linear,
        mesh: DeviceMesh,
        *,
        input_layout: Placement | None = None,
        output_layout: Placement | None = None,
        use_local_output: bool = True,
        src_data_rank: int | None = 0,
    ) -> Self:
        """Turns the layer into this rank's shard, in place. By default the outputs stay split."""
        layouts = input_layout or Replicate(), output_layout or Shard(-1)
        return cls._shard(layer, mesh, *layouts, use_local_output, src_data_rank)

    def forward(self, input: Tensor) -> Tensor:
        check_float("x", input)
        # Each rank has only its part of the input's gradient, which DTensor adds up.
        if isinstance(input, DTensor) or not self.input_layout.is_replicate() or input.requires_grad:
            input = self._local_input(input, Replicate(), gradient=Partial())
        y = super().forward(input)
        if self.use_local_output and _splits_features(self.output_layout, y):
            return y
        y = self._distributed(y, Shard(-1), self.full_shape[0]).redistribute(placements=[self.output_layout])
        return y.to_local() if self.use_local_output else y


class RowParallelLinear(ParallelLinear):
    """Each rank holds some columns of the [N, K] weight, and the ranks' products are added up."""

    reduce_dtype: torch.dtype

    _weight_placement = Shard(1)
    _vector_placement = Replicate()

    @classmethod
    def shard_(
        cls,
        layer: Linear,
        mesh: DeviceMesh,
        *,
        input_layout: Placement | None = None,
        output_layout: Placement | None = None,
        use_local_output: bool = True,
        src_data_rank: int | None = 0,
        reduce_dtype: torch.dtype = torch.float32,
    ) -> Self:
        """Turns the layer into this rank's shard, in place. By default the input comes split already."""
        check_dtype("reduce_dtype", reduce_dtype)
        layouts = input_layout or Shard(-1), output_layout or Replicate()
        sharded = cls._shard(layer, mesh, *layouts, use_local_output, src_data_rank)
        sharded.reduce_dtype = reduce_dtype
        return sharded

    def forward(self, input: Tensor) -> Tensor:
        check_float("x", input)
        if isinstance(input, DTensor) or not _splits_features(self.input_layout, input):
            input = self._local_input(input, Shard(-1), gradient=Shard(input.ndim - 1))
        dtype = functional.autocast_dtype(input) or self.dtype
        product = _wide_product(input, self.weight) if dtype == torch.float16 else linear(input, self.weight)
        y: Tensor = product.to(self.reduce_dtype)
        bias: Tensor | None = self.bias
        if self.use_local_output and self.output_layout.is_replicate() and not y.requires_grad:
            dist.all_reduce(y, group=self.mesh.get_group())  # what DTensor would do, without its host time
        else:
            y = DTensor.from_local(y, self.mesh, [Partial()]).redistribute(placements=[self.output_layout])
            bias = None if bias is None else DTensor.from_local(bias, self.mesh, [Replicate()])
        y = (y if bias is None else y + bias).to(dtype)
        return y.to_local() if self.use_local_output and isinstance(y, DTensor) else y


def _wide_product(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """A float16 product in float32, since one rank's part may pass 65504 although the sum does not.

    A token whose product could overflow is first divided by a power of two, which changes no significand.
    """
    if x.numel() == 0 or weight.numel() == 0:
        return linear(x, weight)
    number_format = weight.recipe.format
    if number_format.group_scale in (SCALE_E8M0, SCALE_FLOAT32):
        # Such scales give no bound on the weights. Their kernels read one layout for any dtype.
        with torch.autocast(x.device.type, enabled=False):
            return linear(
                x.float(), weight.around(weight.memory(), weight.recipe, weight.shape, torch.float32)
            )
    group_dtype = number_format.group_dtype
    largest = number_format.largest_code * (torch.finfo(group_dtype).max if group_dtype else 1)
    degree = 2 if getattr(weight.recipe, "applies_activation", False) else 1
    norm = torch.linalg.vector_norm(x.detach(), degree, -1, keepdim=True, dtype=torch.float32)
    bound = norm**degree * (weight.scale.abs().max() * largest / _FLOAT16_ROOM)
    divisor = torch.exp2((bound.clamp(1, _LARGEST_DIVISOR).log2() / degree).ceil())
    y: Tensor = linear(x / divisor.to(x.dtype), weight) * divisor**degree
    return y


def _own_size(weight: QuantizedWeight, dim: int, mesh: DeviceMesh) -> int:
    # If a share is a multiple of the format's step, DTensor cuts every stored tensor at the same places.
    size = weight.shape[dim]
    share = -(-size // mesh.size())
    if mesh.size() > 1 and share % (step := step_of(weight.recipe, dim)):
        kind, unit = ("row", "inputs") if dim else ("column", "outputs")
        raise ValueError(
            f"a {kind}-parallel layer needs a multiple of {step} {unit} on each rank but the last, "
            f"and {size} over {mesh.size()} ranks gives {share}; use other ranks, or leave the layer whole"
        )
    own = own_slice(size, mesh)
    return int(own.stop - own.start)


def _splits_features(placement: Placement, activation: Tensor) -> bool:
    return isinstance(placement, Shard) and placement.dim in (-1, activation.ndim - 1)


def _check_arguments(layer: object, mesh: object, *layouts: object) -> None:
    if isinstance(layer, ParallelLinear):
        raise ValueError(f"the layer is a {type(layer).__name__} already")
    if type(layer) is not Linear:
        raise TypeError(f"expected an hb.Linear, got {type(layer).__name__}; quantize first, then shard")
    check_mesh(mesh)
    for layout in layouts:
        if not isinstance(layout, Placement):
            raise TypeError(f"a layout must be a placement, such as Replicate() or Shard(1), got {layout!r}")
