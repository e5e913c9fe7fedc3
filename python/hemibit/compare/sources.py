"""Where a model comes from. A source makes it afresh for each recipe, so only one is ever in memory."""

import atexit
import copy
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import torch

from hemibit.checkpoint.foreign import is_only_pruned
from hemibit.checkpoint.reader import is_only_for_training, open_checkpoint, quantization_of
from hemibit.integrations.transformers.config import meta_model
from hemibit.integrations.transformers.hub import DownloadError as DownloadError
from hemibit.integrations.transformers.hub import Location, loading
from hemibit.integrations.transformers.tasks import is_causal, is_vision_language, takes
from hemibit.measure import shapes
from hemibit.measure.machine import require_memory
from hemibit.nn.linear import float_weight
from hemibit.quantize.choice import Assignment, choose, settle
from hemibit.quantize.convert import prepare_
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.table_recipes import AnyRecipe, as_any_recipe

_LOCAL: Final[dict[str, Any]] = {"trust_remote_code": False, "local_files_only": True}


@dataclass(frozen=True)
class Source:
    name: str
    dtype: torch.dtype
    make: Callable[[], Any]
    tokenizer: Any = None
    """None for random weights, and for a model that reads no text."""
    processor: Any = None
    """What prepares a picture, for a model that takes one."""
    predicts_tokens: bool = True
    """Whether it is a language model that predicts the next token, and so has a perplexity."""


def from_shape(name: str, dtype: torch.dtype | None, device: torch.device) -> Source:
    dtype = dtype or shapes.default_dtype(device)
    config = shapes.shape_config(name)
    shapes.require_room(name, config, dtype, device)
    return Source(name, dtype, partial(shapes.random_model, config, dtype, device))


def from_pretrained(
    name: str | Location, dtype: torch.dtype | None, device: torch.device, *, any_task: bool = False
) -> Source:
    """An unquantized model in a folder or on the Hugging Face hub. Its code is never run.

    It must be a causal language model, unless `any_task` allows all that read text or pictures.
    """
    location = _locate(name)
    if is_quantized(location.config):
        raise ValueError(f"{location.name} is already quantized, and this needs the original weights")
    return from_checkpoint(location, dtype, device, any_task=any_task)


def from_checkpoint(
    name: str | Location,
    dtype: torch.dtype | None,
    device: torch.device,
    recipe: AnyRecipe | Assignment | None = None,
    patterns: Patterns = NO_PATTERNS,
    *,
    any_task: bool = False,
) -> Source:
    """The same for a model that may be quantized already, or gets `recipe` as it loads."""
    from hemibit.integrations.transformers.quantizer import HemibitConfig

    location = _locate(name)
    name, config = location.name, location.config
    if recipe is not None and is_quantized(config):
        raise ValueError(f"{name} is already quantized, so it takes no recipe; see hemibit convert")
    dtype = dtype or _dtype_for(config.dtype, device)
    model, loader = _skeleton(location, dtype, any_task)
    kind, predicts_tokens = type(model), is_causal(config) or is_vision_language(config)
    if not is_quantized(config):  # before the download
        _require_room(
            name, model, device, None if recipe is None else choose(model, recipe, patterns=patterns)[0]
        )
    folder = _loadable(location)
    if layers := open_checkpoint(folder).layers:
        _require_room(name, model, device, {key: layer.recipe for key, layer in layers.items()})
    reads_text = takes(kind, "input_ids") or takes(kind, "decoder_input_ids")
    tokenizer = tokenizer_of(name, folder) if predicts_tokens or reads_text else None
    processor = (
        _processor(name, folder, predicts_tokens) if any_task and takes(kind, "pixel_values") else None
    )
    extra = {} if recipe is None else {"quantization_config": HemibitConfig(recipe, **vars(patterns))}
    make = partial(_load, name, loader, folder, dtype, device, extra)
    return Source(name, dtype, make, tokenizer, processor, predicts_tokens)


def download(name: str) -> Path:
    return Location(name).download()


def is_quantized(config: Any) -> bool:
    settings = quantization_of(config.to_dict())
    return bool(settings) and not is_only_pruned(settings)


def _locate(name: str | Location) -> Location:
    return name if isinstance(name, Location) else Location(name)


def _skeleton(location: Location, dtype: torch.dtype, any_task: bool) -> tuple[Any, Any]:
    """The model on the meta device, and the class that loads it."""
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(location.config)
    if is_causal(config) and not (any_task and is_vision_language(config)):
        return shapes.random_model(config, dtype, torch.device("meta")), AutoModelForCausalLM
    if not (any_task or is_vision_language(config)):
        raise ValueError(f"{location.name} is not a causal language model: its type is {config.model_type}")
    model = meta_model(config, dtype=dtype)
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise ValueError(
            f"{location.name} reads {model.main_input_name}, and there are samples only of text and pictures"
        )
    return model, type(model)


def tokenizer_of(name: str, folder: Path) -> Any:
    from transformers import AutoTokenizer

    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(folder, **_LOCAL)
    # Without its files, transformers makes a tokenizer that knows only its special tokens.
    if not set(tokenizer.encode("a", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise ValueError(f"cannot load {name}: it has no tokenizer files")
    return tokenizer


def _processor(name: str, folder: Path, optional: bool) -> Any:
    """A language model is measured on text in any case, so it can do without."""
    from transformers import AutoProcessor

    try:
        with loading(name):
            processor = AutoProcessor.from_pretrained(folder, **_LOCAL)
            if not hasattr(getattr(processor, "image_processor", processor), "preprocess"):
                raise ValueError("it has no image processor")
    except ValueError as error:
        if not optional:
            raise
        warnings.warn(f"the vision layers are not measured: {error}", stacklevel=2)
        return None
    return processor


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


def _require_room(name: str, model: Any, device: torch.device, recipes: Assignment | None) -> None:
    """Refuses a model, given on the meta device, that would not fit with these recipes."""
    if recipes is None:
        weights = shapes.model_bytes(model)
        require_memory(name, weights + weights // 10, device)  # converting and running take some too
        return
    # A checkpoint may be of a larger model, or of the body alone.
    model = copy.deepcopy(model)
    own = dict(model.named_modules())
    names = {layer: layer if layer in own else f"{model.base_model_prefix}.{layer}" for layer in recipes}
    present = {names[layer]: as_any_recipe(each) for layer, each in recipes.items() if names[layer] in own}
    prepare_(model, settle(present, lambda layer: float_weight(model.get_submodule(layer))))
    require_memory(name, shapes.model_bytes(model), device)


def _load(
    name: str, loader: Any, folder: Path, dtype: torch.dtype, device: torch.device, extra: dict[str, Any]
) -> Any:
    with loading(name):
        loaded: Any = loader.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **_LOCAL, **extra
        )
    model, found = loaded
    unread = (key for key in found["missing_keys"] if key.startswith("pooler.") or is_only_for_training(key))
    if missing := sorted(set(found["missing_keys"]) - set(unread)):
        raise ValueError(f"cannot load {name}: its checkpoint lacks weights, such as {missing[0]}")
    if device.type == "cpu":
        # Weights mapped from the file are unread and may be misaligned, which would distort the times.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    return model.to(device).eval()


def _dtype_for(stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The dtype nearest to the checkpoint's in which the device is fast."""
    if stored == torch.bfloat16:
        return shapes.default_dtype(device)
    return torch.float16 if device.type == "cuda" else torch.float32
