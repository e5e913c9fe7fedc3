"""The squared-ReLU feed-forward block."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.fx import Proxy

from hemibit import sparse
from hemibit.nn.linear import Linear
from hemibit.nn.weight import QuantizedWeight
from hemibit.ops import functional
from hemibit.ops.native import ops
from hemibit.recipes import FP8, Recipe, SparseActivationFP8, as_recipe


class SquaredReLU(nn.Module):
    """relu(x)^2."""

    def forward(self, input: Tensor) -> Tensor:
        return input.relu().square()


def is_squared_relu(module: object) -> bool:
    """Whether this is hb.SquaredReLU or transformers' relu2."""
    relu2 = getattr(sys.modules.get("transformers.activations"), "ReLUSquaredActivation", None)
    return type(module) in (SquaredReLU, relu2)


def can_fuse(up: object, activation: nn.Module | None, down: object) -> bool:
    """Whether the three have a fused kernel. A layer that applies the squared ReLU itself needs none."""
    if not _is_quantized_linear(up) or not _is_quantized_linear(down) or not up.weight.recipe.is_plain_fp8:
        return False
    if down.weight.prunes_input or down.weight.recipe.is_plain_fp8:
        return is_squared_relu(activation)
    applies_activation = isinstance(down.weight.recipe, SparseActivationFP8)
    return applies_activation and (activation is None or type(activation) is nn.Identity)


def _is_quantized_linear(module: object) -> TypeGuard[Linear]:
    return type(module) is Linear and isinstance(module.weight, QuantizedWeight)


def follow_activation_(layer: object) -> None:
    """Tells an `fp8-sparse-act` layer that its input has been through the squared ReLU already."""
    if isinstance(layer, Linear) and isinstance(recipe := layer.recipe, SparseActivationFP8):
        weight = layer.weight
        recipe = replace(recipe, applies_activation=False)
        layer.hold_(weight.around(weight.memory(), recipe, weight.shape, weight.dtype))


def run_block(up: Any, activation: nn.Module | None, down: Any, x: Tensor) -> Tensor:
    """down(activation(up(x))): in one native call, unless a hook or a gradient needs the hidden values."""
    if (
        not isinstance(x, Proxy)  # torch.fx records the layers one by one
        and can_fuse(up, activation, down)
        and up.weight.activation_dtype == down.weight.activation_dtype
        and not any(_is_observed(module) for module in (up, activation, down))
        and not functional.wants_gradient(x, up.bias, down.bias)
    ):
        return functional.mlp(x, _operands(up), _operands(down), up.weight.activation_dtype)
    hidden = up(x)
    y: Tensor = down(hidden if activation is None else activation(hidden))
    return y


def _is_observed(module: nn.Module | None) -> bool:
    return module is not None and bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def _operands(layer: Linear) -> functional.Operands:
    weight = layer.weight
    return weight.codes, weight.scale, layer.bias, weight.description


class SquaredReLUMLP(nn.Module):
    """down_proj(relu(up_proj(x))^2), of two quantized layers. FP8 recipes run it as one fused call.

    With an `fp8-sparse-act` second layer, only the two largest of each four hidden values are kept.
    """

    _roles: tuple[str, str, str] = ("up_proj", "act_fn", "down_proj")

    def __init__(self, up_proj: Linear, down_proj: Linear) -> None:
        super().__init__()
        if not isinstance(up_proj, Linear) or not isinstance(down_proj, Linear):
            raise TypeError("both layers must be hb.Linear; SquaredReLUMLP.from_float converts others")
        if up_proj.out_features != down_proj.in_features:
            raise ValueError(
                f"the first layer gives {up_proj.out_features} features, "
                f"but the second takes {down_proj.in_features}"
            )
        self.up_proj = up_proj
        self.act_fn = SquaredReLU()
        self.down_proj = down_proj
        follow_activation_(down_proj)

    @classmethod
    def from_float(
        cls, up: nn.Module, down: nn.Module, recipe: Recipe | str, sparse_activations: bool = False
    ) -> SquaredReLUMLP:
        """A quantized copy of two layers. The recipe `fp8-sparse-act` implies `sparse_activations`."""
        first = second = as_recipe(recipe)
        if isinstance(first, SparseActivationFP8):
            first = first.dense
        elif sparse_activations:
            if not (isinstance(first, FP8) and first.fp8_activations):
                raise ValueError(
                    f"sparse activations need dense FP8 weights and activations, so fp8, got {first.name}"
                )
            second = SparseActivationFP8(first.fast_accum, batch_invariant=first.batch_invariant)
        return cls(Linear.from_float(up, first), Linear.from_float(down, second)).train(up.training)

    def _parts(self) -> tuple[Any, Any, Any]:
        up, activation, down = self._roles
        return getattr(self, up), getattr(self, activation), getattr(self, down)

    def forward(self, x: Tensor) -> Tensor:
        return run_block(*self._parts(), x)

    def dropped_share(self, x: Tensor) -> float:
        """The share of this input's non-zero hidden values that sparse activations lose, or would lose."""
        return sparse.dropped_share(self._parts()[0](x))

    def kernel_for(self, m: int) -> str:
        """The names of the two kernels that `m` tokens would run, joined by " + "."""
        up, activation, down = self._parts()
        if not can_fuse(up, activation, down) or up.weight.is_meta:
            return f"{up.kernel_for(m)} + {down.kernel_for(m)}"
        layers = [
            part
            for layer in (up, down)
            for part in (layer.weight.codes, layer.weight.scale, layer.weight.description)
        ]
        return str(ops.mlp_kernel(*layers, m, functional.autocast_dtype(up.weight.codes) or up.dtype))
