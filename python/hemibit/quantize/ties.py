"""Finding the weights that share their memory with others."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn


def find_ties(model: nn.Module) -> dict[str, str]:
    """For each parameter or buffer whose memory overlaps another's, the name of one such other."""
    by_storage: dict[object, list[tuple[int, int, str]]] = defaultdict(list)
    for path, tensor in _own_tensors(model):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_sparse:
            by_storage[id(tensor)].append((0, 1, path))
        elif tensor.numel() > 0:
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            end = tensor.data_ptr() + (last + 1) * tensor.element_size()
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(
                (tensor.data_ptr(), end, path)
            )
    ties: dict[str, str] = {}
    for spans in by_storage.values():
        # A span overlaps one that starts earlier only if it overlaps the one of those that ends last.
        furthest_end, furthest = 0, ""
        for start, end, path in sorted(spans, key=lambda span: span[0]):
            if start < furthest_end:
                ties[path] = furthest
                ties.setdefault(furthest, path)
            if end > furthest_end:
                furthest_end, furthest = end, path
    return ties


def _own_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    # A module that appears twice is visited once: it is shared whole, which converting in place preserves.
    for name, module in model.named_modules():
        yield from module.named_parameters(name, recurse=False, remove_duplicate=False)
        yield from module.named_buffers(name, recurse=False, remove_duplicate=False)
