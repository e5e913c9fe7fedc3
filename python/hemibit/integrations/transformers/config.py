"""Reading a model's config.json, and saying which of its fields is wrong."""

import copy
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import torch

from hemibit._text import some_of
from hemibit.checkpoint import files

_MAX_MIB: Final = 100
_REASON_LENGTH: Final = 300
_MOST: Final = {
    r"(\w+_)?(n|num)_(\w+_)?(?<!per_)layers?|(en|de)coder_layers|(n|num)_blocks|depths?": 1 << 10,
    r"(\w+_)?(n|num)_(\w+_)?experts": 1 << 16,
    r"num_labels": 1 << 22,
}
"""transformers makes a Python object for each of these, so a wrong count would take hours and all memory."""
_POSITIVE: Final = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"),
    *("n_layer", "n_embd", "n_head", "d_model"),
)

_Field = tuple[str, ...]
"""The keys that lead to a value, such as ("text_config", "hidden_size")."""


def read_settings(path: Path, name: str) -> dict[str, Any]:
    """The contents of the model `name`'s config.json, unless a count is absurd. It needs no transformers."""
    where = _where(name)
    if path.stat().st_size > _MAX_MIB << 20:
        raise ValueError(f"{where} is over the limit of {_MAX_MIB} MiB")
    try:
        # This reads it as transformers will, which takes no byte-order mark.
        settings = files.parse_json(path.read_text(encoding="utf-8"), where)
    except UnicodeDecodeError as error:
        raise ValueError(f"{where} is not valid UTF-8; save it as UTF-8") from error
    for field, value in _fields(settings):
        if expected := _expected_count(field[-1], value):
            raise ValueError(f"{where} has {_show(field, value)}; expected {expected}")
    return settings


def read_config(path: Path, name: str) -> Any:
    """The config in this file, if transformers can build a model from it."""
    from transformers import AutoConfig

    settings, where = read_settings(path, name), _where(name)
    _check_type(settings, name, where)
    try:
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False, local_files_only=True)
        _check_builds(config, name)
    except _ForeignCodeError:
        raise
    except Exception as error:  # a model's constructor fails in any way that Python can
        if culprits := _culprits(settings, name, error):
            raise ValueError(f"{where} has {some_of(culprits)}: {_reason(error)}") from error
        raise ValueError(f"{where} describes no model that can be built: {_reason(error)}") from error
    config.name_or_path = name
    return config


def saved_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, if transformers has it."""
    import transformers

    name = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    return kind if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel) else None


def meta_model(config: Any, **options: Any) -> Any:
    """The model that the checkpoint was saved from, without weights. Only transformers' own code is run."""
    import transformers

    with torch.device("meta"):
        if kind := saved_class(config):
            return kind._from_config(config, **options)
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        return auto.from_config(config, trust_remote_code=False, **options)


def shortened(text: str) -> str:
    return text if len(text) <= _REASON_LENGTH else f"{text[:_REASON_LENGTH]}..."


class _ForeignCodeError(ValueError):
    """The config asks for code that is not transformers' own."""


def _where(name: str) -> str:
    return f"cannot load {name}: its {files.CONFIG}"


def _fields(settings: dict[str, Any], parent: _Field = ()) -> Iterator[tuple[_Field, Any]]:
    """The settings, with those of the model's parts in place of each part's config."""
    for key, value in settings.items():
        if isinstance(value, dict) and key != "quantization_config" and re.search("(config|coder)$", key):
            yield from _fields(value, (*parent, key))
        else:
            yield (*parent, key), value


def _expected_count(key: str, value: object) -> str | None:
    """What this field should be, if it is a count that no model has."""
    counts = [each for each in (value if isinstance(value, list) else [value]) if type(each) is int]
    if key in _POSITIVE and any(count < 0 for count in counts):
        return "a positive number"
    most = next((most for pattern, most in _MOST.items() if re.fullmatch(pattern, key)), None)
    return f"at most {most}" if most is not None and sum(counts) > most else None


def _check_type(settings: dict[str, Any], name: str, where: str) -> None:
    from transformers import CONFIG_MAPPING

    if isinstance(kind := settings.get("model_type"), str) and kind in CONFIG_MAPPING:
        return
    if "auto_map" in settings:
        raise ValueError(f"{name} needs code of its own, which hemibit does not run")
    if kind is None:
        raise ValueError(f"{where} lacks model_type")
    raise ValueError(f"{where} has {_show(('model_type',), kind)}, which this transformers does not know")


def _check_builds(config: Any, name: str) -> None:
    _refuse_kernels(name, config)
    with warnings.catch_warnings(action="ignore"):
        meta_model(copy.deepcopy(config))


def _refuse_kernels(name: str, config: Any) -> None:
    """transformers takes a name with a slash for a kernel on the hub, which it fetches and runs."""
    for key in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(kernel := getattr(config, key, "")):
            raise _ForeignCodeError(f"{name} asks for the code of {kernel!r}, which hemibit does not run")
    for value in vars(config).values():
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
        for each in inner:
            if hasattr(each, "sub_configs"):
                _refuse_kernels(name, each)


def _culprits(settings: dict[str, Any], name: str, error: Exception) -> list[str]:
    """The fields without which the model can be built, or else those that the error names."""
    fields = [(field, value) for field, value in _fields(settings) if field[-1] != "model_type"]
    named = [pair for pair in fields if re.search(rf"['`\"]{re.escape(pair[0][-1])}['`\"]", str(error))]
    found = named or [pair for pair in fields if _builds_without(pair[0], settings, name)]
    return [_show(field, value) for field, value in found]


def _builds_without(field: _Field, settings: dict[str, Any], name: str) -> bool:
    from transformers import CONFIG_MAPPING

    part = others = copy.deepcopy(settings)
    for key in field[:-1]:
        part = part[key]
    del part[field[-1]]
    try:
        _check_builds(CONFIG_MAPPING[settings["model_type"]].from_dict(others), name)
    except Exception:
        return False
    return True


def _show(field: _Field, value: object) -> str:
    return f"{'.'.join(field)} = {shortened(json.dumps(value))}"


def _reason(error: BaseException) -> str:
    while error.__cause__ is not None:  # a validator's own error only names the validator
        error = error.__cause__
    if isinstance(error, KeyError):
        return f"transformers finds nothing named {shortened(str(error))}"
    return shortened(str(error).strip().partition("\n")[0] or type(error).__name__)
