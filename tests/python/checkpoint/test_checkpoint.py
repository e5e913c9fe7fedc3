"""hb.save and hb.load_."""

import copy
import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import hemibit as hb
from hemibit.checkpoint.reader import open_checkpoint
from hemibit.checkpoint.tensor_files import StoredTensor, read_header

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"
MIXED = {"1": "fp6", "3": "fp8", "4": "e4m3"}


def make(width=24):
    """Three layers between an embedding and the head that is tied to it."""
    model = nn.Sequential(
        nn.Embedding(10, width),
        nn.Linear(width, 20),
        nn.BatchNorm1d(20),
        nn.Linear(20, 7, bias=False),
        nn.Linear(7, width),
        nn.Linear(width, 10, bias=False),
    )
    model[5].weight = model[0].weight
    return model.eval()


def output(model):
    return model(torch.arange(10, device=model[0].weight.device))


def quantized(recipe=MIXED):
    model = make()
    model[2].running_mean.normal_()
    hb.quantize_(model, recipe)
    return model


def edit(path, change):
    """Rewrites a file after `change(tensors, manifest)`."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    manifest = json.loads(safe_open(path, "pt").metadata()["hemibit"])
    change(tensors, manifest)
    save_file(tensors, path, {"hemibit": json.dumps(manifest)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.safetensors"


@pytest.mark.parametrize(
    "recipe", ["fp6", "e2m0", "e3m3", "e4m3", "fp6-a8", "fp8", "fp8-fast", "fp8-invariant", "fp8-a16", MIXED]
)
@pytest.mark.parametrize("start", ["float", "meta", "quantized"])
def test_round_trip(path, device, recipe, start):
    saved = quantized(recipe).to(device)
    hb.save(saved, path)
    with torch.device("meta" if start == "meta" else device):
        model = quantized(recipe) if start == "quantized" else make()
    hb.load_(model, str(path), device=device)
    assert torch.equal(output(model), output(saved))
    assert str(model) == str(saved)
    assert model[5].weight is model[0].weight


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_tables_beside_linear_layers(path, start):
    def recommender():
        return nn.Sequential(nn.EmbeddingBag(10, 8), nn.Linear(8, 4))

    saved, bags = recommender(), torch.tensor([[1, 2], [9, 0]])
    hb.quantize_(saved, {"0": "int4-rows", "1": "fp6"})  # rows of 8 bytes, as wide as the table
    hb.save(saved, path)
    with torch.device(start):
        model = recommender()
    hb.load_(model, path)
    assert torch.equal(model(bags), saved(bags))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        recommender().load_state_dict(load_file(path), strict=False)


def test_a_bare_layer_and_a_shared_one(path):
    for wrap in (lambda layer: layer, lambda layer: nn.Sequential(layer, layer)):
        saved, model, x = wrap(nn.Linear(8, 8)), wrap(nn.Linear(8, 8)), torch.randn(2, 8)
        hb.quantize_(saved, "fp8")
        hb.save(saved, path)
        hb.load_(model, path)
        assert len(load_file(path)) == 4
        assert torch.equal(model(x), saved(x))


def test_the_file_depends_on_no_device_or_dtype(tmp_path, device):
    layer = hb.Linear.from_float(nn.Linear(72, 100, bias=False), "fp6")
    hb.save(layer, tmp_path / "a")
    hb.save(copy.deepcopy(layer).to(device, torch.bfloat16), tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    model = nn.Linear(72, 100, bias=False, dtype=torch.float16)
    hb.load_(model, tmp_path / "a")
    assert model.dtype == torch.float16
    assert torch.equal(model.dequantize(torch.float32), layer.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize(
    "recipe", ["fp6", "e2m2", "fp6-a8", "fp8", "fp8-a16", hb.SparseFP8(prune=True)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_across_devices_and_into_a_captured_graph(tmp_path, recipe, dtype):
    dense = nn.Linear(264, 200, dtype=dtype)
    on_cpu = hb.Linear.from_float(dense, recipe)
    on_gpu = hb.Linear.from_float(dense.cuda(), recipe)
    hb.save(on_cpu, tmp_path / "cpu")
    hb.save(on_gpu, tmp_path / "gpu")
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "gpu").read_bytes()
    hb.load_(back := nn.Linear(264, 200, dtype=dtype), tmp_path / "gpu")
    assert torch.equal(back.dequantize(), on_cpu.dequantize())

    served = hb.Linear.from_float(nn.Linear(264, 200, device="cuda", dtype=dtype), recipe)
    x = torch.randn(4, 264, device="cuda", dtype=dtype)
    with torch.no_grad():
        served(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = served(x)
        hb.load_(served, tmp_path / "cpu")
        graph.replay()
        assert torch.equal(y, on_gpu(x))


def test_quantized_layers_keep_their_storage_and_recipe(path):
    saved, model = quantized("fp8"), quantized("fp8-a16")
    hb.save(saved, path)
    address = model[1].weight.codes.data_ptr()
    hb.load_(model, path)
    assert (model[1].weight.codes.data_ptr(), model[1].recipe.name) == (address, "fp8-a16")
    assert torch.equal(model[1].dequantize(), saved[1].dequantize())
    with pytest.raises(ValueError, match=r"'1' is stored as fp8, so making it fp6 rounds"):
        hb.load_(quantized("fp6"), path)


def test_a_plain_state_dict_loads_into_a_quantized_model(path):
    saved, model = (hb.Linear.from_float(nn.Linear(8, 8), "fp8") for _ in range(2))
    save_file(saved.state_dict(), path)
    hb.load_(model, path)
    assert torch.equal(model.dequantize(), saved.dequantize())
    with pytest.raises(ValueError, match="weight_scale"):
        hb.load_(nn.Linear(8, 8), path)


@pytest.mark.parametrize(("recipe", "bits"), [("e2m0", 3), ("e2m2", 5), ("fp6", 6), ("fp8", 8)])
def test_size(path, recipe, bits):
    hb.save(hb.Linear.from_float(nn.Linear(520, 300, bias=False), recipe), path)
    assert 1 <= path.stat().st_size / (300 * 520 * bits / 8 + 300 * 4) < 1.02


@pytest.mark.parametrize("recipe", ["fp6", "e4m3", "fp8"])
def test_a_float_model_cannot_take_the_codes_for_weights(path, recipe):
    hb.save(quantized(recipe), path)
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.weight"):
        make().load_state_dict(load_file(path), strict=False)


def test_slices_of_a_stored_layer(path):
    saved = quantized("fp8")
    hb.save(saved, path)
    codes = open_checkpoint(path).layers["1"].parts["weight"].read(slice(4, 9), slice(8, 16))
    assert torch.equal(codes.float(), saved.state_dict()["1.weight"][4:9, 8:16].float())


def test_version_1():
    with torch.device("meta"):
        model = nn.ModuleDict({"a": nn.Linear(4, 1), "b": nn.Linear(2, 2, bias=False)})
    hb.load_(model, FIXTURE)
    assert [layer.recipe.name for layer in model.values()] == ["fp6", "fp8-a16"]
    assert model.a.dequantize().tolist() == [[56, -1, 0.125, 6]]
    assert model.a.bias.tolist() == [0.25]
    assert model.b.dequantize().tolist() == [[448, -1.5], [7, 112]]


def set_nan(tensor):
    tensor.view(-1)[-1] = torch.nan


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, m: t.pop("4.weight_scale"), "layer '4'.*no weight_scale"),
        (lambda t, m: t.pop("4.weight"), "layer '4'.*no weight"),
        (lambda t, m: [t.pop(k) for k in list(t) if k.startswith("3.")], "layer '3' has no weight"),
        (lambda t, m: t.pop("4.bias"), "lacks 4.bias"),
        (lambda t, m: t.pop("0.weight"), "lacks 0.weight"),
        (
            lambda t, m: t.update({"4.weight_scale": torch.ones(23)}),
            r"layer '4': weight_scale must be \[24\]",
        ),
        (lambda t, m: t.update({"4.bias": torch.ones(1)}), r"4.bias as torch.float32 \[1\]"),
        (lambda t, m: t.update({"4.bias": torch.ones(24).long()}), "4.bias as torch.int64"),
        (lambda t, m: t.update({"9.bias": torch.ones(1)}), "9.bias, which the model has no place for"),
        (lambda t, m: set_nan(t["4.weight_scale"]), "layer '4': weight_scale must be finite"),
        (lambda t, m: set_nan(t["3.weight"]), "layer '3': weight must be finite"),
        (lambda t, m: m["layers"].update({"4": "e5m2"}), "layer '4'.*stored weight is e4m3"),
        (lambda t, m: m["layers"].update({"4": "nf4"}), "layer '4': unknown recipe"),
        (lambda t, m: m["layers"].update({"9": "fp6"}), "'9': the model has no such layer"),
        (lambda t, m: m["layers"].pop("3"), "3.weight_scale"),
        (lambda t, m: m.update(version=2), "format version 2.*upgrade"),
        (lambda t, m: m.update(version="1"), "format version"),
        (lambda t, m: m.update(layers=[]), "'layers'"),
        (lambda t, m: m.update(spare=[[]]), "'spare'"),
    ],
)
def test_damage_is_refused_before_the_model_changes(path, change, message):
    hb.save(quantized(), path)
    edit(path, change)
    model = make()
    before = output(model)
    with pytest.raises(ValueError, match=message):
        hb.load_(model, path)
    assert torch.equal(output(model), before)
    assert not any(isinstance(module, hb.Linear) for module in model)


def test_a_width_that_packs_into_as_many_bytes_is_refused(path):
    hb.save(hb.Linear.from_float(nn.Linear(8, 4), "fp6"), path)
    with pytest.raises(ValueError, match="takes 7 inputs, but the stored one takes 8"):
        hb.load_(nn.Linear(7, 4), path)


def test_a_buffer_that_no_checkpoint_fills_is_refused(path):
    hb.save(quantized(), path)
    model = make()
    model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="buffer table"):
        hb.load_(model, path)


def test_a_refused_save_leaves_the_earlier_file(path):
    path.write_text("earlier")
    with pytest.raises(ValueError, match="meta device"):
        hb.save(quantized().to("meta"), path)
    with pytest.raises(OSError, match="it is a folder"):
        hb.save(quantized(), path.parent)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        hb.save(quantized().state_dict(), path)
    assert [(file, file.read_text()) for file in path.parent.iterdir()] == [(path, "earlier")]


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../m.safetensors", "points outside its folder"),
        ("{path}", "points outside its folder"),
        ("pytorch_model.bin", "not a .safetensors file"),
        ("b.safetensors", "b.safetensors: no such file"),
        ("a.safetensors", "a.safetensors lacks more"),
        (3, "weight_map"),
    ],
)
def test_a_bad_shard_index(path, shard, message):
    folder = path.parent / "model"
    folder.mkdir()
    hb.save(quantized(), path)
    hb.save(quantized(), folder / "a.safetensors")
    places = {"0.weight": "a.safetensors", "more": str(path) if shard == "{path}" else shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        hb.load_(make(), folder)


def test_a_pickle_is_never_opened(tmp_path):
    torch.save(make().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickles"):
        hb.load_(make(), tmp_path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        hb.load_(make(), tmp_path / "pytorch_model.bin")


def small_model():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4)))
    hb.quantize_(model, "fp6")
    return model


def test_a_load_reads_one_version_of_a_file_that_is_replaced_meanwhile(tmp_path, monkeypatch):
    first, second, model, path = small_model(), small_model(), small_model(), tmp_path / "latest"
    hb.save(first, path)
    read = StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda *args: hb.save(second, path) or read(*args))
    hb.load_(model, path)
    assert all(map(torch.equal, model.parameters(), first.parameters()))


def test_a_file_that_is_written_over_in_place_is_refused(tmp_path):
    hb.save(small_model(), tmp_path / "a")
    stored = read_header(tmp_path / "a").tensors["0.weight"]
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes() + b" ")
    with pytest.raises(ValueError, match="written to while it was being read"):
        stored.read()


def test_saving_and_loading_in_threads(tmp_path):
    model, targets = small_model(), [small_model() for _ in range(16)]
    keys, filters = list(model.state_dict()), list(warnings.filters)

    def round_trip(target):
        hb.save(model, tmp_path / "shared")
        hb.load_(target, tmp_path / "shared")
        return list(model.state_dict())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, targets)) == [keys] * len(targets)
    assert all(all(map(torch.equal, each.parameters(), model.parameters())) for each in targets)
    assert warnings.filters == filters
