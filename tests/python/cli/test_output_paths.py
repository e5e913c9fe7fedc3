"""No output overwrites an input or another output, and streams are written to, never replaced."""

import csv
import io
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import load
from torch import nn

import hemibit as hb
from hemibit._atomic import new_file
from hemibit.cli import main

ROOFLINE = ("roofline", "--device", "h100", "--do-benchmarks", "false", "--n-limit", "2")
BENCH = ("bench", "compress", "--device", "cpu", "--shapes", "8x32")


@pytest.fixture(autouse=True)
def _in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", torch.randn(5, 8).numpy())
    hb.roofline.find_device("h200").save("card.toml")


@contextmanager
def stdout_to(path, mode):
    """What a shell's redirection does."""
    saved = os.dup(1)
    try:
        with Path(path).open(mode) as file:
            os.dup2(file.fileno(), 1)
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def another_name(path, how):
    if how == "spelling":
        return Path("..", Path.cwd().name, path)
    name = Path(f"other{Path(path).suffix}")
    (name.symlink_to if how == "link" else name.hardlink_to)(path)
    return name


@pytest.mark.parametrize("how", ["spelling", "link", "hard link"])
@pytest.mark.parametrize(
    ("command", "source"),
    [
        ("roofline --device card.toml --outfile", "card.toml"),
        ("roofline --device card.toml --figures --outfile", "card.toml"),
        ("roofline model --outfile", "model/config.json"),
        ("plan model --max-kl 1 --text text.json --outfile", "text.json"),
        ("plan model --max-kl 1 --outfile", "model/tokenizer.json"),
        ("table x.npy", "x.npy"),
    ],
)
def test_an_input_is_never_overwritten(refusal, folder, command, source, how):
    folder.rename("model")
    Path("text.json").write_text("Some text.")
    before = Path(source).read_bytes()
    assert "it is the input" in refusal(*command.split(), another_name(source, how))
    assert Path(source).read_bytes() == before


def test_a_cached_models_files_are_inputs(refusal, monkeypatch, tmp_path, folder):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = shutil.copytree(folder, Path("models--our--model", "snapshots", "0" * 40))
    Path("models--our--model", "refs").mkdir()
    Path("models--our--model", "refs", "main").write_text(snapshot.name)
    assert "it is the input" in refusal("roofline", "our/model", "--outfile", snapshot / "config.json")


def test_earlier_results_in_a_models_folder_can_be_replaced(run, folder):
    hb.Plan({}).save(folder / "plan.json")
    (folder / "rows.csv").write_text("earlier")
    Path("text").write_text("Some text.")
    assert run(*ROOFLINE, folder, "--outfile", folder / "rows.csv")[0] == 0
    options = ("--max-kl", 1, "--recipes", "fp6", "--text", "text", "--device", "cpu")
    assert run("plan", folder, *options, "--outfile", folder / "plan.json")[0] == 0
    assert len(hb.Plan.load(folder / "plan.json").layers) == 8


def test_two_outputs_are_never_one_file(refusal):
    Path("link.svg").symlink_to("rows.csv")
    assert "same file" in refusal(*ROOFLINE, "--outfile", "rows.csv", "--plot", "link.svg")
    with stdout_to("rows.csv", "w"):
        assert "redirected" in refusal(*ROOFLINE, "--outfile", "rows.csv")
    with stdout_to("card.toml", "a"):
        assert "it is the input" in refusal("roofline", "--device", "card.toml", "--outfile", "/dev/stdout")


def test_an_output_option_is_honoured_or_refused(run, refusal):
    for flag in ("--figures", "--formulas"):
        status, out, _ = run("roofline", "--device", "h200", flag, "--outfile", "out.toml")
        assert (status, Path("out.toml").read_text()) == (0, out)
        assert "--plot" in refusal("roofline", flag, "--plot", "plot.svg")
        assert "--calibrate" in refusal("roofline", flag, "--calibrate")


def command(*words):
    def write(path):
        assert main([*words, str(path)]) == 0

    return write


def rows_in(data):
    return list(csv.DictReader(data.decode().splitlines()))


WRITERS = {
    "save": (lambda path: hb.save(nn.Linear(4, 2), path), lambda data: load(data)["weight"].shape == (2, 4)),
    "plan": (hb.Plan({"a": "fp6"}).save, lambda data: json.loads(data)["layers"] == {"a": "fp6"}),
    "device": (hb.roofline.find_device("h200").save, lambda data: data == Path("card.toml").read_bytes()),
    "table": (command("table", "x.npy"), lambda data: np.load(io.BytesIO(data)).shape == (5, 16)),
    "roofline": (command(*ROOFLINE, "--outfile"), lambda data: len(rows_in(data)) == 2),
    "plot": (command(*ROOFLINE, "--plot"), lambda data: data.startswith(b"\x89PNG")),
    "bench": (command(*BENCH, "--outfile"), lambda data: rows_in(data)[0]["correct"] == "True"),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_fifo_is_written_to(writer):
    write, is_right = WRITERS[writer]
    os.mkfifo("fifo")
    with ThreadPoolExecutor() as pool:
        data = pool.submit(Path("fifo").read_bytes)
        with Path("fifo").open("wb"):  # closing this ends the read even if the writer fails
            write("fifo")
    assert is_right(data.result())
    assert stat.S_ISFIFO(Path("fifo").stat().st_mode)


@pytest.mark.parametrize("writer", WRITERS)
def test_redirected_stdout_gets_the_output_and_nothing_else(capsys, writer):
    write, is_right = WRITERS[writer]
    with stdout_to("log", "wb"):
        os.write(1, b"before")
        write("/dev/stdout")
        os.write(1, b"after")
    data = Path("log").read_bytes()
    assert (data[:6], data[-5:], capsys.readouterr().out) == (b"before", b"after", "")
    assert is_right(data[6:-5])


def test_process_substitution(run_json):
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe:
        with os.fdopen(writing, "wb"):
            report = run_json("table", "x.npy", f"/dev/fd/{writing}")
            with pytest.raises(OSError, match="not open for writing"), new_file(Path(f"/dev/fd/{reading}")):
                pass
        assert len(pipe.read()) == report["bytes_after"] == 128 + 5 * 16


def test_a_device_is_written_to():
    terminal, device = os.openpty()
    with os.fdopen(terminal, "rb", buffering=0) as screen, os.fdopen(device, "wb"):
        with new_file(Path(os.ttyname(device))) as draft:
            draft.write_text("text")
        assert screen.read(99) == b"text"


def test_a_stream_gets_nothing_from_a_failed_command(refusal):
    np.save("x.npy", np.full((2, 2), np.nan))
    with stdout_to("log", "wb"):
        assert "NaN" in refusal("table", "x.npy", "/dev/stdout")
    assert Path("log").read_bytes() == b""
