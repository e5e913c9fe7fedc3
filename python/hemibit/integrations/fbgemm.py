"""Converting FBGEMM's table-batched inference module. This does not import fbgemm_gpu."""

from typing import Any, Final

import torch
from torch import Tensor

from hemibit.nn.collection import EmbeddingBagCollection
from hemibit.nn.embedding import EmbeddingBag
from hemibit.table_recipes import IntRows

# The names of FBGEMM's SparseType and the values of its PoolingMode and of SparseType.as_int().
_BITS: Final = {"INT8": 8, "INT4": 4, "INT2": 2}
_MODES: Final = {0: "sum", 1: "mean"}
_DTYPES: Final = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}


def from_fbgemm(module: Any) -> EmbeddingBagCollection:
    """A collection with a copy of the tables of an `IntNBitTableBatchedEmbeddingBagsCodegen`.

    No value is rounded. It takes the same indices and offsets, and has the same device, mode and dtype.
    """
    _check(module)
    specs = module.embedding_specs
    names = [name for name, *_ in specs]
    if len(set(names)) < len(names) or not all(map(_is_usable, names)):
        names = [str(position) for position in range(len(specs))]
    for name, (_, _, _, kind, _) in zip(names, specs, strict=True):
        if kind.name not in _BITS:
            raise ValueError(f"table {name!r} is {kind.name}, and only INT8, INT4 and INT2 can be converted")

    bags = {}
    for name, (*_, kind, _), (codes, scales) in zip(
        names, specs, module.split_embedding_weights(), strict=True
    ):
        recipe = IntRows(_BITS[kind.name])
        try:
            bags[name] = EmbeddingBag.from_pretrained(
                _rows(codes, scales, recipe).to(module.current_device),
                recipe=recipe,
                dtype=_DTYPES[module.output_dtype],
                mode=_MODES[module.pooling_mode],
            )
        except ValueError as error:
            raise ValueError(f"table {name!r}: {error}") from None
    return EmbeddingBagCollection(bags, module.feature_table_map).train(module.training)


def _check(module: Any) -> None:
    if not any(kind.__name__ == "IntNBitTableBatchedEmbeddingBagsCodegen" for kind in type(module).__mro__):
        raise TypeError(f"expected an IntNBitTableBatchedEmbeddingBagsCodegen, got {type(module).__name__}")
    if not module.weight_initialized:
        raise ValueError("the module has no weights yet")
    if module.pooling_mode not in _MODES:
        raise ValueError("the module does not pool, and a collection takes sums or means; see hb.Embedding")
    if module.output_dtype not in _DTYPES:
        raise ValueError("the module's output_dtype must be FP32, FP16 or BF16")
    if module.scale_bias_size_in_bytes != 4:
        raise ValueError("the module's scales and biases must be float16, as they are by default")
    is_pruned = module.index_remappings_array.numel() or module.index_remapping_hash_table.numel()
    if is_pruned or module.index_remapping_hash_table_cpu is not None:
        raise ValueError("the module's tables are pruned, and a collection does not remap indices")


def _is_usable(name: str) -> bool:
    """Whether a collection can have a child of this name."""
    return bool(name) and "." not in name and name != "training" and not hasattr(EmbeddingBagCollection, name)


def _rows(codes: Tensor, scales: Tensor, recipe: IntRows) -> Tensor:
    """FBGEMM's scale and bias are float16 at every rate, and widen exactly to the float32 of 8-bit rows."""
    if recipe.bits == 8:
        scales = scales.flatten().clone().view(torch.float16).float().view(torch.uint8).view(-1, 8)
    return torch.cat([codes, scales], dim=1)
