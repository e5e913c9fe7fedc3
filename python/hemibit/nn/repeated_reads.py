"""Warns of a model whose forward pass reads a quantized weight instead of calling its layer."""

import inspect
import warnings
from typing import Any, Final

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hemibit._text import printable

_READS: Final[Any] = WeakIdKeyDictionary()
"""How often forward passes have dequantized each weight, by its codes."""


def note_read(codes: Tensor) -> None:
    """Counts a read of the weight that has these codes. The second one inside a forward pass warns."""
    is_traced = type(codes) is not Tensor
    if is_traced or _READS.get(codes, 0) >= 2 or (model := _running_model()) is None:
        return
    _READS[codes] = _READS.get(codes, 0) + 1
    if _READS[codes] == 2:
        names = (name for name, weight in model.named_parameters() if getattr(weight, "codes", None) is codes)
        warnings.warn(
            f"{type(model).__name__} reads {printable(next(names, 'a quantized weight'))} in its forward "
            "pass instead of calling the layer, so the weight is dequantized every time. The result is "
            "right, but the model would run faster with that layer left dense",
            stacklevel=2,
        )


def _running_model() -> nn.Module | None:
    """The outermost module that this thread is calling."""
    model, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            model = frame.f_locals["self"]
        frame = frame.f_back
    return model
