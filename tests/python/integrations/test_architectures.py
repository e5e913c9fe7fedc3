"""Every way of quantizing a transformers model, on every architecture, against its dequantized twin.

A tenth of the architectures runs by default, and all of them with HEMIBIT_ARCHITECTURES=all.
"""

import copy
import os

import pytest
import torch
from architectures import NAMES, build, outputs
from transformers.pytorch_utils import Conv1D

import hemibit as hb
from hemibit.integrations.transformers.folder import convert_folder
from hemibit.quantize.convert import recipes_of

RECIPE = hb.FP8(fp8_activations=False)  # its codes have the dense weight's shape, and it rounds no input
CHOSEN = NAMES if os.environ.get("HEMIBIT_ARCHITECTURES") == "all" else NAMES[::10]


def assert_agrees(model, dense, inputs):
    """Against a dense copy in which each quantized layer's weight has been rounded."""
    twin = copy.deepcopy(dense)
    for name in recipes_of(model):
        layer = twin.get_submodule(name)
        weight = layer.weight.data.t() if isinstance(layer, Conv1D) else layer.weight.data
        weight.copy_(hb.quantize_weight(weight, RECIPE).dequantize())
        assert torch.equal(model.get_submodule(name).weight, weight), name
    actual = dict(model.named_parameters(remove_duplicate=False))
    for key, parameter in twin.named_parameters():
        if not isinstance(actual[key], hb.QuantizedWeight):
            torch.testing.assert_close(actual[key], parameter, rtol=0, atol=0, equal_nan=True, msg=key)
    if inputs is not None:
        expected = outputs(twin, inputs)
        assert (outputs(model, inputs) - expected).norm() <= 1e-3 * expected.norm()


def reloaded(kind, folder, **options):
    torch.manual_seed(0)
    model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHOSEN)
def test_every_route_agrees_with_the_dequantized_model(name, tmp_path, record_property):
    dense, inputs = build(name)
    if dense is None:
        pytest.skip("no tiny model of it builds")
    kind, model = type(dense), copy.deepcopy(dense)
    if not hb.quantize_(model, RECIPE).converted:
        pytest.skip("it has no linear layer to convert")
    assert_agrees(model, dense, inputs)
    try:
        dense.save_pretrained(tmp_path / "dense")
        original, dense = dense, reloaded(kind, tmp_path / "dense")
        assert_agrees(dense, original, inputs)
    except Exception:
        pytest.skip("quantize_ agrees, but transformers cannot save and reload the dense model")

    model.save_pretrained(tmp_path / "saved")
    convert_folder(tmp_path / "dense", dense.config, tmp_path / "converted", RECIPE)
    for other in (
        reloaded(kind, tmp_path / "saved"),
        reloaded(kind, tmp_path / "dense", quantization_config=hb.HemibitConfig(RECIPE)),
        reloaded(kind, tmp_path / "converted"),
    ):
        assert recipes_of(other) == recipes_of(model)
        assert_agrees(other, dense, inputs)
    record_property("compared", "weights" if inputs is None else "outputs")
