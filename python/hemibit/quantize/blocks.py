"""Finds where a model has a squared ReLU before a linear layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from torch import nn

from hemibit.nn.linear import is_linear
from hemibit.nn.mlp import SquaredReLUMLP, is_squared_relu

_UP_DOWN: Final = ("up_proj", "act_fn", "down_proj")
_FC: Final = ("fc1", "activation_fn", "fc2")
KNOWN_BLOCKS: Final = {
    f"transformers.models.{family}.modeling_{family}.{name}": children
    for family, name, children in (
        ("arcee", "ArceeMLP", _UP_DOWN),
        ("cosmos3_edge", "Cosmos3EdgeMLP", _FC),
        ("cosmos3_edge", "Cosmos3EdgeTextMLP", _FC),
        ("jais2", "Jais2MLP", _UP_DOWN),
        ("nanochat", "NanoChatMLP", _FC),
        ("nemotron", "NemotronMLP", _UP_DOWN),
        ("nemotron_h", "NemotronHMLP", _UP_DOWN),
        ("neomme", "NeoMMEMLP", _UP_DOWN),
        ("persimmon", "PersimmonMLP", ("dense_h_to_4h", "act", "dense_4h_to_h")),
    )
}
"""The classes whose forward calls these three children in turn, and does nothing else."""


@dataclass(frozen=True)
class Block:
    """Children of `parent`, by their keys, each of which is known to feed only the next."""

    parent: nn.Module
    up: str | None
    activation: str | None
    down: str

    def child(self, key: str | None) -> nn.Module | None:
        return None if key is None else self.parent._modules[key]

    def layer(self, key: str | None) -> Any:
        return base_layer(self.child(key))


def base_layer(module: Any) -> Any:
    """The module, or the layer that it wraps if it is one of PEFT's adapters."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def class_name(module: nn.Module) -> str:
    kind = own_class(module)
    return f"{kind.__module__}.{kind.__qualname__}"


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one that it had before it was fused."""
    kind: type[nn.Module] = vars(type(module)).get("unfused_class", type(module))
    return kind


def is_sequence(kind: type[nn.Module]) -> bool:
    return kind.forward is nn.Sequential.forward


def find_blocks(parent: nn.Module) -> Iterator[Block]:
    """The blocks among a module's own children. In a sequence, `up` or `activation` may be missing."""
    if "forward" in vars(parent):
        return
    children = {key: base_layer(child) for key, child in parent._modules.items()}
    if is_sequence(own_class(parent)):
        keys = [None, None, *children]
        for first, second, down in zip(keys, keys[1:], children, strict=False):
            if not is_linear(children[down]) or second is None:
                continue
            if is_squared_relu(children[second]):
                up = first if first is not None and is_linear(children[first]) else None
                yield Block(parent, up, second, down)
            elif is_linear(children[second]):
                yield Block(parent, second, None, down)
        return
    is_ours = type(parent).forward is SquaredReLUMLP.forward
    if roles := _UP_DOWN if is_ours else KNOWN_BLOCKS.get(class_name(parent)):
        first, activation, last = map(children.get, roles)
        if is_linear(first) and is_squared_relu(activation) and is_linear(last):
            yield Block(parent, *roles)
