"""Choosing layers by patterns: in `quantize_`, mappings, plans, `HemibitConfig` and the commands."""

import json

import pytest
from language_models import load, make
from torch import nn

import hemibit as hb
from hemibit.quantize.convert import recipes_of

CPU = ("--device", "cpu")


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(16, 16) for name in names})


@pytest.fixture
def model():
    parts = {"vision": layers("fc"), "blocks": nn.ModuleList(layers("up", "down") for _ in range(2))}
    return nn.ModuleDict(parts | {"embed": nn.Embedding(8, 16), "lm_head": nn.Linear(16, 8)})


def recipes(model):
    return {name: recipe.name for name, recipe in recipes_of(model).items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"skip": ["blocks", "lm_head"]}, "vision.fc"),
        ({"skip": ["*vision*", "*.up"]}, "blocks.0.down blocks.1.down"),
        ({"only": "blocks.[1-9]"}, "blocks.1.up blocks.1.down"),
        ({"only": ["*"], "skip": ["blocks.?"]}, "vision.fc"),
        ({"only": ["lm_head", "vision"]}, "vision.fc lm_head"),
        ({"skip": ["blocks"], "filter_fn": lambda *_: True}, "vision.fc lm_head"),
    ],
)
def test_skip_and_only(model, options, expected):
    report = hb.quantize_(model, "FP6", **options)
    assert list(recipes(model)) == expected.split()
    assert len(report.converted) + len(report.skipped) == 7


def test_a_name_beats_a_pattern_and_a_later_pattern_an_earlier_one(model, tmp_path):
    mapping = {
        "blocks.0.down": "e2m1",
        "*": "fp6",
        "*.down": "FP8",
        "vision": "Original",
        "emb*": "INT8-rows",
    }
    hb.Plan(mapping).save(tmp_path / "plan.json")
    hb.quantize_(model, tmp_path / "plan.json", skip="blocks.1.up")
    expected = {"blocks.0.up": "fp6", "blocks.0.down": "e2m1", "blocks.1.down": "fp8", "embed": "int8-rows"}
    assert recipes(model) == expected


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("fp6", {"skip": ["down"]}, r"'down' matches no layer.*did you mean '\*\.down'"),
        ("fp6", {"skip": ["vison"]}, "did you mean 'vision'"),
        ("fp6", {"skip": [""]}, "matches no layer"),
        ("fp6", {"only": ["vision", "audio*"]}, r"'audio\*' matches no layer"),
        ("fp6", {"only": ["lm_*"]}, "'lm_head' is left alone: the output head"),
        ({"*": "fp6", "audio.*": "fp8"}, {}, "matches no layer"),
        ({"*": "fp6", "vison": "original"}, {}, "matches no layer"),
        ({"*.down": "fp8", "*": "fp6"}, {}, r"no effect, because '\*' overrides"),
        ({"blocks.*": "int4-rows"}, {}, "not an embedding table"),
        ({"blocks": "fp6"}, {}, r"'blocks\.\*' chooses"),
        ({"*": "fp8-sparse-act"}, {}, "matches no layer that can be converted"),
    ],
)
def test_a_pattern_without_effect_is_refused_and_nothing_changes(model, recipe, options, message):
    with pytest.raises(ValueError, match=message):
        hb.quantize_(model, recipe, **options)
    assert recipes(model) == {}


def test_a_name_with_brackets_is_still_a_name():
    model = layers("a[0]", "a0")
    hb.quantize_(model, {"a[0]": "fp6"})
    assert list(recipes(model)) == ["a[0]"]


@pytest.mark.parametrize("recipe", ["e2m3", {"*": "e2m3", "*.up_proj": "original"}])
def test_loading_and_converting_choose_as_quantize_does(run_json, tmp_path, recipe):
    (expected := make()).save_pretrained(dense := tmp_path / "dense")
    patterns = {"skip": ["*.0.mlp", "*.down_proj"], "only": ["*.mlp.*"]}
    hb.quantize_(expected, recipe, **patterns)
    assert len(recipes(expected)) == (2 if recipe == "e2m3" else 1)
    config = hb.HemibitConfig.from_dict(json.loads(hb.HemibitConfig(recipe, **patterns).to_json_string()))
    assert recipes(load(dense, quantization_config=config)) == recipes(expected)
    if isinstance(recipe, dict):
        hb.Plan(recipe).save(recipe := tmp_path / "plan.json")
    flags = ("--recipe", recipe, "--skip", "*.0.mlp, *.down_proj", "--only", "*.mlp.*")
    run_json("convert", dense, tmp_path / "out", *flags)
    assert recipes(load(tmp_path / "out")) == recipes(expected)


def test_the_other_commands_take_patterns(run_json, refusal, folder, tmp_path):
    (tmp_path / "text").write_text("A short text.")
    only, text = ("--only", "*.c_fc"), ("--text", tmp_path / "text", *CPU)
    assert (
        run_json("compare", folder, "--recipes", "fp6", *only, *text)["variants"][1]["conversion"]["layers"]
        == 2
    )
    planned = run_json("plan", folder, "--max-kl", 1, "--recipes", "fp6", *only, *text)["layers"]
    assert list(planned) == [f"transformer.h.{index}.mlp.c_fc" for index in range(2)]
    assert [row["name"] for row in run_json("roofline", folder, "--tokens", 1, *only)["rows"]] == ["c_fc"]
    assert "did you mean" in refusal("generate", folder, "a", "--recipe", "fp6", "--skip", "c_fc", *CPU)
    assert "no recipe" in refusal("generate", folder, "a", *only, *CPU)


def test_a_plan_that_prunes_goes_with_the_flag(run_json, folder, tmp_path):
    hb.Plan({"*.c_fc": "fp8-sparse", "*.wpe": "int8-rows"}, prune=True).save(plan := tmp_path / "plan.json")
    result = run_json("convert", folder, tmp_path / "out", "--recipe", plan, "--prune")
    assert [layer["recipe"] for layer in result["converted"]] == ["int8-rows", "fp8-sparse", "fp8-sparse"]
