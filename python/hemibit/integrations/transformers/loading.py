"""One run of transformers' loader, which sets tensors on modules by name.

The layers keep their classes while it runs, and only collect their codes. They become quantized layers once
all tensors have been read, before transformers initializes what is missing and places the model on devices.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from hemibit.checkpoint import files
from hemibit.checkpoint.layer import checked_portable, main_reason, naming, quantize, weight_shape
from hemibit.checkpoint.reader import from_header
from hemibit.checkpoint.tensor_files import read_header
from hemibit.integrations.transformers.skeleton import Skeleton
from hemibit.nn.linear import is_conv1d
from hemibit.nn.serialization import Entries, key_of, outline, tensor_class
from hemibit.nn.six_bits import Contest
from hemibit.nn.tensor import Portable, QuantizedTensor
from hemibit.nn.weight import QuantizedWeight
from hemibit.quantize.choice import Assignment, Filter, six_bit_group
from hemibit.quantize.convert import install_
from hemibit.quantize.patterns import Patterns
from hemibit.recipes import FPx, SixBit
from hemibit.table_recipes import AnyRecipe


class Loading(ConversionOps):
    def __init__(self, model: Any, paths: Sequence[Path]) -> None:
        self._model = model
        self._paths = paths
        self._skeleton = Skeleton(model)
        self._recipes: dict[str, AnyRecipe] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._stored: dict[str, Entries] = {}
        self._contests: dict[tuple[str, ...], Contest] = defaultdict(Contest)
        self._alternatives: dict[str, dict[FPx, Portable]] = {}
        """The codes of each `6bit` layer in the formats that it may yet get instead of its present one."""
        self._error: Exception | None = None
        self.is_finished = False
        source = Path(model.config.name_or_path)
        for path in paths if source.is_dir() else ():
            if not Path(os.path.abspath(path)).is_relative_to(os.path.abspath(source)):  # noqa: PTH100
                raise ValueError(f"the shard index of {source} points outside its folder, to {path}")
        # transformers gives a quantizer no turn at that point, but this is the first method that it calls.
        model.mark_tied_weights_as_initialized = self._finish

    def expect_dense(
        self, recipe: AnyRecipe | Assignment, filter_fn: Filter | None, patterns: Patterns
    ) -> None:
        """Prepares to quantize the weights of a dense checkpoint as they are read."""
        chosen, skipped = self._skeleton.choose(recipe, filter_fn, patterns=patterns)
        if not chosen:
            raise ValueError(f"no layer would be converted{main_reason(skipped)}")
        self._expect(chosen)

    def expect_codes(self, settings: Mapping[str, Any], conversions: Sequence[Any]) -> None:
        """Gives each layer that the checkpoint holds quantized a parameter for each of its stored tensors."""
        if not self._paths or any(path.suffix != ".safetensors" for path in self._paths):
            raise ValueError("a hemibit checkpoint must be loaded from its safetensors files")
        source = Path(self._model.config.name_or_path)
        header = files.merge(map(read_header, self._paths))
        checkpoint = from_header(source, header, settings, source / files.CONFIG)
        layers = self._skeleton.place(checkpoint, conversions, any_shape=True).layers
        self._expect(self._skeleton.choose({name: layer.recipe for name, layer in layers.items()})[0])
        for name, layer in layers.items():
            self._stored[name] = {
                k: t.float() if k == "weight_scale" else t for k, t in layer.outline.items()
            }
            for key, like in self._stored[name].items():
                setattr(self._model.get_submodule(name), key, nn.Parameter(like, requires_grad=False))

    def _expect(self, recipes: dict[str, AnyRecipe]) -> None:
        self._recipes = recipes
        self._shapes = {name: weight_shape(self._model.get_submodule(name)) for name in recipes}

    def layer_of(self, key: str) -> str | None:
        """The layer to be quantized whose weight this is, if any."""
        name, _, last = key.rpartition(".")
        return name if last == "weight" and name in self._recipes else None

    def stored_bytes(self, key: str) -> int:
        name = key.removesuffix(".weight")
        return sum(tensor.nbytes for tensor in outline(self._recipes[name], self._shapes[name]).values())

    def refuse_offloading(self, device_map: Mapping[str, Any]) -> None:
        has_gpu = any(str(device) not in ("cpu", "disk") for device in device_map.values())
        for part, device in device_map.items():
            if str(device) == "disk" or (has_gpu and str(device) == "cpu"):
                for name in self._recipes:
                    if not part or f"{name}.weight.".startswith(f"{part}."):
                        raise _offloaded(name)

    def convert(self, input_dict: Mapping[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        """Stands in the quantized weight for each dense one, as soon as it has been read."""
        tensors = dict(input_dict)
        for key, value in input_dict.items():
            weight = value[0] if isinstance(value, list) else value
            if (name := self.layer_of(key)) is None or weight.shape != self._skeleton.state[key].shape:
                continue
            try:
                tensors[key] = weight.new_empty(0) if self._error else self._quantize(name, weight)
            except Exception as error:  # the loader would raise words and a type of its own in its place
                self._error, tensors[key] = error, weight.new_empty(0)
        return tensors

    def _quantize(self, name: str, weight: Tensor) -> QuantizedTensor:
        recipe = self._recipes[name]
        dense = weight.t() if is_conv1d(self._model.get_submodule(name)) else weight
        if isinstance(recipe, SixBit):
            recipe, portable = self._enter(name, dense)
        else:
            portable, _ = quantize(name, dense, recipe)
        return tensor_class(recipe).from_portable(portable, recipe, dense.shape, dense.dtype).as_parameter()

    def _enter(self, name: str, dense: Tensor) -> tuple[FPx, Portable]:
        """The best format so far for a `6bit` layer. The layers that it is merged with may come later."""
        with naming(name):
            QuantizedWeight.check("the weight", dense, SixBit())
        group = six_bit_group(name, self._recipes)
        contest = self._contests[group]
        self._alternatives[name] = contest.enter(dense)
        portable = self._alternatives[name].pop(contest.winner)
        if all(each in self._alternatives for each in group):
            for each in group:
                self._alternatives[each] = {
                    r: p for r, p in self._alternatives[each].items() if r == contest.winner
                }
        return contest.winner, portable

    def _settled(self, name: str, weight: QuantizedTensor) -> QuantizedTensor:
        if name not in self._alternatives:
            return weight
        winner = self._contests[six_bit_group(name, self._recipes)].winner
        portable = self._alternatives.pop(name).get(winner)
        return weight.from_portable(portable, winner, weight.shape, weight.dtype) if portable else weight

    def __deepcopy__(self, _: object) -> Self:
        return self

    def _finish(self, report: Any) -> None:
        model = self._model
        del model.mark_tied_weights_as_initialized
        if self._error is not None:
            raise self._error
        weights: dict[str, QuantizedTensor] = {}
        for name in self._recipes:
            layer = model.get_submodule(name)
            if layer.weight.is_meta and key_of(name, "weight") not in report.missing_keys:
                raise _offloaded(name)
            if name in self._stored:
                layer.weight = self._assemble(name, layer).as_parameter()
            # A weight that is missing, or of another shape, stays dense for transformers to initialize.
            if isinstance(layer.weight, QuantizedTensor):
                weights[name] = self._settled(name, layer.weight)
        install_(model, weights)
        for name in weights:
            model.get_submodule(name).weight._is_hf_initialized = True
        self._check_the_rest(report)
        self.is_finished = True
        model.mark_tied_weights_as_initialized(report)

    def _assemble(self, name: str, layer: Any) -> QuantizedTensor:
        recipe, shape = self._recipes[name], self._shapes[name]
        entries = {key: getattr(layer, key).to(like.dtype) for key, like in self._stored[name].items()}
        for key in entries.keys() - {"weight"}:
            delattr(layer, key)
        portable = checked_portable(name, entries, recipe, shape)
        dtype = self._skeleton.dtype_of(key_of(name, "weight"))
        return tensor_class(recipe).from_portable(portable, recipe, shape, dtype)

    def _check_the_rest(self, report: Any) -> None:
        """With a quantizer at work, transformers checks no shapes, and does not cast all that it should."""
        for key, tensor in self._model.state_dict(keep_vars=True).items():
            expected = self._skeleton.state.get(key)
            if not isinstance(expected, Tensor) or isinstance(tensor, QuantizedTensor) or tensor.is_meta:
                continue
            if tensor.shape != expected.shape:
                report.mismatched_keys.add((key, tensor.shape, expected.shape))
                name, _, own = key.rpartition(".")
                blank = nn.Parameter(expected) if isinstance(tensor, nn.Parameter) else expected
                setattr(self._model.get_submodule(name), own, blank)
            elif self._stored:
                tensor.data = tensor.data.to(self._skeleton.dtype_of(key))


def _offloaded(name: str) -> ValueError:
    return ValueError(
        f"layer {name!r} would be offloaded, and a quantized layer must stay on its device; "
        "give it one in the device_map, or leave it dense"
    )
