"""The table codecs and HFP8: against FBGEMM's vectors and PyTorch's operators, on odd input, and refusing."""

import itertools
from functools import partial

import pytest
import torch
from reference import DTYPES, same_bits

import hemibit as hb
from hemibit import hfp8, kernels, rowwise

OUTPUTS = {"y_f32": torch.float32, "y_f16": torch.float16, "y_bf16": torch.bfloat16}
PYTORCH_NAMES = {8: "byte", 4: "4bit", 2: "2bit"}
CODECS = {
    **{
        f"int{bits}" + "-half" * half + "-first" * first: (
            partial(rowwise.quantize, bits=bits, half_scales=half, scale_first=first),
            partial(rowwise.dequantize, bits=bits, half_scales=half, scale_first=first),
        )
        for bits, half, first in [(8, False, False), (8, True, True), (4, False, False), (2, False, False)]
    },
    "fp8": (rowwise.quantize_fp8, rowwise.dequantize_fp8),
    "hfp8": (partial(hfp8.quantize, ebits=4, bias=7, max_pos=448), partial(hfp8.dequantize, ebits=4, bias=7)),
}
every_codec = pytest.mark.parametrize(("quantize", "dequantize"), CODECS.values(), ids=CODECS)


@pytest.fixture(params=[*kernels.CPU_KERNELS[:3], pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    """A device, and on a CPU each instruction set that it has."""
    with hb.limit_kernels(cpu=None if request.param == "cuda" else request.param):
        yield "cuda" if request.param == "cuda" else "cpu"


def saturated(y):
    """Where FBGEMM rounds a finite value to infinity, hemibit gives the dtype's largest."""
    return y.clamp(-torch.finfo(y.dtype).max, torch.finfo(y.dtype).max)


def check_vectors(case, quantize, dequantize, device):
    assert same_bits(quantize(case["x"].to(device)), case["q"])
    assert case["y_f32"].isfinite().all()
    for name, dtype in OUTPUTS.items():
        expected = saturated(case.get(name, case["y_f32"].to(dtype)))
        assert same_bits(dequantize(case["q"].to(device), dtype=dtype), expected)


def test_8bit_vectors(vectors, target):
    for case in vectors("rowwise_8bit").values():
        check_vectors(case, *CODECS["int8"], target)


def test_nbit_vectors(vectors, target):
    for name, case in vectors("rowwise_nbit").items():
        options = {"bits": int(name[1]), "half_scales": True}
        check_vectors(
            case, partial(rowwise.quantize, **options), partial(rowwise.dequantize, **options), target
        )


def test_fp8_vectors(vectors, target):
    for name, case in vectors("rowwise_hfp8").items():
        codec = (partial(f, forward=name.startswith("fwd")) for f in CODECS["fp8"])
        check_vectors(case, *codec, target)


def test_mixed_vectors(vectors, target):
    for case in vectors("mixed_dim").values():
        q, offsets = case["q"].to(target), case["offsets"]
        for given in (offsets, offsets.to(target), offsets.long().to(target), offsets.tolist()):
            assert same_bits(rowwise.dequantize_mixed(q, given), case["y_f32"])
        assert same_bits(rowwise.dequantize_mixed(q, offsets, torch.float16), case["y_f16"])
        assert same_bits(rowwise.dequantize_mixed(q, offsets, torch.bfloat16), case["y_f32"].bfloat16())


def test_hfp8_vectors(vectors, target):
    codes = torch.arange(256, dtype=torch.uint8, device=target)
    for case in vectors("hfp8").values():
        ebits, bias, max_pos = (case[name].item() for name in ("ebits", "bias", "max_pos"))
        assert same_bits(hfp8.quantize(case["x"].to(target), ebits, bias, max_pos), case["q"])
        for dtype in DTYPES:
            assert same_bits(hfp8.dequantize(codes, ebits, bias, dtype), case["table"].to(dtype))


@pytest.mark.parametrize("ebits", range(1, 8))
def test_hfp8_at_the_ends_of_the_bias_range(ebits, target):
    mbits, codes = 7 - ebits, torch.arange(128, dtype=torch.uint8)
    exponent, fraction = (codes >> mbits).double(), (codes % 2**mbits).double()
    for bias in (max(1, 2**ebits - 105), 126):
        values = (fraction + 2**mbits * (exponent > 0)) * 2 ** (exponent.clamp(min=1) - bias - mbits)
        quantize = partial(hfp8.quantize, ebits=ebits, bias=bias, max_pos=values[-1].item())
        assert same_bits(hfp8.dequantize(codes.to(target), ebits, bias), values.float())
        assert same_bits(quantize(-values.float().to(target)), codes + 128)
        ties = ((values[:-1] + values[1:]) / 2).float().to(target)
        winners = codes[:-1] + (codes[:-1] > 0 if ebits == 7 else codes[:-1] % 2)
        assert same_bits(quantize(ties), winners)
        assert same_bits(quantize(ties.nextafter(ties * 2)), codes[1:])
        assert same_bits(quantize(ties.nextafter(ties / 2)), codes[:-1])


def test_hfp8_saturates(device):
    q = hfp8.quantize(torch.tensor([1e4, -1e4, 1, 0], device=device), 4, 14, 1.875)
    assert hfp8.dequantize(q, 4, 14).tolist() == [1.875, -1.875, 1, 0]


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_same_bytes_as_pytorch(bits, target):
    prepack = getattr(torch.ops.quantized, f"embedding_bag_{PYTORCH_NAMES[bits]}_prepack")
    unpack = getattr(torch.ops.quantized, f"embedding_bag_{PYTORCH_NAMES[bits]}_unpack")
    for units, dtype in itertools.product([*range(1, 35), 127, 256, 1025, 9001], DTYPES):
        x = (torch.randn(37, units * 8 // bits) * 10 ** torch.empty(37, 1).uniform_(-6, 3)).to(dtype)
        expected = prepack(x.float())
        assert same_bits(rowwise.quantize(x.to(target), bits), expected)
        assert same_bits(rowwise.dequantize(expected.to(target), bits, dtype), unpack(expected).to(dtype))
        assert expected.shape[1] == rowwise.row_bytes(x.shape[1], bits)
        assert x.shape[1] == rowwise.width_of(expected.shape[1], bits)


def test_mixed_tables_of_any_width(target):
    tables = [
        rowwise.quantize(torch.randn(5, width), 8) for width in [0, 3, 0, 0, 16, 5000, 1, 64, 17, 0] * 40
    ]
    offsets = [0, *itertools.accumulate(table.shape[1] for table in tables)]
    expected = torch.cat([rowwise.dequantize(table, 8) for table in tables], 1)
    assert same_bits(rowwise.dequantize_mixed(torch.cat(tables, 1).to(target), offsets), expected)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_layout_of_torchrec(bits, device):
    x = torch.randn(9, 20, device=device)
    options = {"bits": bits, "half_scales": True}
    q, first = rowwise.quantize(x, **options), rowwise.quantize(x, **options, scale_first=True)
    assert same_bits(first, q.roll(4, 1))
    assert same_bits(rowwise.dequantize(first, **options, scale_first=True), rowwise.dequantize(q, **options))
    assert same_bits(rowwise.to_torchrec(q, **options, alignment=1), first)
    padding = -first.shape[1] % 16
    assert same_bits(rowwise.to_torchrec(q, **options), torch.nn.functional.pad(first, (0, padding)))


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_errors(bits, target):
    for width, dtype in itertools.product([0, 4, 16, 100, 1028], DTYPES):
        x = torch.randn(2, 7, width, device=target).to(dtype)
        q = rowwise.quantize(x, bits)
        both = torch.stack([x.double() - rowwise.dequantize(q, bits), x.double()], -1)
        torch.testing.assert_close(rowwise.errors(x, q, bits), both.square().sum(-2), rtol=1e-12, atol=0)


@every_codec
def test_any_stride_and_offset(quantize, dequantize, device):
    def views(tensor):
        rows, cols = tensor.shape
        buffer = partial(torch.zeros, dtype=tensor.dtype, device=device)
        return [
            buffer(cols, rows).T,
            buffer(rows * cols + 1)[1:].view(rows, cols),
            buffer(rows, cols + 7)[:, 3:-4],
            buffer(rows, cols, 2)[..., 1],
            buffer(2 * rows, cols)[::2],
        ]

    x = torch.randn(64, 256, device=device)
    for function, source in [(quantize, x), (quantize, x.half()), (dequantize, quantize(x))]:
        expected = function(source)
        for view in views(source):
            assert same_bits(function(view.copy_(source)), expected)
        for out in views(expected):
            assert function(source, out=out) is out
            assert same_bits(out, expected)
            assert out._base.count_nonzero() == expected.count_nonzero()
        assert same_bits(function(source[:1].expand(3, -1)), expected[:1].expand(3, -1))
        assert same_bits(function(source[0]), expected[0])
        assert same_bits(
            function(source.view(4, 16, -1).transpose(0, 1)), expected.view(4, 16, -1).transpose(0, 1)
        )


@every_codec
def test_out_may_be_the_memory_of_the_input(quantize, dequantize, device):
    x = torch.randn(300, 64, device=device)
    expected = quantize(x)
    out = x.view(torch.uint8).flatten()[-expected.numel() :].view(expected.shape)
    assert same_bits(quantize(x, out=out), expected)
    assert same_bits(dequantize(out, out=x), dequantize(expected))


def test_out_gives_the_dtype_and_autograd_sees_it_change(device):
    q = rowwise.quantize(torch.randn(3, 8, device=device, requires_grad=True), 8)
    out = torch.zeros(3, 8, dtype=torch.float16, device=device)
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    assert same_bits(rowwise.dequantize(q, 8, out=out), rowwise.dequantize(q, 8).half())
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@every_codec
@pytest.mark.parametrize("shape", [(0, 32), (2, 0, 32), (3, 0), (0,)])
def test_empty_input(quantize, dequantize, shape, device):
    x = torch.empty(shape, device=device)
    q = quantize(x, out=torch.full_like(quantize(x), 255))
    assert q.shape == quantize(x.to("meta")).shape
    assert not q.any()
    assert dequantize(q).shape == shape


@every_codec
def test_rows_are_independent(quantize, dequantize, target):
    x = torch.randn(70_000, 16, device=target)
    q = quantize(x)
    assert same_bits(q, torch.cat([quantize(half) for half in x.split(35_001)]))
    x[5, 3], x[6, 0], x[7], x[9, :2] = torch.nan, torch.inf, -torch.inf, torch.tensor([3e38, -3e38])
    kept = [0, 1, 2, 3, 4, 8, 10, 11]
    assert same_bits(dequantize(quantize(x))[kept], dequantize(q)[kept])


ROW_CODECS = {name: codec for name, codec in CODECS.items() if name != "hfp8"}
every_row_codec = pytest.mark.parametrize(("quantize", "dequantize"), ROW_CODECS.values(), ids=ROW_CODECS)


@every_row_codec
@pytest.mark.parametrize("width", [4, 8, 16, 44, 260, 20_000])
def test_a_row_with_nan_or_infinity_restores_as_nan(quantize, dequantize, width, target):
    columns = sorted({*range(min(width, 44)), width // 2, width - 1})
    for dtype, fault in itertools.product(DTYPES, [torch.nan, -torch.nan, torch.inf, -torch.inf]):
        x = torch.randn(len(columns), 2 if width > 1000 else 17, width).to(dtype)
        expected = quantize(x)
        expected[:, 0] = quantize(torch.full((width,), torch.nan))
        x[range(len(columns)), 0, columns] = fault
        q = quantize(x.to(target))
        assert same_bits(q, expected)
        y = dequantize(q, dtype=dtype)
        assert y[:, 0].isnan().all()
        assert y[:, 1:].isfinite().all()


@pytest.mark.parametrize(
    ("bits", "half_scales", "low", "high"),
    [(8, False, -3e38, 3e38), (8, True, 0, 2e7), (4, True, -7e4, 0), (4, True, 7e4, 8e4), (2, True, 0, 2e5)],
)
def test_a_row_whose_scale_or_bias_overflows_restores_as_nan(bits, half_scales, low, high, target):
    x = torch.randn(3, 16, device=target)
    x[1] = torch.tensor([low, high] * 8)
    options = {"bits": bits, "half_scales": half_scales}
    q = rowwise.quantize(x, **options)
    assert same_bits(q[1], rowwise.quantize(torch.full((16,), torch.nan), **options))
    indices = torch.tensor([[0, 2], [2, 1]], device=target)
    for y, is_nan in [
        (rowwise.dequantize(q, **options), [False, True, False]),
        (rowwise.embedding(q, indices=indices[1], **options), [False, True]),
        (rowwise.embedding_bag(q, indices=indices, **options), [False, True]),
    ]:
        assert y.isnan().tolist() == [[flag] * 16 for flag in is_nan]


def rows_at_the_top(dtype, width):
    """Rows that run from many lower values up to the dtype's largest, and their negatives."""
    top = torch.finfo(dtype).max
    x = (torch.linspace(0, 1, 500)[:, None] * top).repeat(1, width)
    x[:, -1] = top
    return torch.cat([x, -x]).to(dtype)


@pytest.mark.parametrize("width", [4, 16, 100])
@pytest.mark.parametrize("name", ROW_CODECS)
def test_a_finite_table_restores_finite(name, width, target):
    quantize, dequantize = ROW_CODECS[name]
    for dtype in DTYPES if name in ("int8", "fp8") else [torch.float16]:
        x = rows_at_the_top(dtype, width)
        q = quantize(x.to(target))
        assert same_bits(q, quantize(x))
        exact = dequantize(q).cpu()
        torch.testing.assert_close(exact[:, -1], x[:, -1].float(), rtol=2e-3, atol=0)
        for out in DTYPES:
            top = torch.finfo(out).max
            assert same_bits(dequantize(q, dtype=out), exact.clamp(-top, top).to(out))


def test_lookups_and_mixed_tables_saturate_and_keep_nan(target):
    x = torch.tensor([[0, 1e5] * 4, [-1e5, 0] * 4, [torch.nan, 0] * 4], device=target)
    q, expected = rowwise.quantize(x, 8), x.clamp(-65504, 65504).half()
    expected[2] = torch.nan
    for y in (
        rowwise.embedding(q, 8, torch.arange(3, device=target), torch.float16),
        rowwise.dequantize_mixed(q.view(1, -1), [0, 16, 32, 48], torch.float16).view(3, 8),
    ):
        torch.testing.assert_close(y, expected, rtol=0, atol=0.01, equal_nan=True)


def test_saturation_does_not_hide_a_stored_infinite_scale(target):
    q = torch.ops.quantized.embedding_bag_4bit_prepack(torch.tensor([[0, 1e7] * 8]))
    q[:, :8] = 0x21
    assert not rowwise.dequantize(q.to(target), 4, torch.float16).isfinite().any()


@every_codec
def test_degenerate_rows_stay_finite(quantize, dequantize, target):
    x = torch.tensor([0, -0.0, 0.25, 1e-44, 1e-30], device=target)[:, None] * torch.ones(20, device=target)
    y = dequantize(quantize(x))
    torch.testing.assert_close(y, x, rtol=1e-6, atol=1e-30)


def test_the_lower_zero_is_the_bias_wherever_it_lies(target):
    x = torch.zeros(70, 70, device=target).fill_diagonal_(-0.0)
    assert rowwise.quantize(x, 8)[:, -1].tolist() == [0x80] * 70


@every_codec
def test_compiled(quantize, dequantize, device):
    def round_trip(x):
        q = quantize(x)
        return dequantize(q), dequantize(q, out=torch.empty_like(x, dtype=torch.float16))

    torch.compiler.reset()
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(5, 24), (9, 40)]:
        x = torch.randn(shape, device=device)
        assert all(map(same_bits, compiled(x), round_trip(x)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, q: rowwise.quantize(x, 3), "bits must be 8, 4 or 2, got 3"),
        (lambda x, q: rowwise.dequantize(q, "8"), "bits must be"),
        (lambda x, q: rowwise.quantize(x[:, :7], 4), "multiple of 2, got 7"),
        (lambda x, q: rowwise.quantize(x[:, :6], 2), "multiple of 4, got 6"),
        (lambda x, q: rowwise.row_bytes(6, 2), "multiple of 4, got 6"),
        (lambda x, q: rowwise.width_of(7, 8), "8 bytes of scale and bias"),
        (lambda x, q: rowwise.quantize(x.double(), 8), "bfloat16, got Double"),
        (lambda x, q: rowwise.quantize(x[0, 0], 8), "at least one dimension"),
        (lambda x, q: rowwise.quantize([1.0], 8), "Tensor"),
        (lambda x, q: rowwise.dequantize(x, 8), "q must be uint8"),
        (lambda x, q: rowwise.dequantize(q, 8, torch.int32), "bfloat16, got torch.int32"),
        (lambda x, q: rowwise.dequantize(q[:, :7], 8), "8 bytes of scale and bias"),
        (lambda x, q: rowwise.dequantize(q[:, :3], 4), "4 bytes of scale and bias"),
        (lambda x, q: rowwise.dequantize_fp8(q[:, :11]), "multiple of 4 bytes, got 11"),
        (lambda x, q: rowwise.quantize(x, 4, out=q), r"out must be Byte \[4, 12\]"),
        (lambda x, q: rowwise.dequantize(q, 8, torch.float16, out=x), "out must be Half"),
        (lambda x, q: rowwise.dequantize(q, 8, out=x[:1].expand(4, 16)), "expanded"),
        (lambda x, q: rowwise.dequantize(q, 8, out=x.requires_grad_()), "gradient"),
        (lambda x, q: rowwise.dequantize(q.to("meta"), 8, out=x), "meta device"),
        (lambda x, q: rowwise.errors(x[:3], q, 8), "q must hold the rows of x"),
        (lambda x, q: rowwise.to_torchrec(q, 8), "half_scales=True"),
        (lambda x, q: rowwise.dequantize_mixed(q, [8, 24]), "got 8 at position 0"),
        (lambda x, q: rowwise.dequantize_mixed(q, [0, 7, 24]), "got 7 at position 1"),
        (lambda x, q: rowwise.dequantize_mixed(q, [0, 2**40, 24]), "at position 1"),
        (lambda x, q: rowwise.dequantize_mixed(q, [0, 16]), "24 bytes.*got 16"),
        (lambda x, q: rowwise.dequantize_mixed(q, [0, 8, 16, 24, 32]), "offsets"),
        (lambda x, q: rowwise.dequantize_mixed(q, torch.zeros(0, dtype=torch.int32)), "start with 0"),
        (lambda x, q: rowwise.dequantize_mixed(q, [0.0, 24.0]), "int32 or int64"),
        (lambda x, q: hfp8.quantize(x, 8, 7, 1), "1 <= ebits <= 7"),
        (lambda x, q: hfp8.quantize(x, 2**32 + 4, 7, 1), "small integers"),
        (lambda x, q: hfp8.dequantize(q, 7, 22), "23 <= bias <= 126"),
        (lambda x, q: hfp8.dequantize(q, 4, 127), "1 <= bias <= 126"),
        (lambda x, q: hfp8.quantize(x, 4, 14, 3.76), "max_pos <= 3.75"),
        (lambda x, q: hfp8.quantize(x, 4, 14, 0), "0 < max_pos"),
        (lambda x, q: hfp8.quantize(x, 4, 14, torch.nan), "0 < max_pos"),
    ],
)
def test_refusals(call, words, device):
    x = torch.randn(4, 16, device=device)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=words):
        call(x, rowwise.quantize(x, 8))
