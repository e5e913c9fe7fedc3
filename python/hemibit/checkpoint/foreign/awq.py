"""AutoAWQ's checkpoints. Their factors for the columns are already folded into the layers before."""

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
    Settings,
    Stored,
    ceil_div,
    choice,
    refuse_unknown,
)
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.ops import bit_streams

_SETTINGS: Final = (
    *("quant_method", "version", "bits", "group_size", "zero_point", "modules_to_not_convert"),
    *("backend", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config"),
)


@dataclass(frozen=True)
class Awq(Integers):
    scale_key: ClassVar[str] = "scales"

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        words, count = ceil_div(n, 8), self.recipe.format.groups(k)
        return {
            "qweight": Stored([torch.int32], [(k, words)]),
            "qzeros": Stored([torch.int32], [(count, words)]),
            "scales": Stored(FLOATS, [(count, n)]),
        }

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        k, words = parts["qweight"].shape
        return 8 * words, k

    def unpack(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Unpacked:
        codes, zero_points = (_by_row(tensors[key])[:n] for key in ("qweight", "qzeros"))
        return Unpacked(bit_streams.pack(codes, 4), tensors["scales"].t(), zero_points)


def _by_row(words: Tensor) -> Tensor:
    """A word holds eight of the weight's rows, in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    nibbles = bit_streams.unpack(words, 4, 8 * words.shape[1])
    return nibbles.view(*words.shape, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)


def parse(settings: Mapping[str, Any]) -> Settings:
    refuse_unknown(settings, _SETTINGS)
    choice(settings, "version", "gemm", "GEMM")
    choice(settings, "backend", "autoawq", "auto")
    recipe = recipe_for(
        choice(settings, "bits", 4), settings.get("group_size", 128), choice(settings, "zero_point", True)
    )
    dense = [(f".*{re.escape(part)}", None) for part in settings.get("modules_to_not_convert") or ()]
    return Settings([*dense, (EVERY_LAYER, Awq(recipe))])
