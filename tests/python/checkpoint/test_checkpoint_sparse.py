"""The sparse recipes and fused blocks in checkpoints, and other tools' 2:4 checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch
from language_models import edit_json, edit_tensors, load, logits, make
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import hemibit as hb
from hemibit.checkpoint.reader import open_checkpoint
from hemibit.quantize.convert import recipes_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
BITMASK = FIXTURES / "bitmask"
"""Written by compressed-tensors 0.14, the last with sparsity, which also made decompressed.safetensors.

Its k_proj is FP8 and dense, its up_proj is 2:4 in bfloat16, and its other layers are FP8 and 2:4.
"""
MLP = "model.layers.0.mlp"
DOWN = f"{MLP}.down_proj"
PRUNE = hb.SparseFP8(prune=True)
CPU = ("--device", "cpu")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def kinds(model):
    return {name.rpartition(".")[2]: recipe.name for name, recipe in recipes_of(model).items()}


def block():
    return nn.Sequential(nn.Linear(20, 48), hb.SquaredReLU(), nn.Linear(48, 5))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-sparse-act", "fp8-sparse-act-accurate", PRUNE], ids=str)
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_a_fused_block_is_fused_again(tmp_path, device, recipe, start):
    saved, x = block().to(device), torch.randn(3, 20, device=device)
    assert hb.quantize_(saved, recipe).fused == (("0", "2"),)
    hb.save(saved, tmp_path / "m")
    with torch.device(start):
        model = block()
    hb.load_(model, tmp_path / "m")
    assert str(model) == str(saved)
    assert "fused" in str(model)
    with torch.no_grad():
        assert torch.equal(model.to(device)(x), saved(x))


def test_a_squared_relu_mlp_loads_in_place(tmp_path):
    saved, model = (hb.SquaredReLUMLP.from_float(*block()[::2], "fp8-sparse-act") for _ in range(2))
    hb.save(saved, tmp_path / "m")
    hb.load_(model, tmp_path / "m")
    assert torch.equal(model(x := torch.randn(3, 20)), saved(x))


def test_version_1():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(6, 4, bias=False), hb.SquaredReLU(), nn.Linear(4, 1, bias=False))
    hb.load_(model, FIXTURES / "checkpoint_sparse_v1.safetensors")
    assert list(kinds(model).values()) == ["fp8-sparse", "fp8-sparse-act"]
    assert model[0].dequantize().tolist() == [
        [0, 448, 0, -2, 3, 0],
        [7, 0, 0, 0, 0, -224],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 56, 1, 1, 1],
    ]
    assert model[2].dequantize().tolist() == [[448, 1, -2, 4]]
    assert not model[2].recipe.applies_activation


def test_size(tmp_path):
    hb.save(hb.Linear.from_float(nn.Linear(520, 300, bias=False), PRUNE), tmp_path / "m")
    assert 1 <= (tmp_path / "m").stat().st_size / (300 * 520 * 5 / 8 + 300 * 4) < 1.02


@pytest.mark.parametrize(
    ("kind", "recipe", "flags"),
    [
        ("llama", PRUNE, ["--prune"]),
        ("gpt2", PRUNE, ["--prune"]),
        ("arcee", hb.FP8(), []),
        ("arcee", hb.SparseActivationFP8(), []),
    ],
)
def test_every_route_gives_the_same_model(run_json, tmp_path, out, device, kind, recipe, flags):
    make(kind).save_pretrained(dense := tmp_path / "dense")
    expected = load(dense)
    report = hb.quantize_(expected, recipe)
    expected.save_pretrained(tmp_path / "saved")
    result = run_json("convert", dense, out, "--recipe", recipe.name, *flags)
    assert result["fused"] == list(map(list, report.fused))
    assert len(report.fused) == 2 * (kind == "arcee")
    hb.load_(filled := load(dense), out)
    as_dict = hb.HemibitConfig(recipe).to_dict()
    on_load = [load(dense, quantization_config=config) for config in (hb.HemibitConfig(recipe), as_dict)]
    for model in (*on_load, load(out), load(tmp_path / "saved"), filled):
        assert str(model) == str(expected)
        assert torch.equal(logits(model.to(device)), logits(expected.to(device)))


def test_nothing_is_pruned_unasked(refusal, folder, out):
    for command in (
        ("convert", folder, out, "--recipe"),
        ("generate", folder, "a", *CPU, "--recipe"),
        ("compare", folder, *CPU, "--recipes"),
    ):
        assert "--prune" in refusal(*command, "fp8-sparse")
        assert "needs the recipe fp8-sparse" in refusal(*command, "fp8", "--prune")
        assert "no squared ReLU" in refusal(*command, "fp8-sparse-act")
    assert not out.exists()


def test_compare_and_generate_prune(run_json, folder, out, tmp_path):
    (tmp_path / "text").write_text("A short text to measure on.")
    hb.Plan({"transformer.h.0.mlp.c_fc": "fp8-sparse"}).save(plan := tmp_path / "plan.json")
    run_json("convert", folder, out, "--recipe", "fp8-sparse", "--prune")
    options = ("--recipes", f"fp8,fp8-sparse,{plan}", "--prune", "--text", tmp_path / "text", *CPU)
    _, fp8, pruned, planned, converted = run_json("compare", folder, out, *options)["variants"]
    assert pruned["quality"] == converted["quality"]
    assert fp8["bytes"] > pruned["bytes"] < planned["bytes"]
    assert fp8["quality"]["kl"] < pruned["quality"]["kl"]
    options = ("abc", "--max-new-tokens", 8, *CPU)
    result = run_json("generate", folder, *options, "--recipe", "fp8-sparse", "--prune")
    assert (result["recipes"], result["text"]) == ("fp8-sparse", run_json("generate", out, *options)["text"])


def test_fp8_codes_are_pruned_and_expanded_without_rounding(run_json, refusal, tmp_path):
    make(dtype=torch.float32).save_pretrained(tmp_path / "dense")
    a, b, c = (tmp_path / name for name in "abc")
    run_json("convert", tmp_path / "dense", a, "--recipe", "fp8")
    assert "q_proj" in refusal("convert", a, b, "--recipe", "fp8-sparse")
    result = run_json("convert", a, b, "--recipe", "fp8-sparse", "--prune")
    run_json("convert", b, c, "--recipe", "fp8")
    whole, pruned, expanded = (load(path).get_submodule(DOWN).dequantize() for path in (a, b, c))
    assert torch.equal(pruned, hb.sparse.prune(whole))
    assert torch.equal(expanded, pruned)
    (error,) = (layer["error"] for layer in result["converted"] if layer["name"] == DOWN)
    assert error == pytest.approx(float((whole - pruned).norm() / whole.norm()))


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(BITMASK, tmp_path / "theirs")


def empty_llama():
    config = AutoConfig.from_pretrained(BITMASK)
    del config.quantization_config
    return AutoModelForCausalLM.from_config(config)


def assert_their_weights(model):
    for name, weight in load_file(BITMASK / "decompressed.safetensors").items():
        layer = model.get_submodule(name)
        assert torch.equal(layer.dequantize() if isinstance(layer, hb.Linear) else layer.weight, weight), name


def store_dense(folder):
    weights = {
        f"{name}.weight": layer.parts["weight"].read()
        for name, layer in open_checkpoint(folder).layers.items()
    }
    weights[f"{MLP}.up_proj.weight"] = load_file(BITMASK / "decompressed.safetensors")[f"{MLP}.up_proj"]

    def change(tensors):
        for key in [key for key in tensors if key.endswith((".compressed", ".bitmask", ".shape"))]:
            del tensors[key]
        tensors.update({key: weight.contiguous() for key, weight in weights.items()})

    edit_tensors(folder / "model.safetensors", change)
    edit_settings(folder, lambda settings: settings["sparsity_config"].update(format="dense"))


def edit_settings(folder, change):
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


@pytest.mark.parametrize("stored_as", ["bitmask", "dense"])
def test_we_read_their_sparse_fp8_exactly(run_json, theirs, out, stored_as):
    if stored_as == "dense":
        store_dense(theirs)
    assert {layer["error"] for layer in run_json("convert", theirs, out)["converted"]} == {0}
    hb.load_(filled := empty_llama(), theirs)
    sparse = dict.fromkeys(("q_proj", "v_proj", "o_proj", "gate_proj", "down_proj"), "fp8-sparse")
    for model in load(out), filled:
        assert kinds(model) == sparse | {"k_proj": "fp8"}
        assert_their_weights(model)


def test_their_weight_only_layers_keep_their_activations(theirs):
    edit_settings(theirs, lambda settings: settings["config_groups"]["group_0"].pop("input_activations"))
    hb.load_(model := empty_llama(), theirs)
    assert set(kinds(model).values()) == {"fp8-a16"}
    assert_their_weights(model)


def test_slices_of_a_bitmask():
    weight = open_checkpoint(BITMASK).layers[DOWN].parts["weight"]
    for index in (slice(2, 5), slice(8, 12)), (slice(8), slice(3, 9)), (slice(0), slice(12, 12)):
        assert torch.equal(weight.read(*index).float(), weight.read().float()[index])


def test_a_model_that_is_only_pruned_is_an_original(run_json, folder, out, tmp_path):
    model = make(dtype=torch.float32)
    pruned = {key: hb.sparse.prune(weight) for key, weight in model.state_dict().items() if "proj" in key}
    model.load_state_dict(pruned, strict=False)
    model.save_pretrained(plain := tmp_path / "plain")
    for path in folder.glob("tokenizer*"):
        shutil.copy(path, plain)
    masked = shutil.copytree(plain, tmp_path / "masked")

    def compress(tensors):
        for key in pruned:
            weight, name = tensors.pop(key), key.removesuffix(".weight")
            bits = (weight != 0).unflatten(1, (-1, 8)) << torch.arange(8)
            tensors[f"{name}.compressed"] = weight[weight != 0].view(len(weight), -1)
            tensors[f"{name}.bitmask"] = bits.sum(-1).to(torch.uint8)
            tensors[f"{name}.shape"] = torch.tensor(weight.shape)[:, None]

    edit_tensors(masked / "model.safetensors", compress)
    settings = {"sparsity_config": {"format": "sparse-24-bitmask", "sparsity_structure": "2:4"}}
    edit_json(masked / "config.json", lambda config: config.update(compression_config=settings))
    hb.load_(filled := make(dtype=torch.float32), masked)
    assert torch.equal(logits(filled), logits(model))
    hb.quantize_(model, "fp8-sparse")
    for source in plain, masked:
        run_json("convert", source, out / source.name, "--recipe", "fp8-sparse")
        assert torch.equal(logits(load(out / source.name)), logits(model))
    (tmp_path / "text").write_text("A short text to measure on.")
    options = ("--recipes", "fp8-sparse", "--text", tmp_path / "text", *CPU)
    first, second = (run_json("compare", source, *options)["variants"] for source in (plain, masked))
    assert [variant["quality"] for variant in first] == [variant["quality"] for variant in second]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{DOWN}.bitmask"), "lacks .*down_proj.bitmask"),
        (lambda t: t.pop(f"{DOWN}.compressed"), "lacks .*down_proj.compressed"),
        (lambda t: t.pop(f"{DOWN}.weight_scale"), "lacks .*down_proj.weight_scale"),
        (lambda t: t[f"{DOWN}.shape"].add_(4), r"down_proj.shape says \[12, 16\]"),
        (lambda t: t[f"{DOWN}.bitmask"][-1].fill_(7), "down_proj.bitmask .* two of each four"),
        (lambda t: t[f"{MLP}.up_proj.bitmask"][-1].fill_(0), "up_proj.bitmask .* two of each four"),
        (lambda t: t.update({f"{DOWN}.bitmask": torch.ones(8, 1)}), "down_proj.bitmask must be"),
        (lambda t: t.update({f"{DOWN}.compressed": torch.ones(8)}), "down_proj.compressed must be"),
        (lambda t: t.update({f"{DOWN}.weight": torch.ones(8, 12)}), "holds both"),
    ],
)
def test_a_damaged_bitmask_changes_nothing(theirs, change, message):
    edit_tensors(theirs / "model.safetensors", change)
    model = empty_llama()
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        hb.load_(model, theirs)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "sparse-bitmask"}, "not 'sparse-bitmask'"),
        ({"ignore": ["re:("]}, "malformed"),
        ({"targets": [3]}, "malformed"),
        ({"ignore": []}, "k_proj.* is not 2:4"),
    ],
)
def test_sparsity_that_is_not_as_stated_is_refused(theirs, changes, message):
    edit_settings(theirs, lambda settings: settings["sparsity_config"].update(changes))
    with pytest.raises(ValueError, match=message):
        hb.load_(empty_llama(), theirs)
