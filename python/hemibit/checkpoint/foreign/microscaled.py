"""MX and NVFP4 weights, whose codes every tool packs as hemibit does."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hemibit.checkpoint.foreign.scheme import FLOATS, Scheme, Stored
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn import groups
from hemibit.nn.serialization import Entries, stored_parts


@dataclass(frozen=True)
class Microscaled(Scheme):
    codes_key: str
    global_key: str | None = None
    """The key of NVFP4's one scale for the whole weight."""
    global_divides: bool = False

    def tensors(self, n: int, k: int) -> dict[str, Stored]:
        parts = stored_parts(self.recipe, (n, k))
        codes, scales = parts["weight"], parts[groups.SCALES]
        as_floats = [torch.float8_e8m0fnu] if scales.dtype == torch.uint8 else []
        return {
            self.codes_key: Stored([codes.dtype], [codes.shape[:2]]),
            "weight_scale": Stored([scales.dtype, *as_floats], [scales.shape]),
            **({self.global_key: Stored(FLOATS, [(1,), ()])} if self.global_key else {}),
        }

    def shape(self, parts: Mapping[str, StoredTensor]) -> tuple[int, int]:
        n, width = parts[self.codes_key].shape
        return n, width * 8 // self.recipe.format.bits

    def entries(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Entries:
        scales = tensors["weight_scale"].view(stored_parts(self.recipe, (n, k))[groups.SCALES].dtype)
        entries = {"weight": tensors[self.codes_key], groups.SCALES: scales}
        if self.global_key is None:
            return entries
        # Each row holds the global scale, so that layers whose scales differ can be merged.
        stored = tensors[self.global_key].float().flatten()
        factor = stored.reciprocal() if self.global_divides else stored
        if not (stored.isfinite() & factor.isfinite()).all():
            raise ValueError(f"{self.global_key} must give a finite scale, but is {stored.item()}")
        return entries | {"weight_scale": factor.expand(n)}
