"""Integer weights, which compressed-tensors, GPTQ and AWQ store differently but define alike."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from hemibit.checkpoint.foreign.scheme import Scheme
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn import groups
from hemibit.nn.serialization import ORDER, Entries
from hemibit.ops import bit_streams
from hemibit.recipes import Int


class Unpacked(NamedTuple):
    """w[n, k] = (code[n, k] - zero_points[n, j]) * scales[n, j], where j is the group of column k."""

    codes: Tensor
    """Unsigned, in N rows that are packed along K."""
    scales: Tensor
    zero_points: Tensor | None
    """uint8, one to a byte. Without them, each is half of the codes' range."""
    group_index: Tensor | None = None
    """Each column's group, if the checkpoint says."""


@dataclass(frozen=True)
class Integers(Scheme):
    recipe: Int
    scale_key: ClassVar[str]

    @abstractmethod
    def unpack(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Unpacked: ...

    def for_scales(self, parts: Mapping[str, StoredTensor]) -> Self:
        scales = parts[self.scale_key]
        if scales.dtype != torch.float32 or not self.recipe.group_size:
            return self
        values = scales.read()
        is_narrow = (values.frexp().mantissa.half() == values.frexp().mantissa).all()
        return self if is_narrow else self.for_float32_model()

    def for_float32_model(self) -> Self:
        return replace(self, recipe=replace(self.recipe, float32_scales=bool(self.recipe.group_size)))

    def entries(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Entries:
        recipe, bits = self.recipe, self.recipe.bits
        codes, scales, zero_points, group_index = self.unpack(tensors, n, k)
        entries = {"weight": bit_streams.trim(codes, bits, k), **self._scales(scales)}
        if recipe.zero_points and zero_points is not None:
            entries[groups.ZERO_POINTS] = groups.pack_down(zero_points, bits)
        elif zero_points is not None and (zero_points != 1 << (bits - 1)).any():
            raise ValueError(f"its settings say symmetric, but its zero points are not all {1 << (bits - 1)}")
        if group_index is not None:
            order = self.order(group_index)
            if recipe.scattered:
                by_group = bit_streams.unpack(codes, bits, k).index_select(1, order)
                entries |= {"weight": bit_streams.pack(by_group, bits), ORDER: order}
        return entries

    def _scales(self, scales: Tensor) -> Entries:
        if not scales.isfinite().all():
            raise ValueError(f"{self.scale_key} must be finite, but holds NaN or infinity")
        if not self.recipe.group_size:
            return {"weight_scale": scales.float().flatten()}
        if self.recipe.float32_scales:
            return {
                "weight_scale": scales.new_ones(len(scales), dtype=torch.float32),
                groups.SCALES: scales.float(),
            }
        narrow, row_scale = groups.as_float16(scales)
        if scales.dtype == torch.float32 and not torch.equal(narrow * row_scale[:, None], scales):
            raise ValueError(
                f"{self.scale_key} is float32, and the model is not; run hemibit convert on it first"
            )
        return {"weight_scale": row_scale, groups.SCALES: narrow}

    def order(self, group_index: Tensor) -> Tensor:
        """The columns, sorted by their groups."""
        k = len(group_index)
        ordered = group_index.sort(stable=True)
        expected = torch.arange(k).to(group_index) // (self.recipe.group_size or max(k, 1))
        if not torch.equal(ordered.values, expected):
            raise ValueError(f"its g_idx must give each group {self.recipe.group_size or k} columns")
        if not self.recipe.scattered and not torch.equal(group_index, expected):
            raise ValueError("its g_idx scatters the groups, which its settings do not say")
        return ordered.indices.int()


def recipe_for(
    bits: Any, group_size: Any, zero_points: bool, scattered: bool = False, fp8: bool = False
) -> Int:
    """A `group_size` of -1 stands for a whole row."""
    size = None if group_size in (None, 0, -1) else group_size
    return Int(bits, size, zero_points, scattered=scattered and size is not None, fp8_activations=fp8)
