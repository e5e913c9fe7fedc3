"""How PyTorch's operators treat a quantized tensor: they read its dequantized values, and write new codes.

A view is the list of steps that lead to it from the whole tensor, so it stays in step with that tensor, and a
write through it reaches the codes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from hemibit.nn.repeated_reads import note_read

aten: Final = torch.ops.aten

_NO_MEMORY: Final = (
    "this tensor shares the storage of a quantized weight, which holds no dense values; "
    "take them from the weight's dequantize() or clone()"
)
_NEED_NO_VALUES: Final = frozenset(
    getattr(aten, name)
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"{kind}_like", f"new_{kind}")
)


class VirtualTensor(Tensor):
    """A tensor that has a dense shape, dtype and device, but no dense values in memory."""

    @classmethod
    def _blank(cls, shape: Sequence[int], device: torch.device, dtype: torch.dtype, **strides: Any) -> Self:
        # An inference tensor could be neither a view of a layer's weight nor used outside that mode.
        with torch.inference_mode(False):
            blank: Self = Tensor._make_wrapper_subclass(cls, shape, device=device, dtype=dtype, **strides)
        # `plain.data = blank` hands over this storage, which has no memory. Reading it must raise, not crash.
        with torch._C.DisableTorchFunctionSubclass():
            torch._C._set_storage_data_ptr_access_error_msg(blank.untyped_storage()._cdata, _NO_MEMORY)
        return blank

    def data_ptr(self) -> int:
        return 0

    def whole(self) -> Any:
        """The quantized tensor of which this is a view, or else this tensor itself."""
        return self

    def part_of(self, values: Tensor) -> Tensor:
        """The view of the whole tensor's dequantized values that this tensor stands for."""
        return values

    def dense(self) -> Tensor:
        """A plain tensor with these values."""
        return self.part_of(self.whole().dequantize())

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], VirtualTensor):
            raise RuntimeError(f"{func} cannot reshape a quantized weight in place; use its dequantize()")
        # Under inference_mode, operators such as reshape arrive before they have chosen a view or a copy.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(args[0], VirtualTensor):
            return _views(func, args[0], tuple(args[1:]), kwargs)
        if func.overloadpacket in _NEED_NO_VALUES:
            like = args[0]
            stand_in = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
            return func(stand_in, *args[1:], **kwargs)
        return _run_on_values(func, args, kwargs)


class _Step(NamedTuple):
    """A call of a view operator. `position` chooses among several results, such as those of `split`."""

    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int | None


class View(VirtualTensor):
    """A view of a quantized tensor, such as its transpose or some of its rows."""

    base: VirtualTensor
    steps: tuple[_Step, ...]

    @classmethod
    def of(cls, base: VirtualTensor, steps: tuple[_Step, ...]) -> View:
        like = _follow(steps, torch.empty(base.shape, dtype=base.dtype, device="meta"))
        view = cls._blank(
            like.shape, base.device, like.dtype, strides=like.stride(), storage_offset=like.storage_offset()
        )
        view.base, view.steps = base, steps
        return view

    def whole(self) -> Any:
        return self.base

    def part_of(self, values: Tensor) -> Tensor:
        return _follow(self.steps, values)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.detach().copy_(values)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.dense().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.dense().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dense())

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["base"], self.steps

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Any], steps: tuple[_Step, ...], *_: object) -> View:
        return View.of(inner["base"], steps)


def _follow(steps: Sequence[_Step], tensor: Tensor) -> Tensor:
    for func, args, kwargs, position in steps:
        result = func(tensor, *args, **kwargs)
        tensor = result if position is None else result[position]
    return tensor


def _views(func: OpOverload, source: VirtualTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    whole, earlier = source.whole(), source.steps if isinstance(source, View) else ()
    outline = source.part_of(torch.empty(whole.shape, dtype=whole.dtype, device="meta"))
    if isinstance(results := func(outline, *args, **kwargs), Tensor):
        return View.of(whole, (*earlier, _Step(func, args, kwargs, None)))
    return [View.of(whole, (*earlier, _Step(func, args, kwargs, i))) for i in range(len(results))]


def _run_on_values(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the operator on dequantized values, and quantizes those that it has changed."""
    written = {id(t.whole().codes): t.whole() for t in _written(func, args, kwargs)}
    values: dict[int, Tensor] = {}
    originals: dict[int, tuple[Tensor, VirtualTensor]] = {}

    def dequantized(tensor: VirtualTensor) -> Tensor:
        whole = tensor.whole()
        if (key := id(whole.codes)) not in values:
            values[key] = whole.dequantize()
            note_read(whole.codes)
        part = tensor.part_of(values[key])
        if key in written:
            originals[id(part)] = part, tensor
        return part

    dense_args, dense_kwargs = tree_map_only(VirtualTensor, dequantized, (args, kwargs))
    result = func(*dense_args, **dense_kwargs)
    if func.namespace == "c10d":
        for work in tree_leaves(result):
            if isinstance(work, torch.ScriptObject):
                work.wait()  # type: ignore[attr-defined]
    for key, whole in written.items():
        whole.store_(values[key], is_update=func is not aten.copy_.default)
    return tree_map_only(Tensor, lambda t: originals[id(t)][1] if id(t) in originals else t, result)


def _written(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[VirtualTensor]:
    for position, argument in enumerate(func._schema.arguments):
        # The schemas of torch.distributed do not say which arguments they write to.
        if func.namespace == "c10d" or (argument.alias_info is not None and argument.alias_info.is_write):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            yield from (each for each in tree_leaves(given) if isinstance(each, VirtualTensor))
