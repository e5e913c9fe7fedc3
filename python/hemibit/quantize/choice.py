"""The one rule that chooses layers, for `quantize_`, `HemibitConfig` and `hemibit convert`."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Final

from torch import Tensor, nn

from hemibit import table_recipes
from hemibit.nn import embedding
from hemibit.nn.linear import float_weight, is_conv1d, is_linear
from hemibit.nn.module import QuantizedModule
from hemibit.nn.serialization import key_of
from hemibit.nn.six_bits import best_for
from hemibit.planning.plan import Plan
from hemibit.quantize.blocks import class_name, find_blocks
from hemibit.quantize.patterns import NO_PATTERNS, Patterns, check_matches, matches, singles_out
from hemibit.quantize.plan_keys import check_plan_applies, converts_nothing, keys_of_layers
from hemibit.quantize.report import SkippedWeight
from hemibit.quantize.roles import Role, find_roles, merged_with
from hemibit.quantize.ties import find_ties
from hemibit.recipes import SixBit, SparseActivationFP8
from hemibit.table_recipes import AnyRecipe, IntRows, as_any_recipe

Filter = Callable[[nn.Module, str], bool]
Assignment = Mapping[str, AnyRecipe | str]
"""A recipe for each layer, by the layer's name or a pattern. A plan is one."""
Choice = AnyRecipe | str | Assignment | os.PathLike[str]
"""A recipe, its name, a recipe for each layer, or the path of a plan."""

_SAME_AS_LINEAR: Final = ("transformers.models.falcon.modeling_falcon.FalconLinear",)
"""Subclasses of nn.Linear with a forward of their own that computes the same."""
_ONLY_FOR_SETUP: Final = ("reset_parameters", "extra_repr")


def resolve(recipe: Choice) -> AnyRecipe | Plan:
    """The one recipe, or the recipe for each layer, that a choice stands for."""
    if isinstance(recipe, os.PathLike) or (isinstance(recipe, str) and recipe.lower().endswith(".json")):
        return Plan.load(recipe)
    if isinstance(recipe, Mapping):
        return recipe if isinstance(recipe, Plan) else Plan(recipe)
    return as_any_recipe(recipe)


def choose(
    model: nn.Module,
    recipe: Choice,
    filter_fn: Filter | None = None,
    obstacles: Mapping[str, str] | None = None,
    patterns: Patterns = NO_PATTERNS,
) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
    """The layers to convert, with their recipes, and the weights that are left alone.

    `obstacles` gives the keys of weights that cannot be converted, with reasons that only the caller knows.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}; see hb.quantize_weight")
    recipes = resolve(recipe)
    if isinstance(recipes, Plan) and filter_fn is not None:
        raise ValueError("a recipe for each layer chooses the layers already, so it takes no filter_fn")
    obstacles = {path: f"tied to {other}" for path, other in find_ties(model).items()} | dict(obstacles or {})
    names = [name for name, _ in model.named_modules()]
    for pattern in (*patterns.skip, *patterns.only):
        check_matches(pattern, [*names, *_other_weights(model)])
    keys = keys_of_layers(recipes, names) if isinstance(recipes, Plan) else {}
    planned = {name for name, key in keys.items() if singles_out(key, name)}
    named = planned | {name for name in names if any(singles_out(each, name) for each in patterns.only)}
    roles = {} if isinstance(recipes, Plan) and keys.keys() <= named else find_roles(model)

    def recipe_for(name: str) -> AnyRecipe | None:
        if isinstance(recipes, Plan):
            return recipes.get(keys[name]) if name in keys else None
        return recipes

    def objection(module: nn.Module, name: str) -> str | None:
        role = None if name in named else roles.get(module)
        if left_out := patterns.objection(name):
            return left_out
        if filter_fn is None or role is Role.ADAPTER:
            return role and role.value
        return None if filter_fn(module, name) else "not chosen by filter_fn"

    chosen, skipped = _walk(model, recipe_for, objection, obstacles)
    if sparse := {n: r for n, r in chosen.items() if isinstance(r, SparseActivationFP8) and n not in planned}:
        _keep_to_blocks(model, sparse, chosen, skipped, named if filter_fn is None else sparse)
    if isinstance(recipes, Plan):
        check_plan_applies(recipes, keys, chosen, skipped, patterns)
    for pattern in patterns.only:
        if not any(matches(pattern, name) for name in chosen):
            raise converts_nothing(pattern, [each for each in skipped if matches(pattern, each.name)])
    return chosen, skipped


def warn_if_uncalibrated(recipe: object, is_calibrated: bool) -> None:
    if isinstance(recipe, Plan) and recipe.goal and recipe.goal.calibrated and not is_calibrated:
        warnings.warn(
            "the plan was made for calibrated weights, so it meets its budget only with them", stacklevel=3
        )


def settle(recipes: Mapping[str, AnyRecipe], weight_of: Callable[[str], Tensor]) -> dict[str, AnyRecipe]:
    """The recipes, with a format in place of each `6bit`. Layers that engines merge get the same."""
    settled = dict(recipes)
    for name in recipes:
        if isinstance(settled[name], SixBit):
            group = six_bit_group(name, recipes)
            settled |= dict.fromkeys(group, best_for(map(weight_of, group)))
    return settled


def six_bit_group(name: str, recipes: Mapping[str, AnyRecipe]) -> tuple[str, ...]:
    return tuple(each for each in merged_with(name) if isinstance(recipes.get(each), SixBit))


def _other_weights(model: nn.Module) -> list[str]:
    """The names under which a report lists parameters that are no layer's weight, such as stacked experts."""
    return [key for key, _ in model.named_parameters() if key.rpartition(".")[2] not in ("weight", "bias")]


def _walk(
    model: nn.Module,
    recipe_for: Callable[[str], AnyRecipe | None],
    objection: Callable[[nn.Module, str], str | None],
    obstacles: Mapping[str, str],
) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
    chosen: dict[str, AnyRecipe] = {}
    skipped: list[SkippedWeight] = []
    for name, module in model.named_modules():
        if isinstance(module, QuantizedModule):
            reason = f"already {module.recipe.name}"
            skipped.append(SkippedWeight(name, tuple(module.weight.shape), module.weight.nbytes, reason))
            continue
        recipe = recipe_for(name)
        for key, parameter in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
                continue
            path = key_of(name, key)
            if obstacle := _obstacle(module, key, parameter, recipe) or obstacles.get(path):
                reason = obstacle
            elif recipe is None:
                reason = "given no recipe"
            elif objected := objection(module, name):
                reason = objected
            else:
                chosen[name] = recipe
                continue
            size = parameter.numel() * parameter.element_size()
            skipped.append(
                SkippedWeight(name if key == "weight" else path, tuple(parameter.shape), size, reason)
            )
    return chosen, skipped


def _obstacle(module: nn.Module, key: str, parameter: Tensor, recipe: AnyRecipe | None) -> str | None:
    """Why replacing this parameter could change what the model computes, if it could."""
    kind = type(module).__name__
    if key == "weight" and isinstance(module, nn.Embedding | nn.EmbeddingBag):
        if recipe is not None and not isinstance(recipe, IntRows):
            return f"an embedding table, which takes {table_recipes.NAMES}"
        if not _adds_nothing(
            type(module), nn.Embedding if isinstance(module, nn.Embedding) else nn.EmbeddingBag
        ):
            return f"{kind} may use its weight in its own way"
        if unsupported := embedding.unsupported_option(module):
            return unsupported
    elif isinstance(recipe, IntRows):
        return f"not an embedding table ({kind})"
    elif key != "weight" or not is_linear(module):
        return f"not a linear layer's weight ({kind})"
    elif not (
        is_conv1d(module) or class_name(module) in _SAME_AS_LINEAR or _adds_nothing(type(module), nn.Linear)
    ):
        return f"{kind} may use its weight in its own way"
    if "forward" in vars(module) and not is_placed_by_accelerate(module):
        return "its forward has been replaced"
    if type(parameter) is not nn.Parameter:
        return f"its weight is a {type(parameter).__name__}"
    return None


def is_placed_by_accelerate(module: nn.Module) -> bool:
    """Whether the module's forward was wrapped only to bring its input to the GPU on which it stays."""
    wrapped = getattr(vars(module).get("_old_forward"), "__func__", None)
    hook = getattr(module, "_hf_hook", None)
    return wrapped is type(module).forward and getattr(hook, "offload", True) is False


def _adds_nothing(kind: type, base: type) -> bool:
    """Whether a subclass differs from `base` only in how it is set up, so that its class can be replaced."""
    added = (name for each in kind.__mro__ if each not in base.__mro__ for name in vars(each))
    behaviour = ("__call__", "__getattr__", "__setattr__", "__getstate__", "__setstate__")
    return all(name in _ONLY_FOR_SETUP or (name.startswith("__") and name not in behaviour) for name in added)


def _keep_to_blocks(
    model: nn.Module,
    sparse: Mapping[str, SparseActivationFP8],
    chosen: dict[str, AnyRecipe],
    skipped: list[SkippedWeight],
    named: Collection[str],
) -> None:
    """Leaves `fp8-sparse-act` only to layers that are named, or that follow a squared ReLU wherever used.

    The layer before that activation becomes dense FP8.
    """
    layers = {model.get_submodule(name): name for name in sparse}
    blocks = [block for module in model.modules() for block in find_blocks(module) if block.activation]
    uses = Counter(child for module in model.modules() for child in module._modules.values())
    activated = Counter(block.layer(block.down) for block in blocks)
    downs = {
        layer
        for layer, name in layers.items()
        if activated[layer] and (name in named or activated[layer] == uses[layer])
    }
    ups = {block.layer(block.up) for block in blocks if block.layer(block.down) in downs}
    for layer, name in layers.items():
        if layer in ups and layer not in downs:
            chosen[name] = sparse[name].dense
        elif layer not in downs and name not in named:
            del chosen[name]
            weight = float_weight(layer)
            reason = "no squared ReLU is known to come before it; name the layer to convert it anyway"
            skipped.append(SkippedWeight(name, tuple(weight.shape), weight.nbytes, reason))
