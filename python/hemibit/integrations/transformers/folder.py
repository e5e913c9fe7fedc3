"""Converting a model's folder, a tensor at a time."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor, nn

from hemibit import _atomic
from hemibit.checkpoint import files, foreign, layer, manifest, tensor_files
from hemibit.checkpoint.files import TEMPLATES, WEIGHT_FILES
from hemibit.checkpoint.layer import Entries, StoredLayer, weight_shape
from hemibit.checkpoint.reader import Checkpoint, open_checkpoint
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.integrations.transformers.skeleton import Placement, Skeleton
from hemibit.nn.linear import is_conv1d
from hemibit.nn.serialization import key_of
from hemibit.quantize.convert import Assignment, prepare_
from hemibit.quantize.fusion import fuse_
from hemibit.quantize.report import ConvertedLayer, Report, SkippedWeight
from hemibit.recipes import FP8, FPx
from hemibit.table_recipes import AnyRecipe

ProgressBar: TypeAlias = Callable[[int], AbstractContextManager[Callable[[int], None]]]
"""Is given the bytes to be written, and gives a function to tell of those that have been."""


@dataclass(frozen=True)
class _Job:
    """Tensors that are written together, into the shard that corresponds to their source's."""

    source: Path
    layout: Mapping[str, Tensor]
    produce: Callable[[], Iterable[tuple[str, Tensor]]]


def _no_progress(_: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda _: None)


def convert_folder(
    source: Path,
    config: Any,
    out: Path,
    recipe: AnyRecipe | Assignment | None = None,
    *,
    export: bool = False,
    requantize: bool = False,
    progress: ProgressBar = _no_progress,
) -> Report:
    """Writes the model in `source`, whose `config` this is, as a quantized one in the new folder `out`.

    With no recipe, quantized layers keep theirs, and a dense model becomes fp6. To `export` is to write
    compressed-tensors' format, and then a dense model becomes fp8.
    """
    checkpoint = open_checkpoint(source)
    if recipe is None and not checkpoint.layers:
        recipe = FP8() if export else FPx(3, 2)
    conversion = _Conversion(checkpoint, config, recipe, export, requantize, must_convert=True)
    _write(conversion, source, out, progress)
    return conversion.report()


def translate_folder(source: Path, config: Any, out: Path) -> None:
    """Writes another tool's checkpoint with every value as it is: in hemibit's format, or else dense."""
    conversion = _Conversion(open_checkpoint(source), config, None, False, False, must_convert=False)
    _write(conversion, source, out, _no_progress)


def _write(conversion: "_Conversion", source: Path, out: Path, progress: ProgressBar) -> None:
    shards: dict[Path, list[_Job]] = {}
    for job in conversion.jobs():
        shards.setdefault(job.source, []).append(job)
    total = sum(_size(job) for jobs in shards.values() for job in jobs)
    with _atomic.new_folder(out) as draft, progress(total) as advance:
        _atomic.check_room(out, draft, total)
        places: dict[str, str] = {}
        for number, jobs in enumerate(shards.values(), 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else files.WEIGHTS
            layout = {key: tensor for job in jobs for key, tensor in job.layout.items()}
            places |= dict.fromkeys(layout, name)
            with tensor_files.writing(draft / name, layout, conversion.metadata) as writer:
                for job in jobs:
                    for key, chunk in job.produce():
                        writer.write(key, chunk)
                        advance(chunk.nbytes)
        if len(shards) > 1:
            _write_json(draft / files.INDEX, {"metadata": {"total_size": total}, "weight_map": places})
        _copy_other_files(source, draft)
        # The config comes last, so that not even the draft of a killed run looks like a model.
        _write_json(draft / files.CONFIG, _config_with(source, conversion.settings))


class _Conversion:
    """What becomes of each tensor. All that the headers can show to be wrong is refused at once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        recipe: AnyRecipe | Assignment | None,
        export: bool,
        requantize: bool,
        must_convert: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._export = export
        self._skeleton = Skeleton(_meta_model(config))
        self._placement = self._skeleton.place(checkpoint)
        self._recipes, self._skipped = _assign(self._skeleton, self._placement, recipe)
        if must_convert and not self._recipes:
            why = layer.main_reason(self._skipped)
            raise ValueError(f"no layer of {checkpoint.path} would be converted{why}")
        for name, stored in self._placement.layers.items():
            stored.check(self._shape(name), self._recipes.get(name), requantize)
        self._sources = {
            name: self._placement.layers.get(name) or self._placement.tensors[key_of(name, "weight")]
            for name in self._recipes
        }
        self._converted: dict[str, ConvertedLayer] = {}
        self.settings: dict[str, Any] = {}
        self.metadata = {"format": "pt"}
        if export:
            self.settings = self._export_settings()
        elif self._recipes:
            spare = sorted(self._placement.unused)
            self.settings = manifest.describe(self._recipes) | ({"spare": spare} if spare else {})
            self.metadata = manifest.metadata(self.settings)

    def jobs(self) -> list[_Job]:
        jobs = [self._quantizing(name, stored) for name, stored in self._sources.items()]
        return sorted([*jobs, *self._left_dense()], key=lambda job: job.source)

    def report(self) -> Report:
        unused = [
            SkippedWeight(
                key.removesuffix(".weight"), each.shape, each.nbytes, "copied, but the model does not use it"
            )
            for key, each in sorted(self._checkpoint.tensors.items())
            if key in self._placement.unused and len(each.shape) > 1
        ]
        converted = tuple(self._converted[name] for name in self._recipes)
        if not self._export:
            prepare_(self._skeleton.model, self._recipes)
        return Report(converted, (*self._skipped, *unused), tuple(fuse_(self._skeleton.model)))

    def _left_dense(self) -> list[_Job]:
        # hemibit's manifest goes by the model's names. Other tools expect those of the source.
        names = {} if self._export else {each.name: key for key, each in self._placement.tensors.items()}
        used = {stored.name for stored in self._sources.values()}
        tensors, layers = self._checkpoint.tensors, self._checkpoint.layers
        return [
            *(_copying(names.get(key, key), each) for key, each in tensors.items() if key not in used),
            *(self._restoring(each) for name, each in layers.items() if name not in used),
        ]

    def _shape(self, name: str) -> tuple[int, ...]:
        return weight_shape(self._skeleton.model.get_submodule(name))

    def _quantizing(self, name: str, stored: StoredLayer | StoredTensor) -> _Job:
        recipe, shape = self._recipes[name], self._shape(name)
        parts = list(stored.parts.values()) if isinstance(stored, StoredLayer) else [stored]

        def as_stored(entries: Entries) -> Entries:
            if self._export:
                own = stored.name.removesuffix(".weight")
                return {
                    f"{own}.weight": entries["weight"],
                    f"{own}.weight_scale": entries["weight_scale"][:, None],
                }
            return manifest.keyed(name, entries, shape)

        def produce() -> Iterable[tuple[str, Tensor]]:
            if isinstance(stored, StoredLayer):
                entries, error = stored.entries(shape, recipe)
            else:
                entries, error = layer.quantize(name, self._dense(name, stored), recipe)
            before, after = sum(part.nbytes for part in parts), sum(each.nbytes for each in entries.values())
            self._converted[name] = ConvertedLayer(
                name, recipe.name, (shape[0], shape[1]), before, after, error
            )
            return as_stored(entries).items()

        return _Job(parts[0].path, as_stored(layer.outline(recipe, shape)), produce)

    def _dense(self, name: str, stored: StoredTensor) -> Tensor:
        weight = stored.read().float() if stored.dtype == torch.float64 else stored.read()
        return weight.t() if is_conv1d(self._skeleton.model.get_submodule(name)) else weight

    def _restoring(self, stored: StoredLayer) -> _Job:
        """For another tool's quantized weight that can be no layer here, such as one of stacked experts."""
        if not self._checkpoint.foreign:
            raise ValueError(f"the model has no layer for {stored.name!r} of {self._checkpoint.path}")
        key, dtype = key_of(stored.name, "weight"), self._skeleton.model.dtype
        like = stored.outline["weight"].to(dtype)
        source = next(iter(stored.parts.values())).path
        return _Job(source, {key: like}, lambda: [(key, stored.dense(like.shape).to(dtype))])

    def _export_settings(self) -> dict[str, Any]:
        modules = dict(self._skeleton.model.named_modules())
        first = next(iter(self._recipes.values()))
        for name, recipe in self._recipes.items():
            if recipe != first or recipe.name not in ("fp8", "fp8-a16"):
                raise ValueError(
                    f"compressed-tensors takes one recipe, fp8 or fp8-a16; {name!r} has {recipe.name}"
                )
            if not isinstance(modules[name], nn.Linear):
                kind = type(modules[name]).__name__
                raise ValueError(f"compressed-tensors takes nn.Linear layers only; {name!r} is a {kind}")
        dense = [
            name
            for name, each in modules.items()
            if isinstance(each, nn.Linear) and name not in self._recipes
        ]
        # Other tools may know a layer by its stored name, and may keep each expert as a layer.
        matrices = [key for job in self._left_dense() for key, like in job.layout.items() if like.ndim == 2]
        others = [key.removesuffix(".weight") for key in matrices if key.endswith(".weight")]
        return foreign.fp8_dynamic_settings(first == FP8(), dict.fromkeys([*dense, *others]))


def _meta_model(config: Any) -> Any:
    """The model that the checkpoint was saved from, without weights. Only transformers' own code is run."""
    name = next(iter(config.architectures or ()), "")
    kind = getattr(transformers, name, None) if isinstance(name, str) else None
    with torch.device("meta"):
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind._from_config(config)
        causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
        return auto.from_config(config, trust_remote_code=False)


def _assign(
    skeleton: Skeleton, placement: Placement, recipe: AnyRecipe | Assignment | None
) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
    """The recipe of each layer to convert. A quantized one keeps its own if it is given none."""
    chosen, skipped = skeleton.choose({} if recipe is None else recipe, assembled=placement.assembled)
    chosen = {n: r for n, r in chosen.items() if n in placement.layers or f"{n}.weight" in placement.tensors}
    for name, stored in placement.layers.items():
        chosen.setdefault(name, stored.recipe)
    skeleton.choose(chosen)  # refuses a quantized weight that can be no layer of ours
    return chosen, [weight for weight in skipped if weight.name not in chosen]


def _copying(key: str, stored: StoredTensor) -> _Job:
    return _Job(stored.path, {key: stored.meta()}, lambda: ((key, chunk) for chunk in stored.chunks()))


def _size(job: _Job) -> int:
    return sum(tensor.nbytes for tensor in job.layout.values())


def _copy_other_files(source: Path, draft: Path) -> None:
    """The tokenizer, the generation settings, the licence and the like."""
    for path in (*source.iterdir(), *source.glob(f"{TEMPLATES}/*.jinja")):
        unwanted = (
            path.name == files.CONFIG or path.name.startswith(".") or any(map(path.match, WEIGHT_FILES))
        )
        if path.is_file() and not unwanted:
            copy = draft / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _config_with(source: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    config = files.read_json(source / files.CONFIG)
    for key in ("quantization_config", "compression_config", "transformers_weights"):
        config.pop(key, None)
    if isinstance(text_config := config.get("text_config"), dict):
        text_config.pop("quantization_config", None)
    return config | ({"quantization_config": settings} if settings else {})


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
