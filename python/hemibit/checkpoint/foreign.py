"""Other tools' checkpoints: compressed-tensors (FP8 and 2:4), and transformers' block-scaled FP8."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Final

import torch
from torch import Tensor

from hemibit.checkpoint import bitmask
from hemibit.checkpoint.layer import StoredLayer
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import Entries, key_of
from hemibit.recipes import FP8, Recipe, SparseFP8

COMPRESSED_TENSORS: Final = "compressed-tensors"
_E4M3: Final = torch.float8_e4m3fn
_SCALES: Final = ("weight_scale", "weight_scale_inv")  # despite its name, the second is a factor too
_INPUT_SCALES: Final = ("input_scale", "activation_scale")
_PARTS: Final = ("weight", *_SCALES, *_INPUT_SCALES)
_FP8: Final = {"num_bits": 8, "type": "float", "symmetric": True}
_PRESETS: Final[dict[str, dict[str, Any]]] = {
    "FP8": {"weights": _FP8, "input_activations": _FP8},
    "FP8_DYNAMIC": {"weights": _FP8, "input_activations": _FP8},
    "FP8_BLOCK": {"weights": _FP8 | {"block_structure": (128, 128)}, "input_activations": _FP8},
    "UNQUANTIZED": {},
}


def fp8_dynamic_settings(fp8_activations: bool, ignore: Iterable[str]) -> dict[str, Any]:
    """compressed-tensors' `quantization_config` for e4m3 rows in every nn.Linear but those to `ignore`."""
    group = {
        "targets": ["Linear"],
        "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True} if fp8_activations else None,
    }
    return {
        "quant_method": COMPRESSED_TENSORS,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }


def is_only_pruned(settings: Any) -> bool:
    """Whether the settings describe sparse weights, and no quantized ones."""
    readable = isinstance(settings, Mapping) and _method(settings) == COMPRESSED_TENSORS
    return readable and bool(settings.get("sparsity_config")) and not settings.get("config_groups")


def read(
    settings: Mapping[str, Any], tensors: Mapping[str, StoredTensor], where: object
) -> tuple[list[StoredLayer], Mapping[str, StoredTensor]]:
    """The quantized layers, and all tensors with the sparse ones expanded.

    The tensors say which layers are quantized, and the settings what they mean.
    """
    recipe, block, is_pruned = parse(settings, where)
    if settings.get("sparsity_config"):
        tensors = bitmask.expand(tensors)
    parts: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        name, _, part = key.rpartition(".")
        if part in _PARTS:
            parts.setdefault(name, {})[part] = tensor
        elif part in ("weight_zero_point", "weight_packed", "k_scale", "v_scale") or tensor.dtype == _E4M3:
            raise ValueError(f"{tensor.path} holds {key}, which belongs to a scheme that hemibit cannot read")
    layers = [
        _scaled_layer(name, own, recipe, block)
        for name, own in parts.items()
        if own.keys() != {"weight"} or own["weight"].dtype.itemsize == 1
    ]
    if any(key in layer.parts for layer in layers for key in _INPUT_SCALES):
        warnings.warn(
            f"{where} has fixed scales for activations, in whose place hemibit computes one for each token",
            stacklevel=2,
        )
    # The sparse kernels have FP8 activations, so a weight-only layer stays dense.
    for index, layer in enumerate(layers if recipe.fp8_activations else ()):
        if isinstance(layer.parts["weight"], bitmask.Bitmasked) or is_pruned(layer.name):
            layers[index] = replace(layer, recipe=SparseFP8())
    return layers, tensors


def parse(
    settings: Mapping[str, Any], where: object
) -> tuple[Recipe, tuple[int, int] | None, Callable[[str], bool]]:
    """The settings' recipe, the size of a block with one scale, and whether a layer, by its name, is 2:4."""
    try:
        return *_scheme(settings), _pruned_layers(settings.get("sparsity_config") or {})
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"{where} has a malformed quantization_config ({error})") from None


def _method(settings: Mapping[str, Any]) -> Any:
    # Early checkpoints that were only pruned name no method.
    return settings.get("quant_method", COMPRESSED_TENSORS if "sparsity_config" in settings else None)


def _pruned_layers(sparsity: Mapping[str, Any]) -> Callable[[str], bool]:
    """Whether a layer, by its name, is said to be 2:4."""
    if (stored_as := sparsity.get("format", "dense")) not in ("dense", bitmask.FORMAT):
        raise ValueError(
            f"hemibit reads sparse weights stored dense or as {bitmask.FORMAT}, not {stored_as!r}"
        )
    targets, ignored = (
        [re.compile(each[3:] if each.startswith("re:") else rf"{re.escape(each)}\Z") for each in names]
        for names in (sparsity.get("targets") or ["Linear"], sparsity.get("ignore") or ())
    )
    return lambda name: (
        sparsity.get("sparsity_structure") == "2:4"
        and any(pattern.match(name) or pattern.pattern == r"Linear\Z" for pattern in targets)
        and not any(pattern.match(name) for pattern in ignored)
    )


def _scheme(settings: Mapping[str, Any]) -> tuple[Recipe, tuple[int, int] | None]:
    """The recipe that matches the settings, and the size of a block of weights with one scale."""
    method = _method(settings)
    if method == "fp8":
        return FP8(), _as_block(settings.get("weight_block_size"))
    if method != COMPRESSED_TENSORS:
        raise ValueError(
            f"the model is already quantized with {method!r}; hemibit reads its own checkpoints, "
            "compressed-tensors' FP8 and 2:4, and block-scaled FP8"
        )
    if settings.get("transform_config"):
        raise ValueError("hemibit cannot apply the rotations of a transform_config")
    schemes = set()
    for name, given in (settings.get("config_groups") or {}).items():
        group = _preset(name) if isinstance(given, list) else given
        if not group.get("weights") and not group.get("input_activations"):
            continue
        weights = group.get("weights") or {}
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            raise ValueError(
                f"hemibit reads compressed-tensors' 8-bit float weights, "
                f"got {weights.get('num_bits')}-bit {weights.get('type')}"
            )
        is_grouped = weights.get("group_size") not in (None, 0, -1)  # -1 stands for a whole row
        block = (1, weights["group_size"]) if is_grouped else weights.get("block_structure")
        schemes.add((FP8(fp8_activations=bool(group.get("input_activations"))), _as_block(block)))
    if len(schemes) > 1:
        raise ValueError("hemibit reads one FP8 scheme for a whole model, but its config_groups differ")
    return schemes.pop() if schemes else (FP8(), None)


def _preset(name: str) -> Mapping[str, Any]:
    """The group that a preset's name stands for, where a config gives only its targets."""
    if name.upper() not in _PRESETS:
        raise ValueError(f"hemibit reads compressed-tensors' presets {', '.join(_PRESETS)}, got {name!r}")
    return _PRESETS[name.upper()]


def _as_block(size: Any) -> tuple[int, int] | None:
    if size is not None and (len(size) != 2 or not all(type(side) is int and side > 0 for side in size)):
        raise ValueError(f"a block's size must be two positive whole numbers, got {size!r}")
    return None if size is None else (size[0], size[1])


def _scaled_layer(
    name: str, parts: Mapping[str, StoredTensor], recipe: Recipe, block: tuple[int, int] | None
) -> StoredLayer:
    codes = parts.get("weight")
    scale = next((parts[key] for key in _SCALES if key in parts), None)
    if codes is None or scale is None:
        lacking = key_of(name, "weight" if codes is None else "weight_scale")
        raise ValueError(f"{next(iter(parts.values())).path} lacks {lacking}")
    if codes.dtype != _E4M3 or len(codes.shape) != 2:
        raise ValueError(f"{codes.name} has a scale, so it must be an e4m3 matrix; got {_describe(codes)}")
    n, k = codes.shape
    shapes = [(-(-n // block[0]), -(-k // block[1]))] if block else [(n, 1), (n,), (1,), ()]
    if scale.shape not in shapes or not scale.dtype.is_floating_point:
        raise ValueError(f"{scale.name} must be {list(shapes[0])} floats, got {_describe(scale)}")
    if block:
        dense = torch.empty(n, k, device="meta")
        read = _block_reader(codes, scale, block)
        return StoredLayer(name, parts, recipe, None, read, {"weight": dense}, "block-scaled FP8")

    def rows(weight: Tensor, scales: Tensor) -> Entries:
        return {"weight": weight, "weight_scale": scales.float().flatten().expand(n)}

    outline = rows(codes.meta(), scale.meta())
    return StoredLayer(name, parts, recipe, recipe, lambda: rows(codes.read(), scale.read()), outline, "FP8")


def _block_reader(codes: StoredTensor, scale: StoredTensor, block: tuple[int, int]) -> Callable[[], Entries]:
    def read() -> Entries:
        weight = codes.read().float()
        column_blocks = torch.arange(weight.shape[1]) // block[1]
        for rows, scales in zip(weight.split(block[0]), scale.read().float(), strict=True):
            rows.mul_(scales[column_blocks])
        return {"weight": weight}

    return read


def _describe(tensor: StoredTensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
