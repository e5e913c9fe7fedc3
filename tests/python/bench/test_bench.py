"""The timer's rules and the fpx and fp8 suites. No test here depends on how long anything takes."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import hemibit as hb
from hemibit.bench import floor, fp8, fpx
from hemibit.bench.accuracy import reference_linear, relative_error
from hemibit.measure import machine, timer
from hemibit.recipes import as_recipe

CPU = torch.device("cpu")
FP6 = hb.FPx(3, 2)


def run_fpx(device, recipes=(FP6,), tokens=(1, 3), dtypes=(torch.bfloat16,), shape=(100, 72), eager=False):
    return list(
        fpx.FPx(device, recipes=recipes, shapes=[shape], tokens=tokens, dtypes=dtypes, eager=eager).run()
    )


def run_gemm(device, accumulations=("accurate", "fast"), tokens=(1, 3), shape=(48, 64)):
    return list(
        fp8.FP8(device, parts=["gemm"], accumulations=accumulations, shapes=[shape], tokens=tokens).run()
    )


def run_quantizer(device):
    (row,) = fp8.FP8(device, parts=["quantizer"], quantizer_shapes=[(70, 200)]).run()
    return row


def test_timing_is_the_median_and_the_range():
    assert timer.Timing.of([12, 10, 8, 9, 13]) == timer.Timing(us=10, spread=0.5)


@pytest.mark.parametrize(("mib", "count"), [(48, 6), (128, 2), (255, 2), (256, 1), (336, 1)])
def test_copies_total_at_least_256_mib(mib, count):
    copies = timer.cold_copies([], mib << 20, list.copy)
    assert len({id(copy) for copy in copies}) == count


def test_a_tiny_operand_has_a_bounded_number_of_copies():
    assert len(timer.cold_copies([], 8, list.copy)) == timer.MAX_COPIES


@pytest.mark.parametrize(
    ("copies", "call_us", "length"), [(1, 20, 48), (5, 20, 50), (100, 5, 100), (1, 300, 12), (5, 300, 15)]
)
def test_a_graph_holds_whole_rotations(copies, call_us, length):
    assert timer.graph_length(copies, call_us) == length


def test_cpu_sides_take_turns():
    order = []
    times = timer.cpu_times({side: lambda side=side: order.append(side) for side in "ab"})
    assert "".join(order) == "ab" * (1 + 9)
    assert set(times) == {"a", "b"}


def test_the_reference_keeps_what_float32_sums_lose():
    x = torch.tensor([[2.0**30, 1.0, -(2.0**30)]])
    assert torch.equal(reference_linear(x, torch.ones(5000, 3)), torch.ones(1, 5000))


def test_relative_error():
    assert relative_error(torch.tensor([1.0, -2.0]), torch.tensor([1.0, -3.0])) == 0.25


def test_fpx_rows_cover_every_case_and_agree_with_their_times():
    rows = run_fpx(CPU, recipes=[FP6, hb.FPx(2, 1)], dtypes=[torch.bfloat16, torch.float32])
    cases = [(row.dtype, row.m, row.recipe) for row in rows]
    assert cases == [(d, m, r) for d in ("bf16", "fp32") for m in (1, 3) for r in ("fp6", "e2m1")]
    assert rows[0].baseline_us == rows[1].baseline_us
    for row in rows:
        assert row.correct
        assert row.kernel.startswith("cpu_")
        assert row.speedup == pytest.approx(row.baseline_us / row.hemibit_us)
        assert row.tflops == pytest.approx(2 * row.m * 100 * 72 / (row.hemibit_us * 1e-6) / 1e12)


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_fpx_notices_a_wrong_result(monkeypatch, factor):
    forward = hb.Linear.forward
    monkeypatch.setattr(hb.Linear, "forward", lambda self, x: forward(self, x) * factor)
    assert [row.correct for row in run_fpx(CPU)] == [False, False]


def test_fpx_refuses_a_shape_that_cannot_fit():
    with pytest.raises(MemoryError, match="needs about"):
        run_fpx(CPU, shape=(10**7, 10**7))


@pytest.mark.parametrize("recipe", ["fp8", "fp8-fast", "fp8-invariant", "fp6-a8"])
def test_layers_with_fp8_activations_are_checked_on_the_quantized_input(recipe):
    # Against the unquantized input, the error would be a few percent.
    rows = run_fpx(CPU, recipes=[as_recipe(recipe)], dtypes=[torch.bfloat16, torch.float32])
    assert [row.correct for row in rows] == [True] * 4


def test_only_fast_layers_may_be_wrong_by_over_half_a_percent(monkeypatch):
    forward = hb.Linear.forward
    monkeypatch.setattr(hb.Linear, "forward", lambda self, x: forward(self, x).float() * 1.007)
    rows = run_fpx(CPU, recipes=[hb.FP8(), hb.FP8(fast_accum=True)], tokens=[3])
    assert [row.correct for row in rows] == [False, True]


def test_gemm_rows_pair_each_accumulation_with_its_baseline():
    accurate, fast, invariant = rows = run_gemm(CPU, fp8.ACCUMULATIONS, tokens=[130])
    assert accurate.baseline_us == invariant.baseline_us
    for row in rows:
        assert row.correct
        assert row.kernel.startswith("cpu_")
        assert 0 < row.baseline_error < 5e-3
        assert row.speedup == pytest.approx(row.baseline_us / row.hemibit_us)
        assert row.speedup_over_fast == pytest.approx(fast.baseline_us / row.hemibit_us)


def test_gemm_notices_a_wrong_last_token(monkeypatch):
    matmul = hb.fp8.matmul

    def spoiled(*args, **kwargs):
        y = matmul(*args, **kwargs)
        y[-1] *= -1
        return y

    monkeypatch.setattr(hb.fp8, "matmul", spoiled)
    assert [row.correct for row in run_gemm(CPU, tokens=[1, 200])] == [False] * 4


def test_only_fast_accumulation_may_be_wrong_on_uniform_data(monkeypatch):
    matmul = hb.fp8.matmul

    def lossy(xq, *args, **kwargs):
        return matmul(xq, *args, **kwargs) * (0.9 if xq.float().min() >= 0 else 1)

    monkeypatch.setattr(hb.fp8, "matmul", lossy)
    accurate, fast = run_gemm(CPU, tokens=[3])
    assert (accurate.correct, fast.correct) == (False, True)
    assert fast.uniform_error == pytest.approx(0.1, abs=0.01)


def test_running_out_of_memory_is_not_taken_for_a_refusal(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        run_gemm(CPU)


def test_the_gemm_summary_takes_the_right_ratio_in_each_band():
    accurate, fast = run_gemm(CPU, tokens=[1])
    rows = [
        replace(accurate, m=1, speedup=9, speedup_over_fast=4),
        replace(accurate, m=64, speedup=None, speedup_over_fast=None),
        replace(accurate, m=128, speedup=9, speedup_over_fast=1),
        replace(accurate, m=256, speedup=3, speedup_over_fast=9),
        replace(fast, m=128, speedup=9, speedup_over_fast=9),
        replace(fast, m=8192, speedup=0.5, speedup_over_fast=0.5),
    ]
    lines = fp8.FP8(CPU).summary(rows)
    assert [line.geometric_mean for line in lines] == pytest.approx([2, 0.5, 3])
    assert (lines[0].points, lines[0].worst, lines[0].worst_case) == (2, 1, "48x64, M = 128")


def test_the_quantizer_is_checked_bit_for_bit(monkeypatch):
    row = run_quantizer(CPU)
    assert row.correct
    assert row.share_of_copy == pytest.approx(row.baseline_us / row.hemibit_us)
    assert row.gb_per_s == pytest.approx(70 * (3 * 200 + 4) / row.hemibit_us / 1e3)

    def off_by_a_bit(x):
        codes, scale = fp8.plain_quantize(x)
        codes.view(torch.uint8)[-1, -1] ^= 1
        return codes, scale

    monkeypatch.setattr(hb.fp8, "quantize", off_by_a_bit)
    row = run_quantizer(CPU)
    assert (row.correct, row.mismatches) == (False, 1)


@pytest.mark.gpu
def test_a_graph_holds_one_result_at_a_time_and_is_freed():
    x = torch.ones(4 << 20, device="cuda")
    timer.graph_time([x.neg])
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    timer.graph_time([x.neg])
    assert torch.cuda.max_memory_allocated() - held < 2 * x.nbytes
    assert torch.cuda.memory_allocated() - held < x.nbytes


@pytest.mark.gpu
def test_fp8_on_a_gpu(monkeypatch):
    monkeypatch.setattr(timer, "MAX_COPIES", 2)
    device = machine.select_device("cuda")
    rows = run_gemm(device, tokens=[1, 130], shape=(256, 512))
    assert [row.correct for row in rows] == [True] * 4
    assert [row.between_hemibit_us is not None for row in rows] == [True, True, False, False]
    if torch.cuda.get_device_capability() == (9, 0):
        assert all(row.baseline_error < 1e-2 for row in rows)
    assert run_quantizer(device).correct


@pytest.mark.gpu
def test_graph_time_replays_every_copy_equally():
    counts = torch.zeros(5, device="cuda")
    timer.graph_time([lambda count=count: count.add_(1) for count in counts], kernel_between=True)
    # The first and last copies also serve for warming up.
    assert counts[1] == counts[2] == counts[3] >= 7 * 3


@pytest.mark.gpu
def test_every_reader_reads_every_word():
    words = torch.ones(100_016, device="cuda")
    assert {float(read(words).sum()) for read in floor._gpu_readers()} == {100_016}


@pytest.mark.gpu
def test_fpx_on_a_gpu():
    rows = run_fpx(machine.select_device("cuda"), tokens=[1, 2], shape=(2048, 2048), eager=True)
    assert [row.correct for row in rows] == [True, True]
    assert [row.between_speedup is not None for row in rows] == [True, False]
    assert all(row.eager_speedup is not None for row in rows)
