"""PyTorch's own CPU kernel for int4 weights in groups, as a baseline."""

from functools import partial

import torch
from torch import Tensor

from hemibit.measure.timer import Call
from hemibit.recipes import Int, Recipe


def calls(recipe: Recipe, shape: torch.Size, x: Tensor) -> dict[str, Call]:
    """The kernel on random codes of this shape, in each dtype, if it takes the recipe. Only time them."""
    n, k = shape
    size = recipe.group_size if isinstance(recipe, Int) and recipe.bits == 4 else None
    if size not in (32, 64, 128, 256) or size is None or k % size or n % 16:
        return {}
    codes = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (n, k), dtype=torch.int32), 1)
    scales_and_zeros = torch.rand(k // size, n, 2)
    return {
        f"int4 in {name}": partial(
            torch._weight_int4pack_mm_for_cpu, x.to(dtype), codes, size, scales_and_zeros.to(dtype)
        )
        for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32))
    }
