"""Tables whose rows stay in their file, and reach memory through the system's page cache."""

from dataclasses import replace
from typing import Final

import torch

from hemibit.checkpoint.layer import StoredLayer, naming
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.nn.table import QuantizedTable, check_rows, stored_recipe, table_of
from hemibit.table_recipes import AnyRecipe, IntRows

_CHUNK_BYTES: Final = 8 << 20


def holds_table(layer: StoredLayer, recipe: AnyRecipe) -> bool:
    """Whether the file has the rows of a table in this recipe, byte for byte."""
    return isinstance(recipe, IntRows) and layer.is_stored_as(recipe)


def stored_table(
    layer: StoredLayer, recipe: IntRows, dtype: torch.dtype, *, mmap: bool | None, rows: slice = slice(None)
) -> QuantizedTable:
    """Some or all rows of a layer that has passed its `check`, on the CPU. No other row is read.

    If `mmap` is None, the rows are mapped only where writing over the file cannot change them.
    """
    stored = _rows_of(layer.parts["weight"], rows)
    first_row = rows.start or 0
    with naming(layer.name):
        if (found := stored_recipe("weight_format", layer.parts["weight_format"].read())) != recipe:
            raise ValueError(f"the layer's recipe is {recipe.name}, but the stored weight is {found.name}")
        # Checking the rows through the mapping would leave them all resident.
        for chunk in stored.chunks(_CHUNK_BYTES):
            check_rows("weight", chunk, recipe, first_row)
            first_row += len(chunk)
    mmap = stored.file.mapping.is_protected if mmap is None else mmap
    with torch.inference_mode(False):  # the table must still load a state_dict outside that mode
        return table_of(stored.mapped() if mmap else stored.read(), recipe, dtype)


def _rows_of(stored: StoredTensor, rows: slice) -> StoredTensor:
    height, row_bytes = stored.shape[:2]
    own = range(height)[rows]
    return replace(stored, shape=(len(own), row_bytes), offset=stored.offset + own.start * row_bytes)
