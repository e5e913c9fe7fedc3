"""HemibitConfig, save_pretrained and from_pretrained."""

import copy
import json
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from language_models import TOKENS, edit_json, edit_tensors, load, logits, make
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, CompileConfig

import hemibit as hb
from hemibit.integrations.transformers import loading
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
        assert not any(
            p.requires_grad
            for name, p in model.named_parameters()
            if name.removesuffix(".weight") in recipes(model)
        )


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
    folder = Path(__file__).parents[1] / "fixtures" / "folder_v1"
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
    seen, original = [], loading.quantize

    def quantize(name, weight, recipe):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(weight))
        return original(name, weight, recipe)

    monkeypatch.setattr(loading, "quantize", quantize)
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


def test_device_maps(dense, saved, tmp_path, needs):
    needs("accelerate")
    expected = logits(load(saved))
    assert torch.equal(logits(load(saved, device_map="cpu")), expected)
    parts = (
        "model.embed_tokens",
        "model.layers.0",
        "model.layers.1",
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    )
    on_cpu = dict.fromkeys(parts, "cpu")
    for folder, options in ((saved, {}), (dense, {"quantization_config": hb.HemibitConfig("fp8")})):
        options["offload_folder"] = tmp_path / "offload"
        with pytest.raises(ValueError, match=r"'model\.layers\.1\..*offloaded"):
            load(folder, device_map=on_cpu | {"model.layers.1": "disk"}, **options)
        model = load(folder, device_map=on_cpu | {"lm_head": "disk"}, **options)
        assert model.lm_head.weight.is_meta
        assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{UP}.weight_scale"), "up_proj'.*no weight_scale"),
        (lambda t: t.pop(f"{UP}.weight"), "up_proj'.*no weight"),
        (lambda t: t.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda t: t.update({f"{UP}.weight_scale": torch.ones(159)}), "up_proj': weight_scale must be"),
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


def test_shapes_are_checked_as_for_a_dense_model(dense, saved):
    edit_json(dense / "config.json", lambda config: config.update(intermediate_size=168))
    edit_tensors(saved / "model.safetensors", lambda t: t.update({"model.norm.weight": torch.ones(1)}))
    for folder, options in ((dense, {"quantization_config": hb.HemibitConfig()}), (saved, {})):
        with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
            load(folder, **options)


def test_a_head_of_another_size_is_made_anew(dense, tmp_path):
    classifier = AutoModelForSequenceClassification.from_pretrained
    classifier(dense).save_pretrained(tmp_path / "a")
    classifier(tmp_path / "a", quantization_config=hb.HemibitConfig()).save_pretrained(tmp_path / "b")
    for folder, options in (("a", {"quantization_config": hb.HemibitConfig()}), ("b", {})):
        model = classifier(tmp_path / folder, num_labels=5, ignore_mismatched_sizes=True, **options)
        assert (len(recipes(model)), model(TOKENS).logits.shape) == (14, (1, 5))
        assert 0 < model.score.weight.std() < 0.1


def test_what_from_pretrained_loads_is_converted(dense, tmp_path):
    original = load(dense)
    state, config = original.state_dict(), hb.HemibitConfig("fp8")
    expected = logits(load(dense, quantization_config=config))
    original.save_pretrained(tmp_path / "more" / "inner", variant="half")
    original.config.save_pretrained(tmp_path / "pickled")
    torch.save({f"old.{key}": t for key, t in state.items()}, tmp_path / "pickled" / "pytorch_model.bin")
    for model in (
        load(tmp_path / "more", subfolder="inner", variant="half", quantization_config=config),
        load(tmp_path / "pickled", key_mapping={r"^old\.": ""}, quantization_config=config),
        type(original).from_pretrained(
            None, config=original.config, state_dict=state, quantization_config=config
        ),
    ):
        assert torch.equal(logits(model), expected)
    edit_tensors(dense / "model.safetensors", lambda tensors: tensors.pop(f"{UP}.weight"))
    model, found = AutoModelForCausalLM.from_pretrained(
        dense, quantization_config=config, output_loading_info=True
    )
    assert (found["missing_keys"], len(recipes(model))) == ({f"{UP}.weight"}, 13)


def test_key_mapping_reaches_a_quantized_checkpoint(saved):
    expected = logits(load(saved))
    edit_tensors(saved / "model.safetensors", lambda t: t.update({f"old.{k}": t.pop(k) for k in list(t)}))

    def rename(config):
        layers = config["quantization_config"]["layers"]
        layers.update({f"old.{name}": layers.pop(name) for name in list(layers)})

    edit_json(saved / "config.json", rename)
    assert torch.equal(logits(load(saved, key_mapping={r"^old\.": ""})), expected)


def test_save_pretrained_saves_the_state_dict_that_it_is_given(tmp_path):
    model, other = make(), make()
    dense_state = copy.deepcopy(model.state_dict())
    other.get_submodule(UP).weight.data.neg_()
    for each in (model, other):
        hb.quantize_(each, "fp8")
    for keep_vars in (False, True):
        model.save_pretrained(tmp_path, state_dict=other.state_dict(keep_vars=keep_vars))
        assert torch.equal(logits(load(tmp_path)), logits(other))
    with pytest.raises(ValueError, match="no weight_scale"):
        model.save_pretrained(tmp_path, state_dict=dense_state)
    assert torch.equal(logits(load(tmp_path)), logits(other))


def test_saving_in_threads(tmp_path):
    model = make()
    hb.quantize_(model, "fp8")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.save_pretrained, (tmp_path / str(index) for index in range(8))))
    assert all(torch.equal(logits(load(folder)), logits(model)) for folder in tmp_path.iterdir())


def test_a_model_keeps_its_dtype_when_its_first_parameter_is_quantized(tmp_path):
    model = make()
    hb.quantize_(model, "int8-rows")
    hb.quantize_(model, "fp6")
    model.save_pretrained(tmp_path)
    assert model.dtype == next(model.parameters()).dtype == load(tmp_path).dtype == torch.bfloat16


def test_a_head_that_was_untied_reloads(run_json, tmp_path):
    model = make(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    hb.quantize_(model, "fp6", lambda *_: True)
    model.save_pretrained(tmp_path / "a")
    run_json("convert", tmp_path / "a", tmp_path / "b")
    assert all(torch.equal(logits(load(tmp_path / name)), logits(model)) for name in "ab")


@pytest.mark.parametrize("size", [250, 300])
def test_a_vocabulary_resizes(tmp_path, size):
    model = make()
    hb.quantize_(model, {"model.embed_tokens": "int8-rows", "lm_head": "fp8-a16", UP: "fp6"})
    rows, expected = model.model.embed_tokens.weight.rows.clone(), logits(model)
    model.resize_token_embeddings(size)
    assert torch.equal(model.model.embed_tokens.weight.rows[:250], rows[:250])
    assert logits(model).shape[-1] == size
    torch.testing.assert_close(logits(model)[..., :250], expected[..., :250], atol=4e-3, rtol=1e-2)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "arcee"])
@pytest.mark.parametrize("on_load", [False, True])
@pytest.mark.parametrize("dequantize", [hb.dequantize_, lambda model: model.dequantize()])
def test_dequantizing_gives_the_dense_modules_back(tmp_path, kind, on_load, dequantize):
    dense = make(kind, torch.float32)
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", **{"quantization_config": hb.HemibitConfig("fp8")} if on_load else {})
    hb.quantize_(model, "fp8")
    for name in recipes(model):
        values = model.get_submodule(name).dequantize()
        dense.get_submodule(name).weight.data = values.t().contiguous() if kind == "gpt2" else values
    dequantize(model)
    assert list(map(type, model.modules())) == list(map(type, dense.modules()))
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.float()  # which transformers refuses while it takes the model for a quantized one
    model.save_pretrained(tmp_path / "again")
    assert not hasattr(load(tmp_path / "again").config, "quantization_config")
    assert torch.equal(logits(load(tmp_path / "again")), logits(dense))


@pytest.mark.parametrize("filter_fn", [None, lambda _, name: "lm_head" not in name])
def test_layers_that_transformers_keeps_in_float32(tmp_path, filter_fn):
    config = transformers.T5Config(vocab_size=99, d_model=32, d_ff=64, d_kv=8, num_heads=4, num_layers=1)
    kind = transformers.T5ForConditionalGeneration
    kind(config).save_pretrained(tmp_path / "dense")
    model = kind.from_pretrained(tmp_path / "dense", dtype=torch.float16)
    hb.quantize_(model, "fp8-a16", filter_fn)
    model.save_pretrained(tmp_path / "saved")
    on_load = hb.HemibitConfig("fp8-a16", filter_fn)
    for other in (
        kind.from_pretrained(tmp_path / "saved"),
        kind.from_pretrained(tmp_path / "dense", dtype=torch.float16, quantization_config=on_load),
    ):
        wo = other.encoder.block[0].layer[1].DenseReluDense.wo
        assert (wo.weight.dtype, isinstance(wo, hb.Linear)) == (torch.float32, filter_fn is not None)
        assert torch.equal(*(each(TOKENS, decoder_input_ids=TOKENS).logits for each in (model, other)))


def test_a_parameter_that_only_pretraining_uses_may_be_missing(run_json, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    kind = transformers.Wav2Vec2ForCTC
    kind(transformers.Wav2Vec2Config(**sizes, conv_dim=[16] * 7)).save_pretrained(tmp_path / "dense")
    edit_tensors(tmp_path / "dense/model.safetensors", lambda t: t.pop("wav2vec2.masked_spec_embed"))
    run_json("convert", tmp_path / "dense", tmp_path / "out")
    on_load = kind.from_pretrained(tmp_path / "dense", quantization_config=hb.HemibitConfig())
    sound = torch.randn(1, 4000)
    assert torch.equal(kind.from_pretrained(tmp_path / "out")(sound).logits, on_load(sound).logits)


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


def test_a_model_whose_body_was_dequantized_saves_as_a_dense_one(saved, tmp_path):
    model = load(saved)
    hb.dequantize_(model.model)
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


def test_a_sentence_transformer_reloads_after_quantizing_or_converting(needs, run_json, folder, tmp_path):
    kind = needs("sentence_transformers").SentenceTransformer
    model = kind(str(folder), device="cpu")
    model.tokenizer.pad_token = "!"
    model.save(str(tmp_path / "dense"), create_model_card=False)
    run_json("convert", tmp_path / "dense", tmp_path / "converted", "--recipe", "int8-rows")
    assert hb.quantize_(model, "int8-rows").converted
    model.save(str(tmp_path / "saved"), create_model_card=False)
    for name in ("saved", "converted"):
        assert (kind(str(tmp_path / name), device="cpu").encode(["A cat."]) == model.encode(["A cat."])).all()
