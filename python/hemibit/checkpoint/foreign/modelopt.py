"""The checkpoints of NVIDIA's ModelOpt."""

from collections.abc import Mapping
from typing import Any, Final

from hemibit.checkpoint.foreign import fp8
from hemibit.checkpoint.foreign.microscaled import Microscaled
from hemibit.checkpoint.foreign.scheme import (
    EVERY_LAYER,
    Settings,
    choice,
    dense_rules,
    in_16_bits,
    refuse_unknown,
)
from hemibit.recipes import FP8, NVFP4

_SETTINGS: Final = (
    *("quant_method", "quant_algo", "group_size", "ignore", "exclude_modules", "config_groups", "producer"),
    *("kv_cache_quant_algo", "kv_cache_scheme"),
)


def parse(settings: Mapping[str, Any]) -> Settings:
    refuse_unknown(settings, _SETTINGS)
    dense = dense_rules(settings.get("ignore") or settings.get("exclude_modules"))
    if choice(settings, "quant_algo", "NVFP4", "FP8") == "FP8":
        return Settings([*dense, (EVERY_LAYER, fp8.Rows(FP8()))], has_head=True)
    choice(settings, "group_size", 16)
    scheme = Microscaled(NVFP4(), "weight", "weight_scale_2")
    return Settings([*dense, (EVERY_LAYER, scheme)], has_head=True, notes=[in_16_bits("4-bit floats")])
