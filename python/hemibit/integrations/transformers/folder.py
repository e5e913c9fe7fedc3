"""Converting a model's folder, a tensor at a time."""

import json
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hemibit import _atomic
from hemibit._text import some_of
from hemibit.checkpoint import files, layer, manifest, tensor_files
from hemibit.checkpoint.foreign import export as compressed
from hemibit.checkpoint.layer import StoredLayer, weight_shape
from hemibit.checkpoint.reader import Checkpoint, open_checkpoint
from hemibit.checkpoint.tensor_files import StoredTensor
from hemibit.integrations.transformers import calibrating, export, other_files
from hemibit.integrations.transformers.config import meta_model
from hemibit.integrations.transformers.skeleton import Placement, Skeleton
from hemibit.nn.linear import is_conv1d
from hemibit.nn.serialization import Entries, key_of, keyed, outline, tensor_class, to_entries
from hemibit.quantize.choice import Assignment, settle, warn_if_uncalibrated
from hemibit.quantize.convert import prepare_
from hemibit.quantize.fusion import fuse_
from hemibit.quantize.patterns import NO_PATTERNS, Patterns
from hemibit.quantize.report import ConvertedLayer, Report, SkippedWeight
from hemibit.quantize.roles import Role, find_roles, merged_with
from hemibit.recipes import FP8, MX, NVFP4, SixBit
from hemibit.table_recipes import AnyRecipe, IntRows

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
    patterns: Patterns = NO_PATTERNS,
    exporting: bool = False,
    requantize: bool = False,
    calibration: calibrating.Request | None = None,
    progress: ProgressBar = _no_progress,
) -> Report:
    """Writes the model in `source`, whose `config` this is, as a quantized one in the new folder `out`.

    With no recipe, quantized layers keep theirs, and a dense model becomes 6bit. `exporting` writes
    compressed-tensors' format, and then a dense model becomes fp8.
    """
    checkpoint = open_checkpoint(source)
    if recipe is None and not checkpoint.layers:
        recipe = FP8() if exporting else SixBit()
    if recipe is None and patterns:
        raise ValueError(
            f"{source} is already quantized, so patterns need a recipe for the layers they choose"
        )
    warn_if_uncalibrated(recipe, calibration is not None)
    if calibration is not None and checkpoint.layers:
        raise ValueError(f"{source} is already quantized, and calibration needs the original weights")
    conversion = _Conversion(checkpoint, config, recipe, patterns, exporting, requantize, must_convert=True)
    if dropped := _write(conversion, source, out, progress, calibration):
        names = some_of([str(path) for path in dropped], most=20)
        warnings.warn(f"not copied, as the converted model does not need them: {names}", stacklevel=2)
    return conversion.report()


def translate_folder(source: Path, config: Any, out: Path) -> None:
    """Writes another tool's checkpoint with every value as it is: in hemibit's format, or else dense."""
    conversion = _Conversion(
        open_checkpoint(source), config, None, NO_PATTERNS, False, False, must_convert=False
    )
    _write(conversion, source, out, _no_progress, None)


def _write(
    conversion: "_Conversion",
    source: Path,
    out: Path,
    progress: ProgressBar,
    calibration: calibrating.Request | None,
) -> list[Path]:
    """Returns the files of the source that were dropped."""
    shards: dict[Path, list[_Job]] = {}
    for job in conversion.jobs:
        shards.setdefault(job.source, []).append(job)
    total = sum(_size(job) for jobs in shards.values() for job in jobs)
    copied, dropped = other_files.sort_files(source, conversion.source_files)
    with _atomic.new_folder(out, last=files.CONFIG) as draft, ExitStack() as stack:
        others = sum((source / path).stat().st_size for path in copied)
        _atomic.check_room(out, draft, total * (1 if calibration is None else 2) + others)
        if calibration is not None:
            stack.enter_context(conversion.calibrated(calibration, draft))
        advance = stack.enter_context(progress(total))
        places: dict[str, str] = {}
        metadata = conversion.metadata if len(shards) == 1 else manifest.for_shards(conversion.metadata)
        for number, jobs in enumerate(shards.values(), 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else files.WEIGHTS
            layout = {key: tensor for job in jobs for key, tensor in job.layout.items()}
            places |= dict.fromkeys(layout, name)
            with tensor_files.writing(draft / name, layout, metadata) as writer:
                for job in jobs:
                    for key, chunk in job.produce():
                        writer.write(key, chunk)
                        advance(chunk.nbytes)
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": places}
            _write_json(draft / files.INDEX, manifest.with_manifest(index, conversion.metadata))
        _copy_other_files(source, draft, copied)
        # The config comes last, so that not even the draft of a killed run looks like a model.
        _write_json(draft / files.CONFIG, _config_with(source, conversion.settings))
    return dropped


class _Conversion:
    """What becomes of each tensor. All that the headers can show to be wrong is refused at once."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Any,
        recipe: AnyRecipe | Assignment | None,
        patterns: Patterns,
        exporting: bool,
        requantize: bool,
        must_convert: bool,
    ) -> None:
        self._exporting = exporting
        self._skeleton = Skeleton(meta_model(config))
        # Other tools do their own assembling, and expect the tensors of the source.
        self._checkpoint = checkpoint if exporting else self._skeleton.with_layers_assembled(checkpoint)
        self.source_files = {stored.path for stored in checkpoint.tensors.values()} | {
            part.path for each in checkpoint.layers.values() for part in each.parts.values()
        }
        self._placement = self._skeleton.place(self._checkpoint)
        given, kept, self._skipped = _assign(self._skeleton, self._placement, recipe, patterns, exporting)
        self._recipes = given | kept
        if must_convert and not (self._recipes if recipe is None else given):
            # With a table recipe, the message should say why the tables were skipped.
            why = layer.main_reason(
                [each for each in self._skipped if not each.reason.startswith("not an embedding")]
                or self._skipped
            )
            raise ValueError(f"no layer of {checkpoint.path} would be converted{why}")
        for name, stored in self._placement.layers.items():
            if isinstance(self._recipes.get(name), SixBit):
                held = (each for each in SixBit.candidates if stored.is_stored_as(each))
                self._recipes[name] = next(held, SixBit())
            stored.check(self._shape(name), self._recipes.get(name), requantize)
        self._sources = {
            name: self._placement.layers.get(name) or self._placement.tensors[key_of(name, "weight")]
            for name in self._recipes
        }
        if not exporting:  # the files' headers name each format, so 6bit must read the weights once before
            self._recipes = settle(self._recipes, self._checked_weight)
        self._calibrated: calibrating.Results | None = None
        self._converted: dict[str, ConvertedLayer] = {}
        self._merged: dict[str, tuple[Entries, float]] = {}
        self.settings: dict[str, Any] = {}
        self.metadata = {"format": "pt"}
        if exporting:
            dense = {key: like for job in self._left_dense() for key, like in job.layout.items()}
            self.settings = export.settings(self._skeleton.model, self._recipes, dense)
        elif self._recipes:
            spare = sorted(self._placement.unused)
            self.settings = manifest.describe(self._recipes) | ({"spare": spare} if spare else {})
            self.metadata = manifest.metadata(self.settings)
        self.jobs = self._jobs()

    @contextmanager
    def calibrated(self, request: calibrating.Request, scratch: Path) -> Iterator[None]:
        linear = {name: each for name, each in self._recipes.items() if not isinstance(each, IntRows)}
        if not linear:
            raise ValueError("calibration needs a linear layer to convert, and none was chosen")
        model = self._skeleton, self._placement
        with calibrating.calibrated(
            request, *model, linear, self._checked_weight, scratch
        ) as self._calibrated:
            yield

    def _checked_weight(self, name: str) -> Tensor:
        stored, recipe = self._sources[name], self._recipes[name]
        weight = (
            stored.dense(self._shape(name)) if isinstance(stored, StoredLayer) else self._dense(name, stored)
        )
        with layer.naming(name):
            tensor_class(recipe).check("the weight", weight, recipe)
        return weight

    def _jobs(self) -> list[_Job]:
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
        if not self._exporting:
            prepare_(self._skeleton.model, self._recipes)
        parts = (part for each in self._checkpoint.layers.values() for part in each.parts.values())
        before = sum(stored.nbytes for stored in (*self._checkpoint.tensors.values(), *parts))
        fused = tuple(fuse_(self._skeleton.model))
        return Report(converted, (*self._skipped, *unused), fused, before, sum(map(_size, self.jobs)))

    def _left_dense(self) -> list[_Job]:
        names = {each.name: key for key, each in self._placement.tensors.items()}
        used = {stored.name for stored in self._sources.values()}
        tensors, layers = self._checkpoint.tensors, self._checkpoint.layers
        return [
            *(self._keeping(names.get(key), each) for key, each in tensors.items() if key not in used),
            *(self._restoring(each) for name, each in layers.items() if name not in used),
        ]

    def _keeping(self, own_key: str | None, stored: StoredTensor) -> _Job:
        # hemibit's manifest goes by the model's names. Other tools expect those of the source.
        if not self._exporting:
            return _copying(own_key or stored.name, stored)
        if own_key is not None and export.is_stored_by_expert(self._skeleton.model, own_key):
            return _Job(
                stored.path, dict(export.by_expert(stored, outline=True)), lambda: export.by_expert(stored)
            )
        return _copying(stored.name, stored)

    def _shape(self, name: str) -> tuple[int, ...]:
        return weight_shape(self._skeleton.model.get_submodule(name))

    def _quantizing(self, name: str, stored: StoredLayer | StoredTensor) -> _Job:
        recipe, shape = self._recipes[name], self._shape(name)
        parts = list(stored.parts.values()) if isinstance(stored, StoredLayer) else [stored]

        scale_dtype = self._scale_dtype(name, stored) if self._exporting else torch.float32

        def as_stored(entries: Entries) -> Entries:
            if not self._exporting or isinstance(recipe, IntRows):
                return keyed(name, entries)
            return keyed(
                stored.name.removesuffix(".weight"), compressed.tensors(entries, recipe, shape, scale_dtype)
            )

        def produce() -> Iterable[tuple[str, Tensor]]:
            shares_scale = self._exporting and isinstance(recipe, NVFP4)
            entries, error = self._with_one_scale(name) if shares_scale else self._entries(name)
            before, after = sum(part.nbytes for part in parts), sum(each.nbytes for each in entries.values())
            nearest = self._calibrated.nearest.get(name) if self._calibrated else None
            is_calibrated = bool(self._calibrated) and not nearest and not isinstance(recipe, IntRows)
            self._converted[name] = ConvertedLayer(
                name, recipe.name, (shape[0], shape[1]), before, after, error, is_calibrated, nearest
            )
            return as_stored(entries).items()

        return _Job(parts[0].path, as_stored(outline(recipe, shape)), produce)

    def _entries(self, name: str) -> tuple[Entries, float]:
        """A layer in its recipe, and the relative error that converting adds."""
        recipe, shape, stored = self._recipes[name], self._shape(name), self._sources[name]
        if isinstance(stored, StoredLayer):
            return stored.entries(shape, recipe)
        rounded = self._calibrated.get(name) if self._calibrated else None
        portable, error = rounded or layer.quantize(name, self._dense(name, stored), recipe)
        return to_entries(portable, recipe, shape), error

    def _with_one_scale(self, name: str) -> tuple[Entries, float]:
        if name not in self._merged:
            self._merged = {each: self._entries(each) for each in merged_with(name) if each in self._recipes}
        entries, error = self._merged[name]
        with layer.naming(name):
            return compressed.with_one_scale(entries, (each for each, _ in self._merged.values())), error

    def _dense(self, name: str, stored: StoredTensor) -> Tensor:
        weight = stored.read()
        if self._exporting:  # a scale takes the dtype of its weight, and must be stored as it was used
            weight = weight.to(self._scale_dtype(name, stored))
        weight = weight.float() if weight.dtype == torch.float64 else weight
        return weight.t() if is_conv1d(self._skeleton.model.get_submodule(name)) else weight

    def _restoring(self, stored: StoredLayer) -> _Job:
        """For a quantized weight that cannot stay so, such as another tool's for one of stacked experts."""
        if not self._checkpoint.foreign and not self._exporting:
            raise ValueError(f"the model has no layer for {stored.name!r} of {self._checkpoint.path}")
        key, dtype = key_of(stored.name, "weight"), self._skeleton.model.dtype
        like = torch.empty(stored.shape or self._shape(stored.name), dtype=dtype, device="meta")
        source = next(iter(stored.parts.values())).path
        return _Job(source, {key: like}, lambda: [(key, stored.dense(like.shape).to(dtype))])

    def _scale_dtype(self, name: str, stored: StoredLayer | StoredTensor) -> torch.dtype:
        """Of an exported scale. transformers dequantizes to that dtype if it has renamed the tensor."""
        dtype = self._skeleton.dtype_of(key_of(name, "weight"))
        recipe = self._recipes[name]
        if (
            isinstance(stored, StoredLayer)
            and stored.name == name
            and not isinstance(recipe, MX | NVFP4 | IntRows)
        ):
            # A layer that is rounded again goes through float32, and so has float32 scales.
            scales = compressed.scales_of(stored.read(), recipe) if stored.keeps_codes(recipe) else None
            if scales is None or not torch.equal(scales, scales.to(dtype).float()):
                return torch.float32
        return dtype


def _assign(
    skeleton: Skeleton,
    placement: Placement,
    recipe: AnyRecipe | Assignment | None,
    patterns: Patterns,
    exporting: bool,
) -> tuple[dict[str, AnyRecipe], dict[str, AnyRecipe], list[SkippedWeight]]:
    """The layers that are given a recipe, the quantized ones that keep their own, and the other weights."""
    by_default = exporting and not isinstance(recipe, Mapping)
    left_dense = export.dense_in_vllm(skeleton.model) if exporting else {}
    if isinstance(recipe, Mapping):  # a layer that a plan names is converted anyway
        left_dense = {
            key: why for key, why in left_dense.items() if key.removesuffix(".weight") not in recipe
        }
    assembled = dict.fromkeys(placement.assembled, "transformers assembles it from other tensors")
    chosen, skipped = skeleton.choose(
        {} if recipe is None else recipe, obstacles=left_dense | assembled, patterns=patterns
    )
    chosen = {n: r for n, r in chosen.items() if n in placement.layers or f"{n}.weight" in placement.tensors}
    kept = {name: stored.recipe for name, stored in placement.layers.items() if name not in chosen}
    skeleton.choose(kept)  # refuses a quantized weight that can be no layer of ours
    if by_default:
        roles = find_roles(skeleton.model)
        kept = {
            name: each
            for name, each in kept.items()
            if key_of(name, "weight") not in left_dense
            and roles.get(skeleton.model.get_submodule(name)) not in (Role.ROUTER, Role.TASK_HEAD)
        }
    return (
        chosen,
        kept,
        [weight for weight in skipped if weight.name not in chosen and weight.name not in kept],
    )


def _copying(key: str, stored: StoredTensor) -> _Job:
    return _Job(stored.path, {key: stored.meta()}, lambda: ((key, chunk) for chunk in stored.chunks()))


def _size(job: _Job) -> int:
    return sum(tensor.nbytes for tensor in job.layout.values())


def _copy_other_files(source: Path, draft: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        (draft / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, draft / path)


def _config_with(source: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    config = files.read_json(source / files.CONFIG)
    for key in ("quantization_config", "compression_config", "transformers_weights"):
        config.pop(key, None)
    if isinstance(text_config := config.get("text_config"), dict):
        text_config.pop("quantization_config", None)
    return config | ({"quantization_config": settings} if settings else {})


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
