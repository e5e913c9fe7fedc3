"""The quantized weight of a linear layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit.kernels import apply_environment
from hemibit.nn.dispatch import VirtualTensor
from hemibit.nn.six_bits import best_for
from hemibit.nn.tensor import Portable, QuantizedTensor
from hemibit.ops import functional, sparse_ops
from hemibit.ops.formats import Description
from hemibit.ops.native import ACTIVATIONS_E4M3, LAYOUT_ROWS, check_device, check_dtype, check_float, ops
from hemibit.ops.row_error import relative_error
from hemibit.recipes import Int, Recipe, SixBit, SparseActivationFP8, SparseFP8, as_recipe, is_scattered


class QuantizedWeight(QuantizedTensor):
    """An [N, K] weight, as codes in the layout that its device's kernels read, and their scales.

    `F.linear` multiplies by the codes. Other operators read the dequantized values, or quantize new ones.
    """

    inner_names = ("codes", "scale", "order")

    scale: Tensor
    order: Tensor | None
    """With scattered groups, the codes are sorted by group, and this has the true column of each."""
    recipe: Recipe
    # A layer reads these three on every call, and plain attributes are quicker to read than a tensor's own.
    description: Description
    activation_dtype: torch.dtype
    prunes_input: bool

    @classmethod
    def around(
        cls, inner: Sequence[Tensor], recipe: Recipe, shape: Sequence[int], dtype: torch.dtype
    ) -> Self:
        if isinstance(recipe, SixBit):
            raise ValueError("6bit chooses a format by a layer's weights; without them, name e2m3 or fp6")
        weight = cls._blank(shape, inner[0].device, dtype)
        weight.codes, weight.scale, weight.order = (
            inner[0],
            inner[1],
            inner[2] if is_scattered(recipe) else None,
        )
        weight.recipe = recipe
        layout = resident_layout(recipe, weight.codes.device, dtype)
        weight.description = Description(
            recipe.format.id, layout, int(shape[0]), int(shape[1]), *recipe.options
        )
        weight.activation_dtype = dtype
        weight.prunes_input = isinstance(recipe, SparseActivationFP8) and not recipe.applies_activation
        return weight

    @classmethod
    def empty(cls, recipe: Recipe, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Self:
        apply_environment()
        size = ops.packed_bytes(recipe.format.id, resident_layout(recipe, device, dtype), *shape)
        # A layer that was converted under inference_mode must still work outside it.
        with torch.inference_mode(False):
            codes = torch.empty(size, dtype=torch.uint8, device=device)
            scale = torch.empty(
                math.prod(recipe.format.scale_shape(*shape)), dtype=torch.float32, device=device
            )
            order = unsorted(recipe, shape[1], device)
        return cls.around((codes, scale, *order), recipe, shape, dtype)

    @staticmethod
    def check(name: str, values: Tensor, recipe: Recipe) -> None:
        check_weight(name, values, recipe)

    @staticmethod
    def encode(values: Tensor, recipe: Recipe) -> tuple[Portable, float]:
        rows, scale, errors = ops.quantize(values.detach(), recipe.format.id, LAYOUT_ROWS, True)
        scale = scale.view(recipe.format.scale_shape(*values.shape))
        portable = rows, scale, *unsorted(recipe, values.shape[1], values.device)
        return portable, math.nan if values.is_meta else relative_error(errors.sum(0))

    def rows(self) -> Tensor:
        """The portable layout: uint8 rows of codes, lowest bits first, and then of what their groups hold."""
        out = self.codes.new_empty(rows_shape(self.recipe, *self.shape))
        ops.repack(self.codes, *self.description.matrix, LAYOUT_ROWS, out)
        return out

    def portable(self) -> Portable:
        scale, *order = (each.clone() for each in self.memory()[1:])
        return self.rows(), scale.view(self.recipe.format.scale_shape(*self.shape)), *order

    def load_(self, portable: Portable) -> None:
        rows, *others = portable
        rows = rows.to(self.device).contiguous()
        ops.repack(rows, self.recipe.format.id, LAYOUT_ROWS, *self.shape, self.description.layout, self.codes)
        for own, other in zip(self.memory()[1:], others, strict=True):
            own.copy_(other.detach().reshape(-1))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.activation_dtype
        check_dtype("dtype", dtype)
        w: Tensor = ops.dequantize(self.codes, self.scale, *self.description.matrix, dtype)
        return w if self.order is None else w.index_select(1, self.order.argsort())

    def _encode_changes(self, values: Tensor) -> Portable:
        if self.order is None or self.is_meta or values.shape[1:] != self.shape[1:]:
            return super()._encode_changes(values)
        assert isinstance(self.recipe, Int)
        by_group = self.around(self.memory(), replace(self.recipe, scattered=False), self.shape, self.dtype)
        order = self.order.to(values.device)
        return *by_group._encode_changes(values.index_select(1, order)), order

    def has_layout_for(self, device: torch.device, dtype: torch.dtype) -> bool:
        return resident_layout(self.recipe, device, dtype) == self.description.layout

    def kernel_for(self, m: int) -> str:
        """The name of the kernel that `m` tokens would run, under the present autocast state."""
        if self.is_meta:
            return "none"
        dtype = functional.autocast_dtype(self.codes) or self.dtype
        description = _for_pruned_input(self.description) if self.prunes_input else self.description
        return str(ops.linear_kernel(self.codes, self.scale, *description, m, dtype))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and _suits_the_kernels(*args, **kwargs):
            return linear(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, in one native call."""
    description = weight.description
    if weight.prunes_input:
        input, description = functional.keep_two_of_four(input), _for_pruned_input(description)
    elif weight.order is not None:
        input = functional.sort_columns(input, weight.order)
    return functional.linear(input, weight.codes, weight.scale, bias, description, weight.activation_dtype)


def unsorted(recipe: Recipe, k: int, device: torch.device) -> list[Tensor]:
    """The order of columns that stay where they are, if the recipe has an order."""
    return [torch.arange(k, dtype=torch.int32, device=device)] if is_scattered(recipe) else []


def _suits_the_kernels(input: object, weight: object, bias: object = None) -> bool:
    return isinstance(weight, QuantizedWeight) and not isinstance(input, VirtualTensor)


def _for_pruned_input(description: Description) -> Description:
    return Description(*description.matrix, ACTIVATIONS_E4M3, description.accumulation)


def rows_shape(recipe: Recipe, n: int, k: int) -> tuple[int, int]:
    """The shape of an [n, k] weight's codes in the portable layout."""
    return n, recipe.format.row_bytes(k)


def resident_layout(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> int:
    check_device("a quantized weight", device)
    check_dtype("a quantized weight", dtype)
    return int(ops.resident_layout(recipe.format.id, device.type == "cuda", dtype, recipe.fp8_activations))


def check_weight(name: str, w: Tensor, recipe: Recipe) -> None:
    """Refuses what cannot be quantized."""
    check_float(name, w)
    if w.ndim != 2:
        raise ValueError(f"{name} must have shape [N, K], got {list(w.shape)}")
    ops.packed_bytes(recipe.format.id, LAYOUT_ROWS, *w.shape)  # the size limit, before any reading
    if w.numel() > 0 and not w.is_meta and not all(math.isfinite(v) for v in torch.aminmax(w.detach())):
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    if isinstance(recipe, SparseFP8) and not recipe.prune:
        sparse_ops.check_sparse(name, w, sparse_ops.HOW_TO_PRUNE)


def quantize_checked(w: Tensor, recipe: Recipe) -> tuple[QuantizedWeight, float]:
    """Quantizes a weight that passed `check_weight`, and returns its relative error in Frobenius norm too."""
    portable, error = QuantizedWeight.encode(w, recipe)
    return QuantizedWeight.from_portable(portable, recipe, w.shape, w.dtype), error


def quantize_weight(w: Tensor, recipe: Recipe | str) -> QuantizedWeight:
    """Quantizes an [N, K] weight on its device, for `torch.nn.functional.linear(x, weight)`."""
    recipe = as_recipe(recipe)
    check_weight("the weight", w, recipe)
    return quantize_checked(w, best_for([w]) if isinstance(recipe, SixBit) else recipe)[0]
