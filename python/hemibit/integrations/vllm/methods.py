"""The methods through which vLLM creates, loads and runs a layer."""

from __future__ import annotations

from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hemibit.integrations.vllm import layout
from hemibit.integrations.vllm.assembly import DAMAGED, Assembly, Part
from hemibit.integrations.vllm.cache_key import add_to_cache_key
from hemibit.integrations.vllm.census import Census
from hemibit.integrations.vllm.forms import Dense, Form
from hemibit.integrations.vllm.selection import Selection
from hemibit.nn.weight import QuantizedWeight
from hemibit.ops import functional
from hemibit.ops.formats import Description
from hemibit.recipes import SparseActivationFP8

# vLLM shows the messages of loggers below its own alone.
logger = init_logger("vllm.hemibit")


class Config(Protocol):
    selection: Selection
    census: Census
    has_tied_head: bool
    is_reported: bool
    packed_modules_mapping: dict[str, list[str]]


def method_for(config: Config, layer: nn.Module, prefix: str) -> Any:
    """The method for any layer that vLLM asks about. With None it uses its own dense one."""
    selection, is_head = config.selection, isinstance(layer, ParallelLMHead)
    if isinstance(layer, RoutedExperts):
        selection.check_experts(prefix)
        config.census.add(prefix, None)
    if not (is_head or isinstance(layer, LinearBase)):
        return None
    names = layout.stored_names(prefix or ("lm_head" if is_head else ""), config.packed_modules_mapping)
    if selection.asks_for(prefix):
        names = [prefix]  # it is merged in the checkpoint too
    forms = {name: selection.form_of(name, is_head) for name in names}
    if is_head and config.has_tied_head and not selection.asks_for(names[0]):
        forms = dict.fromkeys(names, Dense(None))
    if not layout.is_known(layer) and any(form.recipe for form in forms.values()):
        if selection.is_stored or any(map(selection.asks_for, names)):
            raise ValueError(
                f"layer {prefix!r} is a {type(layer).__name__}, which splits its weight in a way that "
                "hemibit does not know; leave it dense"
            )
        forms = dict.fromkeys(names, Dense(None))
    for name, form in forms.items():
        config.census.add(name, form.recipe)
    if any(form.recipe for form in forms.values()):
        return HemibitLinearMethod(config, forms)
    return None if is_head else HemibitDenseMethod(config)


def _report(config: Config) -> None:
    """vLLM tells a method when its own layer is loaded, which is the first sign that the model is whole."""
    if not config.is_reported:
        config.census.check(config.selection, is_whole_model=get_pp_group().world_size == 1)
        logger.info("%s", config.census)
        for note in config.selection.notes:
            logger.warning("The checkpoint %s.", note)
        config.is_reported = True


@register_weight_loader_v2_supported_method
class HemibitDenseMethod(UnquantizedLinearMethod):
    """For a layer that stays dense. It reports too, since a plan may match no layer at all."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        _report(self._config)
        super().process_weights_after_loading(layer)


class _Product(NamedTuple):
    """One of a layer's weights, by the names of its parameters, and the outputs that it gives."""

    weight: str
    scale: str
    order: str | None
    """Only for scattered groups."""
    start: int
    stop: int
    description: Description | None
    """None for a dense weight."""
    prunes_input: bool


class HemibitLinearMethod(LinearMethodBase):
    """Runs a layer as one product, or as one for each run of its parts if they cannot all be joined.

    While a checkpoint loads, the layer's parameters are only mailboxes, under the names of the stored
    tensors. Their loader hands each tensor to an `Assembly`. The packed weights then take their place.
    """

    def __init__(self, config: Config, forms: dict[str, Form]) -> None:
        self._config, self._forms = config, forms
        self._products: list[_Product] = []
        self._biased_parts: set[int] = set()
        engine = get_current_vllm_config()
        self._invents_weights = engine.load_config.load_format == "dummy"
        self._model_config = engine.model_config
        _check_engine(engine, forms)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        cuts = layout.row_cuts(layer, output_partition_sizes)
        parts = [Part(*named, rows) for named, rows in zip(self._forms_of(len(cuts)), cuts, strict=True)]
        columns = layout.column_cut(layer, input_size, input_size_per_partition)
        self._assembly = Assembly(parts, columns, torch.get_default_device(), params_dtype)
        self._dtype = params_dtype
        by_row = {key.name: key.by_row for part in parts for key in part.form.tensors()}
        for name, count in self._assembly.expected().items():
            mailbox: Any = nn.Parameter(torch.empty(count, dtype=params_dtype), requires_grad=False)
            mailbox.stored_key, mailbox.weight_loader = name, MethodType(_load_tensor, layer)
            if by_row[name]:
                mailbox.output_dim = 0  # models that store Q, K and V interleaved reorder along this axis
            layer.register_parameter(name, mailbox)
        # vLLM creates the bias after this, and gives it the layer's loader.
        layer.weight_loader = MethodType(_load_bias, layer)

    def _forms_of(self, count: int) -> Sequence[tuple[str, Form]]:
        """A stored layer's name and form for each part. One stored layer may fill several parts."""
        named = list(self._forms.items())
        if len(named) == count:
            return named
        if len(set(self._forms.values())) > 1:
            raise ValueError(f"vLLM merges {' and '.join(self._forms)}, so give them the same recipe")
        return [(" + ".join(self._forms), named[0][1])] * count

    def receive(self, mailbox: Any, tensor: Tensor, shard_id: layout.ShardId) -> None:
        indices = layout.parts_in(shard_id, len(self._assembly.parts))
        if mailbox.is_meta:
            # A reload first calls the loader on the meta device, and counts the elements that it copies, to
            # learn when the layer is complete. A mailbox therefore has an element for each part.
            received = mailbox.data[: self._assembly.needing(mailbox.stored_key, indices)]
            received.copy_(received)
        else:
            self._assembly.receive(mailbox.stored_key, tensor, indices)

    def note_bias(self, shard_id: layout.ShardId) -> None:
        self._biased_parts.update(layout.parts_in(shard_id, len(self._assembly.parts)))

    def process_weights_after_loading(self, layer: Any) -> None:
        _report(self._config)
        if not any(hasattr(each, "stored_key") and each.numel() for each in layer.parameters()):
            return  # vLLM may ask twice, and the packed weights have replaced the mailboxes already
        if self._invents_weights:
            self._assembly.invent()
            self._invents_weights = False  # a reload brings real ones
        elif layer.bias is not None:
            self._check_bias()
        weights = self._assembly.take()
        for name, count in self._assembly.expected().items():
            if count > 0:  # an optional tensor may still arrive after a reload has packed the layer
                delattr(layer, name)
        if self._assembly.six_bits is not None and not self._products:
            # A compiled graph holds each layer's format, so the cache's key must have those that were chosen.
            add_to_cache_key(self._model_config.hf_config, [*self._forms, self._assembly.six_bits.name])
        self._products = []
        for index, weight in enumerate(weights):
            self._install(layer, f"_{index}" if index else "", weight)

    def _check_bias(self) -> None:
        arrived, self._biased_parts = self._biased_parts, set()
        for index, part in enumerate(self._assembly.parts):
            if index not in arrived:
                raise ValueError(f"layer {part.name!r} lacks its bias; {DAMAGED}")

    def _install(self, layer: nn.Module, suffix: str, weight: Tensor) -> None:
        """Registers plain tensors, which vLLM can trace, capture, and overwrite in a reload."""
        names = f"weight{suffix}", f"weight_scale{suffix}", f"weight_order{suffix}"
        memory, description, prunes = [weight], None, False
        if isinstance(weight, QuantizedWeight):
            if prunes := isinstance(recipe := weight.recipe, SparseActivationFP8):
                # The model applies the squared ReLU itself, which leaves pruning and a dense product.
                weight = QuantizedWeight.from_portable(
                    weight.portable(), recipe.dense, weight.shape, weight.dtype
                )
            memory, description = weight.memory(), weight.description
        for name, tensor in zip(names, memory, strict=False):
            layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        start = self._products[-1].stop if self._products else 0
        order = names[2] if len(memory) > 2 else None
        self._products.append(
            _Product(*names[:2], order, start, start + weight.shape[0], description, prunes)
        )

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self._products) == 1:
            return self._multiply(layer, self._products[0], x, bias)
        outputs = [
            self._multiply(layer, each, x, None if bias is None else bias[each.start : each.stop])
            for each in self._products
        ]
        return torch.cat(outputs, -1)

    def _multiply(self, layer: nn.Module, product: _Product, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = getattr(layer, product.weight)
        if product.description is None:
            return F.linear(x, weight, bias)
        if product.prunes_input:
            x = functional.keep_two_of_four(x)
        if product.order is not None:
            x = functional.sort_columns(x, getattr(layer, product.order))
        scale = getattr(layer, product.scale)
        return functional.linear(x, weight, scale, bias, product.description, self._dtype)

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> NoReturn:
        (name,) = self._forms
        raise ValueError(f"layer {name!r} shares the embedding table's weight, so leave it dense")


# vLLM keeps copies of a layer's parameters for reloading. It can free the model only if their loaders reach
# the layer as bound methods do, so these two are bound to the layer and not to its method.


def _load_tensor(layer: Any, param: Tensor, loaded_weight: Tensor, shard_id: layout.ShardId = None) -> None:
    layer.quant_method.receive(param, loaded_weight, shard_id)


def _load_bias(layer: Any, param: Any, loaded_weight: Tensor, shard_id: layout.ShardId = None) -> None:
    if param is layer:  # vLLM's way to say that a merged layer has no parameter of the tensor's name
        raise ValueError(
            f"the checkpoint holds a tensor for layer {layer.prefix!r} that its quantization_config does not "
            "call for; a checkpoint that is quantized already takes no recipe"
        )
    type(layer).weight_loader(layer, param, loaded_weight, *(() if shard_id is None else (shard_id,)))
    layer.quant_method.note_bias(shard_id)


def _check_engine(engine: Any, forms: dict[str, Form]) -> None:
    """Refuses the engine's options that these layers cannot honour."""
    offload = engine.offload_config
    for name, form in forms.items():
        if form.recipe is None:
            continue
        if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
            raise ValueError(f"layer {name!r} is quantized, so it cannot be offloaded; turn offloading off")
        if envs.VLLM_BATCH_INVARIANT and not form.recipe.batch_invariant:
            raise ValueError(
                f"VLLM_BATCH_INVARIANT is set, but layer {name!r} has the recipe {form.recipe.name}; "
                "use one that ends in -invariant"
            )
