"""compressed-tensors' `sparse-24-bitmask`: a 2:4 weight as its kept values and a bit for each column."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import torch
from torch import Tensor

from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.serialization import key_of

FORMAT: Final = "sparse-24-bitmask"
_PARTS: Final = ("compressed", "bitmask", "shape")
_INTEGERS: Final = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ALL: Final = slice(None)


@dataclass(frozen=True)
class Bitmasked(StoredTensor):
    """Reads as the dense [N, K] weight that it stands for."""

    values: StoredTensor
    mask: StoredTensor
    stated_shape: StoredTensor

    def read(self, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        if (stated := self.stated_shape.read().flatten().tolist()) != list(self.shape):
            raise ValueError(
                f"{self.stated_shape.name} says {stated}, but {self.values.name} makes {list(self.shape)}"
            )
        wanted = range(self.shape[1])[columns]
        first, last = wanted.start // 8, -(-wanted.stop // 8)  # in bytes of the mask
        values = self.values.read(rows, slice(4 * first, 4 * last))
        mask = self.mask.read(rows, slice(first, last))
        dense = decompress(values, mask, f"{self.mask.name} in {self.mask.path}")
        return dense[:, wanted.start - 8 * first : wanted.stop - 8 * first : wanted.step]


def decompress(values: Tensor, mask: Tensor, mask_name: str) -> Tensor:
    """The [N, K] matrix that [N, K/2] values and their mask stand for."""
    bits = (mask[..., None] >> torch.arange(8, dtype=torch.uint8, device=mask.device)).bitwise_and_(1)
    bits = bits.flatten(1)[:, : 2 * values.shape[1]]
    if (bits.unflatten(1, (values.shape[1] // 2, 4)).sum(-1, dtype=torch.uint8) != 2).any():
        raise ValueError(f"{mask_name} must keep two of each four columns")
    raw = values.view(_INTEGERS[values.element_size()])  # FP8 has no scatter
    return raw.new_zeros(bits.shape).masked_scatter_(bits.bool(), raw).view(values.dtype)


def expand(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors, with a `weight` in place of the three parts of each such layer."""
    expanded = dict(tensors)
    split = (key.rpartition(".") for key in tensors)
    for name in dict.fromkeys(name for name, _, part in split if part in _PARTS[:2]):
        keys = [key_of(name, part) for part in _PARTS]
        path = next(tensors[key].path for key in keys if key in tensors)
        if missing := [key for key in keys if key not in tensors]:
            raise ValueError(f"{path} lacks {missing[0]}")
        if (weight := key_of(name, "weight")) in tensors:
            raise ValueError(f"{path} holds both {weight} and {keys[0]}")
        expanded[weight] = _weight(weight, *map(expanded.pop, keys))
    return expanded


def _weight(key: str, values: StoredTensor, mask: StoredTensor, stated: StoredTensor) -> Bitmasked:
    if len(values.shape) != 2 or values.shape[1] % 2 or not values.dtype.is_floating_point:
        raise ValueError(f"{values.name} must be [N, K/2] floats, got {values.dtype} {list(values.shape)}")
    n, k = values.shape[0], 2 * values.shape[1]
    if (mask.dtype, mask.shape) != (torch.uint8, (n, -(-k // 8))):
        raise ValueError(
            f"{mask.name} must be torch.uint8 {[n, -(-k // 8)]}, got {mask.dtype} {list(mask.shape)}"
        )
    if stated.shape not in ((2,), (2, 1)):
        raise ValueError(f"{stated.name} must hold two numbers, got {list(stated.shape)}")
    return Bitmasked(values.file, key, values.dtype, (n, k), values.offset, values, mask, stated)
