import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Ranks, on_each_rank
from reference import ALL_RECIPES, DTYPES, GROUPED, MEAN_ERROR, assert_product, random_layer, same_bits
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import hemibit as hb
from hemibit import parallel
from hemibit.checkpoint.foreign import export
from hemibit.parallel import ColumnParallelLinear, ColwiseParallel, RowParallelLinear, RowwiseParallel

FP8_ACTIVATIONS = ["fp8", "fp8-fast", "fp8-invariant", "fp6-a8"]
SPARSE = [hb.SparseFP8(prune=True), "fp8-sparse-act"]
RECIPES = [*ALL_RECIPES, *FP8_ACTIVATIONS, *SPARSE]
MLP_PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def mesh(request):
    ranks = Ranks("cpu", 2) if request.param == "gloo" else Ranks("cuda", 1)
    yield ranks
    ranks.close()


def two_ranks_only(test):
    return pytest.mark.parametrize("mesh", ["gloo"], indirect=True)(on_each_rank(test))


def own(tensor, mesh, dim=-1):
    return distribute_tensor(tensor.detach(), mesh, [Shard(dim)], src_data_rank=None).to_local()


def gathered(tensor, mesh):
    parts = [torch.empty_like(tensor) for _ in range(mesh.size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def assert_near(y, expected):
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    assert (y.double() - expected.double()).abs().mean() < MEAN_ERROR[y.dtype] * expected.abs().mean()


def mlp(mesh, recipe="fp6", dtype=torch.float16, hidden=96):
    shapes = (hidden, 40), (24, hidden)
    up, down = (random_layer(*shape, recipe, mesh.device_type, dtype) for shape in shapes)
    return nn.Sequential(up, nn.Tanh(), down)


def tokens(mesh, *shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device=mesh.device_type)


@pytest.mark.parametrize("recipe", RECIPES)
@on_each_rank
def test_shards_are_slices_of_the_weight(mesh, recipe):
    for n, k in (64, 256), (37, 47):
        whole = random_layer(n, k, recipe, mesh.device_type)
        for dim, kind in enumerate([ColumnParallelLinear, RowParallelLinear]):
            shard = kind.shard_(copy.deepcopy(whole), mesh)
            assert same_bits(shard.dequantize(), own(whole.dequantize(), mesh, dim))
            assert same_bits(shard.bias, whole.bias if dim else own(whole.bias, mesh))
            assert shard.bias.untyped_storage().nbytes() == shard.bias.nbytes


@pytest.mark.parametrize("recipe", RECIPES)
@on_each_rank
def test_column_parallel_product(mesh, recipe):
    whole, x = random_layer(75, 128, recipe, mesh.device_type, torch.float16), tokens(mesh, 2, 3, 128)
    split = ColumnParallelLinear.shard_(copy.deepcopy(whole), mesh)
    joined = ColumnParallelLinear.shard_(copy.deepcopy(whole), mesh, output_layout=Replicate())
    assert_near(split(x), own(whole(x), mesh))
    assert_near(joined(x), whole(x))


@pytest.mark.parametrize("recipe", RECIPES)
@on_each_rank
def test_row_parallel_product(mesh, recipe):
    whole, x = random_layer(40, 256, recipe, mesh.device_type, torch.float16), tokens(mesh, 5, 256)
    # Each token peaks alike on every rank, so that its slices have the activation scale of the whole.
    x[:, ::64] = 5
    layer = RowParallelLinear.shard_(copy.deepcopy(whole), mesh)
    y = layer(own(x, mesh))
    assert_near(y, whole(x))
    assert (gathered(y, mesh) == y).all()


@pytest.mark.parametrize("dtype", DTYPES)
@on_each_rank
def test_row_parallel_rounds_each_product_and_then_the_sum(mesh, dtype):
    layer = RowParallelLinear.shard_(random_layer(40, 256, "fp6", mesh.device_type, dtype), mesh)
    x = own(tokens(mesh, 5, 256, dtype=dtype), mesh)
    products = gathered(nn.functional.linear(x, layer.weight), mesh)
    assert same_bits(layer(x), (products.float().sum(0) + layer.bias.float()).to(dtype))
    assert same_bits(layer(torch.zeros_like(x)), layer.bias.expand(5, 40))


@two_ranks_only
def test_row_parallel_reduces_in_the_dtype_asked_for(mesh):
    whole = random_layer(40, 256)
    layer = parallelize_module(whole, mesh, RowwiseParallel(reduce_dtype=torch.bfloat16))
    x = own(tokens(mesh, 5, 256, dtype=torch.bfloat16), mesh)
    assert same_bits(layer(x), gathered(nn.functional.linear(x, layer.weight), mesh).sum(0) + layer.bias)


@two_ranks_only
def test_each_rank_scales_its_own_slice_of_a_token(mesh):
    dense = nn.Linear(256, 40, bias=False)
    dense.weight.data[:, :128] = 0
    x = torch.randn(5, 256)
    x[:, 0] = 1e7  # with one scale for the token, this would leave nothing of the rest
    whole = hb.Linear.from_float(dense, "fp8")
    exact = x @ whole.dequantize().T
    assert (whole(x) - exact).norm() > 0.9 * exact.norm()
    assert (RowParallelLinear.shard_(whole, mesh)(own(x, mesh)) - exact).norm() < 0.04 * exact.norm()


@two_ranks_only
def test_uneven_and_empty_shards_and_batches(mesh):
    for hidden in 47, 31:
        whole, x = mlp(mesh, hidden=hidden), tokens(mesh, 3, 40)
        split = parallelize_module(copy.deepcopy(whole), mesh, MLP_PLAN)
        assert_near(split(x), whole(x))
        assert split(x[:0]).shape == (0, 24)
    whole = random_layer(1, 40, dtype=torch.float16)
    head = ColumnParallelLinear.shard_(copy.deepcopy(whole), mesh, output_layout=Replicate())
    assert head.out_features == 1 - mesh.get_local_rank()
    assert_product(head(x), x, whole)


@pytest.mark.parametrize("outer", [Replicate(), Shard(0), Shard(1), Shard(-1)], ids=repr)
@pytest.mark.parametrize("local", [True, False])
@on_each_rank
def test_layouts_and_gradients(mesh, outer, local):
    whole = mlp(mesh)
    whole[0].bias.requires_grad = whole[2].bias.requires_grad = True
    plan = {
        "0": ColwiseParallel(input_layouts=outer, use_local_output=local),
        "2": RowwiseParallel(output_layouts=outer, use_local_output=local),
    }
    split = parallelize_module(copy.deepcopy(whole), mesh, plan)

    def part(tensor):
        return own(tensor, mesh, outer.dim) if outer.is_shard() else tensor.detach()

    x, grad = tokens(mesh, 2, 6, 40).requires_grad_(), tokens(mesh, 2, 6, 24)
    expected = whole(x)
    expected.backward(grad)
    x_part = part(x).requires_grad_()
    y = split(x_part)
    assert isinstance(y, DTensor) != local
    y = y if local else y.to_local()
    y.backward(part(grad))
    assert_near(y, part(expected))
    assert_near(x_part.grad, part(x.grad))
    assert_near(split[0].bias.grad, own(whole[0].bias.grad, mesh))
    assert_near(split[2].bias.grad, whole[2].bias.grad)


@on_each_rank
def test_whole_input_and_unreduced_output(mesh):
    whole, x = random_layer(40, 256, "fp6", mesh.device_type, torch.float16), tokens(mesh, 5, 256)
    layouts = {"input_layout": Replicate(), "output_layout": Partial()}
    y = RowParallelLinear.shard_(copy.deepcopy(whole), mesh, **layouts)(x)
    assert_near(gathered(y, mesh).sum(0), whole(x))


@two_ranks_only
def test_weights_come_from_the_source_rank(mesh):
    torch.manual_seed(mesh.get_local_rank())
    mine = random_layer(16, 32)
    for source in 0, 1, None:
        shard = parallelize_module(copy.deepcopy(mine), mesh, RowwiseParallel(), src_data_rank=source)
        origin = mesh.get_local_rank() if source is None else source
        assert same_bits(shard.dequantize(), own(gathered(mine.dequantize(), mesh)[origin], mesh))
        assert same_bits(shard.bias, gathered(mine.bias, mesh)[origin])


@on_each_rank
def test_behaves_as_a_module(mesh):
    split, x = parallelize_module(mlp(mesh), mesh, MLP_PLAN), tokens(mesh, 3, 40)
    y = split(x)
    assert f"shard {mesh.get_local_rank()} of {mesh.size()} of [96, 40]" in repr(split)
    assert same_bits(copy.deepcopy(split)(x), y)
    assert same_bits(torch.compile(split, fullgraph=True, backend="aot_eager")(x), y)
    for layer in split[0], split[2]:
        with pytest.raises(TypeError, match="x must be a tensor, got list"):
            layer([1.0])
    with torch.inference_mode():
        assert same_bits(split(x), y)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        cast = split(x)
    assert_near(cast, split.to(torch.bfloat16)(x.bfloat16()))


@pytest.mark.parametrize("recipe", ["fp6", "fp8"])
@on_each_rank
def test_state_dict_stands_for_the_whole_layer(mesh, recipe, tmp_path):
    whole, x = mlp(mesh, recipe, hidden=47), tokens(mesh, 3, 40)
    split = parallelize_module(copy.deepcopy(whole), mesh, MLP_PLAN)
    for state in whole.state_dict(), split.state_dict():
        other = parallelize_module(mlp(mesh, recipe, hidden=47), mesh, MLP_PLAN)
        other.load_state_dict(state)
        assert same_bits(other(x), split(x))

    dcp.save(split.state_dict(), checkpoint_id=tmp_path)
    rejoined = mlp(mesh, recipe, hidden=47).state_dict()
    dcp.load(rejoined, checkpoint_id=tmp_path)
    assert all(same_bits(rejoined[key], tensor) for key, tensor in whole.state_dict().items())


@two_ranks_only
def test_a_bare_shard_is_not_loaded(mesh):
    layer = ColumnParallelLinear.shard_(random_layer(16, 32), mesh)
    before = layer.dequantize()
    with pytest.raises(RuntimeError, match=r"weight must be the whole layer's, \[16, 24\], got \[8, 24\]"):
        layer.load_state_dict(random_layer(8, 32).state_dict())
    assert same_bits(layer.dequantize(), before)


@two_ranks_only
def test_bad_requests_change_nothing(mesh):
    layer = random_layer(16, 40)
    with pytest.raises(ValueError, match=r"multiple of 8 inputs .* 40 over 2 ranks gives 20"):
        RowParallelLinear.shard_(layer, mesh)
    with pytest.raises(TypeError, match="must be a DeviceMesh, got ProcessGroup"):
        ColumnParallelLinear.shard_(layer, mesh.get_group())
    with pytest.raises(ValueError, match="one dimension, got 2"):
        ColumnParallelLinear.shard_(layer, init_device_mesh("cpu", (1, 2)))
    with pytest.raises(TypeError, match="must be a placement"):
        ColumnParallelLinear.shard_(layer, mesh, output_layout="replicate")
    with pytest.raises(TypeError, match="reduce_dtype must be"):
        RowParallelLinear.shard_(layer, mesh, reduce_dtype=torch.int32)
    with pytest.raises(TypeError, match="quantize first"):
        ColumnParallelLinear.shard_(nn.Linear(8, 8), mesh)
    assert (type(layer), layer.weight.shape) == (hb.Linear, (16, 40))
    with pytest.raises(ValueError, match="ColumnParallelLinear already"):
        RowParallelLinear.shard_(ColumnParallelLinear.shard_(layer, mesh), mesh)


def dense_mlp(hidden=96, width=40):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, 24)).half()


def saved(model, folder):
    """Each rank writes a file of its own."""
    path = folder / f"{dist.get_rank()}.safetensors"
    hb.save(model, path)
    return path


def assert_same_shards(model, expected):
    state = model.state_dict()
    for key, tensor in expected.state_dict().items():
        assert same_bits(*(t.to_local() if isinstance(t, DTensor) else t for t in (state[key], tensor))), key


@pytest.mark.parametrize("recipe", RECIPES)
@on_each_rank
def test_loading_slices_equals_sharding_the_whole(mesh, recipe, tmp_path):
    for hidden in 96, 47:
        whole, model = mlp(mesh, recipe, hidden=hidden), dense_mlp(hidden)
        parallel.load_(model, saved(whole, tmp_path), mesh, MLP_PLAN)
        split, x = parallelize_module(whole, mesh, MLP_PLAN), tokens(mesh, 3, 40)
        assert_same_shards(model, split)
        assert same_bits(model(x), split(x))


def as_compressed_tensors(model, folder):
    folder = folder / str(dist.get_rank())
    folder.mkdir(exist_ok=True)
    state = {key: t for key, t in model.state_dict().items() if not key.endswith("format")}
    state |= {key: t[:, None] for key, t in state.items() if key.endswith("scale")}
    state |= {key: t.flatten(1) for key, t in state.items() if key.endswith("weight")}
    save_file(state, folder / "model.safetensors")
    settings = export.settings(hb.FP8(), ignore=[])
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


@pytest.mark.parametrize(("recipe", "write"), [("fp6", saved), ("fp8", as_compressed_tensors)])
@two_ranks_only
def test_a_rank_reads_only_its_slice(mesh, recipe, write, tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    whole = nn.Sequential(random_layer(2048, 1024, recipe), nn.Tanh(), random_layer(24, 2048, recipe)).half()
    for styles in MLP_PLAN, {"[02]": RowwiseParallel()}:
        path, model = write(whole, tmp_path), dense_mlp(2048, 1024)
        parallel.load_(copy.deepcopy(model), path, mesh, styles)  # PyTorch reads its modules on first use
        before = bytes_read()
        parallel.load_(model, path, mesh, styles)
        fraction = (bytes_read() - before) / sum(tensor.nbytes for tensor in whole.state_dict().values())
        assert 0.5 < fraction < 0.52, fraction
        assert_same_shards(model, parallelize_module(copy.deepcopy(whole), mesh, styles))


@two_ranks_only
def test_loading_into_another_recipe_converts_whole_layers(mesh, tmp_path):
    path, model, expected = saved(mlp(mesh, "fp8"), tmp_path), mlp(mesh, "fp6").to("meta"), mlp(mesh, "fp6")
    with pytest.raises(ValueError, match="requantize=True"):
        parallel.load_(model, path, mesh, MLP_PLAN)
    parallel.load_(model, path, mesh, MLP_PLAN, requantize=True)
    hb.load_(expected, path, requantize=True)
    assert_same_shards(model, parallelize_module(expected, mesh, MLP_PLAN))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-sparse-act"])
@on_each_rank
def test_a_fused_block_is_sharded_and_squares_once(mesh, recipe, tmp_path):
    def block():
        return nn.Sequential(nn.Linear(40, 96), hb.SquaredReLU(), nn.Linear(96, 24)).half()

    whole, x = block().to(mesh.device_type).requires_grad_(False), tokens(mesh, 3, 40)
    # Each token peaks alike on every rank, so that its slices have the activation scale of the whole.
    whole[0].weight[::48], whole[0].bias[::48] = 0, 4
    assert hb.quantize_(whole, recipe).fused
    parallel.load_(model := block().to("meta"), saved(whole, tmp_path), mesh, MLP_PLAN)
    expected = whole[2](whole[1](whole[0](x)))
    assert_near(model(x), expected)
    assert_near(parallelize_module(whole, mesh, MLP_PLAN)(x), expected)


@on_each_rank
def test_a_quantized_table_stays_whole(mesh, tmp_path):
    def recommender():
        return nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 8))

    whole, ids = recommender(), torch.tensor([1, 9], device=mesh.device_type)
    hb.quantize_(whole, {"0": "int4-rows", "1": "fp6"})
    styles = {"1": ColwiseParallel(output_layouts=Replicate())}
    parallel.load_(model := recommender().to("meta"), saved(whole, tmp_path), mesh, styles)
    assert_near(model(ids), whole.to(mesh.device_type)(ids))
    for style in ColwiseParallel(), RowwiseParallel():
        with pytest.raises(TypeError, match="cannot be sharded"):
            parallelize_module(whole, mesh, {"0": style})


@two_ranks_only
def test_one_ranks_refusal_stops_all_and_changes_no_model(mesh, tmp_path):
    path, model = saved(mlp(mesh), tmp_path), dense_mlp()
    with pytest.raises((FileNotFoundError, ValueError), match=r"absent\.safetensors: no such file"):
        parallel.load_(model, [path, tmp_path / "absent.safetensors"][dist.get_rank()], mesh, MLP_PLAN)
    with pytest.raises(ValueError, match="40 over 2 ranks gives 20"):
        parallel.load_(model, path, mesh, {"2": RowwiseParallel(), "0": RowwiseParallel()})

    state = load_file(path)
    state["0.weight_scale"][-1] = torch.nan  # in the slice of rank 1
    save_file(state, damaged := path.with_suffix(".nan"), safe_open(path, "pt").metadata())
    with pytest.raises(ValueError, match="layer '0': weight_scale must be finite"):
        parallel.load_(model, damaged, mesh, MLP_PLAN)
    assert all(type(model[i]) is nn.Linear and model[i].weight.is_meta for i in (0, 2))

    parallel.load_(model, path, mesh, MLP_PLAN)
    with pytest.raises(ValueError, match="sharded already"):
        parallel.load_(model, path, mesh, MLP_PLAN)


@pytest.mark.parametrize("shard_embedding", [False, True])
@on_each_rank
def test_a_llama_with_mixed_recipes_and_tied_embeddings(mesh, shard_embedding, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=101, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    whole = LlamaForCausalLM(config).to(mesh.device_type).eval()
    # The layers that get no recipe, k_proj and lm_head, go through PyTorch's own styles.
    recipes = {"q_proj": "fp8-a16", "v_proj": "e2m2", "o_proj": "e2m3", "up_proj": "fp6", "down_proj": "fp6"}
    names = {name: name.rpartition(".")[2] for name, _ in whole.named_modules()}
    hb.quantize_(whole, {name: recipes[kind] for name, kind in names.items() if kind in recipes})
    styles = {
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": RowwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(),
        "model.layers.*.mlp.down_proj": RowwiseParallel(),
    }
    if shard_embedding:
        styles["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
        styles["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    with torch.device("meta"):
        model = LlamaForCausalLM(config).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    parallel.load_(model, saved(whole, tmp_path), mesh, styles)

    assert (model.lm_head.weight is model.model.embed_tokens.weight) != shard_embedding
    assert model.model.layers[1].mlp.down_proj.in_features == 96 // mesh.size()
    ids = torch.randint(101, (2, 7), device=mesh.device_type)
    with torch.no_grad():
        assert_near(model(ids).logits, whole(ids).logits)
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(ids, **options), whole.generate(ids, **options))


@pytest.mark.parametrize("recipe", [*GROUPED, "fp8-block"])
@on_each_rank
def test_groups_and_blocks_are_cut_between_their_scales(mesh, recipe, tmp_path):
    whole, x = mlp(mesh, recipe, hidden=767), tokens(mesh, 3, 40)
    split, loaded = parallelize_module(copy.deepcopy(whole), mesh, MLP_PLAN), dense_mlp(767)
    for index, dim in (0, 0), (2, 1):
        assert same_bits(split[index].dequantize(), own(whole[index].dequantize(), mesh, dim))
    assert_near(split(x), whole(x))
    parallel.load_(loaded, saved(whole, tmp_path), mesh, MLP_PLAN)
    assert_same_shards(loaded, split)
    other = parallelize_module(mlp(mesh, recipe, hidden=767), mesh, MLP_PLAN)
    other.load_state_dict(whole.state_dict())
    assert_same_shards(other, split)


@two_ranks_only
def test_a_cut_through_a_group_is_refused(mesh):
    with pytest.raises(ValueError, match=r"multiple of 128 inputs .* 384 over 2 ranks gives 192"):
        RowParallelLinear.shard_(random_layer(16, 384, "int4-g128"), mesh)
    with pytest.raises(ValueError, match=r"multiple of 128 outputs .* 128 over 2 ranks gives 64"):
        ColumnParallelLinear.shard_(random_layer(128, 16, "fp8-block"), mesh)
    with pytest.raises(ValueError, match="scattered over all columns"):
        RowParallelLinear.shard_(random_layer(16, 128, "int4-g32-scattered"), mesh)


@pytest.mark.parametrize("recipe", ["fp6", "fp8", "fp8-sparse-act", "int4-g32-zp", "mxfp4-a8"])
@two_ranks_only
def test_float16_parts_may_overflow_if_their_sum_does_not(mesh, recipe):
    dense = nn.Linear(64, 8, bias=False, dtype=torch.float16)
    dense.weight.data[:] = torch.tensor([112.0] * 32 + [-112.0] * 32)
    whole = hb.Linear.from_float(dense, recipe)
    x = torch.tensor([56.0, 2.0**-7])[:, None].repeat(1, 64).half()
    if recipe == "fp8-sparse-act":
        x[0] = 14
    x[:, 60:] = 0
    expected = whole(x)
    assert expected.isfinite().all()
    assert expected[0].min() > 65504 / 8
    # Each part is up to eight times the sum, and is rounded to eleven bits.
    torch.testing.assert_close(
        RowParallelLinear.shard_(whole, mesh)(own(x, mesh)), expected, rtol=15 * 2**-11, atol=0
    )


@two_ranks_only
def test_data_parallel_training_gives_every_rank_the_first_ones_weights(mesh):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(random_layer(16, 16, dtype=torch.float32, bias=False), nn.Linear(16, 4))
    replicated = DistributedDataParallel(model)
    replicated(torch.randn(2, 16)).sum().backward()
    alone = random_layer(16, 16, dtype=torch.float32)
    dist.broadcast(alone.weight, 0)
    for tensor in (model[0].dequantize(), model[1].weight.grad, alone.dequantize()):
        torch.testing.assert_close(*gathered(tensor, mesh))
