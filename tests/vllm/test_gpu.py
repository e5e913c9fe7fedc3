"""Engines on a GPU, compiled and with CUDA graphs, as vLLM runs by default."""

import checkpoints
import pytest
import torch
from checkpoints import MIXED, asking_for, converted, exported, in_transformers
from engines import LORA, TOKENS, differences, engine, logprobs_of, scores
from vllm.lora.request import LoRARequest

import hemibit as hb

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

PROMPTS = [TOKENS, TOKENS[::-1] * 8, TOKENS[:5]]
GRAPHS = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 32]}}


def dense(folder, **options):
    return checkpoints.dense(folder, dtype=torch.bfloat16, hidden_size=512, intermediate_size=1024, **options)


def quantized(source, recipe):
    model = in_transformers(source).cuda()
    hb.quantize_(model, recipe)
    return model


def assert_agrees(results, reference):
    """Both sides round to bfloat16 in their own places, so the yardstick is that rounding in transformers.

    Two independent errors of one size differ by 1.4 times that size, and the limit is 2.
    """
    found = differences(results, reference).mean()
    in_bfloat16 = [(tokens, logprobs_of(reference, tokens)) for tokens, _ in results]
    rounding = differences(in_bfloat16, reference.float()).mean()
    print(f"vLLM differs from transformers by {found:.4f} nats, and bfloat16 from float32 by {rounding:.4f}")
    assert found < 2 * rounding


@pytest.mark.parametrize("way", ["stored", "while loading", "another tool's"])
def test_compiled_with_graphs(tmp_path, way):
    source, recipe, options = dense(tmp_path / "dense"), "fp8", {"quantization": "hemibit"}
    if way == "stored":
        folder, recipe, options = converted(source, tmp_path / "mixed", MIXED), MIXED, {}
    elif way == "while loading":
        folder, recipe = source, "6bit"
    else:
        folder = exported(source, tmp_path / "theirs")
    with engine(folder, **GRAPHS, **options) as llm:
        assert_agrees(scores(llm, PROMPTS) + scores(llm, PROMPTS[:1]), quantized(source, recipe))
        if way == "while loading":  # the captured graphs must see the new weights
            second = dense(tmp_path / "second", seed=1)
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
            assert_agrees(scores(llm, PROMPTS), quantized(second, recipe))


def test_lora(tmp_path):
    source = dense(tmp_path / "dense")
    adapted = checkpoints.with_adapter(quantized(source, "fp6"), tmp_path / "adapter")
    with engine(source, **GRAPHS, **asking_for("fp6"), **LORA) as llm:
        results = scores(llm, PROMPTS, lora_request=LoRARequest("adapter", 1, str(tmp_path / "adapter")))
    assert_agrees(results, adapted)
