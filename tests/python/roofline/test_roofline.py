"""The cost model from Python and from the command line. A stand-in card exercises the calibration."""

import csv
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import hemibit as hb
from hemibit import roofline
from hemibit.cli import roofline as command
from hemibit.measure import timer
from hemibit.roofline import Device, calibrate, estimate, find_device
from hemibit.roofline.cases import GENERATORS
from hemibit.roofline.devices import Figure
from hemibit.roofline.estimates import Shape
from hemibit.roofline.measure import FP8_GEMM, measure

V1 = Path(__file__).parents[1] / "fixtures" / "device_v1.toml"
ON_H100 = ("roofline", "--device", "h100", "--do_benchmarks", "False")
TORCHAO_COLUMNS = (
    ",fwd_M,fwd_K,fwd_N,r_bf16_gemm_s,r_fp8_gemm_s,r_fp8_ovhd_s,r_fp8_gemm_and_ovhd_s,"
    "r_fp8_gemm_and_ovhd_spdp,b_bf16_gemm_s,b_fp8_gemm_s,b_bf16_e2e_s,b_fp8_e2e_s,b_fp8_e2e_spdp,"
    "rb_bf16_gemm_ratio,rb_fp8_gemm_ratio"
)


def test_an_estimate_counts_bytes_and_fixed_costs():
    dense, fp6 = (estimate(1, 8192, 57344, recipe, "h100") for recipe in ("bf16", hb.FPx(3, 2)))
    assert (dense.speedup, dense.bound, dense.bytes) == (1, "memory", 2 * (8192 * 57344 + 8192 + 57344))
    assert fp6.speedup == pytest.approx(dense.seconds / fp6.seconds)
    assert fp6.speedup == pytest.approx(2.84, rel=0.07)
    assert all(estimate(16, 256, 256, "fp8", card).speedup < 1 for card in roofline.known_devices())


def test_sparse_recipes():
    def of(m, recipe):
        return estimate(m, 8192, 8192, recipe, "h100")

    assert of(1, "fp8-sparse").bytes == 8192 * 8192 * 5 / 8 + 3 * 8192
    assert of(4096, "fp8-sparse-act").bytes == 8192 * 8192 + 4096 * 8192 * (5 / 8 + 2)
    assert of(16, hb.SparseFP8(prune=True)) == of(16, "fp8-sparse-e5m2") == of(16, "fp8-sparse")
    assert of(16, "fp8-sparse-act-fast") == of(16, "fp8-fast")
    assert of(16, "fp8-sparse-act") == of(16, "fp8")
    times = [of(4096, recipe).seconds for recipe in ("fp8-sparse-fast", "fp8-sparse", "fp8")]
    assert times == sorted(set(times))


def test_each_card_has_its_own_figures():
    cards = ("NVIDIA H200", "NVIDIA H100 NVL", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe")
    times = [estimate(16, 8192, 8192, "fp6", card).seconds for card in cards]
    assert times == sorted(set(times))
    assert find_device("h100").figures["memory_share"].origin == "measured"
    assert find_device("h200").figures["memory_share"].origin == "assumed"
    assert find_device("h200").figures["memory_tb_s"] == (4.8, "datasheet")


def test_a_card_without_tuned_kernels_gets_a_hardware_bound(run):
    assert "hardware bound" in repr(estimate(1, 4096, 4096, "fp6", "a100"))
    assert "hardware bound" not in repr(estimate(1, 4096, 4096, "fp6", "h100"))
    assert "hardware bound" in " ".join(run("roofline", "--device", "mi300x")[1].split())


def test_the_default_device_is_the_present_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert find_device().name == "NVIDIA H100 80GB HBM3"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA L40S")
    assert find_device().name == "NVIDIA L40S"
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    with pytest.raises(ValueError, match=r"'Tesla T4'.*h100-pcie.*\.toml.*--calibrate"):
        find_device()


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), (-1, ValueError), (1 << 70, ValueError), (1.5, TypeError)]
)
def test_bad_sizes_are_refused(size, error):
    with pytest.raises(error, match="k must be"):
        estimate(1, size, 8, "fp8", "h100")


def test_the_formulas_name_every_figure(run):
    status, out, _ = run("roofline", "--formulas")
    assert status == 0
    assert [key for key in find_device("h100").figures if key not in out] == []


@pytest.mark.parametrize("card", ["h100", "b200", "mi300x"])
def test_torchaos_model(vectors, card):
    case = vectors("roofline")[card]
    ours = [roofline.torchao_estimate(*shape, card) for shape in case["mkn"].tolist()]
    theirs = torch.stack([case[key] for key in roofline.TorchaoEstimate._fields], 1)
    torch.testing.assert_close(torch.tensor(ours, dtype=torch.float64), theirs, rtol=1e-12, atol=0)


def test_torchaos_generators(vectors):
    for name, shapes in vectors("roofline")["shapes"].items():
        assert [list(case.shape) for case in GENERATORS[name]] == shapes.tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_version_1_device_file(tmp_path, encoding):
    path = tmp_path / "card.toml"
    path.write_text(V1.read_text(), encoding=encoding, newline="\r\n")
    card = find_device(str(path))
    assert (card.name, card.hopper, card.figures["memory_share"]) == ("Some Hopper", True, (0.85, "measured"))
    assert card.figures["launch_us"] == find_device("h200").figures["launch_us"]
    result = estimate(1, 8192, 8192, "fp6", path)
    assert result.memory_seconds == pytest.approx(result.bytes / 3.4e12)


def test_a_saved_device_reads_back(tmp_path):
    figures = {**find_device("h100").figures, "memory_tb_s": Figure(3.3523456789, "measured")}
    unusual = Device('a "b" \\ é\xa0\x1b[0m\x9b\u200d', True, figures)
    assert all(line.isprintable() for line in str(unusual).split("\n"))
    for card in (*roofline.known_devices().values(), unusual):
        card.save(tmp_path / "card.toml")
        assert Device.load(tmp_path / "card.toml") == card


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("device = 1", "device = 2", "version 2"),
        ("4.0", "4,0", "line 7"),
        ("4.0", "4e12", "memory_tb_s .*TB/s.* must be from"),
        ("4.0", "nan", "memory_tb_s"),
        ("4.0", '"4"', "only numbers"),
        ("78", "78.5", "whole number"),
        ("sm_count = 78", "", "lacks sm_count"),
        ("fp8_tflops = 296", "", "fp8_tflops must be"),
        ("memory_share", "memory_shard", "unknown figure 'memory_shard'"),
        ("memory_share", "sm_count", "sm_count twice"),
        ("[datasheet]", "", r"'sm_count'; figures go under \[datasheet\]"),
        ("true", '"yes"', "true or false"),
    ],
)
def test_a_bad_device_file_is_refused(tmp_path, old, new, message):
    path = tmp_path / "card.toml"
    path.write_text(V1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"card.toml.*{message}"):
        find_device(path)


def test_torchaos_options_and_columns(run, tmp_path):
    path = tmp_path / "rows.csv"
    words = (
        "--shape_gen_name",
        "llama",
        "--n_limit",
        3,
        "--float8_recipe_name",
        "rowwise",
        "--outfile",
        path,
    )
    assert run(*ON_H100, *words, "--model", "torchao")[0] == 0
    assert path.read_text().splitlines()[0] == TORCHAO_COLUMNS
    *_, last = csv.DictReader(path.read_text().splitlines())
    dense, gemm, overhead = roofline.torchao_estimate(16384, 8192, 7168, "h100")
    expected = [2, 16384, 8192, 7168, dense, gemm, overhead, gemm + overhead, dense / (gemm + overhead)]
    assert list(map(float, last.values())) == [*expected, 0, 0, 0, 0, 0, -1, -1]
    assert run(*ON_H100, *words)[0] == 0
    assert path.read_text().startswith(f"{TORCHAO_COLUMNS},name,layers,fp8_s,")


def test_a_long_table_reads_like_a_short_one(run):
    short, long = (
        run(*ON_H100, "--shape-gen-name", "sweep", "--n-limit", count)[1].splitlines() for count in (64, 512)
    )
    assert len(long) == len(short) + 448
    assert [line.replace("─", "").split() for line in long[: len(short)]] == [
        line.replace("─", "").split() for line in short
    ]


def test_custom_shapes_and_a_models_own(run, run_json, folder):
    (row,) = run_json(*ON_H100, "--M", 3, "--K", 72, "--N", 100, "--recipes", "e2m2")["rows"]
    assert row["e2m2_s"] == pytest.approx(estimate(3, 72, 100, "e2m2", "h100").seconds)
    rows = run_json(*ON_H100, folder, "--tokens", 7)["rows"]
    found = {(row["fwd_M"], row["fwd_K"], row["fwd_N"], row["layers"]) for row in rows}
    assert found == {(7, 64, 192, 2), (7, 64, 64, 2), (7, 64, 256, 2), (7, 256, 64, 2)}
    total = sum(2e6 * row["r_bf16_gemm_s"] for row in rows)
    first_table = run(*ON_H100, folder, "--tokens", 7)[1].partition("─\n")[2]
    assert first_table.split()[:2] == ["7", f"{total:.1f}"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--device", "h101"), "h100-sxm"),
        (("--M", 0, "--K", 1, "--N", 1), "whole number"),
        (("--shape-gen-name", "custom"), "--M, --K and --N"),
        (("--model", "torchao", "--device", "a100"), "FP8"),
        (("--model", "torchao", "--recipes", "fp6"), "only fp8"),
        (("--float8_recipe_name", "tensorwise"), "rowwise"),
        (("--plot", "plot.bmp"), ".png"),
        (("--calibrate", "--tokens", 1), "of its own"),
        (("--shape-gen-name", "sweep", "--tokens", ",".join(map(str, range(1, 66)))), "at most 4096"),
    ],
)
def test_mistakes(refusal, words, message):
    assert message in refusal("roofline", *words)


def test_the_timed_calls_are_the_layers(monkeypatch, device):
    outputs = []

    def graph_time(calls):
        assert len(calls) > 1
        outputs.append(calls[-1]().float())
        return timer.Timing(len(outputs), 0)

    monkeypatch.setattr(timer, "COLD_BYTES", 1 << 15)
    monkeypatch.setattr(timer, "graph_time", graph_time)
    recipes = (*calibrate.RECIPES, FP8_GEMM)
    shapes = [Shape(5, 128, 64), Shape(2, 128, 64)]
    measured = measure(shapes, recipes, torch.device(device), lambda _: None)
    assert list(measured) == [(shape, recipe) for recipe in recipes for shape in shapes]
    assert measured[shapes[1], "bf16"] == 2e-6
    assert [y.shape for y in outputs] == [(5, 64), (2, 64)] * len(recipes)
    assert all(F.cosine_similarity(y, outputs[0][: len(y)]).min() > 0.7 for y in outputs)


@pytest.mark.gpu
def test_measured_columns(run_json):
    (row,) = run_json(
        "roofline", "--M", 16, "--K", 4096, "--N", 4096, "--device", "h100", "--do-benchmarks", 1
    )["rows"]
    assert all(0 < row[key] < 1 for key in ("b_bf16_gemm_s", "b_fp8_gemm_s", "b_fp8_e2e_s", "fp6_measured_s"))


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Installs a GPU whose times are those of the model for a slower card, with 2% of noise."""

    def install(name, capability, like):
        card = find_device(like)
        slower = {key: Figure(f.value * 0.8, f.origin) for key, f in card.figures.items() if "share" in key}
        truth = Device(name, card.hopper, {**card.figures, **slower})
        noise = random.Random(0)

        def measure(shapes, recipes, *_):
            return {
                (shape, recipe): estimate(*shape, recipe.partition(",")[0], truth).seconds
                * noise.gauss(1, 0.02)
                for shape in shapes
                for recipe in recipes
            }

        sm_count = int(card.figures["sm_count"].value)
        gpu = SimpleNamespace(
            name=name, major=capability[0], minor=capability[1], multi_processor_count=sm_count
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        monkeypatch.setattr(command, "select_device", torch.device)
        monkeypatch.setattr(command, "gpu_obstacle", lambda _: None)
        monkeypatch.setattr(command, "measure", measure)
        monkeypatch.setattr(calibrate, "measure", measure)
        monkeypatch.chdir(tmp_path)
        return truth

    return install


@pytest.mark.parametrize(
    ("name", "capability", "like", "peaks"),
    [
        ("NVIDIA H200", (9, 0), "h200", "datasheet"),
        ("NVIDIA GH200", (9, 0), "h200", "measured"),
        ("NVIDIA L4", (8, 9), "l40s", "measured"),
    ],
)
def test_calibrating_finds_the_card(stand_in, run_json, refusal, name, capability, like, peaks):
    truth = stand_in(name, capability, like)
    overall = run_json("roofline", "--calibrate")["accuracy"][-1]
    assert overall["points"] == 49 * 5
    assert 0.005 < overall["median_error"] < 0.03
    (path,) = Path().glob("*.toml")
    card = find_device(path)
    assert (card.name, card.hopper, card.figures["memory_tb_s"].origin) == (name, truth.hopper, peaks)
    for m in (1, 4096):
        expected = estimate(m, 4096, 11008, "fp6", truth).seconds
        assert estimate(m, 4096, 11008, "fp6", card).seconds == pytest.approx(expected, rel=0.03)
    assumed = [key for key, figure in card.figures.items() if figure.origin == "assumed"]
    assert not card.hopper or assumed in ([], ["fp8_tflops"])
    assert "exists already" in refusal("roofline", "--calibrate")


def test_calibrating_is_checked_on_other_weights():
    assert not {shape[1:] for shape in calibrate.SHAPES} & {c.shape[1:] for c in calibrate.HELD_OUT_CASES}


def test_only_the_present_card_is_measured(stand_in, run, run_json):
    stand_in("NVIDIA H200", (9, 0), "h200")
    (row,) = run_json("roofline", "--device", "h200", "--n-limit", 1)["rows"]
    assert row["rb_bf16_gemm_ratio"] == row["r_bf16_gemm_s"] / row["b_bf16_gemm_s"]
    assert row["b_fp8_e2e_spdp"] == row["b_bf16_e2e_s"] / row["fp8_measured_s"]
    assert run_json("roofline", "--device", "h100")["rows"][0]["b_bf16_gemm_s"] == 0

    pytest.importorskip("matplotlib")
    status, out, _ = run("roofline", "--device", "h200", "--n-limit", 2, "--plot", "plot.svg")
    assert status == 0
    assert "Error of the predicted times" in out
    assert all(
        words in Path("plot.svg").read_text() for words in ("measured", "fp6-a8", "K = 2048, N = 2048")
    )
