"""How far a converted model's outputs are from the original's, for models of any kind."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor, nn

from hemibit._text import Progress, Step

Inputs: TypeAlias = dict[str, Any]
"""The keyword arguments of one call of a model."""

_OUTPUTS: Final = ("last_hidden_state", "logits", "start_logits", "end_logits", "text_embeds", "image_embeds")
_CALLS_PER_NOTICE: Final = 16


class Distance:
    """Measures the original model first, then any number of conversions of it."""

    def __init__(self, inputs: Sequence[Inputs]) -> None:
        self._inputs = inputs
        self._original: list[Tensor] = []

    @torch.no_grad()
    def measure(self, model: Any, progress: Progress) -> float:
        """|y - original y| / |original y| in the Frobenius norm, over all the inputs."""
        squares = torch.zeros(2, dtype=torch.float64)
        for index, inputs in enumerate(self._inputs):
            if index and index % _CALLS_PER_NOTICE == 0:
                progress(Step(f"window {index} of {len(self._inputs)}", index / len(self._inputs)))
            ours = _outputs(model, inputs)
            if index == len(self._original):
                self._original.append(ours)
            if ours.shape != self._original[index].shape:
                raise ValueError(f"{model.name_or_path} is another model: its outputs have another shape")
            original = self._original[index].double()
            squares += torch.stack([(ours - original).square().sum(), original.square().sum()])
        return float((squares[0] / squares[1]).sqrt())


def call_of(model: Any, inputs: Inputs) -> Callable[[], Any]:
    """One pass of the model over these inputs, which have been moved to its device and its dtype."""

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    return partial(model, **{key: moved(value) for key, value in inputs.items()})


def _outputs(model: Any, inputs: Inputs) -> Tensor:
    """What enters the output head, which is far smaller than the logits, or else the model's results."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        if isinstance(head := model.get_output_embeddings(), nn.Module):
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: found.append(args[0])))
        result = call_of(model, inputs | {"return_dict": True})()
    found = found or [result[key] for key in _OUTPUTS if isinstance(result.get(key), Tensor)] or [result[0]]
    return torch.cat([tensor.flatten().cpu() for tensor in found])
