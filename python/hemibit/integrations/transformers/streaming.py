"""A model that reads each block from its checkpoint when a pass enters it, and frees it afterwards."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.integrations.transformers.config import saved_class
from hemibit.integrations.transformers.skeleton import Placement, Skeleton


def streaming_model(skeleton: Skeleton, placement: Placement, device: torch.device) -> Any:
    """The skeleton's model, in float32 on a CPU. What lies outside its blocks is loaded at once."""
    config = copy.deepcopy(skeleton.model.config)
    kind = saved_class(config) or type(skeleton.model)
    # Building the model computes buffers such as a rotary embedding's, so only parameters stay empty.
    with register_module_parameter_registration_hook(_on_meta):
        model = kind._from_config(config, dtype=torch.float32 if device.type == "cpu" else config.dtype)
    stored: dict[str, StoredTensor] = dict(placement.tensors)
    for assembly in placement.assemblies.values():
        stored |= assembly.as_stored(skeleton.model, skeleton.state)
    for target, source in skeleton.model.all_tied_weights_keys.items():
        if found := stored.get(source) or stored.get(target):
            stored = {target: found, source: found} | stored
    _Reader(model, stored, skeleton, device)
    return model


def _on_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
    return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


class _Reader:
    """It lives on in the hooks that it gives the blocks."""

    def __init__(
        self, model: Any, stored: Mapping[str, StoredTensor], skeleton: Skeleton, device: torch.device
    ) -> None:
        self._stored, self._skeleton, self._device = stored, skeleton, device
        self._loaded: dict[str, nn.Module] = {}
        self._passes_inside: Counter[str] = Counter()
        blocks = dict(_blocks(model, ""))
        for name, block in blocks.items():
            for module in block.modules():  # a model may call a part of a block by itself
                module.register_forward_pre_hook(partial(self._enter, name, block))
                module.register_forward_hook(partial(self._leave, name))
        in_blocks = {module for block in blocks.values() for module in block.modules()}
        shared: dict[int, nn.Parameter] = {}
        for name, module in model.named_modules():
            for key, buffer in module.named_buffers(name, recurse=False):
                value = stored[key].read().to(buffer.dtype) if key in stored else buffer
                setattr(module, key.rpartition(".")[2], value.to(device))
            if module not in in_blocks:
                self._load(name, module, shared)

    def _enter(self, name: str, block: nn.Module, *_: object) -> None:
        if name not in self._loaded:
            for idle in [each for each in self._loaded if not self._passes_inside[each]]:
                for module in self._loaded.pop(idle).modules():
                    for key, parameter in list(module.named_parameters(recurse=False)):
                        setattr(module, key, nn.Parameter(parameter.to("meta"), requires_grad=False))
            for path, module in block.named_modules(prefix=name):
                self._load(path, module, {})
            self._loaded[name] = block
        self._passes_inside[name] += 1

    def _leave(self, name: str, *_: object) -> None:
        self._passes_inside[name] -= 1

    def _load(self, name: str, module: nn.Module, shared: dict[int, nn.Parameter]) -> None:
        """`shared` has the parameters that were made from each stored tensor, so that tied ones stay so."""
        for key, empty in list(module.named_parameters(name, recurse=False)):
            stored = self._stored.get(key)
            if stored is None or id(stored) not in shared:
                dtype = empty.dtype if self._device.type == "cpu" else self._skeleton.dtype_of(key)
                values: Tensor = torch.zeros(empty.shape) if stored is None else stored.read()
                shared[id(stored)] = nn.Parameter(values.to(self._device, dtype), requires_grad=False)
            setattr(module, key.rpartition(".")[2], shared[id(stored)])


def _blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that a ModuleList holds."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _blocks(child, f"{prefix}{name}.")
