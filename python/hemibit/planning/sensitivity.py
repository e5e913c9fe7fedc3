"""Estimates what each recipe would add to the KL divergence in each layer, from one pass forward and back.

A small change d of the weights moves the divergence by d^T F d / 2, where F is the Fisher information: the
mean square of the gradient, for labels that the model itself draws. Rounding errors are nearly independent,
so F's diagonal is enough. The same holds for a layer's input. The estimates of different layers add up.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Final

import torch
from torch import Tensor, nn

from hemibit import fp8
from hemibit._text import Progress
from hemibit.measure.quality import Evaluator
from hemibit.nn.linear import float_weight
from hemibit.nn.weight import quantize_checked
from hemibit.planning.margin import choosing_part
from hemibit.recipes import Recipe, SparseFP8

_MAX_WINDOWS: Final = 8


def sensitivities(
    model: Any,
    layers: Mapping[str, nn.Module],
    recipes: Sequence[Recipe],
    text: Evaluator,
    progress: Progress,
) -> dict[str, list[float]]:
    """Nats a token, for each recipe. A layer that the text does not reach has no entry."""
    part = choosing_part(text.windows)
    count = min(len(part), _MAX_WINDOWS)
    windows = [part[index * len(part) // count] for index in range(count)]
    sums: dict[str, Tensor] = {}
    # This is added to every layer's output. Its gradient passes through them all, and through no weight.
    probe = torch.zeros((), device=model.device, requires_grad=True)

    def on_gradient(name: str, x: Tensor, gradient: Tensor) -> None:
        sums[name] = _terms(float_weight(layers[name]).detach(), x, gradient, recipes) + sums.get(name, 0)

    def on_output(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        output = output + probe
        output.register_hook(partial(on_gradient, name, args[0].detach()))
        return output

    generator = torch.Generator(model.device).manual_seed(0)
    with ExitStack() as hooks, torch.enable_grad():
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(on_output, name)))
        for index, window in enumerate(windows):
            progress(f"sensitivity: window {index + 1} of {count}")
            tokens = torch.tensor([window[:-1]], device=model.device)
            logits = model(input_ids=tokens, use_cache=False).logits[0, text.unscored :]
            if logits.requires_grad:
                torch.autograd.grad(logits, probe, _score(logits.detach(), generator), allow_unused=True)
    scored = sum(len(window) - 1 - text.unscored for window in windows)
    return {name: (sums[name] / (2 * scored)).tolist() for name in layers if name in sums}


def _score(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random gradient for the logits whose covariance is the Fisher information of their softmax.

    The gradient for a sampled label has the same covariance, but rare labels make it far noisier.
    """
    p = logits.float().softmax(-1)
    noise = torch.empty_like(p).bernoulli_(generator=generator).mul_(2).sub_(1).mul_(p.sqrt())
    return noise.sub_(p * noise.sum(-1, keepdim=True)).to(logits.dtype)


def _terms(w: Tensor, x: Tensor, gradient: Tensor, recipes: Sequence[Recipe]) -> Tensor:
    """d^T F d for each recipe, from one call of the layer."""
    x, gradient = x.reshape(-1, w.shape[1]), gradient.reshape(-1, w.shape[0])
    # In float16 the sum over tokens could overflow.
    wide = torch.float32 if w.dtype == torch.float16 else w.dtype
    w_gradient = gradient.T.to(wide) @ x.to(wide)
    w = w.contiguous()
    of_format = {
        code: _weighted(w_gradient, quantize_checked(w, recipe)[0].dequantize(torch.float32), w)
        for code, recipe in {recipe.format: recipe for recipe in recipes}.items()
    }
    of_input: dict[torch.dtype | None, Tensor | float] = {None: 0.0}
    if dtypes := set(map(_input_dtype, recipes)) - {None}:
        x_gradient = gradient.to(w.dtype) @ w
        for dtype in filter(None, dtypes):
            of_input[dtype] = _weighted(x_gradient, fp8.dequantize(*fp8.quantize(x, dtype), torch.float32), x)
    return torch.stack([of_format[recipe.format] + of_input[_input_dtype(recipe)] for recipe in recipes])


def _input_dtype(recipe: Recipe) -> torch.dtype | None:
    """What the recipe rounds a layer's input to, if anything."""
    if isinstance(recipe, SparseFP8):
        return recipe.activation_dtype
    return torch.float8_e4m3fn if recipe.fp8_activations else None


def _weighted(gradient: Tensor, rounded: Tensor, exact: Tensor) -> Tensor:
    return rounded.sub_(exact).mul_(gradient).square_().sum()
