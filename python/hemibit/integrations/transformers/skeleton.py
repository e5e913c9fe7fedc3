"""A transformers model on the meta device, and how a checkpoint's tensors fit it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hemibit._text import some_of
from hemibit.checkpoint.layer import StoredLayer, weight_shape
from hemibit.checkpoint.reader import Checkpoint, check_tensor, is_only_for_training
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.integrations.transformers.assembly import Assembly
from hemibit.nn.serialization import key_of
from hemibit.quantize.choice import Assignment, Filter, choose
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.quantize.report import SkippedWeight
from hemibit.table_recipes import AnyRecipe


@dataclass(frozen=True)
class Placement:
    """A checkpoint's contents under the model's names, which may differ from the stored ones."""

    layers: dict[str, StoredLayer] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    assemblies: dict[str, Assembly] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)
    """The stored keys that the model has no place for."""

    @property
    def assembled(self) -> set[str]:
        """The model's tensors that transformers builds from others, as it does stacked experts."""
        return {target for assembly in self.assemblies.values() for target in assembly.targets}


class Skeleton:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.state = model.state_dict()
        self._in_float32 = [name.replace("*", ".*") for name in model._get_dtype_plan(model.config.dtype)]

    def choose(
        self,
        recipe: AnyRecipe | str | Assignment,
        filter_fn: Filter | None = None,
        obstacles: Mapping[str, str] | None = None,
        patterns: Patterns = NO_PATTERNS,
    ) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
        """As `choice.choose`, with the ties that transformers makes only after loading."""
        ties = self.model.all_tied_weights_keys
        ties = ties | {source: target for target, source in ties.items()}
        tied = {key: f"tied to {other}" for key, other in ties.items()}
        return choose(self.model, recipe, filter_fn, tied | dict(obstacles or {}), patterns)

    def dtype_of(self, key: str) -> torch.dtype:
        """The dtype that transformers gives this tensor of a dense model."""
        dtype: torch.dtype = self.state[key].dtype
        is_kept = dtype.is_floating_point and any(re.search(pattern, key) for pattern in self._in_float32)
        return torch.float32 if is_kept else dtype

    def place(
        self, checkpoint: Checkpoint, conversions: Sequence[Any] | None = None, any_shape: bool = False
    ) -> Placement:
        """Refuses a checkpoint that does not fit. With `any_shape`, dense tensors' shapes are not checked."""
        conversions = get_model_conversion_mapping(self.model) if conversions is None else conversions
        placement = Placement()
        for key, stored in checkpoint.tensors.items():
            if (target := self._target(key, stored, conversions, placement)) is not None:
                placement.tensors[target] = stored
        for name, layer in checkpoint.layers.items():
            if (target := self._target(key_of(name, "weight"), None, conversions, placement)) is not None:
                if not target.endswith(".weight"):
                    raise ValueError(
                        f"{checkpoint.path} has {name!r} quantized, which is no layer of the model"
                    )
                own = target.removesuffix(".weight")
                placement.layers[own] = layer
                replace(layer, name=own).check(weight_shape(self.model.get_submodule(own)), None, False)
        for key, stored in placement.tensors.items():
            check_tensor(stored, self.state[key], any_shape)
        self._untie({key_of(name, "weight") for name in placement.layers})
        if missing := self._missing(placement):
            raise ValueError(f"{checkpoint.path} lacks {some_of(missing)}")
        return placement

    def _untie(self, quantized: Collection[str]) -> None:
        """A weight that was saved quantized had been untied, whatever the config says."""
        ties = self.model.all_tied_weights_keys
        for target in [
            target for target, source in ties.items() if target in quantized or source in quantized
        ]:
            name, _, own = target.rpartition(".")
            setattr(
                self.model.get_submodule(name), own, torch.nn.Parameter(torch.empty_like(self.state[target]))
            )
            del ties[target]

    def _target(
        self, key: str, stored: StoredTensor | None, conversions: Sequence[Any], placement: Placement
    ) -> str | None:
        """The model's name for a stored tensor, if it takes it as it is. If not, `placement` notes why."""
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(key, renamings, converters, prefix, self.state)
        if target not in self.state:
            if key in self.state:
                return key
            placement.unused.add(key)
            return None
        if pattern is None:
            return str(target)
        converter = next(each for each in reversed(converters) if pattern in each.source_patterns)
        made = [target.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
        assembly = placement.assemblies.setdefault(target, Assembly(converter, target, made))
        if stored is not None:
            assembly.sources.append((pattern, stored))
        return None

    def with_layers_assembled(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint, with each layer's weight in place of the tensors from which it is built."""
        tensors = dict(checkpoint.tensors)
        for assembly in self.place(checkpoint).assemblies.values():
            is_whole = len(assembly.sources) == len(assembly.converter.source_patterns)
            if is_whole and all(key in self.state and self.state[key].ndim <= 2 for key in assembly.targets):
                for _, stored in assembly.sources:
                    del tensors[stored.name]
                tensors |= assembly.as_stored(self.model, self.state)
        return replace(checkpoint, tensors=tensors)

    def _missing(self, placement: Placement) -> list[str]:
        model = self.model
        found = {*placement.tensors, *placement.assembled, *(f"{name}.weight" for name in placement.layers)}
        ties = model.all_tied_weights_keys
        found |= {source for target, source in ties.items() if target in found} | ties.keys()
        optional = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
        # A model of another class than the saved one may have a new head, which transformers initializes.
        same_class = type(model).__name__ in (model.config.architectures or ())
        body = "" if same_class or model.base_model is model else f"{model.base_model_prefix}."
        return [
            key
            for key, _ in model.named_parameters(remove_duplicate=False)
            if key not in found
            and key.startswith(body)
            and (same_class or ".pooler." not in f".{key}")
            and not is_only_for_training(key)
            and not any(re.search(pattern, key) for pattern in optional)
        ]
