"""Finds an assignment that meets the budget when it is measured, and not only by estimate."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias

from hemibit.ops.native import ops
from hemibit.roofline.devices import checked_natively

Choice: TypeAlias = tuple[int, ...]
"""The index of an option for each layer."""

_ROUNDS: Final = 6
_MIX_SHARE: Final = 0.85
"""Of the KL budget, what a mix may spend on the sample text. Other text can have 1.4 times its KL."""
_AIM: Final = 0.98
_NEAR_ENOUGH: Final = 0.95
_LEAST_GAIN: Final = 0.01
"""Spending the whole KL budget must save this share of the time. Less is beyond the cost model's accuracy."""
_TINY_KL: Final = 1e-30


class Cost(NamedTuple):
    """Of one layer with one recipe, or of a whole choice. The KL is an estimate."""

    seconds: float
    kl: float
    bytes: float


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
        chosen = (options[index] for options, index in zip(self._costs, choice, strict=True))
        return Cost(*map(sum, zip(*chosen, strict=True)))

    def kl(self, choice: Choice) -> float:
        """The measured divergence. The choice becomes a candidate for `best`."""
        if choice not in self._measured:
            kl = self._measure(choice)
            self._measured[choice] = math.inf if math.isnan(kl) else kl
        return self._measured[choice]

    def best(self, max_kl: float, max_bytes: float) -> Choice:
        """The fastest candidate within both limits, or the most faithful if only the bytes are limited."""
        gentlest = self._assign(math.inf, max_bytes)
        assert gentlest is not None, "the caller checks that the smallest options fit"
        mix_kl = _MIX_SHARE * max_kl
        if self.kl(gentlest) <= mix_kl < math.inf:
            self._approach(mix_kl, max_bytes, gentlest)
        fitting = [choice for choice in self._measured if self.total(choice).bytes <= max_bytes]
        gentlest = min(fitting, key=self.kl)
        if self.kl(gentlest) > max_kl or self.kl(gentlest) == math.inf:
            raise ValueError(
                f"the budget cannot be met: the lowest KL found within that size is {self.kl(gentlest):.4g}"
            )
        if max_kl == math.inf:
            return gentlest
        # A single recipe may spend it all, so that a plan is never slower than one that meets the budget.
        within = (each for each in fitting if self.kl(each) <= (max_kl if len(set(each)) == 1 else mix_kl))
        return min((gentlest, *within), key=self.total)

    def _approach(self, max_kl: float, max_bytes: float, gentlest: Choice) -> None:
        """Moves the limit on the estimated KL until the measured one lies just under `max_kl`."""
        price = _LEAST_GAIN * self.total(gentlest).seconds / max(max_kl, _TINY_KL)
        boldest = self._assign(sum(max(cost.kl for cost in each) for each in self._costs), max_bytes, price)
        holds, fails = _Point(self.total(gentlest).kl, self.kl(gentlest)), None
        limit, streak, aim = max(max_kl, holds.limit / _AIM), 0, _AIM * max_kl
        for _ in range(_ROUNDS):
            choice = self._assign(limit, max_bytes, price) or gentlest
            kl = self.kl(choice)
            if kl > max_kl:
                fails, streak = _Point(self.total(choice).kl, kl), min(streak, 0) - 1
            elif kl >= _NEAR_ENOUGH * max_kl or choice == boldest:
                return
            else:
                holds, streak = _Point(limit, kl), max(streak, 0) + 1
            if fails is None:
                limit *= aim / kl if kl > 0 else 2
                continue
            share = max(aim - holds.kl, 0) / (fails.kl - holds.kl) if fails.kl < math.inf else 0.5
            # The KL is not quite linear in the limit, so each result on the same side lengthens the stride.
            share = share**-streak if streak < 0 else 1 - (1 - share) ** streak
            limit = holds.limit + (fails.limit - holds.limit) * share

    def _assign(self, max_kl: float, max_bytes: float, kl_price: float = 0) -> Choice | None:
        priced = (
            cost._replace(seconds=cost.seconds + kl_price * cost.kl) for each in self._costs for cost in each
        )
        flat = [float(value) for cost in priced for value in cost]
        with checked_natively():
            return tuple(ops.assign(flat, len(self._costs[0]), max_kl, max_bytes)) or None
