"""Layers of integers, and of formats with scales for groups or blocks."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from reference import DTYPES, GROUPED, assert_product, code_values, random_layer, same_bits, uneven_weight

import hemibit as hb
from hemibit.nn.serialization import format_entry
from hemibit.recipes import as_recipe

FP8_ACTIVATIONS = ["int4-g128-a8", "mxfp4-a8", "fp8-block"]
EVERY = [*GROUPED, *FP8_ACTIVATIONS, "int4-g32-zp-scattered"]


def layer_of(w, recipe):
    dense = torch.nn.Linear(*w.shape[::-1], dtype=w.dtype, device=w.device)
    dense.weight.data = w
    return hb.Linear.from_float(dense, recipe).requires_grad_(False)


def scattered_layer(device="cpu"):
    """The layer, and the one with the same codes whose columns are in order."""
    ordered = layer_of(uneven_weight(37, 100).to(device), "int4-g32-zp")
    layer = hb.Linear(100, 37, device=device, recipe="int4-g32-zp-scattered").requires_grad_(False)
    order = torch.randperm(100, dtype=torch.int32)
    layer.load_state_dict(
        ordered.state_dict() | {"weight_order": order} | format_entry(layer.recipe, order.device)
    )
    return layer, ordered, order.to(device)


def nearest(values, x):
    return values[(x[..., None].double() - values).abs().argmin(-1)].float()


@pytest.mark.parametrize("name", [*EVERY, "int4-g128-a8-fast", "fp8-block-invariant", "int6-g2048-zp-f32"])
def test_a_name_gives_its_recipe_and_back(name):
    recipe = as_recipe(name.upper())
    assert recipe.name == name
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    for k in range(0, 300, 7):
        assert recipe.format.row_bytes(k) == torch.ops.hemibit.packed_bytes(recipe.format.id, 1, 1, k)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("int1", "2 to 8 bits"),
        ("int9-g32", "2 to 8 bits"),
        ("int4-g24", "multiple of 16"),
        ("int4-g0", "multiple of 16"),
        ("int4-scattered", "need a group_size"),
        ("mxfp5", "unknown recipe"),
        ("nvfp4-a8", "unknown recipe"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        as_recipe(name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("bits", "size"), [(2, 32), (3, 48), (4, 128), (7, 64), (8, 32), (4, None)])
def test_integers_follow_their_definition(device, bits, size, zero_points, dtype):
    w, top = uneven_weight(37, 203, dtype) * 64, 2**bits - 1
    expected = []
    for group in w.float().split(size or 203, 1):
        low, high = group.amin(1, keepdim=True).clamp(max=0), group.amax(1, keepdim=True).clamp(min=0)
        scale = (high / top - low / top if zero_points else high.maximum(-low) / (top / 2)).to(dtype).float()
        if size:
            scale = torch.ldexp(scale.frexp().mantissa.half().float(), scale.frexp().exponent)
        zero = (-low / scale).round().clamp(0, top) if zero_points else torch.tensor(2.0 ** (bits - 1))
        expected.append((group / scale).round().clamp(-zero, top - zero) * scale)
    weight = hb.quantize_weight(w.to(device), hb.Int(bits, size, zero_points))
    assert torch.equal(weight.dequantize(torch.float32).cpu(), torch.cat(expected, 1))


@pytest.mark.parametrize(("bits", "element"), [(4, (2, 1)), (6, (2, 3)), (8, (4, 3))])
def test_mx_takes_the_better_of_ocps_exponent_and_the_next(device, bits, element):
    values = code_values(*element)
    values = values[values.abs() <= 448]
    w = uneven_weight(37, 203)
    restored = hb.quantize_weight(w.to(device), hb.MX(bits)).dequantize().cpu()
    wins = 0
    for group, found in zip(w.split(32, 1), restored.split(32, 1), strict=True):
        scale = (
            2.0 ** (group.abs().amax(1, keepdim=True).log2().floor() - values.max().log2().floor()).float()
        )
        ocp, coarser = (nearest(values, group / each) * each for each in (scale, 2 * scale))
        is_better = (coarser - group).norm(dim=1, keepdim=True) < (ocp - group).norm(dim=1, keepdim=True)
        assert torch.equal(found, torch.where(is_better, coarser, ocp))
        wins += int(is_better.sum())
    assert 0 < wins < 37 * 7


def test_nvfp4_follows_its_definition(device):
    w = uneven_weight(37, 203)
    row_scale = 2.0 ** ((w.abs().amax(1, keepdim=True) / 6).log2().floor() - 7)
    expected = []
    for group in w.split(16, 1):
        scale = (group.abs().amax(1, keepdim=True) / 6 / row_scale).to(
            torch.float8_e4m3fn
        ).float() * row_scale
        expected.append(nearest(code_values(2, 1), group / scale) * scale)
    assert torch.equal(hb.quantize_weight(w.to(device), "nvfp4").dequantize().cpu(), torch.cat(expected, 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", [name for name in GROUPED if "block" not in name])
def test_zero_tiny_and_huge_rows_keep_their_accuracy(device, recipe, dtype):
    limits, row = torch.finfo(dtype), torch.randn(256).clamp(-4, 4) / 4
    w = torch.stack([row, row * 0, row * limits.max, row * max(limits.tiny * 64, 1e-30)]).to(dtype)
    restored = hb.quantize_weight(w.to(device), recipe).dequantize().cpu().double()
    errors = (restored - w.double()).norm(dim=1) / w.double().norm(dim=1)
    assert not restored[1].any()
    assert errors[2:].max() < 1.5 * errors[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", GROUPED)
def test_the_product_is_that_of_the_dequantized_weight(device, recipe, dtype):
    for n, k in (130, 300), (64, 128), (3, 17):
        layer = layer_of(uneven_weight(n, k, dtype).to(device), recipe)
        x = torch.randn(70, k, dtype=dtype, device=device)
        for m in 1, 2, 70:
            assert_product(layer(x[:m]), x[:m], layer)
        if device == "cpu":
            assert layer.kernel_for(1) != "cpu_general"
            assert same_bits(layer(x[:1]), layer(x)[:1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", FP8_ACTIVATIONS)
def test_fp8_activations_have_a_scale_for_each_token_or_each_128_columns(device, recipe, dtype):
    layer = layer_of(uneven_weight(130, 300, dtype).to(device), recipe)
    x = uneven_weight(9, 300, dtype).to(device) * 256
    runs = x.split(128 if recipe == "fp8-block" else 300, 1)
    rounded = torch.cat([hb.fp8.dequantize(*hb.fp8.quantize(run), torch.float32) for run in runs], 1)
    expected = F.linear(rounded.double(), layer.dequantize(torch.float32).double(), layer.bias.double())
    for m in 1, 9:
        torch.testing.assert_close(layer(x[:m]), expected[:m].to(dtype))


@pytest.mark.parametrize("recipe", EVERY)
def test_a_layer_is_stored_moved_compiled_and_differentiated(device, recipe):
    layer = layer_of(uneven_weight(37, 100, torch.bfloat16), recipe).to(device)
    loaded = hb.Linear(100, 37, device=device, dtype=torch.bfloat16, recipe=recipe)
    assert not loaded.dequantize().any()
    loaded.load_state_dict(layer.state_dict())
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    there_and_back = copy.deepcopy(layer).cpu().float().to(device, torch.bfloat16)
    x = torch.randn(3, 100, device=device, dtype=torch.bfloat16, requires_grad=True)
    for same in loaded, compiled, there_and_back, pickle.loads(pickle.dumps(layer)):
        assert same_bits(same(x), layer(x))
    (gradient,) = torch.autograd.grad(layer(x), x, upstream := torch.randn_like(layer(x)))
    torch.testing.assert_close(gradient, upstream @ layer.dequantize())


@pytest.mark.parametrize("recipe", EVERY)
@pytest.mark.parametrize(("n", "k"), [(0, 32), (5, 0), (1, 1)])
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_empty_and_tiny_layers(device, recipe, n, k):
    layer = random_layer(n, k, recipe, device, torch.float32)
    loaded = hb.Linear(k, n, device=device, recipe=recipe)
    loaded.load_state_dict(layer.state_dict())
    x = torch.ones(2, k, device=device)
    torch.testing.assert_close(loaded(x), F.linear(x, layer.dequantize(), layer.bias))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("recipe", GROUPED)
def test_both_devices_give_the_same_bytes(recipe, dtype):
    w = uneven_weight(130, 300, dtype)
    on_cpu, on_gpu = (hb.quantize_weight(w.to(device), recipe).portable() for device in ("cpu", "cuda"))
    assert all(same_bits(*pair) for pair in zip(on_cpu, on_gpu, strict=True))


@pytest.mark.parametrize(
    ("recipe", "bits"),
    [("int4-g128", 4.125), ("int4-g32-zp", 4.625), ("mxfp4", 4.25), ("nvfp4", 4.5), ("fp8-block", 8)],
)
def test_memory_is_the_codes_and_scales(device, recipe, bits):
    layer = hb.Linear(4096, 256, bias=False, device=device, recipe=recipe)
    for size in layer.weight.nbytes, sum(each.nbytes for each in layer.state_dict().values()):
        assert 1 <= size / (4096 * 256 * bits / 8) < 1.005


def test_scattered_groups_stand_for_the_columns_that_their_order_names(device):
    layer, ordered, order = scattered_layer(device)
    assert torch.equal(layer.dequantize()[:, order], ordered.dequantize())
    x = torch.randn(3, 100, device=device, requires_grad=True)
    for same in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"), copy.deepcopy(layer):
        assert_product(same(x), x, layer)
    torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x)[0][0], layer.dequantize().sum(0))
    with pytest.raises(RuntimeError, match=r"x must have shape \[..., 100\]"):
        layer(torch.ones(3, 101, device=device))


def test_writing_one_row_rounds_no_other_again():
    for layer in scattered_layer()[0], layer_of(uneven_weight(37, 100), "nvfp4"):
        expected = layer.dequantize()
        layer.weight[5] = expected[5] = 0
        assert torch.equal(layer.dequantize(), expected)


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("int4-g32", lambda state: state.pop("weight_group_scale"), "there is no weight_group_scale"),
        ("int4-g32", lambda state: state["weight_group_scale"].fill_(torch.inf), "must be finite"),
        ("mxfp4", lambda state: state["weight_group_scale"].fill_(255), "must be finite"),
        ("int4-g32", lambda s: s.update(weight_group_scale=torch.ones(8, 2)), "must be torch.float16"),
        ("int4-g32-zp", lambda s: s.update(weight_zero_point=s["weight"]), "weight_zero_point must be"),
        ("int4-g32-scattered", lambda state: state["weight_order"].zero_(), "each column once"),
        ("int4-g32", lambda s: s.update(random_layer(8, 64, "int4-g48").state_dict()), "in groups of 48"),
        ("e2m1", lambda s: s.update(random_layer(8, 64, "nvfp4").state_dict()), "in groups of 16"),
        ("fp8", lambda s: s.update(random_layer(8, 64, "fp8-block").state_dict()), "in blocks of 128"),
        ("int4-g32", lambda s: s.update(random_layer(8, 64, "int4-g32-scattered").state_dict()), "scattered"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(recipe, change, message):
    layer, state = random_layer(8, 64, recipe), random_layer(8, 64, recipe).state_dict()
    before = layer.dequantize()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.dequantize(), before)


def test_a_weight_is_built_from_its_stored_tensors():
    layer = scattered_layer()[0]
    parts = {key.removeprefix("weight_"): tensor for key, tensor in layer.state_dict().items()}
    more = {key: parts[key] for key in ("group_scale", "zero_point", "order")}
    weight = hb.weight_from_codes(parts["weight"], parts["scale"], layer.recipe, 100, torch.float32, **more)
    assert torch.equal(weight, layer.weight)
    with pytest.raises(TypeError, match=r"takes exactly these: scale, group_scale$"):
        hb.weight_from_codes(parts["weight"], parts["scale"], "int4-g32", 100, **more)
