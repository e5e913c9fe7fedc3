"""`hemibit table`, on good files, odd ones and bad ones."""

import io
import itertools
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from reference import same_bits
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file
from torch import nn

import hemibit as hb
from hemibit import rowwise
from hemibit.bench.tables import pytorch_operator
from hemibit.console import progress
from hemibit.table_files import stream


@pytest.fixture(autouse=True)
def _small_chunks_in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "_CHUNK_VALUES", 100)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def x():
    table = torch.randn(37, 12)
    np.save("x.npy", table.numpy())
    return table


def load_npy(path):
    return torch.from_numpy(np.load(path))


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_there_and_back(run_json, x, bits):
    packed = pytorch_operator(bits, "prepack")(x)
    restored = pytorch_operator(bits, "unpack")(packed)
    (table,) = run_json("table", "x.npy", "q.npy", "--bits", bits)["tables"]
    assert same_bits(load_npy("q.npy"), packed)
    assert (table["bytes_before"], table["bytes_after"]) == (x.nbytes, packed.nbytes)
    assert table["error"] == pytest.approx(float((restored - x).norm() / x.norm()), rel=1e-4)

    run_json("table", "q.npy", "y.npy")
    assert Path("y.npy").read_bytes() == npy_bytes(restored.numpy())
    run_json("table", "q.npy", "q.safetensors", "--bits", bits, "--restore", "--dtype", "bf16")
    assert same_bits(load_file("q.safetensors")["weight"], restored.bfloat16())


WRONG_RATES = list(itertools.permutations((8, 4, 2), 2))


@pytest.mark.parametrize(("bits", "given"), WRONG_RATES)
def test_a_npy_file_records_its_rate(run_json, refusal, bits, given):
    np.save("x.npy", torch.zeros(1, 32).numpy())  # these rows are valid at every rate
    run_json("table", "x.npy", "q.npy", "--bits", bits)
    assert np.load("q.npy", mmap_mode="r").offset % 64 == 0
    assert f"is int{bits}-rows, but --bits is {given}" in refusal("table", "q.npy", "y.npy", "--bits", given)


def kinds_of_table(width):
    normal, uniform = torch.randn(600, width), torch.rand(600, width)
    angles = torch.arange(600)[:, None] * 1e4 ** -torch.linspace(0, 1, width // 2)
    return {
        "normal": normal * 0.05,
        "float16": (normal * 0.05).half().float(),
        "bfloat16": normal.bfloat16().float(),
        "padded": torch.cat([torch.zeros(300, width), normal]),
        "uniform": uniform,
        "relu": normal.relu(),
        "clipped": normal.clamp(-0.7, 0.7),
        "outlier": normal + 12 * (torch.arange(width) == 1),
        "signs": normal.sign(),
        "sorted": normal.sort().values,
        "pairs": normal[:, ::2].repeat_interleave(2, 1),
        "sines": torch.stack([angles.sin(), angles.cos()], -1).flatten(1),
        "offset": 100 + normal * 1e-3,
        "narrow": 0.1 + normal * 3e-7,
        "tiny": normal * 1e-30,
        "constant": normal[:, :1].repeat(1, width),
        "repeated": normal[:1].repeat(600, 1),
    }


@pytest.mark.parametrize("width", [32, 512])
@pytest.mark.parametrize(("bits", "given"), WRONG_RATES)
def test_foreign_rows_are_refused_at_a_wrong_rate(refusal, monkeypatch, tmp_path, bits, given, width):
    monkeypatch.setattr(stream, "_CHUNK_VALUES", 1 << 16)
    for table in list(kinds_of_table(width).values())[: 8 if 8 in (bits, given) else 4]:
        np.save("q.npy", pytorch_operator(bits, "prepack")(table).numpy())
        assert f"is not int{given}-rows" in refusal("table", "q.npy", "y.npy", "--bits", given)
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize("width", [16, 256])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_foreign_rows_pass_at_their_own_rate(run_json, monkeypatch, bits, width):
    monkeypatch.setattr(stream, "_CHUNK_VALUES", 1 << 18)
    pack, with_limits = (pytorch_operator(bits, job) for job in ("prepack", "prepack_with_rowwise_min_max"))
    tables = {}
    for name, x in kinds_of_table(width).items():
        limits = torch.stack(x.aminmax(dim=1), 1)
        tables[name] = pack(x)
        tables[f"{name}, a shard"] = with_limits(x[:, : width // 2].contiguous(), limits)
        tables[f"{name}, shared limits"] = with_limits(x, torch.stack(x.aminmax()).repeat(len(x), 1))
        if bits < 8 and width == 16:
            tables[f"{name}, searched limits"] = pack(x, True, 20, 0.16)
    save_file(tables, "q.safetensors")
    assert len(run_json("table", "q.safetensors", "y.safetensors", "--bits", bits)["tables"]) == len(tables)


def test_fbgemms_rows_pass_at_their_own_rate(run_json, vectors):
    cases = [
        (8, case[key]) for case in vectors("rowwise_8bit").values() for key in case if key.startswith("q")
    ]
    cases += [(int(name[1]), case["q"]) for name, case in vectors("rowwise_nbit").items() if name[1] != "8"]
    for bits, rows in cases:
        np.save("q.npy", rows.flatten(0, -2).numpy())
        run_json("table", "q.npy", "y.npy", "--bits", bits)
        assert same_bits(load_npy("y.npy"), rowwise.dequantize(load_npy("q.npy"), bits))


def test_the_report_for_people(run, x):
    status, out, err = run("table", "x.npy", "q.npy")
    assert (status, err) == (0, "")
    assert "weight 37x12 float32 1.73 KiB int8-rows 740 B 2.40x 0." in " ".join(out.split())


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8"])
def test_any_npy_of_floats(run_json, tmp_path, x, dtype, order, version):
    array = x.numpy().astype(dtype, order=order)
    (tmp_path / "no suffix").write_bytes(npy_bytes(array, version))
    run_json("table", "no suffix", "q.npy", "--bits", 4)
    assert same_bits(load_npy("q.npy"), rowwise.quantize(torch.from_numpy(array.astype("f4")), 4))


@pytest.mark.parametrize("shape", [(0, 8), (1, 8), (5, 1), (3, 404)])
def test_packed_rows_by_columns_and_edge_shapes(run_json, shape):
    x = torch.randn(shape)
    np.save("x.npy", x.numpy())
    run_json("table", "x.npy", "q.npy")
    np.save("q.npy", np.asfortranarray(np.load("q.npy")))
    run_json("table", "q.npy", "y.npy", "--bits", 8)
    assert same_bits(load_npy("y.npy"), rowwise.dequantize(rowwise.quantize(x, 8), 8))


def test_a_state_dict_becomes_that_of_the_quantized_model(run_json, refusal):
    model = nn.ModuleDict(
        {"goods": nn.EmbeddingBag(30, 12), "users": nn.Embedding(20, 8), "top": nn.Linear(20, 4)}
    ).bfloat16()
    model.register_buffer("step", torch.tensor(7))
    save_file(model.state_dict(), "model.safetensors", {"format": "pt"})
    report = run_json("table", "model.safetensors", "a.safetensors", "--bits", 2, "--tensor", "goods.*")
    assert sorted(report["copied"]) == ["step", "top.bias", "top.weight", "users.weight"]
    run_json("table", "a.safetensors", "b.safetensors", "--tensor", "users.weight")

    hb.quantize_(model, {"goods": "int2-rows", "users": "int8-rows"})
    stored = load_file("b.safetensors")
    assert stored.keys() == model.state_dict().keys()
    assert all(torch.equal(stored[name], tensor) for name, tensor in model.state_dict().items())
    assert safe_open("b.safetensors", "pt").metadata() == {"format": "pt"}

    assert "give --bits to quantize, or --restore" in refusal("table", "b.safetensors", "c.safetensors")
    assert "is int2-rows, but --bits is 8" in refusal(
        "table", "b.safetensors", "c.safetensors", "--restore", "--bits", 8
    )
    assert "choose it with --tensor" in refusal("table", "b.safetensors", "c.npy", "--restore")
    run_json("table", "b.safetensors", "c.safetensors", "--restore", "--dtype", "bf16")
    restored = load_file("c.safetensors")
    assert restored.keys() == load_file("model.safetensors").keys()
    assert all(same_bits(restored[f"{name}.weight"], model[name].dequantize()) for name in ("goods", "users"))


def test_a_quantized_linear_layer_is_not_taken_for_a_table(refusal):
    save_file(hb.Linear(32, 8).state_dict(), "layer.safetensors")
    assert "no packed table" in refusal("table", "layer.safetensors", "y.npy", "--restore", "--bits", 8)


TABLE = np.ones((50, 8), "f4")
GOOD_NPY, GOOD_SAFETENSORS = npy_bytes(TABLE), save({"w": torch.ones(50, 8)})
PACKED = {"w": torch.zeros(2, 12, dtype=torch.uint8)}


def spoiled(value, dtype="f4"):
    table = TABLE.astype(dtype)
    table[41, 3] = value
    return npy_bytes(table)


BAD_FILES = {
    "is empty": b"",
    "neither a .npy nor": b"1.0,2.0\n3.0,4.0\n",
    "zip archive": b"PK\x03\x04" + bytes(99),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "is truncated:": GOOD_NPY[:-1],
    "header cannot be read": GOOD_NPY[:40],
    "is truncated or damaged: its": GOOD_NPY.replace(b"), }", b",  {"),
    "is truncated or damaged (": GOOD_SAFETENSORS[:-1],
    "more than one array": GOOD_NPY * 2,
    "got [-5, 8]": GOOD_NPY.replace(b"(50,", b"(-5,"),
    "got [400]": npy_bytes(TABLE.flatten()),
    "got [True, 400]": GOOD_NPY.replace(b"(50, 8), }    ", b"(True, 400), }"),
    "holds int64": npy_bytes(TABLE.astype("i8")),
    "holds object": npy_bytes(TABLE.astype(object)),
    "1 to 4194304 columns, got 0": npy_bytes(TABLE[:, :0]),
    "1 to 4194304 columns, got 4194308": npy_bytes(np.ones((0, 4194308), "f4")),
    "cannot be int4-rows": npy_bytes(TABLE[:, :7]),
    "row 41 holds NaN": spoiled(np.nan),
    "as float32, must be finite": spoiled(1e300, "f8"),
    "row 41 runs from -100000": spoiled(-1e5),
    "row 0 is not finite": npy_bytes(np.full((5, 9), 255, "u1")),
    "'int3-rows'; a later": npy_bytes(np.zeros((5, 9), "u1")).replace(
        b"}" + b" " * 20, b"} # hemibit int3-rows"
    ),
    "is not int4-rows": npy_bytes(np.zeros((5, 3), "u1")),
    "holds no table": save({"ids": torch.ones(3, 3, dtype=torch.int32)}),
    "later version": save(PACKED | {"w_format": torch.tensor([2, 4], dtype=torch.uint8)}),
    "'w_format' is taken": save({"w": torch.ones(2, 2), "w_format": torch.ones(1)}),
    "hemibit checkpoint": save(PACKED, {"hemibit": "{}"}),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_named_and_the_earlier_output_stays(refusal, tmp_path, words):
    (tmp_path / "bad.bin").write_bytes(BAD_FILES[words])
    (tmp_path / "q.npy").write_bytes(b"earlier")
    line = refusal("table", "bad.bin", "q.npy", "--bits", 4)
    assert words in line
    assert "bad.bin" in line
    assert (tmp_path / "q.npy").read_bytes() == b"earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.bin", "q.npy"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("none.npy y.npy", "cannot read none.npy: no such file"),
        (". y.npy", "not a file"),
        ("x.npy y.csv", "must end in .npy or .safetensors"),
        ("x.npy none/y.npy", "cannot write none/y.npy"),
        ("x.npy link.npy", "it is the input"),
        ("x.npy y.npy --bits 3", "8, 4, 2"),
        ("x.npy y.npy --restore", "no packed table"),
        ("x.npy y.npy --dtype fp16", "--dtype is for restoring"),
        ("x.npy y.npy --tensor goods", "no table named 'goods'; its tables: weight"),
        ("q.npy y.npy", "give --bits"),
        ("q.npy y.npy --bits 8 --dtype bf16", "cannot hold bf16"),
        ("q.npy y.npy --bits 8 --dtype fp16", "beyond the range of torch.float16"),
    ],
)
def test_a_mistake_writes_nothing(refusal, tmp_path, x, args, words):
    np.save("q.npy", rowwise.quantize(x * 1e5, 8).numpy())
    (tmp_path / "link.npy").symlink_to("x.npy")
    assert words in refusal("table", *args.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.npy", "q.npy", "x.npy"]
    assert same_bits(load_npy("x.npy"), x)


def test_a_full_disk_is_refused_before_the_work(refusal, monkeypatch, x):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=700))
    assert "it takes 740 B, and 700 B are free" in refusal("table", "x.npy", "q.npy")


def test_an_interrupted_run_leaves_the_earlier_output(run, monkeypatch, tmp_path, x):
    def interrupt_the_third_chunk(label, chunk, recipe, first_row):
        if first_row == 16:
            raise KeyboardInterrupt

    (tmp_path / "q.safetensors").write_bytes(b"earlier")
    monkeypatch.setattr(stream, "check_table", interrupt_the_third_chunk)
    assert run("table", "x.npy", "q.safetensors")[0] == 130
    assert (tmp_path / "q.safetensors").read_bytes() == b"earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["q.safetensors", "x.npy"]


def test_an_input_that_shrinks_during_the_run(refusal, monkeypatch, x):
    monkeypatch.setattr(stream, "check_table", lambda *_: os.truncate("x.npy", 600))
    assert "x.npy is truncated" in refusal("table", "x.npy", "q.npy")


def test_progress_in_a_log_and_on_a_terminal(run, monkeypatch, x):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_S", 0)
    lines = run("table", "x.npy", "q.npy")[2].splitlines()
    assert len(lines) == 5
    assert lines[-1].endswith("Quantizing: 1.73 KiB of 1.73 KiB")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "1.7/1.7 KiB" in run("table", "x.npy", "q.npy")[2]
