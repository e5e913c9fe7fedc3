"""The `models` suite. Its rules are tested on made-up times."""

import csv

import pytest
import torch

import hemibit as hb
from hemibit.bench import models
from hemibit.bench.models import layer_shapes
from hemibit.measure import shapes, timer
from hemibit.roofline.cases import of_model

SMALL = ("bench", "models", "--device", "cpu", "--shapes", "40x64")


@pytest.fixture
def script(monkeypatch):
    """Makes each timing give the next {M: us}, and 100 us for dense. Returns what each was asked to time."""

    def script(*timings):
        asked = []

        def sweep_times(calls, device):
            times = timings[len(asked)]
            asked.append({(point.recipe and point.recipe.name, point.m) for point in calls})
            return {point: timer.Timing(times[point.m] if point.recipe else 100, 0) for point in calls}

        monkeypatch.setattr(timer, "sweep_times", sweep_times)
        return asked

    return script


def sweep(tokens, shape=(40, 64)):
    return list(
        models.Models(torch.device("cpu"), recipes=[hb.FPx(3, 2)], shapes=[shape], tokens=tokens).run()
    )


@pytest.mark.parametrize("name", ["llama-3-8b", "qwen2.5-7b", "gpt2"])
def test_the_shapes_are_those_that_converting_the_model_meets(needs, name):
    config = needs("transformers").GPT2Config() if name == "gpt2" else shapes.shape_config(name)
    model = shapes.random_model(config, torch.bfloat16, torch.device("meta"))
    layers = of_model(name, model).layers
    assert set(layer_shapes([name], [1])) == {(case.shape.n, case.shape.k) for case in layers}


def test_shards_split_the_right_side_and_share_a_shape():
    found = layer_shapes(["llama-3-8b"], [1, 4, 5])
    assert found[1024, 4096] == "llama-3-8b q/4, llama-3-8b k"
    assert found[4096, 1024] == "llama-3-8b o/4"
    assert found[2868, 4096] == "llama-3-8b up/5"
    assert found[4096, 2868] == "llama-3-8b down/5"


def test_a_cliff_need_not_be_between_neighbours(script):
    times = {1: 100, 2: 97, 3: 94, 4: 120}
    asked = script(times, times)
    rows = sweep([4, 3, 2, 1])
    assert [row.cliff_m for row in rows] == [3, None, None, None]
    assert rows[0].cliff_saving == pytest.approx(0.06)
    assert asked[1] == {("fp6", 1), ("fp6", 3)}


@pytest.mark.parametrize(("first", "second", "saving"), [(80, 90, 0.1), (80, 96, None), (95, 80, None)])
def test_a_cliff_must_show_in_both_timings(script, first, second, saving):
    script({1: 100, 2: first}, {1: 100, 2: second})
    assert sweep([1, 2])[0].cliff_saving == pytest.approx(saving)


@pytest.mark.parametrize(("n", "slow"), [(40, [False, False, True]), (39, [False] * 3)])
def test_only_a_large_layer_that_is_slow_twice_is_too_slow(script, monkeypatch, n, slow):
    monkeypatch.setattr(models, "LARGE_WEIGHTS", 40 * 64)
    script({1: 125, 2: 126, 3: 130}, {2: 124, 3: 130})
    assert [row.too_slow for row in sweep([1, 2, 3], (n, 64))] == slow


def test_the_tables_name_what_was_found(script, monkeypatch, run):
    monkeypatch.setattr(models, "LARGE_WEIGHTS", 1)
    script({3: 200, 8: 50}, {3: 200, 8: 50})
    status, out, _ = run(*SMALL, "--recipes", "fp6", "--tokens", "3,8")
    lines = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["40x64", "0.50", "2.00"] in lines
    assert [line[-1] for line in lines if line[:3] == ["fp6", "40x64", "3"]] == ["75.0%", "0.50x"]
    assert "less: 1 of 2 points" in out


def test_every_default_recipe_is_checked_and_saved(run_json, device, tmp_path):
    path = tmp_path / "models.csv"
    options = ("--models", "tiny", "--ways", "8", "--tokens", "3,17", "--device", device, "--outfile", path)
    rows = run_json("bench", "models", *options)["rows"]
    assert len(rows) == len(list(csv.DictReader(path.read_text().splitlines()))) == 5 * 2 * 5
    assert {row["recipe"] for row in rows} == {"fp6", "fp8", "fp6-a8", "fp8-sparse", "fp8-sparse-fast"}
    for row in rows:
        assert row["correct"]
        assert row["speedup"] == pytest.approx(row["baseline_us"] / row["hemibit_us"])


def test_a_wrong_result_fails_the_command(monkeypatch, run):
    forward = hb.Linear.forward
    monkeypatch.setattr(hb.Linear, "forward", lambda self, x: forward(self, x) * (1.05 if len(x) == 3 else 1))
    status, out, err = run(*SMALL, "--recipes", "fp6", "--tokens", "3,8")
    assert status == 1
    assert "WRONG" in out
    assert "1 of 2 results were wrong" in err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--models", "bert"), "expected one of"),
        (("--ways", "0"), "whole number"),
        (("--shapes", "8x8", "--ways", "2"), "give it alone"),
        (("--shapes", "9999999x9999999"), "needs about"),
    ],
)
def test_mistakes_are_refused(refusal, options, message):
    assert message in refusal("bench", "models", "--device", "cpu", *options)
