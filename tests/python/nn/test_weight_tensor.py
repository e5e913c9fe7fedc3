"""A quantized weight or table as a tensor: other code reads it, writes it, moves it and asks about it."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.multiprocessing
import torch.nn.functional as F
from reference import assert_product, random_layer, same_bits
from safetensors.torch import save_file
from torch import nn

import hemibit as hb

RECIPES = ["fp6", "fp8", hb.SparseFP8(prune=True), "int4-rows"]


def quantized(values, recipe):
    if "rows" in str(recipe).lower():
        return hb.Embedding.from_pretrained(values, recipe=recipe)
    dense = nn.Linear(1, 1, bias=False)
    dense.weight = nn.Parameter(values)
    return hb.Linear.from_float(dense, recipe)


@pytest.fixture(params=RECIPES, ids=str)
def module(request, device):
    return quantized(torch.randn(12, 16, device=device, dtype=torch.bfloat16), request.param)


READS = {
    "matmul": lambda w: torch.ones(3, 16, dtype=w.dtype, device=w.device) @ w.t(),
    "cat": lambda w: torch.cat([w, w.data, w[:2]]),
    "slices": lambda w: w[1:5, ::2].t()[3] + 1,
    "index": lambda w: w[torch.tensor([3, 0], device=w.device)],
    "chunks": lambda w: torch.stack(w.chunk(3)),
    "reshape": lambda w: w.t().reshape(-1).view(4, -1) * 2,
    "einsum": lambda w: torch.einsum("nk,mk->nm", w, w.detach()),
    "float": lambda w: w.float().norm(dim=1),
    "double": lambda w: w.to(torch.float64),
    "clone": lambda w: w.clone(),
    "like": lambda w: torch.ones_like(w) + w.new_zeros(16),
    "list": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().float().numpy()),
    "as input": lambda w: F.linear(w, w.clone()),
    "embedding": lambda w: F.embedding(torch.tensor([3, 0], device=w.device), w),
    "copied from": lambda w: torch.empty(12, 16, device=w.device).copy_(w),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_read_gives_the_result_for_the_dequantized_values(module, mode):
    for name, read in READS.items():
        with mode():
            result, expected = read(module.weight), read(module.dequantize())
        assert type(result) is torch.Tensor, name
        assert same_bits(result, expected), name


def test_it_describes_itself_as_the_dense_weight_would(module, device):
    (weight,) = module.parameters()
    assert weight is module.weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device.type) == ((12, 16), torch.bfloat16, device)
    assert not weight.requires_grad
    assert all(type(tensor) is torch.Tensor for tensor in module.state_dict().values())


def set_data(w, values):
    w.data = values


def add_to_data(w, values):
    w.data += values


def set_rows(w, values):
    w[2:5] = values[2:5]


WRITES = {
    "copy_": lambda w, values: w.copy_(values),
    "data": set_data,
    "data +=": add_to_data,
    "data.mul_": lambda w, _: w.data.mul_(-3),
    "initializer": lambda w, _: nn.init.uniform_(w, -1, 1),
    "out": lambda w, values: torch.add(values, 1, out=w),
    "foreach": lambda w, values: torch._foreach_add_([w], [values]),
    "rows": set_rows,
    "transpose": lambda w, values: w.t().add_(values.t()),
    "view of a view": lambda w, _: w.data.view(-1)[16:32].fill_(2),
    "chunk": lambda w, _: w.chunk(2)[1].zero_(),
    "view's data": lambda w, values: add_to_data(w[3], values[3]),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_quantized_into_the_same_storage(module, write, mode):
    before, address, view = module.dequantize(), module.weight.codes.data_ptr(), module.weight.t()
    values, dense = torch.randn_like(before) * 3, before.clone()
    for target in (dense, module.weight):
        torch.manual_seed(1)
        with mode():
            WRITES[write](target, values)
    changed = (dense != before).any(dim=1, keepdim=True)
    expected = torch.where(changed, quantized(dense, module.recipe).dequantize(), before)
    assert changed.any()
    assert same_bits(module.dequantize(), expected)
    assert torch.equal(view, expected.t())
    assert module.weight.codes.data_ptr() == address


def test_a_refused_write_changes_nothing(module):
    before = module.dequantize()
    with pytest.raises(ValueError, match="must be finite"):
        module.weight[3, 3] = torch.nan
    with pytest.raises(RuntimeError, match="in place"):
        module.weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        module.weight.to("cpu", torch.float32).numpy()[0] = 0
    assert same_bits(module.dequantize(), before)


def test_a_sparse_weight_refuses_dense_values():
    layer = quantized(hb.sparse.prune(torch.randn(8, 16)), "fp8-sparse")
    with pytest.raises(ValueError, match="prune"):
        layer.weight.add_(1)


def test_a_change_that_rounding_loses_is_not_lost_in_silence():
    layer = random_layer(64, 64, dtype=torch.float32)
    with pytest.warns(UserWarning, match="lost much of a small change.*dequantize_"):
        layer.weight.data += 1e-3 * torch.randn(64, 64)
    with warnings.catch_warnings(action="error"):
        layer.weight.data += torch.randn(64, 64)


def test_data_of_another_shape_or_dtype_is_taken_over(module):
    weight, before = module.weight, module.dequantize()
    weight.data = weight.data.float()
    assert module.dtype == module.dequantize().dtype == torch.float32
    assert same_bits(module.dequantize(torch.bfloat16), before)
    weight.data = torch.cat([weight, torch.zeros_like(weight)])
    assert module.weight is weight
    assert same_bits(module.dequantize(torch.bfloat16), torch.cat([before, torch.zeros_like(before)]))


def test_an_assigned_parameter_is_quantized(module):
    values, recipe = torch.randn_like(module.dequantize()), module.recipe
    module.weight = nn.Parameter(values)
    assert same_bits(module.dequantize(), quantized(values, recipe).dequantize())


def test_a_plain_parameter_that_is_given_a_weights_storage_raises_when_used():
    dense, layer = nn.Linear(8, 8), random_layer(8, 8, dtype=torch.float32)
    dense.weight.data = layer.weight.data
    for use in (lambda: dense(torch.ones(8)), lambda: dense.weight + 1, dense.weight.data.zero_):
        with pytest.raises(RuntimeError, match="storage of a quantized weight"):
            use()


def test_safetensors_refuses_the_tensor_itself(tmp_path):
    with pytest.raises(RuntimeError, match="storage"):
        save_file({"weight": random_layer(8, 8).weight}, tmp_path / "file")


@pytest.mark.parametrize("recipe", ["fp6", "fp8-a16"])
def test_a_weight_moved_alone_works_there(device, recipe):
    layer = random_layer(70, 100, recipe)
    for move in (
        lambda w: w.to(device),
        lambda w: w.to(device, torch.float16),
        getattr(torch.Tensor, device),
    ):
        weight = move(layer.weight)
        assert isinstance(weight, hb.QuantizedWeight)
        assert same_bits(weight.cpu().rows(), layer.weight.rows())
        moved = copy.deepcopy(layer)
        for parameter in moved.parameters():
            parameter.data = move(parameter.data)
        x = torch.randn(3, 100, device=device, dtype=weight.dtype)
        assert_product(moved(x), x, moved)
        assert same_bits(F.linear(x, weight, moved.bias), moved(x))


def test_the_weight_is_frozen(module):
    with pytest.raises(RuntimeError, match=r"frozen.*hb\.dequantize_"):
        module.requires_grad_()
    with pytest.raises(RuntimeError, match="frozen"):
        module.weight.requires_grad = True


def test_copies_and_pickles_stay_quantized(module):
    for same in (copy.deepcopy(module.weight), pickle.loads(pickle.dumps(module.weight))):
        assert (type(same), same.recipe) == (type(module.weight), module.recipe)
        assert isinstance(same, nn.Parameter)
        assert torch.equal(same, module.weight)
        same.zero_()
        assert module.weight.any()
    assert same_bits(pickle.loads(pickle.dumps(module.weight[2])), module.dequantize()[2])


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return F.linear(self.called(x), self.called.weight) @ self.read.weight.t()[:, :8]


def test_reading_on_every_pass_warns_once_and_names_the_layer():
    model, x = Reader(), torch.randn(2, 16)
    hb.quantize_(model, "fp6")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(5):
            model.called.weight.sum()
            model(x)
    (warning,) = caught
    assert "Reader reads read.weight in its forward pass" in str(warning.message)


@pytest.mark.filterwarnings("ignore:Reader reads")
def test_a_model_that_reads_a_weight_compiles_exports_and_has_gradients(device):
    model, x = Reader().to(device), torch.randn(2, 16, device=device, requires_grad=True)
    hb.quantize_(model, "fp6")
    twin = copy.deepcopy(model)
    hb.dequantize_(twin)
    expected = twin(x), *torch.autograd.grad(twin(x).sum(), x)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for same in (model, compiled):
        torch.testing.assert_close((same(x), *torch.autograd.grad(same(x).sum(), x)), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected[0])


@pytest.mark.filterwarnings("ignore:MultiheadAttention reads")
def test_fused_attention_reads_its_projection():
    attention, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    assert hb.quantize_(attention, "fp6", lambda *_: True).converted
    twin = copy.deepcopy(attention)
    hb.dequantize_(twin)
    with torch.no_grad():
        torch.testing.assert_close(attention(x, x, x), twin(x, x, x))


def test_dense_values_can_stand_in_for_one_call():
    layer, x, values = random_layer(8, 8, dtype=torch.float32), torch.randn(2, 8), torch.randn(8, 8)
    y = torch.func.functional_call(layer, {"weight": values}, x)
    assert same_bits(y, F.linear(x, values, layer.bias))
    assert isinstance(layer.weight, hb.QuantizedWeight)


@pytest.mark.parametrize("recipe", ["fp6", "fp8", hb.SparseFP8(prune=True)], ids=str)
def test_a_weight_from_codes(device, recipe):
    layer = random_layer(12, 20, recipe, device)
    state = layer.state_dict()
    weight = hb.weight_from_codes(state["weight"], state["weight_scale"], recipe, 20)
    assert same_bits(weight.dequantize(), layer.dequantize())
    with pytest.raises(ValueError, match="weight must be"):
        hb.weight_from_codes(state["weight"], state["weight_scale"], recipe, 64)


def check_in_worker(model, ids, expected):
    assert torch.equal(model(ids), expected)


def test_a_model_passes_to_a_spawned_process():
    model, ids = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 8)), torch.arange(9)
    hb.quantize_(model, {"0": "int8-rows", "1": "fp6"})
    spawn = torch.multiprocessing.get_context("spawn")
    worker = spawn.Process(target=check_in_worker, args=(model, ids, model(ids).detach()))
    worker.start()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.gpu
def test_a_full_gpu_raises_pytorchs_own_error():
    layer = random_layer(1 << 18, 16, device="cuda")
    table = hb.Embedding(2, 1 << 18, device="cuda")
    many = 1 << 20
    for call in (
        lambda: layer(torch.zeros(many, 16, device="cuda", dtype=layer.dtype)),
        lambda: table(torch.zeros(many, device="cuda", dtype=torch.int64)),
        lambda: hb.fp8.matmul(*[*hb.fp8.quantize(torch.ones(many, 16, device="cuda"))] * 2),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            call()
