"""Slow, obvious definitions that the kernels are held to."""

import torch

import hemibit as hb

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float32]
TUNED = ["e3m2", "e2m3", "e2m2", "e3m1", "e2m1", "fp8-a16"]
ALL_RECIPES = [f"e{e}m{bits - 1 - e}" for bits in range(3, 9) for e in range(1, bits)] + ["fp8-a16"]
GROUPED = [
    *(
        "int4-g128",
        "int4-g32-zp",
        "int2-g16-zp",
        "int3-g48-zp",
        "int8-g64",
        "int8",
        "int5-zp",
        "int4-g64-f32",
    ),
    *("mxfp4", "mxfp6", "mxfp8", "nvfp4", "fp8-block-a16"),
]
MEAN_ERROR = {torch.float16: 1e-3, torch.bfloat16: 1e-2, torch.float32: 1e-5}


def code_values(ebits, mbits):
    """The value of every code of eXmY, in float64."""
    bias = 2 ** (ebits - 1) - 1
    magnitudes = [
        f * 2.0 ** (1 - bias - mbits) if e == 0 else (2**mbits + f) * 2.0 ** (e - bias - mbits)
        for e in range(2**ebits)
        for f in range(2**mbits)
    ]
    return torch.tensor(magnitudes + [-v for v in magnitudes], dtype=torch.float64)


def pack_rows(codes, bits):
    """The portable layout: each row's codes from the lowest bit up."""
    stream = ((codes.long().unsqueeze(-1) >> torch.arange(bits)) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 8))
    return (stream.unflatten(1, (-1, 8)) << torch.arange(8)).sum(-1).to(torch.uint8)


def same_bits(a, b):
    a, b = (t.detach().cpu().contiguous() for t in (a, b))
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.flatten().view(torch.uint8), b.flatten().view(torch.uint8)
    )


def random_layer(n, k, recipe="fp6", device="cpu", dtype=torch.bfloat16, bias=True):
    dense = torch.nn.Linear(k, n, bias, device, dtype)
    torch.nn.init.normal_(dense.weight)
    if bias:
        torch.nn.init.normal_(dense.bias)
    return hb.Linear.from_float(dense, recipe).requires_grad_(False)


def assert_product(y, x, layer):
    """Holds y to the float64 product with the dequantized weight, on average and element by element."""
    w = layer.dequantize(x.dtype).double()
    bias = 0 if layer.bias is None else layer.bias.double()
    expected = x.double() @ w.T + bias
    assert (y.shape, y.dtype, y.device) == (expected.shape, x.dtype, x.device)
    error = (y.double() - expected).abs()
    assert error.mean() < MEAN_ERROR[x.dtype] * expected.abs().mean()

    # The output is rounded once. Each weight of the reference was rounded too, which the kernels need not do,
    # and each float32 addition rounds; those errors are independent, so they grow as the terms' 2-norm.
    half_ulp = torch.finfo(x.dtype).eps / 2
    terms = (x.double().square() @ w.square().T).sqrt()
    per_term = 6 * half_ulp + 2**-22 * x.shape[-1] ** 0.5
    assert (error <= half_ulp * expected.abs() + per_term * terms + 2**-24).all()


def uneven_weight(n, k, dtype=torch.float32):
    """Its magnitudes vary along both sides, and two rows have one sign, so that a wrong scale shows."""
    w = torch.randn(n, k) * 2.0 ** ((torch.arange(n)[:, None] // 3 + torch.arange(k) // 11) % 5 - 8)
    w[:1], w[1:2] = w[:1].abs(), -w[1:2].abs()
    return w.to(dtype)
