"""What quantized weights and quantized tables share as tensors: moving, copying, writing and pickling."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, Final, Self, TypeAlias, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from hemibit.nn.dispatch import VirtualTensor, aten
from hemibit.ops.native import FLOAT_DTYPES

Portable: TypeAlias = tuple[Tensor, ...]
"""A matrix in the layout that is stored: its rows of uint8 codes, then their scales if those lie apart, and
then the order of its columns if they have been sorted."""

_Quantized = TypeVar("_Quantized", bound="QuantizedTensor")
_FROZEN: Final = (
    "a quantized weight is frozen, so it cannot require a gradient; train an adapter beside it, "
    "or make the model dense with hb.dequantize_"
)


class QuantizedTensor(VirtualTensor):
    """An [N, K] matrix that is kept as codes. A subclass says how to quantize, pack and dequantize it."""

    codes: Tensor
    recipe: Any
    inner_names: ClassVar[tuple[str, ...]]
    """The attributes that hold its memory. The last may be None."""

    @classmethod
    def around(cls, inner: Sequence[Tensor], recipe: Any, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """The tensor whose memory is `inner`, which is in the layout for that device and dtype."""
        raise NotImplementedError

    @classmethod
    def empty(cls, recipe: Any, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Self:
        """A tensor whose codes are yet to be written."""
        raise NotImplementedError

    @staticmethod
    def check(name: str, values: Tensor, recipe: Any) -> None:
        """Refuses dense values that the recipe cannot quantize."""
        raise NotImplementedError

    @staticmethod
    def encode(values: Tensor, recipe: Any) -> tuple[Portable, float]:
        """Quantizes values that passed `check`, and returns the relative error in Frobenius norm too."""
        raise NotImplementedError

    def portable(self) -> Portable:
        raise NotImplementedError

    def load_(self, portable: Portable) -> None:
        """Packs portable codes into the existing memory, so that captured graphs see them."""
        raise NotImplementedError

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense matrix, by default in this tensor's dtype."""
        raise NotImplementedError

    def has_layout_for(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether the kernels for that device and dtype read the memory as it is."""
        raise NotImplementedError

    def __new__(cls, tensor: Self, requires_grad: bool = False) -> Self:
        """A parameter that shares the tensor's memory. accelerate makes one so after moving a tensor."""
        if not isinstance(tensor, cls):
            raise TypeError(f"expected a {cls.__name__}, got {type(tensor).__name__}; see hb.quantize_weight")
        if tensor.is_meta:
            raise ValueError(
                "a quantized layer cannot be offloaded; give it a device on which it can stay, "
                "or leave it dense"
            )
        return tensor.as_parameter().requires_grad_(requires_grad)

    def __init__(self, tensor: Self, requires_grad: bool = False) -> None:
        pass

    def __init_subclass__(cls) -> None:
        # Another process shares the memory itself. A portable copy would be freed before it had started.
        ForkingPickler.register(cls, cls._reduce_shared)

    @classmethod
    def from_portable(cls, portable: Portable, recipe: Any, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """The tensor that portable codes stand for, on their device."""
        tensor = cls.empty(recipe, shape, portable[0].device, dtype)
        tensor.load_(portable)
        return tensor

    def memory(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.held_names()]

    def held_names(self) -> list[str]:
        return [name for name in self.inner_names if getattr(self, name) is not None]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that codes, scales and padding take."""
        return sum(each.nbytes for each in self.memory())

    def alias(self) -> Self:
        return self.around(self.memory(), self.recipe, self.shape, self.dtype)

    def as_parameter(self) -> Self:
        return _mark(self.alias(), is_parameter=True)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """The same codes and scales for another device or dtype. Any dtype but the three floats is dense."""
        target = torch.empty(0, device=self.device, dtype=self.dtype).to(*args, **kwargs)
        if target.dtype not in FLOAT_DTYPES or kwargs.get("copy"):
            return self.dequantize().to(*args, **kwargs)
        return self.moved(target.device, target.dtype)

    def moved(self, device: torch.device, dtype: torch.dtype) -> Self:
        if (device, dtype) == (self.device, self.dtype):
            return self
        with torch.inference_mode(False):
            if not self.has_layout_for(device, dtype):
                portable = tuple(each.to(device) for each in self.portable())
                return self.from_portable(portable, self.recipe, self.shape, dtype)
            inner = [each.to(device, copy=True) for each in self.memory()]
        return self.around(inner, self.recipe, self.shape, dtype)

    def copy(self) -> Self:
        """A quantized copy. `clone()`, like any other read, gives dense values."""
        with torch.inference_mode(False):
            return self.around([each.clone() for each in self.memory()], self.recipe, self.shape, self.dtype)

    def requantized(self, values: Tensor) -> Self:
        """A tensor in this recipe for values of any shape, dtype and device."""
        if isinstance(values, type(self)) and values.recipe == self.recipe:
            return values
        dense = values.dense() if isinstance(values, VirtualTensor) else values.detach()
        return self.from_portable(self._encode_changes(dense), self.recipe, dense.shape, dense.dtype)

    def store_(self, values: Tensor, is_update: bool) -> None:
        """Quantizes new values into the existing memory. An update computed them from the present ones."""
        if self.is_meta:
            return
        change = _distance(values, self.dequantize()) if is_update else 0.0
        self.load_(self._encode_changes(values))
        if change and _distance(values, self.dequantize()) > change / 2:
            warnings.warn(
                f"rounding to {self.recipe.name} lost much of a small change to a quantized weight; to keep "
                "it, as when merging an adapter, call hb.dequantize_ on the model first",
                stacklevel=2,
            )

    def _encode_changes(self, values: Tensor) -> Portable:
        """The codes of `values`. An unchanged row with scales of its own keeps its codes, unrounded."""
        self.check("the new value of a quantized weight", values, self.recipe)
        portable = self.encode(values, self.recipe)[0]
        if (
            self.is_meta
            or values.is_meta
            or values.shape[1] != self.shape[1]
            or len(portable[-1]) != len(values)
        ):
            return portable
        common = min(len(values), len(self))
        same = (self.dequantize()[:common].to(values) == values[:common]).all(dim=1)
        for new, old in zip(portable, self.portable(), strict=True):
            new[:common][same] = old[:common].to(new.device)[same]
        return portable

    def become_(self, other: Self) -> None:
        """Takes over the other's memory, shape, dtype and device, and stays the same Python object."""
        with torch._C.DisableTorchFunctionSubclass():
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        vars(self).update(vars(other.alias()))

    @property
    def data(self) -> Tensor:
        return self.alias()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, Tensor):
            raise TypeError(f"a weight's data must be a tensor, got {type(values).__name__}")
        if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
            self.copy_(values.detach())
        else:
            self.become_(self.requantized(values))

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(_FROZEN)
        return self

    def share_memory_(self) -> Self:
        for each in self.memory():
            each.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(each.is_shared() for each in self.memory())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(tensor := args[0], cls):
            if func in (aten.detach.default, aten.alias.default):
                return tensor.alias()
            if func is aten._to_copy.default and kwargs.get("dtype") in (None, tensor.dtype):
                device = torch.empty(0, device=kwargs.get("device") or tensor.device).device
                if device != tensor.device:
                    return tensor.moved(device, tensor.dtype)
            if func is aten.copy_.default and tensor._holds_like(source := args[1]):
                if source.codes is not tensor.codes:
                    tensor.load_(source.portable())
                return tensor
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _holds_like(self, other: object) -> bool:
        return isinstance(other, type(self)) and (other.recipe, other.shape) == (self.recipe, self.shape)

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return self.held_names(), (self.recipe, repr(self.recipe), self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: Mapping[str, Tensor], context: Any, shape: Sequence[int], strides: object
    ) -> Self:
        recipe, _, dtype = context
        return cls.around([inner[name] for name in cls.inner_names if name in inner], recipe, shape, dtype)

    def __deepcopy__(self, memo: object) -> Self:
        return _mark(self.copy(), isinstance(self, nn.Parameter))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickles hold the portable layout, so they open on any device and under any later kernels.
        return self._reduce("from_portable", self.portable())

    def _reduce_shared(self) -> tuple[Any, ...]:
        return self._reduce("around", self.memory())

    def _reduce(self, maker: str, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        arguments = tensors, self.recipe, tuple(self.shape), self.dtype
        return unpickle, (type(self), maker, arguments, isinstance(self, nn.Parameter))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.recipe.name}, {list(self.shape)}, {self.dtype}, {self.device})"


def unpickle(kind: type[QuantizedTensor], maker: str, arguments: Sequence[Any], is_parameter: bool) -> Any:
    """Pickles refer to this function by name."""
    return _mark(getattr(kind, maker)(*arguments), is_parameter)


def _mark(tensor: _Quantized, is_parameter: bool) -> _Quantized:
    vars(tensor)["_is_param"] = is_parameter  # what makes a tensor subclass an instance of nn.Parameter
    return tensor


def _distance(a: Tensor, b: Tensor) -> float:
    return float(torch.linalg.vector_norm(a - b, dtype=torch.float32))
