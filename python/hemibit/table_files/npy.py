"""Reading and writing a matrix in a .npy file, some rows at a time.

NumPy parses the header. The data goes through plain reads, because the pages of a mapped file stay resident.
Packed rows have their recipe in a comment at the end of the header, because NumPy refuses any extra key.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

MAGIC: Final = npy.MAGIC_PREFIX
DTYPES: Final = {"f2": torch.float16, "f4": torch.float32, "f8": torch.float64, "u1": torch.uint8}
_CODES: Final = {dtype: code for code, dtype in DTYPES.items()}
_MAX_HEADER_BYTES: Final = 1 << 16
_HEADER_BYTES: Final = 128
"""The size of the headers that are written. The format aligns the data to 64 bytes."""


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix that lies in a file, by rows or by columns, in either byte order."""

    path: Path
    shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    by_columns: bool
    offset: int
    recipe: str | None
    """The name that the header records."""

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.stored_dtype.str[1:]]

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.stored_dtype.itemsize

    def read(self, rows: slice) -> Tensor:
        """These consecutive rows. No other byte of the file is read."""
        height, width = self.shape
        wanted = range(height)[rows]
        if self.by_columns:
            runs = np.empty((width, len(wanted)), self.stored_dtype)
            starts = range(wanted.start, height * width, height)
        else:
            runs = np.empty((1, len(wanted) * width), self.stored_dtype)
            starts = range(wanted.start * width, wanted.start * width + 1)
        with self.path.open("rb") as file:
            for start, run in zip(starts, runs, strict=True):
                file.seek(self.offset + start * runs.itemsize)
                if file.readinto(run.view(np.uint8).data) != run.nbytes:
                    raise ValueError(f"{self.path} is truncated: it became shorter while it was read")
        values = torch.from_numpy(runs.astype(runs.dtype.newbyteorder("="), copy=False))
        return values.T.contiguous() if self.by_columns else values.view(len(wanted), width)


def read_header(path: Path) -> StoredMatrix:
    """The matrix in a file that starts with MAGIC. Any other content is a ValueError that names the file."""
    with path.open("rb") as file:
        header = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    try:
        major, _ = npy.read_magic(header)
        # Version 3 differs from version 2 only in how the names of a record's fields are encoded.
        read = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0, 3: npy.read_array_header_2_0}
        shape, by_columns, dtype = read[major](header)
    except Exception as error:  # the header is Python source, and NumPy lets the parser's errors through
        raise ValueError(f"{path} is truncated or damaged: its .npy header cannot be read") from error
    if dtype.str[1:] not in DTYPES:
        raise ValueError(
            f"{path} holds {dtype.name}; expected float16, float32, float64 or packed uint8 rows"
        )
    if len(shape) != 2 or any(type(size) is not int or size < 0 for size in shape):
        raise ValueError(f"{path} must hold a table of shape [rows, width], got {list(shape)}")
    comment = re.search(rb"# hemibit (\S+)", header.getvalue()[: header.tell()])
    matrix = StoredMatrix(
        path, shape, dtype, by_columns, header.tell(), comment and comment[1].decode("latin-1")
    )
    size = path.stat().st_size - matrix.offset
    if size != matrix.nbytes:
        raise ValueError(
            f"{path} {'is truncated' if size < matrix.nbytes else 'holds more than one array'}: "
            f"{dtype.name} {list(shape)} takes {matrix.nbytes} bytes, and {size} follow the header"
        )
    return matrix


@contextmanager
def writing(path: Path, like: Tensor, recipe: str | None) -> Iterator[Callable[[Tensor], object]]:
    """A function that appends rows to a new file for a matrix with the dtype and shape of `like`."""
    descr = np.dtype(_CODES[like.dtype]).str
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {tuple(like.shape)}, }}"
    text = (f"{text} # hemibit {recipe}" if recipe else text).ljust(_HEADER_BYTES - npy.MAGIC_LEN - 3)
    with path.open("wb") as file:
        file.write(npy.magic(1, 0) + (len(text) + 1).to_bytes(2, "little") + f"{text}\n".encode())
        yield lambda rows: file.write(rows.contiguous().numpy().data)
