"""The class that vLLM asks how to run each layer. Every process imports it, so it imports little."""

import copy
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from hemibit.checkpoint.manifest import METHOD
from hemibit.integrations.vllm.cache_key import add_to_cache_key
from hemibit.integrations.vllm.census import Census
from hemibit.integrations.vllm.selection import DEFAULT, select
from hemibit.ops.native import FLOAT_DTYPES
from hemibit.planning.plan import Plan


class HemibitConfig(QuantizationConfig):
    # By default vLLM drops a key-value cache's scales that it has no place for, and then caches without them.
    _ignore_unexpected_suffixes = ()

    def __init__(self, settings: Mapping[str, Any] = DEFAULT) -> None:
        super().__init__()
        self.selection, self.census = select(settings), Census()
        self.has_tied_head = self.is_reported = False
        self._identity = [version("hemibit"), copy.deepcopy(dict(settings))]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(config)

    @classmethod
    def from_config_file(cls, path: str) -> Self:
        """From a plan. vLLM takes its path only from `--hf-overrides`, never from a model's own files."""
        plan = Plan.load(path)
        return cls({"quant_method": METHOD, "recipe": plan.layers, "prune": "prune" in plan.document()})

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Claims another tool's checkpoint only if the user asks for it."""
        return METHOD if user_quant == METHOD else None

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """By default newer versions of vLLM drop GPTQ's `g_idx`, which says where a group's columns lie."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def maybe_update_config(self, model_name: str, hf_config: Any, revision: str | None = None) -> None:
        if self.selection.is_stored and hasattr(hf_config, "quantization_config_file"):
            raise ValueError(f"{model_name} is quantized already, so it takes no plan; serve the dense model")
        self.selection.set_model(hf_config.get_text_config())
        self.has_tied_head = getattr(hf_config.get_text_config(), "tie_word_embeddings", False)
        hf_config.hemibit_fingerprint = None
        add_to_cache_key(hf_config, self._identity)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        def rename(name: str) -> str | None:
            # The mapper is written for the names of tensors, and some of its patterns end with a dot.
            keys = hf_to_vllm_mapper.apply_list([f"{name}.weight"])
            return keys[0].removesuffix(".weight") if keys else None

        self.selection.rename(rename)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from hemibit.integrations.vllm.methods import method_for

        return method_for(self, layer, prefix)
