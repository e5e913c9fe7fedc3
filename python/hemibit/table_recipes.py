"""Recipes for embedding tables, and the names of all recipes together."""

from dataclasses import dataclass
from typing import Final, TypeAlias

from hemibit.recipes import Recipe, as_recipe

BITS: Final = (8, 4, 2)


@dataclass(frozen=True)
class IntRows:
    """Integers of 8, 4 or 2 bits with a scale and a bias for each row, in FBGEMM's and PyTorch's layout."""

    bits: int

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in BITS:
            raise ValueError(f"bits must be 8, 4 or 2, got {self.bits!r}")

    @property
    def name(self) -> str:
        return f"int{self.bits}-rows"


AnyRecipe: TypeAlias = Recipe | IntRows

_NAMED: Final = {recipe.name: recipe for recipe in map(IntRows, BITS)}
NAMES: Final = ", ".join(_NAMED)


def as_table_recipe(recipe: IntRows | str) -> IntRows:
    """The table recipe that a name stands for; a recipe is returned as it is."""
    if isinstance(recipe, IntRows):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"a table's recipe must be a name or hb.IntRows, got {type(recipe).__name__}")
    if recipe.lower() not in _NAMED:
        raise ValueError(f"a table's recipe must be one of {NAMES}, got {recipe!r}")
    return _NAMED[recipe.lower()]


def as_any_recipe(recipe: AnyRecipe | str) -> AnyRecipe:
    """The recipe, for a linear layer or for a table, that a name stands for."""
    if isinstance(recipe, IntRows) or (isinstance(recipe, str) and recipe.lower() in _NAMED):
        return as_table_recipe(recipe)
    try:
        return as_recipe(recipe)
    except ValueError as error:
        raise ValueError(f"{error}; embedding tables take {NAMES}") from None
