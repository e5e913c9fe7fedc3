"""Faults that recur in low-bit kernels, looked for in every operation that could have them."""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from catalogue import CODECS, DISTINCT, OPERATIONS, PRODUCTS, Setting
from catalogue.inputs import LAYOUTS, all_same, laid_out
from catalogue.products import BLOCKS, LAYERS, MATMULS, rounded
from fp8_reference import FORMATS, mean_error, pruned
from reference import ALL_RECIPES, DTYPES, HALVES, TUNED, code_values, pack_rows, same_bits

import hemibit as hb
from hemibit.recipes import as_recipe

pytestmark = pytest.mark.timeout(120, method="thread")

SINGLE_PRODUCTS = [name for name in DISTINCT if name in LAYERS or name in MATMULS]
every_operation = pytest.mark.parametrize("name", DISTINCT)


def token_counts(backend):
    """On a GPU, many tokens take other kernels than few."""
    return (8, 300) if backend == "cuda" else (8,)


class TestDegenerateValues:
    @every_operation
    def test_zero_constant_and_vanishing_rows_stay_finite(self, backend, name):
        for dtype in DTYPES:
            operation = OPERATIONS[name](Setting(64, 256, backend, dtype))
            info = torch.finfo(dtype)
            sizes = [0, -0.0, 0.25, info.tiny * info.eps, info.tiny, info.tiny**0.5, -info.tiny]
            x = torch.tensor(sizes, dtype=dtype, device=backend).unsqueeze(1).repeat(1, 256)
            outputs = operation(x)
            assert all(output.float().isfinite().all() for output in outputs), dtype
            if name in CODECS:
                operation.check(x, outputs)

    @pytest.mark.parametrize("name", SINGLE_PRODUCTS)
    def test_a_zero_row_of_either_operand_gives_exactly_the_bias(self, backend, name):
        w = torch.randn(64, 256, device=backend, dtype=torch.bfloat16)
        w[5] = 0
        operation = PRODUCTS[name](Setting(64, 256, backend), w=w, bias=torch.full_like(w[:, 0], 0.5))
        for m in token_counts(backend):
            x = operation.tokens(m)
            x[2] = 0
            (y,) = operation(x)
            assert (y[2] == 0.5).all()
            assert (y[:, 5] == 0.5).all()

    @every_operation
    def test_nan_and_infinity_stay_in_their_rows(self, backend, name):
        operation = OPERATIONS[name](Setting(64, 250, backend))
        for m in token_counts(backend):
            x = operation.tokens(m)
            x[5:8] = 0
            clean = operation(x)
            x[5, 0], x[6, -1], x[7] = torch.nan, torch.inf, torch.inf
            outputs = operation(x)
            assert all_same(outputs, clean, slice(5))
            assert all_same(outputs, clean, slice(8, None))
            assert name in CODECS or not outputs[0][5:8].isfinite().any()

    @pytest.mark.parametrize("fp8", FORMATS.values())
    def test_values_beyond_a_given_scale_saturate(self, device, fp8):
        x = torch.tensor([[1e30, 0, -1e30, 0, 1, 0, 0, 0]], device=device)
        one, top = torch.ones((), device=device), torch.finfo(fp8).max
        for activation, negative in (("identity", -top), ("srelu", 0)):
            values, meta, _ = hb.sparse.sparsify(x, activation, one, algo="largest_abs", dtype=fp8)
            assert hb.sparse.decompress(values, meta, 8).tolist() == [[top, 0, negative, 0, 1, 0, 0, 0]]

    @pytest.mark.parametrize("name", [name for name in CODECS if name.startswith(("decode-", "compress-"))])
    def test_the_largest_float16_comes_back_finite(self, device, name):
        operation = CODECS[name](Setting(1, 8, device, torch.float16))
        # A table's float16 scale may round up, and FBGEMM's formula does not saturate what that carries over.
        top = 65408 if name.endswith(("half-first", "int4", "int2")) else 65504
        x = F.pad(torch.tensor([[top], [-top]], device=device), (0, 7))
        (y,) = operation(x.half())
        assert y.float().isfinite().all()
        assert y[0, 0].float() > 1 > -1 > y[1, 0].float()


class TestPrecision:
    @pytest.mark.parametrize("name", [n for n in SINGLE_PRODUCTS if n in LAYERS or not n.endswith("fast")])
    def test_sums_and_scales_meet_in_float32(self, backend, name):
        """The sum of the codes is far beyond float16, and the product of the scales is below it."""
        w = torch.full((256, 4096), 7 * 2**-10, device=backend, dtype=torch.float16)
        operation = PRODUCTS[name](Setting(256, 4096, backend, torch.float16, bias=False), w=w)
        is_sparse = "sparse" in name or (name in MATMULS and "dense" not in name)
        expected = 224 * (8 if "sparse-act" in name else 1) / (2 if is_sparse else 1)
        (y,) = operation(torch.full_like(w[:1], 8))
        assert ((y - expected).abs() < expected * 0.005).all()

    @pytest.mark.parametrize(
        "name", [n for n in SINGLE_PRODUCTS if n.endswith(("accurate", "invariant", "sparse"))]
    )
    def test_small_terms_survive_a_large_one_in_the_accurate_modes(self, backend, name):
        row = torch.ones(16384, device=backend, dtype=torch.bfloat16)
        row[0] = 448
        operation = PRODUCTS[name](Setting(64, 16384, backend, bias=False), w=row.repeat(64, 1))
        for m in token_counts(backend):
            x = (row.sqrt() if "sparse-act" in name else row).repeat(m, 1)
            tokens, w = operation.factors(x[:1])
            expected = float(tokens[0] @ w[0])
            assert expected > 1.04 * float(tokens[0, 0] * w[0, 0])
            assert ((operation(x)[0].double() - expected).abs() < expected * 0.005).all()

    @pytest.mark.parametrize("dtype", HALVES)
    @pytest.mark.parametrize(
        "recipe", [*sorted(set(ALL_RECIPES) - set(TUNED)), "fp8", "fp6-a8", "fp8-sparse"]
    )
    def test_every_code_of_the_other_recipes_decodes_exactly(self, backend, recipe, dtype):
        recipe = as_recipe(recipe)
        ebits, mbits = recipe.format[:2]
        codes = (torch.arange(256).unsqueeze(1) + torch.arange(64)) % 2 ** (1 + ebits + mbits)
        if not isinstance(recipe, hb.FPx):
            codes[codes % 128 == 127] = 0  # OCP's NaN
        if isinstance(recipe, hb.SparseFP8):
            codes *= pruned(torch.rand(256, 64)) != 0
        x = torch.eye(64, device=backend, dtype=dtype) * (0.875 if recipe.fp8_activations else 1)
        for scale in (1.0, 2.0**-14, 64.0):
            scales = torch.full((256,), scale, device=backend)
            if isinstance(recipe, hb.SparseFP8):
                q = codes.to(backend, torch.uint8).view(torch.float8_e4m3fn)
                weight = hb.sparse.weight_from(q, scales, recipe, dtype)
            else:
                weight = hb.QuantizedWeight.from_portable(
                    (pack_rows(codes, 1 + ebits + mbits).to(backend), scales), recipe, codes.shape, dtype
                )
            values = code_values(ebits, mbits)[codes].T.to(backend) * scale
            fits = values.abs() <= torch.finfo(dtype).max
            assert torch.equal(F.linear(x, weight)[fits], rounded(values * x[0, 0], dtype)[fits]), scale


class TestReproducibility:
    @every_operation
    def test_repeated_calls_and_where_promised_smaller_batches_give_the_same_bits(self, backend, name):
        n, k, m = (1024, 2048, 512) if backend == "cuda" else (70, 260, 40)
        operation = OPERATIONS[name](Setting(n, k, backend))
        x = operation.tokens(m)
        whole = operation(x)
        assert all_same(operation(x), whole)
        for count in (1, 17) if operation.is_batch_invariant else ():
            assert all_same(operation(x[:count]), [output[:count] for output in whole])

    @pytest.mark.parametrize(
        "names", [LAYERS, BLOCKS, MATMULS, CODECS], ids=["linear", "mlp", "matmul", "codecs"]
    )
    def test_compiled_code_gives_the_bytes_of_eager_code(self, device, names):
        setting = Setting(24, 40, device, values="integers")  # full of ties
        operations = [OPERATIONS[name](setting) for name in names if name in DISTINCT]
        operands = [operation.operands(operation.tokens(5)) for operation in operations]

        def run_all():
            return [operation.run(*given) for operation, given in zip(operations, operands, strict=True)]

        assert all(map(all_same, torch.compile(run_all, backend="aot_eager", fullgraph=True)(), run_all()))


@pytest.fixture
def returns_memory():
    yield
    torch.cuda.empty_cache()


def check_last_rows(operation, m):
    """Of m rows, all but a few of which are zero."""
    last = operation.tokens(200)
    x = last.new_zeros(m, operation.k)
    x[-200:] = last
    operation.check(x, operation(x), slice(-201, None))


class TestSizesAndLayouts:
    @every_operation
    def test_any_stride_and_offset_give_the_result_of_a_contiguous_copy(self, backend, name):
        operation = OPERATIONS[name](Setting(64, 256, backend))
        for m in token_counts(backend):
            x = operation.tokens(m)
            operands = operation.operands(x)
            expected = operation.run(*operands)
            for layout in LAYOUTS:
                assert all_same(operation.run(*(laid_out(t, **layout) for t in operands)), expected), layout
            assert all_same(operation(x[:1].expand(m, -1)), operation(x[:1].repeat(m, 1)))

    @every_operation
    def test_empty_input_gives_empty_output(self, backend, name):
        operation = OPERATIONS[name](Setting(64, 256, backend))
        x = operation.tokens(2)
        full = operation(x)
        for rows in [(0,)] if name.startswith("bags") else [(0,), (2, 0)]:
            for output, like in zip(operation(x.new_empty(*rows, 256)), full, strict=True):
                assert (output.shape, output.dtype) == ((*rows, *like.shape[1:]), like.dtype)
        assert all_same(operation(x), full)  # which a CUDA error would stop

    @pytest.mark.parametrize("name", OPERATIONS)
    def test_odd_sizes_are_padded_inside(self, backend, name):
        for dtype in DTYPES:
            operation = OPERATIONS[name](Setting(100, 72 if name in PRODUCTS else 37, backend, dtype))
            x = operation.tokens(3)
            outputs = operation(x)
            operation.check(x, outputs)
            if name in PRODUCTS and dtype == torch.bfloat16:
                tokens, w = operation.factors(x)
                assert mean_error(outputs[0], tokens @ w.T + operation.bias) < 1e-2

    @every_operation
    def test_more_rows_than_a_launch_has_blocks(self, backend, name):
        n, k = (16, 128) if backend == "cuda" else (2, 8)
        check_last_rows(OPERATIONS[name](Setting(n, k, backend)), 70_000)

    @pytest.mark.usefixtures("returns_memory")
    def test_rows_that_lie_more_than_32_bits_apart(self, device):
        """One buffer of 4 GiB serves all the operations, and a CPU never touches most of its pages."""
        pitch = 2**31 + 64
        if device == "cuda" and torch.cuda.mem_get_info()[0] < 3 * pitch:
            pytest.skip("needs 6 GiB of free GPU memory")
        memory = torch.empty(2 * pitch + 4096, dtype=torch.uint8, device=device)
        for family in hb.kernels.CUDA_KERNELS if device == "cuda" else [None]:
            for name in DISTINCT:
                operation = OPERATIONS[name](Setting(64, 256, device))
                first, *others = operation.operands(operation.tokens(3))
                far = memory.view(first.dtype).as_strided(first.shape, (pitch // first.element_size(), 1))
                with hb.limit_kernels(cuda=family):
                    assert all_same(
                        operation.run(far.copy_(first), *others), operation.run(first, *others)
                    ), name

    @pytest.mark.gpu
    @pytest.mark.skipif(not os.environ.get("HEMIBIT_HUGE"), reason="needs 50 GiB; set HEMIBIT_HUGE=1")
    @pytest.mark.usefixtures("returns_memory")
    def test_more_than_2_to_the_31_elements_in_and_out(self):
        for family in hb.kernels.CUDA_KERNELS:
            for name in DISTINCT if family == "hopper" else SINGLE_PRODUCTS + list(BLOCKS):
                if ("fp8-sparse" in name and not name.endswith("fast")) or (
                    name.endswith("invariant") and name not in MATMULS
                ):
                    continue
                with hb.limit_kernels(cuda=family):
                    check_last_rows(OPERATIONS[name](Setting(512, 512, "cuda")), 2**22 + 300)


@pytest.mark.parametrize("name", [n for n in DISTINCT if n == "linear-fp8-sparse" or "weights" in n])
def test_negative_zeros_and_short_groups_are_2_of_4_and_the_bias_follows_the_feature(backend, name):
    groups = torch.tensor([[-0.0, 1, -0.0, 2], [0, 0, 0, 3.5], [0, 0, 0, 0]], device=backend)
    w = groups[torch.arange(64 * 32, device=backend) % 3].view(64, 128).bfloat16()
    assert torch.equal(hb.quantize_weight(w, "fp8-sparse").dequantize(), w)
    bias = torch.arange(64, device=backend).bfloat16()
    operation = PRODUCTS[name](Setting(64, 128, backend), w=w, bias=bias)
    x = operation.tokens(8)
    assert mean_error(operation(x)[0], operation.factors(x)[0] @ w.double().T + bias) < 1e-2


@pytest.mark.gpu
def test_work_runs_on_the_device_of_the_operands():
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU only")
    for name in DISTINCT:
        with torch.cuda.device(0):
            operation = OPERATIONS[name](Setting(64, 256, "cuda:1"))
            x = operation.tokens(4)
            operation.check(x, operation(x))


@pytest.mark.parametrize("name", [*LAYERS, *BLOCKS])
def test_new_weights_take_the_addresses_of_the_old(device, name):
    setting = Setting(256, 256, device)
    old, new = PRODUCTS[name](setting), PRODUCTS[name](replace(setting, values="rough"))
    addresses = [parameter.data_ptr() for parameter in old.module.parameters()]
    old.module.load_state_dict(new.module.state_dict())
    assert [parameter.data_ptr() for parameter in old.module.parameters()] == addresses
    x = old.tokens(4)
    assert same_bits(old.module(x), new.module(x))
