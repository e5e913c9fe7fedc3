"""Opens pickles of format version 1, whose classes lay in other modules and held other attributes."""

import importlib
import sys
from types import ModuleType
from typing import Any, Final

import torch
from torch import Tensor, nn

_MODULES: Final = {
    "hemibit.embedding": "hemibit.nn.embedding",
    "hemibit.fusion": "hemibit.quantize.fusion",
    "hemibit.hf": "hemibit.integrations.transformers",
    "hemibit.hf.quantizer": "hemibit.integrations.transformers.quantizer",
    "hemibit.linear": "hemibit.nn.linear",
    "hemibit.mlp": "hemibit.nn.mlp",
    "hemibit.report": "hemibit.quantize.report",
    "hemibit.table": "hemibit.nn.table",
    "hemibit.weight": "hemibit.nn.weight",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # Tools that scan sys.modules ask for names such as __file__, which must not import transformers.
        if name.startswith("_"):
            raise AttributeError(name)
        return _REPLACED.get(name) or getattr(_today(self.__name__), name)


def install() -> None:
    sys.modules.update({name: _Moved(name) for name in _MODULES})


def _today(module: str) -> Any:
    return importlib.import_module(_MODULES[module])


def module_state(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a quantized module, of any version, as they are today."""
    parameters = state["_parameters"]
    if "_weight" in state:
        weight = state["_weight"]
    elif "weight_rows" in parameters:
        weight = _today("hemibit.table").table_of(parameters["weight_rows"], state["recipe"], state["dtype"])
    else:
        return state
    gone = (
        "_weight",
        "_layout",
        "_description",
        "recipe",
        "dtype",
        "weight_codes",
        "weight_scale",
        "weight_rows",
    )
    others = {key: value for key, value in parameters.items() if key not in gone}
    kept = {key: value for key, value in state.items() if key not in gone}
    return kept | {"_parameters": {"weight": weight.as_parameter(), **others}}


def _weight_from_rows(rows: Tensor, scale: Tensor, recipe: Any, k: int, dtype: torch.dtype) -> Any:
    return _today("hemibit.weight").QuantizedWeight.from_portable(
        (rows, scale), recipe, (len(rows), k), dtype
    )


class _TableRecord:
    """A table's `weight` was a dataclass, which pickle makes empty and then fills."""

    def __new__(cls) -> Any:
        tables = _today("hemibit.table")
        table = tables.QuantizedTable.empty(tables.IntRows(8), (0, 0), torch.device("cpu"), torch.float32)

        def fill(fields: dict[str, Any]) -> None:
            del vars(table)["__setstate__"]
            table.become_(tables.table_of(**fields))

        vars(table)["__setstate__"] = fill
        return table


_REPLACED: Final[dict[str, Any]] = {
    "from_rows": _weight_from_rows,
    "QuantizedTable": _TableRecord,
    "SquaredReLUInNextLayer": nn.Identity,  # it stood before a layer that applies the activation itself
}
