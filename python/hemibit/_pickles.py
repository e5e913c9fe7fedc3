"""Opens pickles of format version 1, which name classes and functions by the modules that held them then."""

import importlib
import sys
from types import ModuleType
from typing import Any, Final

_VERSION_1: Final = {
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
        return getattr(importlib.import_module(_VERSION_1[self.__name__]), name)


def install() -> None:
    sys.modules.update({name: _Moved(name) for name in _VERSION_1})
