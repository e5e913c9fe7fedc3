"""Linear layers, the FP8 products and the feed-forward block, held to float64 products of decoded operands.

The codecs that decode those operands are held to their own definitions in `codecs.py`.
"""

from dataclasses import replace
from functools import partial

import torch
from fp8_reference import E4M3, FORMATS, exact
from reference import TUNED, code_values
from torch import nn

import hemibit as hb
from catalogue.inputs import Operation
from hemibit.recipes import as_recipe

FLOAT32_TINY = torch.finfo(torch.float32).tiny


def rounded(expected, dtype):
    return expected.float().to(dtype)


def tolerance(x, w, bias, expected, dtype, kernel):
    """How far each element of a product may lie from `expected`, given the kernel that made it.

    Roundings within a sum are independent, so they grow as the root of their number, times the size of the
    running sum. That size is bounded by the terms' 2-norm plus the result. Each factor below is at least six
    standard deviations of its error, and a missing step of 128 columns in 8192 still exceeds their total.
    """
    k, info = x.shape[-1], torch.finfo(dtype)
    half_ulp = info.eps / 2
    rounds_weights = kernel in ("cuda_fused_mma_generic", "cuda_panels_cublas")
    magnitudes = w.abs().clamp(min=info.tiny) if rounds_weights else w
    size = (x.square() @ magnitudes.square().T).sqrt() + expected.abs() + 2 * abs(bias)

    share = 8 * 2**-24 * (1 + k**0.5)  # float32 additions, scales and bias
    if kernel.startswith("sm90_fp") or kernel == "cuda_fp8_cublaslt":
        # FP8 tensor cores cut each term to 13 bits of the running sum, until that moves to float32.
        is_fast = "_fast" in kernel or kernel == "cuda_fp8_cublaslt"
        share += 8 * 2**-13 * (k if is_fast else min(k, 256)) ** 0.5
    elif x.is_cuda:
        share += 2**-23 * k / 8  # the 16-bit ones truncate to float32, so their errors may all agree
    if rounds_weights:  # and cuBLAS may round partial sums as it does the output
        share += 6 * half_ulp
        size += info.tiny
    # Subnormal float32 factors and products may be read as zero.
    underflow = FLOAT32_TINY * (k + 1) * (1 + x.abs().amax(1, keepdim=True)) * (1 + w.abs().amax(1))
    in_sum = share * size + underflow
    return in_sum + half_ulp * (expected.abs() + in_sum).clamp(min=info.tiny)


class Product(Operation):
    """y = x W^T + b. On small integers with scales that are powers of two, nothing may round but y."""

    weight_top = token_top = 448.0
    """Each row of integers holds its format's largest value, opposite a zero, so that its scale is exact."""
    is_exact_on_integers = True

    def __init__(self, setting, w=None, bias=None):
        super().__init__(setting)
        self.load(self.draw_weight() if w is None else w, self.draw_bias() if bias is None else bias)

    def outputs(self, n):
        return n

    def draw_weight(self):
        return self.draw(self.setting.n, self.k, (-30, 40), (-12, -4), 2, (self.weight_top, 0))

    def draw_bias(self):
        s = self.setting
        return torch.randn(self.outputs(s.n), device=s.device, dtype=s.dtype) if s.bias else None

    def tokens(self, m):
        ranges = self.token_exponents, self.half_token_exponents
        return self.draw(m, self.k, *ranges, 1, (0, self.token_top))

    def load(self, w, bias):
        raise NotImplementedError

    def factors(self, x):
        """The decoded tokens and weight, in float64."""
        raise NotImplementedError

    def kernels_at(self, n, k):
        """The function from a number of tokens to the kernel's name, for a weight of that size."""
        raise NotImplementedError

    def kernel_for(self, m):
        return self.kernels_at(self.setting.n, self.k)(m)

    def check(self, x, outputs, rows=slice(None)):
        (y,) = outputs
        assert (y.shape, y.dtype, y.device) == ((len(x), self.outputs(self.setting.n)), x.dtype, x.device)
        kernel = self.kernel_for(len(x)).split(" + ")[-1]
        y, (tokens, w) = y[rows], self.factors(x[rows])
        bias = 0 if self.bias is None else self.bias.double()
        expected = tokens @ w.T + bias
        if self.setting.values == "integers" and self.is_exact_on_integers and kernel != "cuda_panels_cublas":
            right = y == rounded(expected, y.dtype)
        else:
            right = (y - expected).abs() <= tolerance(tokens, w, bias, expected, y.dtype, kernel)
        if not right.all():
            place = tuple((~right).nonzero()[0].tolist())
            raise AssertionError(
                f"{kernel}: {int((~right).sum())} of {right.numel()} elements are wrong; "
                f"{place} is {y[place].item()}, not {expected[place].item()}"
            )


def layer_of(w, bias, recipe):
    dense = nn.Linear(1, 1, device="meta")
    dense.weight, dense.bias = nn.Parameter(w), None if bias is None else nn.Parameter(bias)
    return hb.Linear.from_float(dense, recipe).requires_grad_(False)


def sparsified(x, *arguments, **options):
    values, meta, scale = hb.sparse.sparsify(x, *arguments, **options)
    return exact(hb.sparse.decompress(values, meta, x.shape[-1]), scale)


class Layer(Product):
    def __init__(self, recipe, setting, **given):
        self.recipe = recipe = as_recipe(recipe, prune=True)
        self.token_dtype = getattr(recipe, "activation_dtype", E4M3)
        self.token_top = torch.finfo(self.token_dtype).max
        self.is_batch_invariant = setting.device == "cpu" or recipe.batch_invariant
        if isinstance(recipe, hb.FPx):
            self.weight_top = code_values(recipe.ebits, recipe.mbits).max().item()
        if isinstance(recipe, hb.SparseActivationFP8):  # no square is 448 times a power of two
            self.is_exact_on_integers, self.token_top, self.token_exponents = False, 1, (-20, 20)
        super().__init__(setting, **given)

    def load(self, w, bias):
        self.module = layer_of(w, bias, self.recipe)
        self.bias = self.module.bias

    def run(self, x):
        return (self.module(x),)

    def kernels_at(self, n, k):
        return hb.QuantizedWeight.empty(
            self.recipe, (n, k), self.module.weight.device, self.setting.dtype
        ).kernel_for

    def factors(self, x):
        if isinstance(self.recipe, hb.SparseActivationFP8):
            x = sparsified(x)
        elif self.recipe.fp8_activations:
            x = exact(*hb.fp8.quantize(x, self.token_dtype))
        return x.double(), self.module.dequantize(torch.float32).double()


class Matmul(Product):
    """`hb.fp8.matmul`, or with `sparse` naming a side, `hb.sparse.matmul`."""

    def __init__(self, x_dtype, w_dtype, sparse, options, setting, **given):
        self.x_dtype, self.w_dtype, self.sparse, self.options = x_dtype, w_dtype, sparse, options
        self.token_top, self.weight_top = torch.finfo(x_dtype).max, torch.finfo(w_dtype).max
        self.is_batch_invariant = setting.device == "cpu" or "batch_invariant" in options
        super().__init__(setting, **given)

    def load(self, w, bias):
        self.bias, self.w = bias, hb.fp8.quantize(w, self.w_dtype)
        if self.sparse == "weights":
            self.w = (*hb.sparse.compress(self.w[0], check=False), self.w[1])

    def operands(self, x):
        if self.sparse != "activations":
            return *hb.fp8.quantize(x, self.x_dtype), *self.w
        values, meta, scale = hb.sparse.sparsify(x, "identity", algo="largest_abs", dtype=self.x_dtype)
        return values, scale, self.w[0], meta, self.w[1]

    def run(self, *operands):
        matmul = partial(hb.sparse.matmul, sparse=self.sparse) if self.sparse else hb.fp8.matmul
        return (matmul(*operands, self.bias, self.setting.dtype, **self.options),)

    def kernels_at(self, n, k):
        def unwritten(rows, dtype, is_sparse):
            empty = partial(torch.empty, device=self.setting.device)
            shapes = [(rows, -(-k // 32) * 16), (-(-rows // 64) * 64, -(-k // 128) * 16)]
            if is_sparse:
                return empty(shapes[0], dtype=dtype), empty(shapes[1], dtype=torch.uint8)
            return (empty(rows, k, dtype=dtype),)

        wq, *w_meta = unwritten(n, self.w_dtype, self.sparse == "weights")
        ask = partial(hb.sparse.kernel_for, sparse=self.sparse) if self.sparse else hb.fp8.kernel_for

        def kernel_for(m):
            xq, *x_meta = unwritten(m, self.x_dtype, self.sparse == "activations")
            return ask(xq, wq, *x_meta, *w_meta, self.setting.dtype, **self.options)

        return kernel_for

    def factors(self, x):
        xq, x_scale, wq, *meta, w_scale = self.operands(x)
        if self.sparse == "weights":
            wq = hb.sparse.decompress(wq, *meta, self.k)
        elif self.sparse:
            xq = hb.sparse.decompress(xq, *meta, self.k)
        return exact(xq, x_scale), exact(wq, w_scale)


class Block(Product):
    """The fused feed-forward block, with `setting.n` hidden values and up to 260 outputs.

    Its first layer gets integers whatever the setting, so that the hidden values are known to the bit: one
    that rounded the other way would hide any fault of that size.
    """

    is_exact_on_integers = False

    def __init__(self, recipe, setting, **given):
        self.recipe = as_recipe(recipe, prune=True)
        self.masks = isinstance(self.recipe, hb.SparseActivationFP8)
        self.up = Layer(self.recipe.dense if self.masks else self.recipe, replace(setting, values="integers"))
        self.up.token_exponents = (-8, 8)
        self.up.load(self.up.draw(setting.n, setting.k, (-6, 0), (-12, -6), 2, (448, 0)), self.up.draw_bias())
        self.is_batch_invariant = self.up.is_batch_invariant
        super().__init__(setting, **given)

    def outputs(self, n):
        return min(n, 260)

    def draw_weight(self):
        return self.draw(self.outputs(self.setting.n), self.setting.n, (-30, 30), (-12, -4), 2)

    def tokens(self, m):
        return self.up.tokens(m)

    def load(self, w, bias):
        self.module = hb.SquaredReLUMLP(self.up.module, layer_of(w, bias, self.recipe))
        self.bias = self.module.down_proj.bias

    def run(self, x):
        return (self.module(x),)

    def kernels_at(self, n, k):
        s = self.setting
        up = hb.Linear(k, n, False, s.device, s.dtype, recipe=self.up.recipe)
        return hb.SquaredReLUMLP(
            up, hb.Linear(n, self.outputs(n), False, s.device, s.dtype, recipe=self.recipe)
        ).kernel_for

    def factors(self, x):
        tokens, w = self.up.factors(x)
        hidden = (tokens @ w.T + (0 if self.up.bias is None else self.up.bias)).float()
        hidden = hidden.relu().square().bfloat16()
        hidden = hb.sparse.prune(hidden) if self.masks else hidden
        return exact(*hb.fp8.quantize(hidden)), self.module.down_proj.dequantize(torch.float32).double()


WEIGHT_ONLY = [*TUNED, "e3m3", "e1m1"]
DENSE_FP8 = [family + mode for family in ("fp8", "fp6-a8") for mode in ("", "-fast", "-invariant")]
SPARSE_FP8 = [
    "fp8-sparse" + family + mode for family in ("", "-e5m2", "-act") for mode in ("", "-fast", "-invariant")
]
FUSED = [name for name in DENSE_FP8 + SPARSE_FP8 if "fp6" not in name and "e5m2" not in name]
MODES = {
    "accurate": {"fast_accum": False},
    "fast": {"fast_accum": True},
    "invariant": {"fast_accum": False, "batch_invariant": True},
}

LAYERS = {f"linear-{recipe}": partial(Layer, recipe) for recipe in WEIGHT_ONLY + DENSE_FP8 + SPARSE_FP8}
BLOCKS = {f"mlp-{recipe}": partial(Block, recipe) for recipe in FUSED}
MATMULS = {
    f"matmul-{sparse or 'dense'}-{x}-{w}-{mode}": partial(Matmul, FORMATS[x], FORMATS[w], sparse, options)
    for sparse in (None, "weights", "activations")
    for x in FORMATS
    for w in FORMATS
    for mode, options in MODES.items()
}
PRODUCTS = LAYERS | BLOCKS | MATMULS
