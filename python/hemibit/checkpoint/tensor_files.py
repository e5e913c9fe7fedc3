"""Reading and writing safetensors files a piece at a time.

The safetensors library checks every header. The data goes through plain reads and writes, because the
library writes only what is in memory all at once, and the pages of a mapped file stay resident. Only tables,
which are used where they lie, are mapped.
"""

import json
import math
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Final

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hemibit.checkpoint.file_mapping import FileMapping

DTYPES: Final = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_CODES: Final = {dtype: code for code, dtype in DTYPES.items()}
_LENGTH_BYTES: Final = 8
_ALL: Final = slice(None)


class OpenFile:
    """The version of a file that was there when it was opened, even if another has taken its name since."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._opened = os.fstat(self.descriptor)

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self.descriptor, count, offset)

    @cached_property
    def mapping(self) -> FileMapping:
        return FileMapping(self.descriptor, self.path)

    def is_replaced(self) -> bool:
        return not self.path.exists() or not os.path.samestat(self._opened, self.path.stat())

    def check_unchanged(self) -> None:
        """Refuses a file that has been written over in place, since its old bytes are gone."""
        now = os.fstat(self.descriptor)
        if (now.st_mtime_ns, now.st_size) != (self._opened.st_mtime_ns, self._opened.st_size):
            raise ValueError(f"{self.path} was written to while it was being read; try again")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that lies in a file in row-major order."""

    file: OpenFile
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    """The position of the tensor's first byte in the file."""

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def meta(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        """`tensor[rows, columns]` on the CPU. No other byte of the file is read."""
        height, width = (*self.shape, 1, 1)[:2]
        row_range, column_range = range(height)[rows], range(width)[columns]
        if row_range.step != 1 or column_range.step != 1:
            raise ValueError(f"a slice of {self.name} cannot have a step")
        shape = (len(row_range), len(column_range), *self.shape[2:])[: len(self.shape)]
        out = torch.empty(shape, dtype=self.dtype, device="cpu")
        if out.numel() == 0:
            return out
        cell = self.nbytes // (height * width)
        runs = _bytes(out).view(1 if len(column_range) == width else len(row_range), -1).numpy()
        for row, run in zip(row_range, runs, strict=False):
            offset, rest = self.offset + (row * width + column_range.start) * cell, run.data
            while rest:
                if not (count := os.preadv(self.file.descriptor, [rest], offset)):
                    raise ValueError(f"{self.path} is truncated: it ends inside {self.name}")
                offset, rest = offset + count, rest[count:]
        self.file.check_unchanged()
        return out

    def mapped(self) -> Tensor:
        """The tensor on the CPU without a copy: its pages are read when they are used."""
        if self.nbytes == 0:
            return self.read()
        data = self.file.mapping.bytes_at(self.offset, self.nbytes)
        self.file.check_unchanged()
        return data.view(self.dtype).view(self.shape)

    def chunks(self, max_bytes: int = 64 << 20) -> Iterator[Tensor]:
        """The tensor in runs of whole rows, each of at most `max_bytes` or one row."""
        height = self.shape[0] if self.shape and self.nbytes else 1
        step = max(1, max_bytes * height // max(1, self.nbytes))
        return (self.read(slice(start, start + step)) for start in range(0, height, step))


@dataclass(frozen=True)
class Header:
    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]


def read_header(path: Path) -> Header:
    """What a file holds. A foreign, damaged or truncated one is a ValueError that names it."""
    if not path.is_file():
        raise FileNotFoundError(f"cannot read {path}: {'not a file' if path.exists() else 'no such file'}")
    file = OpenFile(path)
    try:
        safe_open(f"/dev/fd/{file.descriptor}", framework="numpy")
    except SafetensorError as error:
        raise ValueError(f"{path} {_diagnose(file.read(0, 32), error)}") from error
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    entries = json.loads(file.read(_LENGTH_BYTES, length))
    metadata = entries.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{path} holds {name} as {entry['dtype']}, a dtype that hemibit cannot read")
        offset = _LENGTH_BYTES + length + entry["data_offsets"][0]
        tensors[name] = StoredTensor(file, name, DTYPES[entry["dtype"]], tuple(entry["shape"]), offset)
    return Header(tensors, metadata)


def _diagnose(start: bytes, error: SafetensorError) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer and not the file itself; run git lfs pull"
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{":
        return f"is truncated or damaged ({error})"
    return "is not a safetensors file" if start else "is empty"


class Writer:
    """Takes the contents of the tensors that `writing` announced, in any order, whole or in chunks."""

    def __init__(self, file: BinaryIO, layout: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
        self._unwritten: dict[str, range] = {}
        end = 0
        # The widest types go first, so that every tensor is aligned in a mapped file.
        for name, tensor in sorted(layout.items(), key=lambda item: -item[1].element_size()):
            if tensor.dtype not in _CODES:
                raise ValueError(f"safetensors cannot hold {name}, which is {tensor.dtype}")
            start, end = end, end + tensor.nbytes
            header[name] = {
                "dtype": _CODES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": (start, end),
            }
            self._unwritten[name] = range(start, end)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 64 + 64 - _LENGTH_BYTES)
        self._data_start = file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        self._dtypes = {name: tensor.dtype for name, tensor in layout.items()}
        self._file = file

    def write(self, name: str, chunk: Tensor) -> None:
        """Appends the chunk's elements to the tensor `name`."""
        room = self._unwritten[name]
        if chunk.dtype != self._dtypes[name] or chunk.nbytes > len(room):
            raise RuntimeError(
                f"{name} has room for {len(room)} bytes of {self._dtypes[name]}, "
                f"got {chunk.nbytes} of {chunk.dtype}"
            )
        if chunk.numel() > 0:
            self._file.seek(self._data_start + room.start)
            self._file.write(_bytes(chunk.detach().cpu()).numpy().data)
            self._unwritten[name] = room[chunk.nbytes :]

    def check_complete(self) -> None:
        if short := [name for name, room in self._unwritten.items() if room]:
            raise RuntimeError(f"{short[0]} was not written in full")


@contextmanager
def writing(
    path: Path, layout: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> Iterator[Writer]:
    """Writes a file of tensors with the dtypes and shapes of `layout`, which may be on the meta device."""
    with path.open("wb") as file:
        writer = Writer(file, layout, metadata or {})
        yield writer
        writer.check_complete()


def _bytes(tensor: Tensor) -> Tensor:
    # A dimension of size 1 may have any stride, which view() would refuse.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
