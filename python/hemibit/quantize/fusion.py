"""Makes the feed-forward blocks of a converted model run fused, and leaves every name in it as it was."""

from functools import cache
from typing import Any, ClassVar

from torch import Tensor, nn

from hemibit.nn.mlp import SquaredReLUMLP, can_fuse, follow_activation_, is_squared_relu, run_block
from hemibit.quantize.blocks import KNOWN_BLOCKS, Block, base_layer, find_blocks, is_sequence, own_class


def fuse_(model: nn.Module) -> list[tuple[str, str]]:
    """Fuses the blocks that have a fused kernel, and returns the names of the two layers of each."""
    fused = []
    for name, module in list(model.named_modules()):
        blocks = list(find_blocks(module))
        for layer in _after_activation(module, blocks):
            follow_activation_(layer)
        taken = None
        for block in blocks:
            if block.up != taken and can_fuse(*map(block.child, (block.up, block.activation, block.down))):
                _fuse(block)
                taken = block.down
                fused.append((f"{name}.{block.up}".lstrip("."), f"{name}.{block.down}".lstrip(".")))
    return fused


def unfuse_(module: nn.Module) -> None:
    if isinstance(module, _Fused):
        vars(module).pop("_roles", None)
        module.__class__ = own_class(module)  # type: ignore[assignment]


def _after_activation(parent: nn.Module, blocks: list[Block]) -> list[nn.Module]:
    """The children that must not apply a squared ReLU themselves, as their parent does it."""
    if blocks or (is_sequence(own_class(parent)) and "forward" not in vars(parent)):
        return [block.layer(block.down) for block in blocks if block.activation]
    # The order of the calls is unknown here, but a layer that leaves the activation alone is right in any.
    return list(map(base_layer, parent.children())) if any(map(is_squared_relu, parent.children())) else []


def _fuse(block: Block) -> None:
    parent: Any = block.parent
    if isinstance(parent, _Fused | SquaredReLUMLP):
        return
    if not is_sequence(type(parent)):
        parent._roles = block.up, block.activation, block.down
    parent.__class__ = _fused_class(parent.__class__)


class _Fused(nn.Module):
    """A mixin before the module's own class, so that the module keeps its name, methods and type checks."""

    unfused_class: ClassVar[type[nn.Module]]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "fused")))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return new_fused, (self.unfused_class,), self.__getstate__()


class _FusedChain(_Fused, SquaredReLUMLP):
    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # Callers may pass the input under the keyword of the module's own class.
        return SquaredReLUMLP.forward(self, *args, *kwargs.values())


class _FusedSequence(_Fused):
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


@cache
def _fused_class(original: Any) -> type[nn.Module]:
    mixin = _FusedSequence if is_sequence(original) else _FusedChain
    members = {"__init__": original.__init__, "unfused_class": original}
    return type(original.__name__, (mixin, original), members)


def new_fused(original: Any) -> nn.Module:
    """An empty module, which is fused if its class is known to allow that. Pickles refer to this by name."""
    is_known = is_sequence(original) or f"{original.__module__}.{original.__qualname__}" in KNOWN_BLOCKS
    module: nn.Module = object.__new__(_fused_class(original) if is_known else original)
    return module
