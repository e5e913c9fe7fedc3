"""The codec against the reference vectors, and on the rows that they leave out."""

import pytest
import torch
from reference import ALL_RECIPES, DTYPES, code_values, pack_rows, same_bits

import hemibit as hb


def format_of(case):
    return int(case[1]), int(case[3])


def test_codes_match_the_vectors(vectors, device):
    cases = vectors("fpx_codes")
    assert len(cases) == 28
    for case, v in cases.items():
        every_code = torch.arange(len(v["table"]), device=device).to(torch.uint8)
        assert same_bits(hb.fpx.decode(every_code, *format_of(case)), v["table"]), case
        assert same_bits(hb.fpx.encode(v["x"].to(device), *format_of(case)), v["q"]), case
        assert same_bits(code_values(*format_of(case)).float(), v["table"]), case


def test_rows_match_the_vectors(vectors, device):
    cases = vectors("fpx_rows")
    assert len(cases) == 17
    for case, v in cases.items():
        ebits, mbits = format_of(case)
        codes, scale = hb.fpx.quantize(v["x"].to(device), ebits, mbits)
        assert same_bits(codes, v["q"]), case
        assert same_bits(scale, v["scale"]), case
        assert same_bits(hb.fpx.dequantize(codes, scale, ebits, mbits), v["y"]), case
        weight = hb.quantize_weight(v["x"].to(device), hb.FPx(ebits, mbits))
        assert same_bits(weight.dequantize(), v["y"]), case
        assert same_bits(weight.rows(), pack_rows(v["q"], 1 + ebits + mbits)), case


def test_fp8_weights_match_the_vectors(vectors, device):
    cases = {case: v for case, v in vectors("fp8_per_row").items() if case.startswith("e4m3_")}
    assert len(cases) == 5
    for case, v in cases.items():
        weight = hb.quantize_weight(v["x"].to(device).flatten(0, -2), "fp8-a16")
        assert same_bits(weight.rows(), v["q"].flatten(0, -2)), case
        assert same_bits(weight.scale, v["scale"].flatten()), case
        assert same_bits(weight.dequantize(), v["y"].flatten(0, -2)), case


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_cpu_and_gpu_give_the_same_bytes(dtype):
    w = (torch.randn(131, 333) * torch.logspace(-12, 3, 131).unsqueeze(1)).to(dtype)
    for recipe in ALL_RECIPES:
        on_cpu, on_gpu = hb.quantize_weight(w, recipe), hb.quantize_weight(w.cuda(), recipe)
        assert same_bits(on_cpu.rows(), on_gpu.rows()), recipe
        assert same_bits(on_cpu.scale, on_gpu.scale), recipe
        assert same_bits(on_cpu.to("cuda").codes, on_gpu.codes), recipe
        for out in DTYPES:
            assert same_bits(on_cpu.dequantize(out), on_gpu.dequantize(out)), (recipe, out)


def test_large_values_saturate(device):
    x = torch.tensor([1e4, -1e4, float("inf"), 1.0, -0.0], device=device)
    assert same_bits(hb.fpx.decode(hb.fpx.encode(x, 3, 2), 3, 2), torch.tensor([28.0, -28, 28, 1, -0.0]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_degenerate_rows_stay_finite(device, dtype):
    info = torch.finfo(dtype)
    w = (
        torch.tensor([0, info.tiny * info.eps, info.tiny, 0.3, info.max], dtype=dtype)
        .unsqueeze(1)
        .expand(5, 9)
    )
    codes, scale = hb.fpx.quantize(w.to(device), 3, 2)
    restored = hb.fpx.dequantize(codes, scale, 3, 2).cpu()
    assert (scale > 0).all()
    assert restored.isfinite().all()
    assert (restored[0] == 0).all()
    torch.testing.assert_close(restored[3:], w[3:], rtol=2 * info.eps, atol=0)


def test_nan_stays_in_its_row(device):
    w = torch.randn(4, 64, device=device)
    clean_codes, clean_scale = hb.fpx.quantize(w, 3, 2)
    w[1, 5], w[3, 63] = float("nan"), -float("inf")
    codes, scale = hb.fpx.quantize(w, 3, 2)
    assert same_bits(codes[::2], clean_codes[::2])
    assert same_bits(scale[::2], clean_scale[::2])
    assert scale[1::2].isnan().all()


@pytest.mark.parametrize("shape", [(7,), (2, 3, 20), (0, 32), (3, 0), (2, 0, 8)])
def test_any_rank_and_empty_input(device, shape):
    w = torch.randn(shape, device=device)
    codes, scale = hb.fpx.quantize(w, 2, 3)
    assert (codes.shape, scale.shape) == (w.shape, w.shape[:-1])
    assert same_bits(codes, hb.fpx.encode(w / scale.unsqueeze(-1), 2, 3))
    for form in (scale, scale.unsqueeze(-1)):
        assert same_bits(
            hb.fpx.dequantize(codes, form, 2, 3), hb.fpx.decode(codes, 2, 3) * scale.unsqueeze(-1)
        )


def test_strides_and_offsets(device):
    base = torch.randn(256, 65, device=device, dtype=torch.float16)
    for w in (
        base.t(),
        base[:, 1:],
        base[::3, ::2],
        base[:1].expand(4, 65),
        base.flatten()[1:129].view(4, 32),
    ):
        assert same_bits(hb.fpx.encode(w, 3, 2), hb.fpx.encode(w.contiguous(), 3, 2))
        for got, expected in zip(
            hb.fpx.quantize(w, 3, 2), hb.fpx.quantize(w.contiguous(), 3, 2), strict=True
        ):
            assert same_bits(got, expected)


def test_more_rows_than_a_grid_holds(device):
    w = torch.randn(1_100_000, 8, device=device, dtype=torch.bfloat16)
    halves = [hb.quantize_weight(half, "fp6").dequantize() for half in w.chunk(2)]
    assert same_bits(hb.quantize_weight(w, "fp6").dequantize(), torch.cat(halves))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hb.fpx.encode(torch.ones(2), 0, 2), ValueError, "e0m2"),
        (lambda: hb.fpx.encode(torch.ones(2), 5, 3), ValueError, "9 bits"),
        (lambda: hb.fpx.encode(torch.ones(2), 3.0, 2), TypeError, "integers"),
        (lambda: hb.fpx.encode(torch.ones(2).double(), 3, 2), TypeError, "bfloat16, got torch.float64"),
        (lambda: hb.fpx.encode([1.0], 3, 2), TypeError, "got list"),
        (lambda: hb.fpx.decode(torch.ones(2), 3, 2), TypeError, "uint8 tensor, got torch.float32"),
        (lambda: hb.fpx.quantize(torch.tensor(1.0), 3, 2), ValueError, "scalar"),
        (
            lambda: hb.fpx.dequantize(torch.ones(4, 8).byte(), torch.ones(3), 3, 2),
            ValueError,
            r"\[4\], got \[3\]",
        ),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
