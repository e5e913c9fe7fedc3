"""A quantized weight matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from hemibit.kernels import apply_environment
from hemibit.ops import functional, sparse_ops
from hemibit.ops.native import LAYOUT_ROWS, check_device, check_dtype, check_float, ops
from hemibit.ops.row_error import relative_error
from hemibit.recipes import Recipe, SparseFP8, as_recipe

CANNOT_DISTRIBUTE: Final = (
    "PyTorch's styles cannot split a quantized layer; use those of the same names in hemibit.parallel"
)


@dataclass(eq=False, repr=False)
class QuantizedWeight:
    """An [N, K] weight in the layout that its device's kernels stream; `F.linear` accepts it.

    It is not a tensor. Any other use goes through `dequantize()`.
    """

    codes: Tensor
    scale: Tensor
    recipe: Recipe
    layout: int
    in_features: int
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.scale.shape[0], self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The memory that codes, scales and padding take."""
        return self.codes.nbytes + self.scale.nbytes

    @property
    def is_leaf(self) -> NoReturn:
        """The first thing that `distribute_tensor` reads."""
        raise TypeError(CANNOT_DISTRIBUTE)

    @property
    def description(self) -> tuple[int, ...]:
        """What the native linear operators need to know beside the two tensors."""
        return *self.recipe.format, self.layout, self.in_features, *self.recipe.options

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense [N, K] weight, by default in the weight's dtype."""
        dtype = dtype or self.dtype
        check_dtype("dtype", dtype)
        w: Tensor = ops.dequantize(
            self.codes, self.scale.detach(), *self.recipe.format, self.layout, self.in_features, dtype
        )
        return w

    def kernel_for(self, m: int) -> str:
        """The name of the kernel that `m` tokens would run, under the present autocast state."""
        if self.codes.is_meta:
            return "none"
        dtype = functional.autocast_dtype(self.codes) or self.dtype
        return str(ops.linear_kernel(self.codes, self.scale.detach(), *self.description, m, dtype))

    def to(
        self, device: torch.device | str | int | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> QuantizedWeight:
        """The same weight for another device or activation dtype. Codes and scales keep their values."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        device = self.device if device is None else torch.device(device)
        dtype = dtype or self.dtype
        layout = resident_layout(self.recipe, device, dtype)
        if layout == self.layout:
            return replace(self, codes=self.codes.to(device), scale=self.scale.to(device), dtype=dtype)
        return from_rows(self.rows().to(device), self.scale.to(device), self.recipe, self.in_features, dtype)

    def rows(self) -> Tensor:
        """The codes in the portable layout: uint8 [N, ceil(K * bits / 8)], lowest bits first."""
        out = self.codes.new_empty(rows_shape(self.recipe, *self.shape))
        ops.repack(self.codes, *self.recipe.format, self.layout, *self.shape, LAYOUT_ROWS, out)
        return out

    def load_rows_(self, rows: Tensor) -> None:
        """Packs portable codes into the existing storage."""
        rows = rows.to(self.device).contiguous()
        ops.repack(rows, *self.recipe.format, LAYOUT_ROWS, *self.shape, self.layout, self.codes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles hold the portable layout, so they open on any device and under any later kernels.
        return from_rows, (self.rows(), self.scale.detach(), self.recipe, self.in_features, self.dtype)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.recipe.name}, {list(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Tensor:
        if func is not F.linear:
            raise TypeError(
                f"a quantized weight works with torch.nn.functional.linear only, got {func.__name__}; "
                "use its dequantize(), or leave the layer out with filter_fn"
            )
        return _linear(*args, **(kwargs or {}))


def _linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError("a quantized weight must be the second argument of linear")
    return functional.linear(input, weight.codes, weight.scale, bias, weight.description, weight.dtype)


def rows_shape(recipe: Recipe, n: int, k: int) -> tuple[int, int]:
    """The shape of an [n, k] weight's codes in the portable layout."""
    return n, ops.packed_bytes(*recipe.format, LAYOUT_ROWS, 1, k)


def resident_layout(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> int:
    check_device("a quantized weight", device)
    check_dtype("a quantized weight", dtype)
    return int(ops.resident_layout(*recipe.format, device.type == "cuda", dtype, recipe.fp8_activations))


def empty_weight(recipe: Recipe, n: int, k: int, device: torch.device, dtype: torch.dtype) -> QuantizedWeight:
    """A weight whose codes and scales are yet to be written."""
    apply_environment()
    layout = resident_layout(recipe, device, dtype)
    # A layer that was converted under inference_mode must still work outside it.
    with torch.inference_mode(False):
        codes = torch.empty(ops.packed_bytes(*recipe.format, layout, n, k), dtype=torch.uint8, device=device)
        scale = torch.empty(n, dtype=torch.float32, device=device)
    return QuantizedWeight(codes, scale, recipe, layout, k, dtype)


def from_rows(rows: Tensor, scale: Tensor, recipe: Recipe, k: int, dtype: torch.dtype) -> QuantizedWeight:
    """The weight that portable codes stand for, on their device. Pickles refer to this function by name."""
    weight = empty_weight(recipe, rows.shape[0], k, rows.device, dtype)
    weight.load_rows_(rows)
    weight.scale.copy_(scale.detach().reshape(-1))
    return weight


def check_weight(name: str, w: Tensor, recipe: Recipe) -> None:
    """Refuses what cannot be quantized."""
    check_float(name, w)
    if w.ndim != 2:
        raise ValueError(f"{name} must have shape [N, K], got {list(w.shape)}")
    ops.packed_bytes(*recipe.format, LAYOUT_ROWS, *w.shape)  # the size limit, before any reading
    if w.numel() > 0 and not w.is_meta and not all(math.isfinite(v) for v in torch.aminmax(w.detach())):
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    if isinstance(recipe, SparseFP8) and not recipe.prune:
        sparse_ops.check_sparse(name, w, sparse_ops.HOW_TO_PRUNE)


def quantize_checked(w: Tensor, recipe: Recipe) -> tuple[QuantizedWeight, float]:
    """Quantizes a weight that passed `check_weight`, and returns its relative error in Frobenius norm too."""
    rows, scale, errors = ops.quantize(w.detach(), *recipe.format, LAYOUT_ROWS, True)
    weight = from_rows(rows, scale, recipe, w.shape[1], w.dtype)
    if w.is_meta:
        return weight, math.nan
    return weight, relative_error(errors.sum(0))


def quantize_weight(w: Tensor, recipe: Recipe | str) -> QuantizedWeight:
    """Quantizes an [N, K] weight on its device, for `torch.nn.functional.linear(x, weight)`."""
    recipe = as_recipe(recipe)
    check_weight("the weight", w, recipe)
    return quantize_checked(w, recipe)[0]
