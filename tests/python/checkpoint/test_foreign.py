"""Other tools' checkpoints, in both directions."""

import json
import re

import architectures
import pytest
import torch
from language_models import edit_json, edit_tensors, load, logits, make
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import hemibit as hb

UP = "model.layers.1.mlp.up_proj"
EXPORT = ("--format", "compressed-tensors")
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def dense(tmp_path):
    make(dtype=torch.float32).save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def exported(run_json, dense):
    run_json("convert", dense, dense.parent / "exported", *EXPORT)
    return dense.parent / "exported"


def layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, hb.Linear)}


def read_with_their_package(path):
    return AutoModelForCausalLM.from_pretrained(
        path, quantization_config=CompressedTensorsConfig(run_compressed=False)
    )


def assert_same_model(ours, theirs):
    assert len(layers(ours)) == 14
    for name, layer in layers(ours).items():
        assert torch.equal(layer.dequantize(), theirs.get_submodule(name).weight), name
    assert (logits(ours) - logits(theirs)).norm() < 0.01 * logits(ours).norm()


def test_compressed_tensors_reads_what_we_write(needs, exported, dense):
    preset = needs("compressed_tensors.quantization").preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    theirs = read_with_their_package(exported)
    assert_same_model(load(dense, quantization_config=hb.HemibitConfig("fp8")), theirs)
    scheme = theirs.get_submodule(UP).quantization_scheme
    assert (scheme.weights, scheme.input_activations) == (preset.weights, preset.input_activations)
    assert not hasattr(theirs.lm_head, "quantization_scheme")


def write_with_their_package(needs, preset, path):
    quantization = needs("compressed_tensors.quantization")
    model = make(dtype=torch.float32, hidden_size=256, intermediate_size=384)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            down, across = layer.weight_scale.shape
            blocks = layer.weight.unflatten(0, (down, -1)).unflatten(2, (across, -1))
            layer.weight_scale.data = blocks.abs().amax((1, 3)).detach() / 448
    compressor = needs("compressed_tensors").ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)


def test_we_read_what_compressed_tensors_writes(needs, run_json, tmp_path, out):
    write_with_their_package(needs, "FP8_DYNAMIC", tmp_path / "theirs")
    assert {layer["error"] for layer in run_json("convert", tmp_path / "theirs", out)["converted"]} == {0}
    filled = make(dtype=torch.float32, hidden_size=256, intermediate_size=384)
    hb.load_(filled, tmp_path / "theirs")
    for ours in (load(out), filled):
        assert {layer.recipe.name for layer in layers(ours).values()} == {"fp8"}
        assert_same_model(ours, read_with_their_package(tmp_path / "theirs"))


def test_we_read_the_blocks_that_compressed_tensors_writes(needs, run_json, tmp_path, out):
    write_with_their_package(needs, "FP8_BLOCK", tmp_path / "theirs")
    run_json("convert", tmp_path / "theirs", out)
    expected = read_with_their_package(tmp_path / "theirs").get_submodule(UP).weight
    assert torch.equal(load(out).get_submodule(UP).dequantize(), expected)


@pytest.mark.parametrize("recipe", ["fp8", "fp8-a16"])
def test_there_and_back_changes_no_byte(run_json, dense, tmp_path, recipe):
    run_json("convert", dense, tmp_path / "a", "--recipe", recipe)
    run_json("convert", tmp_path / "a", tmp_path / "b", *EXPORT)
    run_json("convert", tmp_path / "b", tmp_path / "c")
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "c/model.safetensors").read_bytes()


def test_generate_runs_an_exported_folder(run_json, exported, dense, folder):
    for path in folder.glob("tokenizer*"):
        (exported / path.name).write_bytes(path.read_bytes())
        (dense / path.name).write_bytes(path.read_bytes())
    options = ("abc", "--max-new-tokens", 8, "--device", "cpu")
    expected = run_json("generate", dense, *options, "--recipe", "fp8")
    result = run_json("generate", exported, *options)
    assert (result["recipes"], result["text"]) == ("fp8", expected["text"])


def test_what_compressed_tensors_cannot_hold_is_refused(refusal, dense, folder, out):
    assert "fp8 or fp8-a16" in refusal("convert", dense, out, *EXPORT, "--recipe", "fp6")
    assert "Conv1D" in refusal("convert", folder, out, *EXPORT)


def test_fixed_activation_scales_are_not_dropped_in_silence(exported):
    scales = {f"{UP}.input_scale": torch.ones(1), f"{UP}.weight_scale": torch.tensor([0.5])}
    edit_tensors(exported / "model.safetensors", lambda tensors: tensors.update(scales))
    model = make()
    with pytest.warns(UserWarning, match="fixed scales for activations"):
        hb.load_(model, exported)
    codes = load_file(exported / "model.safetensors")[f"{UP}.weight"]
    assert torch.equal(model.get_submodule(UP).dequantize(torch.float32), codes.float() / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale"), f"lacks {UP}.weight_scale"),
        (lambda t: t.pop(f"{UP}.weight"), f"lacks {UP}.weight"),
        (lambda t: t.update({f"{UP}.weight_scale": torch.ones(159, 1)}), "weight_scale must be [160, 1]"),
        (lambda t: t.update({f"{UP}.weight": torch.ones(160, 64)}), "must be an e4m3 matrix"),
        (lambda t: t.update({f"{UP}.weight_zero_point": torch.ones(160, 1)}), "weight_zero_point"),
        (lambda t: t[f"{UP}.weight_scale"].fill_(torch.nan), "up_proj': weight_scale must be finite"),
    ],
)
def test_damaged_tensors_are_refused(refusal, exported, out, change, message):
    edit_tensors(exported / "model.safetensors", change)
    assert message in refusal("convert", exported, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: q.update(quant_method="hqq"), "already quantized with 'hqq'"),
        (lambda q: q["config_groups"]["group_0"]["weights"].update(type="int"), "8-bit int"),
        (lambda q: q.update(config_groups=["a"]), "malformed"),
        (lambda q: q.update(transform_config={"config_groups": {"u": {}}}), "rotations"),
        (lambda q: q.update(quant_method="fp8", weight_block_size=[0, 128]), "positive"),
    ],
)
def test_other_schemes_are_refused(refusal, exported, out, change, message):
    edit_json(exported / "config.json", lambda config: change(config["quantization_config"]))
    assert message in refusal("convert", exported, out)


def to_blocks(folder):
    """Rewrites a folder as transformers' FP8 in ragged blocks of 48 x 40. Returns each weight's values."""
    values = {}

    def change(tensors):
        for key in [key for key in tensors if "proj" in key or ".experts." in key]:
            n, k = tensors[key].shape
            scale = torch.rand(-(-n // 48), -(-k // 40)) / 1000 + 1e-3
            spread = torch.kron(scale, torch.ones(48, 40))[:n, :k]
            tensors[key], tensors[f"{key}_scale_inv"] = (tensors[key] / spread).to(E4M3), scale
            values[key] = tensors[key].float() * spread

    edit_tensors(folder / "model.safetensors", change)
    settings = {"quant_method": "fp8", "weight_block_size": [48, 40], "activation_scheme": "dynamic"}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return values


def test_blocks_of_another_size_need_consent(run_json, refusal, dense, out):
    values = to_blocks(dense)
    model = make(dtype=torch.float32)
    assert "--requantize" in refusal("convert", dense, out)
    with pytest.raises(ValueError, match="a second time"):
        hb.load_(model, dense)
    assert type(model.get_submodule(UP)) is nn.Linear
    hb.load_(model, dense, requantize=True)
    assert all(
        0 < layer["error"] < 0.04 for layer in run_json("convert", dense, out, "--requantize")["converted"]
    )
    for name, layer in layers(load(out)).items():
        assert torch.equal(
            layer.dequantize(), hb.quantize_weight(values[f"{name}.weight"], "fp8").dequantize()
        )
    assert torch.equal(logits(model), logits(load(out)))


def test_quantized_experts_are_restored_and_listed(run_json, tmp_path, out):
    make("mixtral", torch.float32).save_pretrained(tmp_path / "moe")
    values = to_blocks(tmp_path / "moe")
    result = run_json("convert", tmp_path / "moe", out, "--requantize")
    assert "model.layers.0.mlp.experts.down_proj" in [weight["name"] for weight in result["skipped"]]
    expert = "model.layers.0.block_sparse_moe.experts.3.w2"
    assert torch.equal(load(out).model.layers[0].mlp.experts.down_proj[3], values[f"{expert}.weight"])
    run_json("convert", out, tmp_path / "exported", *EXPORT)
    assert (
        expert in json.loads((tmp_path / "exported/config.json").read_text())["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda q: q["config_groups"]["group_0"]["weights"].update(group_size=-1),
        lambda q: q.update(config_groups={"FP8_DYNAMIC": ["Linear"]}),
    ],
)
def test_other_spellings_of_the_same_scheme_are_read(exported, change):
    hb.load_(expected := make(), exported)
    edit_json(exported / "config.json", lambda config: change(config["quantization_config"]))
    hb.load_(model := make(), exported)
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("through_ours", [False, True])
@pytest.mark.parametrize("name", ["llava", "gemma3", "llama4", "mixtral", "gpt_oss", "qwen2_moe", "jamba"])
def test_an_export_runs_in_transformers(needs, run_json, tmp_path, out, name, through_ours):
    match = needs("compressed_tensors.utils.match").match_name
    dense, inputs = architectures.build(name)
    dense.bfloat16().save_pretrained(source := tmp_path / "dense")
    twin = type(dense).from_pretrained(source)
    if through_ours:
        run_json("convert", source, source := tmp_path / "ours", "--recipe", "fp8-a16")
    converted = run_json("convert", source, out, *EXPORT, "--recipe", "fp8-a16")["converted"]
    names = [layer["name"] for layer in converted]
    assert not [each for each in names if re.search("vision|projector|mamba|router|gate$", each)]
    hb.quantize_(twin, "fp8-a16" if through_ours else dict.fromkeys(names, "fp8-a16"))
    hb.dequantize_(twin)
    theirs, found = type(dense).from_pretrained(out, output_loading_info=True)
    assert not any(found.values())
    inputs = {key: t.bfloat16() if t.is_floating_point() else t for key, t in inputs.items()}
    torch.testing.assert_close(*(architectures.outputs(each, inputs) for each in (theirs, twin)))

    ignore = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    stacks = [
        key.rpartition(".")[0] for key, p in dense.named_parameters() if p.ndim == 3 and "experts" in key
    ]
    assert bool(stacks) == (name not in ("llava", "gemma3"))
    asked_by_vllm = [f"{prefix}{stack}.0.up_proj" for stack in stacks for prefix in ("", "renamed.")]
    assert all(any(match(each, pattern) for pattern in ignore) for each in asked_by_vllm)
    assert not any(match(each, pattern) for each in names for pattern in ignore)
