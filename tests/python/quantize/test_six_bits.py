"""The recipe 6bit, in each way of converting."""

import pytest
import torch
from language_models import edit_json, load, make
from torch import nn

import hemibit as hb
from hemibit.quantize.convert import recipes_of

ATTENTION = "model.layers.1.self_attn"


def error(w, recipe):
    return (hb.quantize_weight(w, recipe).dequantize() - w).square().sum()


@pytest.mark.parametrize(("outlier", "chosen"), [(1, "e2m3"), (30, "fp6"), (100, "fp6")])
def test_a_layer_gets_the_format_with_less_error(device, outlier, chosen):
    w = torch.randn(64, 1024, device=device)
    w[:, 0] = outlier
    assert hb.quantize_weight(w, "6bit").recipe.name == chosen
    assert error(w, "6bit") == min(error(w, "e2m3"), error(w, "fp6"))


def test_merged_layers_get_the_same_format_however_they_are_converted(run_json, tmp_path):
    model = make(hidden_size=256)
    # Q alone would take e2m3, but the error of V, which arrives later, decides.
    weight = model.get_submodule(f"{ATTENTION}.v_proj").weight.data
    weight.normal_()[:, 0] = 100
    model.save_pretrained(tmp_path / "dense")
    hb.quantize_(model, "6bit")
    names = {name: recipe.name for name, recipe in recipes_of(model).items()}
    assert {name for name in names if names[name] == "fp6"} == {f"{ATTENTION}.{x}_proj" for x in "qkv"}
    assert set(names.values()) == {"fp6", "e2m3"}
    run_json("convert", tmp_path / "dense", tmp_path / "out")
    run_json("convert", tmp_path / "out", tmp_path / "again", "--recipe", "6bit")
    while_loading = load(tmp_path / "dense", quantization_config=hb.HemibitConfig())
    for other in load(tmp_path / "out"), load(tmp_path / "again"), while_loading:
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    edit_json(
        tmp_path / "out/config.json", lambda c: c["quantization_config"]["layers"].update(lm_head="6bit")
    )
    with pytest.raises(ValueError, match="does not tell apart"):
        hb.load_(make(hidden_size=256), tmp_path / "out")


def test_it_needs_weights_to_choose_by():
    with pytest.raises(ValueError, match="name e2m3 or fp6"):
        hb.Linear(8, 8, recipe="6bit")
    assert hb.quantize_(nn.Linear(8, 8, device="meta"), "6bit").converted[0].recipe == "e2m3"
