"""Weights that transformers builds from stored tensors while it loads, such as Q, K and V from one matrix."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hemibit.checkpoint.tensor_files import StoredTensor

_ALL = slice(None)


@dataclass
class Assembly:
    """One use of one of transformers' weight converters."""

    converter: Any
    first_target: str
    targets: list[str]
    sources: list[tuple[str, StoredTensor]] = field(default_factory=list)
    """The stored tensors, each with the converter's pattern that it matched."""

    def run(self, model: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, stored in self.sources:
            converter.add_tensor(self.first_target, stored.name, pattern, stored.read())
        made = converter.convert(self.first_target, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def as_stored(self, model: Any, state: Mapping[str, Tensor]) -> dict[str, StoredTensor]:
        """Its results, as if the checkpoint held them under the model's names."""
        first = self.sources[0][1]
        return {
            key: _Assembled(first.file, key, first.dtype, tuple(state[key].shape), first.offset, self, model)
            for key in self.targets
        }


@dataclass(frozen=True)
class _Assembled(StoredTensor):
    assembly: Assembly
    model: Any

    def read(self, rows: slice = _ALL, columns: slice = _ALL) -> Tensor:
        tensor = self.assembly.run(self.model)[self.name]
        if tensor.shape != self.shape:
            raise ValueError(
                f"{self.path} makes {self.name} {list(tensor.shape)}, but the model needs {list(self.shape)}"
            )
        return tensor[(rows, columns)[: tensor.ndim]]
