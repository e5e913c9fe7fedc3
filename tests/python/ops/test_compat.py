"""FBGEMM's operators under their own names: against its vectors, compiled, and beside the real package."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from reference import same_bits

from hemibit import compat, rowwise

fbgemm = torch.ops.fbgemm
OUTPUTS = {0: torch.float32, 1: torch.float16, 5: torch.bfloat16}

# As fbgemm-gpu-cpu 1.6.0 prints them.
SCHEMAS = """\
FP8RowwiseQuantizedToFloat(Tensor input, bool forward, int output_dtype=0)
FloatOrHalfToFused8BitRowwiseQuantized(Tensor t)
FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate)
FloatToFP8RowwiseQuantized(Tensor t, bool forward)
FloatToFused8BitRowwiseQuantized(Tensor t)
FloatToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate)
FloatToHFP8Quantized(Tensor input, int ebits, int exponent_bias, float max_pos)
Fused8BitRowwiseQuantizedToBfloat16(Tensor input)
Fused8BitRowwiseQuantizedToFloat(Tensor input)
Fused8BitRowwiseQuantizedToFloatMixedDim(Tensor input, Tensor D_offsets, int output_dtype)
Fused8BitRowwiseQuantizedToFloatOrHalf(Tensor input, int output_dtype=0, bool scale_bias_last=True, \
bool quant_padding_float_type=True)
Fused8BitRowwiseQuantizedToHalf(Tensor input)
FusedNBitRowwiseQuantizedSBHalfToFloat(Tensor input, int bit_rate)
FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(Tensor input, int bit_rate, int output_dtype=0, \
bool scale_bias_last=True)
FusedNBitRowwiseQuantizedSBHalfToHalf(Tensor input, int bit_rate)
HFP8QuantizedToFloat(Tensor input, int ebits, int exponent_bias)
HalfToFused8BitRowwiseQuantized(Tensor t)
HalfToFusedNBitRowwiseQuantizedSBHalf(Tensor input, int bit_rate)""".splitlines()


@pytest.fixture(scope="module", autouse=True)
def _installed():
    if "fbgemm_gpu" in sys.modules:
        pytest.skip("the real fbgemm_gpu is loaded")
    assert compat.install_fbgemm_ops()
    assert compat.install_fbgemm_ops()


def quantizers(x, layout):
    sources = ["FloatOrHalf", "Half" if x.dtype == torch.float16 else "Float"]
    return [getattr(fbgemm, f"{source}To{layout}") for source in sources]


def expected_of(case, code):
    """FBGEMM's result, but for the infinities that it makes of finite values, which hemibit saturates."""
    y = case.get({0: "y_f32", 1: "y_f16", 5: "y_bf16"}[code], case["y_f32"].to(OUTPUTS[code]))
    return y.clamp(-torch.finfo(y.dtype).max, torch.finfo(y.dtype).max)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_schemas_and_shape_functions(schema, device):
    operator = getattr(fbgemm, schema.partition("(")[0]).default
    assert str(operator._schema) == f"fbgemm::{schema} -> Tensor"
    x = torch.randn(3, 16, device=device)
    values = {
        "D_offsets": torch.tensor([0, 24], dtype=torch.int32, device=device),
        **{"bit_rate": 8, "forward": True, "output_dtype": 1, "ebits": 4, "exponent_bias": 7, "max_pos": 2.0},
    }
    if not schema.startswith(("Float", "Half")):
        x = torch.randint(1, 64, (3, 24), dtype=torch.uint8, device=device)  # any four are a finite float
    rest = [values[argument.name] for argument in operator._schema.arguments if argument.name in values]
    torch.library.opcheck(operator, (x, *rest))


def test_8bit_rows(vectors, device):
    for case in vectors("rowwise_8bit").values():
        x, q = case["x"].to(device), case["q"].to(device)
        for quantize in quantizers(x, "Fused8BitRowwiseQuantized"):
            assert same_bits(quantize(x), q)
        for code, name in {0: "Float", 1: "Half", 5: "Bfloat16"}.items():
            expected, restore = expected_of(case, code), fbgemm.Fused8BitRowwiseQuantizedToFloatOrHalf
            assert same_bits(getattr(fbgemm, f"Fused8BitRowwiseQuantizedTo{name}")(q), expected)
            assert same_bits(restore(q, code), expected)
            assert same_bits(restore(input=q.roll(8, -1), output_dtype=code, scale_bias_last=False), expected)


def test_nbit_rows(vectors, device):
    for name, case in vectors("rowwise_nbit").items():
        x, q, bits = case["x"].to(device), case["q"].to(device), int(name[1])
        for quantize in quantizers(x, "FusedNBitRowwiseQuantizedSBHalf"):
            assert same_bits(quantize(x, bit_rate=bits), q)
        assert same_bits(fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(q, bits), expected_of(case, 0))
        assert same_bits(fbgemm.FusedNBitRowwiseQuantizedSBHalfToHalf(q, bits), expected_of(case, 1))
        for code in OUTPUTS:
            expected, restore = expected_of(case, code), fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf
            assert same_bits(restore(q, bits, code), expected)
            assert same_bits(restore(q.roll(4, -1), bits, code, False), expected)
            if bits == 8:
                y = fbgemm.Fused8BitRowwiseQuantizedToFloatOrHalf(q.roll(4, -1), code, False, False)
                assert same_bits(y, expected)


def test_mixed_rows(vectors, device):
    for case in vectors("mixed_dim").values():
        for code in OUTPUTS:
            y = fbgemm.Fused8BitRowwiseQuantizedToFloatMixedDim(
                case["q"].to(device), case["offsets"].to(device), code
            )
            assert same_bits(y, expected_of(case, code))


def test_fp8_rows(vectors, device):
    for name, case in vectors("rowwise_hfp8").items():
        forward = name.startswith("fwd")
        q = fbgemm.FloatToFP8RowwiseQuantized(case["x"].to(device), forward)
        assert same_bits(q, case["q"])
        for code in OUTPUTS:
            assert same_bits(fbgemm.FP8RowwiseQuantizedToFloat(q, forward, code), expected_of(case, code))


def test_hfp8(vectors, device):
    for case in vectors("hfp8").values():
        ebits, bias, max_pos = (case[name].item() for name in ("ebits", "bias", "max_pos"))
        q = fbgemm.FloatToHFP8Quantized(case["x"].to(device), ebits, bias, max_pos)
        assert same_bits(q, case["q"])
        assert same_bits(fbgemm.HFP8QuantizedToFloat(q, ebits, bias), case["table"][case["q"].long()])


def test_compiled(device):
    def round_trip(x):
        q = fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(x, 4)
        return fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(q, 4, output_dtype=5)

    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(5, 24), (9, 40)]:
        x = torch.randn(shape, device=device)
        assert same_bits(compiled(x), rowwise.dequantize(rowwise.quantize(x, 4), 4, torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("Fused8BitRowwiseQuantizedToFloatOrHalf", (2,), r"or 5 \(bfloat16\), got 2"),
        ("Fused8BitRowwiseQuantizedToFloatOrHalf", (0, True, False), "needs scale_bias_last=False"),
        ("FusedNBitRowwiseQuantizedSBHalfToFloat", (3,), "8, 4 or 2, got 3"),
        ("HFP8QuantizedToFloat", (8, 7), "1 <= ebits <= 7"),
    ],
)
def test_refusals(name, arguments, words):
    with pytest.raises(RuntimeError, match=words):
        getattr(fbgemm, name)(torch.zeros(2, 16, dtype=torch.uint8), *arguments)


@pytest.fixture
def other_package(tmp_path, monkeypatch):
    """Stands in for fbgemm_gpu, and defines one of its operators."""
    (tmp_path / "fbgemm_gpu.py").write_text(
        "import torch\n"
        "library = torch.library.Library('fbgemm', 'FRAGMENT')\n"
        "library.define('HalfToFused8BitRowwiseQuantized(Tensor t) -> Tensor')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.usefixtures("other_package")
def test_the_real_package_cannot_load_afterwards():
    assert importlib.util.find_spec("fbgemm_gpu") is not None
    with pytest.raises(ImportError, match="import it first"):
        importlib.import_module("fbgemm_gpu")
    assert "fbgemm_gpu" not in sys.modules


def test_the_real_package_is_left_alone(other_package):
    script = (
        "import fbgemm_gpu, torch; from hemibit import compat\n"
        "print(compat.install_fbgemm_ops(), hasattr(torch.ops.fbgemm, 'FloatToHFP8Quantized'))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=other_package, capture_output=True, text=True, check=True
    )
    assert result.stdout == "False False\n"
    assert "fbgemm_gpu is already loaded" in result.stderr
