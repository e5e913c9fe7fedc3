"""What an operation is, and the values and memory layouts that it is given."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from reference import same_bits


@dataclass(frozen=True)
class Setting:
    n: int
    """The rows of a product's weight."""
    k: int
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16
    bias: bool = True
    values: Literal["normal", "rough", "integers"] = "normal"
    """Rough and integer rows are of any size from tiny to huge, and have zeros of both signs."""


class Operation:
    """A function of float rows x [M, K], each of whose outputs has a row for each of them."""

    width_multiple = 1
    """K is rounded up to this."""
    token_exponents = (-40, 40)
    """The powers of two that scale the rows of x. float16 has narrower ranges."""
    half_token_exponents = (-8, 0)
    is_batch_invariant = True
    """Whether the docs promise that a row's bits do not depend on the number of rows."""

    def __init__(self, setting):
        self.setting = setting
        self.k = math.ceil(setting.k / self.width_multiple) * self.width_multiple

    def tokens(self, m):
        return self.draw(m, self.k, self.token_exponents, self.half_token_exponents)

    def operands(self, x):
        """What `run` takes, made of x: a decoder's codes, say."""
        return (x,)

    def run(self, *operands):
        """The tuple of outputs."""
        raise NotImplementedError

    def check(self, x, outputs, rows=slice(None)):
        """Holds some rows of the outputs to the definition."""
        raise NotImplementedError

    def __call__(self, x):
        return self.run(*self.operands(x))

    def draw(self, rows, cols, exponents, half_exponents, largest=9, anchor=None):
        """Values of the setting's kind. Integers reach `largest`, or `anchor` in the first two columns."""
        device, dtype, kind = self.setting.device, self.setting.dtype, self.setting.values
        if kind == "normal":
            return torch.randn(rows, cols, device=device, dtype=dtype)
        if kind == "integers":
            values = torch.randint(-largest, largest + 1, (rows, cols), device=device).float()
            for column, value in enumerate((anchor or ())[:cols]):
                values[:, column] = value
        else:
            values = torch.randn(rows, cols, device=device)
            values *= torch.rand(rows, cols, device=device) > torch.rand(rows, 1, device=device) - 0.5
        low, high = half_exponents if dtype == torch.float16 else exponents
        sizes = (
            ((torch.randint(low, high + 1, (rows, 1), device=device) + 127) << 23).int().view(torch.float32)
        )
        lots = torch.rand(rows, 1, device=device)
        if kind == "rough":
            sizes.masked_fill_(lots < 0.1, torch.finfo(dtype).tiny / 4)
        return (values * sizes.masked_fill_(lots < 0.05, 0)).to(dtype)


def all_same(outputs, expected, rows=slice(None)):
    return all(same_bits(a[rows], b[rows]) for a, b in zip(outputs, expected, strict=True))


def poisoned(count, like):
    """Memory with every bit set: NaN in each float type, and -1 as an index."""
    size = count * like.element_size()
    return torch.full((size,), 0xFF, dtype=torch.uint8, device=like.device).view(like.dtype)


def laid_out(tensor, offset=0, gap=0, step=1, transposed=False):
    """A copy in the midst of poison, `offset` elements in, with `gap` more after each row."""
    if transposed and tensor.ndim == 2:
        return laid_out(tensor.T, offset, gap, step).T
    *leading, cols = tensor.shape
    pitch = cols * step + gap
    size = math.prod(leading) * pitch
    memory = poisoned(offset + size + 64, tensor)[offset : offset + size]
    return memory.view(*leading, pitch)[..., : cols * step : step].copy_(tensor)


LAYOUTS = [
    {"offset": 1},
    {"gap": 1},
    {"offset": 16, "gap": 16},
    {"offset": 8, "gap": 8},
    {"step": 2},
    {"transposed": True},
]
