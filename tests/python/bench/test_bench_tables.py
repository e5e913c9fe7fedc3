"""The rowwise, mixdim, bag and tables suites. No test here depends on how long anything takes."""

import csv
import itertools
from dataclasses import replace

import pytest
import torch

from hemibit import hfp8, rowwise
from hemibit.bench import collection, mixdim
from hemibit.bench import rowwise as suite
from hemibit.measure import timer

CPU = torch.device("cpu")
QUICK = ("--iters", 1, "--warmup_runs", 0, "--flush-gpu-cache-size-mb", 0)
ROWWISE = ("bench", "rowwise", "--shapes", "5x16,70x33", *QUICK)
MIXDIM = ("bench", "mixdim", "--batch_size", 3, "--num-tables", 5, "--max_dim", 4, *QUICK)
BAG = ("bench", "bag", "--shapes", "99x16", "--batch-size", 7, "--bag_size", 5, *QUICK)


def test_the_method_makes_the_calls_that_it_is_asked_for():
    order = []
    sides = {side: [lambda name=name: order.append(name) for name in side] for side in ("ab", "c")}
    timer.Method(iters=2, warmup_runs=3).times(sides, CPU)
    assert "".join(order) == "aba" + "ccc" + "bc" + "abcc" * 9


def test_iters_sets_the_least_length_of_a_graph():
    assert timer.graph_length(16, 300, least_calls=100) == 112


def test_rowwise_covers_every_case(run_json, device):
    rows = run_json(*ROWWISE, "--device", device, "--dtypes", "fp32,fp16,bf16")["rows"]
    cases = [(row["dtype"], row["rows"], row["codec"], row["direction"]) for row in rows]
    assert cases == list(itertools.product(("fp32", "fp16", "bf16"), (5, 70), suite.CODECS, suite.DIRECTIONS))
    assert all(row["correct"] for row in rows)
    int4 = rows[cases.index(("fp32", 70, "int4", "quantize"))]
    assert int4["width"] == 34
    assert int4["gb_per_s"] == pytest.approx(70 * (34 * 4 + 17 + 4) / int4["hemibit_us"] / 1e3)
    assert int4["share_of_copy"] == pytest.approx(int4["copy_us"] / int4["hemibit_us"])
    if device == "cpu":
        assert int4["speedup"] == pytest.approx(int4["torch_us"] / int4["hemibit_us"])
        assert rows[cases.index(("fp16", 70, "int4", "restore"))]["torch_us"] is None


def test_mixdim_draws_fbgemms_widths():
    assert sum(mixdim.MixDim(CPU).widths()) == 125_480


def test_mixdim_and_bag_cover_every_case(run_json, device):
    rows = run_json(*MIXDIM, "--device", device)["rows"]
    assert [(row["codec"], row["dtype"], row["correct"]) for row in rows] == [
        ("mixed", "fp32", True),
        ("mixed", "fp16", True),
        ("one width", "fp32", True),
    ]
    assert rows[2]["width"] == rows[0]["width"] + 4 * 8
    rows = run_json(*BAG, "--device", device)["rows"]
    assert [(row["bits"], row["correct"]) for row in rows] == [(8, True), (4, True), (2, True)]
    assert rows[0]["speedup"] == pytest.approx(rows[0]["torch_us"] / rows[0]["hemibit_us"])


@pytest.mark.parametrize("command", [ROWWISE, MIXDIM, BAG], ids=lambda command: command[1])
def test_tables_for_people_and_csv(run, tmp_path, command):
    status, out, _ = run(*command, "--device", "cpu", "--outfile", tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert status == 0
    assert out.count(" yes\n") == len(rows) > 0


@pytest.mark.parametrize(
    ("command", "module", "function", "change", "wrong"),
    [
        (ROWWISE, rowwise, "dequantize", 1e-6, 12),
        (ROWWISE, hfp8, "dequantize", 0.2, 8),
        (ROWWISE, rowwise, "dequantize_fp8", torch.nan, 4),
        (MIXDIM, rowwise, "dequantize_mixed", 0.01, 2),
        (BAG, rowwise, "embedding_bag", 0.01, 3),
    ],
)
def test_one_wrong_value_fails_the_suite(run, monkeypatch, command, module, function, change, wrong):
    right = getattr(module, function)

    def spoiled(*args, **kwargs):
        y = right(*args, **kwargs)
        y[-1, 0] += change
        return y

    monkeypatch.setattr(module, function, spoiled)
    status, _, err = run(*command, "--device", "cpu")
    assert status == 1
    assert f"hemibit: {wrong} of" in err


def test_the_summary_puts_each_case_in_its_group():
    (row,) = suite.Rowwise(CPU, codecs=["int8"], directions=["quantize"], shapes=[(2, 2)], iters=1).run()
    large = replace(row, rows=1 << 19, width=128, hemibit_us=100, speedup=2)
    rows = [
        replace(large, share_of_copy=0.9),
        replace(large, codec="int4", share_of_copy=0.4, speedup=0.5),
        replace(large, codec="hfp8-e4", share_of_copy=0.96, hemibit_us=130, speedup=None),
        replace(large, width=101, share_of_copy=0.7, speedup=None),
        replace(row, rows=512, width=512, hemibit_us=2, launches=1, speedup=None),
        replace(row, rows=512, width=512, hemibit_us=8, launches=4, speedup=None),
    ]

    def figures(kind):
        lines = suite.Rowwise(torch.device(kind)).summary(
            [replace(row, speedup_over_fbgemm=None) for row in rows]
        )
        return {(line.measure, line.cases): (round(line.geometric_mean, 6), line.worst) for line in lines}

    assert figures("cuda") == {
        ("share of copy", "large, scaled rows"): (0.6, 0.4),
        ("share of copy", "large, HFP8"): (0.96, 0.96),
        ("share of copy", "large, odd widths"): (0.7, 0.7),
        ("microseconds", "512x512"): (4, 8),
        ("launches", "512x512"): (2, 4),
    }
    assert figures("cpu") == {
        ("speed-up over PyTorch", "all"): (1, 0.5),
        ("speed-up over PyTorch", "quantize"): (1, 0.5),
        ("time over int8's", "HFP8"): (1.3, 1.3),
    }


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("rowwise --codecs int3", "int8, int4, int2"),
        ("rowwise --shapes huge", "small, large, odd"),
        ("rowwise --shapes 16x16,9999999x9999999", "needs about"),
        ("rowwise --iters 0", "--iters"),
        ("mixdim --min_dim 9 --max_dim 8", "above --max-dim"),
        ("mixdim --batch_size 1000000 --max_dim 9999", "needs about"),
        ("mixdim --max_dim 1000000 --num_tables 9999", "int32"),
        ("bag --shapes 9x6 --bits 2", "6"),
        ("bag --batch_size 1000000 --bag_size 1000000", "needs about"),
        ("bag --profile", "needs a GPU"),
    ],
)
def test_a_mistake_gets_one_line(refusal, args, words):
    assert words in refusal("bench", *args.split(), "--device", "cpu")


@pytest.mark.gpu
def test_launches_are_counted():
    x = torch.ones(9, device="cuda")
    if (count := timer.count_launches(lambda: x.neg().exp())) is None:
        pytest.skip("the profiler cannot see this GPU")
    assert count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("command", [ROWWISE, MIXDIM, BAG], ids=lambda command: command[1])
def test_profiling_on_a_gpu(run_json, command):
    assert run_json(*command, "--device", "cuda", "--profile")["profiled"]


def test_tables_covers_every_case(run_json, device, monkeypatch):
    monkeypatch.setattr(collection, "has_fbgemm", lambda: False)
    options = "--num-tables", 7, "--rows", 30, "--batch-size", 4, "--bag-size", 3, "--device", device
    rows = run_json("bench", "tables", *options, *QUICK)["rows"]
    cases = [(row["bits"], row["lengths"], row["correct"]) for row in rows]
    assert cases == list(itertools.product((8, 4), ("even", "power"), [True]))
    assert rows[0]["speedup_over_loop"] == pytest.approx(rows[0]["loop_us"] / rows[0]["hemibit_us"])


def test_a_power_law_has_as_many_lookups():
    even, power = (collection.Workload(3, 9, 4, 512, 20, each).batch(CPU)[1] for each in ("even", "power"))
    assert even.diff().unique().tolist() == [20]
    assert torch.equal(power[::512], even[::512])
    assert power.diff().max() > 500
