"""Converting a whole model."""

import os
from collections import Counter
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from hemibit import table_recipes
from hemibit.nn import embedding
from hemibit.nn.embedding import Embedding, EmbeddingBag
from hemibit.nn.linear import Linear, float_weight, is_conv1d, is_linear
from hemibit.nn.serialization import key_of
from hemibit.nn.table import QuantizedTable, check_table, empty_table, quantize_table
from hemibit.nn.weight import QuantizedWeight, check_weight, empty_weight, quantize_checked
from hemibit.planning.plan import Plan
from hemibit.quantize.blocks import find_blocks
from hemibit.quantize.fusion import fuse_
from hemibit.quantize.report import ConvertedLayer, Report, SkippedWeight
from hemibit.quantize.ties import find_ties
from hemibit.recipes import SparseActivationFP8
from hemibit.table_recipes import AnyRecipe, IntRows, as_any_recipe

Filter = Callable[[nn.Module, str], bool]
Assignment = Mapping[str, AnyRecipe | str]
"""A recipe for each layer, by the layer's name. A plan is one."""
Choice = AnyRecipe | str | Assignment | os.PathLike[str]
"""A recipe, its name, a recipe for each layer, or the path of a plan."""

QuantizedLayer = Linear | Embedding | EmbeddingBag


def quantize_(model: nn.Module, recipe: Choice, filter_fn: Filter | None = None) -> Report:
    """Turns the model's layers into quantized ones, in place and one at a time.

    A table recipe converts nn.Embedding and nn.EmbeddingBag; any other converts nn.Linear and Conv1D. By
    default that is every such layer but a language model's output head; `filter_fn(module, name)` chooses
    instead, and so does a mapping from layer names to recipes. Tied weights are always left alone. If a
    chosen weight is refused, no layer is changed. FP8 layers around a squared ReLU are fused.
    """
    chosen, skipped = choose(model, recipe, filter_fn)
    for name, each in chosen.items():
        _check(name, model.get_submodule(name), each)
    converted = [_convert(name, model.get_submodule(name), each) for name, each in chosen.items()]
    return Report(tuple(converted), tuple(skipped), tuple(fuse_(model)))


def prepare_(model: nn.Module, recipes: Assignment) -> None:
    """Gives the model the layers that `quantize_` would, with weights that are yet to be loaded."""
    for name, recipe in choose(model, recipes)[0].items():
        module = model.get_submodule(name)
        dense = _dense(module, recipe)
        n, k = dense.shape
        if isinstance(recipe, IntRows):
            embedding.take_over(module, empty_table(recipe, n, k, dense.device, dense.dtype))
        else:
            Linear._take_over(module, empty_weight(recipe, n, k, dense.device, dense.dtype))
    fuse_(model)


def recipes_of(model: nn.Module) -> dict[str, AnyRecipe]:
    """The recipe of each quantized layer: what `prepare_` needs to make them again."""
    return {
        name: module.recipe for name, module in model.named_modules() if isinstance(module, QuantizedLayer)
    }


def resolve(recipe: Choice) -> AnyRecipe | dict[str, AnyRecipe]:
    """The one recipe, or the recipe for each layer, that a choice stands for."""
    if isinstance(recipe, os.PathLike) or (isinstance(recipe, str) and recipe.lower().endswith(".json")):
        recipe = Plan.load(recipe)
    if isinstance(recipe, Mapping):
        return {name: as_any_recipe(each) for name, each in recipe.items()}
    return as_any_recipe(recipe)


def choose(
    model: nn.Module, recipe: Choice, filter_fn: Filter | None = None
) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
    """The layers that `quantize_` would convert, with their recipes, and what it would leave alone."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}; see hb.quantize_weight")
    recipes = resolve(recipe)
    if not isinstance(recipes, dict):
        chosen, skipped = _choose(model, lambda _: recipes, filter_fn)
        if isinstance(recipes, SparseActivationFP8):
            _keep_to_blocks(model, recipes, chosen, skipped, named=filter_fn is not None)
        return chosen, skipped
    if filter_fn is not None:
        raise ValueError("a recipe for each layer chooses the layers already, so it takes no filter_fn")
    chosen, skipped = _choose(model, recipes.get, lambda *_: True)
    reasons = {weight.name: weight.reason for weight in skipped}
    if refused := [name for name in recipes if name not in chosen]:
        raise ValueError(
            f"cannot convert {refused[0]!r}: {reasons.get(refused[0], 'the model has no such layer')}"
            + (f" (nor {len(refused) - 1} more of the layers named)" if len(refused) > 1 else "")
        )
    return chosen, skipped


def _keep_to_blocks(
    model: nn.Module,
    recipe: SparseActivationFP8,
    chosen: dict[str, AnyRecipe],
    skipped: list[SkippedWeight],
    named: bool,
) -> None:
    """The recipe changes what a layer computes, so a layer gets it only if it is named, or if a squared
    ReLU comes before it wherever it is used. The layer before that activation becomes dense FP8."""
    layers = {model.get_submodule(name): name for name in chosen}
    blocks = [block for module in model.modules() for block in find_blocks(module) if block.activation]
    uses = Counter(child for module in model.modules() for child in module._modules.values())
    activated = Counter(block.child(block.down) for block in blocks)
    downs = {layer for layer in layers if activated[layer] and (named or activated[layer] == uses[layer])}
    ups = {block.child(block.up) for block in blocks if block.child(block.down) in downs}
    for layer, name in layers.items():
        if layer in ups and layer not in downs:
            chosen[name] = recipe.dense
        elif layer not in downs and not named:
            del chosen[name]
            weight = float_weight(layer)
            reason = "no squared ReLU is known to come before it; a filter_fn can choose it"
            skipped.append(SkippedWeight(name, tuple(weight.shape), weight.nbytes, reason))


def _dense(module: nn.Module, recipe: AnyRecipe) -> Tensor:
    return embedding.float_table(module) if isinstance(recipe, IntRows) else float_weight(module)


def _check(name: str, module: nn.Module, recipe: AnyRecipe) -> None:
    what = f"the weight of layer {name!r}" if name else "the layer's weight"
    if isinstance(recipe, IntRows):
        check_table(what, _dense(module, recipe), recipe)
    else:
        check_weight(what, _dense(module, recipe), recipe)


def _convert(name: str, module: nn.Module, recipe: AnyRecipe) -> ConvertedLayer:
    dense = _dense(module, recipe)
    weight: QuantizedWeight | QuantizedTable
    if isinstance(recipe, IntRows):
        weight, error = quantize_table(dense, recipe)
        embedding.take_over(module, weight)
    else:
        weight, error = quantize_checked(dense, recipe)
        Linear._take_over(module, weight)
    return ConvertedLayer(
        name, recipe.name, (dense.shape[0], dense.shape[1]), dense.nbytes, weight.nbytes, error
    )


def _choose(
    model: nn.Module, recipe_for: Callable[[str], AnyRecipe | None], filter_fn: Filter | None
) -> tuple[dict[str, AnyRecipe], list[SkippedWeight]]:
    ties = find_ties(model)
    heads = _output_heads(model)
    chosen: dict[str, AnyRecipe] = {}
    skipped: list[SkippedWeight] = []
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLayer):
            reason = f"already {module.recipe.name}"
            skipped.append(SkippedWeight(name, tuple(module.weight.shape), module.weight.nbytes, reason))
            continue
        recipe = recipe_for(name)
        for key, parameter in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(parameter) or parameter.ndim < 2:
                continue
            path = key_of(name, key)
            if obstacle := _obstacle(module, key, parameter, recipe):
                reason = obstacle
            elif path in ties:
                reason = f"tied to {ties[path]}"
            elif recipe is None:
                reason = "given no recipe"
            elif filter_fn is None and module in heads:
                reason = "the output head; a filter_fn can choose it"
            elif filter_fn is not None and not filter_fn(module, name):
                reason = "not chosen by filter_fn"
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
        if type(module) not in (nn.Embedding, nn.EmbeddingBag):
            return f"{kind} may use its weight in its own way; see Embedding.from_float"
        if unsupported := embedding.unsupported_option(module):
            return unsupported
    elif isinstance(recipe, IntRows):
        return f"not an embedding table ({kind})"
    elif key != "weight" or not is_linear(module):
        return f"not a linear layer's weight ({kind})"
    elif type(module) is not nn.Linear and not is_conv1d(module):
        return f"{kind} may use its weight in its own way; see Linear.from_float"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if type(parameter) is not nn.Parameter:
        return f"its weight is a {type(parameter).__name__}"
    return None


def _output_heads(model: nn.Module) -> set[nn.Module | None]:
    heads: set[nn.Module | None] = set()
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "lm_head":
            heads.add(module)
        if callable(getter := getattr(module, "get_output_embeddings", None)):
            heads.add(getter())
    return heads
