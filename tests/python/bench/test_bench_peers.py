"""The `peers` suite, with a made-up peer, and with the real ones where they are installed."""

import csv
import multiprocessing
import sys
from importlib.util import find_spec

import pytest
import torch

from hemibit.bench import peers
from hemibit.bench.adapters import PEERS, Peer
from hemibit.bench.peers import Job, Trial
from hemibit.measure import timer
from hemibit.recipes import as_recipe

CPU = torch.device("cpu")
SMALL = ("bench", "peers", "--device", "cpu", "--tokens", "1,3")
FAKE = Peer("fake_peer", "fake-peer", "fake_peer")
# A dense layer that goes wrong according to its K.
FAKE_SOURCE = """
import os, time
import torch.nn.functional as F

def obstacle(recipe, device):
    return None if recipe.name == "fp6" else "it has only fp6"

def build(weight, recipe):
    print("chatter", flush=True)
    if weight.shape[1] == 8:
        raise KeyError("no such kernel")
    if weight.shape[1] == 24:
        time.sleep(1000)
    return weight.clone()

def rounded(rows, recipe):
    return rows

def settings(layer, recipe, m):
    if layer.shape[1] == 16:
        os._exit(7)
    wrong = {"wrong": lambda x, w: F.linear(x, w) * 1.05}
    broken = {"broken": lambda x, w: 1 / 0}
    right = {"slow": lambda x, w: F.linear(x, w), "fast": lambda x, w: x @ w.T}
    return {40: wrong, 48: broken}.get(layer.shape[1], wrong | broken | right)
"""


@pytest.fixture
def fake(tmp_path, monkeypatch):
    (tmp_path / "fake_peer.py").write_text(FAKE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(PEERS, "fake", FAKE)
    yield
    sys.modules.pop("fake_peer", None)


@torch.no_grad()
def rows_of(peer, recipe, shape, device=CPU):
    trial = Trial(Job(peer, None, as_recipe(recipe, prune=True), shape, (1, 3), device))
    trial.load()
    trial.check()
    return list(trial.rows())


@pytest.mark.usefixtures("fake")
def test_a_peer_gets_its_fastest_correct_setting(monkeypatch):
    us = {None: 10, "wrong": 1, "slow": 30, "fast": 20}
    monkeypatch.setattr(
        timer, "sweep_times", lambda sides, _: {key: timer.Timing(us[key and key.name], 0) for key in sides}
    )
    for row in rows_of(FAKE, "fp6", (32, 64)):
        assert (row.setting, row.speedup, row.peer_correct, row.correct) == ("fast", 2, True, True)
        assert row.note == "broken: ZeroDivisionError: division by zero"


@pytest.mark.usefixtures("fake")
@pytest.mark.parametrize("recipe", ["fp6", "fp8-sparse"])
def test_a_peer_with_no_correct_setting_is_marked(recipe):
    assert [row.peer_correct for row in rows_of(FAKE, recipe, (32, 40))] == [False, False]


@pytest.mark.usefixtures("fake")
def test_a_peer_with_no_working_setting_is_not_timed():
    assert [row.speedup for row in rows_of(FAKE, "fp6", (32, 48))] == [None, None]


@pytest.mark.usefixtures("fake")
def test_the_run_goes_on_after_an_exception_and_a_crash(run, tmp_path):
    path = tmp_path / "peers.csv"
    options = ("--peers", "fake", "--recipes", "fp6,fp8", "--processes", 3, "--outfile", path)
    status, out, _ = run(*SMALL, *options, "--shapes", "32x8,32x16,32x64")
    rows = {(row["recipe"], row["k"], row["m"]): row for row in csv.DictReader(path.read_text().splitlines())}
    assert status == 0
    assert len(rows) == 2 * 3 * 2
    assert rows["fp6", "8", "3"]["note"] == "KeyError: 'no such kernel'"
    assert rows["fp6", "16", "3"]["note"] == "its process ended with status 7"
    assert rows["fp6", "64", "3"]["peer_correct"] == "True"
    assert "Left out for fake_peer (fp8): it has only fp6" in out
    assert "of 2 points" in out
    assert not multiprocessing.active_children()


@pytest.mark.usefixtures("fake")
def test_a_peer_that_hangs_is_stopped(run_json):
    rows = run_json(*SMALL, "--peers", "fake", "--recipes", "fp6", "--shapes", "32x24", "--timeout", 1)[
        "rows"
    ]
    assert [row["note"] for row in rows] == ["it took over 1 s"] * 2
    assert not multiprocessing.active_children()


@pytest.mark.usefixtures("fake")
def test_an_interrupted_run_keeps_its_rows(run, monkeypatch, tmp_path):
    def interrupted(*_, **__):
        yield from rows_of(FAKE, "fp6", (32, 64))
        raise KeyboardInterrupt

    monkeypatch.setattr(peers.Peers, "run", interrupted)
    path = tmp_path / "peers.csv"
    assert run(*SMALL, "--outfile", path)[0] != 0
    assert [row["m"] for row in csv.DictReader(path.read_text().splitlines())] == ["1", "3"]


def test_a_missing_peer_is_explained(run, monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda _: None)
    status, out, _ = run(*SMALL, "--shapes", "32x64", "--recipes", "fp6")
    assert status == 0
    assert "Left out for humming (fp6): it is not installed; pip install humming-kernels" in out


@pytest.mark.parametrize(
    ("peer", "offered"),
    [
        ("humming", ["fp6", "e2m1", "fp8-a16", "fp8-fast", "fp6-a8-fast"]),
        ("torchao", ["fp8-a16", "fp8", "fp8-fast", "fp8-sparse-fast"]),
    ],
)
def test_only_like_layers_are_compared(peer, offered):
    gpu = torch.device("cuda")
    jobs = [Job(PEERS[peer], None, recipe, (8, 8), (1,), gpu) for recipe in peers.Peers(gpu).recipes]
    assert [job.recipe.name for job in jobs if job.adapter.obstacle(job.recipe, gpu) is None] == offered


@pytest.mark.parametrize("peer", PEERS)
def test_a_real_peer_is_correct(peer, device):
    if find_spec(peer) is None:
        pytest.skip(f"{peer} is not installed")
    job = Job(PEERS[peer], None, as_recipe("fp8-a16"), (256, 512), (1,), torch.device(device))
    if why_not := job.adapter.obstacle(job.recipe, job.device):
        pytest.skip(why_not)
    for row in rows_of(job.peer, job.recipe, job.shape, job.device):
        assert row.peer_correct, row.note


@pytest.mark.parametrize(
    ("options", "message"), [(("--peers", "blas"), "expected one of"), (("--processes", "0"), "--processes")]
)
def test_mistakes_are_refused(refusal, options, message):
    assert message in refusal(*SMALL, *options)
