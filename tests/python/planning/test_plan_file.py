"""A plan as a mapping, and as a file."""

import json
from pathlib import Path

import pytest
from torch import nn

import hemibit as hb
from hemibit.planning.plan import Plan

V1 = Path(__file__).parents[1] / "fixtures" / "plan_v1.json"
RECIPES = {"0": hb.FPx(3, 2), "2": hb.FP8(fast_accum=True)}


def layers(count):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))


def test_a_version_1_file_converts_a_model():
    plan, model = Plan.load(V1), layers(3)
    assert plan == RECIPES
    assert (plan.goal.tokens, plan.outcome.kl, plan.singles["fp6"].speedup) == (16, 0.0195, 2)
    assert repr(plan) == "Plan(1 fp6, 1 original, 1 fp8-fast; KL 0.0195, 4.00 KiB, predicted 1.50x)"
    hb.quantize_(model, plan)
    assert [getattr(layer, "recipe", None) for layer in model] == [RECIPES["0"], None, RECIPES["2"]]


def test_saving_keeps_everything(tmp_path):
    path = tmp_path / "plan.json"
    Plan.load(V1).save(path)
    assert json.loads(path.read_text()) == json.loads(V1.read_text())
    Plan({"größe": "e2m1"}).save(str(path))
    assert Plan.load(str(path)) == {"größe": hb.FPx(2, 1)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_plan_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text(
        V1.read_text().replace("fp8-fast", "FP8-fast ").replace("16,", "16.0,"),
        encoding=encoding,
        newline="\r\n",
    )
    assert Plan.load(path).document() == Plan.load(V1).document()


def test_a_plan_for_another_model_changes_nothing():
    model = layers(2)
    with pytest.raises(ValueError, match=r"'2'.*no such layer"):
        hb.quantize_(model, Plan.load(V1))
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hemibit_plan": 1,}', "not valid JSON.*line 1"),
        ('{"0": "fp6"}', "lacks .hemibit_plan"),
        ("[1]", "lacks .hemibit_plan"),
        ('{"hemibit_plan": 2, "layers": {}}', "version 2"),
        ('{"hemibit_plan": 1}', '"layers" must'),
        ('{"hemibit_plan": 1, "layers": {"a": 6}}', '"layers" must'),
        ('{"hemibit_plan": 1, "layers": {"a": "fp7"}}', "layer 'a': unknown recipe 'fp7'"),
        ('{"hemibit_plan": 1, "layers": {"a": "fp6", "a": "fp8"}}', "'a' more than once"),
        ('{"hemibit_plan": 1, "layers": {}, "outcome": {"kl": "low"}}', '"outcome" has .low. for "kl"'),
        ('{"hemibit_plan": 1, "layers": {}, "prune": "no"}', '"prune" must'),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, text, message):
    path = tmp_path / "plan.json"
    path.write_text(text)
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        Plan.load(path)
