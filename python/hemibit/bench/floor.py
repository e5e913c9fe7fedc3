"""The time of merely reading or copying some bytes, which bounds any kernel that streams them."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Final

import torch
from torch import Tensor

from hemibit.measure.timer import Call, Method, Timing, cold_copies, cpu_times, graph_time

_BLOCKS_AND_WARPS: Final = ((2048, 4), (8192, 8), (16384, 16))
# In a graph, clone may run on a copy engine. Negation moves the same bytes with a kernel.
_COPIERS: Final = (Tensor.clone, Tensor.neg)


def cpu_read(nbytes: int) -> Call:
    """A call that reads this many bytes, to time in turn with the other variants."""
    return _random_words(nbytes, torch.device("cpu")).sum


@cache
def gpu_read_us(nbytes: int, device: torch.device) -> float:
    """The time in which the fastest kernel at hand reads this many cold bytes."""
    return _fastest_on_cold(_gpu_readers(), _random_words(nbytes, device)).us


def beside_copy(function: Callable[[Tensor], object], x: Tensor, moved_bytes: int) -> tuple[Timing, Timing]:
    """The times of `function(x)` and of a copy whose reads and writes total this many bytes."""
    words = _random_words(moved_bytes // 2, x.device)
    if x.is_cuda:
        return _fastest_on_cold([function], x), _fastest_on_cold(_COPIERS, words)
    times = cpu_times({"ours": partial(function, x), "copy": words.clone})
    return times["ours"], times["copy"]


def copy_us(moved_bytes: int, device: torch.device, method: Method) -> float:
    """The time of a copy whose reads and writes total this many bytes, timed by `method`."""
    words = _random_words(moved_bytes // 2, device)
    return min(time.us for time in method.times_of({f: (f, words) for f in _COPIERS}).values())


def _fastest_on_cold(functions: Sequence[Callable[[Tensor], object]], operand: Tensor) -> Timing:
    """The GPU time of the fastest of these functions of one cold operand."""
    copies = cold_copies(operand, operand.nbytes, Tensor.clone)
    times = [graph_time([partial(function, copy) for copy in copies]) for function in functions]
    return min(times, key=lambda time: time.us)


def _gpu_readers() -> list[Callable[[Tensor], Tensor]]:
    if find_spec("triton") is None:
        return [torch.sum]
    from hemibit.bench._read_kernel import sum_blocks

    return [torch.sum, *(partial(sum_blocks, block=block, warps=warps) for block, warps in _BLOCKS_AND_WARPS)]


def _random_words(nbytes: int, device: torch.device) -> Tensor:
    # Triton uses wide loads only where it knows the length to be a multiple of 16.
    return torch.rand(16 * math.ceil(nbytes / 64), device=device)
