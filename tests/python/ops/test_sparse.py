"""2:4 sparsity: the codecs, `matmul`, and the two kinds of sparse layer."""

import copy
import io
import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fp8_reference import (
    E4M3,
    E5M2,
    FORMATS,
    PAIRS,
    among_nans,
    assert_elements,
    exact,
    kept,
    mean_error,
    operand,
    pruned,
    sparse_operand,
    sparse_tokens,
    views_of,
)
from reference import DTYPES, random_layer, same_bits
from safetensors.torch import load_file
from torch import nn

import hemibit as hb
from hemibit.recipes import as_recipe

pytestmark = pytest.mark.timeout(120, method="thread")

PRUNING = hb.SparseFP8(prune=True)
DEFINED = [0x4, 0x8, 0xC, 0x9, 0xD, 0xE]
SHAPES = [(1, 1, 1), (3, 100, 72), (5, 7, 9), (17, 65, 130), (70, 130, 258), (130, 64, 1001), (300, 260, 512)]


def nibbles_of(meta, rows, cols):
    """The metadata as a nibble for each group, row-major."""
    by_row = meta.cpu().view(-1, meta.shape[0], 16).transpose(0, 1).flatten(1)
    return torch.stack((by_row & 0xF, by_row >> 4), -1).flatten(1)[:rows, : math.ceil(cols / 4)]


def codes_of(q):
    return q.view(torch.uint8).cpu()


def with_plain_zeros(q):
    return codes_of(q) * (codes_of(q) != 0x80)


class TestCompress:
    @pytest.mark.parametrize("fp8", FORMATS.values())
    def test_matches_the_vectors(self, vectors, device, fp8):
        cases = [v for case, v in vectors("sparse24").items() if case.startswith("compress")]
        assert len(cases) == 4
        for v, check in itertools.product(cases, (True, False)):
            q = v["x"].to(device).view(fp8)
            values, meta = hb.sparse.compress(q, check)
            low, high = (torch.where(half == 0, 4, half) for half in (v["meta"] & 0xF, v["meta"] >> 4))
            assert same_bits(values, v["values"].view(fp8))
            assert same_bits(meta, low | high << 4)
            for stored in (meta, v["meta"].to(device)):
                assert torch.equal(
                    codes_of(hb.sparse.decompress(values, stored, q.shape[1])), with_plain_zeros(q)
                )

    def test_every_pattern_of_zeros_ties_and_signs(self, device):
        groups = torch.tensor(list(itertools.product([0.0, -0.0, 1, -1, 2, -3], repeat=4)), device=device)
        q = groups.view(36, -1).to(E4M3)
        values, meta = hb.sparse.compress(q, check=False)
        expected = with_plain_zeros(pruned(q.float()).to(E4M3))
        assert torch.equal(codes_of(hb.sparse.decompress(values, meta, q.shape[1])), expected)
        assert torch.equal(codes_of(hb.sparse.prune(q)), expected)
        assert set(nibbles_of(meta, 64, 256).unique().tolist()) == set(DEFINED)

    @pytest.mark.parametrize(
        "shape", [(1, 1), (3, 6), (65, 33), (7, 1030), (130, 128), (70000, 8), (600_000, 4)]
    )
    def test_any_size_offset_and_stride(self, device, shape):
        q, _ = sparse_operand(*shape)
        expected = hb.sparse.compress(q)
        for offset, gap in ((0, 0), (1, 0), (0, 1), (16, 16)):
            values, meta = hb.sparse.compress(among_nans(q.to(device), offset, gap))
            assert all(map(same_bits, (values, meta), expected))
        odd_meta = among_nans(meta, 1, 0)
        assert torch.equal(
            codes_of(hb.sparse.decompress(among_nans(values, 1, 3), odd_meta, shape[1])), with_plain_zeros(q)
        )

    def test_any_rank(self, device):
        for q in views_of(torch.randn(6, 64, 64, device=device).to(E5M2)):
            dense = hb.sparse.decompress(*hb.sparse.compress(q, check=False), q.shape[-1])
            assert torch.equal(dense.float(), pruned(q.float()))

    @pytest.mark.parametrize("shape", [(0, 32), (3, 0), (2, 0, 8)])
    def test_empty_input(self, device, shape):
        x = torch.zeros(shape, device=device)
        assert hb.sparse.prune(x).shape == shape
        assert hb.sparse.decompress(*hb.sparse.compress(x.to(E4M3)), shape[-1]).shape == shape
        assert same_bits(hb.sparse.sparsify(x)[2], torch.ones(*shape[:-1], 1))
        assert hb.sparse.dropped_share(x) == 0

    def test_the_first_offending_group_is_named(self, device):
        w = pruned(torch.randn(64, 512, device=device))
        w[9, 300:304] = w[9, 400:404] = w[40, :4] = torch.tensor([1.0, 2, 3, 0])
        with pytest.raises(ValueError, match=r"row 9 .* column 300; .*check=False"):
            hb.sparse.compress(w.to(E4M3))
        with pytest.raises(ValueError, match=r"row 9 .* column 300; .*prune=True"):
            hb.quantize_weight(w, "fp8-sparse")
        assert hb.sparse.prune(w)[9, 300:304].tolist() == [0, 2, 3, 0]

    def test_wrong_metadata_and_dtypes_are_refused(self, device):
        q, scale = sparse_operand(8, 256, device=device)
        values, meta = hb.sparse.compress(q)
        for call in (
            lambda: hb.sparse.decompress(values, meta[:-1], 256),
            lambda: hb.sparse.decompress(values, meta, 512),
            lambda: hb.sparse.matmul(q, scale, values, meta[:, :16], scale),
            lambda: hb.sparse.matmul(q[:, :128], scale, values, meta, scale),
        ):
            with pytest.raises(RuntimeError, match=r"needs \d+ values a row and \d+ uint8 of metadata"):
                call()
        with pytest.raises(RuntimeError, match="rows and columns"):
            hb.sparse.decompress(values, meta, -1)
        with pytest.raises(TypeError, match="uint8"):
            hb.sparse.decompress(values, meta.view(torch.int32), 256)
        with pytest.raises(TypeError, match="float8_e4m3fn or float8_e5m2"):
            hb.sparse.compress(q.float())


class TestPrune:
    def test_matches_the_vectors(self, vectors, device):
        v = vectors("sparse24")["prune_a"]
        q, scale = hb.fp8.quantize(hb.sparse.prune(v["x"].to(device)))
        decided = ~v["tie"].repeat_interleave(4, 1)
        assert same_bits(scale.squeeze(1), v["scale"])
        assert torch.equal(codes_of(q)[decided], v["q"][decided])

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_ties_go_left_at_any_width(self, device, dtype):
        for k in (1, 3, 4, 30, 257):
            w = torch.randint(-3, 4, (50, k), device=device).to(dtype)
            assert same_bits(hb.sparse.prune(among_nans(w, 1, 2)), pruned(w))

    def test_the_last_bit_of_a_float32_decides(self, device):
        w = torch.tensor([1, 1, 1 + 2**-23, 1 + 2**-22], device=device)
        assert hb.sparse.prune(w).ne(0).tolist() == [False, False, True, True]


class TestSparsify:
    def test_matches_the_vectors(self, vectors, device):
        cases = {case: v for case, v in vectors("sparse24").items() if case.startswith("sparsify")}
        assert len(cases) == 4
        for case, v in cases.items():
            values, meta, scale = hb.sparse.sparsify(
                v["x"].to(device),
                "srelu" if "srelu" in case else "identity",
                v["scale"].to(device),
                algo="largest_abs" if "abs" in case else "largest",
            )
            decided = ~v["tie"]
            pairs = decided.repeat_interleave(2, 1)
            assert same_bits(scale.squeeze(1), v["scale"]), case
            assert torch.equal(nibbles_of(meta, *v["x"].shape)[decided], v["nibbles"][decided]), case
            assert torch.equal(codes_of(values)[pairs], v["values"][pairs]), case

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("shape", [(5, 1), (70, 37), (9, 4100), (70000, 8)])
    def test_finds_its_own_scale(self, device, shape, dtype):
        x = torch.randn(shape).to(dtype)
        x[1], x[2], x[3, 0], x[4] = 0, -1, 300, 1e-20
        values, meta, scale = hb.sparse.sparsify(among_nans(x.to(device), 1, 1))
        assert torch.equal(exact(hb.sparse.decompress(values, meta, shape[1]), scale).cpu(), sparse_tokens(x))
        assert all(map(same_bits, (values, meta, scale), hb.sparse.sparsify(x)))
        assert set(nibbles_of(meta, meta.shape[0], 8 * meta.shape[1]).unique().tolist()) <= set(DEFINED)

    @pytest.mark.parametrize("fp8", FORMATS.values())
    @pytest.mark.parametrize("algo", ["largest", "largest_abs"])
    def test_without_an_activation(self, device, algo, fp8):
        x = torch.randint(-9, 6, (40, 30)).float()
        values, meta, scale = hb.sparse.sparsify(x.to(device), "identity", algo=algo, dtype=fp8)
        survivors = x * kept(x.abs() if algo == "largest_abs" else x)
        assert same_bits(scale, survivors.abs().amax(1, keepdim=True) / torch.finfo(fp8).max)
        expected = (survivors * (1 / scale.cpu())).to(fp8).float()
        assert torch.equal(hb.sparse.decompress(values, meta, 30).float().cpu(), expected)

    def test_the_loss_of_normal_values(self, device):
        x = torch.randn(256, 1024, device=device)
        assert hb.sparse.dropped_share(x) == pytest.approx(0.1875, abs=0.005)
        assert hb.sparse.dropped_share(x, "identity") == 0.5
        assert hb.sparse.dropped_share(pruned(x)) == 0

    def test_bad_arguments(self):
        x = torch.ones(4, 8)
        with pytest.raises(ValueError, match="'srelu' or 'identity'"):
            hb.sparse.sparsify(x, "gelu")
        with pytest.raises(ValueError, match="'largest' or 'largest_abs'"):
            hb.sparse.sparsify(x, algo="smallest")
        with pytest.raises(ValueError, match=r"\[4, 8\] needs a float32 scale of shape \[4, 1\].*\[3\]"):
            hb.sparse.sparsify(x, scale=torch.ones(3))
        with pytest.raises(RuntimeError, match="at least one dimension"):
            hb.sparse.sparsify(torch.ones(()))


def sparse_product(side, x, w, *args, meta=None, **kwargs):
    """The product of two (codes, scale), of which one side is compressed first."""
    values, own_meta = hb.sparse.compress((w if side == "weights" else x)[0])
    xq, wq = (x[0], values) if side == "weights" else (values, w[0])
    return hb.sparse.matmul(
        xq, x[1], wq, own_meta if meta is None else meta, w[1], *args, sparse=side, **kwargs
    )


@pytest.mark.parametrize("side", ["weights", "activations"])
class TestMatmul:
    @pytest.mark.parametrize("fast", [False, True])
    def test_any_size_type_and_output(self, backend, side, fast):
        makers = (operand, sparse_operand) if side == "weights" else (sparse_operand, operand)
        for (m, n, k), types, dtype in zip(SHAPES * 2, itertools.cycle(PAIRS), itertools.cycle(DTYPES)):
            x, w = (
                make(rows, k, device=backend, dtype=t)
                for make, rows, t in zip(makers, (m, n), types, strict=True)
            )
            for bias in (None, torch.arange(n, device=backend).to(dtype)):
                y = sparse_product(side, x, w, bias, dtype, fast)
                assert y.dtype == dtype
                assert y.is_contiguous()
                assert_elements(y, exact(*x), exact(*w), bias, fast)

    def test_an_operand_of_several_slices(self, backend, side):
        long, short = sparse_operand(2100, 4100, device=backend), operand(3, 4100, device=backend)
        x, w = (short, long) if side == "weights" else (long, short)
        bias = torch.randn(w[0].shape[0], device=backend).bfloat16()
        y = sparse_product(side, x, w, bias)
        assert mean_error(y, exact(*x) @ exact(*w).T + bias) < 1e-2

    def test_undefined_nibbles_read_as_the_first_two_columns(self, backend, side):
        x, w = sparse_operand(70, 256, device=backend), sparse_operand(70, 256, device=backend)
        junk = torch.randint(0, 256, (128, 32), dtype=torch.uint8, device=backend)
        is_defined = torch.tensor([nibble in DEFINED for nibble in range(16)], device=backend)
        low, high = (torch.where(is_defined[half.long()], half, 4) for half in (junk & 0xF, junk >> 4))
        y = sparse_product(side, x, w, meta=junk)
        assert same_bits(y, sparse_product(side, x, w, meta=low | high << 4))
        assert not same_bits(y, sparse_product(side, x, w))

    @pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 32), (4, 0, 32), (4, 8, 0)])
    def test_empty_operands(self, backend, side, m, n, k):
        x, w = (operand(rows, k, device=backend, draw=torch.zeros) for rows in (m, n))
        bias = torch.ones(n, device=backend).bfloat16()
        assert same_bits(sparse_product(side, x, w, bias), bias.expand(m, n))


class TestLayers:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_a_weight_is_pruned_then_quantized(self, device, dtype):
        for n, k in ((1, 1), (70, 37), (130, 1030)):
            w = torch.randn(n, k).to(dtype)
            weight = hb.quantize_weight(among_nans(w.to(device), 1, 1), PRUNING)
            q, scale = hb.fp8.quantize(pruned(w))
            assert torch.equal(weight.dequantize().cpu(), hb.fp8.dequantize(q, scale, dtype))
            for same in (
                hb.quantize_weight(pruned(w), "fp8-sparse"),
                hb.sparse.weight_from(q.to(device), scale.to(device), dtype=dtype),
                weight.to("cpu"),
            ):
                assert same_bits(same.rows(), weight.rows())
                assert same_bits(same.scale, weight.scale)

    def test_stored_rows_are_four_codes_and_a_byte_of_nibbles(self, device):
        w = torch.tensor([[-0.0, 1, -0.0, 2, 0, 0, 0, 448, 0, 0, 0, 0, -1]], device=device)
        rows = hb.quantize_weight(w, "fp8-sparse").rows()
        assert rows.tolist() == [[0x38, 0x40, 0, 0x7E, 0xCD, 0, 0, 0xB8, 0, 0xC4]]

    def test_a_weight_takes_five_bits_and_reports_what_pruning_cost(self, device):
        layer = nn.Linear(1024, 1024, device=device)
        nn.init.normal_(layer.weight)
        before = layer.weight.detach().clone()
        (entry,) = hb.quantize_(layer, as_recipe("fp8-sparse", prune=True)).converted
        assert entry.bytes_after == 1024 * 1024 * 5 // 8 + 1024 * 4
        assert entry.error == pytest.approx(
            float((layer.dequantize() - before).norm() / before.norm()), rel=1e-4
        )
        assert entry.error == pytest.approx(0.36, abs=0.01)

    def test_a_dense_layer_stops_the_whole_conversion(self):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[0].weight.data = pruned(model[0].weight.data)
        with pytest.raises(ValueError, match=r"layer '1' is not 2:4 sparse: row 0 .* column 0"):
            hb.quantize_(model, "fp8-sparse")
        assert [type(layer) for layer in model] == [nn.Linear] * 2

    @pytest.mark.parametrize("mode", ["", "-fast", "-invariant", "-e5m2"])
    def test_sparse_weights_at_any_size(self, backend, mode):
        recipe = as_recipe("fp8-sparse" + mode, prune=True)
        assert recipe.name == "fp8-sparse" + mode
        for (m, n, k), dtype in zip(SHAPES, itertools.cycle(DTYPES)):
            layer = random_layer(n, k, recipe, backend, dtype)
            x = torch.randn(m, k, device=backend, dtype=dtype)
            tokens = exact(*hb.fp8.quantize(x, recipe.activation_dtype))
            assert_elements(
                layer(x), tokens, layer.dequantize(torch.float32).double(), layer.bias, recipe.fast_accum
            )

    @pytest.mark.parametrize("cpu", hb.kernels.CPU_KERNELS)
    def test_each_cpu_kernel_agrees_with_the_dense_layer(self, cpu):
        w = pruned(torch.randn(130, 300))
        with hb.limit_kernels(cpu=cpu):
            for m in (1, 2, 4, 40):
                x = torch.randn(m, 300)
                assert torch.equal(
                    *(F.linear(x, hb.quantize_weight(w, name)) for name in ("fp8-sparse", "fp8"))
                )

    @pytest.mark.parametrize("mode", ["", "-fast", "-invariant"])
    def test_sparse_activations_at_any_size(self, backend, mode):
        for (m, n, k), dtype in zip(SHAPES, itertools.cycle(DTYPES)):
            layer = random_layer(n, k, "fp8-sparse-act" + mode, backend, dtype)
            x = torch.randn(m, k, device=backend, dtype=dtype)
            w = layer.dequantize(torch.float32).double()
            assert_elements(layer(x), sparse_tokens(x).to(backend), w, layer.bias, layer.recipe.fast_accum)

    @pytest.mark.parametrize("m", [8, 200])
    @pytest.mark.parametrize("recipe", [PRUNING, "fp8-sparse-act"])
    def test_bad_and_zero_rows_stay_to_themselves(self, backend, recipe, m):
        layer = random_layer(64, 256, recipe, backend)
        x = torch.randn(m, 256, device=backend, dtype=torch.bfloat16)
        x[4:8] = 0
        expected = layer(x)
        assert same_bits(expected[4], layer.bias)
        x[5, 3], x[6, 9], x[7, 200] = math.nan, math.inf, -math.nan
        y = layer(x)
        assert y[5:8].isnan().all()
        y[5:8] = expected[5:8]
        assert same_bits(y, expected)

    def test_the_gradient_passes_through_the_activation_and_the_mask(self, device):
        layer = random_layer(16, 24, "fp8-sparse-act", device, torch.float32)
        x = torch.randn(5, 24, device=device, requires_grad=True)
        grad = torch.randn(5, 16, device=device)
        reference = F.linear(x.relu().square() * kept(x.detach()), layer.dequantize())
        torch.testing.assert_close(*(torch.autograd.grad(y, x, grad)[0] for y in (layer(x), reference)))

    @pytest.mark.parametrize("recipe", [PRUNING, "fp8-sparse-act"])
    def test_state_copies_and_compiling(self, device, recipe):
        layer = random_layer(70, 37, recipe, device)
        x = torch.randn(3, 37, device=device, dtype=torch.bfloat16)
        loaded = hb.Linear(37, 70, device=device, dtype=torch.bfloat16, recipe=layer.recipe.name)
        assert not loaded.dequantize().any()
        loaded.load_state_dict(loaded.state_dict())
        loaded.load_state_dict(layer.state_dict())
        torch.save(layer, file := io.BytesIO())
        unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        for same in (loaded, unpickled, copy.deepcopy(layer).cpu().float().to(device).bfloat16(), compiled):
            assert same_bits(same(x), layer(x))

    def test_a_stored_layer_still_loads(self, device):
        stored = load_file(Path(__file__).parents[1] / "fixtures" / "sparse_state_v1.safetensors")
        dense = stored.pop("dequantized")
        layer = hb.Linear(21, 5, device=device, recipe="fp8-sparse")
        layer.load_state_dict(stored)
        assert torch.equal(layer.dequantize().cpu(), dense)

    @pytest.mark.parametrize(
        ("place", "byte", "words"), [(4, 0x45, "names no two columns"), (1, 0x7F, "NaN")]
    )
    def test_corrupt_state_is_refused(self, place, byte, words):
        layer = random_layer(8, 32, PRUNING)
        state = layer.state_dict()
        state["weight"][3, place] = byte
        with pytest.raises(RuntimeError, match=words):
            layer.load_state_dict(state)
        with pytest.raises(RuntimeError, match="the stored weight is fp8-sparse"):
            random_layer(8, 32, "e2m2").load_state_dict(state)


@pytest.mark.gpu
def test_the_default_sum_is_accurate_on_one_signed_data():
    x, w = torch.rand(2048, 28_672, device="cuda"), hb.sparse.prune(torch.rand(4096, 28_672, device="cuda"))
    (xq, x_scale), (wq, w_scale) = hb.fp8.quantize(x.bfloat16()), hb.fp8.quantize(w.bfloat16())
    expected = (xq.double() * x_scale) @ (wq.double() * w_scale).T
    for y in (
        hb.sparse.matmul(xq, x_scale, *hb.sparse.compress(wq), w_scale),
        torch.nn.functional.linear(x.bfloat16(), hb.quantize_weight(w.bfloat16(), "fp8-sparse")),
    ):
        error = (y.double() - expected).abs() / expected
        print(f"relative error: mean {error.mean():.2e}, largest {error.max():.2e}")
        assert error.mean() < 5e-3
