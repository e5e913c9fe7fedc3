"""The quantized linear layer."""

from __future__ import annotations

import sys
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from hemibit.nn.module import QuantizedModule
from hemibit.nn.tensor import QuantizedTensor
from hemibit.nn.weight import QuantizedWeight, linear, quantize_weight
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


class Linear(QuantizedModule, nn.Linear):
    """An nn.Linear whose weight is quantized and frozen.

    `from_float` converts a layer. The constructor makes one of zeros, to load a state_dict into.
    """

    dense_class: type[nn.Module] = nn.Linear
    """What `hb.dequantize_` turns it back into."""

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
        shape = out_features, in_features
        self.hold_(QuantizedWeight.empty(as_recipe(recipe), shape, zeros.device, zeros.dtype))
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        self.reset_parameters()

    @classmethod
    def from_float(cls, linear: nn.Module, recipe: Recipe | str) -> Self:
        """A quantized copy of an nn.Linear or of transformers' Conv1D, which is left as it is."""
        layer = cls(0, 0, bias=False, device="meta")
        layer.hold_(quantize_weight(float_weight(linear), recipe))
        if isinstance(bias := linear.bias, Tensor):
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer.train(linear.training)

    def hold_(self, weight: QuantizedTensor) -> None:
        self.out_features, self.in_features = weight.shape
        super().hold_(weight)

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return self.record_call(input)
        # Reading the parameters as attributes would cost a small layer a microsecond.
        parameters = self._parameters
        if isinstance(weight := parameters.get("weight"), QuantizedWeight) and "bias" in parameters:
            return linear(input, weight, parameters["bias"])
        return F.linear(input, self.weight, self.bias)  # torch.func and DataParallel swap in dense values

    def kernel_for(self, m: int) -> str:
        """The name of the kernel that `m` tokens would run."""
        return str(self.weight.kernel_for(m))

    def reset_parameters(self) -> None:
        """Makes the weight zero."""
        self.weight.codes.zero_()
        self.weight.scale.fill_(0 if self.recipe.format.is_integer else 1)  # the integer code 0 is negative
