import importlib
import json
import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import hemibit as hb
from hemibit import kernels
from hemibit.cli import main
from hemibit.measure import shapes

VECTORS = Path(__file__).resolve().parents[1] / "data"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        report = pytest.fail if os.environ.get("HEMIBIT_REQUIRE_GPU") else pytest.skip
        if not torch.cuda.is_available():
            report("no CUDA device")
        if kernels.cuda_build_version() is None:
            report("hemibit was built without CUDA")


def pytest_terminal_summary(terminalreporter):
    """Counts the cases of test_properties.py, which run many to a test."""
    counts, names = Counter(), defaultdict(set)
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            if record := dict(getattr(report, "user_properties", ())).get("seeded cases"):
                family, passed, used = record
                counts[family] += passed
                names[family].update(used)
    for family, count in sorted(counts.items()):
        terminalreporter.line(
            f"{count} seeded cases passed on {family}, in {len(names[family])} kinds of product"
        )
        if terminalreporter.verbosity > 0:
            terminalreporter.line("  " + " ".join(sorted(names[family])))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda-portable", marks=pytest.mark.gpu),
        pytest.param("cuda-hopper", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    """A device, with its kernels limited to one family. The C++ tests go through the CPU's families."""
    device, _, family = request.param.partition("-")
    if family == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    with hb.limit_kernels(cuda=family or None):
        yield device


@pytest.fixture(scope="session")
def vectors():
    """Loads a file of reference vectors as {case: {array: tensor}}."""

    def load(name):
        cases = {}
        for key, array in np.load(VECTORS / f"{name}.npz").items():
            case, field = key.split(".")
            is_bfloat16 = array.dtype == np.uint16
            tensor = torch.from_numpy(array)
            cases.setdefault(case, {})[field] = tensor.view(torch.bfloat16) if is_bfloat16 else tensor
        return cases

    return load


@pytest.fixture
def run(capsys):
    def run(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def run_json(run):
    def run_json(*args):
        status, out, err = run(*args, "--json")
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return run_json


@pytest.fixture
def refusal(run):
    """Runs a mistaken command and returns its one line of explanation."""

    def refusal(*args):
        status, out, err = run(*args)
        (line,) = (line for line in err.splitlines() if not line.startswith("["))
        assert status != 0
        assert out == ""
        assert line.startswith("hemibit: ")
        return line

    return refusal


@pytest.fixture
def folder(tmp_path):
    """A small GPT-2 with a token for each byte and a context of 64."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoConfig, PreTrainedTokenizerFast

    config = AutoConfig.for_model("gpt2", n_layer=2, n_embd=64, n_head=2, n_positions=64, vocab_size=256)
    path = tmp_path / "[red]model"
    shapes.random_model(config, torch.float32, torch.device("cpu")).save_pretrained(path)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path


@pytest.fixture(scope="session")
def needs():
    """Imports a package of the `test` extra. Without it a test is skipped, except in CI."""
    return importlib.import_module if os.environ.get("CI") else pytest.importorskip
