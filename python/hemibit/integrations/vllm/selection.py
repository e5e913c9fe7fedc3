"""Which layers a `quantization_config` quantizes, and in what form the checkpoint holds them."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Final, TypeAlias

from hemibit._text import some_of
from hemibit.checkpoint import bitmask, foreign, manifest
from hemibit.integrations.vllm.forms import Codes, Dense, ForeignFP8, Form
from hemibit.quantize.blocks import KNOWN_BLOCKS
from hemibit.quantize.roles import role_by_name
from hemibit.recipes import FP8, FPx, Recipe, SparseActivationFP8, SparseFP8, as_recipe
from hemibit.table_recipes import AnyRecipe, IntRows, as_any_recipe

Rename: TypeAlias = Callable[[str], str | None]
"""From a layer's stored name to the engine's, or to None if the engine drops the layer."""

DEFAULT: Final = {"quant_method": manifest.METHOD, "recipe": "fp6"}
_WHERE: Final = "the quantization_config"
_USE_VLLM: Final = "leave out --quantization hemibit, and vLLM runs it on its own kernels"
_REARRANGED: Final = ("bloom", "gpt2", "gpt_neox", "llama4", "llama4_text")
"""Types of model whose weights vLLM transposes or permutes as it loads them, which would scramble codes."""
_RELU2_BLOCKS: Final = {name.split(".")[2]: children for name, children in KNOWN_BLOCKS.items()}


class Selection(ABC):
    """Layers go by their names before merging, such as `model.layers.0.self_attn.k_proj`."""

    is_stored: bool
    """Whether the checkpoint holds codes, and not dense weights."""
    is_default_rule = False
    """Whether no layer was asked for by name, so that one which cannot be quantized may stay dense."""

    def __init__(self) -> None:
        self._relu2_block: tuple[str, ...] = ()

    def set_model(self, config: Any) -> None:
        """Takes the language model's configuration, as transformers has it."""
        if self.is_stored and config.model_type in _REARRANGED:
            raise ValueError(
                f"vLLM rearranges the weights of a {config.model_type} model as it loads them, which codes "
                "do not survive; serve the dense checkpoint with --quantization hemibit"
            )
        if "relu2" in (getattr(config, key, None) for key in ("hidden_act", "mlp_hidden_act")):
            self._relu2_block = _RELU2_BLOCKS.get(config.model_type, ())

    def form_of(self, name: str, is_head: bool = False) -> Form:
        form = self._form_of(name, is_head)
        leaf, recipe = name.rpartition(".")[2], form.recipe
        if isinstance(recipe, SparseActivationFP8) and leaf not in self._relu2_block[2:]:
            raise ValueError(
                f"layer {name!r} has the recipe {recipe.name}, but no squared ReLU is known to come before "
                f"it; give it {recipe.dense.name}"
            )
        if leaf == "kv_b_proj" and isinstance(recipe, FP8 | FPx):
            # Latent attention recovers this weight by multiplying it with an identity matrix.
            exact = replace(recipe, fp8_activations=False, fast_accum=False, batch_invariant=False)
            return replace(form, recipe=exact)
        return form

    def named(self) -> Iterable[str]:
        """The layers that were asked for by name, of which the model must have each."""
        return ()

    def check_experts(self, name: str) -> None:
        """Refuses a stack of experts unless it is to stay dense."""
        if inside := [each for each in self.named() if each.startswith(f"{name}.")]:
            raise ValueError(
                f"hemibit cannot serve quantized experts, such as {some_of(inside)}; "
                "convert the model with a plan that leaves them dense"
            )

    @abstractmethod
    def rename(self, rename: Rename) -> None: ...

    @abstractmethod
    def _form_of(self, name: str, is_head: bool) -> Form: ...


def select(settings: Mapping[str, Any]) -> Selection:
    if settings.get("quant_method") != manifest.METHOD:
        return _Foreign(settings)
    if "recipe" not in settings:
        return _ByLayer(manifest.recipes_in(settings, _WHERE), is_stored=True)
    if unknown := sorted(settings.keys() - {"quant_method", "recipe", "prune"}):
        raise ValueError(f"beside a recipe, {_WHERE} takes only 'prune', got {some_of(unknown)}")
    recipe, prune = settings["recipe"], settings.get("prune") is True
    if not isinstance(recipe, Mapping):
        return _OneRecipe(as_recipe(recipe, prune))
    recipes = {}
    for name, each in recipe.items():
        try:
            found = as_any_recipe(each)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{_WHERE}, layer {name!r}: {error}") from None
        recipes[name] = found if isinstance(found, IntRows) else as_recipe(found, prune)
    return _ByLayer(recipes, is_stored=False)


class _OneRecipe(Selection):
    """A dense checkpoint, with the layers that `hb.quantize_` takes by default."""

    is_stored, is_default_rule = False, True

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe

    def set_model(self, config: Any) -> None:
        super().set_model(config)
        if isinstance(self._recipe, SparseActivationFP8) and not self._relu2_block:
            raise ValueError(
                f"{self._recipe.name} needs a squared ReLU, and a {config.model_type} model is not known to "
                f"have one; use {self._recipe.dense.name}"
            )

    def rename(self, rename: Rename) -> None:
        """The rule holds no names."""

    def _form_of(self, name: str, is_head: bool) -> Form:
        if is_head or not name or role_by_name(name):  # a layer without a name may be a router
            return Dense(None)
        if isinstance(self._recipe, SparseActivationFP8):
            up, _, down = self._relu2_block
            by_leaf: dict[str, Recipe] = {up: self._recipe.dense, down: self._recipe}
            return Dense(by_leaf.get(name.rpartition(".")[2]))
        return Dense(self._recipe)


class _ByLayer(Selection):
    """A hemibit checkpoint, or a dense one with a plan."""

    def __init__(self, recipes: Mapping[str, AnyRecipe], is_stored: bool) -> None:
        super().__init__()
        self.is_stored = is_stored
        self._recipes = {name: each for name, each in recipes.items() if not isinstance(each, IntRows)}
        if tables := [name for name in recipes if name not in self._recipes]:
            raise ValueError(
                f"vLLM cannot serve a quantized embedding table, such as {some_of(tables)}; "
                "convert the model with its tables left dense"
            )

    def named(self) -> Iterable[str]:
        return self._recipes

    def rename(self, rename: Rename) -> None:
        self._recipes = {new: each for name, each in self._recipes.items() if (new := rename(name))}

    def _form_of(self, name: str, is_head: bool) -> Form:
        recipe = self._recipes.get(name)
        return Codes(recipe) if self.is_stored and recipe is not None else Dense(recipe)


class _Foreign(Selection):
    """A checkpoint in compressed-tensors' FP8 or 2:4 formats, or in transformers' and vLLM's `fp8`."""

    is_stored = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self._settings = copy.deepcopy(dict(settings))
        try:
            self._recipe, block, _ = foreign.parse(settings, _WHERE)
        except ValueError as error:
            raise ValueError(f"{error}; {_USE_VLLM}") from None
        if foreign.is_only_pruned(settings):
            raise ValueError("the model is pruned but not quantized; run hemibit convert --recipe fp8-sparse")
        if block or settings.get("kv_cache_scheme"):
            what = "blocks of weights" if block else "the key-value cache"
            raise ValueError(f"hemibit cannot serve a checkpoint with scales for {what}; {_USE_VLLM}")
        self._sparsity = self._settings.get("sparsity_config") or {}
        self._is_by_target = "config_groups" in settings
        groups = (self._settings.get("config_groups") or {}).values()
        self._targets = [
            target for each in groups for target in (each if isinstance(each, list) else each["targets"])
        ]
        lists = ("ignore", "ignored_layers", "modules_to_not_convert")
        self._ignored = [name for key in lists for name in settings.get(key) or ()]

    def check_experts(self, name: str) -> None:
        if any(self._is_quantized(f"{name}.0.{part}") for part in ("gate_proj", "up_proj", "down_proj")):
            raise ValueError(f"hemibit cannot serve the quantized experts of {name!r}; {_USE_VLLM}")

    def rename(self, rename: Rename) -> None:
        lists = self._targets, self._ignored, self._sparsity.get("targets"), self._sparsity.get("ignore")
        for names in filter(None, lists):
            names[:] = [n if n == "Linear" or n.startswith("re:") else rename(n) or n for n in names]

    def _form_of(self, name: str, is_head: bool) -> Form:
        if not self._is_quantized(name) or (is_head and not self._is_by_target):
            return Dense(None)
        is_pruned = foreign.parse(self._settings, _WHERE)[2](name)
        # The sparse kernels have FP8 activations, so a weight-only layer runs on the dense ones.
        recipe = SparseFP8() if is_pruned and self._recipe.fp8_activations else self._recipe
        return ForeignFP8(recipe, bitmasked=is_pruned and self._sparsity.get("format") == bitmask.FORMAT)

    def _is_quantized(self, name: str) -> bool:
        if not self._is_by_target:  # these lists may give a layer's parent, or only the end of its name
            return not any(f".{each}." in f".{name}." for each in self._ignored)
        return _matches(name, self._targets) and not _matches(name, self._ignored)


def _matches(name: str, targets: Iterable[str]) -> bool:
    """Whether a linear layer is among compressed-tensors' names, classes and regular expressions."""
    return any(
        re.match(each[3:], name) if each.startswith("re:") else each in (name, "Linear") for each in targets
    )
