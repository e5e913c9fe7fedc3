"""The choice that the recipe `6bit` makes."""

from collections.abc import Iterable

from torch import Tensor

from hemibit.nn.tensor import Portable
from hemibit.ops.native import LAYOUT_ROWS, ops
from hemibit.recipes import FPx, SixBit


class Contest:
    """Adds up each candidate's squared error over the layers that must get the same format."""

    def __init__(self) -> None:
        self._errors = dict.fromkeys(SixBit.candidates, 0.0)

    def enter(self, w: Tensor) -> dict[FPx, Portable]:
        """Counts a weight that has passed `check_weight`, and returns its codes in each format."""
        encoded: dict[FPx, Portable] = {}
        for recipe in self._errors:
            rows, scale, errors = ops.quantize(w.detach(), recipe.format.id, LAYOUT_ROWS, True)
            self._errors[recipe] += 0.0 if w.is_meta else float(errors[:, 0].sum())
            encoded[recipe] = rows, scale
        return encoded

    @property
    def winner(self) -> FPx:
        return min(self._errors, key=self._errors.__getitem__)


def best_for(weights: Iterable[Tensor]) -> FPx:
    contest = Contest()
    for w in weights:
        contest.enter(w)
    return contest.winner
