"""Makes the feed-forward blocks of a converted model run fused, and leaves every name in it as it was."""

from typing import Any

from torch import Tensor, nn

from hemibit.nn.linear import Linear
from hemibit.nn.mlp import SquaredReLUInNextLayer, SquaredReLUMLP, can_fuse, is_squared_relu, run_block
from hemibit.quantize.blocks import Block, find_blocks
from hemibit.recipes import SparseActivationFP8


def fuse_(model: nn.Module) -> list[tuple[str, str]]:
    """Hands each squared ReLU before an `fp8-sparse-act` layer to that layer, and fuses what can be.

    Returns the names of the two layers of each block that runs fused.
    """
    fused = []
    for name, module in list(model.named_modules()):
        taken = None
        for block in list(find_blocks(module)):
            _hand_over_activation(block)
            if block.up != taken and can_fuse(*map(block.child, (block.up, block.activation, block.down))):
                _fuse(block)
                taken = block.down
                fused.append((f"{name}.{block.up}".lstrip("."), f"{name}.{block.down}".lstrip(".")))
    return fused


def _hand_over_activation(block: Block) -> None:
    down = block.child(block.down)
    takes_over = isinstance(down, Linear) and isinstance(down.recipe, SparseActivationFP8)
    if takes_over and block.activation is not None and is_squared_relu(block.child(block.activation)):
        block.parent.add_module(block.activation, SquaredReLUInNextLayer())


def _fuse(block: Block) -> None:
    parent: Any = block.parent
    if isinstance(parent, _Fused | SquaredReLUMLP):
        return
    if not isinstance(parent, nn.Sequential):
        parent._roles = block.up, block.activation, block.down
    parent.__class__ = _fused_class(type(parent))


class _Fused(nn.Module):
    """Comes before a module's own class, which so keeps its name, its other methods and its instances."""

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "fused")))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return new_fused, (type(self).__bases__[-1],), self.__getstate__()


class _FusedChain(_Fused, SquaredReLUMLP):
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # The module's callers know its argument by its own name.
        return SquaredReLUMLP.forward(self, *args, *kwargs.values())


class _FusedSequence(_Fused):
    calls_children_in_turn = True

    def forward(self, input: Any) -> Any:
        # Blocks are found anew on each call, as a sequence can be sliced and edited.
        modules: list[Any] = list(self._modules.values())
        while modules:
            if len(modules) > 2 and can_fuse(*modules[:3]):
                input, modules = run_block(modules[0], modules[1], modules[2], input), modules[3:]
            elif len(modules) > 1 and can_fuse(modules[0], None, modules[1]):
                input, modules = run_block(modules[0], None, modules[1], input), modules[2:]
            else:
                input, modules = modules[0](input), modules[1:]
        return input


_FUSED_CLASSES: dict[type[nn.Module], type[nn.Module]] = {}


def _fused_class(original: type[nn.Module]) -> type[nn.Module]:
    if original not in _FUSED_CLASSES:
        mixin = _FusedSequence if issubclass(original, nn.Sequential) else _FusedChain
        _FUSED_CLASSES[original] = type(original.__name__, (mixin, original), {"__init__": original.__init__})
    return _FUSED_CLASSES[original]


def new_fused(original: type[nn.Module]) -> nn.Module:
    """An empty fused module. Pickles refer to this function by name."""
    return object.__new__(_fused_class(original))
