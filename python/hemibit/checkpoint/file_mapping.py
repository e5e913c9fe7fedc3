"""A file mapped into memory, which keeps its contents when another program writes over the file.

Renaming a new file onto the old one is harmless, since the mapping keeps the old one alive. Writing in place,
as `cp` does, would change the mapped bytes, and truncating the file makes reading them a SIGBUS. So the
mapping holds a Linux read lease, which makes a writer's `open` wait. A thread notices that, puts private
memory with the same contents at the same addresses, and then lets the writer go on.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import signal
import threading
import time
import weakref
from contextlib import suppress
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p
from pathlib import Path
from typing import Final, Self

import torch
from torch import Tensor

_POLL_SECONDS: Final = 0.2
# Linux's values. Without MAP_NORESERVE, a writable mapping could not be larger than memory.
_MAP_NORESERVE: Final = 0x4000
_MREMAP_MAYMOVE_AND_FIXED: Final = 1 | 2

_libc: Final = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_ssize_t
_libc.mremap.argtypes = c_void_p, c_size_t, c_size_t, c_int, c_void_p
_libc.mmap.restype = _libc.mremap.restype = c_ssize_t

_mappings: Final[weakref.WeakSet[FileMapping]] = weakref.WeakSet()


class FileMapping(mmap.mmap):
    """A whole file. A write goes to a private copy of its page, and never to the file."""

    def __new__(cls, descriptor: int, path: Path) -> Self:
        return super().__new__(cls, descriptor, 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def __init__(self, descriptor: int, path: Path) -> None:
        self._path = path
        self._used: list[range] = []
        self._is_detached = False
        self._lease = os.dup(descriptor)
        weakref.finalize(self, os.close, self._lease)
        _mappings.add(self)
        self.is_protected = bool(os.fstatvfs(descriptor).f_flag & os.ST_RDONLY)
        """Whether the file is on a read-only mount, or a writer has to wait for the lease."""
        self._take_lease()

    def bytes_at(self, offset: int, count: int) -> Tensor:
        """A uint8 tensor of these bytes, which keeps the mapping alive."""
        with self._lock:
            if self._is_detached:
                raise ValueError(f"{self._path} was written to while it was being read; try again")
            self._used.append(range(offset - offset % mmap.PAGESIZE, offset + count))
        return torch.frombuffer(self, dtype=torch.uint8, count=count, offset=offset)

    def _take_lease(self) -> None:
        """Only the file's owner gets one, on a file system that has leases."""
        self._lock = threading.Lock()
        if self._is_detached:
            return
        with suppress(OSError):
            # A lease belongs to an opened file, which must be this process's own and not its parent's.
            reopened = os.open(f"/proc/self/fd/{self._lease}", os.O_RDONLY)
            os.dup2(reopened, self._lease, inheritable=False)
            os.close(reopened)
            # The usual signal for a waiting writer, SIGIO, would end the process. This one is ignored.
            fcntl.fcntl(self._lease, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            threading.Thread(
                target=_watch, args=(weakref.ref(self),), name=f"hemibit: {self._path}", daemon=True
            ).start()
            self.is_protected = True

    def _detach_if_wanted(self) -> bool:
        """Makes way for a waiting writer, and returns whether there was one."""
        if fcntl.fcntl(self._lease, fcntl.F_GETLEASE) == fcntl.F_RDLCK:
            return False
        with self._lock:
            self._is_detached = True
            for used in self._used:
                self._make_private(used)
        fcntl.fcntl(self._lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return True

    def _make_private(self, used: range) -> None:
        """`mremap` swaps the pages in one step, so other threads may go on reading them."""
        size = -(-len(used) // mmap.PAGESIZE) * mmap.PAGESIZE
        target = ctypes.addressof(ctypes.c_char.from_buffer(self, used.start))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        copy = _checked(_libc.mmap(None, size, access, flags, -1, 0))
        ctypes.memmove(copy, target, size)
        _checked(_libc.mremap(copy, size, size, _MREMAP_MAYMOVE_AND_FIXED, target))


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), "cannot copy a mapped table whose file is about to be overwritten")
    return address


def _watch(reference: weakref.ref[FileMapping]) -> None:
    while (mapping := reference()) is not None and not mapping._detach_if_wanted():
        del mapping  # the thread must not keep it alive
        time.sleep(_POLL_SECONDS)


def _take_leases() -> None:
    for mapping in _mappings:
        mapping._take_lease()


os.register_at_fork(after_in_child=_take_leases)
