"""Finds where a model has a squared ReLU before a linear layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import fx, nn

from hemibit.nn.linear import is_linear
from hemibit.nn.mlp import SquaredReLUInNextLayer, SquaredReLUMLP, is_squared_relu


@dataclass(frozen=True)
class Block:
    """Children of `parent`, by their keys, each of which is known to feed only the next."""

    parent: nn.Module
    up: str | None
    activation: str | None
    down: str

    def child(self, key: str | None) -> nn.Module | None:
        return None if key is None else self.parent._modules[key]


def _calls_children_in_turn(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward or hasattr(module, "calls_children_in_turn")


def find_blocks(parent: nn.Module) -> Iterator[Block]:
    """The blocks among a module's own children. In a sequence, `up` or `activation` may be missing."""
    children = parent._modules
    if "forward" in vars(parent):
        return
    if _calls_children_in_turn(parent):
        keys = [None, None, *children]
        for first, second, down in zip(keys, keys[1:], children, strict=False):
            if not is_linear(children[down]) or second is None:
                continue
            if _is_activation(children[second]):
                yield Block(
                    parent, first if first is not None and is_linear(children[first]) else None, second, down
                )
            elif is_linear(children[second]):
                yield Block(parent, second, None, down)
    elif isinstance(parent, SquaredReLUMLP):
        if _is_activation(children[parent._roles[1]]):
            yield Block(parent, *parent._roles)
    elif isinstance(parent, nn.Sequential):
        return
    elif len(children) == 3 and any(map(_is_activation, children.values())) and (chain := _chain_of(parent)):
        up, activation, down = chain
        if is_linear(children[up]) and _is_activation(children[activation]) and is_linear(children[down]):
            yield Block(parent, up, activation, down)


def _is_activation(module: nn.Module | None) -> bool:
    return is_squared_relu(module) or type(module) is SquaredReLUInNextLayer


class _ChildTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _chain_of(module: nn.Module) -> list[str] | None:
    """The three children that the module calls in turn, if that is all it does, training or not."""
    chains = []
    was_training = module.training
    try:
        for module.training in (False, True):
            nodes = list(_ChildTracer().trace(module).nodes)
            if [node.op for node in nodes] != ["placeholder", *["call_module"] * 3, "output"]:
                return None
            if any(node.args != (before,) or node.kwargs for before, node in pairwise(nodes)):
                return None
            chains.append([str(node.target) for node in nodes[1:4]])
    except Exception:  # whatever cannot be traced is more than a chain
        return None
    finally:
        module.training = was_training
    return chains[0] if chains[0] == chains[1] and set(chains[0]) == set(module._modules) else None
