"""GPTQ's checkpoints, as AutoGPTQ, GPTQModel and Optimum write them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Final

import torch
from torch import Tensor

from hemibit.checkpoint.foreign.integers import Integers, Unpacked, recipe_for
from hemibit.checkpoint.foreign.scheme import (
    EVERY_LAYER,
    FLOATS,
    Scheme,
    Settings,
    Stored,
    ceil_div,
    choice,
    refuse_unknown,
)
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.ops import bit_streams

_LAYOUT: Final = ("bits", "group_size", "sym", "desc_act", "checkpoint_format", "format", "pack_dtype")
_LAYERS: Final = ("quant_method", "method", "dynamic", "lm_head", "modules_in_block_to_quantize")
_HISTORY: Final = (
    *(
        "meta",
        "damp_percent",
        "damp_auto_increment",
        "true_sequential",
        "static_groups",
        "act_group_aware",
        "mse",
    ),
    *("dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"),
    *(
        "block_name_to_quantize",
        "module_name_preceding_first_block",
        "model_name_or_path",
        "model_file_base_name",
    ),
    *("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
)
"""Settings that say how the codes were found, or which kernels their tool should run."""


@dataclass(frozen=True)
class Gptq(Integers):
    is_version_1: bool
    """Whether one was subtracted from each zero point, within its packed word."""
    scale_key: ClassVar[str] = "scales"

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        bits, count = self.recipe.bits, self.recipe.format.groups(k)
        return {
            "qweight": Stored([torch.int32], [(ceil_div(k * bits, 32), n)]),
            "qzeros": Stored([torch.int32], [(count, ceil_div(n * bits, 32))]),
            "scales": Stored(FLOATS, [(count, n)]),
            "g_idx": Stored([torch.int32, torch.int64], [(k,)], required=self.recipe.scattered),
        }

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        words, n = parts["qweight"].shape
        k = words * 32 // self.recipe.bits
        stated = parts["g_idx"].shape if "g_idx" in parts else ()
        return n, stated[0] if len(stated) == 1 and ceil_div(stated[0] * self.recipe.bits, 32) == words else k

    def unpack(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Unpacked:
        bits, zeros = self.recipe.bits, tensors["qzeros"]
        if self.is_version_1:  # a zero point of 0 has borrowed from its neighbour, so whole words are added
            zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
        zero_points = bit_streams.unpack(zeros, bits, n).t()
        return Unpacked(tensors["qweight"].t(), tensors["scales"].t(), zero_points, tensors.get("g_idx"))


def parse(settings: Mapping[str, Any]) -> Settings:
    refuse_unknown(settings, (*_LAYOUT, *_LAYERS, *_HISTORY))
    rules: list[tuple[str, Scheme | None]] = []
    for pattern, changes in (settings.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            rules.append((pattern[2:], None))
        else:
            refuse_unknown(changes, (*_LAYOUT, *_HISTORY))
            rules.append((pattern.removeprefix("+:"), _scheme({**settings, **changes})))
    ends = [re.escape(name) for each in settings.get("modules_in_block_to_quantize") or () for name in each]
    layers = rf"(.*\.)?({'|'.join([*ends, 'lm_head'])})\Z" if ends else EVERY_LAYER
    return Settings([*rules, (layers, _scheme(settings))], has_head=bool(settings.get("lm_head")))


def _scheme(settings: Mapping[str, Any]) -> Gptq:
    choice(settings, "pack_dtype", "int32")
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    is_version_1 = choice(settings, key, "gptq", "gptq_v2") == "gptq"
    # Version 1's three-bit zero points cross words, and its writers disagree on them.
    bits = choice(settings, "bits", 4, 8, 2, *(() if is_version_1 else (3,)))
    is_symmetric, is_scattered = (
        choice(settings, "sym", True, False),
        choice(settings, "desc_act", False, True),
    )
    return Gptq(recipe_for(bits, settings.get("group_size"), not is_symmetric, is_scattered), is_version_1)
