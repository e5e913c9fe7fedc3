"""The quantized linear layer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hemibit.nn import serialization
from hemibit.nn.weight import CANNOT_DISTRIBUTE, QuantizedWeight, empty_weight, from_rows, quantize_weight
from hemibit.ops import functional
from hemibit.recipes import Recipe, as_recipe


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D, a linear layer whose weight is [K, N]."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_linear(module: nn.Module | None) -> bool:
    """Whether this is an nn.Linear, quantized or not, or a Conv1D."""
    return module is not None and (isinstance(module, nn.Linear) or is_conv1d(module))


def float_weight(module: nn.Module) -> Tensor:
    """The [N, K] weight of an nn.Linear or a Conv1D."""
    if isinstance(module, Linear) or not is_linear(module):
        raise TypeError(
            f"expected an unquantized nn.Linear or Conv1D, got {type(module).__module__}."
            f"{type(module).__name__}"
        )
    weight: Any = module.weight
    oriented: Tensor = weight.t() if is_conv1d(module) else weight
    return oriented


class Linear(nn.Linear):
    """An nn.Linear whose weight is quantized and frozen.

    `from_float` converts a layer. The constructor makes one of zeros, to load a state_dict into.
    """

    recipe: Recipe
    dtype: torch.dtype
    weight_codes: nn.Parameter
    weight_scale: nn.Parameter

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "fp6",
    ) -> None:
        nn.Module.__init__(self)
        zeros = torch.zeros(out_features, device=device, dtype=dtype)
        self._hold(empty_weight(as_recipe(recipe), out_features, in_features, zeros.device, zeros.dtype))
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        self.reset_parameters()

    @classmethod
    def from_float(cls, linear: nn.Module, recipe: Recipe | str) -> Self:
        """A quantized copy of an nn.Linear or of transformers' Conv1D, which is left as it is."""
        weight = quantize_weight(float_weight(linear), recipe)
        layer = cls(0, 0, bias=False, device="meta")
        layer._hold(weight)
        if isinstance(bias := linear.bias, Tensor):
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    @classmethod
    def _take_over(cls, module: Any, weight: QuantizedWeight) -> None:
        """Turns a float layer into a quantized one in place, so its hooks and all references to it hold."""
        del module.weight
        module.__class__ = cls
        module._hold(weight)

    def _hold(self, weight: QuantizedWeight) -> None:
        self.out_features, self.in_features = weight.shape
        self.recipe = weight.recipe
        self.dtype = weight.dtype
        self._layout = weight.layout
        self._description = weight.description
        self.weight_codes = nn.Parameter(weight.codes, requires_grad=False)
        self.weight_scale = nn.Parameter(weight.scale, requires_grad=False)

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        """A view of the codes and scales, for code that reads a layer's weight."""
        return QuantizedWeight(
            self.weight_codes, self.weight_scale, self.recipe, self._layout, self.in_features, self.dtype
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if type(param).__name__ == "DTensor":
            raise TypeError(CANNOT_DISTRIBUTE)
        super().register_parameter(name, param)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(
            input, self.weight_codes, self.weight_scale, self.bias, self._description, self.dtype
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense [N, K] weight, by default in the layer's dtype."""
        return self.weight.dequantize(dtype)

    def kernel_for(self, m: int) -> str:
        """The name of the kernel that `m` tokens would run."""
        return self.weight.kernel_for(m)

    def reset_parameters(self) -> None:
        """Makes the weight zero."""
        with torch.no_grad():
            self.weight_codes.zero_()
            self.weight_scale.fill_(1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `fn` would cast the scales, and would move the codes in a layout that the new device cannot read.
        # An empty tensor shows where it is going.
        weight = self.weight
        target = fn(torch.empty(0, device=weight.device, dtype=weight.dtype))
        if (target.device, target.dtype) == (weight.device, weight.dtype):
            moved = None
        elif weight.codes.is_meta and not target.is_meta:
            fn(weight.scale)  # raises, as for any module, unless this is to_empty()
            moved = empty_weight(
                self.recipe, self.out_features, self.in_features, target.device, target.dtype
            )
        else:
            moved = weight.to(target.device, target.dtype)

        def apply_to_others(tensor: Tensor) -> Tensor:
            if tensor is not weight.codes and tensor is not weight.scale:
                return fn(tensor)
            if target.is_shared() and target.is_cpu:
                tensor.share_memory_()
            return tensor

        super()._apply(apply_to_others, recurse)
        if moved is not None:
            self._hold(moved)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "weight_codes"]
        destination.update({prefix + key: tensor for key, tensor in serialization.save(self.weight).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        entries = {
            key: state_dict.pop(prefix + key) for key in serialization.KEYS if prefix + key in state_dict
        }
        try:
            stored = serialization.read(entries, self.weight) if entries else None
        except ValueError as error:
            error_msgs.append(f"layer {prefix.removesuffix('.')!r}: {error}")
            return

        # The base class loads the bias and runs the hooks. The resident tensors are no part of a state_dict.
        resident = (prefix + "weight_codes", prefix + "weight_scale")
        if resident[0] in state_dict:
            del state_dict[resident[0]]
            unexpected_keys.append(resident[0])
        missing: list[str] = []
        errors_before = len(error_msgs)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in missing if key not in resident)

        if stored is None:
            missing_keys.extend(prefix + key for key in serialization.KEYS)
        elif len(error_msgs) == errors_before:
            self._load(*stored, assign=local_metadata.get("assign_to_params_buffers", False))

    def _load(self, rows: Tensor, scale: Tensor, assign: bool) -> None:
        if assign:
            dtype = self.dtype if self.bias is None else self.bias.dtype
            self._hold(from_rows(rows, scale, self.recipe, self.in_features, dtype))
            return
        with torch.no_grad():  # in place, so that captured graphs see the new weights
            self.weight.load_rows_(rows)
            self.weight_scale.copy_(scale)

    def __getstate__(self) -> dict[str, Any]:
        # A QuantizedWeight pickles in the portable layout.
        state: dict[str, Any] = super().__getstate__()
        return state | {
            "_parameters": self._parameters | {"weight_codes": None, "weight_scale": None},
            "_weight": self.weight,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self.__dict__.pop("_weight"))
