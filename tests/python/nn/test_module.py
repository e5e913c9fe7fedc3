"""A quantized layer as an ordinary module: moving, copying, saving, gradients, autocast and compiling."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from reference import DTYPES, HALVES, assert_product, random_layer, same_bits
from safetensors.torch import load_file, save_file
from torch import nn

import hemibit as hb

FIXTURES = Path(__file__).parents[1] / "fixtures"


def tokens(layer, m=3):
    return torch.randn(m, layer.in_features, device=layer.weight.device, dtype=layer.dtype)


def same_weight(a, b):
    return same_bits(a.weight.rows(), b.weight.rows()) and same_bits(a.weight.scale, b.weight.scale)


@pytest.mark.parametrize("recipe", ["fp6", "fp8-a16", "e3m3"])
def test_moves_never_cast_codes_or_scales(device, recipe):
    original = random_layer(70, 100, recipe, dtype=torch.float32)
    layer = copy.deepcopy(original)
    for move in (
        lambda: layer.to(device),
        layer.half,
        lambda: layer.to(torch.bfloat16),
        lambda: layer.type(torch.float16),
        lambda: nn.Sequential(layer).to("cpu", torch.float32)[0],
    ):
        assert move() is layer
        assert same_weight(layer, original)
        assert layer.dequantize().dtype == layer.bias.dtype == layer.dtype
        x = tokens(layer)
        assert_product(layer(x), x, layer)


def test_a_refused_move_changes_nothing():
    layer = random_layer(8, 8)
    x = tokens(layer)
    before = layer(x)
    with pytest.raises(TypeError, match="float64"):
        layer.double()
    assert same_bits(layer(x), before)


def test_share_memory():
    layer = random_layer(8, 8).share_memory()
    assert all(p.is_shared() for p in layer.parameters())


def test_copies_are_independent(device):
    layer = random_layer(70, 100, device=device)
    x = tokens(layer)
    expected = layer(x)
    stream = io.BytesIO()
    torch.save(layer, stream)
    clone = copy.deepcopy(layer)
    layer.reset_parameters()
    assert same_bits(clone(x), expected)
    assert same_bits(torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(x), expected)
    on_cpu = torch.load(io.BytesIO(stream.getvalue()), "cpu", weights_only=False)
    assert_product(on_cpu(x.cpu()), x.cpu(), on_cpu)
    assert same_weight(on_cpu, clone)


@pytest.mark.parametrize("recipe", ["fp6", "e2m1", "fp8-a16", "e3m3"])
def test_state_dict_loads_in_place_on_any_device_and_dtype(device, recipe):
    source = random_layer(70, 101, recipe, device)
    state = source.state_dict()
    assert set(state) == {"weight", "weight_scale", "weight_format", "bias"}
    for target_device, dtype in ((device, torch.bfloat16), (device, torch.float16), ("cpu", torch.float32)):
        target = hb.Linear(101, 70, device=target_device, dtype=dtype, recipe=recipe)
        addresses = [t.data_ptr() for t in (*target.weight.memory(), target.bias)]
        target.load_state_dict(state)
        assert [t.data_ptr() for t in (*target.weight.memory(), target.bias)] == addresses
        assert same_weight(target, source)
        assert torch.equal(target.bias, source.bias.to(target.bias))


def test_files_open_in_a_new_process(tmp_path):
    layer = random_layer(256, 256)
    x = tokens(layer)
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    save_file(layer.state_dict(), tmp_path / "layer.safetensors")
    torch.save((x, layer(x)), tmp_path / "xy.pt")
    program = """
import torch, safetensors.torch
states = [torch.load("layer.pt", weights_only=True), safetensors.torch.load_file("layer.safetensors")]
import hemibit as hb
x, y = torch.load("xy.pt")
for state in states:
    layer = hb.Linear(256, 256, dtype=torch.bfloat16)
    layer.load_state_dict(state)
    assert torch.equal(layer(x), y)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False).returncode == 0


def test_files_of_format_version_1_still_open(device):
    stored = load_file(FIXTURES / "state_v1.safetensors")
    pickled = torch.load(FIXTURES / "modules_v1.pt", device, weights_only=False)
    layers = nn.ModuleDict({r: hb.Linear(21, 5, device=device, recipe=r) for r in ("fp6", "e2m2", "fp8-a16")})
    expected = {recipe: stored.pop(f"{recipe}.dequantized") for recipe in layers}
    layers.load_state_dict(stored)
    for recipe, layer in layers.items():
        assert same_bits(layer.dequantize(), expected[recipe])
        assert same_bits(pickled[recipe].dequantize(), expected[recipe])


def test_pickled_blocks_and_weights_of_format_version_1_still_open():
    stored = torch.load(FIXTURES / "blocks_v1.pt", weights_only=False)
    with torch.no_grad():
        for name, module in stored["modules"].items():
            for same in (module, copy.deepcopy(module)):
                torch.testing.assert_close(same(stored["x"]), stored["y"][name])
    for kind in ("table", "weight"):
        assert same_bits(stored[kind].clone(), stored[f"{kind} values"])
    assert stored["report"].fused == (("0", "2"),)
    assert stored["config"].recipe == hb.FP8()


@pytest.mark.parametrize("assign", [False, True])
def test_building_on_the_meta_device(device, assign):
    source = nn.Sequential(random_layer(70, 100, device=device))
    model = nn.Sequential(nn.Linear(100, 70, device="meta", dtype=torch.bfloat16))
    hb.quantize_(model, "fp6")
    assert model(tokens(model[0])).shape == (3, 70)
    with pytest.raises(NotImplementedError, match="meta"):
        model.to(device)
    (model if assign else model.to_empty(device=device)).load_state_dict(source.state_dict(), assign=assign)
    x = tokens(source[0])
    assert same_bits(model(x), source(x))


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale_shape", [(64,), (64, 1)])
def test_plain_fp8_tensors_load(scale_dtype, scale_shape):
    codes = torch.randn(64, 256).to(torch.float8_e4m3fn)
    scale = torch.rand(scale_shape).to(scale_dtype)
    layer = hb.Linear(256, 64, bias=False, recipe="fp8-a16")
    layer.load_state_dict({"weight": codes, "weight_scale": scale})
    assert torch.equal(layer.dequantize(), codes.float() * scale.float().view(64, 1))
    codes.view(torch.uint8)[3, 3] = 0xFF
    with pytest.raises(RuntimeError, match="holds NaN"):
        layer.load_state_dict({"weight": codes, "weight_scale": scale})


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda s: s.pop("weight_scale"), "no weight_scale"),
        (lambda s: s.pop("weight_format"), "no weight_format"),
        (lambda s: s.update(weight_scale=s["weight_scale"][:63]), r"\[64\] or \[64, 1\] floats, got.*\[63\]"),
        (lambda s: s["weight_scale"].fill_(torch.nan), "finite"),
        (lambda s: s.update(weight=s["weight"][:, 1:]), r"\[64, 24\], got torch.uint8 \[64, 23\]"),
        (lambda s: s.update(weight=s["weight"].half()), "got torch.float16"),
        (lambda s: s.update(bias=s["bias"][:5]), "size mismatch for bias"),
        (lambda s: s.update(random_layer(64, 32, "e2m3").state_dict()), "fp6, but the stored weight is e2m3"),
        (lambda s: s["weight_format"][:1].fill_(2), "later version"),
        (lambda s: s.clear() or s.update(nn.Linear(32, 64).state_dict()), "dense checkpoint"),
    ],
)
def test_a_bad_state_dict_is_refused_whole(spoil, words, strict):
    layer = random_layer(64, 32)
    x = tokens(layer)
    before = layer(x)
    state = random_layer(64, 32).state_dict()
    spoil(state)
    with pytest.raises(RuntimeError, match=words):
        layer.load_state_dict(state, strict=strict)
    assert same_bits(layer(x), before)


def test_missing_and_unexpected_keys_are_reported():
    result = random_layer(8, 8).load_state_dict({"other": torch.ones(1)}, strict=False)
    assert set(result.missing_keys) == {"weight", "weight_scale", "weight_format", "bias"}
    assert result.unexpected_keys == ["other"]


def test_shards_of_a_state_dict_are_layers():
    layer = random_layer(512, 512, bias=False)
    state = layer.state_dict()
    by_rows, by_columns = (hb.Linear(k, n, False, dtype=layer.dtype) for n, k in ((64, 512), (512, 64)))
    for i in range(8):
        by_rows.load_state_dict(state | {key: state[key].chunk(8)[i] for key in ("weight", "weight_scale")})
        by_columns.load_state_dict(state | {"weight": state["weight"].chunk(8, 1)[i]})
        assert same_bits(by_rows.dequantize(), layer.dequantize().chunk(8)[i])
        assert same_bits(by_columns.dequantize(), layer.dequantize().chunk(8, 1)[i])


@pytest.mark.parametrize("shape", [(100,), (2, 3, 100)])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients(device, shape, compiled):
    layer = random_layer(70, 100, device=device, dtype=torch.float32)
    layer.bias.requires_grad_()
    x = torch.randn(shape, device=device, requires_grad=True)
    y = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    upstream = torch.randn_like(y)
    expected = torch.autograd.grad(F.linear(x, layer.dequantize(), layer.bias), (x, layer.bias), upstream)
    torch.testing.assert_close(torch.autograd.grad(y, (x, layer.bias), upstream), expected)


def test_forward_derivatives_are_refused():
    layer = random_layer(8, 8, dtype=torch.float32)
    x = tokens(layer)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))


def test_converting_under_inference_mode():
    layer = nn.Linear(32, 16)
    with torch.inference_mode():
        hb.quantize_(layer, "fp6")
    layer.load_state_dict(random_layer(16, 32).state_dict())
    x = tokens(layer).requires_grad_()
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize().sum(0).expand_as(x))


def test_grad_modes(device):
    layer = hb.Linear.from_float(nn.Linear(32, 16, device=device), "fp6")
    x = tokens(layer)
    expected = layer(x)
    assert expected.requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert same_bits(layer(x), expected)
            assert not layer(x).requires_grad


@pytest.mark.parametrize("cast", HALVES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_autocast(backend, dtype, cast):
    layer = random_layer(70, 100, device=backend, dtype=dtype)
    for m in (3, 100):
        x = tokens(layer, m)
        with torch.autocast(backend, cast):
            y = layer(x)
        assert_product(y, x.to(cast), copy.deepcopy(layer).to(cast))


def test_torch_compile(device):
    layer = random_layer(70, 100, device=device)
    weight = hb.quantize_weight(torch.randn(30, 70, device=device, dtype=layer.dtype), "e2m1")

    def model(x):
        return F.linear(layer(x).relu(), weight)

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for m in (2, 9, 130):
        x = tokens(layer, m)
        assert same_bits(compiled(x), model(x))
