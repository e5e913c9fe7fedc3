"""hemibit as a quantization method of transformers."""

import copy
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.hub import convert_file_size_to_int
from transformers.utils.quantization_config import QuantizationConfigMixin

from hemibit._atomic import new_file
from hemibit.checkpoint import files, manifest
from hemibit.checkpoint.layer import checked_portable
from hemibit.integrations.transformers.loading import Loading
from hemibit.nn.serialization import entries_of, key_of, keyed, stored_parts, to_entries
from hemibit.nn.tensor import QuantizedTensor
from hemibit.planning.plan import Plan
from hemibit.quantize.choice import Choice, Filter, resolve
from hemibit.quantize.convert import dequantize_, recipes_of
from hemibit.quantize.patterns import NO_PATTERNS, PatternList, Patterns, has_wildcard
from hemibit.recipes import SixBit, as_recipe
from hemibit.table_recipes import as_any_recipe


@register_quantization_config(manifest.METHOD)
class HemibitConfig(QuantizationConfigMixin):
    """As `from_pretrained`'s `quantization_config`, quantizes each layer as it is loaded.

    The arguments are those of `quantize_`. A loaded model's config has a recipe for each layer.
    """

    patterns = NO_PATTERNS

    def __init__(
        self,
        recipe: Choice = "6bit",
        filter_fn: Filter | None = None,
        *,
        skip: PatternList = None,
        only: PatternList = None,
    ) -> None:
        self.quant_method = manifest.METHOD  # type: ignore[assignment]
        self.recipe = resolve(recipe)
        self.filter_fn = filter_fn
        self.patterns = Patterns.of(skip, only)

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        if (
            config_dict.keys() <= {"quant_method", "recipe", "prune", "skip", "only"}
            and "recipe" in config_dict
        ):
            recipe, prune = config_dict["recipe"], config_dict.get("prune") is True
            # A config.json may be a stranger's, so what it says is never taken for the path of a plan.
            if isinstance(recipe, Mapping):
                recipe = Plan(recipe, prune=prune)
            else:
                recipe = as_recipe(recipe, prune=True) if prune else as_any_recipe(recipe)
            config = cls(recipe, skip=config_dict.get("skip"), only=config_dict.get("only"))
        else:
            config = cls(manifest.recipes_in(config_dict, "the quantization_config"))
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        recipe = resolve(self.recipe)
        is_by_layer = (
            isinstance(recipe, Plan) and not self.patterns and not any(map(has_wildcard, recipe.layers))
        )
        if isinstance(recipe, Plan) and is_by_layer and SixBit() not in recipe.values():
            return manifest.describe(recipe)
        recipes = recipe.values() if isinstance(recipe, Plan) else [recipe]
        return {
            "quant_method": manifest.METHOD,
            "recipe": recipe.layers if isinstance(recipe, Plan) else recipe.name,
            **({"prune": True} if any(getattr(each, "prune", False) for each in recipes) else {}),
            **{key: list(patterns) for key, patterns in vars(self.patterns).items() if patterns},
        }

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())


@register_quantizer(manifest.METHOD)
class HemibitQuantizer(HfQuantizer):
    quantization_config: HemibitConfig
    state_to_save: dict[str, Tensor] | None = None
    saves_shards = False
    # Only while from_pretrained runs. transformers asks the quantizer again when it loads an adapter.
    _loading: Loading | None = None

    @property
    def is_trainable(self) -> bool:
        return True  # the weights are frozen, but gradients pass through to adapters

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("transformers cannot shard packed weights; use hemibit.parallel.load_")
        self._loading = Loading(model, [Path(file) for file in kwargs.get("checkpoint_files") or ()])

    def update_weight_conversions(self, weight_conversions: Any) -> Any:
        # This is the first step that knows how the stored names map to the model's, with `key_mapping`.
        if self._loading is not None and self.pre_quantized:
            self._loading.expect_codes(self.quantization_config.to_dict(), weight_conversions)
        elif self._loading is not None:
            config = self.quantization_config
            self._loading.expect_dense(config.recipe, config.filter_fn, config.patterns)
        return weight_conversions

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if self._loading is not None and isinstance(device_map, Mapping):
            self._loading.refuse_offloading(device_map)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._loading is not None and self._loading.layer_of(param_name) is not None

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._loading is not None and not self.pre_quantized and self._loading.layer_of(param_name):
            return self._loading.stored_bytes(param_name) / max(1, param.numel())
        return param.nbytes / max(1, param.numel())

    def get_quantize_ops(self) -> ConversionOps | None:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._loading is not None and not self._loading.is_finished:
            raise RuntimeError(
                "this version of transformers loads models in a way that hemibit does not know"
            )
        self._loading = None
        model.config.quantization_config = self.quantization_config = HemibitConfig(recipes_of(model))
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_(model, dtype)
        return model

    def get_state_dict_and_metadata(self, model: Any, *_: object, **__: object) -> tuple[Any, dict[str, str]]:
        whole = manifest.metadata(self.quantization_config.to_dict())
        return self.state_to_save, manifest.for_shards(whole) if self.saves_shards else whole


def save_quantized(
    save_pretrained: Callable[..., Any],
    model: Any,
    /,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`save_pretrained` with the recipes that the model has now, however it came by them."""
    if not isinstance(other := getattr(model, "hf_quantizer", None), HemibitQuantizer | None):
        raise ValueError(f"cannot save hemibit's layers beside those of {type(other).__name__}")
    # A shallow copy carries the quantizer and the config, so that other threads see the model unchanged.
    twin = copy.copy(model)
    twin.hf_quantizer = None
    twin.config = copy.deepcopy(model.config)
    vars(twin.config).pop("quantization_config", None)
    has_adapter = getattr(model, "_hf_peft_config_loaded", False)  # then only the adapter is saved
    if (recipes := recipes_of(model)) and not has_adapter:
        twin.config.quantization_config = HemibitConfig(recipes)
        twin.hf_quantizer = HemibitQuantizer(twin.config.quantization_config)
        twin.hf_quantizer.state_to_save = None if state_dict is None else _checked_state(model, state_dict)
        # The manifest has the model's own names, and codes cannot be merged or split back as weights are.
        kwargs["save_original_format"] = False
    call = inspect.signature(save_pretrained).bind(
        twin, save_directory, is_main_process, state_dict, *args, **kwargs
    )
    call.apply_defaults()
    if twin.hf_quantizer is None:
        return save_pretrained(*call.args, **call.kwargs)
    size = sum(parameter.nbytes for parameter in model.parameters())
    twin.hf_quantizer.saves_shards = size > convert_file_size_to_int(call.arguments["max_shard_size"])
    result = save_pretrained(*call.args, **call.kwargs)
    index = Path(save_directory, files.INDEX)
    if model.should_save_on_this_rank(is_main_process) and index.exists() and not call.arguments["variant"]:
        document = manifest.with_manifest(
            files.read_json(index), manifest.metadata(manifest.describe(recipes))
        )
        with new_file(index) as draft:
            draft.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return result


def _checked_state(model: Any, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A caller's state_dict in the form that is stored. Refuses one that the manifest would misdescribe."""
    state = dict(given)
    for name, recipe in recipes_of(model).items():
        shape = model.get_submodule(name).weight.shape
        keys = {key: key_of(name, key) for key in stored_parts(recipe, shape)}
        entries = {key: state[full] for key, full in keys.items() if full in state}
        if isinstance(live := entries.get("weight"), QuantizedTensor):
            entries = entries_of(live)
        if entries:
            state |= keyed(name, to_entries(checked_portable(name, entries, recipe, shape), recipe, shape))
    return state
