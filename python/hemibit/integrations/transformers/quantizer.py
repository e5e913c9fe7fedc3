"""hemibit as a quantization method of transformers.

Its loader sets plain tensors on modules, by name. So the layers stay as they are while it runs and only
collect their portable entries; afterwards each becomes a quantized layer and packs them.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hemibit.checkpoint import files, manifest
from hemibit.checkpoint.layer import (
    Entries,
    check_entries,
    main_reason,
    outline,
    quantize,
    weight_shape,
)
from hemibit.checkpoint.reader import from_header
from hemibit.checkpoint.tensor_files import read_header
from hemibit.integrations.transformers.skeleton import Placement, Skeleton
from hemibit.nn.linear import is_conv1d
from hemibit.nn.serialization import key_of
from hemibit.quantize.convert import Choice, Filter, prepare_, recipes_of, resolve
from hemibit.recipes import as_recipe
from hemibit.table_recipes import as_any_recipe


@register_quantization_config(manifest.METHOD)
class HemibitConfig(QuantizationConfigMixin):
    """As `from_pretrained`'s `quantization_config`, quantizes each layer as it is loaded.

    The arguments are those of `quantize_`. A loaded model's config has a recipe for each layer.
    """

    def __init__(self, recipe: Choice = "fp6", filter_fn: Filter | None = None) -> None:
        self.quant_method = manifest.METHOD  # type: ignore[assignment]
        self.recipe = resolve(recipe)
        self.filter_fn = filter_fn

    @classmethod
    def from_dict(
        cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        if config_dict.keys() <= {"quant_method", "recipe", "prune"} and "recipe" in config_dict:
            recipe = config_dict["recipe"]
            # A config.json may be a stranger's, so what it says is never taken for the path of a plan.
            named = as_any_recipe(recipe) if isinstance(recipe, str) else recipe
            config = cls(as_recipe(recipe, prune=True) if config_dict.get("prune") is True else named)
        else:
            config = cls(manifest.recipes_in(config_dict, "the quantization_config"))
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        if isinstance(self.recipe, Mapping):
            return manifest.describe(self.recipe)
        prune = {"prune": True} if getattr(self.recipe, "prune", False) else {}
        return {"quant_method": manifest.METHOD, "recipe": self.recipe.name, **prune}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())


@register_quantizer(manifest.METHOD)
class HemibitQuantizer(HfQuantizer):
    quantization_config: HemibitConfig
    _loading: "_Loading"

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
        paths = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        self._loading = _Loading(model, paths, self.quantization_config, self.pre_quantized)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._loading.layer_of(param_name) is not None

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        name = self._loading.layer_of(param_name)
        if name is None or self.pre_quantized:
            return param.element_size()
        entries = outline(self._loading.recipes[name], weight_shape(model.get_submodule(name)))
        return sum(tensor.nbytes for tensor in entries.values()) / max(1, param.numel())

    def get_quantize_ops(self) -> ConversionOps:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._loading.finish(model)
        del self._loading
        model.config.quantization_config = self.quantization_config = HemibitConfig(recipes_of(model))
        return model

    def get_state_dict_and_metadata(self, model: Any, *_: object, **__: object) -> tuple[Any, dict[str, str]]:
        state, recipes = model.state_dict(), recipes_of(model)
        for name in recipes:
            key = key_of(name, "weight")
            state[key] = manifest.guard(state[key], weight_shape(model.get_submodule(name)))
        return state, manifest.metadata(manifest.describe(recipes))


def save_quantized(
    save_pretrained: Callable[..., Any], model: Any, /, save_directory: Any, *args: Any, **kwargs: Any
) -> None:
    """`save_pretrained` with the recipes that the model has now, however it came by them."""
    if not isinstance(other := getattr(model, "hf_quantizer", None), HemibitQuantizer | None):
        raise ValueError(f"cannot save hemibit's layers beside those of {type(other).__name__}")
    config = HemibitConfig(recipes_of(model))
    with (
        _set(model, "hf_quantizer", HemibitQuantizer(config)),
        _set(model.config, "quantization_config", config),
    ):
        # The manifest has the model's own names, and codes cannot be merged or split back as weights are.
        save_pretrained(model, save_directory, *args, **kwargs | {"save_original_format": False})
        # transformers takes the dtype from the first float parameter, which after a table may be a scale.
        dtype = model.get_submodule(next(iter(recipes_of(model)))).dtype
        if dtype != model.dtype and (Path(save_directory) / files.CONFIG).is_file():
            model.config.dtype = dtype
            model.config.save_pretrained(save_directory)


class _Loading(ConversionOps):
    """One run of transformers' loader."""

    def __init__(self, model: Any, paths: Sequence[Path], config: HemibitConfig, pre_quantized: bool) -> None:
        self._skeleton = Skeleton(model)
        self._made: dict[str, Entries] = {}
        self._refusal: ValueError | None = None
        self._pre_quantized = pre_quantized
        placement = _place(self._skeleton, paths, config.to_dict() if pre_quantized else None)
        if not pre_quantized:
            self.recipes, skipped = self._skeleton.choose(config.recipe, config.filter_fn)
            if not self.recipes:
                raise ValueError(f"no layer would be converted{main_reason(skipped)}")
        elif placement is None:
            raise ValueError("a hemibit checkpoint must be loaded from its safetensors files")
        else:
            self.recipes = self._skeleton.choose({name: s.recipe for name, s in placement.layers.items()})[0]
            for name, stored in placement.layers.items():
                for key, part in stored.outline.items():
                    like = part.float() if key == "weight_scale" else part
                    setattr(model.get_submodule(name), key, nn.Parameter(like, requires_grad=False))
                    self._made.setdefault(name, {})[key] = like

    def layer_of(self, key: str) -> str | None:
        """The layer to be quantized whose weight this is, if any."""
        name, _, last = key.rpartition(".")
        return name if last == "weight" and name in self.recipes else None

    def convert(self, input_dict: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        """Stands in the codes for each dense weight, as soon as it has been read."""
        tensors = dict(input_dict)
        for key, value in input_dict.items():
            if (name := self.layer_of(key)) is not None:
                weight = value[0] if isinstance(value, list) else value
                try:
                    tensors[key] = (
                        self._quantize(name, weight) if self._refusal is None else weight.new_empty(0)
                    )
                except ValueError as error:  # the loader would put words of its own in its place
                    self._refusal, tensors[key] = error, weight.new_empty(0)
        return tensors

    def _quantize(self, name: str, weight: Tensor) -> Tensor:
        self._check_shape(key_of(name, "weight"), weight)
        dense = weight.t() if is_conv1d(self._skeleton.model.get_submodule(name)) else weight
        self._made[name] = quantize(name, dense, self.recipes[name])[0]
        return self._made[name]["weight"]

    def __deepcopy__(self, _: object) -> Self:
        return self

    def finish(self, model: Any) -> None:
        if self._refusal is not None:
            raise self._refusal
        # A layer that got no weight is a new head, which is there to be trained.
        layers = {name: model.get_submodule(name) for name in self._made}
        for name, layer in layers.items():
            entries = self._made[name]
            entries |= {
                key: layer._parameters.pop(key).detach() for key in entries if key in layer._parameters
            }
            if entries["weight"].is_meta:
                raise ValueError(
                    f"layer {name!r} was offloaded, and a quantized layer must stay on its device"
                )
            layer.weight = nn.Parameter(self._skeleton.state[key_of(name, "weight")])
        self._check_the_rest(model)
        with _unhooked(model):
            prepare_(model, {name: self.recipes[name] for name in layers})
        for name, layer in layers.items():
            entries = self._made.pop(name)
            entries["weight"] = entries["weight"].flatten(1)
            if self._pre_quantized:
                check_entries(name, entries, self.recipes[name], weight_shape(layer))
            layer.load_state_dict(entries, strict=False, assign=True)

    def _check_the_rest(self, model: Any) -> None:
        """With a quantizer at work, transformers checks no shapes, and does not cast what it renames."""
        for key, parameter in model.named_parameters():
            if key in self._skeleton.state:
                self._check_shape(key, parameter)
                if not self._skeleton.keeps_in_fp32(key):
                    parameter.data = parameter.data.to(self._skeleton.state[key].dtype)

    def _check_shape(self, key: str, tensor: Tensor) -> None:
        if tensor.shape != (shape := self._skeleton.state[key].shape):
            raise ValueError(f"{key} must be {list(shape)}, but the checkpoint has {list(tensor.shape)}")


def _place(skeleton: Skeleton, paths: Sequence[Path], settings: Mapping[str, Any] | None) -> Placement | None:
    """Checks the files' headers against the model, if they are safetensors files."""
    source = Path(skeleton.model.config.name_or_path)
    for path in paths if source.is_dir() else ():
        if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(source)):  # noqa: PTH100
            raise ValueError(f"the shard index of {source} points outside its folder, to {path}")
    if not paths or any(path.suffix != ".safetensors" for path in paths):
        return None
    header = files.merge(map(read_header, paths))
    return skeleton.place(from_header(source, header, settings, source / files.CONFIG))


@contextmanager
def _unhooked(model: Any) -> Iterator[None]:
    """On several GPUs, accelerate has wrapped each layer's forward, and must call the new class's instead."""
    wrappers = {
        layer: vars(layer).pop("forward") for layer in model.modules() if "_old_forward" in vars(layer)
    }
    yield
    for layer, wrapper in wrappers.items():
        layer._old_forward, layer.forward = layer.forward, wrapper


@contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute for the length of a block."""
    earlier = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(earlier)
