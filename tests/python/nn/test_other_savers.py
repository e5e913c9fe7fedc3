"""A state_dict in the hands of other libraries: codes never pass for weights, and no layer is half loaded."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import PyTorchModelHubMixin
from reference import random_layer, same_bits
from safetensors.torch import load_model, save_model
from torch import nn

import hemibit as hb

# All of these have codes of the dense weight's shape: the last because four bytes of codes get four of scale.
LOOKALIKES = [{"layer": "fp8"}, {"layer": "fp8-a16"}, {"layer": "e4m3"}, {"table": "int4-rows"}]


class Net(nn.Module, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(8, 8), nn.Linear(8, 8)


def quantized(recipes):
    net = Net()
    hb.quantize_(net, recipes)
    return net


@pytest.mark.parametrize("recipes", LOOKALIKES, ids=str)
def test_a_dense_model_refuses_codes(recipes, tmp_path, needs):
    accelerate = needs("accelerate")
    net, file = quantized(recipes), str(tmp_path / "model.safetensors")
    net.save_pretrained(tmp_path / "hub")
    save_model(net, file)
    for load in (
        lambda: Net().load_state_dict(net.state_dict(), strict=False),
        lambda: Net().load_state_dict(net.state_dict(), strict=False, assign=True),
        lambda: load_model(Net(), file, strict=False),
        lambda: Net.from_pretrained(tmp_path / "hub"),
        lambda: accelerate.load_checkpoint_in_model(Net(), file, {"": "cpu"}),
        lambda: accelerate.load_checkpoint_in_model(Net(), file),
    ):
        with pytest.raises((RuntimeError, ValueError), match="shape"):
            load()
    load_model(again := quantized(recipes), file)
    assert all(map(torch.equal, again.parameters(), net.parameters()))


def test_diffusers_refuses_codes(tmp_path, needs):
    kind = needs("diffusers").PriorTransformer
    model = kind(num_attention_heads=2, attention_head_dim=4, num_layers=1, embedding_dim=8, num_embeddings=3)
    assert hb.quantize_(model, "fp8").converted
    model.save_pretrained(tmp_path)
    for low_memory in (True, False):
        with pytest.raises((RuntimeError, ValueError), match="shape"):
            kind.from_pretrained(tmp_path, low_cpu_mem_usage=low_memory)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_loading_in_place_into_a_state_dict_never_changes_half_a_layer(tmp_path):
    layer, saved = random_layer(16, 16), random_layer(16, 16)
    x = torch.randn(2, 16).bfloat16()
    before, state = layer(x), layer.state_dict()
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path)
    assert same_bits(layer(x), before)
    layer.load_state_dict(state)
    assert same_bits(layer(x), saved(x))


def test_keep_vars_gives_the_live_weight_which_loads_anywhere():
    layer, other, dense = random_layer(8, 8), random_layer(8, 8), nn.Linear(8, 8, dtype=torch.bfloat16)
    state = layer.state_dict(keep_vars=True)
    assert state["weight"] is layer.weight
    for target in (other, dense):
        target.load_state_dict(state)
        assert torch.equal(target.weight, layer.weight)


def test_accelerate_places_a_layer_but_refuses_to_offload_it(device, tmp_path, needs):
    accelerate, hooks = needs("accelerate"), needs("accelerate.hooks")
    for offload in (accelerate.cpu_offload, lambda net: accelerate.disk_offload(net, tmp_path)):
        with pytest.raises(ValueError, match="cannot be offloaded"):
            offload(quantized({"layer": "fp6"}))
    before, after = quantized({"layer": "fp6"}).layer, nn.Linear(8, 8)
    x = torch.randn(2, 8)
    for layer in (before, after):
        hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(device))
    assert hb.quantize_(after, "fp6").converted
    for layer in (before, after):
        assert layer._old_forward.__func__ is hb.Linear.forward
        torch.testing.assert_close(layer(x), x.to(device) @ layer.dequantize().T + layer.bias)
