"""Real engines on a CPU, whose log-probabilities must match the same quantized model in transformers."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import checkpoints
import pytest
import torch
from checkpoints import MIXED, asking_for, converted, exported, in_transformers
from engines import LORA, SMALL, TOKENS, differences, engine, logprobs_of, scores
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

import hemibit as hb
from hemibit.cli import main

pytestmark = pytest.mark.skipif(not current_platform.is_cpu(), reason="vLLM was not built for a CPU")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The Moon goes round the Earth once a month, and the Earth goes round the Sun once a"
EAGER = {"dtype": "float32", "enforce_eager": True}
ROUNDING = 1e-3
"""In nats: what the order of summation may change in float32. Quantizing changes far more."""


@pytest.fixture(scope="module")
def smol():
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture(scope="module")
def smol_6bit(smol, tmp_path_factory):
    return converted(smol, tmp_path_factory.mktemp("smol") / "6bit", "6bit")


@pytest.fixture(autouse=True)
def _compile_only_on_request(request, monkeypatch):
    """Even an eager engine compiles parts of its sampler, which takes longer than a test."""
    is_eager = "compiled" not in request.node.name
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", str(int(is_eager)))  # for the processes that it starts
    with torch._dynamo.config.patch(disable=is_eager):
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.dense(tmp_path_factory.mktemp("llama"))


def quantized(source, recipe):
    model = in_transformers(source, dtype=torch.float32)
    hb.quantize_(model, recipe)
    return model


def assert_agrees(results, reference, source):
    assert differences(results, reference).max() < ROUNDING
    assert differences(results, in_transformers(source, dtype=torch.float32)).max() > 20 * ROUNDING


def test_a_real_model_is_quantized_while_it_loads(smol, smol_6bit):
    with engine(smol, **EAGER, quantization="hemibit") as llm:
        results = scores(llm, [AutoTokenizer.from_pretrained(smol).encode(TEXT)])
    assert_agrees(results, in_transformers(smol_6bit, dtype=torch.float32), smol)


def test_a_real_model_in_another_tools_format(smol, tmp_path):
    # Weight-only, since FP8 activations would turn float32's rounding into whole steps of their own.
    theirs = exported(smol, tmp_path / "theirs", "fp8-a16")
    with engine(theirs, **EAGER, quantization="hemibit") as llm:
        results = scores(llm, [AutoTokenizer.from_pretrained(smol).encode(TEXT)])
    hb.load_(reference := in_transformers(smol, dtype=torch.float32), theirs)
    assert_agrees(results, reference, smol)


def test_vllm_serve_answers_a_chat_from_a_converted_model_with_no_flag(smol_6bit):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"host": "127.0.0.1", "port": port, "dtype": "float32", "gpu_memory_utilization": 0.02, **SMALL}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    question = {"messages": messages, "temperature": 0, "max_tokens": 8, "logprobs": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(question | {"return_token_ids": True}).encode(),
        {"Content-Type": "application/json"},
    )
    direct, answer = urllib.request.build_opener(urllib.request.ProxyHandler({})), None
    server = subprocess.Popen(
        [Path(sys.executable).with_name("vllm"), "serve", smol_6bit, "--enforce-eager", *flags]
    )
    try:
        while answer is None:
            assert server.poll() is None, "the server ended"
            time.sleep(1)
            with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                answer = json.load(direct.open(request))
    finally:
        server.terminate()
        server.wait()
    (choice,) = answer["choices"]
    assert "Paris" in choice["message"]["content"]
    found = torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]])
    reference = in_transformers(smol_6bit, dtype=torch.float32)
    expected = logprobs_of(reference, answer["prompt_token_ids"] + choice["token_ids"])[-len(found) :]
    torch.testing.assert_close(found, expected, rtol=0, atol=ROUNDING)


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(llama, split):
    with engine(llama, **EAGER, **asking_for(MIXED), **{split: 2}) as llm:
        results = scores(llm, [TOKENS, TOKENS[:5]])
    assert_agrees(results, quantized(llama, MIXED), llama)


def test_an_adapter_and_then_new_weights(llama, tmp_path):
    second = checkpoints.dense(tmp_path / "second", seed=1)
    adapted = checkpoints.with_adapter(quantized(llama, MIXED), tmp_path / "adapter")
    with engine(llama, **EAGER, **asking_for(MIXED), **LORA) as llm:
        results = scores(llm, [TOKENS], lora_request=LoRARequest("adapter", 1, str(tmp_path / "adapter")))
        assert_agrees(results, adapted, llama)
    with engine(llama, **EAGER, **asking_for(MIXED)) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert_agrees(scores(llm, [TOKENS]), quantized(second, MIXED), second)


def test_a_plan_that_changes_does_not_meet_its_old_compiled_graph(llama, tmp_path, monkeypatch):
    """On a GPU a stale graph would run and misread the codes. A CPU compiles again, so count the entries."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    overrides = {"quantization_config_file": str(plan := tmp_path / "plan.json")}
    for recipe in ("fp6", "e2m3"):
        hb.Plan(MIXED | {"model.layers.0.mlp.down_proj": recipe}).save(plan)
        with engine(llama, dtype="float32", quantization="hemibit", hf_overrides=overrides) as llm:
            assert_agrees(scores(llm, [TOKENS]), quantized(llama, plan), llama)
    assert len(list(tmp_path.glob("torch_compile_cache/torch_aot_compile/*"))) == 2


def test_the_benchmark_times_each_engine(capfd):
    options = ["--device", "cpu", "--recipes", "fp6", "--steps", "8", "--rounds", "2", "--json"]
    assert main(["bench", "serve", *options]) == 0
    rows = json.loads(capfd.readouterr().out)["rows"]
    cases = [("decode", 1), ("decode", 4), ("prefill", 256)]
    expected = [(weights, *case, "") for weights in ("original", "hemibit fp6") for case in cases]
    assert [(row["weights"], row["phase"], row["tokens"], row["failure"]) for row in rows] == expected
    assert rows[3]["speedup"] == pytest.approx(rows[3]["tokens_per_s"] / rows[0]["tokens_per_s"])
