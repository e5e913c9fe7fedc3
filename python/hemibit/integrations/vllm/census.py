"""What became of a model's layers on one rank."""

import re
from collections import Counter
from typing import Final

from hemibit._text import some_of
from hemibit.integrations.vllm.selection import Selection
from hemibit.recipes import Recipe

_INDEX: Final = re.compile(r"(?<=\.)\d+(?=\.)")


class Census:
    def __init__(self) -> None:
        self._recipes: dict[str, Recipe | None] = {}

    def add(self, name: str, recipe: Recipe | None) -> None:
        self._recipes[name] = recipe

    def check(self, selection: Selection, is_whole_model: bool) -> None:
        """Refuses names and patterns without effect. A stage of a pipeline can judge only its own blocks."""
        blocks = set(map(_block_of, self._recipes)) - {None}
        unused = selection.unused(self._recipes)
        if missed := [name for name in unused if is_whole_model or _block_of(name) in blocks]:
            raise ValueError(
                f"vLLM's model has no layer that can be quantized under the name {some_of(missed)}; "
                "correct the plan or the pattern, or leave it out"
            )

    def __str__(self) -> str:
        counts = Counter(recipe.name for recipe in self._recipes.values() if recipe is not None)
        quantized = ", ".join(f"{count} in {name}" for name, count in counts.most_common())
        dense = dict.fromkeys(_INDEX.sub("*", name) for name, recipe in self._recipes.items() if not recipe)
        return f"hemibit's layers: {quantized or 'none'}. Left dense: {', '.join(dense) or 'nothing'}."


def _block_of(name: str) -> str | None:
    """Such as "model.layers.3"."""
    return name[: index.end()] if (index := _INDEX.search(name)) else None
