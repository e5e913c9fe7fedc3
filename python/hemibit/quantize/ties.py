"""Finding the weights that share their memory with others."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn


def find_ties(model: nn.Module) -> dict[str, str]:
    """For each parameter or buffer whose memory overlaps another's, the name of that other."""
    by_storage: dict[object, list[tuple[str, range]]] = defaultdict(list)
    for path, tensor in _own_tensors(model):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_sparse:
            by_storage[id(tensor)].append((path, range(1)))
        elif tensor.numel() > 0:
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            span = range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append((path, span))
    return {
        path: other
        for group in by_storage.values()
        for path, span in group
        for other, other_span in group
        if other != path and span.start < other_span.stop and other_span.start < span.stop
    }


def _own_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    # A module that appears twice is visited once: it is shared whole, which converting in place preserves.
    for name, module in model.named_modules():
        yield from module.named_parameters(name, recurse=False, remove_duplicate=False)
        yield from module.named_buffers(name, recurse=False, remove_duplicate=False)
