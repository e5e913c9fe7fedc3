"""The shapes of real models' linear layers, whole and as one rank's tensor-parallel shard."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Final, NamedTuple

from hemibit.bench.layers import Shape
from hemibit.measure import shapes

MODELS: Final = (*shapes.SHAPES, "gpt2")


class _Block(NamedTuple):
    """A transformer block's layers, by the side along which tensor parallelism splits them."""

    by_columns: dict[str, Shape]
    by_rows: dict[str, Shape]


_GPT2: Final = _Block({"qkv": (2304, 768), "up": (3072, 768)}, {"o": (768, 768), "down": (768, 3072)})


def layer_shapes(models: Sequence[str], ways: Sequence[int]) -> dict[Shape, str]:
    """Each distinct shape and the layers that have it, such as "gpt2 up/4" for a 4-way shard."""
    names: dict[Shape, list[str]] = defaultdict(list)
    for model in models:
        block = _block(model)
        for name, (n, k) in (block.by_columns | block.by_rows).items():
            for ranks in ways:
                # The first rank's shard, which is the largest where the split is uneven.
                shard = (-(-n // ranks), k) if name in block.by_columns else (n, -(-k // ranks))
                names[shard].append(f"{model} {name}" + (f"/{ranks}" if ranks > 1 else ""))
    return {shape: ", ".join(each) for shape, each in names.items()}


def _block(model: str) -> _Block:
    if model == "gpt2":
        return _GPT2
    fields = shapes.shape_fields(model)
    hidden, inner = fields["hidden_size"], fields["intermediate_size"]
    keys = hidden // fields["num_attention_heads"] * fields["num_key_value_heads"]
    # v has the shape of k, and gate that of up.
    return _Block(
        {"q": (hidden, hidden), "k": (keys, hidden), "up": (inner, hidden)},
        {"o": (hidden, hidden), "down": (hidden, inner)},
    )
