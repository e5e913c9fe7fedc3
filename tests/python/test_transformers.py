"""HemibitConfig, save_pretrained and from_pretrained."""

import copy
import json
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from language_models import TOKENS, edit_json, edit_tensors, load, logits, make
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, CompileConfig

import hemibit as hb
from hemibit.integrations.transformers import quantizer
from hemibit.quantize.convert import recipes_of

UP = "model.layers.1.mlp.up_proj"
MIXED = {UP: "fp8", "model.layers.0.self_attn.q_proj": "e2m2", "lm_head": "e4m3"}


def recipes(model):
    return {name: recipe.name for name, recipe in recipes_of(model).items()}


@pytest.fixture
def dense(tmp_path):
    make().save_pretrained(tmp_path / "dense")
    return tmp_path / "dense"


@pytest.fixture
def saved(dense):
    load(dense, quantization_config=hb.HemibitConfig("fp8")).save_pretrained(dense.parent / "saved")
    return dense.parent / "saved"


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *(("llama", recipe) for recipe in ("fp6", "fp6-a8", "fp8", "fp8-a16", "e4m3", MIXED)),
        *((kind, recipe) for kind in ("gpt2", "gpt_neox", "mixtral") for recipe in ("fp6", "fp8")),
        ("gpt_neox", {"lm_head": "fp8"}),
        ("llama", "int4-rows"),
        ("llama", {"model.embed_tokens": "int8-rows", "model.layers.0.self_attn.q_proj": "fp6"}),
    ],
)
def test_every_route_gives_the_same_logits(tmp_path, device, kind, recipe):
    make(kind).save_pretrained(tmp_path / "dense")
    expected = load(tmp_path / "dense").to(device)
    hb.quantize_(expected, recipe)
    on_load = load(tmp_path / "dense", quantization_config=hb.HemibitConfig(recipe)).to(device)
    on_load.save_pretrained(tmp_path / "a", max_shard_size="40KB")
    expected.save_pretrained(tmp_path / "b")
    filled = load(tmp_path / "dense").to(device)
    hb.load_(filled, tmp_path / "a")
    for model in (on_load, load(tmp_path / "a").to(device), load(tmp_path / "b").to(device), filled):
        assert recipes(model) == recipes(expected) != {}
        assert torch.equal(logits(model), logits(expected))
        assert not any(p.requires_grad for name, p in model.named_parameters() if ".weight_" in name)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp6", "fp8", hb.SparseFP8(prune=True)], ids=str)
def test_loading_straight_onto_a_gpu(dense, tmp_path, needs, recipe):
    needs("accelerate")
    expected = load(dense, quantization_config=hb.HemibitConfig(recipe))
    expected.save_pretrained(tmp_path / "saved")
    models = (
        load(tmp_path / "saved", device_map="cuda"),
        load(dense, device_map="cuda", quantization_config=hb.HemibitConfig(recipe)),
    )
    for model in models:
        assert model.get_submodule(UP).weight.codes.is_cuda
        assert torch.equal(logits(model), logits(expected.cuda()))
    options = {"inputs": TOKENS.cuda(), "max_new_tokens": 6, "do_sample": False}
    model = load(tmp_path / "saved", device_map="cuda", dtype=torch.float32)
    tokens = model.generate(**options)
    assert torch.equal(model.generate(**options, cache_implementation="static"), tokens)  # compiles


@pytest.mark.parametrize("spelling", [str, Path])
def test_a_plan_is_taken_by_its_path_but_not_from_a_config_file(dense, tmp_path, spelling):
    path = tmp_path / "plan.json"
    hb.Plan({UP: "fp8"}).save(path)
    assert recipes(load(dense, quantization_config=hb.HemibitConfig(spelling(path)))) == {UP: "fp8"}
    with pytest.raises(ValueError, match="unknown recipe"):
        hb.HemibitConfig.from_dict({"quant_method": "hemibit", "recipe": str(path)})


def test_version_1():
    folder = Path(__file__).parent / "fixtures" / "folder_v1"
    model = load(folder)
    assert set(recipes(model).values()) == {"fp6", "fp8-a16"}
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    torch.testing.assert_close(model(torch.tensor([[1, 2, 3]])).logits[0, -1], expected)


def test_saving_sees_later_conversions_and_leaves_the_model_as_it_was(dense, tmp_path):
    model = load(dense, quantization_config=hb.HemibitConfig("fp6", lambda _, name: "mlp" in name))
    assert len(recipes(model)) == 6
    hb.quantize_(model.model.layers[0], "fp8")
    model.save_pretrained(tmp_path / "more")
    assert torch.equal(logits(load(tmp_path / "more")), logits(model))
    assert torch.equal(logits(pickle.loads(pickle.dumps(copy.deepcopy(model)))), logits(model))

    model = make()
    hb.quantize_(model, "fp8")
    model.save_pretrained(tmp_path / "other")
    assert not hasattr(model.config, "quantization_config")


def test_a_config_serves_many_models_and_may_be_a_dict(dense, tmp_path):
    make("gpt2").save_pretrained(tmp_path / "gpt2")
    for config in (hb.HemibitConfig("e2m3"), {"quant_method": "hemibit", "recipe": "e2m3"}):
        assert [
            len(recipes(load(path, quantization_config=config))) for path in (dense, tmp_path / "gpt2")
        ] == [14, 8]
    with pytest.raises(ValueError, match="unknown recipe"):
        hb.HemibitConfig("fp7")
    with pytest.raises(ValueError, match="'lm_head': tied to"):
        load(tmp_path / "gpt2", quantization_config=hb.HemibitConfig({"lm_head": "fp6"}))


def test_one_dense_weight_is_in_memory_at_a_time(dense, monkeypatch):
    seen, original = [], quantizer.quantize

    def quantize(name, weight, recipe):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(weight))
        return original(name, weight, recipe)

    monkeypatch.setattr(quantizer, "quantize", quantize)
    load(dense, quantization_config=hb.HemibitConfig("fp6"))
    assert len(seen) == 14


def test_another_dtype_or_head(saved):
    model = load(saved)
    wide = load(saved, dtype=torch.float32)
    assert torch.equal(wide.get_submodule(UP).dequantize(), model.get_submodule(UP).dequantize(torch.float32))
    assert logits(wide).dtype == torch.float32
    body = AutoModel.from_pretrained(saved)
    assert torch.equal(body(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)
    assert AutoModelForSequenceClassification.from_pretrained(saved).score.weight.requires_grad


def test_a_new_head_is_left_to_be_trained(dense):
    model = AutoModelForSequenceClassification.from_pretrained(dense, quantization_config=hb.HemibitConfig())
    model(TOKENS).logits.sum().backward()
    assert model.score.weight.grad.any()
    assert len(recipes(model)) == 14


def test_generate_with_a_static_cache_and_compiled(saved, device):
    model = load(saved, dtype=torch.float32).to(device)
    options = {"inputs": TOKENS.to(device), "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(**options)
    assert torch.equal(
        model.generate(**options, cache_implementation="static", disable_compile=True), expected
    )
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    assert torch.equal(
        model.generate(**options, cache_implementation="static", compile_config=config), expected
    )
    assert [graph.code.count("hemibit.linear") for graph in graphs] == [14]


def test_device_maps(saved, tmp_path, monkeypatch, needs):
    hooks = needs("accelerate.hooks")
    expected = logits(load(saved))
    assert torch.equal(logits(load(saved, device_map="cpu")), expected)
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    with pytest.raises(ValueError, match="offloaded"):
        load(saved, device_map=places, offload_folder=tmp_path / "offload")

    # On several GPUs, accelerate hooks every layer before the quantizer has its last word.
    def hook_then_finish(self, model, finish=quantizer._Loading.finish):
        hooks.attach_execution_device_hook(model, "cpu")
        finish(self, model)

    monkeypatch.setattr(quantizer._Loading, "finish", hook_then_finish)
    model = load(saved)
    assert model.get_submodule(UP)._old_forward.__func__ is hb.Linear.forward
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale"), "up_proj'.*no weight_scale"),
        (lambda t: t.pop(f"{UP}.weight"), "up_proj'.*no weight"),
        (lambda t: t.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda t: t.update({f"{UP}.weight_scale": torch.ones(159)}), "up_proj': weight_scale must be"),
        (
            lambda t: t.update({"model.norm.weight": torch.ones(1)}),
            r"model.norm.weight as torch.float32 \[1\]",
        ),
        (lambda t: t[f"{UP}.weight_scale"].fill_(torch.inf), "up_proj': weight_scale must be finite"),
    ],
)
def test_damaged_tensors_are_refused(saved, change, message):
    edit_tensors(saved / "model.safetensors", change)
    with pytest.raises(ValueError, match=message):
        load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["quantization_config"].update(version=2), "format version 2"),
        (lambda c: c["quantization_config"]["layers"].pop(UP), "up_proj.weight as torch.float8"),
        (
            lambda c: c["quantization_config"]["layers"].update({UP: "fp6"}),
            "up_proj.: weight must be torch.uint8",
        ),
        (lambda c: c.update(intermediate_size=168), r"proj': weight must be"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(saved, change, message):
    edit_json(saved / "config.json", change)
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_quantizing_on_load_checks_shapes(dense):
    edit_json(dense / "config.json", lambda config: config.update(intermediate_size=168))
    with pytest.raises(ValueError, match=r"proj\.weight as"):
        load(dense, quantization_config=hb.HemibitConfig())


def test_quantizing_on_load_names_a_weight_that_it_refuses(dense):
    edit_tensors(dense / "model.safetensors", lambda tensors: tensors[f"{UP}.weight"].fill_(torch.nan))
    with pytest.raises(ValueError, match=r"up_proj'.* must be finite"):
        load(dense, quantization_config=hb.HemibitConfig())


def test_bad_shards_are_refused(saved, tmp_path):
    load(saved).save_pretrained(tmp_path / "shards", max_shard_size="60KB")
    shard = sorted((tmp_path / "shards").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        load(shard.parent)
    outside = {"lm_head.weight": "../saved/model.safetensors"}
    edit_json(
        shard.parent / "model.safetensors.index.json", lambda index: index["weight_map"].update(outside)
    )
    with pytest.raises(ValueError, match="outside"):
        AutoModelForCausalLM.from_pretrained(shard.parent)


def python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_nothing_loads_until_hemibit_is_imported(tmp_path):
    cases = [
        ("llama", "fp6"),
        ("llama", "fp8"),
        ("llama", "e4m3"),
        ("gpt2", {"transformer.h.0.attn.c_proj": "fp8"}),
    ]
    for index, (kind, recipe) in enumerate(cases):
        model = make(kind)
        hb.quantize_(model, recipe)
        model.save_pretrained(tmp_path / str(index))
    code = """if True:
        import sys
        from transformers import AutoModelForCausalLM
        for path in sys.argv[1:]:
            try:
                AutoModelForCausalLM.from_pretrained(path)
            except RuntimeError as error:
                print("mismatch" in str(error))
        import hemibit
        print(AutoModelForCausalLM.from_pretrained(path).transformer.h[0].attn.c_proj.recipe.name)
    """
    assert python(code, *sorted(tmp_path.iterdir())) == ["True"] * 4 + ["fp8"]


def test_hemibit_does_not_import_transformers_but_is_there_when_it_comes(saved):
    code = """if True:
        import sys
        from hemibit import *
        print("transformers" in sys.modules)
        from transformers import AutoModelForCausalLM
        print(AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj.recipe.name)
    """
    assert python(code, saved) == ["False", "fp8"]
