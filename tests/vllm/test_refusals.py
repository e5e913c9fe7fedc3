"""What cannot be served right stops the start, with the layer's name and the way out."""

import shutil
from unittest import mock

import checkpoints
import pytest
import torch
import vllm
from checkpoints import asking_for, converted, edit_settings, edit_tensors, exported
from loading import as_rank, configure, load
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod

from hemibit.integrations.vllm import register

KEYS = "model.layers.1.self_attn.k_proj"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.dense(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def pristine(llama, tmp_path_factory):
    return converted(llama, tmp_path_factory.mktemp("fp6") / "model", "fp6")


@pytest.fixture
def fp6(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "fp6")


@pytest.mark.parametrize("layer", [KEYS, DOWN])
@pytest.mark.parametrize("key", ["weight", "weight_scale", "weight_format", "bias"])
def test_a_missing_tensor(fp6, layer, key):
    edit_tensors(fp6, lambda tensors: tensors.pop(f"{layer}.{key}"))
    with pytest.raises(ValueError, match=f"layer '{layer}' lacks its {key}; .* convert it again"):
        load(fp6)


def test_a_missing_norm_with_vllms_own_check(fp6):
    options = {"model_loader_extra_config": {"enable_weights_track": True}}
    load(fp6, **options)
    edit_tensors(fp6, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(ValueError, match=r"not initialized from checkpoint: {'model.norm.weight'}"):
        load(fp6, **options)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight_scale", lambda t: t[:1], r"weight_scale must have 128 rows, got \[1\]; .* convert it again"),
        ("weight_scale", lambda t: t.repeat(2), r"weight_scale must have 128 rows, got \[256\]"),
        ("weight_scale", lambda t: torch.stack([t, t], 1), "weight_scale must be"),
        ("weight_scale", lambda t: t / 0, "weight_scale must be finite"),
        ("weight", lambda t: t[:, :-6], "weight must be torch.uint8"),
        ("weight_format", lambda t: t + torch.eye(4, dtype=t.dtype)[0], ".* a later version of hemibit"),
    ],
)
def test_a_damaged_tensor(fp6, key, change, message):
    name = f"{KEYS}.{key}"
    edit_tensors(fp6, lambda tensors: tensors.update({name: change(tensors[name]).contiguous()}))
    with pytest.raises(ValueError, match=f"layer '{KEYS}': {message}"):
        load(fp6)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({KEYS: "fp5"}, f"layer '{KEYS}': unknown recipe 'fp5'; expected fp6"),
        ({KEYS: "e2m3"}, f"layer '{KEYS}': the layer's recipe is e2m3, but the stored weight is"),
        ({KEYS: "fp8-sparse-act"}, f"layer '{KEYS}' .* no squared ReLU .*; give it fp8"),
        ({"model.embed_tokens": "int8-rows"}, "table, such as model.embed_tokens; convert"),
    ],
)
def test_a_manifest_that_cannot_be_followed(fp6, layers, message):
    edit_settings(fp6, lambda settings: settings["layers"].update(layers))
    with pytest.raises(ValueError, match=message):
        load(fp6)


def test_a_later_manifest(fp6):
    edit_settings(fp6, lambda settings: settings.update(version=99))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade hemibit"):
        configure(fp6)


def test_a_shard_that_the_format_cannot_cut(tmp_path):
    source = checkpoints.dense(tmp_path, intermediate_size=392)
    with pytest.raises(ValueError, match=f"layer '{DOWN}': a rank would get 196 .*--tensor-parallel-size"):
        load(source, (0, 2), quantization="hemibit")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("int4-g128", f"layer '{DOWN}': a rank would get 192 .* multiples of 128"),
        ("int4-g32-scattered", "o_proj': the groups of int4-g32-scattered are scattered"),
    ],
)
def test_a_shard_that_would_cut_a_group(llama, recipe, message):
    with pytest.raises(ValueError, match=message):
        load(llama, (0, 2), **asking_for(recipe))


def test_a_shard_that_would_cut_a_block(llama):
    with pytest.raises(ValueError, match=r"up_proj': a rank would get 192 rows from row 192 on"):
        load(llama, (1, 2), **asking_for({"*.up_proj": "fp8-block"}))


def test_zero_points_that_vllm_would_reorder(tmp_path):
    folder = converted(checkpoints.dense(tmp_path / "source", "falcon"), tmp_path / "zp", "int4-g32-zp")
    with pytest.raises(ValueError, match=r"reorders the rows of layer .*query_key_value"):
        load(folder)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("fp5", "unknown recipe 'fp5'; expected fp6"),
        ("plan.json", "unknown recipe 'plan.json'"),
        ("fp8-sparse", r"layer 'model.layers.0.\S+': .* not 2:4 sparse.*prune"),
        ("fp8-sparse-act", "needs a squared ReLU.*; use fp8"),
        ({DOWN: "fp5"}, f"layer '{DOWN}': unknown recipe"),
        ({DOWN: "fp6", "model.layers.7.mlp.up_proj": "fp6"}, "name model.layers.7.mlp.up_proj; correct"),
        ({"blocks.0.mlp.up_proj": "fp6"}, "name blocks.0.mlp.up_proj; correct the plan"),
    ],
)
def test_a_recipe_that_does_not_fit(llama, recipe, message):
    with pytest.raises(ValueError, match=message):
        load(llama, **asking_for(recipe))


def test_a_pattern_that_matches_nothing(llama):
    for options in (asking_for("fp6", skip="*.vision"), asking_for({"*": "fp6", "*.vision": "fp8"})):
        with pytest.raises(ValueError, match=r"name \*.vision; correct the plan or the pattern"):
            load(llama, **options)


def test_a_recipe_for_a_quantized_checkpoint(llama, fp6, tmp_path):
    for folder in (fp6, exported(llama, tmp_path / "theirs")):
        with pytest.raises(ValueError, match=r"layer 'model.layers.0.*quantized already takes no recipe"):
            load(folder, **asking_for("fp8"))
    with pytest.raises(ValueError, match="quantized already, so it takes no plan"):
        configure(fp6, hf_overrides={"quantization_config_file": "plan.json"})


def test_a_tied_head(tmp_path):
    source = checkpoints.dense(tmp_path, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="'lm_head' shares the embedding table's weight, so leave it dense"):
        load(source, **asking_for({"lm_head": "fp6"}))


def test_quantized_experts(tmp_path):
    source = checkpoints.dense(tmp_path / "source", "qwen3_moe")
    with pytest.raises(ValueError, match=r"experts, such as model.layers.0.mlp.experts.1.up_proj; convert"):
        load(source, **asking_for({"model.layers.0.mlp.experts.1.up_proj": "fp6"}))
    theirs = exported(source, tmp_path / "theirs")
    edit_settings(theirs, lambda settings: settings.update(ignore=["lm_head", "re:.*gate$"]))
    with pytest.raises(ValueError, match=r"experts of 'model.layers.0.mlp.experts.*leave out --quantization"):
        load(theirs, quantization="hemibit")


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}},
    ],
)
def test_another_tools_format_that_hemibit_cannot_run(llama, settings):
    with pytest.raises(ValueError, match="; leave out --quantization hemibit"):
        configure(llama, quantization="hemibit", hf_overrides={"quantization_config": settings})


def test_codes_that_vllm_would_transpose(tmp_path):
    source = checkpoints.dense(tmp_path / "source", "gpt2")
    with pytest.raises(ValueError, match=r"gpt2 model.*serve the dense checkpoint"):
        configure(converted(source, tmp_path / "fp6", "fp6"))


def test_a_class_that_splits_its_weight_in_its_own_way(llama):
    class Own(RowParallelLinear):
        def weight_loader(self, param, loaded_weight):
            super().weight_loader(param, loaded_weight.flip(0))

    def build(kind, recipe):
        with as_rank(config := configure(llama, **asking_for(recipe))):
            return kind(64, 64, quant_config=config.quant_config, prefix=DOWN)

    with pytest.raises(ValueError, match=f"layer '{DOWN}' is a Own, .*; leave it dense"):
        build(Own, {DOWN: "fp6"})
    assert isinstance(build(Own, "fp6").quant_method, UnquantizedLinearMethod)
    assert not isinstance(build(RowParallelLinear, "fp6").quant_method, UnquantizedLinearMethod)


def test_options_of_the_engine_that_the_layers_cannot_honour(fp6, monkeypatch):
    with pytest.raises(ValueError, match="cannot be offloaded; turn offloading off"):
        load(fp6, cpu_offload_gb=1)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="recipe fp6; use one that ends in -invariant"):
        load(fp6)


@pytest.mark.parametrize("version", [(0, 25, 1), (0, 99, 0)])
def test_an_unsupported_vllm_says_so_and_serves_other_methods(llama, fp6, tmp_path, version):
    theirs, text = exported(llama, tmp_path / "theirs"), ".".join(map(str, version))
    configure(llama)  # vLLM has loaded its plugins after this
    try:
        with mock.patch.multiple(vllm, __version__=text, __version_tuple__=version):
            register()
        assert configure(theirs, dtype="bfloat16").quant_config.get_name() == "compressed-tensors"
        for folder, flag in ((fp6, None), (llama, "hemibit"), (theirs, "hemibit")):
            with pytest.raises(ValueError, match=f"works with vLLM .*, and this is {text}; run pip install"):
                configure(folder, quantization=flag)
    finally:
        register()
