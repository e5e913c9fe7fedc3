"""`hemibit bench compress`, `sparse` and `ffn`, at small sizes."""

import csv
from unittest.mock import Mock

import pytest
import torch

import hemibit as hb
from hemibit.ops import functional

SMALL = {
    "compress": ("--shapes", "64x256,5x37"),
    "sparse": ("--shapes", "128x256", "--tokens", "3,32"),
    "ffn": ("--sizes", "128x256", "--tokens", "32"),
}


@pytest.mark.parametrize(("suite", "count"), [("compress", 2), ("sparse", 8)])
def test_results_are_checked_and_timed(run_json, device, suite, count):
    rows = run_json("bench", suite, *SMALL[suite], "--device", device)["rows"]
    assert len(rows) == count
    assert all(row["correct"] and row["hemibit_us"] > 0 for row in rows)
    if device == "cuda" and suite == "sparse":
        assert all(row["cusparselt_error"] < 1e-2 for row in rows if row["m"] == 32)


def test_ffn_shows_each_variant_with_its_error(run, device, tmp_path):
    status, out, _ = run("bench", "ffn", *SMALL["ffn"], "--device", device, "--outfile", tmp_path / "ffn.csv")
    with (tmp_path / "ffn.csv").open(newline="") as file:
        errors = {row["variant"]: float(row["error_against_bf16"]) for row in csv.DictReader(file)}
    assert status == 0
    assert all(variant in out for variant in errors)
    assert ("bf16 compiled" in errors) == (device == "cuda")
    assert errors["bf16 eager"] == 0
    assert 0 < errors["torch fp8"] < 0.1
    assert 0 < errors["fp8"] < errors["sparse-activations"] < errors["sparse-weights"] < 1


@pytest.mark.parametrize(
    ("suite", "module", "name", "spoil"),
    [
        ("compress", hb.sparse, "decompress", lambda q: q.view(torch.uint8).flip(1)),
        ("sparse", hb.sparse, "matmul", lambda y: y * 1.05),
        ("ffn", functional, "mlp", lambda y: y * 1.05),
    ],
)
def test_a_wrong_result_fails_the_suite(run, monkeypatch, suite, module, name, spoil):
    right = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **kwargs: spoil(right(*args, **kwargs)))
    status, out, _ = run("bench", suite, *SMALL[suite], "--device", "cpu")
    assert status == 1
    assert "NO" in out


@pytest.mark.parametrize(("options", "modes"), [((), ["accurate", "fast"]), (("--accurate",), ["accurate"])])
def test_the_rows_name_their_accumulation(run_json, options, modes):
    rows = run_json("bench", "sparse", *SMALL["sparse"], "--device", "cpu", *options)["rows"]
    assert [(row["accumulation"], row["fast_accum"]) for row in rows[::4]] == [
        (m, m == "fast") for m in modes
    ]


@pytest.mark.parametrize("mode", ["accurate", "fast"])
@pytest.mark.parametrize("suite", ["sparse", "ffn"])
def test_every_side_accumulates_in_the_mode_that_is_named(run_json, monkeypatch, suite, mode):
    spies = {}
    for owner, name in ((torch, "_scaled_mm"), (hb.sparse, "matmul"), (hb.SquaredReLUMLP, "from_float")):
        spies[name] = Mock(wraps=getattr(owner, name))
        monkeypatch.setattr(owner, name, spies[name])
    rows = run_json("bench", suite, *SMALL[suite], "--device", "cpu", "--accumulations", mode)["rows"]
    ours = {call.kwargs["fast_accum"] for call in spies["matmul"].mock_calls}
    ours |= {call.args[2].fast_accum for call in spies["from_float"].mock_calls}
    assert {row["accumulation"] for row in rows} == {mode}
    assert (
        ours == {call.kwargs["use_fast_accum"] for call in spies["_scaled_mm"].mock_calls} == {mode == "fast"}
    )


def test_mistakes(refusal):
    assert "only one" in refusal("bench", "sparse", "--accurate", "--accumulations", "fast")
    assert "weights, activations" in refusal("bench", "sparse", "--operands", "both")
    assert "sparse-weights" in refusal("bench", "ffn", "--variants", "int4")
    assert "needs about" in refusal("bench", "compress", "--shapes", "999999999x999999999", "--device", "cpu")
