"""Reading compressed-tensors' checkpoints, which llm-compressor writes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import torch
from torch import Tensor

from hemibit.checkpoint.foreign import bitmask, fp8
from hemibit.checkpoint.foreign.integers import Integers, Unpacked, recipe_for
from hemibit.checkpoint.foreign.microscaled import Microscaled
from hemibit.checkpoint.foreign.scheme import (
    EVERY_LAYER,
    FLOATS,
    Scheme,
    Settings,
    Stored,
    ceil_div,
    choice,
    in_16_bits,
    refuse_unknown,
)
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn import groups
from hemibit.ops import bit_streams
from hemibit.recipes import FP8, MX, NVFP4, Int

METHOD: Final = "compressed-tensors"
FP8_ELEMENT: Final = {"num_bits": 8, "type": "float", "symmetric": True}
_PRESETS: Final[dict[str, dict[str, Any]]] = {
    "FP8": {"weights": FP8_ELEMENT, "input_activations": FP8_ELEMENT},
    "FP8_DYNAMIC": {"weights": FP8_ELEMENT, "input_activations": FP8_ELEMENT},
    "FP8_BLOCK": {"weights": FP8_ELEMENT | {"block_structure": (128, 128)}, "input_activations": FP8_ELEMENT},
    "W4A16": {"weights": {"num_bits": 4, "type": "int", "group_size": 128}},
    "UNQUANTIZED": {},
}
_SCATTERED: Final = ("group", "dynamic", True)
_WEIGHT_SETTINGS: Final = (
    *("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder"),
    *("scale_dtype", "zp_dtype", "observer", "observer_kwargs"),
)


@dataclass(frozen=True)
class _Integers(Integers):
    scale_key: ClassVar[str] = "weight_scale"

    def beside_codes(self, n: int, k: int, zero_points: Stored) -> dict[str, Stored]:
        count = self.recipe.format.groups(k)
        return {
            "weight_scale": Stored(FLOATS, [(n, count), *(() if self.recipe.group_size else [(1,), ()])]),
            **({"weight_zero_point": zero_points} if self.recipe.zero_points else {}),
            **({"weight_g_idx": Stored([torch.int32, torch.int64], [(k,)])} if self.recipe.scattered else {}),
        }

    def unpacked(self, tensors: Mapping[str, Tensor], codes: Tensor, zero_points: Tensor | None) -> Unpacked:
        scales = torch.atleast_2d(tensors["weight_scale"]).expand(len(codes), -1)
        return Unpacked(codes, scales, zero_points, tensors.get("weight_g_idx"))


@dataclass(frozen=True)
class PackedIntegers(_Integers):
    """The format `pack-quantized`, in which codes and zero points are unsigned."""

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        bits, count = self.recipe.bits, self.recipe.format.groups(k)
        return {
            "weight_packed": Stored([torch.int32], [(n, ceil_div(k * bits, 32))]),
            "weight_shape": Stored([torch.int64, torch.int32], [(2,)]),
            **self.beside_codes(n, k, Stored([torch.int32], [(ceil_div(n * bits, 32), count)])),
        }

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        if (stated := parts["weight_shape"]).shape != (2,) or stated.dtype.is_floating_point:
            raise ValueError(f"{stated.name} must hold two integers, got {stated.dtype} {list(stated.shape)}")
        n, k = stated.read().tolist()
        return n, k

    def unpack(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Unpacked:
        if (stated := tensors["weight_shape"].tolist()) != [n, k]:
            raise ValueError(f"weight_shape must say {[n, k]}, got {stated}")
        zeros = tensors.get("weight_zero_point")
        zero_points = None if zeros is None else groups.unpack_down(zeros, self.recipe.bits, n)
        return self.unpacked(tensors, tensors["weight_packed"], zero_points)


@dataclass(frozen=True)
class ByteIntegers(_Integers):
    """The format `int-quantized`, with a signed byte for each code and zero point."""

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        zero_points = Stored([torch.int8], [(n, self.recipe.format.groups(k))])
        return {"weight": Stored([torch.int8], [(n, k)]), **self.beside_codes(n, k, zero_points)}

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        return parts["weight"].shape[0], parts["weight"].shape[1]

    def unpack(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Unpacked:
        codes = bit_streams.pack(self._unsigned(tensors, "weight"), self.recipe.bits)
        zero_points = self._unsigned(tensors, "weight_zero_point") if self.recipe.zero_points else None
        return self.unpacked(tensors, codes, zero_points)

    def _unsigned(self, tensors: Mapping[str, Tensor], key: str) -> Tensor:
        middle = 1 << (self.recipe.bits - 1)
        codes = tensors[key].view(torch.uint8) + middle
        if codes.numel() and int(codes.max()) >= 2 * middle:
            raise ValueError(f"{key} must hold integers from {-middle} to {middle - 1}")
        return codes


def parse(settings: Mapping[str, Any]) -> Settings:
    if settings.get("transform_config"):
        raise ValueError("hemibit cannot apply the rotations of a transform_config")
    targets: list[tuple[str, Scheme | None]] = []
    notes: list[str] = []
    for name, given in (settings.get("config_groups") or {}).items():
        group: Any = _preset(name) | {"targets": given} if isinstance(given, list) else given
        refuse_unknown(group, ("targets", "weights", "input_activations", "output_activations", "format"))
        scheme, inputs = None, group.get("input_activations")
        if group.get("weights") or inputs:
            scheme = _scheme(
                group.get("weights") or {}, inputs, group.get("format") or settings.get("format")
            )
        if scheme and inputs and not scheme.recipe.fp8_activations:
            notes.append(in_16_bits(f"{inputs.get('num_bits')}-bit {inputs.get('type')}s"))
        targets += [(target, scheme) for target in group.get("targets") or ["Linear"]]
    if not any(scheme for _, scheme in targets):
        targets.append(("Linear", fp8.Rows(FP8())))
    # A layer's own name comes before a pattern, and that before its class.
    targets.sort(key=lambda target: (target[0] == "Linear", target[0].startswith("re:")))
    ignored = [(name, None) for name in settings.get("ignore") or ()]
    rules = [(_pattern(target), scheme) for target, scheme in (*ignored, *targets)]
    pruned_layers(settings)
    return Settings(rules, has_head=True, notes=list(dict.fromkeys(notes)))


def pruned_layers(settings: Mapping[str, Any]) -> Callable[[str], bool]:
    """Whether a layer, by its name, is said to be 2:4."""
    sparsity = settings.get("sparsity_config") or {}
    if (stored_as := sparsity.get("format", "dense")) not in ("dense", bitmask.FORMAT):
        raise ValueError(
            f"hemibit reads sparse weights stored dense or as {bitmask.FORMAT}, not {stored_as!r}"
        )
    targets, ignored = (
        [re.compile(_pattern(each)) for each in names]
        for names in (sparsity.get("targets") or ["Linear"], sparsity.get("ignore") or ())
    )
    return lambda name: (
        sparsity.get("sparsity_structure") == "2:4"
        and any(pattern.match(name) for pattern in targets)
        and not any(pattern.match(name) for pattern in ignored)
    )


def _pattern(target: str) -> str:
    if target == "Linear":
        return EVERY_LAYER
    return target[3:] if target.startswith("re:") else rf"{re.escape(target)}\Z"


def _preset(name: str) -> dict[str, Any]:
    """The group that a preset's name stands for, where a config gives only its targets."""
    if name.upper() not in _PRESETS:
        raise ValueError(f"hemibit reads compressed-tensors' presets {', '.join(_PRESETS)}, got {name!r}")
    return _PRESETS[name.upper()]


def _scheme(weights: Mapping[str, Any], inputs: Mapping[str, Any] | None, stored_as: Any) -> Scheme:
    refuse_unknown(weights, _WEIGHT_SETTINGS)
    choice(weights, "strategy", "channel", "tensor", "group", "tensor_group", "block")
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    is_scattered = choice(weights, "actorder", False, "weight", "static", *_SCATTERED) in _SCATTERED
    # Beside weights that are not FP8, the recipes quantize each token whole.
    has_fp8_tokens = (
        inputs is not None
        and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        and inputs.get("strategy") in ("token", "tensor")
    )
    if choice(weights, "type", "int", "float") == "int":
        if weights.get("block_structure"):
            raise ValueError("hemibit reads integers with scales for rows or groups, not a block_structure")
        formats: dict[Any, Callable[[Int], Scheme]] = {
            "pack-quantized": PackedIntegers,
            "int-quantized": ByteIntegers,
            "naive-quantized": ByteIntegers,
        }
        if stored_as not in formats:
            raise ValueError(
                f"hemibit reads {bits}-bit integers as {' or '.join(formats)}, got {stored_as!r}"
            )
        is_symmetric = choice(weights, "symmetric", True, False)
        return formats[stored_as](recipe_for(bits, size, not is_symmetric, is_scattered, has_fp8_tokens))

    choice(weights, "symmetric", True)
    if is_scattered:
        raise ValueError(
            f"hemibit reads scattered groups of integers only, got actorder = {weights['actorder']!r}"
        )
    if (bits, size, stored_as) == (4, 16, "nvfp4-pack-quantized"):
        return Microscaled(NVFP4(), "weight_packed", "weight_global_scale", global_divides=True)
    if size == 32 and stored_as in (f"mxfp{bits}-pack-quantized", f"mxfp{bits}-quantized"):
        return Microscaled(
            MX(bits, fp8_activations=has_fp8_tokens), "weight" if bits == 8 else "weight_packed"
        )
    if bits != 8:
        raise ValueError(
            f"hemibit reads floats of under 8 bits as MX or NVFP4, got num_bits = {bits!r}, "
            f"group_size = {size!r} and format = {stored_as!r}"
        )
    block = (
        weights.get("block_structure") if size in (None, 0, -1) else (1, size)
    )  # -1 stands for a whole row
    return fp8.scheme(block, bool(inputs), "weight_scale")
