"""Which layers a `quantization_config` quantizes, and in what form the checkpoint holds them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final, TypeAlias

import torch

from hemibit._text import some_of
from hemibit.checkpoint import foreign, manifest
from hemibit.checkpoint.foreign import bitmask, compressed_tensors, fp8
from hemibit.integrations.vllm.forms import Codes, Dense, Foreign, ForeignFP8, Form
from hemibit.planning.plan import Plan
from hemibit.quantize.blocks import KNOWN_BLOCKS
from hemibit.quantize.patterns import Patterns, has_wildcard, matches, singles_out
from hemibit.quantize.roles import role_by_name
from hemibit.recipes import NVFP4, Recipe, SparseActivationFP8, SparseFP8, as_recipe
from hemibit.table_recipes import AnyRecipe, IntRows

Rename: TypeAlias = Callable[[str], str | None]
"""From a layer's stored name to the engine's, or to None if the engine drops the layer."""

DEFAULT: Final = {"quant_method": manifest.METHOD, "recipe": "6bit"}
_WHERE: Final = "the quantization_config"
_USE_VLLM: Final = "leave out --quantization hemibit, and vLLM runs it on its own kernels"
_REARRANGED: Final = ("bloom", "gpt2", "gpt_neox", "llama4", "llama4_text")
"""Types of model whose weights vLLM transposes or permutes as it loads them, which would scramble codes."""
_INTERLEAVED: Final = ("falcon",)
"""Types of model whose merged Q, K and V vLLM reorders by rows, which only tensors of whole rows survive."""
_RELU2_BLOCKS: Final = {name.split(".")[2]: children for name, children in KNOWN_BLOCKS.items()}


class Selection(ABC):
    """Layers go by their names before merging, such as `model.layers.0.self_attn.k_proj`."""

    is_stored: bool
    """Whether the checkpoint holds codes, and not dense weights."""

    def __init__(self) -> None:
        self.notes: Sequence[str] = ()
        self._relu2_block: tuple[str, ...] = ()
        self._is_interleaved = False

    def set_model(self, config: Any) -> None:
        """Takes the language model's configuration, as transformers has it."""
        if self.is_stored and config.model_type in _REARRANGED:
            raise ValueError(
                f"vLLM rearranges the weights of a {config.model_type} model as it loads them, which codes "
                "do not survive; serve the dense checkpoint with --quantization hemibit"
            )
        self._is_interleaved = config.model_type in _INTERLEAVED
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
        if self.is_stored and self._is_interleaved and leaf == "query_key_value" and not form.is_by_row:
            raise ValueError(
                f"vLLM reorders the rows of layer {name!r} as it loads them, which its codes do not survive; "
                "serve the dense checkpoint with --quantization hemibit"
            )
        if (
            leaf == "kv_b_proj"
            and recipe
            and recipe.fp8_activations
            and not isinstance(recipe, SparseFP8 | SparseActivationFP8 | NVFP4)
        ):
            # Latent attention recovers this weight by multiplying it with an identity matrix.
            exact = replace(recipe, fp8_activations=False, fast_accum=False, batch_invariant=False)
            return replace(form, recipe=exact)
        return form

    def asks_for(self, name: str) -> bool:
        """Whether a layer is asked for by its own name, and not by a rule that covers it."""
        return False

    def unused(self, outcome: Mapping[str, Recipe | None]) -> list[str]:
        """The names and patterns that had no effect, given what became of each layer.

        A checkpoint has none to report, since vLLM itself refuses stored codes that no layer takes.
        """
        return []

    @abstractmethod
    def check_experts(self, name: str) -> None:
        """Refuses a stack of experts unless it is to stay dense."""

    @abstractmethod
    def rename(self, rename: Rename) -> None: ...

    @abstractmethod
    def _form_of(self, name: str, is_head: bool) -> Form: ...


def select(settings: Mapping[str, Any]) -> Selection:
    if settings.get("quant_method") != manifest.METHOD:
        return _Foreign(settings)
    if "recipe" not in settings:
        return _Own(manifest.recipes_in(settings, _WHERE))
    if unknown := sorted(settings.keys() - {"quant_method", "recipe", "prune", "skip", "only"}):
        raise ValueError(f"beside a recipe, {_WHERE} takes prune, skip and only, got {some_of(unknown)}")
    recipe, prune = settings["recipe"], settings.get("prune") is True
    plan = Plan(recipe if isinstance(recipe, Mapping) else {"*": as_recipe(recipe, prune)}, prune=prune)
    return _WhileLoading(plan, Patterns.of(settings.get("skip"), settings.get("only")))


def _linear_recipes(recipes: Mapping[str, AnyRecipe]) -> dict[str, Recipe]:
    linear = {name: each for name, each in recipes.items() if not isinstance(each, IntRows)}
    if tables := [name for name in recipes if name not in linear]:
        raise ValueError(
            f"vLLM cannot serve a quantized embedding table, such as {some_of(tables)}; "
            "convert the model with its tables left dense"
        )
    return linear


def _refuse_experts(stack: str, quantized: Iterable[str]) -> None:
    if inside := [name for name in quantized if name.startswith(f"{stack}.")]:
        raise ValueError(
            f"hemibit cannot serve quantized experts, such as {some_of(inside)}; "
            "convert the model with a plan that leaves them dense"
        )


class _WhileLoading(Selection):
    """A dense checkpoint, with the layers that `hb.quantize_` takes for the same recipes and patterns."""

    is_stored = False

    def __init__(self, plan: Plan, patterns: Patterns) -> None:
        super().__init__()
        recipes = _linear_recipes(plan)
        self._recipes = {key: recipes.get(key) for key in plan.layers}
        self._patterns = patterns
        self._has_wildcards = any(map(has_wildcard, self._recipes))

    def set_model(self, config: Any) -> None:
        super().set_model(config)
        if isinstance(recipe := self._recipes.get("*"), SparseActivationFP8) and not self._relu2_block:
            raise ValueError(
                f"{recipe.name} needs a squared ReLU, and a {config.model_type} model is not known to "
                f"have one; use {recipe.dense.name}"
            )

    def asks_for(self, name: str) -> bool:
        keys = (key for key in (self._key_of(name), *self._patterns.only) if key is not None)
        return self._recipe_of(name) is not None and any(singles_out(key, name) for key in keys)

    def unused(self, outcome: Mapping[str, Recipe | None]) -> list[str]:
        used = {self._key_of(n) for n, recipe in outcome.items() if recipe or self._patterns.objection(n)}
        dense = [key for key, recipe in self._recipes.items() if recipe is None and self._has_wildcards]
        narrowing = (*dense, *self._patterns.skip, *self._patterns.only)
        return [
            *(key for key, recipe in self._recipes.items() if recipe and key not in used),
            *(pattern for pattern in narrowing if not any(matches(pattern, name) for name in outcome)),
        ]

    def check_experts(self, name: str) -> None:
        _refuse_experts(name, (key for key, recipe in self._recipes.items() if recipe))

    def rename(self, rename: Rename) -> None:
        def renamed(key: str) -> str | None:
            return key if key.startswith("*") else rename(key)

        self._recipes = {new: each for key, each in self._recipes.items() if (new := renamed(key))}
        lists = self._patterns.skip, self._patterns.only
        self._patterns = Patterns(*(tuple(renamed(key) or key for key in keys) for keys in lists))

    def _form_of(self, name: str, is_head: bool) -> Form:
        recipe = self._recipe_of(name)
        if self.asks_for(name):
            return Dense(recipe)
        if is_head or not name or role_by_name(name):  # a layer without a name may be a router
            return Dense(None)
        if not isinstance(recipe, SparseActivationFP8):
            return Dense(recipe)
        parent, _, leaf = name.rpartition(".")
        up, _, down = self._relu2_block or ("", "", "")
        if leaf == up and isinstance(self._recipe_of(f"{parent}.{down}"), SparseActivationFP8):
            return Dense(recipe.dense)
        return Dense(recipe if leaf == down else None)

    def _recipe_of(self, name: str) -> Recipe | None:
        key = self._key_of(name)
        return None if key is None or self._patterns.objection(name) else self._recipes[key]

    def _key_of(self, name: str) -> str | None:
        """The layer's own name, or else the last pattern that matches. A module that stays dense is one."""
        if name in self._recipes:
            return name
        if not self._has_wildcards:
            return None
        patterns = (key for key, recipe in reversed(self._recipes.items()) if has_wildcard(key) or not recipe)
        return next((key for key in patterns if matches(key, name)), None)


class _Own(Selection):
    """A hemibit checkpoint."""

    is_stored = True

    def __init__(self, recipes: Mapping[str, AnyRecipe]) -> None:
        super().__init__()
        self._recipes = _linear_recipes(recipes)

    def asks_for(self, name: str) -> bool:
        return name in self._recipes

    def check_experts(self, name: str) -> None:
        _refuse_experts(name, self._recipes)

    def rename(self, rename: Rename) -> None:
        self._recipes = {new: each for name, each in self._recipes.items() if (new := rename(name))}

    def _form_of(self, name: str, is_head: bool) -> Form:
        return Codes(self._recipes[name]) if name in self._recipes else Dense(None)


class _Foreign(Selection):
    """Another tool's checkpoint."""

    is_stored = True

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self._given = copy.deepcopy(dict(settings))
        self._is_float32 = False
        try:
            self._settings = foreign.parse(settings, _WHERE)
        except ValueError as error:
            raise ValueError(f"{error}; {_USE_VLLM}") from None
        if foreign.is_only_pruned(settings):
            raise ValueError("the model is pruned but not quantized; run hemibit convert --recipe fp8-sparse")
        if not all(scheme.is_exact for scheme in self._settings.schemes):
            raise ValueError(
                f"hemibit serves FP8 with scales for blocks of weights of 128 x 128 only; {_USE_VLLM}"
            )
        if settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"):
            raise ValueError(
                f"hemibit cannot serve a checkpoint with scales for the key-value cache; {_USE_VLLM}"
            )
        self.notes = self._settings.notes

    def set_model(self, config: Any) -> None:
        super().set_model(config)
        self._is_float32 = getattr(config, "dtype", None) == torch.float32

    def check_experts(self, name: str) -> None:
        if any(
            self._settings.scheme_of(f"{name}.0.{part}") for part in ("gate_proj", "up_proj", "down_proj")
        ):
            raise ValueError(f"hemibit cannot serve the quantized experts of {name!r}; {_USE_VLLM}")

    def rename(self, rename: Rename) -> None:
        given = self._given
        groups = [*(given.get("config_groups") or {}).values(), given.get("sparsity_config") or {}]
        keys = ("targets", "ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
        lists = (
            each if isinstance(each, list) else each.get(key) for each in (given, *groups) for key in keys
        )
        for names in {id(each): each for each in lists if each}.values():
            names[:] = [n if n == "Linear" or n.startswith("re:") else rename(n) or n for n in names]
        self._settings = foreign.parse(given, _WHERE)

    def _form_of(self, name: str, is_head: bool) -> Form:
        scheme = self._settings.scheme_of(name)
        if scheme is None or (is_head and not self._settings.has_head):
            return Dense(None)
        if not isinstance(scheme, fp8.Rows):
            scheme = scheme.for_float32_model() if self._is_float32 else scheme
            return Foreign(scheme.recipe, scheme)
        is_pruned = compressed_tensors.pruned_layers(self._given)(name)
        # The sparse kernels have FP8 activations, so a weight-only layer runs on the dense ones.
        recipe = SparseFP8() if is_pruned and scheme.recipe.fp8_activations else scheme.recipe
        return ForeignFP8(
            recipe, is_pruned and self._given["sparsity_config"].get("format") == bitmask.FORMAT
        )
