"""The layers that stay dense by default, because of what they do in their model."""

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import Final

from torch import nn


class Role(StrEnum):
    """Each value is the reason that a report gives."""

    ADAPTER = "part of an adapter, which is there to be trained and swapped"
    OUTPUT_HEAD = "the output head"
    TASK_HEAD = "a task head, which is small and often trained"
    ROUTER = "a router, in which rounding would change the experts chosen"
    FLOAT32 = "transformers keeps it in float32"
    READ_BY_ATTENTION = "nn.MultiheadAttention reads its weight and never calls it"


_ADAPTER_NAME: Final = re.compile(r"(^|_)(lora|adapters?)(_|$)|^prompt_encoder$", re.IGNORECASE)
_ROUTER_NAME: Final = re.compile(r"(^|_)router(_|$)|^shared_expert_gate$")
_ROUTER_CLASS: Final = re.compile(r"Router$|Gating$|Mo[Ee]\w*Gate$")
_TASK_HEAD_NAMES: Final = ("classifier", "score", "qa_outputs")

MERGED: Final = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""Sibling layers that serving engines run as one, under the name of that one."""


def merged_with(name: str) -> tuple[str, ...]:
    """The names of the layers that an engine would run as one with this layer, its own among them."""
    parent, dot, leaf = name.rpartition(".")
    parts = next((parts for parts in MERGED.values() if leaf in parts), (leaf,))
    return tuple(f"{parent}{dot}{part}" for part in parts)


def find_roles(model: nn.Module) -> dict[nn.Module, Role]:
    """The role of each module that has one. A module passes its role on to those inside it."""
    roles: dict[nn.Module, Role] = {}
    found = [pair for module in model.modules() for pair in _roles_within(module)]
    for role in Role:  # where a module has several, the first one counts
        for module in (module for module, its_role in found if its_role is role and module not in roles):
            for inner in module.modules():
                roles.setdefault(inner, role)
    return roles


def role_by_name(path: str) -> Role | None:
    """The role that a linear layer's full name shows, for an engine that has its own classes of model."""
    names = path.split(".")
    if any(map(_ADAPTER_NAME.search, names)):
        return Role.ADAPTER
    if "lm_head" in names:
        return Role.OUTPUT_HEAD
    if names[-1] in _TASK_HEAD_NAMES:
        return Role.TASK_HEAD
    return Role.ROUTER if names[-1] in ("gate", "gating") or any(map(_ROUTER_NAME.search, names)) else None


def _roles_within(parent: nn.Module) -> Iterator[tuple[nn.Module, Role]]:
    # PEFT's layers list the children that belong to the adapter.
    adapter_names = getattr(parent, "adapter_layer_names", ())
    for name, child in parent.named_children():
        if name in adapter_names or _ADAPTER_NAME.search(name):
            yield child, Role.ADAPTER
        elif name == "lm_head":
            yield child, Role.OUTPUT_HEAD
        elif _is_router(parent, name, child):
            yield child, Role.ROUTER
        elif name in _TASK_HEAD_NAMES and isinstance(child, nn.Linear):
            yield child, Role.TASK_HEAD
    if isinstance(parent, nn.MultiheadAttention):
        yield parent.out_proj, Role.READ_BY_ATTENTION
    if callable(getter := getattr(parent, "get_output_embeddings", None)):
        yield from ((head, Role.OUTPUT_HEAD) for head in _modules_in(getter()))
    if is_transformers_model(parent):
        yield from ((head, Role.TASK_HEAD) for head in _task_heads(parent))
        yield from ((layer, Role.FLOAT32) for layer in _kept_in_float32(parent))


def _modules_in(head: object) -> list[nn.Module]:
    return [
        each for each in (head if isinstance(head, list | tuple) else [head]) if isinstance(each, nn.Module)
    ]


def _is_router(parent: nn.Module, name: str, child: nn.Module) -> bool:
    beside_experts = name in ("gate", "gating") and "experts" in parent._modules
    return beside_experts or bool(_ROUTER_NAME.search(name) or _ROUTER_CLASS.search(type(child).__name__))


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "base_model_prefix") and hasattr(type(module), "_keep_in_fp32_modules")


def _task_heads(model: nn.Module) -> Iterator[nn.Module]:
    """What a model such as BertForTokenClassification adds to its body."""
    if (body := model.base_model) is not model:
        for child in model.children():
            if child is not body and not any(map(is_transformers_model, child.modules())):
                yield from (layer for layer in child.modules() if isinstance(layer, nn.Linear))


def _kept_in_float32(model: nn.Module) -> Iterator[nn.Module]:
    names = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]  # type: ignore[misc]
    if names:
        pattern = re.compile(rf"(^|\.)({'|'.join(names)})(\.|$)")
        layers = ((path, module) for path, module in model.named_modules() if not module._modules)
        yield from (module for path, module in layers if pattern.search(f"{path}.weight"))
