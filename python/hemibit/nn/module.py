"""What the quantized modules share: how their weight is assigned, moved, saved and loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, Self

import torch
from torch import Tensor

from hemibit import _pickles
from hemibit.nn import serialization
from hemibit.nn.tensor import Portable, QuantizedTensor
from hemibit.nn.tracing import TracedWhole

_CANNOT_DISTRIBUTE: Final = (
    "PyTorch's styles cannot split a quantized layer; use those of the same names in hemibit.parallel"
)


class QuantizedModule(TracedWhole):
    """A module whose `weight` is a frozen, quantized parameter."""

    weight: Any

    @classmethod
    def take_over_(cls, module: Any, weight: QuantizedTensor) -> None:
        """Turns a dense module into a quantized one in place, so its hooks and all references to it hold."""
        module.dense_class = type(module)
        module.__class__ = cls
        module.hold_(weight)

    def hold_(self, weight: QuantizedTensor) -> None:
        self._parameters["weight"] = weight.as_parameter()  # type: ignore[assignment]

    @property
    def recipe(self) -> Any:
        return self.weight.recipe

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.weight.dtype
        return dtype

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense [N, K] weight, by default in the module's dtype."""
        dense: Tensor = self.weight.dequantize(dtype)
        return dense

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name}"

    def register_parameter(self, name: str, param: Any) -> None:
        if type(param).__name__ == "DTensor":
            raise TypeError(_CANNOT_DISTRIBUTE)
        held = self._parameters.get(name)
        if isinstance(held, QuantizedTensor) and param is not None and not isinstance(param, type(held)):
            param = held.requantized(param).as_parameter()
        super().register_parameter(name, param)

    @contextmanager
    def _without_weight(self) -> Iterator[None]:
        """Lets a method of nn.Module handle the other parameters."""
        weight, self._parameters["weight"] = self.weight, None
        try:
            yield
        finally:
            self._parameters["weight"] = weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # An empty tensor shows where `fn` is going, so that a refusal comes before any change.
        weight = self.weight
        target = fn(torch.empty(0, device=weight.device, dtype=weight.dtype))
        if weight.is_meta and not target.is_meta:
            fn(weight.codes)  # raises, as for any module, unless this is to_empty()
            moved = weight.empty(weight.recipe, weight.shape, target.device, target.dtype)
        else:
            moved = self._moved_weight(target.device, target.dtype)
        with self._without_weight():
            super()._apply(fn, recurse)
        if moved.is_meta != weight.is_meta:
            self.hold_(moved)
        elif moved is not weight:
            weight.become_(moved)
        if target.is_cpu and target.is_shared():
            self.weight.share_memory_()
        return self

    def _moved_weight(self, device: torch.device, dtype: torch.dtype) -> Any:
        return self.weight.moved(device, dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        # A linear layer's stored codes are a copy, so its bias is one too. Otherwise a write into the
        # state_dict would change half of the layer.
        if prefix + "bias" in destination:
            destination[prefix + "bias"] = destination[prefix + "bias"].clone()
        destination.update({prefix + key: t for key, t in serialization.entries_of(self.weight).items()})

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
        keys = serialization.stored_parts(self.recipe, self.weight.shape)
        entries = {key: state_dict.pop(prefix + key) for key in keys if prefix + key in state_dict}
        try:
            portable = self._portable_in(entries) if entries else None
        except ValueError as error:
            error_msgs.append(f"layer {prefix.removesuffix('.')!r}: {error}")
            return

        # The base class loads the bias and runs the hooks.
        missing: list[str] = []
        errors_before = len(error_msgs)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in missing if key != prefix + "weight")
        if portable is None:
            missing_keys.extend(prefix + key for key in keys)
        elif len(error_msgs) == errors_before:
            self._load(portable, assign=local_metadata.get("assign_to_params_buffers", False))

    def _portable_in(self, entries: Mapping[str, Tensor]) -> Portable:
        if isinstance(live := entries.get("weight"), QuantizedTensor):  # from state_dict(keep_vars=True)
            entries = serialization.entries_of(live)
        return serialization.from_entries(entries, self.recipe, self.weight.shape)

    def _load(self, portable: Portable, assign: bool) -> None:
        weight = self.weight
        if assign:
            bias = self._parameters.get("bias")
            dtype = weight.dtype if bias is None else bias.dtype
            self.hold_(weight.from_portable(portable, weight.recipe, weight.shape, dtype))
        else:
            weight.load_(portable)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_pickles.module_state(state))
