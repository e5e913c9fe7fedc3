"""Finds an assignment that meets the budget when it is measured, and not only by estimate."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Final, NamedTuple, TypeAlias

from hemibit.ops.native import ops
from hemibit.roofline.devices import checked_natively

Choice: TypeAlias = tuple[int, ...]
"""The index of an option for each layer, or for each group of layers that share a recipe."""

_ROUNDS: Final = 6
_AIM: Final = 0.98
_NEAR_ENOUGH: Final = 0.95
_LEAST_GAIN: Final = 0.01
"""Using the whole KL budget must save this share of the time. The cost model cannot resolve less."""
_TINY_KL: Final = 1e-30


class Cost(NamedTuple):
    """The cost of one layer with one recipe, or of a whole choice. The KL is an estimate."""

    seconds: float
    kl: float
    bytes: float


def sum_of(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class _Point(NamedTuple):
    """A limit on the estimated KL, and the KL that was measured under it."""

    limit: float
    kl: float


class Search:
    """`costs` has the same options for every layer. `measure` gives the real KL, and is slow."""

    def __init__(self, costs: Sequence[Sequence[Cost]], measure: Callable[[Choice], float]) -> None:
        self._costs = costs
        self._measure = measure
        self._measured: dict[Choice, float] = {}

    def total(self, choice: Choice) -> Cost:
        return sum_of(options[index] for options, index in zip(self._costs, choice, strict=True))

    def kl(self, choice: Choice) -> float:
        """The measured divergence. The choice becomes a candidate for `best`."""
        if choice not in self._measured:
            kl = self._measure(choice)
            self._measured[choice] = math.inf if math.isnan(kl) else kl
        return self._measured[choice]

    def best(self, max_kl: float, max_bytes: float) -> Choice:
        """The fastest candidate within both limits, or the most faithful if only the bytes are limited."""
        lowest_kl = self._assign(math.inf, max_bytes)
        assert lowest_kl is not None, "the caller checks that the smallest options fit"
        if self.kl(lowest_kl) <= max_kl < math.inf:
            self._approach(max_kl, max_bytes, lowest_kl)
        fitting = [choice for choice in self._measured if self.total(choice).bytes <= max_bytes]
        lowest_kl = min(fitting, key=self.kl)
        if self.kl(lowest_kl) > max_kl or self.kl(lowest_kl) == math.inf:
            raise ValueError(
                f"the budget cannot be met: the lowest KL found within that size is {self.kl(lowest_kl):.4g}"
            )
        if max_kl == math.inf:
            return lowest_kl
        return min((each for each in fitting if self.kl(each) <= max_kl), key=self.total)

    def _approach(self, max_kl: float, max_bytes: float, lowest_kl: Choice) -> None:
        """Moves the limit on the estimated KL until the measured one lies just under `max_kl`."""
        price = _LEAST_GAIN * self.total(lowest_kl).seconds / max(max_kl, _TINY_KL)
        fastest = self._assign(sum(max(cost.kl for cost in each) for each in self._costs), max_bytes, price)
        below, above = _Point(self.total(lowest_kl).kl, self.kl(lowest_kl)), None
        limit, streak, aim = max(max_kl, below.limit / _AIM), 0, _AIM * max_kl
        for _ in range(_ROUNDS):
            choice = self._assign(limit, max_bytes, price) or lowest_kl
            kl = self.kl(choice)
            if kl > max_kl:
                above, streak = _Point(self.total(choice).kl, kl), min(streak, 0) - 1
            elif kl >= _NEAR_ENOUGH * max_kl or choice == fastest:
                return
            else:
                below, streak = _Point(limit, kl), max(streak, 0) + 1
            if above is None:
                limit *= aim / kl if kl > 0 else 2
                continue
            share = max(aim - below.kl, 0) / (above.kl - below.kl) if above.kl < math.inf else 0.5
            # The KL is not quite linear in the limit, so the step grows while results stay above or below.
            share = share**-streak if streak < 0 else 1 - (1 - share) ** streak
            limit = below.limit + (above.limit - below.limit) * share

    def _assign(self, max_kl: float, max_bytes: float, kl_price: float = 0) -> Choice | None:
        priced = (
            cost._replace(seconds=cost.seconds + kl_price * cost.kl) for each in self._costs for cost in each
        )
        flat = [float(value) for cost in priced for value in cost]
        with checked_natively():
            return tuple(ops.assign(flat, len(self._costs[0]), max_kl, max_bytes)) or None
