"""Small random models, and their checkpoints in each form that the plugin reads."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import hemibit as hb
from hemibit.cli import main
from hemibit.measure import shapes

OTHER_TOOLS = Path(__file__).resolve().parents[1] / "data" / "checkpoints"
_COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "vocab_size": 500,  # vLLM pads it
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "initializer_range": 0.05,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_KINDS = {
    "llama": {"num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True},
    "phi3": {"num_key_value_heads": 2},  # merged in its checkpoint
    "falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},  # with Q, K and V interleaved
    "arcee": {"num_key_value_heads": 2},  # with a squared ReLU
    "gpt2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 64},
}

MIXED = {
    "model.layers.0.self_attn.q_proj": "fp6",
    "model.layers.0.self_attn.v_proj": "fp8-a16",
    "model.layers.0.self_attn.o_proj": "e2m2",
    "model.layers.0.mlp.gate_proj": "e2m3",
    "model.layers.0.mlp.up_proj": "e4m3",
    "model.layers.1.self_attn.q_proj": "e2m1",
    "model.layers.1.self_attn.k_proj": "fp6",
    "model.layers.1.self_attn.v_proj": "fp6",
    "model.layers.1.mlp.up_proj": "fp6",
    "model.layers.1.mlp.down_proj": "fp8-a16",
    "lm_head": "fp6",
}
"""A plan for "llama" whose merged layers have parts that differ, some of them dense, and a quantized head."""


def dense(folder, kind="llama", dtype=torch.float32, seed=0, **changes):
    config = AutoConfig.for_model(kind, **_COMMON | _KINDS[kind] | changes)
    model = shapes.random_model(config, dtype, torch.device("cpu"))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or (seed and parameter.ndim == 2):
            parameter.data.normal_(std=0.05, generator=generator)
    model.save_pretrained(folder)
    return folder


def converted(source, folder, recipe, *options):
    if not isinstance(recipe, str):
        hb.Plan(recipe).save(plan := folder.with_suffix(".json"))
        recipe = plan
    assert main(["convert", str(source), str(folder), "--recipe", str(recipe), *options]) == 0
    return folder


def exported(source, folder, recipe="fp8"):
    return converted(source, folder, recipe, "--format", "compressed-tensors")


def of_another_tool(name, folder):
    """vLLM reads every safetensors file in a folder, so the expected values stay behind."""
    return shutil.copytree(OTHER_TOOLS / name, folder, ignore=shutil.ignore_patterns("expected.*"))


def in_transformers(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def asking_for(recipe, **more):
    """The engine's options that quantize a dense checkpoint while it loads."""
    return {"hf_overrides": {"quantization_config": {"quant_method": "hemibit", "recipe": recipe, **more}}}


def with_adapter(model, folder):
    """The model with a random LoRA adapter, which is saved in the folder."""
    from peft import LoraConfig, get_peft_model

    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    adapted = get_peft_model(model, LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(folder)
    return adapted.eval()


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def edit_settings(folder, change):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    change(config["quantization_config"])
    path.write_text(json.dumps(config))
