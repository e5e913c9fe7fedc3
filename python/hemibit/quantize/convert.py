"""Converting a whole model in place, to quantized layers and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hemibit._text import Progress
from hemibit.nn.embedding import Embedding, EmbeddingBag, float_table
from hemibit.nn.linear import Linear, float_weight, is_conv1d
from hemibit.nn.module import QuantizedModule
from hemibit.nn.serialization import tensor_class
from hemibit.nn.table import QuantizedTable
from hemibit.nn.tensor import QuantizedTensor
from hemibit.quantize.blocks import base_layer
from hemibit.quantize.calibration import Rounded, calibrate_in_memory
from hemibit.quantize.calibration.batches import Calibration
from hemibit.quantize.choice import (
    Assignment,
    Choice,
    Filter,
    choose,
    is_placed_by_accelerate,
    resolve,
    settle,
    warn_if_uncalibrated,
)
from hemibit.quantize.fusion import fuse_, unfuse_
from hemibit.quantize.patterns import PatternList, Patterns
from hemibit.quantize.report import ConvertedLayer, Report
from hemibit.quantize.table_sizes import FloatTable, fit_tables
from hemibit.recipes import SparseActivationFP8
from hemibit.table_recipes import AnyRecipe, IntRows

METHOD = "hemibit"
"""The `quant_method` by which transformers and config.json files know these layers."""


def quantize_(
    model: nn.Module,
    recipe: Choice,
    filter_fn: Filter | None = None,
    *,
    skip: PatternList = None,
    only: PatternList = None,
    calibration: Calibration | None = None,
    progress: Progress | None = None,
    max_table_bytes: int | None = None,
    range_search: bool = False,
) -> Report:
    """Turns the model's layers into quantized ones, in place and one at a time.

    A table recipe converts nn.Embedding and nn.EmbeddingBag; any other converts nn.Linear and Conv1D. By
    default, heads, routers, adapters and the layers that transformers keeps in float32 stay dense.
    `filter_fn(module, name)` chooses instead, and so does a mapping from layer names or patterns to recipes.
    `skip` and `only` narrow the choice by patterns such as "*.vision*". Tied weights are always left alone.
    With `calibration`, batches of the model's inputs, weights are rounded so that the outputs change least.
    If a chosen weight is refused, or calibration fails, no layer is changed.

    `max_table_bytes` lowers the chosen tables' bit rates, where that adds the least error, until they fit.
    `range_search` lowers the error of tables at 4 and 2 bits.
    """
    recipe = resolve(recipe)
    chosen, skipped = choose(model, recipe, filter_fn, patterns=Patterns.of(skip, only))
    warn_if_uncalibrated(recipe, calibration is not None)
    layers = {name: model.get_submodule(name) for name in chosen}
    for name, each in chosen.items():
        what = f"the weight of layer {name!r}" if name else "the layer's weight"
        tensor_class(each).check(what, _dense(layers[name], each), each)
    chosen = settle(chosen, lambda name: float_weight(layers[name]))
    if max_table_bytes is not None:
        chosen |= _fitted_tables(layers, chosen, max_table_bytes, range_search)
    before = model_bytes(model)
    rounded: dict[tuple[str, Any], Rounded] = {}
    nearest: dict[str, str] = {}
    if calibration is not None:
        linear = {name: [each] for name, each in chosen.items() if not isinstance(each, IntRows)}
        rounded, nearest = calibrate_in_memory(model, linear, calibration, progress or (lambda _: None))
    with _changing_layers(model):
        converted = [
            _convert(
                name, layers[name], each, range_search, rounded.pop((name, each), None), nearest.get(name)
            )
            for name, each in chosen.items()
        ]
    return Report(tuple(converted), tuple(skipped), tuple(fuse_(model)), before, model_bytes(model))


def prepare_(model: nn.Module, recipes: Assignment) -> None:
    """Gives the model the layers that `quantize_` would, with weights that are yet to be loaded."""
    with _changing_layers(model):
        for name, recipe in choose(model, recipes)[0].items():
            dense = _dense(module := model.get_submodule(name), recipe)
            _take_over(module, tensor_class(recipe).empty(recipe, dense.shape, dense.device, dense.dtype))
    fuse_(model)


def install_(model: nn.Module, weights: Mapping[str, QuantizedTensor]) -> None:
    """Turns the named layers into quantized ones with these weights."""
    with _changing_layers(model):
        for name, weight in weights.items():
            _take_over(model.get_submodule(name), weight)
    fuse_(model)


def dequantize_(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Turns quantized layers back into the modules that they were, in place, with the dequantized weights.

    The new weights require gradients unless the model has other parameters that are frozen.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}; see its dequantize()")
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedModule)}
    for name, layer in layers.items():
        if hasattr(layer, "mesh"):
            raise ValueError(f"cannot dequantize {name!r}: it is one rank's shard of a layer")
        if isinstance(layer.recipe, SparseActivationFP8) and layer.recipe.applies_activation:
            raise ValueError(f"cannot dequantize {name!r}: it applies a squared ReLU, as no nn.Linear does")
    others = (p for p in model.parameters() if p.is_floating_point() and not isinstance(p, QuantizedTensor))
    trainable = all(parameter.requires_grad for parameter in others)
    with _changing_layers(model), torch.inference_mode(False):
        for layer in layers.values():
            _give_back(layer, dtype, trainable)
    for module in model.modules():
        unfuse_(module)
        _forget_quantizer(module)


def recipes_of(model: nn.Module) -> dict[str, AnyRecipe]:
    """The recipe of each quantized layer: what `prepare_` needs to make them again."""
    return {name: each.recipe for name, each in model.named_modules() if isinstance(each, QuantizedModule)}


def model_bytes(model: nn.Module) -> int:
    """The memory of the parameters, tied ones counted once."""
    parameters = (each for each in model.parameters() if not nn.parameter.is_lazy(each))
    return sum(
        each.nbytes if each.layout == torch.strided else each.numel() * each.element_size()
        for each in parameters
    )


def _dense(module: nn.Module, recipe: AnyRecipe) -> Tensor:
    return float_table(module) if isinstance(recipe, IntRows) else float_weight(module)


def _fitted_tables(
    layers: Mapping[str, nn.Module], recipes: Mapping[str, AnyRecipe], max_bytes: int, range_search: bool
) -> dict[str, IntRows]:
    tables = {}
    for name, recipe in recipes.items():
        if isinstance(recipe, IntRows):
            if (dense := float_table(layers[name]).detach()).is_meta:
                raise ValueError(f"max_table_bytes needs the values of {name!r}, which is on the meta device")
            tables[name] = FloatTable(dense.shape, recipe, dense.__getitem__)
    if not tables:
        raise ValueError("max_table_bytes needs a table to convert, and so a recipe such as 'int8-rows'")
    return dict(zip(tables, fit_tables(list(tables.values()), max_bytes, range_search), strict=True))


def _convert(
    name: str,
    module: nn.Module,
    recipe: AnyRecipe,
    range_search: bool,
    rounded: Rounded | None,
    why_nearest: str | None,
) -> ConvertedLayer:
    dense, kind = _dense(module, recipe), tensor_class(recipe)
    if isinstance(recipe, IntRows):
        portable, error = QuantizedTable.encode(dense, recipe, range_search)
    else:
        portable, error = rounded or kind.encode(dense, recipe)
    weight = kind.from_portable(portable, recipe, dense.shape, dense.dtype)
    _take_over(module, weight)
    shape = dense.shape[0], dense.shape[1]
    return ConvertedLayer(
        name, recipe.name, shape, dense.nbytes, weight.nbytes, error, bool(rounded), why_nearest
    )


def _take_over(module: nn.Module, weight: QuantizedTensor) -> None:
    if isinstance(module, QuantizedModule):
        module.hold_(weight)
    elif isinstance(module, nn.EmbeddingBag):
        EmbeddingBag.take_over_(module, weight)
    else:
        (Embedding if isinstance(module, nn.Embedding) else Linear).take_over_(module, weight)


def _give_back(layer: Any, dtype: torch.dtype | None, trainable: bool) -> None:
    dense = layer.dequantize(dtype)
    layer.__class__ = layer.dense_class
    vars(layer).pop("dense_class", None)
    layer.weight = nn.Parameter(dense.t().contiguous() if is_conv1d(layer) else dense, trainable)
    layer.to(dense.dtype)


@contextmanager
def _changing_layers(model: nn.Module) -> Iterator[None]:
    """Keeps what other libraries have noted about a layer true while its class changes."""
    placed: list[Any] = [module for module in model.modules() if is_placed_by_accelerate(module)]
    adapters: list[Any] = [module for module in model.modules() if hasattr(module, "fan_in_fan_out")]
    transposed = [is_conv1d(base_layer(adapter)) for adapter in adapters]
    try:
        yield
    finally:
        for module in placed:
            module._old_forward = type(module).forward.__get__(module)
        # A Conv1D's weight is [K, N] and a quantized one is [N, K], which decides how PEFT merges into it.
        for adapter, was_transposed in zip(adapters, transposed, strict=True):
            if is_conv1d(base_layer(adapter)) != was_transposed:
                for part in (each for each in adapter.modules() if hasattr(each, "fan_in_fan_out")):
                    part.fan_in_fan_out = not was_transposed


def _forget_quantizer(module: Any) -> None:
    """Tells a transformers model that it is dense again, so that it saves and trains as such."""
    if vars(module).get("quantization_method") == METHOD:
        module.hf_quantizer.remove_quantization_config(module)
        for inner in module.modules():
            vars(getattr(inner, "config", inner)).pop("_is_quantized", None)
