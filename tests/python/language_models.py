"""Tiny transformers models for the tests of checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from hemibit.measure import shapes

TOKENS = torch.tensor([[5, 9, 2, 77, 31]])
_COMMON = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 256}
_KINDS = {
    "llama": {"intermediate_size": 160, "num_key_value_heads": 1},
    "arcee": {"intermediate_size": 160, "bos_token_id": 0, "eos_token_id": 0},  # with a squared ReLU
    "gpt2": {"n_positions": 64, "bos_token_id": 0, "eos_token_id": 0},
    "gpt_neox": {"intermediate_size": 160},  # its head is stored under another name
    "mixtral": {"intermediate_size": 96, "num_key_value_heads": 1, "num_local_experts": 4},
}


def make(kind="llama", dtype=torch.bfloat16, **changes):
    config = AutoConfig.for_model(kind, **_COMMON | _KINDS[kind] | changes)
    return shapes.random_model(config, dtype, torch.device("cpu"))


def load(path, **options):
    """`from_pretrained`, which must have a place for every tensor and a tensor for every place."""
    model, found = AutoModelForCausalLM.from_pretrained(path, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def edit_tensors(path, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
