"""The command line, as a user meets it."""

import csv
import json
import os
import shutil
import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch
from hub import GPT2, download_error
from huggingface_hub import constants as hub_constants
from safetensors.torch import load_file, save_file

import hemibit as hb
from hemibit.bench import fp8_operands, fpx, layers
from hemibit.cli import app, bench
from hemibit.console import output
from hemibit.console.csv_file import write_csv
from hemibit.measure import decoding, machine

SMALL_FPX = ("bench", "fpx", "--device", "cpu", "--shapes", "64x128", "--tokens", "1,3", "--dtypes", "bf16")
SMALL_FP8 = ("bench", "fp8", "--device", "cpu", "--shapes", "64x128", "--quantizer-shapes", "8x64")
COMPARE = ("compare", "--device", "cpu")


@pytest.fixture
def hub_is_offline(monkeypatch, tmp_path):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "command",
    [
        "",
        *(c.name or "info" for c in app.registered_commands),
        "bench",
        *(f"bench {c.name}" for c in bench.app.registered_commands),
    ],
)
def test_help_has_an_example(run, command):
    status, out, _ = run(*command.split(), "--help")
    assert status == 0
    assert f"Example: hemibit {command}" in out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("frobnicate", "No such command"),
        ("info --verbose", "No such option"),
        ("compare --recipes fp6,fp7", "unknown recipe 'fp7'"),
        ("compare --recipes ,", "at least one"),
        ("compare --shape huge", "llama-3-8b"),
        ("compare gpt2 --shape tiny", "cannot be combined"),
        ("compare --dtype int8", "fp16, bf16, fp32"),
        ("compare --device tpu", "cpu, cuda or cuda:N"),
        ("compare --device cuda:99", "cannot use cuda:99"),
        ("compare --text no/such/file", "cannot read"),
        ("compare ./no/such/folder --fallback-shape tiny", "neither a model's folder"),
        ("compare --shape tiny --device cpu --decode-mode graph", "needs a GPU"),
        ("bench fpx --shapes 8192", "NxK"),
        ("bench fpx --tokens 0", "whole number"),
        ("bench fpx --shapes 9999999x9999999", "needs about"),
        ("bench fpx --device cpu --profile", "needs a GPU"),
        ("bench fpx --device cpu --eager", "needs a GPU"),
        ("bench fp8 --parts gemm,ffn", "gemm, layers, quantizer"),
        ("bench fp8 --accumulations slow", "accurate, fast, invariant"),
        ("bench fp8 --parts gemm --eager", "leaves out"),
        ("bench fp8 --shapes 9999999x9999999", "needs about"),
        ("bench fp8 --parts quantizer --quantizer-shapes 9999999x9999999", "needs about"),
        ("bench fp8 --device cpu --profile", "needs a GPU"),
    ],
)
def test_a_mistake_gets_one_line(refusal, args, message):
    assert message in refusal(*args.split())


def test_missing_transformers_is_explained(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.utils", None)
    assert "pip install" in refusal("compare", "--shape", "tiny")


def test_a_model_too_large_is_refused_before_it_is_made(refusal, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda _: 1 << 30)
    assert "1.00 GiB free" in refusal(*COMPARE, "--shape", "llama-3-8b")


def test_info_says_why_faster_kernels_are_not_in_use(run_json, run):
    best = run_json("info")["devices"][0]["kernels"]
    with hb.limit_kernels(cpu="portable"):
        cpu = run_json("info")["devices"][0]
        assert "cpu_portable" in run("info")[1]
    assert cpu["kernels"] == "portable"
    assert ("HEMIBIT_CPU_KERNELS" in cpu["why_not_faster"]) == (best != "portable")


def test_fpx_table_is_whole_on_a_narrow_terminal(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    status, out, _ = run(*SMALL_FPX)
    assert status == 0
    assert out.count(" yes") == out.count(" cpu_") == 2
    assert "…" not in out
    assert max(map(len, out.splitlines())) <= 80


def test_fpx_csv_holds_the_rows_of_the_json(run_json, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("old")
    rows = run_json(*SMALL_FPX, "--outfile", path)["rows"]
    saved = list(csv.DictReader(path.read_text().splitlines()))
    assert [float(row["hemibit_us"]) for row in saved] == [row["hemibit_us"] for row in rows]
    assert saved[0]["torch_version"] == torch.__version__
    assert list(tmp_path.iterdir()) == [path]


def test_a_wrong_result_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(layers, "relative_error", lambda *_: float("nan"))
    status, out, err = run(*SMALL_FPX, "--json")
    assert status == 1
    assert [row["error"] for row in json.loads(out)["rows"]] == [None, None]
    assert "2 of 2 results were wrong" in err


@pytest.mark.parametrize("name", [".", "missing/rows.csv"])
def test_an_unwritable_outfile_is_refused_before_the_work(refusal, monkeypatch, tmp_path, name):
    monkeypatch.setattr(fpx.FPx, "run", lambda *_, **__: pytest.fail("the work started"))
    assert "cannot write" in refusal(*SMALL_FPX, "--outfile", tmp_path / name)


def test_a_failed_run_keeps_the_earlier_outfile(refusal, monkeypatch, tmp_path):
    def exhaust(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    monkeypatch.setattr(fpx.FPx, "run", exhaust)
    path = tmp_path / "rows.csv"
    path.write_text("old")
    assert "out of GPU memory" in refusal(*SMALL_FPX, "--outfile", path)
    assert path.read_text() == "old"


def test_a_failed_write_keeps_the_earlier_outfile(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("old")
    with pytest.raises(ValueError, match="fieldnames"):
        write_csv(path, [{"a": 1}, {"b": 2}])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_csv_text_is_never_a_formula(tmp_path):
    path = tmp_path / "rows.csv"
    write_csv(path, [{"a": "=1+1", "b": " @x", "c": "\t+1", "d": -1.5}])
    assert path.read_text().splitlines()[1] == r"'=1+1,' @x,\t+1,-1.5"


def test_printed_text_is_never_markup_or_terminal_codes(capsys):
    text = "[bold]:smile:\x1b[2J"
    output.print_text(text)
    output.print_table("", [output.Column("cell", str)], [text])
    assert capsys.readouterr().out.count(r"[bold]:smile:\x1b[2J") == 2


def test_fp8_reports_every_part_in_one_csv(run_json, tmp_path):
    path = tmp_path / "rows.csv"
    result = run_json(*SMALL_FP8, "--tokens", "1,256", "--outfile", path)
    saved = list(csv.DictReader(path.read_text().splitlines()))
    assert [row["part"] for row in saved] == ["gemm"] * 4 + ["layers"] * 6 + ["quantizer"]
    assert [float(row["hemibit_us"]) for row in saved] == [row["hemibit_us"] for row in result["rows"]]
    assert [row["recipe"] for row in saved[3:7]] == ["", "fp8", "fp8-invariant", "fp6-a8"]
    assert [line["points"] for line in result["summary"]] == [1] * (3 + 3 * 2)


def test_fp8_tables_fit_with_long_kernel_names(run, monkeypatch):
    monkeypatch.setattr(hb.fp8, "kernel_for", Mock(return_value="sm90_wgmma_128x256_multicast"))
    status, out, _ = run(*SMALL_FP8, "--tokens", "1,256")
    assert status == 0
    assert out.count(" yes") == 4 + 6 + 1
    assert "Speed-ups over all shapes" in out
    assert max(map(len, out.splitlines())) <= 80


def test_a_baseline_that_refuses_is_absent(run, run_json, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=RuntimeError("not on this device")))
    args = (*SMALL_FP8, "--parts", "gemm", "--tokens", "1")
    result = run_json(*args)
    assert [(row["correct"], row["speedup"]) for row in result["rows"]] == [(True, None)] * 2
    assert result["summary"] == []
    assert run(*args)[1].count(" yes") == 2


def test_a_wrong_product_fails_the_run(run, monkeypatch):
    monkeypatch.setattr(fp8_operands, "relative_error", lambda *_: float("nan"))
    status, out, err = run(*SMALL_FP8, "--parts", "quantizer,gemm", "--tokens", "1")
    assert (status, out.count(" NO")) == (1, 2)
    assert "2 of 3 results were wrong" in err


def test_compare_wraps_lists_of_kernels_for_its_default_recipes(run, monkeypatch):
    names = ["sm90_wgmma_128x128", "sm90_wgmma_128x256_multicast", "sm90_wgmma_64x16_splitk"]
    monkeypatch.setattr(decoding, "kernels_used", lambda *_: ", ".join(names))
    monkeypatch.setattr(decoding, "STEPS", 2)
    status, out, _ = run(*COMPARE, "--shape", "tiny")
    assert status == 0
    assert {"fp8", "fp8-a16", "6bit", "fp6-a8", "e2m2"} <= set(out.split())
    assert [out.count(name) for name in names] == [2 * 5] * 3
    assert max(map(len, out.splitlines())) <= 80


def test_bench_decode(run_json):
    rows = run_json("bench", "decode", "--shape", "tiny", "--device", "cpu")["rows"]
    assert [row["recipe"] for row in rows] == ["original", "fp6"]
    assert rows[1]["bytes"] < rows[0]["bytes"]
    assert rows[1]["speedup"] == pytest.approx(rows[1]["tokens_per_s"] / rows[0]["tokens_per_s"])


def test_compare_a_folder_on_a_text_longer_than_its_context(run_json, folder, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("0123456789" * 20, encoding="utf-8-sig")
    result = run_json(*COMPARE, folder, "--text", text, "--recipes", "fp8-a16, E2M1,e2m1")
    original, fp8, e2m1 = result["variants"]
    assert result["workload"]["text_tokens"] == 199
    assert original["bytes"] > fp8["bytes"] > e2m1["bytes"]
    assert original["quality"]["kl"] == 0 < fp8["quality"]["kl"] < e2m1["quality"]["kl"]
    assert fp8["conversion"]["layers"] == 8


def test_compare_prints_tables(run, folder):
    status, out, err = run(*COMPARE, folder, "--recipes", "fp6")
    assert status == 0
    assert all(word in out for word in ("perplexity", "top-1", "prefill", "cpu_", "Greedy continuation"))
    assert "[red]model" in err


def test_a_text_of_one_token_is_refused(refusal, folder, tmp_path):
    (tmp_path / "text").write_text("a")
    assert "at least 2 tokens" in refusal(*COMPARE, folder, "--text", tmp_path / "text")


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "no config.json"), ("model.safetensors", "cannot load"), ("tokenizer*", "tokenizer")],
)
def test_a_folder_with_a_file_missing_is_refused(refusal, folder, name, message):
    for path in folder.glob(name):
        path.unlink()
    assert message in refusal(*COMPARE, folder, "--fallback-shape", "tiny")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_folder_with_a_damaged_file_is_refused(refusal, folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert "cannot load" in refusal(*COMPARE, folder)


def test_missing_weights_are_not_replaced_by_random_ones(refusal, folder):
    weights = load_file(folder / "model.safetensors")
    del weights["transformer.h.1.mlp.c_fc.weight"]
    save_file(weights, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")
    assert "c_fc.weight" in refusal(*COMPARE, folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "wav2vec2", "architectures": None}, "samples only of text and pictures"),
        ({"quantization_config": {"quant_method": "hqq"}}, "already quantized"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
    ],
)
def test_an_unsuitable_model_is_refused(refusal, folder, changes, message):
    (folder / "own.py").write_text("raise SystemExit('this must not run')")
    edit_config(folder, **changes)
    assert message in refusal(*COMPARE, folder)


@pytest.mark.usefixtures("hub_is_offline")
def test_a_model_that_cannot_be_downloaded_is_an_error_without_a_fallback(refusal):
    assert "cannot be downloaded" in refusal(*COMPARE)


@pytest.mark.usefixtures("hub_is_offline")
def test_the_hub_is_asked_once_about_a_cached_model(run_json, monkeypatch, tmp_path, folder):
    cached, commit = tmp_path / "cache" / "models--our--model", "0" * 40
    shutil.copytree(folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    (tmp_path / "text.txt").write_text("A short text.")
    probe = Mock(side_effect=TimeoutError)
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", probe)
    monkeypatch.setattr("hemibit.cli.compare.DEFAULT_RECIPES", "fp6")
    result = run_json(*COMPARE, "our/model", "--text", tmp_path / "text.txt")
    assert [variant["recipe"] for variant in result["variants"]] == ["original", "fp6"]
    assert probe.call_count == 1


def test_the_demo_falls_back_when_the_hub_is_down(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # never listened on, so connections are refused
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path)}
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "hemibit",
                *COMPARE,
                "--fallback-shape",
                "tiny",
                "--recipes",
                "fp6",
                "--json",
            ],
            env=os.environ | hub | {"no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert "Falling back to the shape tiny" in done.stderr
    assert "Retrying" not in done.stderr
    result = json.loads(done.stdout)
    assert result["random_weights"]
    assert [variant["quality"] for variant in result["variants"]] == [None, None]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", GPT2])
def test_fp6_keeps_a_real_model_close(run, tmp_path, name):
    if error := download_error(name):
        pytest.skip(error)
    text = tmp_path / "text.txt"
    text.write_text(
        "The Moon goes round the Earth once a month, and the Earth goes round the Sun once a year."
    )
    status, out, err = run(*COMPARE, name, "--recipes", "fp6", "--text", text, "--json")
    assert status == 0, err
    original, fp6 = json.loads(out)["variants"]
    assert 1 < original["quality"]["perplexity"] < 50
    assert 0 < fp6["quality"]["kl"] < 0.3
    assert fp6["sample"].startswith(" to ")


@pytest.mark.gpu
def test_compare_on_a_gpu(run_json, folder):
    _, fp6 = run_json("compare", folder, "--recipes", "fp6", "--decode-mode", "graph")["variants"]
    assert 0 < fp6["quality"]["kl"] < 0.1
    assert fp6["conversion"]["peak_extra_bytes"] > 0
    assert not fp6["decode_kernel"].startswith("cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("suite", ["fpx --shapes 512x512", "decode --shape tiny --decode-mode graph"])
def test_profile_names_its_case(run_json, suite):
    assert run_json("bench", *suite.split(), "--profile")["profiled"].startswith("fp6")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("part", "case"), [("gemm", "accurate"), ("layers", "fp8"), ("quantizer", "quantizer")]
)
def test_fp8_profiles_its_first_part(run_json, part, case):
    sizes = ("--shapes", "512x512", "--quantizer-shapes", "8x512")
    assert run_json("bench", "fp8", "--parts", part, *sizes, "--profile")["profiled"].startswith(case)


@pytest.mark.parametrize("suite", ["fpx --dtypes bf16", "fp8 --parts layers"])
def test_layer_suites_prune_their_random_weights_for_a_sparse_recipe(run_json, suite):
    options = "--device cpu --shapes 64x128 --tokens 3 --recipes fp8-sparse"
    [row] = run_json("bench", *suite.split(), *options.split())["rows"]
    assert (row["recipe"], row["correct"]) == ("fp8-sparse", True)
