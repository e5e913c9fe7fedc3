"""FP8 with a scale per row: the codec, `matmul`, and the layers that quantize their input."""

import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from fp8_reference import (
    E4M3,
    E5M2,
    FORMATS,
    NAN_CODE,
    PAIRS,
    among_nans,
    assert_elements,
    exact,
    mean_error,
    operand,
    views_of,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import DTYPES, HALVES, random_layer, same_bits

import hemibit as hb

MODES = [{}, {"fast_accum": True}, {"batch_invariant": True}]
FAMILIES = ["fp8", "fp6-a8"]
RECIPES = [family + mode for family in FAMILIES for mode in ("", "-fast", "-invariant")]

examples = settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


def assert_layer(y, x, layer):
    """Holds y to the float64 product of the quantized tokens and the layer's weight."""
    tokens, w = exact(*hb.fp8.quantize(x)), layer.dequantize(torch.float32).double()
    assert y.dtype == x.dtype
    assert_elements(y, tokens, w, layer.bias, layer.recipe.fast_accum)
    expected = F.linear(tokens, w, None if layer.bias is None else layer.bias.double())
    assert mean_error(y, expected) < (1e-2 if layer.recipe.fast_accum else 5e-3)


class TestCodec:
    def test_rows_match_the_vectors(self, vectors, device):
        cases = {case: v for case, v in vectors("fp8_per_row").items() if case not in FORMATS}
        assert len(cases) == 10
        for case, v in cases.items():
            q, scale = hb.fp8.quantize(v["x"].to(device), FORMATS[case[:4]])
            assert same_bits(q, v["q"].view(FORMATS[case[:4]])), case
            assert same_bits(scale, v["scale"].unsqueeze(-1)), case
            assert same_bits(hb.fp8.dequantize(q, scale, v["x"].dtype), v["y"]), case

    @pytest.mark.parametrize("name", FORMATS)
    def test_every_code_matches_the_table(self, vectors, device, name):
        table = vectors("fp8_per_row")[name]["table"]
        codes = torch.arange(256, device=device).to(torch.uint8).view(FORMATS[name])
        for dtype in DTYPES:  # each holds every code exactly
            values = hb.fp8.dequantize(codes, torch.ones((), device=device), dtype).cpu()
            assert torch.equal(values.isnan(), table.isnan())
            assert same_bits(values[~table.isnan()], table[~table.isnan()].to(dtype))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(
        "shape", [(70000, 1), (3000, 37), (300, 1000), (20, 8192), (6, 40000), (6, 70000), (70000, 16)]
    )
    def test_every_device_gives_the_bytes_of_the_definition(self, device, shape, dtype):
        x = (torch.randn(shape) * torch.logspace(-12, 3, shape[0]).unsqueeze(1)).to(dtype)
        x[1], x[2], x[3, ::2], x[4, -1] = 0.0, -0.0, -0.0, 6e4
        for fp8 in FORMATS.values():
            top = torch.finfo(fp8).max
            scale = (x.float().abs().amax(1, keepdim=True) / top).to(dtype).float()
            scale[scale == 0] = 1
            codes = (x.float() / scale).clamp(-top, top).to(fp8)
            for offset, gap in ((0, 0), (1, 0), (0, 1), (16, 16)):
                got_codes, got_scale = hb.fp8.quantize(among_nans(x.to(device), offset, gap), fp8)
                assert same_bits(got_codes, codes), (fp8, offset, gap)
                assert same_bits(got_scale, scale), (fp8, offset, gap)
            values = (codes.float() * scale).to(dtype)
            assert same_bits(hb.fp8.dequantize(got_codes, got_scale, dtype), values), fp8

    def test_any_rank_and_stride(self, device):
        base = torch.randn(6, 64, 64, device=device, dtype=torch.float16)
        for x in views_of(base):
            assert all(map(same_bits, hb.fp8.quantize(x), hb.fp8.quantize(x.contiguous())))
        for q in views_of(base.to(E4M3)):
            scale = torch.rand(q.shape[:-1], device=device)
            assert same_bits(hb.fp8.dequantize(q, scale, torch.float32), q.float() * scale.unsqueeze(-1))

    @pytest.mark.parametrize("shape", [(0, 32), (3, 0), (2, 0, 8)])
    def test_empty_input(self, device, shape):
        q, scale = operand(*shape, device=device)
        assert q.shape == hb.fp8.dequantize(q, scale).shape == shape
        assert same_bits(scale, torch.ones(*shape[:-1], 1))

    @pytest.mark.parametrize("fp8", FORMATS.values())
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_degenerate_rows_stay_finite(self, device, dtype, fp8):
        info = torch.finfo(dtype)
        sizes = torch.tensor([0, info.tiny * info.eps, info.tiny, 0.3, info.max], dtype=dtype, device=device)
        q, scale = hb.fp8.quantize(sizes.unsqueeze(1).expand(5, 9), fp8)
        assert (scale > 0).all()
        assert hb.fp8.dequantize(q, scale, dtype).isfinite().all()

    @pytest.mark.parametrize("k", [64, 40001])
    def test_nan_stays_in_its_row(self, device, k):
        x = torch.randn(4, k, device=device, dtype=torch.bfloat16)
        clean_q, clean_scale = hb.fp8.quantize(x)
        x[1, 5], x[3, -1] = torch.nan, -torch.inf
        q, scale = hb.fp8.quantize(x)
        assert same_bits(q[::2], clean_q[::2])
        assert same_bits(scale[::2], clean_scale[::2])
        assert scale[1::2].isnan().all()

    @pytest.mark.parametrize(
        ("call", "error", "words"),
        [
            (lambda: hb.fp8.quantize(torch.ones(2), torch.int8), TypeError, "e5m2, got torch.int8"),
            (lambda: hb.fp8.quantize(torch.ones(2).double()), TypeError, "got torch.float64"),
            (lambda: hb.fp8.quantize(torch.tensor(1.0)), ValueError, "scalar"),
            (lambda: hb.fp8.dequantize(torch.ones(2), torch.ones(())), TypeError, "got torch.float32"),
            (lambda: hb.fp8.dequantize(operand(4, 8)[0], torch.ones(3)), ValueError, r"\[4, 8\].*got \[3\]"),
        ],
    )
    def test_bad_input(self, call, error, words):
        with pytest.raises(error, match=words):
            call()


class TestMatmul:
    @pytest.mark.parametrize("k", [128, 4096, 28672])
    @pytest.mark.parametrize(
        ("mode", "draw", "limit"),
        [
            ({}, torch.randn, 5e-3),
            ({}, torch.rand, 5e-3),
            ({"batch_invariant": True}, torch.rand, 5e-3),
            ({"fast_accum": True}, torch.randn, 1e-2),  # it promises nothing for one-sided sums
        ],
    )
    def test_mean_error(self, backend, mode, draw, limit, k):
        w = operand(128, k, device=backend, draw=draw)
        for m in (4, 272 if backend == "cuda" else 20):
            x = operand(m, k, device=backend, draw=draw)
            assert mean_error(hb.fp8.matmul(*x, *w, **mode), exact(*x) @ exact(*w).T) < limit

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize(("x_format", "w_format"), PAIRS)
    def test_every_pair_of_formats(self, backend, x_format, w_format, dtype):
        for (m, n, k), mode in itertools.product([(3, 100, 72), (300, 256, 384)], MODES):
            x, w = (
                operand(m, k, device=backend, dtype=x_format),
                operand(n, k, device=backend, dtype=w_format),
            )
            bias = torch.randn(n, device=backend, dtype=dtype)
            y = hb.fp8.matmul(*x, *w, bias, dtype, **mode)
            assert y.dtype == dtype
            assert_elements(y, exact(*x), exact(*w), bias, "fast_accum" in mode)

    @examples
    @given(
        m=st.integers(1, 40) | st.integers(1, 300),
        n=st.integers(1, 600),
        k=st.integers(1, 700) | st.integers(1, 44).map(lambda chunks: 16 * chunks),
        formats=st.sampled_from(PAIRS),
        dtype=st.sampled_from(DTYPES),
        mode=st.sampled_from(MODES),
        has_bias=st.booleans(),
        places=st.tuples(*[st.sampled_from([0, 1, 16])] * 4),
    )
    def test_any_shape_and_alignment(self, backend, m, n, k, formats, dtype, mode, has_bias, places):
        torch.manual_seed(m * n + k)
        xq, x_scale = operand(m, k, device=backend, dtype=formats[0])
        wq, w_scale = operand(n, k, device=backend, dtype=formats[1])
        bias = torch.randn(n, device=backend, dtype=dtype) if has_bias else None
        x, w = (among_nans(xq, *places[:2]), x_scale), (among_nans(wq, *places[2:]), w_scale)
        y = hb.fp8.matmul(*x, *w, bias, dtype, **mode)
        assert_elements(y, exact(*x), exact(*w), bias, "fast_accum" in mode)

    def test_any_rank_and_stride(self, backend):
        base = torch.randn(6, 64, 64, device=backend).to(E4M3)
        w_scale = torch.rand(128, 1, device=backend)[::2]
        bias = torch.randn(128, device=backend, dtype=torch.bfloat16)[1::2]
        for xq, wq in itertools.product(views_of(base), (base[1], base[1].t(), base[1, :1].expand(64, 64))):
            x_scale = torch.rand(*xq.shape[:-1], 2, device=backend)[..., 1:]
            y = hb.fp8.matmul(xq, x_scale, wq, w_scale, bias)
            assert_elements(y, exact(xq, x_scale), exact(wq, w_scale), bias)

    @pytest.mark.parametrize("tokens", [(2, 3), (2, 150)])
    def test_every_shape_of_scale(self, backend, tokens):
        def forms(scale):
            """Pairs of an accepted scale and what it means for each row."""
            one = scale.flatten()[1]
            return [(scale, scale), (scale[..., 0], scale), *((one.view(s), one) for s in ((), (1,), (1, 1)))]

        (xq, x_rows), (wq, w_rows) = operand(*tokens, 64, device=backend), operand(48, 64, device=backend)
        for (x_scale, x_meant), (w_scale, w_meant) in itertools.product(
            forms(x_rows), [*forms(w_rows), (w_rows.T, w_rows)]
        ):
            assert_elements(hb.fp8.matmul(xq, x_scale, wq, w_scale), exact(xq, x_meant), exact(wq, w_meant))

    def test_empty_operands(self, backend):
        def product(x_shape, w_shape, bias=None):
            return hb.fp8.matmul(*operand(*x_shape, device=backend), *operand(*w_shape, device=backend), bias)

        assert product((0, 256), (8, 256)).shape == (0, 8)
        assert product((2, 0, 256), (8, 256)).shape == (2, 0, 8)
        assert product((70, 256), (0, 256)).shape == (70, 0)
        bias = torch.randn(8, device=backend, dtype=torch.bfloat16)
        for m in (2, 300):
            assert torch.equal(product((m, 0), (8, 0), bias), bias.expand(m, 8))
            assert (product((m, 0), (8, 0)) == 0).all()

    @pytest.mark.parametrize(("fp8", "code"), [(E4M3, 0x7F), (E5M2, NAN_CODE), (E5M2, 0x7C)])
    @pytest.mark.parametrize(("m", "k"), [(3, 72), (300, 256)])
    def test_nan_and_infinity_stay_in_their_row_and_column(self, backend, m, k, fp8, code):
        x, w = operand(m, k, device=backend, dtype=fp8), operand(80, k, device=backend, dtype=fp8)
        clean = hb.fp8.matmul(*x, *w)
        x[0].view(torch.uint8)[1, 0] = w[0].view(torch.uint8)[65, -1] = code
        y = hb.fp8.matmul(*x, *w)
        spoiled = torch.zeros_like(y, dtype=torch.bool)
        spoiled[1] = spoiled[:, 65] = True
        assert torch.equal(~y.isfinite() if code == 0x7C else y.isnan(), spoiled)
        assert same_bits(y[~spoiled], clean[~spoiled])

    def test_torch_compile(self, device):
        w = operand(48, 100, device=device)

        def model(x):
            q, scale = hb.fp8.quantize(x)
            return hb.fp8.matmul(q, scale, *w), hb.fp8.dequantize(q, scale)

        compiled = torch.compile(model, fullgraph=True, dynamic=True)
        for m in (2, 130):
            x = torch.randn(m, 100, device=device, dtype=torch.bfloat16)
            assert all(map(same_bits, compiled(x), model(x)))

    @pytest.mark.parametrize(
        ("change", "error", "words"),
        [
            ({"x_scale": torch.ones(3)}, ValueError, r"xq of shape \[4, 32\].*\[4, 1\].*got.*\[3\]"),
            ({"x_scale": torch.ones(1, 4)}, ValueError, r"\[4, 32\].*got.*\[1, 4\]"),
            ({"w_scale": torch.ones(8, 2)}, ValueError, r"wq of shape \[8, 32\].*\[8, 1\].*got.*\[8, 2\]"),
            ({"w_scale": torch.ones(8).half()}, TypeError, r"\[8, 32\].*float32.*got torch.float16 \[8\]"),
            ({"w_scale": 1.0}, TypeError, "w_scale must be a tensor, got float"),
            ({"w_scale": torch.ones(8, requires_grad=True)}, RuntimeError, "no gradient"),
            ({"xq": torch.ones(4, 32)}, TypeError, "xq must be float8_e4m3fn or float8_e5m2"),
            ({"wq": torch.ones(8, 31).to(E4M3)}, RuntimeError, r"\[4, 32\].* and .*\[8, 31\]"),
            ({"bias": torch.ones(7).bfloat16()}, RuntimeError, r"\[8\], got.*\[7\]"),
            ({"bias": torch.ones(8)}, RuntimeError, r"BFloat16 \[8\], got Float \[8\]"),
            ({"out_dtype": torch.float64}, TypeError, "got torch.float64"),
            ({"fast_accum": True, "batch_invariant": True}, ValueError, "cannot go with fast_accum"),
        ],
    )
    def test_bad_input(self, change, error, words):
        arguments = dict(
            zip(("xq", "x_scale", "wq", "w_scale"), operand(4, 32) + operand(8, 32), strict=True)
        )
        with pytest.raises(error, match=words):
            hb.fp8.matmul(**arguments | change)


def tokens(layer, m=3):
    return torch.randn(m, layer.in_features, device=layer.weight.device, dtype=layer.dtype)


class TestLayerNumbers:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("recipe", RECIPES)
    def test_every_recipe(self, backend, recipe, dtype):
        for n, k in ((100, 72), (256, 1024)):
            layer = random_layer(n, k, recipe, backend, dtype)
            assert layer.recipe.name == recipe
            for m in (1, 3, 70, 300):
                x = tokens(layer, m)
                assert_layer(layer(x), x, layer)

    @examples
    @given(
        m=st.integers(1, 40) | st.integers(1, 300),
        n=st.integers(16, 600),
        k=st.integers(1, 700),
        recipe=st.sampled_from(RECIPES),
        dtype=st.sampled_from(DTYPES),
        bias=st.booleans(),
        offset=st.sampled_from([0, 1, 8]),
        gap=st.sampled_from([0, 1, 8]),
    )
    def test_any_shape_and_alignment(self, backend, m, n, k, recipe, dtype, bias, offset, gap):
        torch.manual_seed(m * n + k)
        layer = random_layer(n, k, recipe, backend, dtype, bias)
        x = among_nans(tokens(layer, m), offset, gap)
        assert_layer(layer(x), x, layer)

    @pytest.mark.parametrize("recipe", FAMILIES)
    def test_any_rank_and_stride(self, backend, recipe):
        layer = random_layer(40, 64, recipe, backend)
        for x in views_of(torch.randn(6, 64, 64, device=backend, dtype=layer.dtype)):
            assert_layer(layer(x), x, layer)
            assert same_bits(layer(x), layer(x.contiguous()))

    @pytest.mark.filterwarnings("ignore:Initializing zero-element")
    @pytest.mark.parametrize("recipe", FAMILIES)
    def test_empty_operands(self, backend, recipe):
        ones = torch.ones(300, 256, device=backend, dtype=torch.bfloat16)
        layer = random_layer(8, 256, recipe, backend)
        assert layer(ones[:0]).shape == (0, 8)
        assert layer(ones.new_empty(2, 0, 256)).shape == (2, 0, 8)
        assert random_layer(0, 256, recipe, backend)(ones).shape == (300, 0)
        no_inputs = random_layer(8, 0, recipe, backend)
        for m in (2, 300):
            assert torch.equal(no_inputs(ones[:m, :0]), no_inputs.bias.expand(m, 8))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("recipe", FAMILIES)
    def test_zero_and_tiny_rows_give_exactly_the_bias(self, backend, recipe, dtype):
        x, w = (torch.randn(rows, 256, device=backend, dtype=dtype) for rows in (4, 64))
        info = torch.finfo(dtype)
        x[2], x[3], w[5], w[6] = 0, info.tiny * info.eps, 0, info.tiny * info.eps
        y = F.linear(x, hb.quantize_weight(w, recipe), torch.full_like(w[:, 0], 0.5))
        assert y.isfinite().all()
        assert (y[2:] == 0.5).all()
        assert (y[:, 5:7] == 0.5).all()

    @pytest.mark.parametrize(("w_size", "x_size"), [(1e30, 1e-28), (1e-9, 1e-9), (1e-9, 1e30)])
    @pytest.mark.parametrize("recipe", FAMILIES)
    def test_bfloat16_keeps_its_range(self, backend, recipe, w_size, x_size):
        layer = random_layer(64, 256, recipe, backend, bias=False)
        layer.weight.scale.mul_(w_size)
        x = tokens(layer) * x_size
        assert_layer(layer(x), x, layer)

    @pytest.mark.parametrize(("m", "k"), [(8, 256), (8, 1001), (300, 256)])
    @pytest.mark.parametrize("recipe", RECIPES)
    def test_nan_stays_in_its_token(self, backend, recipe, m, k):
        layer = random_layer(64, k, recipe, backend)
        x = tokens(layer, m)
        x[-3:] = 0
        clean = layer(x)
        x[-3, 0], x[-2, -1], x[-1] = torch.nan, torch.inf, -torch.inf
        assert same_bits(layer(x)[:-3], clean[:-3])
        assert layer(x)[-3:].isnan().all()

    @pytest.mark.parametrize("recipe", RECIPES)
    def test_sums_and_scales_meet_in_float32(self, backend, recipe):
        x = torch.full((1, 4096), 8, device=backend, dtype=torch.float16)
        w = torch.full((256, 4096), 7 * 2**-10, device=backend, dtype=torch.float16)
        assert ((F.linear(x, hb.quantize_weight(w, recipe)) - 224).abs() < 224 * 0.005).all()

    @pytest.mark.parametrize("m", [16, 300])
    @pytest.mark.parametrize("recipe", [r for r in RECIPES if not r.endswith("-fast")])
    def test_small_terms_survive_a_large_one(self, backend, recipe, m):
        # e3m2 holds these too, as 28 and 1/16 with a scale of 16.
        row = torch.ones(16384, device=backend, dtype=torch.bfloat16)
        row[0] = 448
        y = F.linear(row.repeat(m, 1), hb.quantize_weight(row.repeat(64, 1), recipe))
        assert ((y.double() - 217087).abs() < 217087 * 0.005).all()

    @pytest.mark.parametrize("m", [1, 17, 200])
    @pytest.mark.parametrize("recipe", RECIPES)
    def test_repeated_calls_are_bit_equal(self, backend, recipe, m):
        layer = random_layer(256, 2048, recipe, backend)
        x = tokens(layer, m)
        first = layer(x)
        assert all(same_bits(layer(x), first) for _ in range(3))

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("family", FAMILIES)
    def test_batch_invariance(self, backend, family, dtype):
        size = 4096 if backend == "cuda" else 512
        layer = random_layer(size, size, f"{family}-invariant", backend, dtype)
        x = tokens(layer, 1024 if backend == "cuda" else 512)
        whole = layer(x)
        for rows in (slice(1), slice(17), slice(300, 301), slice(200, 330)):
            assert same_bits(layer(x[rows]), whole[rows]), rows


@pytest.mark.parametrize("recipe", RECIPES)
class TestLayerAsModule:
    def test_moves_keep_the_recipe_and_the_weight(self, device, recipe):
        layer = random_layer(70, 100, recipe, dtype=torch.float32)
        weight = layer.dequantize()
        for target in ((device,), (torch.float16,), (torch.bfloat16,), ("cpu", torch.float32)):
            layer.to(*target)
            assert layer.recipe.name == recipe
            assert same_bits(layer.dequantize(torch.float32), weight)
            x = tokens(layer)
            assert_layer(layer(x), x, layer)

    def test_copies_are_independent(self, device, recipe):
        layer = random_layer(70, 100, recipe, device)
        x = tokens(layer)
        expected = layer(x)
        stream = io.BytesIO()
        torch.save(layer, stream)
        clone = copy.deepcopy(layer)
        layer.reset_parameters()
        for other in (clone, torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
            assert other.recipe.name == recipe
            assert same_bits(other(x), expected)

    def test_state_dict_is_that_of_the_weight_only_recipe(self, device, recipe):
        source = random_layer(70, 101, recipe, device)
        weight_only = random_layer(70, 101, "fp6" if recipe.startswith("fp6") else "fp8-a16", device)
        target = random_layer(70, 101, recipe, device)
        weight_only.load_state_dict(source.state_dict())
        target.load_state_dict(weight_only.state_dict())
        assert same_bits(weight_only.dequantize(), source.dequantize())
        x = tokens(source)
        assert same_bits(target(x), source(x))

    @pytest.mark.parametrize("cast", HALVES)
    def test_autocast(self, backend, recipe, cast):
        for dtype, m in itertools.product(DTYPES, (3, 100)):
            layer = random_layer(70, 100, recipe, backend, dtype)
            x = tokens(layer, m)
            with torch.autocast(backend, cast):
                y = layer(x)
            assert_layer(y, x.to(cast), copy.deepcopy(layer).to(cast))

    def test_torch_compile(self, device, recipe):
        torch.compiler.reset()  # every recipe is a recompilation of one function, and those are limited
        layer = random_layer(70, 100, recipe, device)
        compiled = torch.compile(layer, fullgraph=True, dynamic=True)
        for m in (2, 130):
            x = tokens(layer, m)
            assert same_bits(compiled(x), layer(x))

    def test_the_gradient_passes_straight_through_the_quantizer(self, device, recipe):
        layer = random_layer(70, 100, recipe, device, torch.float32)
        layer.bias.requires_grad_()
        x = torch.randn(2, 3, 100, device=device, requires_grad=True)
        y = layer(x)
        assert_layer(y, x, layer)
        upstream = torch.randn_like(y)
        expected = torch.autograd.grad(F.linear(x, layer.dequantize(), layer.bias), (x, layer.bias), upstream)
        torch.testing.assert_close(torch.autograd.grad(y, (x, layer.bias), upstream), expected)
