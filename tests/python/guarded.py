"""Tensors whose surroundings show any access that strays from them."""

import ctypes
import mmap

import torch

MARGIN = 4096
PROT_NONE = 0


class Guarded:
    """A copy of a tensor, with its strides, between margins of one byte.

    On a CPU a page that cannot be touched stands in for the second margin. A stray read that changes nothing
    then ends the process.
    """

    def __init__(self, tensor, byte):
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (reach + 1) * tensor.element_size() if tensor.numel() else 0
        if tensor.is_cuda:
            start = MARGIN + tensor.data_ptr() % 16
            self.memory = torch.empty(start + size + MARGIN, dtype=torch.uint8, device=tensor.device)
        else:
            self.memory = before_a_locked_page(MARGIN + size)
            start = len(self.memory) - size
        self.byte, self.inside = byte, slice(start, start + size)
        self.memory.fill_(byte)
        elements = self.memory[self.inside].view(tensor.dtype)
        self.memory[self.inside] = tensor.as_strided((len(elements),), (1,)).view(torch.uint8)
        self.tensor = elements.as_strided(tensor.shape, tensor.stride())

    def margins(self):
        return torch.cat([self.memory[: self.inside.start], self.memory[self.inside.stop :]])


def before_a_locked_page(size):
    size += -size % mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    last = ctypes.c_void_p(pages.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(last, ctypes.c_size_t(mmap.PAGESIZE), PROT_NONE) == 0
    return pages[:size]
