"""Faults that recur in the modules and saved state of quantized layers, looked for in every recipe."""

import copy
import importlib.resources
import runpy
import subprocess
import sys

import pytest
import torch
from catalogue import PRODUCTS, Setting
from catalogue.products import BLOCKS, LAYERS
from reference import ALL_RECIPES, random_layer, same_bits
from safetensors.torch import save_file

import hemibit as hb
from hemibit.ops import native
from hemibit.recipes import as_recipe

FORMATS = [*ALL_RECIPES, "fp8", "fp6-a8", "fp8-sparse", "fp8-sparse-act"]
TABLES = ["int8-rows", "int4-rows", "int2-rows"]

READER = """
import safetensors.torch, torch
states = [torch.load("state.pt", weights_only=True), safetensors.torch.load_file("state.safetensors")]
import hemibit as hb
cases = torch.load("cases.pt", weights_only=True)
for state in states:
    modules = torch.nn.ModuleDict({
        name: (hb.Embedding if "rows" in name else hb.Linear)(256, 256, dtype=torch.bfloat16, recipe=name)
        for name in cases
    })
    modules.load_state_dict(state)
    print(sum(torch.equal(modules[name](x), y) for name, (x, y) in cases.items()))
"""


def layer_in(recipe, n, k, **options):
    return random_layer(n, k, as_recipe(recipe, prune=True), **options)


def test_every_format_is_plain_tensors_that_a_new_process_reads(tmp_path):
    x, indices = torch.randn(3, 256).bfloat16(), torch.arange(256)
    modules = torch.nn.ModuleDict({recipe: layer_in(recipe, 256, 256) for recipe in FORMATS})
    for recipe in TABLES:
        modules[recipe] = hb.Embedding.from_pretrained(torch.randn(256, 256).bfloat16(), recipe=recipe)
    inputs = {name: indices if name in TABLES else x for name in modules}
    torch.save({name: (given, modules[name](given)) for name, given in inputs.items()}, tmp_path / "cases.pt")
    torch.save(modules.state_dict(), tmp_path / "state.pt")
    save_file(modules.state_dict(), tmp_path / "state.safetensors")
    equal = subprocess.check_output([sys.executable, "-c", READER], cwd=tmp_path, text=True)
    assert equal.split() == [str(len(modules))] * 2


@pytest.mark.parametrize("recipe", FORMATS)
def test_scales_are_never_dropped_or_guessed(recipe):
    source, layer = layer_in(recipe, 64, 256), layer_in(recipe, 64, 256)
    state = source.state_dict()
    scale = state.pop("weight_scale")
    for wrong in ({}, {"weight_scale": scale[:63]}, {"weight_scale": scale[:1]}):
        with pytest.raises(RuntimeError, match="weight_scale"):
            layer.load_state_dict(state | wrong, strict=False)
    for form in (scale, scale.unsqueeze(1), scale.bfloat16(), scale.bfloat16().unsqueeze(1)):
        layer.reset_parameters()
        layer.load_state_dict(state | {"weight_scale": form})
        assert same_bits(layer.dequantize(), source.dequantize())


@pytest.mark.parametrize("recipe", FORMATS)
def test_a_weight_cut_in_eight_either_way_is_eight_layers(recipe):
    whole = layer_in(recipe, 512, 512, bias=False)
    state, dense = whole.state_dict(), whole.dequantize()
    for axis, (n, k) in enumerate([(64, 512), (512, 64)]):
        shard = hb.Linear(k, n, False, dtype=whole.dtype, recipe=recipe)
        for i in range(8):
            scale = state["weight_scale"].chunk(8)[i] if axis == 0 else state["weight_scale"]
            shard.load_state_dict(
                state | {"weight": state["weight"].chunk(8, axis)[i], "weight_scale": scale}
            )
            assert same_bits(shard.dequantize(), dense.chunk(8, axis)[i])


@pytest.mark.parametrize("name", [*LAYERS, *BLOCKS, *TABLES])
def test_grad_modes_copies_and_moves_change_no_result(device, name):
    if name in TABLES:
        module = hb.EmbeddingBag.from_pretrained(torch.randn(9, 40, device=device), recipe=name)
        x = torch.randint(9, (3, 2), device=device)
    else:
        operation = PRODUCTS[name](Setting(70, 100, device))
        module, x = operation.module, operation.tokens(3)
    expected = module(x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert same_bits(module(x), expected)
            moved = copy.deepcopy(module).cpu().float().to(device, expected.dtype)
        assert same_bits(moved(x), expected)


def test_a_library_that_does_not_load_is_an_import_error_that_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "libhemibit_torch.so").write_bytes(b"built for another machine")
    monkeypatch.setattr(importlib.resources, "files", lambda _: tmp_path)
    with pytest.raises(ImportError, match=r"did not load under PyTorch .* needs PyTorch 2\.11 or later"):
        runpy.run_path(native.__file__)
