"""A tiny random model, with inputs for it, of each of transformers' architectures that allows one."""

import inspect
import re

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto as auto

MOST_PARAMETERS = 30_000_000
VOCABULARY = 256
_TASKS = (
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_MAPPING_NAMES,
)
# These fetch a backbone's config from the hub, or need another library.
_NOT_SELF_CONTAINED = re.compile(r"edgetam|timm|gemma3n$|gemma3n_vision|^pe_|perception_lm|fast_vlm")
NAMES = sorted({name for task in _TASKS for name in task if not _NOT_SELF_CONTAINED.search(name)})

_DEPTH = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|^(encoder|decoder)_layers$|^depth$")
_NOT_DEPTH = re.compile(r"shared|dense|nextn|mtp|feat_extract|conv|residual|lstm")
_SMALL = {
    r"vocab_size(_per_layer_input)?$": VOCABULARY,
    r"^(num_local_experts|num_experts|n_routed_experts|moe_num_experts)$": 4,
    r"^(num_experts_per_tok|moe_topk|moe_k|top_k_experts)$": 2,
    r"^(n_group|topk_group|first_k_dense_replace)$": 1,
    r"^num_kv_shared_layers$": 0,
    r"^attn_layer_period$": 2,
    r"^attn_layer_offset$": 1,
    r"intermediate_size(_mlp)?$|ffn_dim$|ffn_hidden_size$|^(d_ff|dff|d_inner|n_inner|mlp_dim|dim_ff)$": 96,
}
_NARROW = {
    r"^(\w+_)?(hidden_size|embed_dim|embedding_size)$|^(d_model|n_embd|dim|emb_dim|d_embed|lru_width)$": 64,
    r"(^|_)(num_attention_heads|attention_heads|num_heads|n_heads?|key_value_heads|n_kv_heads|kv_heads)$": 4,
    r"^(head_dim|d_kv|d_head|v_head_dim|kv_channels|global_head_dim|qk_head_dim)$": 16,
    r"^(qk_rope_head_dim|qk_nope_head_dim|rotary_dim)$": 8,
    r"lora_rank$": 32,
}
_MAMBA = {r"^(mamba_n_heads|mamba_num_heads|n_mamba_heads|num_heads)$": 8, r"^mamba_(d_head|head_?dim)$": 16}
_MAMBA |= {r"^(n_groups|mamba_n_?groups)$": 1, r"^mamba_d_ssm$": 128, r"chunk_size$|d_state$": 16}
_DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config", "attention_hidden_size")
_FOR_NONE = {"num_key_value_heads": 4, "head_dim": 16, "vocab_size": VOCABULARY, "n_routed_experts": 4}
_HYBRID = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
_SPECIAL = {
    "dots1": {"n_shared_experts": 1, "num_experts_per_tok": 2},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlstm": {"embedding_dim": 128, "hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID | {"attention_head_dim": 32, "n_mamba_heads": 2},
    "zamba2": _HYBRID | {"attention_head_dim": 32, "hybrid_layer_ids": [1, 3]},
}


def _shrink(settings, rules):
    """The settings with at most two layers, and each size cut by the first of the rules that names it."""
    depths = {
        key: value
        for key, value in settings.items()
        if type(value) is int and value > 2 and _DEPTH.search(str(key)) and not _NOT_DEPTH.search(key)
    }
    small = {}
    for key, value in settings.items():
        if key in _DERIVED:
            continue
        if isinstance(value, dict):
            value = _shrink(value, rules)
        elif value is None and key in _FOR_NONE:
            value = _FOR_NONE[key]
        elif key == "head_dim" and "qk_rope_head_dim" in settings and _NARROW.keys() <= rules.keys():
            value = 8  # latent attention rotates only this part of a head
        elif key in depths:
            value = 2
        elif key == "mrope_section" and _NARROW.keys() <= rules.keys():
            value = [4, 2, 2] if len(value) == 3 else value
        elif isinstance(value, list) and len(value) in depths.values():  # one entry for each layer
            value = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif type(value) is int and re.search(r"token_(id|index)$|pad_index|padding_idx", str(key)):
            value = value if value < 3 else 128 + value % 127
        elif type(value) is int:
            value = min(
                value, next((size for name, size in rules.items() if re.search(name, str(key))), value)
            )
        small[key] = value
    if re.search(r"^(qwen2(_5)?_(vl|omni)|glm4v(_moe)?|glm_(ocr|image))_text$", str(small.get("model_type"))):
        small["rope_parameters"] |= {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    return small


def _inputs_to_try(model):
    config = model.config
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 64
    sides = [side, side] if isinstance(side, int) else list(side)[-2:]
    picture = torch.randn(1, getattr(vision, "num_channels", 3), *sides)
    ids, mels = torch.arange(3, 19)[None], getattr(config, "num_mel_bins", 80)
    frames = 2 * getattr(config, "max_source_positions", 32)
    choices = [
        {"input_ids": ids, "pixel_values": picture},
        {"input_ids": ids},
        {"pixel_values": picture},
        {"input_values": torch.randn(1, 4000)},
        {"input_values": torch.randn(1, 1, 4000)},
        {"input_features": torch.randn(1, mels, frames)},
        {"input_features": torch.randn(1, 64, getattr(config, "feature_projection_input_dim", mels))},
    ]
    accepted = inspect.signature(model.forward).parameters
    extra = {"decoder_input_ids": ids[:, :4]} if "decoder_input_ids" in accepted else {}
    return [choice | extra for choice in choices if choice.keys() <= accepted.keys()]


@torch.no_grad()
def outputs(model, inputs):
    """The model's float outputs as one vector, or None without inputs."""
    if inputs is None:
        return None
    torch.manual_seed(0)  # some models draw masks or noise
    leaves = [
        t for t in tree_leaves(model(**inputs)) if isinstance(t, torch.Tensor) and t.is_floating_point()
    ]
    return torch.cat([leaf.flatten().float().nan_to_num(0, 0, 0).clamp(-1e4, 1e4) for leaf in leaves])


def _first_that_runs(model):
    for inputs in _inputs_to_try(model):
        try:
            if outputs(model, inputs).any():
                return inputs
        except Exception:
            continue
    return None


def build(name):
    """The model and its inputs. The inputs are None if none suit it, and both are if it does not build."""
    class_name = next(task[name] for task in _TASKS if name in task)
    fallback = None
    for rules in (_SMALL | _NARROW, _MAMBA | _SMALL | _NARROW, _SMALL, {}):
        try:
            kind = getattr(transformers, class_name if isinstance(class_name, str) else class_name[0])
            settings = _shrink(kind.config_class().to_dict(), rules) | _SPECIAL.get(name, {})
            config = kind.config_class.from_dict(settings)
            with torch.device("meta"):
                if kind._from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind._from_config(config, dtype=torch.float32).eval()
        except Exception:
            continue
        if (inputs := _first_that_runs(model)) is not None:
            return model, inputs
        fallback = fallback or model
    return fallback, None
