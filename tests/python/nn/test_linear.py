"""The numbers that a layer computes, on every family of kernels."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import (
    ALL_RECIPES,
    DTYPES,
    HALVES,
    TUNED,
    assert_product,
    code_values,
    pack_rows,
    random_layer,
    same_bits,
)

import hemibit as hb
from hemibit.recipes import as_recipe


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_recipe(backend, dtype):
    for recipe in ALL_RECIPES:
        layer = random_layer(100, 72, recipe, backend, dtype)
        for m in (3, 70):
            x = torch.randn(m, 72, device=backend, dtype=dtype)
            assert_product(layer(x), x, layer)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("recipe", TUNED)
def test_every_code_decodes_exactly(backend, recipe, dtype):
    ebits, mbits = as_recipe(recipe).format[:2]
    bits = 1 + ebits + mbits
    codes = (torch.arange(256).unsqueeze(1) + torch.arange(128)) % 2**bits  # each code in each place
    for scale in (1.0, 2.0**-14, 64.0):
        scales = torch.full((256,), scale, device=backend)
        weight = hb.QuantizedWeight.from_portable(
            (pack_rows(codes, bits).to(backend), scales), as_recipe(recipe), codes.shape, dtype
        )
        expected = (code_values(ebits, mbits)[codes].T * scale).to(backend, dtype)
        for m in (8, 128):
            picks = torch.eye(128, device=backend, dtype=dtype).split(m)
            assert torch.equal(torch.cat([F.linear(x, weight) for x in picks]), expected)


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    m=st.integers(1, 40) | st.integers(1, 300),
    n=st.integers(16, 600),
    k=st.integers(1, 700),
    recipe=st.sampled_from([*TUNED, "e3m3", "e1m1"]),
    dtype=st.sampled_from(DTYPES),
    bias=st.booleans(),
    offset=st.sampled_from([0, 1, 8]),
    gap=st.sampled_from([0, 1, 8]),
)
def test_any_shape_and_alignment(backend, m, n, k, recipe, dtype, bias, offset, gap):
    torch.manual_seed(m * n + k)
    layer = random_layer(n, k, recipe, backend, dtype, bias)
    memory = torch.full((offset + m * (k + gap),), torch.nan, device=backend, dtype=dtype)
    x = memory[offset:].view(m, k + gap)[:, :k].normal_()
    assert_product(layer(x), x, layer)


def test_any_rank_and_stride(backend):
    layer = random_layer(40, 64, device=backend)
    base = torch.randn(6, 64, 64, device=backend, dtype=torch.bfloat16)
    for x in (base[0, 0], base[0].t(), base[::2, 1:4], base.permute(2, 0, 1), base[0, :1].expand(5, 64)):
        assert_product(layer(x), x, layer)
        assert same_bits(layer(x), layer(x.contiguous()))


def test_tensors_mapped_at_odd_addresses():
    def misaligned(tensor):
        memory = bytearray(1) + tensor.contiguous().view(torch.uint8).numpy().tobytes()
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)

    operands = torch.randn(3, 64), torch.randn(40, 64), torch.randn(40)
    results = [
        F.linear(x, hb.quantize_weight(w, "fp6"), bias)
        for x, w, bias in (operands, map(misaligned, operands))
    ]
    assert same_bits(*results)


@pytest.mark.parametrize(
    ("value", "words"), [("portable", "cpu_portable"), ("fast", "must be one of portable")]
)
def test_the_environment_limits_the_kernels(value, words):
    program = "import hemibit as hb; print(hb.Linear(8, 8).kernel_for(1))"
    environment = os.environ | {"HEMIBIT_CPU_KERNELS": value}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert words in (result.stderr if result.returncode else result.stdout)


def test_the_environment_limits_functions_too():
    program = (
        "import hemibit as hb, torch; q, _ = hb.fp8.quantize(torch.ones(8, 8)); "
        "print(hb.fp8.kernel_for(q, q))"
    )
    environment = os.environ | {"HEMIBIT_CPU_KERNELS": "portable"}
    assert "portable" in subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


def test_a_strided_bias(backend):
    layer = random_layer(40, 64, device=backend)
    x = torch.randn(3, 64, device=backend, dtype=torch.bfloat16)
    assert same_bits(F.linear(x, layer.weight, layer.bias.repeat_interleave(2)[::2]), layer(x))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_empty_and_single_operands(backend):
    ones = torch.ones(70, 256, device=backend, dtype=torch.bfloat16)
    layer = random_layer(8, 256, device=backend)
    assert layer(ones[:0]).shape == (0, 8)
    assert layer(ones.new_empty(2, 0, 256)).shape == (2, 0, 8)
    assert random_layer(0, 256, device=backend)(ones).shape == (70, 0)
    no_inputs = random_layer(8, 0, device=backend)
    for m in (2, 70):
        assert torch.equal(no_inputs(ones[:m, :0]), no_inputs.bias.expand(m, 8))
    assert F.linear(ones[:1, :1], hb.quantize_weight(ones[:1, :1] * 7, "fp6")).item() == 7


@pytest.mark.parametrize("dtype", HALVES)
def test_zero_rows_give_exactly_the_bias(backend, dtype):
    x, w = (torch.randn(rows, 256, device=backend, dtype=dtype) for rows in (4, 64))
    x[2], w[5] = 0, 0
    y = F.linear(x, hb.quantize_weight(w, "fp6"), torch.full_like(w[:, 0], 0.5))
    assert (y[2] == 0.5).all()
    assert (y[:, 5] == 0.5).all()


@pytest.mark.parametrize("k", [256, 1001])
def test_nan_stays_in_its_token(backend, k):
    layer = random_layer(64, k, device=backend)
    x = torch.randn(8, k, device=backend, dtype=torch.bfloat16)
    x[5:] = 0
    clean = layer(x)
    x[5], x[6], x[7] = torch.nan, torch.inf, -torch.inf
    assert same_bits(layer(x)[:5], clean[:5])
    assert not layer(x)[5:].isfinite().any()


@pytest.mark.parametrize("recipe", ["fp6", "fp8-a16"])
def test_sums_and_scales_meet_in_float32(backend, recipe):
    x = torch.full((1, 4096), 8, device=backend, dtype=torch.float16)
    w = torch.full((256, 4096), 7 * 2**-10, device=backend, dtype=torch.float16)
    assert ((F.linear(x, hb.quantize_weight(w, recipe)) - 224).abs() < 224 * 0.005).all()


@pytest.mark.parametrize(("w_size", "x_size"), [(1e30, 1e-28), (1e-9, 1e-9), (1e-9, 1e30)])
def test_bfloat16_keeps_its_range(backend, w_size, x_size):
    layer = hb.Linear.from_float(torch.nn.Linear(256, 64, False, backend, torch.bfloat16), "fp6")
    layer.weight.scale.mul_(w_size)
    x = torch.randn(4, 256, device=backend, dtype=torch.bfloat16) * x_size
    assert_product(layer(x), x, layer)


@pytest.mark.parametrize("m", [1, 17, 200])
def test_repeated_calls_are_bit_equal(backend, m):
    layer = random_layer(1024, 2048, device=backend)
    x = torch.randn(m, 2048, device=backend, dtype=torch.bfloat16)
    first = layer(x)
    assert all(same_bits(layer(x), first) for _ in range(5))


@pytest.mark.parametrize("recipe", ALL_RECIPES)
def test_memory_is_the_bits_and_the_scales(device, recipe):
    ebits, mbits = as_recipe(recipe).format[:2]
    layer = random_layer(256, 512, recipe, device, bias=False)
    held = sum(t.untyped_storage().nbytes() for t in [*layer.weight.memory(), *layer.buffers()])
    assert list(map(id, layer.parameters())) == [id(layer.weight)]
    assert held == 256 * 512 * (1 + ebits + mbits) // 8 + 256 * 4


def test_limits_choose_the_cpu_kernels():
    layer = random_layer(64, 64)
    x = torch.randn(2, 64, dtype=torch.bfloat16)
    before = layer.kernel_for(2)
    with hb.limit_kernels(cpu="portable"):
        assert layer.kernel_for(2).startswith("cpu_portable")
        assert_product(layer(x), x, layer)
    assert layer.kernel_for(2) == before
    with pytest.raises(ValueError, match="portable, hopper, got 'fast'"), hb.limit_kernels(cuda="fast"):
        pass


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda f: f(torch.ones(2, 64)), TypeError, "torch.bfloat16, as the layer is, got torch.float32"),
        (lambda f: f(torch.ones(2, 63).bfloat16()), RuntimeError, r"\[..., 64\], got BFloat16 \[2, 63\]"),
        (lambda f: f(torch.tensor(1.0).bfloat16()), RuntimeError, r"\[..., 64\]"),
        (lambda f: f(torch.ones(2, 64, device="meta").bfloat16()), RuntimeError, "cpu, got meta"),
        (lambda f: f([1.0]), TypeError, "got list"),
        (lambda f: f.kernel_for(-1), RuntimeError, "-1"),
        (
            lambda f: F.linear(torch.ones(64).bfloat16(), f.weight, f.bias[:3]),
            RuntimeError,
            r"\[8\], got.*\[3\]",
        ),
        (lambda f: torch.matmul(torch.ones(2, 8), f.weight), RuntimeError, "the same dtype"),
        (lambda f: hb.Linear.from_float(f, "fp6"), TypeError, "unquantized"),
        (lambda f: hb.quantize_weight(torch.ones(8), "fp6"), ValueError, r"\[N, K\], got \[8\]"),
        (lambda f: hb.quantize_weight(torch.ones(8, 8).int(), "fp6"), TypeError, "got torch.int32"),
        (lambda f: hb.quantize_weight(torch.full((8, 8), torch.inf), "fp6"), ValueError, "infinity"),
        (
            lambda f: hb.quantize_weight(torch.ones(1, 1).expand(2**31, 2**31), "fp6"),
            RuntimeError,
            "0 to 1073741824",
        ),
        (
            lambda f: hb.quantize_weight(torch.ones(8, 8), "fp7"),
            ValueError,
            "'fp7'; expected fp6, fp8-a16, .* or eXmY",
        ),
        (lambda f: hb.quantize_weight(torch.ones(8, 8), "e1m0"), ValueError, "3 to 8 bits"),
        (lambda f: hb.quantize_weight(torch.ones(8, 8), 6), TypeError, "got int"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call(random_layer(8, 64))
