"""What transformers and vLLM expect of a model in compressed-tensors' format."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from torch import Tensor, nn

from hemibit.checkpoint.foreign import export
from hemibit.checkpoint.layer import weight_shape
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import key_of
from hemibit.table_recipes import AnyRecipe, IntRows

_DENSE_IN_VLLM: Final = re.compile(
    r"(MambaMixer|ShortConv|Pooler|Compressor|ModernBert(MLP|Attention))\.\w+|\w*Indexer\.(wk|weights_proj)"
)
"""Layers that vLLM builds unquantized, as `ParentClass.name`. It would take their codes for weights."""
_LLAMA4_EXPERTS: Final = "Llama4TextExperts"


def dense_in_vllm(model: Any) -> dict[str, str]:
    """The weights that an export leaves dense by default, by their keys, with the reason."""
    # Whether vLLM quantizes an image or audio encoder, or its projector, differs from one model to the next.
    is_multimodal = any(re.match("vision|audio|speech", key) for key in model.config.sub_configs)
    language_model = set((model.get_decoder() if is_multimodal else model).modules())
    reasons = {}
    for path, parent in model.named_modules():
        for name, layer in parent.named_children():
            key = key_of(key_of(path, name), "weight")
            if _DENSE_IN_VLLM.search(f"{type(parent).__name__}.{name}"):
                reasons[key] = "vLLM never quantizes it"
            elif layer not in language_model and layer is not model.get_output_embeddings():
                reasons[key] = "outside the language model, where vLLM may expect a dense layer"
    return reasons


def settings(model: Any, recipes: Mapping[str, AnyRecipe], dense: Mapping[str, Tensor]) -> dict[str, Any]:
    """The `quantization_config` for a model with these layers quantized, and the `dense` tensors stored."""
    modules = dict(model.named_modules())
    first = next(iter(recipes.values()))
    for name, recipe in recipes.items():
        if recipe != first or isinstance(recipe, IntRows) or not export.can_hold(recipe):
            raise ValueError(
                f"compressed-tensors takes one recipe: {export.RECIPES}; {name!r} has {recipe.name}"
            )
        if (size := recipe.format.group_size) and (k := weight_shape(modules[name])[1]) % size:
            raise ValueError(
                f"compressed-tensors needs whole groups of {size}, and {name!r} has {k} columns; "
                "choose smaller groups, or skip the layer"
            )
        if not isinstance(modules[name], nn.Linear):
            kind = type(modules[name]).__name__
            raise ValueError(f"compressed-tensors takes nn.Linear layers only; {name!r} is a {kind}")
    layers = [name for name, each in modules.items() if isinstance(each, nn.Linear) and name not in recipes]
    # Other tools may know a layer by its stored name, and may keep each expert as a layer.
    stored = [key.removesuffix(".weight") for key, like in dense.items() if like.ndim >= 2]
    assert not isinstance(first, IntRows)
    return export.settings(first, dict.fromkeys([*layers, *stored, *_expert_patterns(modules, recipes)]))


def _expert_patterns(modules: Mapping[str, nn.Module], recipes: Mapping[str, AnyRecipe]) -> Iterator[str]:
    """vLLM asks about stacked experts as `experts.0.gate_proj` and so on, whatever their stored names."""
    for name, module in modules.items():
        if any(p.ndim == 3 for p in module.parameters(recurse=False)) and "expert" in name.rpartition(".")[2]:
            yield name
            yield from (f"{name}.0.{part}" for part in ("gate_proj", "up_proj", "down_proj"))
            if not any("experts" in layer.split(".") for layer in recipes):
                yield r"re:(.*\.)?experts(\..*)?$"


def is_stored_by_expert(model: Any, key: str) -> bool:
    """transformers loads Llama-4's stacked experts from this format as a linear layer for each."""
    return type(model.get_submodule(key.rpartition(".")[0])).__name__ == _LLAMA4_EXPERTS


def by_expert(stacked: StoredTensor, outline: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The [N, K] weights in a stack of [K, N] ones, by their keys. An outline is on the meta device."""
    prefix, _, own = stacked.name.rpartition(".")
    parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
    for index in range(stacked.shape[0]):
        expert = (stacked.meta() if outline else stacked.read(slice(index, index + 1)))[0].t()
        for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{prefix}.{index}.{part}.weight", weight
