"""What each rank's layers hold and compute after each way of loading. The newest vLLM runs these too."""

import gc
import pickle
import shutil
import weakref

import checkpoints
import loading
import pytest
import torch
import vllm
from checkpoints import MIXED, OTHER_TOOLS, asking_for, converted, exported, in_transformers
from loading import linear_layers, load, product, quantized_layers
from safetensors.torch import load_file
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

import hemibit as hb
from hemibit.cli import main
from hemibit.integrations.vllm import OLDEST
from hemibit.integrations.vllm.forms import Dense

RECIPES = [
    *("fp6", "e2m1", "e2m2", "e2m3", "e1m1", "e3m3", "e4m3", "fp8-a16"),
    *("fp8", "fp8-fast", "fp8-invariant", "fp6-a8", "fp8-sparse", "fp8-sparse-e5m2"),
    *("int4-g128", "int4-g32-zp", "int8", "int4-g64-scattered", "mxfp4-a8", "mxfp8", "nvfp4", "fp8-block"),
]
PARTS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.dense(tmp_path_factory.mktemp("llama"))


def saved(source, folder, recipe):
    """The model in that recipe, as transformers runs it, and the folder that it is saved in."""
    model = in_transformers(source)
    hb.quantize_(model, hb.recipes.as_recipe(recipe, prune=True))
    model.save_pretrained(folder)
    return model, folder


def assert_same_tensors(model, other):
    found, expected = ({k: t for k, t in each.state_dict().items() if t.numel()} for each in (model, other))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@torch.no_grad()
def assert_computes_as(model, reference):
    """Compares every layer of a whole vLLM model with those of transformers' that it is merged from."""
    for name, layer in linear_layers(model).items():
        parent, dot, leaf = name.rpartition(".")
        x = torch.randn(5, loading.width(layer))
        parts = [reference.get_submodule(f"{parent}{dot}{part}") for part in PARTS.get(leaf, [leaf])]
        expected = torch.cat([part(x) for part in parts], -1)
        torch.testing.assert_close(product(layer, x)[:, : expected.shape[1]], expected, msg=name)


def assert_split_as_dense(folder, scratch, ranks):
    """Each rank computes what it would if vLLM itself had cut the dequantized weights."""
    reference = in_transformers(folder)
    hb.dequantize_(reference)
    reference.save_pretrained(scratch)
    for rank in range(ranks):
        ours, theirs = (linear_layers(load(each, tensor=(rank, ranks))) for each in (folder, scratch))
        assert any(hasattr(layer, "weight_scale") for layer in ours.values())
        for name, layer in ours.items():
            x = torch.eye(loading.width(layer))  # FP8 activations leave it as it is
            rows = getattr(layer, "num_org_embeddings_per_partition", None)
            found, expected = (product(each, x)[:, :rows] for each in (layer, theirs[name]))
            torch.testing.assert_close(found, expected, msg=f"{name} on rank {rank}")


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_computes_as_in_transformers_and_loads_alike_both_ways(llama, tmp_path, recipe):
    reference, folder = saved(llama, tmp_path / "saved", recipe)
    model = load(folder)
    assert len(quantized_layers(model)) == 8
    assert_computes_as(model, reference)
    online = load(llama, **asking_for(recipe, prune=True))
    assert_same_tensors(online, model)
    assert_computes_as(online, reference)


def test_the_flag_alone_means_6bit_and_every_rank_chooses_as_convert_does(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    # Only the first rank's rows of V have outliers.
    key = "model.layers.1.self_attn.v_proj.weight"
    checkpoints.edit_tensors(source, lambda tensors: tensors[key][:64].normal_()[:, 0].fill_(100))
    folder = converted(source, tmp_path / "converted", "6bit")
    assert in_transformers(folder).model.layers[1].self_attn.q_proj.recipe.name == "fp6"
    for rank in (0, 1), (1, 2):
        assert_same_tensors(load(source, rank, quantization="hemibit"), load(folder, rank))


def test_the_formats_that_6bit_chose_are_in_the_compile_caches_key(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")

    def cache_key():
        config = loading.configure(source, quantization="hemibit")
        with loading.as_rank(config):
            loading.get_model(vllm_config=config)
        model = config.model_config
        return model.compile_factors() if hasattr(model, "compile_factors") else model.compute_hash()

    before = cache_key()
    assert cache_key() == before
    checkpoints.edit_tensors(source, lambda t: t["model.layers.0.mlp.down_proj.weight"][:, 0].fill_(5))
    assert cache_key() != before


def test_merged_parts_may_differ_in_recipe_and_the_head_may_be_quantized(llama, tmp_path):
    folder = converted(llama, tmp_path / "mixed", MIXED)
    model = load(folder)
    assert "lm_head" in quantized_layers(model)
    assert_computes_as(model, in_transformers(folder))
    assert_same_tensors(load(llama, **asking_for(MIXED)), model)
    plan = {"quantization_config_file": str(tmp_path / "mixed.json")}
    assert_same_tensors(load(llama, quantization="hemibit", hf_overrides=plan), model)


@pytest.mark.parametrize(
    ("recipe", "narrowing"),
    [
        ({"*": "fp6", "*.mlp.*": "e2m3", "model.layers.1.mlp": "original", "*.1.*.k_proj": "fp8-a16"}, {}),
        ({"model.layers.0.mlp.up_proj": "e2m1", "model.layers.*": "fp6", "lm_head": "e2m3"}, {}),
        ("fp6", {"skip": ["*.k_proj", "model.layers.1.mlp"]}),
        ("fp6", {"only": ["*.mlp", "lm_head"], "skip": "*.0.*.up_proj"}),
    ],
)
def test_patterns_choose_the_layers_that_they_choose_in_transformers(llama, tmp_path, recipe, narrowing):
    hb.quantize_(reference := in_transformers(llama), recipe, **narrowing)
    assert_computes_as(load(llama, **asking_for(recipe, **narrowing)), reference)
    if not narrowing:
        hb.Plan(recipe).save(path := tmp_path / "plan.json")
        plan = {"quantization_config_file": str(path)}
        assert_computes_as(load(llama, quantization="hemibit", hf_overrides=plan), reference)


# Four ranks are more than the key-value heads, which are then repeated.
@pytest.mark.parametrize(("recipe", "ranks"), [(MIXED, 2), (MIXED, 4), ("fp8", 2), ("fp8-sparse", 2)])
def test_ranks_get_the_codes_that_convert_gives(llama, tmp_path, recipe, ranks):
    folder = tmp_path / "converted"
    converted(llama, folder, recipe) if recipe is MIXED else saved(llama, folder, recipe)
    assert_split_as_dense(folder, tmp_path / "dense", ranks)
    last = ranks - 1, ranks
    assert_same_tensors(load(llama, last, **asking_for(recipe, prune=True)), load(folder, last))


@pytest.mark.parametrize(
    ("recipe", "ranks"), [("int4-g32-zp", 4), ("mxfp6", 2), ("nvfp4", 2), ("fp8-block-a16", 2)]
)
def test_groups_and_blocks_are_cut_between_their_scales_in_each_way_of_loading(tmp_path, recipe, ranks):
    source = checkpoints.dense(tmp_path / "source", intermediate_size=512, num_hidden_layers=1)
    folder, rank = converted(source, tmp_path / "converted", {"*": recipe, "lm_head": recipe}), (1, ranks)
    assert_split_as_dense(folder, tmp_path / "dense", ranks)
    assert_same_tensors(
        load(source, rank, **asking_for({"*": recipe, "lm_head": recipe})), load(folder, rank)
    )
    theirs = load(exported(folder, tmp_path / "exported", recipe), rank, quantization="hemibit")
    for layer, same in zip(
        *(linear_layers(each).values() for each in (theirs, load(folder, rank))), strict=True
    ):
        x = torch.randn(3, loading.width(layer))
        torch.testing.assert_close(product(layer, x), product(same, x))


@pytest.mark.filterwarnings("ignore:.*quantizes activations")
@pytest.mark.parametrize("name", sorted(path.name for path in OTHER_TOOLS.iterdir()))
def test_another_tools_checkpoint_computes_as_its_conversion(tmp_path, name):
    source = checkpoints.of_another_tool(name, tmp_path / "source")
    assert main(["convert", str(source), str(tmp_path / "converted")]) == 0
    model = load(source, quantization="hemibit", max_model_len=16)
    assert len(quantized_layers(model)) == 4
    assert_computes_as(model, in_transformers(tmp_path / "converted", dtype=torch.float32))


def test_merged_layers_whose_global_scales_differ_stay_exact(tmp_path):
    source = checkpoints.of_another_tool("modelopt-nvfp4", tmp_path / "source")
    checkpoints.edit_tensors(source, lambda t: t["model.layers.0.self_attn.k_proj.weight_scale_2"].mul_(1.7))
    reference = in_transformers(converted(source, tmp_path / "converted", "nvfp4"), dtype=torch.float32)
    assert_computes_as(load(source, quantization="hemibit", max_model_len=16), reference)


def test_zero_points_are_cut_from_layers_that_are_stored_merged(tmp_path):
    folder = converted(checkpoints.dense(tmp_path / "source", "phi3"), tmp_path / "converted", "int4-g32-zp")
    assert_split_as_dense(folder, tmp_path / "dense", 2)


@pytest.mark.parametrize("kind", ["phi3", "falcon"])
def test_layers_that_are_stored_merged_or_interleaved(tmp_path, kind):
    source = checkpoints.dense(tmp_path / "source", kind)
    folder = converted(source, tmp_path / "converted", "6bit")
    assert_split_as_dense(folder, tmp_path / "dense", 2)
    assert_same_tensors(load(source, (1, 2), quantization="hemibit"), load(folder, (1, 2)))


def test_a_pipeline_stage_loads_its_own_layers(llama, tmp_path):
    whole = load(converted(llama, tmp_path / "mixed", MIXED)).state_dict()
    for rank in range(2):
        for stage in (
            load(tmp_path / "mixed", pipeline=(rank, 2)),
            load(llama, pipeline=(rank, 2), **asking_for(MIXED)),
        ):
            state = stage.state_dict()
            assert {key.split(".")[2] for key in state if ".layers." in key} == {str(rank)}
            torch.testing.assert_close(state, {key: whole[key] for key in state}, rtol=0, atol=0)


def test_sparse_activations_follow_the_models_squared_relu(tmp_path):
    source = checkpoints.dense(tmp_path / "source", "arcee")
    reference, folder = saved(source, tmp_path / "saved", "fp8-sparse-act")
    model = load(folder)
    assert {name.rpartition(".")[2] for name in quantized_layers(model)} == {"up_proj", "down_proj"}
    assert_computes_as(model, reference)
    assert_same_tensors(load(source, **asking_for("fp8-sparse-act")), model)


def test_a_tied_head_routers_and_experts_stay_dense(tmp_path, monkeypatch):
    # vLLM would repack the experts with an operator that is not built.
    monkeypatch.setattr(UnquantizedFusedMoEMethod, "process_weights_after_loading", lambda *_: None)
    source = checkpoints.dense(tmp_path / "source", "qwen3_moe", tie_word_embeddings=True)
    model = load(source, quantization="hemibit")
    assert {name.rpartition(".")[2] for name in quantized_layers(model)} == {"qkv_proj", "o_proj"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_tensors(load(converted(source, tmp_path / "converted", "6bit")), model)


def test_latent_attention_gets_a_weight_only_layer(llama):
    config = loading.configure(llama, **asking_for("fp8"))
    dense, x = torch.randn(64, 128), torch.randn(3, 128)
    with loading.as_rank(config):
        layer = ColumnParallelLinear(128, 64, False, quant_config=config.quant_config, prefix="a.kv_b_proj")
        layer.weight.weight_loader(layer.weight, dense)
        layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(product(layer, x), torch.nn.functional.linear(x, hb.quantize_weight(dense, "fp8-a16")))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-a16"])
def test_compressed_tensors_codes_are_kept(llama, tmp_path, recipe):
    theirs, ours = exported(llama, tmp_path / "theirs", recipe), converted(llama, tmp_path / "ours", recipe)
    assert_same_tensors(load(theirs, (1, 2), quantization="hemibit"), load(ours, (1, 2)))
    assert_computes_as(load(theirs, quantization="hemibit"), in_transformers(ours))


def test_another_tools_checkpoint_is_left_to_vllm_without_the_flag(llama, tmp_path):
    config = loading.configure(exported(llama, tmp_path / "theirs"), dtype="bfloat16")
    assert config.quant_config.get_name() == "compressed-tensors"


def test_fp8_with_one_scale_for_each_layer(llama, tmp_path):
    def one_scale(tensors):
        for key in [key for key in tensors if key.endswith("weight_scale")]:
            tensors[key] = tensors[key].max()
            tensors[key.replace("weight_scale", "input_scale")] = torch.tensor(0.1)

    def as_fp8(settings):
        settings.clear()
        settings.update(quant_method="fp8", activation_scheme="static", ignored_layers=["lm_head"])

    theirs = exported(llama, tmp_path / "theirs")
    checkpoints.edit_tensors(theirs, one_scale)
    checkpoints.edit_settings(theirs, as_fp8)
    with pytest.warns(UserWarning, match="fixed scales for activations"):
        hb.load_(reference := in_transformers(llama), theirs)
    assert_computes_as(load(theirs, quantization="hemibit"), reference)


@pytest.mark.parametrize("stored_as", ["dense", "sparse-24-bitmask"])
def test_compressed_tensors_two_of_four(llama, tmp_path, stored_as):
    def prune(tensors):
        for name in [key.removesuffix(".weight_scale") for key in tensors if key.endswith("weight_scale")]:
            codes = tensors[f"{name}.weight"].view(torch.uint8)
            kept = (torch.rand(codes.numel() // 4, 4).argsort(-1) < 2).view(codes.shape)
            codes *= kept
            if stored_as != "dense":
                mask = (kept.unflatten(1, (-1, 8)) << torch.arange(8)).sum(-1, dtype=torch.uint8)
                values = codes[kept].view(len(codes), -1).view(tensors.pop(f"{name}.weight").dtype)
                parts = {"compressed": values, "bitmask": mask, "shape": torch.tensor(codes.shape)[:, None]}
                tensors.update({f"{name}.{key}": part for key, part in parts.items()})

    sparsity = {"format": stored_as, "sparsity_structure": "2:4", "ignore": ["lm_head"]}
    theirs = exported(llama, tmp_path / "theirs")
    checkpoints.edit_tensors(theirs, prune)
    checkpoints.edit_settings(theirs, lambda settings: settings.update(sparsity_config=sparsity))
    ours = converted(theirs, tmp_path / "ours", "fp8-sparse")
    assert_same_tensors(load(theirs, (1, 2), quantization="hemibit"), load(ours, (1, 2)))


@pytest.mark.parametrize("way", ["stored", "while loading", "after dummy weights"])
def test_reloading_fills_the_same_memory_a_layer_at_a_time(llama, tmp_path, way):
    first, second, options = llama, checkpoints.dense(tmp_path / "second", seed=1), asking_for(MIXED)
    if way == "stored":
        first, second = (converted(each, tmp_path / f"{each.name}-mixed", MIXED) for each in (first, second))
        options = {}
    config = loading.configure(first, load_format="dummy" if "dummy" in way else "auto", **options)
    expected = load(second, (1, 2), **options)
    with loading.as_rank(config, (1, 2)):
        model = loading.get_model(vllm_config=config)
        before = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
        initialize_layerwise_reload(model)
        model.load_weights(sorted(load_file(second / "model.safetensors").items()))
        # A layer that waited for the end would have kept all its dense tensors until then.
        assert not any(model.get_submodule(name).weight.is_meta for name in quantized_layers(expected))
        finalize_layerwise_reload(model, config.model_config)
    assert {key: tensor.data_ptr() for key, tensor in model.state_dict().items()} == before
    assert_same_tensors(model, expected)


def test_one_dense_weight_is_held_at_a_time(llama, monkeypatch):
    seen, most, checked = [], [], Dense.checked

    def counting(form, tensors, shape):
        seen.append(weakref.ref(tensors["weight"]))
        most.append(sum(each() is not None for each in seen))
        return checked(form, tensors, shape)

    monkeypatch.setattr(Dense, "checked", counting)
    load(llama, quantization="hemibit")
    assert most == [1] * 14


def test_a_model_can_be_freed(llama):
    layer = weakref.ref(load(llama, quantization="hemibit").model.layers[0].mlp.gate_up_proj)
    gc.collect()
    assert layer() is None


def test_each_recipe_has_its_own_key_in_the_compile_cache(llama, tmp_path):
    def key(**options):
        # Workers get the configuration pickled.
        config = pickle.loads(pickle.dumps(loading.configure(llama, **options).model_config))
        return (
            config.compute_hash() if vllm.__version_tuple__[:2] == OLDEST else str(config.compile_factors())
        )

    def key_of_plan(recipe):
        hb.Plan({"model.layers.0.mlp.down_proj": recipe}).save(path := tmp_path / "plan.json")
        return key(quantization="hemibit", hf_overrides={"quantization_config_file": str(path)})

    keys = [key(), *(key(**asking_for(each)) for each in ("fp8", "fp8-fast"))]
    keys += map(key_of_plan, ("fp6", "e2m3"))
    assert len(set(keys)) == 5
    assert key_of_plan("fp6") == keys[3]
