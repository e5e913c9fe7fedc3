"""How far the KL divergence on other text may exceed that on the sample.

Recipes are chosen by the sample's even windows, and so may suit those by chance. The odd windows verify the
choice. Other kinds of text differ from the sample by more than its passages differ from each other.
"""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeVar

from hemibit.measure.quality import Passage

Window = TypeVar("Window")

_DEVIATIONS: Final = 3
"""The margin, in standard deviations of the passages' KL. Legal text takes GPT-2 about that far."""


class Divergence(NamedTuple):
    mean: float
    ceiling: float
    """The higher of the means on the whole sample and on its verifying part, plus the margin."""


def choosing_part(windows: Sequence[Window]) -> Sequence[Window]:
    return windows[::2]


def divergence_of(passages: Sequence[Passage]) -> Divergence:
    mean = _mean(passages)
    if not math.isfinite(mean):
        return Divergence(math.inf, math.inf)
    verified = _mean([each for each in passages if each.window % 2] or passages)
    squares = sum(each.tokens * (each.kl / each.tokens - mean) ** 2 for each in passages)
    deviation = math.sqrt(squares / sum(each.tokens for each in passages))
    return Divergence(mean, max(mean, verified) + _DEVIATIONS * deviation)


def _mean(passages: Sequence[Passage]) -> float:
    # Rounding can take a tiny divergence below zero. In this order, max() keeps NaN.
    return max(sum(each.kl for each in passages) / sum(each.tokens for each in passages), 0.0)
