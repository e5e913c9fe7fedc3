"""The squared-ReLU feed-forward block."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from hemibit import sparse
from hemibit.nn.linear import Linear
from hemibit.ops import functional
from hemibit.ops.native import ops
from hemibit.recipes import FP8, Recipe, SparseActivationFP8, as_recipe


class SquaredReLU(nn.Module):
    """relu(x)^2."""

    def forward(self, input: Tensor) -> Tensor:
        return input.relu().square()


class SquaredReLUInNextLayer(nn.Identity):
    """Stands where a squared ReLU stood before an `fp8-sparse-act` layer took it over."""


def is_squared_relu(module: object) -> bool:
    """Whether this is hb.SquaredReLU or transformers' relu2."""
    relu2 = getattr(sys.modules.get("transformers.activations"), "ReLUSquaredActivation", None)
    return type(module) in (SquaredReLU, relu2)


def can_fuse(up: object, activation: nn.Module | None, down: object) -> bool:
    """Whether the three have a fused kernel. An `fp8-sparse-act` layer needs no activation."""
    if type(up) is not Linear or type(down) is not Linear or not up.recipe.is_plain_fp8:
        return False
    if isinstance(down.recipe, SparseActivationFP8):
        return activation is None or type(activation) is SquaredReLUInNextLayer
    return down.recipe.is_plain_fp8 and is_squared_relu(activation)


def run_block(up: Any, activation: nn.Module | None, down: Any, x: Tensor) -> Tensor:
    """down(activation(up(x))): in one native call, unless a hook or a gradient needs the steps between."""
    if (
        can_fuse(up, activation, down)
        and up.dtype == down.dtype
        and not any(_is_observed(module) for module in (up, activation, down))
        and not functional.wants_gradient(x, up.weight_scale, up.bias, down.weight_scale, down.bias)
    ):
        return functional.mlp(x, _operands(up), _operands(down), up.dtype)
    hidden = up(x)
    y: Tensor = down(hidden if activation is None else activation(hidden))
    return y


def _is_observed(module: nn.Module | None) -> bool:
    return module is not None and bool(
        module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    )


def _operands(layer: Linear) -> functional.Operands:
    return layer.weight_codes, layer.weight_scale, layer.bias, layer._description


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
        takes_over = isinstance(down_proj.recipe, SparseActivationFP8)
        self.act_fn = SquaredReLUInNextLayer() if takes_over else SquaredReLU()
        self.down_proj = down_proj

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
        if not can_fuse(up, activation, down) or up.weight_codes.is_meta:
            return f"{up.kernel_for(m)} + {down.kernel_for(m)}"
        layers = [
            part
            for layer in (up, down)
            for part in (layer.weight_codes, layer.weight_scale, layer._description)
        ]
        return str(ops.mlp_kernel(*layers, m, functional.autocast_dtype(up.weight_codes) or up.dtype))
