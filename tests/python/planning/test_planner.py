"""Planning, on tiny random models."""

import copy
import json
import math

import pytest
import torch
from torch import nn
from transformers import AutoConfig

import hemibit as hb
from hemibit import plan
from hemibit.console.options import as_bytes
from hemibit.measure import shapes
from hemibit.measure.quality import Evaluator, Passage
from hemibit.measure.text import bundled_text
from hemibit.planning.margin import divergence_of
from hemibit.planning.search import Cost, Search
from hemibit.planning.sensitivity import sensitivities
from hemibit.recipes import as_recipe

TEXT = bundled_text()[:250]
FEW = ("fp8-a16", "fp6", "e2m1")


class Bytes:
    """A tokenizer."""

    bos_token_id = None

    def encode(self, text, **_):
        return list(text.encode())


def quiet(_):
    """Ignores progress."""


@pytest.fixture
def model(device):
    config = AutoConfig.for_model(
        "llama",
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=2,
        vocab_size=128,
        max_position_embeddings=128,
        initializer_range=0.05,
    )
    return shapes.random_model(config, torch.float32, torch.device(device))


@pytest.fixture
def slow_memory():
    """A card on which even these small layers take the time of their bytes."""
    card = hb.roofline.find_device("h100")
    return hb.roofline.Device(
        "slow", True, {**card.figures, "memory_tb_s": card.figures["memory_tb_s"]._replace(value=0.01)}
    )


def kl_of(model, recipe, text=TEXT):
    evaluator = Evaluator.of_text(model, Bytes(), text)
    evaluator.measure(model, quiet)
    converted = copy.deepcopy(model)
    hb.quantize_(converted, recipe)
    return evaluator.measure(converted, quiet).kl


# Not the first attention: a repeated token is rounded alike there each time, which the estimate ignores.
@pytest.mark.parametrize("part", ["layers.1.self_attn", "mlp"])
def test_sensitivities_add_up_to_the_measured_kl(model, part):
    recipes = [as_recipe(each) for each in ("fp8-a16", "fp8", "e2m1")]
    layers = {name: each for name, each in model.named_modules() if part in name and type(each) is nn.Linear}
    text = bundled_text()[:1000]
    estimated = sensitivities(model, layers, recipes, Evaluator.of_text(model, Bytes(), text), quiet)
    measured = [kl_of(model, dict.fromkeys(layers, recipe), text) for recipe in recipes]
    # The estimate rests on one random draw for each of 999 tokens.
    assert list(map(sum, zip(*estimated.values(), strict=True))) == pytest.approx(measured, rel=0.3)


def test_a_plan_meets_its_budget_and_beats_single_recipes(model, slow_memory):
    budget = 2 * kl_of(model, "fp6")
    before = copy.deepcopy(model.state_dict())
    model.train()
    with torch.inference_mode():
        found = plan(model, Bytes(), max_kl=budget, text=TEXT, recipes=FEW, device=slow_memory)
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    assert 0.7 * budget < found.outcome.kl < found.outcome.kl_ceiling <= budget
    assert kl_of(model.eval(), found) == pytest.approx(found.outcome.kl)
    assert found.outcome.seconds < min(
        each.seconds for each in found.singles.values() if each.kl_ceiling <= budget
    )


def test_a_byte_budget_gives_a_lower_kl_than_any_recipe_that_fits(model):
    in_fp6 = copy.deepcopy(model)
    hb.quantize_(in_fp6, "fp6")
    budget = shapes.model_bytes(in_fp6) - 1
    found = plan(model, Bytes(), max_bytes=budget, text=TEXT, recipes=FEW, device="h100")
    assert found.outcome.kl < 0.5 * min(each.kl for each in found.singles.values() if each.bytes <= budget)
    hb.quantize_(model, found)
    assert shapes.model_bytes(model) == found.outcome.bytes <= budget


def test_layers_that_engines_merge_get_one_recipe(model):
    for block in model.model.layers:  # apart, these would be rounded far more coarsely than their siblings
        block.self_attn.q_proj.weight.data *= 0.01
        block.mlp.gate_proj.weight.data[1:] *= 0.01
    in_fp6 = copy.deepcopy(model)
    hb.quantize_(in_fp6, "fp6")
    found = plan(model, Bytes(), max_bytes=shapes.model_bytes(in_fp6), text=TEXT, recipes=FEW, device="h100")
    assert len(set(found.layers.values())) > 1
    for merged in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        for index in range(2):
            assert len({found.layers[f"model.layers.{index}.{part}_proj"] for part in merged}) == 1


def test_layers_that_are_filtered_or_not_reached_stay(model):
    model.model.layers[0].spare = nn.Linear(128, 128, device=model.device)
    found = plan(
        model,
        Bytes(),
        max_kl=10,
        text=TEXT,
        recipes=["fp6"],
        device="h100",
        filter_fn=lambda _, name: "attn" not in name,
    )
    assert found.layers["model.layers.0.spare"] == "original"
    assert len(found) == 6
    assert all("mlp" in name for name in found)


def test_pruning_is_planned_only_when_asked_for(model, tmp_path):
    settings = {"text": TEXT, "device": "h100", "max_bytes": shapes.model_bytes(model) // 2}
    with pytest.raises(ValueError, match=r"q_proj.* not 2:4 sparse.*prune"):
        plan(model, Bytes(), recipes=["fp8-sparse"], **settings)
    found = plan(model, Bytes(), recipes=[hb.SparseFP8(prune=True)], **settings)
    assert set(found.layers.values()) == {"fp8-sparse", "original"}
    found.save(tmp_path / "plan.json")
    assert kl_of(model, tmp_path / "plan.json") == pytest.approx(found.outcome.kl)


def test_a_budget_that_cannot_be_met_says_what_can(model):
    settings = {"text": TEXT, "recipes": FEW, "device": "h100"}
    with pytest.raises(ValueError, match=r"at least ([0-9]+) bytes") as refusal:
        plan(model, Bytes(), max_bytes=1000, **settings)
    least = int(str(refusal.value).split("at least ")[1].split()[0])
    smallest = plan(model, Bytes(), max_bytes=least, **settings)
    assert set(smallest.layers.values()) == {"e2m1"}
    with pytest.raises(
        ValueError, match=f"lowest KL found within that size is {smallest.outcome.kl_ceiling:.4g}"
    ):
        plan(model, Bytes(), max_bytes=least, max_kl=1e-6, **settings)
    assert plan(model, Bytes(), max_kl=1e-12, **settings) == {}


@pytest.mark.parametrize(
    "truth", [lambda kl: 3 * kl, lambda kl: kl / 3, lambda kl: 30 + kl, lambda kl: kl**2 / 200]
)
def test_the_search_corrects_a_wrong_estimate(truth):
    costs = [[Cost(2, 0, 0), Cost(1, 1 + layer / 100, 0)] for layer in range(200)]
    search = Search(costs, lambda choice: truth(search.total(choice).kl) if any(choice) else 0)
    assert 45 < search.kl(search.best(50, math.inf)) <= 50


def test_the_margin_is_three_deviations_above_the_worse_of_the_whole_and_its_verifying_part():
    def divergence(*by_window):
        return divergence_of([Passage(index, 10, 0, 10 * kl, 0) for index, kl in enumerate(by_window)])

    assert divergence(2) == divergence(2, 2) == (2, 2)
    assert divergence(3, 1) == (2, 5)
    assert divergence(1, 3) == (2, 6)
    assert divergence(1, math.nan) == (math.inf, math.inf)


def test_no_quality_is_spent_on_a_gain_too_small_to_predict():
    search = Search([[Cost(2, 0, 0), Cost(1, 1, 0), Cost(0.9999, 9, 0)]] * 8, lambda c: search.total(c).kl)
    assert search.best(100, math.inf) == (1,) * 8


def test_a_choice_that_breaks_the_model_is_not_taken():
    search = Search([[Cost(2, 0, 0), Cost(1, 1, 0)]] * 8, lambda choice: math.nan if sum(choice) > 3 else 0)
    assert 0 < sum(search.best(100, math.inf)) <= 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a budget"),
        ({"max_kl": 0}, "positive"),
        ({"max_kl": math.nan}, "positive"),
        ({"max_bytes": -1}, "positive"),
        ({"max_kl": 1, "tokens": 0}, "tokens must be"),
        ({"max_kl": 1, "recipes": "fp6"}, "a list"),
        ({"max_kl": 1, "recipes": ["fp8-sparse-act"]}, "changes what a layer computes"),
        ({"max_kl": 1, "text": "a"}, "at least 2 tokens"),
        ({"max_kl": 1, "filter_fn": lambda *_: False}, "got 0"),
    ],
)
def test_bad_settings(model, settings, message):
    with pytest.raises(ValueError, match=message):
        plan(model, Bytes(), device="h100", **settings)


def test_sizes_have_units():
    assert [as_bytes(each) for each in ("12", "1.5gib", "150 mb", "2e9")] == [
        12,
        3 << 29,
        150_000_000,
        2 * 10**9,
    ]


def test_the_command_writes_a_plan(run, run_json, refusal, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    words = ("plan", folder, "--max-kl", 1e-4, "--tokens", 16, "--text", "text.txt", "--device", "a100")
    status, out, err = run(*words)
    assert status == 0, err
    assert "transformer.h.*.mlp.c_fc" in out
    assert "hardware bound" in out
    saved = hb.Plan.load("plan.json")
    assert (saved.goal.tokens, saved.goal.text_tokens) == (16, 249)
    assert 0 < saved.outcome.kl <= 1e-4
    assert run_json(*words)["layers"] == json.loads((tmp_path / "plan.json").read_text())["layers"]
    assert "exists already" in refusal(*words)
    assert "--max-kl" in refusal("plan", folder)
    assert "6.5GiB" in refusal("plan", folder, "--max-bytes", "-5")


def test_compare_and_convert_take_the_plan(run, run_json, folder, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    path, on_text = tmp_path / "mine.json", ("--text", tmp_path / "text.txt", "--device", "cpu")
    planned = run_json("plan", folder, "--max-kl", 1e-4, "--outfile", path, *on_text)
    compared = run_json("compare", folder, "--recipes", path, *on_text)["variants"][1]
    assert compared["quality"]["kl"] == pytest.approx(planned["outcome"]["kl"])
    assert compared["bytes"] <= planned["outcome"]["bytes"]
    status, _, err = run("convert", folder, tmp_path / "converted", "--recipe", path)
    assert status == 0, err
