"""A transformers model on the meta device, and how a checkpoint's tensors fit it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hemibit._text import some_of
from hemibit.checkpoint.layer import StoredLayer, weight_shape
from hemibit.checkpoint.reader import Checkpoint, check_tensor
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import key_of
from hemibit.quantize.convert import Assignment, Filter, choose
from hemibit.quantize.report import SkippedWeight
from hemibit.table_recipes import AnyRecipe


@dataclass(frozen=True)
class Placement:
    """A checkpoint's contents under the model's names, which may differ from the stored ones."""

    layers: dict[str, StoredLayer] = field(default_factory=dict)
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    assembled: set[str] = field(default_factory=set)
    """The model's tensors that transformers builds from others, as it does stacked experts."""
    unused: set[str] = field(default_factory=set)
    """The stored keys that the model has no place for."""


class Skeleton:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.state = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def choose(
        self,
        recipe: AnyRecipe | str | Assignment,
        filter_fn: Filter | None = None,
        assembled: Collection[str] = (),
    ) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
        """As `convert.choose`, with what only transformers knows: while it loads, ties are not made yet."""
        chosen, skipped = choose(self.model, recipe, filter_fn)
        ties = self.model.all_tied_weights_keys
        ties = ties | {source: target for target, source in ties.items()}
        for name in list(chosen):
            key = key_of(name, "weight")
            if key in ties:
                reason = f"tied to {ties[key]}"
            elif key in assembled:
                reason = "transformers assembles it from other tensors"
            elif self.keeps_in_fp32(key) and not isinstance(recipe, Mapping):
                reason = "transformers keeps it in float32"
            else:
                continue
            if isinstance(recipe, Mapping):
                raise ValueError(f"cannot convert {name!r}: {reason}")
            del chosen[name]
            skipped.append(SkippedWeight(name, tuple(self.state[key].shape), self.state[key].nbytes, reason))
        return chosen, skipped

    def keeps_in_fp32(self, key: str) -> bool:
        names = (*(self.model._keep_in_fp32_modules or ()), *(self.model._keep_in_fp32_modules_strict or ()))
        return any(re.search(rf"(^|\.){name}(\.|$)", key) for name in names)

    def place(self, checkpoint: Checkpoint) -> Placement:
        """Refuses a checkpoint that does not fit."""
        placement = Placement()
        for key, stored in checkpoint.tensors.items():
            if (target := self._target(key, placement)) is not None:
                placement.tensors[target] = stored
        for name, layer in checkpoint.layers.items():
            if (target := self._target(key_of(name, "weight"), placement)) is not None:
                if not target.endswith(".weight"):
                    raise ValueError(
                        f"{checkpoint.path} has {name!r} quantized, which is no layer of the model"
                    )
                own = target.removesuffix(".weight")
                placement.layers[own] = layer
                replace(layer, name=own).check(weight_shape(self.model.get_submodule(own)), None, False)
        for key, stored in placement.tensors.items():
            check_tensor(stored, self.state[key])
        if missing := self._missing(placement):
            raise ValueError(f"{checkpoint.path} lacks {some_of(missing)}")
        return placement

    def _target(self, key: str, placement: Placement) -> str | None:
        """The model's name for a stored tensor, if it takes it as it is. If not, `placement` notes why."""
        prefix = self.model.base_model_prefix
        target, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self.state)
        if target not in self.state:
            if key in self.state:
                return key
            placement.unused.add(key)
            return None
        if pattern is None:
            return str(target)
        made = next(each for each in self._converters if pattern in each.source_patterns).target_patterns
        placement.assembled.update(target.replace(made[0], each) for each in made)
        return None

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
            and not any(re.search(pattern, key) for pattern in optional)
        ]
