"""Where a model comes from. A source makes it afresh for each recipe, so only one is ever in memory."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import torch

from hemibit.checkpoint.foreign import is_only_pruned
from hemibit.checkpoint.reader import open_checkpoint, quantization_of
from hemibit.integrations.transformers.hub import DownloadError as DownloadError
from hemibit.integrations.transformers.hub import Location, loading
from hemibit.measure import shapes
from hemibit.measure.machine import require_memory
from hemibit.quantize.choice import Assignment, choose
from hemibit.quantize.convert import prepare_
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.table_recipes import AnyRecipe

_LOCAL: Final[dict[str, Any]] = {"trust_remote_code": False, "local_files_only": True}


@dataclass(frozen=True)
class Source:
    name: str
    dtype: torch.dtype
    make: Callable[[], Any]
    tokenizer: Any = None
    """None for random weights."""


def from_shape(name: str, dtype: torch.dtype | None, device: torch.device) -> Source:
    dtype = dtype or shapes.default_dtype(device)
    config = shapes.shape_config(name)
    shapes.require_room(name, config, dtype, device)
    return Source(name, dtype, partial(shapes.random_model, config, dtype, device))


def from_pretrained(name: str | Location, dtype: torch.dtype | None, device: torch.device) -> Source:
    """An unquantized causal language model in a folder or on the Hugging Face hub. Its code is never run."""
    location = _locate(name)
    return _open(location, load_config(location), dtype, device, None)


def from_checkpoint(
    name: str | Location,
    dtype: torch.dtype | None,
    device: torch.device,
    recipe: AnyRecipe | Assignment | None = None,
    patterns: Patterns = NO_PATTERNS,
) -> Source:
    """The same for a model that is quantized already, or gets `recipe` as it loads."""
    location = _locate(name)
    return _open(location, _causal_config(location), dtype, device, recipe, patterns)


def load_config(name: str | Location) -> Any:
    """The config of an unquantized causal language model, without its weights."""
    location = _locate(name)
    if is_quantized(config := _causal_config(location)):
        raise ValueError(f"{location.name} is already quantized, and this needs the original weights")
    return config


def download(name: str) -> Path:
    return Location(name).download()


def is_quantized(config: Any) -> bool:
    settings = quantization_of(config.to_dict())
    return bool(settings) and not is_only_pruned(settings)


def _locate(name: str | Location) -> Location:
    return name if isinstance(name, Location) else Location(name)


def _open(
    location: Location,
    config: Any,
    dtype: torch.dtype | None,
    device: torch.device,
    recipe: AnyRecipe | Assignment | None,
    patterns: Patterns = NO_PATTERNS,
) -> Source:
    from transformers import AutoTokenizer

    from hemibit.integrations.transformers.quantizer import HemibitConfig

    name = location.name
    if recipe is not None and is_quantized(config):
        raise ValueError(f"{name} is already quantized, so it takes no recipe; see hemibit convert")
    dtype = dtype or _dtype_for(config.dtype, device)
    if not is_quantized(config):  # before the download
        if recipe is not None:
            recipe = choose(
                shapes.random_model(config, dtype, torch.device("meta")), recipe, patterns=patterns
            )[0]
        _require_room(name, config, dtype, device, recipe)
    folder = _loadable(location)
    if layers := open_checkpoint(folder).layers:
        _require_room(name, config, dtype, device, {key: layer.recipe for key, layer in layers.items()})
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(folder, **_LOCAL)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError(f"cannot load {name}: it has no tokenizer files")
    extra = {} if recipe is None else {"quantization_config": HemibitConfig(recipe)}
    return Source(name, dtype, partial(_load, name, folder, dtype, device, extra), tokenizer)


def _loadable(location: Location) -> Path:
    """The model's folder, or a temporary translation if transformers would give it to another tool."""
    from hemibit.integrations.transformers.folder import translate_folder

    name, folder = location.name, location.download()
    with loading(name):
        if not open_checkpoint(folder).foreign:
            return folder
    scratch = Path(tempfile.mkdtemp(prefix="hemibit-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    try:
        translate_folder(folder, location.config, scratch)
    except ValueError as error:
        raise ValueError(f"run hemibit convert on {name} first: {error}") from error
    return scratch


def _require_room(
    name: str, config: Any, dtype: torch.dtype, device: torch.device, recipe: AnyRecipe | Assignment | None
) -> None:
    if recipe is None:
        shapes.require_room(name, config, dtype, device)
        return
    model = shapes.random_model(config, dtype, torch.device("meta"))
    if isinstance(recipe, Mapping):  # a checkpoint may be of a larger model, or of the body alone
        own = dict(model.named_modules())
        names = {layer: layer if layer in own else f"{model.base_model_prefix}.{layer}" for layer in recipe}
        recipe = {names[layer]: each for layer, each in recipe.items() if names[layer] in own}
    prepare_(model, choose(model, recipe)[0])
    require_memory(name, shapes.model_bytes(model), device)


def _load(name: str, folder: Path, dtype: torch.dtype, device: torch.device, extra: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM

    with loading(name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **_LOCAL, **extra
        )
    model, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"cannot load {name}: its checkpoint lacks weights, such as {missing[0]}")
    if device.type == "cpu":
        # Weights mapped from the file are unread and may be misaligned, which would distort the times.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    return model.to(device).eval()


def _causal_config(location: Location) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config = location.config
    masked = any(kind.endswith("ForMaskedLM") for kind in config.architectures or ())
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or masked:
        raise ValueError(f"{location.name} is not a causal language model: its type is {config.model_type}")
    return config


def _dtype_for(stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype nearest to the checkpoint's in which the device is fast."""
    if stored == torch.bfloat16:
        return shapes.default_dtype(device)
    return torch.float16 if device.type == "cuda" else torch.float32
