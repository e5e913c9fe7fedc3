"""The shapes to predict: torchao's generators, and a model's own layers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Final, NamedTuple

from torch import nn

from hemibit.nn.linear import float_weight
from hemibit.nn.serialization import outline
from hemibit.quantize.choice import choose
from hemibit.quantize.convert import model_bytes
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.recipes import as_recipe
from hemibit.roofline.estimates import BF16, Shape


class Case(NamedTuple):
    shape: Shape
    name: str = ""
    layers: int = 1
    """How many of a model's layers have this shape."""


class Model(NamedTuple):
    name: str
    layers: list[Case]
    """The distinct shapes of the layers that `quantize_` would convert, at one token."""
    other_bytes: int
    """The size of all other parameters."""

    def size(self, recipe: str) -> int:
        """The bytes of the whole model as a checkpoint stores it."""

        def of_weight(n: int, k: int) -> int:
            if recipe == BF16:
                return 2 * n * k
            return sum(part.nbytes for part in outline(as_recipe(recipe), (n, k)).values())

        return self.other_bytes + sum(
            case.layers * of_weight(case.shape.n, case.shape.k) for case in self.layers
        )


def grid(tokens: Iterable[int], inputs: Iterable[int], outputs: Iterable[int]) -> list[Case]:
    return [Case(Shape(*sizes)) for sizes in product(tokens, inputs, outputs)]


def with_tokens(cases: Sequence[Case], tokens: Sequence[int]) -> list[Case]:
    """Each distinct weight of the cases, at each number of tokens."""
    every = (case._replace(shape=case.shape._replace(m=m)) for case in cases for m in tokens)
    return list(dict.fromkeys(every))


def of_model(name: str, model: nn.Module, patterns: Patterns = NO_PATTERNS) -> Model:
    names: dict[Shape, list[str]] = defaultdict(list)
    other_bytes = model_bytes(model)
    for layer in choose(model, "fp6", patterns=patterns)[0]:
        weight = float_weight(model.get_submodule(layer))
        other_bytes -= weight.nbytes
        names[Shape(1, weight.shape[1], weight.shape[0])].append(layer.rpartition(".")[2])
    if not names:
        raise ValueError("the model has no linear layer that hemibit can convert")
    layers = [Case(shape, " ".join(Counter(each)), len(each)) for shape, each in names.items()]
    return Model(name, layers, other_bytes)


def _cubes(sizes: Iterable[int]) -> list[Case]:
    return [Case(Shape(size, size, size)) for size in sizes]


_LLAMA: Final = {
    "attn.wqkv": (8192, 1280),
    "attn.w0": (1024, 8192),
    "ffn.w13": (8192, 7168),
    "ffn.w2": (3584, 8192),
}
_FPX: Final = ((8192, 8192), (8192, 10240), (8192, 57344), (28672, 8192))

GENERATORS: Final = {
    "llama": [Case(Shape(16384, k, n), name) for name, (k, n) in _LLAMA.items()],
    "pow2": _cubes(1 << power for power in range(10, 15)),
    "pow2_extended": _cubes(factor << power for power in range(9, 14) for factor in (2, 3)),
    "sweep": grid(*[[1 << power for power in range(8, 16)]] * 3),
    "fpx": [Case(Shape(1 << power, k, n)) for k, n in _FPX for power in range(10)],
}
"""All but "fpx" are torchao's. "fpx" has the layers of `hemibit bench fpx`, at 1 to 512 tokens."""
