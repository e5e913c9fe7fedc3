"""Greedy decoding at batch 1 of a transformers model, run the same way whatever its layers are."""

import functools
import gc
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any, Final

import torch
from torch import Tensor, nn

from hemibit.measure import timer
from hemibit.nn.linear import Linear

PROMPT_TOKENS: Final = 16
STEPS: Final = 32
_ROUNDS: Final = 3
# Attention kernels copy a mask whose rows are not aligned.
_CACHE_MULTIPLE: Final = 16


class DecodeMode(StrEnum):
    COMPILED = "compiled"
    """A static cache and compiled decoder layers; on a GPU the step is replayed from a CUDA graph."""
    GRAPH = "graph"
    """The CUDA graph without compiling, which starts sooner."""
    EAGER = "eager"
    """The model's own cache, and a Python call for every operation."""


def choose_mode(model: Any, asked: DecodeMode | None) -> DecodeMode:
    """The mode that was asked for, if it can work. By default, compiled on a GPU where it can work."""
    _cache_name(model)
    on_gpu = model.device.type == "cuda"
    if asked is None:
        return DecodeMode.COMPILED if on_gpu and not _static_obstacle(model) else DecodeMode.EAGER
    if asked is DecodeMode.GRAPH and not on_gpu:
        raise ValueError("the decode mode 'graph' needs a GPU; use 'eager' or 'compiled'")
    if asked is not DecodeMode.EAGER and (obstacle := _static_obstacle(model)):
        raise ValueError(f"the decode mode '{asked}' cannot run this model: {obstacle}; use 'eager'")
    return asked


def make_decoder(model: Any, prompt: Tensor, steps: int, mode: DecodeMode) -> "Decoder":
    if mode is DecodeMode.EAGER:
        return EagerDecoder(model, prompt, steps)
    return StaticDecoder(model, prompt, steps, compiled=mode is DecodeMode.COMPILED)


def time_decoding(model: Any, prompt: Tensor, steps: int, mode: DecodeMode) -> tuple[timer.Timing, list[int]]:
    """The time of a step, and the tokens that the timed steps produced."""
    decoder = make_decoder(model, prompt, steps, mode)
    return decoder.time_step(_ROUNDS), decoder.tokens()


def random_tokens(model: Any, count: int) -> Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings
    return torch.randint(vocabulary, (1, count), generator=torch.Generator().manual_seed(0)).to(model.device)


def kernels_used(model: nn.Module, m: int) -> str:
    """The kernels that the model's quantized layers run for `m` tokens."""
    names = {layer.kernel_for(m) for layer in model.modules() if isinstance(layer, Linear)}
    return ", ".join(sorted(names)) or "PyTorch"


def release_models() -> None:
    """Frees the models that only the compiler's caches or reference cycles still hold."""
    torch.compiler.reset()
    gc.collect()


def prefill(model: Any, tokens: Tensor, cache: Any = None) -> Any:
    """Runs a prompt as generation does: it fills the cache, and only the last token gets logits."""
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in _arguments(type(model).forward) else {}
    return _forward(model, tokens, cache, **last_only)


def _forward(model: Any, tokens: Tensor, cache: Any, **inputs: Any) -> Any:
    return model(input_ids=tokens, use_cache=True, **{_cache_name(model): cache}, **inputs)


@functools.cache
def _arguments(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _cache_name(model: Any) -> str:
    """What the model's input and output call the cache, which depends on the version of transformers."""
    for name in ("cache", "past_key_values"):
        if name in _arguments(type(model).forward):
            return name
    raise ValueError(f"{type(model).__name__} does not decode with a key-value cache, which hemibit needs")


class Decoder(ABC):
    """Continues a [1, length] prompt: `restart` gives the first token, and each of `steps` steps another.

    Tokens and their count stay on the device, so a step neither waits for it nor depends on Python state.
    """

    def __init__(self, model: Any, prompt: Tensor, steps: int) -> None:
        self._model = model
        self._prompt = prompt
        self._steps = steps
        self._token = prompt.new_zeros(1, 1)
        self._count = prompt.new_zeros(1)
        self._tokens = prompt.new_zeros(1, steps + 1)

    @abstractmethod
    def restart(self) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    def tokens(self) -> list[int]:
        """The continuation so far."""
        return self._tokens[0, : int(self._count)].tolist()

    def time_step(self, rounds: int) -> timer.Timing:
        """The wall time of one step. Each round decodes the whole continuation."""
        self.restart()
        self.step()
        samples = []
        for _ in range(rounds):
            self.restart()
            samples.append(timer.elapsed_us(self.step, self._prompt.device, self._steps))
        return timer.Timing.of(samples)

    def _begin(self, cache: Any) -> Any:
        self._count.zero_()
        return self._take(prefill(self._model, self._prompt, cache))

    def _advance(self, cache: Any, **inputs: Tensor) -> Any:
        return self._take(_forward(self._model, self._token, cache, **inputs))

    def _take(self, output: Any) -> Any:
        """Appends the likeliest token, and returns the cache."""
        torch.argmax(output.logits[:, -1], dim=-1, keepdim=True, out=self._token)
        self._tokens.index_copy_(1, self._count, self._token)
        self._count.add_(1)
        cache = getattr(output, _cache_name(self._model))
        if cache is None:
            raise ValueError(
                f"{type(self._model).__name__} keeps no cache, so it is no causal language model"
            )
        return cache


class EagerDecoder(Decoder):
    @torch.no_grad()
    def restart(self) -> None:
        self._cache = self._begin(None)

    @torch.no_grad()
    def step(self) -> None:
        self._cache = self._advance(self._cache)


class StaticDecoder(Decoder):
    def __init__(self, model: Any, prompt: Tensor, steps: int, *, compiled: bool) -> None:
        from transformers.cache_utils import Cache, StaticLayer

        super().__init__(model, prompt, steps)
        layers = _decoder_layers(model)
        length = -(-(prompt.shape[1] + steps) // _CACHE_MULTIPLE) * _CACHE_MULTIPLE
        # Sliding-window layers get a full cache too, and the mask applies the window. Their own cache counts
        # tokens in Python, which a replay would not advance.
        self._cache: Any = Cache(layers=[StaticLayer(length) for _ in layers])
        self._unpadded = prompt.new_ones(1, length, dtype=torch.bool)
        self._forwards = _compile_layers(layers, self._cache) if compiled else {}
        self._graph: torch.cuda.CUDAGraph | None = None
        if prompt.is_cuda:
            self.restart()
            self._graph = timer.capture(self._run_step, warm_up=self._run_step)

    @torch.no_grad()
    def restart(self) -> None:
        self._cache.reset()  # in place, so the graph's addresses hold
        self._begin(self._cache)

    def step(self) -> None:
        if self._graph is None:
            self._run_step()
        else:
            self._graph.replay()

    def tokens(self) -> list[int]:
        tokens = super().tokens()
        expected = self._prompt.shape[1] + len(tokens) - 1
        lengths = {int(layer.get_seq_length()) for layer in self._cache.layers}
        if lengths != {expected}:
            raise RuntimeError(f"every layer's cache should hold {expected} tokens, got {sorted(lengths)}")
        return tokens

    @torch.no_grad()
    def _run_step(self) -> None:
        # Without a position and a padding mask, some models work them out on the host.
        position = self._count[None] + (self._prompt.shape[1] - 1)
        with _replaced_forwards(self._forwards):
            self._advance(self._cache, position_ids=position, attention_mask=self._unpadded)


class _LayerCache:
    """One layer's part of the cache. It ignores the layer's index, so all layers share one compiled graph."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> Any:
        return self._layer.update(keys, values)


def _compile_layers(layers: list[nn.Module], cache: Any) -> dict[nn.Module, Callable[..., Any]]:
    """A compiled forward for each layer. Compiling one layer takes a fraction of the whole model's time."""
    torch.compiler.reset()  # earlier models' graphs would count against the limit on recompiles
    kinds = {type(layer) for layer in layers}
    compiled = {kind: torch.compile(kind.forward, fullgraph=True, dynamic=False) for kind in kinds}

    def forward(layer: nn.Module, own: _LayerCache, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(own if value is cache else value for value in args)
        kwargs = {key: own if value is cache else value for key, value in kwargs.items()}
        return compiled[type(layer)](layer, *args, **kwargs)

    return {
        layer: functools.partial(forward, layer, _LayerCache(part))
        for layer, part in zip(layers, cache.layers, strict=True)
    }


@contextmanager
def _replaced_forwards(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in forwards:
            del layer.forward


def _decoder_layers(model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _static_obstacle(model: Any) -> str | None:
    """Why this model's step cannot be captured, if transformers' description of it shows a reason."""
    from transformers.cache_utils import StaticCache, StaticLayer, StaticSlidingWindowLayer

    if not model._can_compile_fullgraph:
        return "transformers cannot compile it whole"
    if "position_ids" not in _arguments(type(model).forward):
        return "it cannot be told a token's position"
    if model.config._attn_implementation != "sdpa":
        return "it does not use scaled_dot_product_attention"
    parts = StaticCache(model.config, max_cache_len=_CACHE_MULTIPLE).layers
    plain = all(type(part) in (StaticLayer, StaticSlidingWindowLayer) for part in parts)
    if not plain or len(parts) != len(_decoder_layers(model)):
        return "its cache is not one of keys and values for each layer"
    rope_types = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    if "dynamic" in rope_types or "longrope" in rope_types:
        return "its rotary embedding reads the position on the host"
    return None
