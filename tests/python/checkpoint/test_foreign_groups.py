"""Checkpoints of integers, MX, NVFP4 and block FP8 that other tools write and read."""

import json
import shutil

import pytest
import torch
from language_models import edit_json, edit_tensors, load, make
from reference_checkpoints import FOLDER, RECIPES, digest, digests
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

import hemibit as hb
from hemibit.measure import shapes

UP = "model.layers.0.mlp.up_proj"
EXPORT = ("--format", "compressed-tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*quantizes activations")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def copied(name, tmp_path):
    return shutil.copytree(FOLDER / name, tmp_path / name)


def blank(folder):
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    return shapes.random_model(config, config.dtype, torch.device("cpu"))


def filled(folder):
    hb.load_(model := blank(folder), folder)
    return model


def layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, hb.Linear)}


def assert_holds(model, name):
    assert {layer.recipe.name for layer in layers(model).values()} == {RECIPES[name]}
    assert {key: digest(layer.dequantize()) for key, layer in layers(model).items()} == digests(name)


def edit_settings(folder, change):
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


def weights_of(settings):
    return settings["config_groups"]["group_0"]["weights"]


def their_weights(folder):
    config = CompressedTensorsConfig(run_compressed=False)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config).state_dict()


def test_every_folder_is_listed():
    assert {path.name for path in FOLDER.iterdir() if path.is_dir()} == RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_the_weights_are_the_writing_tools_bit_for_bit(run_json, out, name):
    assert_holds(filled(FOLDER / name), name)
    report = run_json("convert", FOLDER / name, out)
    assert {layer["error"] for layer in report["converted"]} == {0}
    for layer in report["converted"]:  # each row gains at most a scale, and the layer its format
        assert layer["bytes_after"] <= layer["bytes_before"] + 4 * layer["shape"][0] + 16
    assert not list(out.glob("*quant*.json"))
    assert_holds(model := load(out), name)

    # The reference multiplies by the weights as the model's dtype holds them, and leaves activations alone.
    expected = load_file(FOLDER / name / "expected.safetensors")
    found = load(out, dtype=torch.float32)(expected["input_ids"]).logits
    hb.dequantize_(model)
    torch.testing.assert_close(
        model.float()(expected["input_ids"]).logits, expected["logits"], rtol=1e-4, atol=1e-4
    )
    allowed = 0.1 if RECIPES[name].endswith(("-a8", "block")) else 0.01
    assert (found - expected["logits"]).norm() < allowed * expected["logits"].norm()


@pytest.mark.parametrize("name", ["gptq-v2", "ct-int4-zp"])
def test_scales_keep_their_bits_in_a_model_of_another_dtype(run_json, out, name):
    run_json("convert", FOLDER / name, out)
    exact = filled(FOLDER / name).get_submodule(UP).dequantize(torch.float32)
    for dtype in torch.float16, torch.bfloat16:
        assert torch.equal(load(out, dtype=dtype).get_submodule(UP).dequantize(torch.float32), exact)


@pytest.mark.parametrize("name", ["ct-w8a8-int8", "ct-nvfp4", "modelopt-nvfp4"])
def test_activations_that_stay_unquantized_are_mentioned(name):
    with pytest.warns(UserWarning, match="quantizes activations to (8-bit ints|4-bit floats)"):
        filled(FOLDER / name)


@pytest.mark.parametrize("name", ["gptq-v2", "modelopt-nvfp4"])
def test_settings_may_lie_in_the_side_file_alone(run_json, tmp_path, out, name):
    source = copied(name, tmp_path)
    edit_json(source / "config.json", lambda config: config.pop("quantization_config"))
    run_json("convert", source, out)
    assert_holds(load(out), name)


def test_an_old_gptq_file_has_biases_that_the_model_lacks_and_no_group_index(run_json, tmp_path, out):
    def change(tensors):
        tensors[f"{UP}.bias"] = torch.zeros(256, dtype=torch.float16)
        del tensors[f"{UP}.g_idx"]

    edit_tensors((source := copied("gptq-v1", tmp_path)) / "model.safetensors", change)
    assert_holds(filled(source), "gptq-v1")
    run_json("convert", source, out)
    assert_holds(filled(out), "gptq-v1")


def test_scales_of_the_cache_are_left_out_with_a_warning(run_json, tmp_path, out):
    key = "model.layers.0.self_attn.k_proj.k_scale"
    edit_tensors(
        (source := copied("ct-mxfp4", tmp_path)) / "model.safetensors",
        lambda t: t.update({key: torch.ones(())}),
    )
    with pytest.warns(UserWarning, match="key-value cache"):
        assert_holds(filled(source), "ct-mxfp4")


def test_float32_scales_keep_all_their_bits(tmp_path):
    def change(tensors):
        tensors[f"{UP}.weight_scale"] = tensors[f"{UP}.weight_scale"].float() * (1 + 2**-15)

    edit_tensors((source := copied("ct-int4-zp", tmp_path)) / "model.safetensors", change)
    before, after = (filled(each).get_submodule(UP) for each in (FOLDER / "ct-int4-zp", source))
    assert after.recipe.name == "int4-g32-zp-f32"
    assert torch.equal(after.dequantize(torch.float32), before.dequantize(torch.float32) * (1 + 2**-15))


def test_layers_may_differ_in_their_schemes(tmp_path):
    source, donor = copied("ct-int4-g128", tmp_path), FOLDER / "ct-int4-zp"
    theirs = {key: t for key, t in load_file(donor / "model.safetensors").items() if key.startswith(UP)}
    group = json.loads((donor / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(theirs))
    edit_settings(source, lambda q: q["config_groups"].update(group_1=group | {"targets": ["re:.*up_proj$"]}))
    found = {key: digest(layer.dequantize()) for key, layer in layers(filled(source)).items()}
    assert found == digests("ct-int4-g128") | {UP: digests("ct-int4-zp")[UP]}


def test_gptq_may_give_a_layer_settings_of_its_own(tmp_path):
    source, donor = copied("gptq-v1", tmp_path), FOLDER / "gptq-v1-desc-act"
    theirs = {key: t for key, t in load_file(donor / "model.safetensors").items() if key.startswith(UP)}
    edit_tensors(source / "model.safetensors", lambda tensors: tensors.update(theirs))
    own = {"group_size": 32, "sym": False, "desc_act": True}
    edit_settings(source, lambda q: q.update(dynamic={"+:.*up_proj": own}))
    assert digest(filled(source).get_submodule(UP).dequantize()) == digests("gptq-v1-desc-act")[UP]


def test_another_recipe_needs_consent_unless_only_its_activations_differ(run_json, refusal, tmp_path, out):
    assert "--requantize" in refusal("convert", FOLDER / "gptq-v1", out, "--recipe", "int4-g64")
    assert "--requantize" in refusal("convert", FOLDER / "gptq-v1-desc-act", out, "--recipe", "int4-g32-zp")
    run_json("convert", FOLDER / "gptq-v1", out, "--recipe", "int4-g128-a8")
    assert digest(load(out).get_submodule(UP).dequantize()) == digests("gptq-v1")[UP]
    run_json("convert", FOLDER / "fp8-block", tmp_path / "rows", "--recipe", "fp8", "--requantize")
    expected = hb.quantize_weight(
        filled(FOLDER / "fp8-block").get_submodule(UP).dequantize(torch.float32), "fp8"
    )
    assert torch.equal(load(tmp_path / "rows").get_submodule(UP).dequantize(torch.float32), expected)


def shorten(key):
    return lambda tensors: tensors.update({f"{UP}.{key}": tensors[f"{UP}.{key}"][:-1].clone()})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ct-int4-zp", lambda t: t.pop(f"{UP}.weight_zero_point"), f"lacks {UP}.weight_zero_point"),
        ("ct-int4-zp", shorten("weight_zero_point"), f"{UP}.weight_zero_point must be [32, 4]"),
        ("ct-int4-zp", shorten("weight_scale"), f"{UP}.weight_scale must be [256, 4]"),
        ("ct-int4-zp", lambda t: t[f"{UP}.weight_shape"].sub_(8), f"{UP}.weight_packed must be"),
        ("ct-int4-zp", lambda t: t[f"{UP}.weight_scale"][3].fill_(torch.nan), "weight_scale must be finite"),
        ("ct-int4-g128", lambda t: t.update({f"{UP}.weight_g_idx": torch.zeros(128).int()}), "weight_g_idx"),
        ("ct-int4-actorder-group", lambda t: t.pop(f"{UP}.weight_g_idx"), f"lacks {UP}.weight_g_idx"),
        ("ct-int4-actorder-group", lambda t: t[f"{UP}.weight_g_idx"].zero_(), "each group 64 columns"),
        ("ct-w4afp8", lambda t: t[f"{UP}.weight"][0].fill_(-9), "integers from -8 to 7"),
        ("ct-mxfp4", lambda t: t[f"{UP}.weight_scale"][0].fill_(255), "must be finite"),
        ("ct-nvfp4", lambda t: t[f"{UP}.weight_global_scale"].zero_(), "weight_global_scale"),
        ("modelopt-nvfp4", lambda t: t.pop(f"{UP}.weight_scale_2"), f"lacks {UP}.weight_scale_2"),
        ("modelopt-nvfp4", lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(128)}), "pre_quant_scale"),
        ("gptq-v1", lambda t: t[f"{UP}.qzeros"].zero_(), "say symmetric"),
        ("gptq-v2", lambda t: t.update({f"{UP}.g_idx": t[f"{UP}.g_idx"].flip(0)}), "g_idx scatters"),
        ("gptq-v2", shorten("g_idx"), "weight must be [256, 128]"),
        ("gptq-v2", lambda t: t.pop(f"{UP}.scales"), f"lacks {UP}.scales"),
        ("awq-gemm", shorten("qzeros"), f"{UP}.qzeros must be [2, 32]"),
        ("fp8-block", shorten("weight_scale_inv"), f"{UP}.weight_scale_inv must be [2, 1]"),
    ],
)
def test_damaged_tensors_are_refused_before_anything_changes(refusal, tmp_path, out, name, change, message):
    edit_tensors((source := copied(name, tmp_path)) / "model.safetensors", change)
    model = blank(source)
    with pytest.raises(ValueError, match=UP) as caught:
        hb.load_(model, source)
    assert message in str(caught.value)
    assert not layers(model)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq-gemm", lambda q: q.update(version="gemv"), "version"),
        ("awq-gemm", lambda q: q.update(bits=3), "bits"),
        ("gptq-v1", lambda q: q.update(checkpoint_format="marlin"), "checkpoint_format"),
        ("gptq-v1", lambda q: q.update(rotation="hadamard"), "rotation"),
        ("gptq-v1", lambda q: q.update(group_size=24), "multiple of 16"),
        ("gptq-v1", lambda q: q.update(dynamic={"(": {}}), "malformed"),
        ("modelopt-nvfp4", lambda q: q.update(quant_algo="W4A8_AWQ"), "quant_algo"),
        ("fp8-block", lambda q: q.update(fmt="e5m2"), "fmt"),
        ("ct-int4-zp", lambda q: weights_of(q).update(strategy="attn_head"), "strategy"),
        ("ct-int4-zp", lambda q: weights_of(q).update(sub_block_structure=[1, 8]), "sub_block_structure"),
        ("ct-int4-zp", lambda q: q["config_groups"]["group_0"].update(format="marlin-24"), "marlin-24"),
        ("ct-mxfp4", lambda q: weights_of(q).update(group_size=64), "group_size = 64"),
    ],
)
def test_unknown_settings_are_refused_by_name(refusal, tmp_path, out, name, change, message):
    edit_settings(source := copied(name, tmp_path), change)
    assert message in refusal("convert", source, out)
    assert not out.exists()


@pytest.mark.parametrize(
    "recipe",
    [
        *("int4-g128", "int4-g32-zp", "int4-g128-a8", "int8", "int8-g64-zp"),
        *("mxfp4", "mxfp4-a8", "mxfp6", "mxfp8", "nvfp4", "fp8-block"),
    ],
)
def test_compressed_tensors_reads_what_we_write_and_so_do_we(needs, run_json, tmp_path, out, recipe):
    needs("compressed_tensors")
    model = make(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.weight.data *= 5
    model.save_pretrained(tmp_path / "dense")
    run_json("convert", tmp_path / "dense", out, *EXPORT, "--recipe", recipe)
    hb.quantize_(model, recipe)
    theirs, again = their_weights(out), filled(out)
    assert len(layers(model)) == 7
    for name, layer in layers(model).items():
        assert torch.equal(theirs[f"{name}.weight"], layer.dequantize()), name
        assert torch.equal(again.get_submodule(name).weight, layer.weight), name
        assert again.get_submodule(name).recipe == layer.recipe


@pytest.mark.parametrize("name", ["awq-gemm", "gptq-v1", "ct-nvfp4", "modelopt-nvfp4", "fp8-block-ragged"])
def test_one_tools_checkpoint_is_exported_without_rounding(needs, run_json, out, name):
    needs("compressed_tensors")
    run_json("convert", FOLDER / name, out, *EXPORT)
    assert_holds(filled(out), name)
    assert digest(their_weights(out)[f"{UP}.weight"].to(blank(out).dtype)) == digests(name)[UP]


def test_layers_that_engines_merge_share_nvfp4s_global_scale(run_json, tmp_path, out):
    model = make(num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.weight.data *= 5
    model.save_pretrained(tmp_path / "dense")
    run_json("convert", tmp_path / "dense", out, *EXPORT, "--recipe", "nvfp4")
    tensors = load_file(out / "model.safetensors")
    q, k, v, o = (tensors[f"model.layers.0.self_attn.{each}_proj.weight_global_scale"] for each in "qkvo")
    assert q == k == v < o


def test_what_compressed_tensors_cannot_hold_is_refused(refusal, tmp_path, out):
    make().save_pretrained(tmp_path / "dense")
    assert "int4 or int8" in refusal("convert", tmp_path / "dense", out, *EXPORT, "--recipe", "int3-g32")
    assert "whole groups of 64" in refusal(
        "convert", tmp_path / "dense", out, *EXPORT, "--recipe", "int4-g64"
    )
    assert "scattered" in refusal("convert", FOLDER / "gptq-v1-desc-act", out, *EXPORT)


@pytest.mark.parametrize("recipe", ["int4-g32-zp", "int8", "mxfp4", "mxfp8", "nvfp4", "fp8-block"])
def test_every_way_of_converting_gives_the_same_layers(run_json, tmp_path, out, recipe):
    (model := make(num_hidden_layers=1)).save_pretrained(tmp_path / "dense")
    run_json("convert", tmp_path / "dense", out, "--recipe", recipe)
    hb.quantize_(model, recipe)
    model.save_pretrained(tmp_path / "saved")
    hb.save(model, tmp_path / "one.safetensors")
    hb.load_(from_file := make(num_hidden_layers=1), tmp_path / "one.safetensors")
    while_loading = load(tmp_path / "dense", quantization_config=hb.HemibitConfig(recipe))
    for other in load(out), load(tmp_path / "saved"), from_file, while_loading:
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
