"""What `hemibit table` will do with a file, decided from its header alone."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Final, TypeAlias

import torch
from torch import Tensor

from hemibit._atomic import is_stream
from hemibit._text import some_of
from hemibit.checkpoint import manifest, tensor_files
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.table import QuantizedTable, check_rows, check_table, stored_recipe, table_of
from hemibit.ops.native import FLOAT_DTYPES
from hemibit.table_files import npy
from hemibit.table_recipes import IntRows, as_table_recipe

Stored: TypeAlias = StoredTensor | npy.StoredMatrix

FORMAT_SUFFIX: Final = "_format"
"""In safetensors, a table's `format_tensor` has the table's name with this suffix, as in a state_dict."""
MAX_WIDTH: Final = 1 << 22
"""A row is converted whole, so this bounds the memory."""
_NPY_NAME: Final = "weight"


@dataclass(frozen=True)
class Table:
    name: str
    label: str
    """How messages name it."""
    source: Stored
    recipe: IntRows
    recorded: bool
    """Whether the source records the bit rate. Otherwise it is the user's word."""
    width: int
    result: Tensor
    """On the meta device."""

    @property
    def restores(self) -> bool:
        return self.source.dtype == torch.uint8

    def packed_as(self, recipe: IntRows) -> "Table":
        """The same float table, to be quantized with another recipe."""
        rows = QuantizedTable.empty(recipe, self.source.shape, self.result.device, torch.float32).rows
        return replace(self, recipe=recipe, result=rows)


@dataclass(frozen=True)
class Plan:
    target: Path
    writes_npy: bool
    tables: list[Table]
    copied: list[StoredTensor]
    metadata: dict[str, str]
    range_search: bool

    @property
    def bytes_to_read(self) -> int:
        return sum(table.source.nbytes for table in self.tables) + sum(other.nbytes for other in self.copied)


def make_plan(
    source: Path,
    target: Path,
    *,
    bits: int | None = None,
    rates: Sequence[tuple[str, int]] = (),
    range_search: bool = False,
    restore: bool = False,
    dtype: torch.dtype | None = None,
    patterns: Sequence[str] = (),
) -> Plan:
    """The arguments are the command's, as docs/commands.md describes them. `rates` has patterns."""
    tensors, metadata = _read_header(source)
    writes_npy = _writes_npy(target, tensors)
    if manifest.METHOD in metadata:
        raise ValueError(f"{source} is a hemibit checkpoint, whose recipes would no longer match its tensors")

    names = _choose(source, tensors, patterns, restore, bits is not None or bool(rates))
    own_bits = {name: rate for pattern, rate in rates for name in _matches(source, pattern, names)}
    tables = [_plan_table(name, tensors, own_bits.get(name, bits), dtype) for name in names]
    if writes_npy:
        if len(tables) > 1:
            raise ValueError(f"a .npy file holds one table; choose it with --tensor: {some_of(names, 5)}")
        if tables[0].result.dtype not in npy.DTYPES.values():
            raise ValueError("a .npy file cannot hold bf16; choose another --dtype, or write .safetensors")
        return Plan(target, True, tables, [], {}, range_search)
    replaced = {*names, *(name + FORMAT_SUFFIX for name in names)}
    others = [each for name, each in tensors.items() if name not in replaced]
    copied = [each for each in others if isinstance(each, StoredTensor)]
    return Plan(target, False, tables, copied, metadata, range_search)


def _writes_npy(target: Path, tensors: Mapping[str, Stored]) -> bool:
    """The target's name decides. A stream without a known suffix gets the source's format."""
    if target.suffix.lower() in (".npy", ".safetensors"):
        return target.suffix.lower() == ".npy"
    if not is_stream(target):
        raise ValueError(f"cannot write {target}: its name must end in .npy or .safetensors")
    return isinstance(tensors.get(_NPY_NAME), npy.StoredMatrix)


def _read_header(path: Path) -> tuple[Mapping[str, Stored], dict[str, str]]:
    if path.is_file():  # the contents decide the format; the name only affects the error message
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(npy.MAGIC):
            return {_NPY_NAME: npy.read_header(path)}, {}
        if start.startswith(b"PK\x03\x04"):
            raise ValueError(f"{path} is a zip archive, such as .npz or .pt; expected .npy or safetensors")
        if (
            start
            and path.suffix.lower() != ".safetensors"
            and not re.match(rb"(?s).{8}\{|version http", start)
        ):
            raise ValueError(f"{path} is neither a .npy nor a safetensors file")
    header = tensor_files.read_header(path)
    return header.tensors, header.metadata


def _choose(
    path: Path, tensors: Mapping[str, Stored], patterns: Sequence[str], restore: bool, has_bits: bool
) -> list[str]:
    """The names of the float tables to quantize, or of the packed ones to restore."""
    matrices = [name for name, tensor in tensors.items() if len(tensor.shape) == 2]
    floats = [name for name in matrices if tensors[name].dtype in (*FLOAT_DTYPES, torch.float64)]
    # A quantized linear layer's weight is uint8 too, but its format tensor is longer.
    formats = {
        name: tensors.get(name + FORMAT_SUFFIX) for name in matrices if tensors[name].dtype == torch.uint8
    }
    marked = [name for name, found in formats.items() if found and found.shape == (2,)]
    bare = [name for name, found in formats.items() if found is None]

    if patterns:
        named = {name for each in patterns for name in _matches(path, each, floats + marked + bare)}
        floats, packed = ([name for name in group if name in named] for group in (floats, marked + bare))
    else:
        packed = marked or bare
    if restore and not packed:
        raise ValueError(f"{path} holds no packed table to restore{' under that name' if patterns else ''}")
    if restore or (packed and not floats):
        return packed
    if not floats:
        raise ValueError(f"{path} holds no table: a matrix of floats, or of packed uint8 rows")
    if not has_bits and set(marked) & set(packed):
        raise ValueError(f"{path} holds float and packed tables; give --bits to quantize, or --restore")
    return floats


def _matches(path: Path, pattern: str, names: list[str]) -> list[str]:
    if found := [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]:
        return found
    raise ValueError(f"{path} holds no table named {pattern!r}; its tables: {some_of(names, 5) or 'none'}")


def _plan_table(
    name: str, tensors: Mapping[str, Stored], bits: int | None, dtype: torch.dtype | None
) -> Table:
    source, stored_format = tensors[name], tensors.get(name + FORMAT_SUFFIX)
    label = f"{name!r} in {source.path}" if isinstance(source, StoredTensor) else str(source.path)
    height, columns = source.shape
    if not 0 < columns <= MAX_WIDTH:
        raise ValueError(f"{label} must have 1 to {MAX_WIDTH} columns, got {columns}")

    if source.dtype == torch.uint8:
        recorded = _recorded_recipe(label, source, stored_format)
        recipe = _recipe_of_rows(label, recorded, bits)
        rows = torch.empty(source.shape, dtype=torch.uint8, device="meta")
        check_rows(label, rows, recipe)
        result = table_of(rows, recipe, dtype or torch.float32).dequantize()
        return Table(name, label, source, recipe, recorded is not None, result.shape[1], result)

    if dtype is not None:
        raise ValueError(f"--dtype is for restoring, but {label} is not quantized")
    if stored_format is not None:
        raise ValueError(f"{label} cannot be quantized: the name {name + FORMAT_SUFFIX!r} is taken")
    recipe = IntRows(bits or 8)
    values = torch.empty(source.shape, dtype=torch.float32, device="meta")
    check_table(label, values, recipe)
    result = QuantizedTable.empty(recipe, (height, columns), values.device, values.dtype).rows
    return Table(name, label, source, recipe, False, columns, result)


def _recorded_recipe(label: str, source: Stored, stored_format: Stored | None) -> IntRows | None:
    if stored_format is not None:
        return stored_recipe(f"the format of {label}", stored_format.read(slice(None)))
    if not isinstance(source, npy.StoredMatrix) or source.recipe is None:
        return None
    try:
        return as_table_recipe(source.recipe)
    except ValueError:
        raise ValueError(f"{label} is {source.recipe!r}; a later version of hemibit may read it") from None


def _recipe_of_rows(label: str, recorded: IntRows | None, bits: int | None) -> IntRows:
    if recorded is None:
        if bits is None:
            raise ValueError(f"{label} holds packed rows, which do not record their bit rate; give --bits")
        return IntRows(bits)
    if bits not in (None, recorded.bits):
        raise ValueError(f"{label} is {recorded.name}, but --bits is {bits}")
    return recorded
