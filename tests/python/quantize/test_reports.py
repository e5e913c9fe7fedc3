"""What people read: reports, tables and progress."""

import re
from unittest.mock import Mock

import pytest
import torch
from language_models import make
from rich.cells import cell_len
from safetensors.torch import load_file, save_file
from torch import nn

import hemibit as hb
from hemibit._text import Step, format_bytes
from hemibit.console import progress
from hemibit.console.output import Column, print_table


def widest(text):
    return max(map(cell_len, text.splitlines()))


def test_a_report_leads_with_the_whole_model():
    model = nn.ModuleDict({"embed": nn.Embedding(256, 64), "up": nn.Linear(64, 64)})
    report = hb.quantize_(model, "fp8-a16")
    assert report.model_bytes_before == 4 * (256 * 64 + 64 * 64 + 64)
    assert report.model_bytes_after == 4 * (256 * 64 + 64) + report.bytes_after
    assert str(report).startswith(f"The whole model: 80.25 KiB -> {format_bytes(report.model_bytes_after)} (")


def test_every_list_of_a_report_folds_and_fits():
    def block():
        mlp = nn.Sequential(nn.Linear(16, 16), hb.SquaredReLU(), nn.Linear(16, 16))
        parts = nn.ModuleDict(
            {"a_name_that_takes_much_room": mlp} | {name: nn.Linear(16, 16) for name in "qk"}
        )
        parts.k.weight = parts.q.weight
        return parts

    def printed(depth):
        return str(
            hb.quantize_(nn.ModuleDict({"layers": nn.ModuleList(block() for _ in range(depth))}), "fp8")
        )

    text = printed(30)
    assert len(text.splitlines()) == len(printed(3).splitlines())
    assert all(words in text for words in ("Fused", "tied to layers.*.k.weight:", "layers.*.q (30 layers)"))
    assert widest(text) <= 80


def test_convert_and_roofline_agree_with_the_files(run, run_json, tmp_path):
    make().save_pretrained(dense := tmp_path / "dense")
    result = run_json("convert", dense, out := tmp_path / "out", "--recipe", "e2m2")
    sizes = [sum(t.nbytes for t in load_file(path / "model.safetensors").values()) for path in (dense, out)]
    assert [result["model_bytes_before"], result["model_bytes_after"]] == sizes
    assert " -> ".join(map(format_bytes, sizes)) in run("roofline", dense, "--recipes", "e2m2")[1]


def test_a_wide_table_keeps_every_cell_beside_its_row(capsys):
    columns = [Column(f"figure number {i}", lambda row, i=i: f"{row}.{i:06}") for i in range(20)]
    words = Column("notes", lambda row: "名前 " * 30 + "x" * 90, words=True)
    print_table("", [Column("row", lambda row: f"r{row}", words=True), *columns, words], [1, 2])
    text = capsys.readouterr().out
    assert widest(text) <= 80
    for row in (1, 2):
        found = [cell for line in text.splitlines() if line.startswith(f"r{row}") for cell in line.split()]
        assert {column.cell(row) for column in columns} <= set(found)
    assert (text.count("名前"), text.count("x")) == (60, 180)


@pytest.mark.parametrize(
    "words", ["llama-3-8b", "--shape-gen-name fpx", "tiny --recipes fp8,fp6,e2m1,e2m2,fp8-sparse-fast"]
)
def test_roofline_fits(run, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "200")
    status, out, _ = run("roofline", *words.split())
    assert status == 0
    assert widest(out) <= 80


def test_tables_that_are_alike_share_a_row(run, tmp_path):
    save_file({f"tables.{i}.weight": torch.randn(8, 16) for i in range(26)}, tmp_path / "a.safetensors")
    out = run("table", tmp_path / "a.safetensors", tmp_path / "b.safetensors")[1]
    assert out.count("8x16") == 1
    assert all(words in out for words in ("tables.*.weight", "(26", "13.00 KiB"))


def test_a_plot_names_the_model_and_its_layers(run, needs, tmp_path):
    needs("matplotlib")
    assert run("roofline", "tiny", "--device", "h200", "--plot", tmp_path / "plot.svg")[0] == 0
    text = (tmp_path / "plot.svg").read_text()
    assert all(words in text for words in ("tiny on NVIDIA H200", "The whole model", "gate_proj up_proj"))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_a_bar_with_the_time_left_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setattr(progress, "time", Mock(monotonic=Mock(side_effect=[0, 30])))
    with progress.progress_steps() as tell:
        tell(Step("[red]fp6\x07", 0.25))
    out, err = capsys.readouterr()
    assert out == ""
    if terminal:
        assert re.search(r"1:30 left \[red\]fp6\\x07", err)
    else:
        assert err == "[  30 s] [red]fp6\\x07\n"
