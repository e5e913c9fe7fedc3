"""Other tools' checkpoints. Each tool's module turns its settings into schemes, which read the layers."""

import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from hemibit.checkpoint import files
from hemibit.checkpoint.foreign import awq, bitmask, compressed_tensors, fp8, gptq, modelopt
from hemibit.checkpoint.foreign.scheme import E4M3, INPUT_SCALES, Scheme, Settings
from hemibit.checkpoint.layer import StoredLayer, naming
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import Entries, format_entry, key_of, outline, stored_parts
from hemibit.recipes import FP8, SparseFP8

SIDE_FILES: Final = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
"""Files that repeat the settings of config.json, or hold them in an older checkpoint, and their methods."""

_PARSERS: Final[dict[Any, Callable[[Mapping[str, Any]], Settings]]] = {
    compressed_tensors.METHOD: compressed_tensors.parse,
    "fp8": fp8.parse,
    "gptq": gptq.parse,
    "awq": awq.parse,
    "modelopt": modelopt.parse,
}
_CACHE_SCALES: Final = ("k_scale", "v_scale")
_OF_SOME_SCHEME: Final = ("weight_zero_point", "weight_packed", "weight_g_idx", "qweight", "pre_quant_scale")


def is_only_pruned(settings: Any) -> bool:
    """Whether the settings describe sparse weights, and no quantized ones."""
    readable = isinstance(settings, Mapping) and _method(settings) == compressed_tensors.METHOD
    return readable and bool(settings.get("sparsity_config")) and not settings.get("config_groups")


def side_settings(folder: Path) -> tuple[Mapping[str, Any], Path] | None:
    """The settings in a folder's side file, and that file."""
    for name, method in SIDE_FILES.items():
        if (path := folder / name).exists():
            document = files.read_json(path)
            nested = document.get("quantization")
            return {"quant_method": method, **(nested if isinstance(nested, dict) else document)}, path
    return None


def parse(settings: Mapping[str, Any], where: object) -> Settings:
    try:
        if (method := _method(settings)) not in _PARSERS:
            raise ValueError(
                f"the model is already quantized with {method!r}; hemibit reads its own checkpoints, "
                f"and those of {', '.join(_PARSERS)}"
            )
        return _PARSERS[method](settings)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"{where} has a malformed quantization_config ({error})") from None


def read(
    settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor], where: object
) -> tuple[list[StoredLayer], Mapping[str, StoredTensor]]:
    """The quantized layers, and the tensors that the model needs, with the sparse ones expanded.

    The tensors say which layers are quantized, and the settings what they mean.
    """
    parsed, is_pruned = parse(settings, where), compressed_tensors.pruned_layers(settings)
    if settings.get("sparsity_config"):
        tensors = bitmask.expand(tensors)
    kept = {key: each for key, each in tensors.items() if key.rpartition(".")[2] not in _CACHE_SCALES}
    layers = [_layer(name, parts, parsed, is_pruned(name)) for name, parts in _by_layer(kept, parsed).items()]
    notes = list(parsed.notes)
    if any(
        layer.parts.keys() & INPUT_SCALES and getattr(layer.recipe, "fp8_activations", False)
        for layer in layers
    ):
        notes.append("has fixed scales for activations, in whose place hemibit computes one for each token")
    if len(kept) < len(tensors):
        notes.append("has scales for a quantized key-value cache, which hemibit leaves out")
    for note in notes:
        warnings.warn(f"{where} {note}", stacklevel=2)
    return layers, kept


def _method(settings: Mapping[str, Any]) -> Any:
    # Early checkpoints that were only pruned name no method.
    return settings.get("quant_method", compressed_tensors.METHOD if "sparsity_config" in settings else None)


def _by_layer(tensors: Mapping[str, StoredTensor], settings: Settings) -> dict[str, dict[str, StoredTensor]]:
    """The tensors of each layer that has more than a dense weight."""
    own = (key for scheme in settings.schemes for key in scheme.tensors(0, 0))
    known = {"weight", *own, *fp8.SCALE_KEYS, *INPUT_SCALES, *_OF_SOME_SCHEME}
    layers: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part in known:
            layers.setdefault(name, {})[part] = tensor
        elif tensor.dtype == E4M3:
            raise _unreadable(tensor)
    return {
        name: parts
        for name, parts in layers.items()
        if parts.keys() != {"weight"} or parts["weight"].dtype.itemsize == 1
    }


def _layer(name: str, stored: Mapping[str, StoredTensor], settings: Settings, is_pruned: bool) -> StoredLayer:
    # A model's names may differ from those in its settings, so they are consulted only if they must be.
    scheme = settings.schemes[0] if len(settings.schemes) == 1 else settings.scheme_of(name)
    if scheme is None:
        raise ValueError(f"layer {name!r} is stored quantized, but its settings give it no scheme")
    parts = _parts(name, stored, scheme)
    n, k = scheme.shape(parts)
    scheme.check(parts, n, k, name)
    scheme = scheme.for_scales(parts)
    recipe = scheme.recipe

    def read() -> Entries:
        tensors = {key: part.read() for key, part in parts.items()}
        with naming(name):
            entries = scheme.entries(tensors, n, k)
        return entries | format_entry(recipe, entries["weight"].device) if scheme.is_exact else entries

    if not scheme.is_exact:
        dense = {"weight": parts["weight"].meta().float()}
        return StoredLayer(
            name, stored, recipe, None, read, dense, "FP8 in blocks of an unusual size", (n, k)
        )
    required = [key for key, part in stored_parts(recipe, (n, k)).items() if part.required]
    expected = {key: tensor for key, tensor in outline(recipe, (n, k)).items() if key in required}
    # The sparse kernels have FP8 activations, so a weight-only layer stays dense.
    is_sparse = recipe == FP8() and (is_pruned or isinstance(parts["weight"], bitmask.Bitmasked))
    layer = StoredLayer(name, stored, recipe, recipe, read, expected, recipe.name, (n, k))
    return replace(layer, recipe=SparseFP8()) if is_sparse else layer


def _parts(name: str, stored: Mapping[str, StoredTensor], scheme: Scheme) -> dict[str, StoredTensor]:
    """A layer's tensors under the scheme's keys. Refuses one too few and one too many."""
    wanted = scheme.tensors(0, 0)
    parts = {key: tensor for key, tensor in stored.items() if key not in INPUT_SCALES}
    if isinstance(scheme, fp8.Rows | fp8.Blocks) and len(found := parts.keys() & fp8.SCALE_KEYS) == 1:
        parts[list(wanted)[1]] = parts.pop(found.pop())
    if missing := [key for key, tensor in wanted.items() if tensor.required and key not in parts]:
        raise ValueError(f"{next(iter(stored.values())).path} lacks {key_of(name, missing[0])}")
    if extra := [tensor for key, tensor in parts.items() if key not in wanted]:
        raise _unreadable(extra[0])
    if len((codes := parts[next(iter(wanted))]).shape) != 2:
        raise ValueError(f"{codes.name} must be a matrix of codes, got {list(codes.shape)}")
    return parts


def _unreadable(tensor: StoredTensor) -> ValueError:
    return ValueError(f"{tensor.path} holds {tensor.name}, which the scheme of its settings has no place for")
