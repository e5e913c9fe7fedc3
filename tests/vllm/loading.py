"""Loads one rank's model with vLLM's own classes and loaders, but with no engine and no other process."""

import json
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import EngineArgs, ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform


def know_architecture(folder):
    """Registers the model's class as imported. vLLM would otherwise start a process to inspect it."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def configure(folder, **options):
    know_architecture(folder)
    settings = {"dtype": "float32", "max_model_len": 128, "enforce_eager": True, "skip_tokenizer_init": True}
    # This prepares the platform's workers, which newer versions cannot run on a CPU without triton-cpu.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        return EngineArgs(str(folder), **settings | options).create_engine_config()


def _group(rank, size):
    place = {"rank_in_group": rank, "is_first_rank": rank == 0, "is_last_rank": rank == size - 1}
    return SimpleNamespace(**place, world_size=size, device_group=mock.Mock(size=lambda: size))


@contextmanager
def as_rank(config, tensor=(0, 1), pipeline=(0, 1)):
    """Stands in for the process groups. Each pair is a rank and the number of ranks."""
    groups = {"_TP": _group(*tensor), "_PP": _group(*pipeline)}
    groups |= dict.fromkeys(("_DP", "_EP", "_PCP", "_DCP"), _group(0, 1))
    with mock.patch.multiple(parallel_state, **groups), set_current_vllm_config(config):
        yield


def load(folder, tensor=(0, 1), pipeline=(0, 1), **options):
    config = configure(folder, **options)
    with as_rank(config, tensor, pipeline):
        return get_model(vllm_config=config)


def linear_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, LinearBase | ParallelLMHead)}


def quantized_layers(model):
    return {name for name, layer in linear_layers(model).items() if hasattr(layer, "weight_scale")}


@torch.no_grad()
def product(layer, x):
    return layer.quant_method.apply(layer, x, layer.bias)


def width(layer):
    if isinstance(layer, ParallelLMHead):
        return layer.embedding_dim
    return getattr(layer, "input_size_per_partition", layer.input_size)
