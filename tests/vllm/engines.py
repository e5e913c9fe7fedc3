"""Starts an engine, and compares its log-probabilities with a model's in transformers."""

from contextlib import contextmanager

import torch
from loading import know_architecture
from vllm import LLM, SamplingParams

TOKENS = list(range(3, 500, 21))
SMALL = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
# Without the head, whose adapter vLLM cannot apply to a prompt's log-probabilities.
LORA = {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}
_NEW_TOKENS = 8


@contextmanager
def engine(folder, **options):
    know_architecture(folder)
    settings = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "gpu_memory_utilization": 0.02}
    llm = LLM(str(folder), **settings | SMALL | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def scores(llm, prompts, **options):
    """For each prompt, its tokens with those generated, and the log-probability of all but the first."""
    sampling = SamplingParams(
        temperature=0,
        max_tokens=_NEW_TOKENS,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=0,
        detokenize=False,
    )
    results = []
    for output in llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, **options):
        (new,) = output.outputs
        tokens, steps = [*output.prompt_token_ids, *new.token_ids], [*output.prompt_logprobs, *new.logprobs]
        logprobs = [step[token].logprob for token, step in zip(tokens[1:], steps[1:], strict=True)]
        results.append((tokens, torch.tensor(logprobs)))
    return results


@torch.no_grad()
def logprobs_of(model, tokens):
    ids = torch.tensor(tokens, device=model.device)
    return model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None]).flatten().cpu()


def differences(results, model):
    """How far each log-probability of `scores` is from the model's."""
    return torch.cat([(logprobs_of(model, tokens) - logprobs).abs() for tokens, logprobs in results])
