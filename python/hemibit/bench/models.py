"""The `models` suite: real models' layers at awkward numbers of tokens, and where their speed falls short.

It looks for cliffs, where more tokens cost less than fewer, and for large layers that are much slower than
dense ones. Among thousands of points noise alone would make some of each, so a suspect is captured and timed
again, in turn with the point that it is compared with, and counts only if it fails both times.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from hemibit.bench.layers import Case, Shape, checked_cases, linear_calls, random_layer, require_room
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, Progress
from hemibit.measure.timer import Call, Timing
from hemibit.nn.weight import QuantizedWeight
from hemibit.recipes import Recipe

CLIFF_SAVING: Final = 0.05
"""More tokens should never cost less by over this share."""
LEAST_SPEEDUP: Final = 0.8
"""Asked of layers that have at least LARGE_WEIGHTS."""
LARGE_WEIGHTS: Final = 16_000_000

# The defaults, by device type.
MODELS: Final = {"cuda": ("llama-3-8b", "qwen2.5-7b", "gpt2"), "cpu": ("gpt2",)}
WAYS: Final = {"cuda": (1, 2, 4, 8), "cpu": (1,)}
TOKENS: Final = {
    "cuda": (3, 8, 16, 17, 32, 33, 64, 65, 100, 128, 200, 256, 1000, 1024),
    "cpu": (3, 8, 16, 17, 32, 33),
}


@dataclass(frozen=True)
class Row:
    recipe: str
    dtype: str
    layers: str
    n: int
    k: int
    m: int
    kernel: str
    correct: bool
    error: float
    baseline_us: float
    baseline_spread: float
    hemibit_us: float
    hemibit_spread: float
    speedup: float
    second_us: float | None
    """hemibit's time again, if this point was a suspect or was compared with one."""
    second_speedup: float | None
    """Only if the first was too low."""
    too_slow: bool
    cliff_m: int | None
    """If this is the top of a cliff, the larger number of tokens that saves most."""
    cliff_saving: float | None
    """The share of the time that it saves, in the timing that shows less."""


class Point(NamedTuple):
    recipe: Recipe | None
    """None for the dense layer."""
    m: int

    @property
    def dense(self) -> "Point":
        return Point(None, self.m)


Times: TypeAlias = Mapping[Point, Timing]


@torch.no_grad()
def run(
    recipes: Sequence[Recipe],
    shapes: Mapping[Shape, str],
    tokens: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
) -> list[Row]:
    """Checks and times every combination. `shapes` says which layers have each."""
    for shape in shapes:
        require_room(shape, sum(tokens), len(recipes), device)  # every M's graph is alive at once
    rows: list[Row] = []
    for index, ((n, k), layers) in enumerate(shapes.items(), 1):
        progress(f"Timing layers of {n}x{k}, shape {index} of {len(shapes)}")
        rows += _sweep(random_layer(n, k, dtype, device), layers, recipes, sorted(tokens))
    return rows


def _sweep(dense: nn.Linear, layers: str, recipes: Sequence[Recipe], tokens: Sequence[int]) -> Iterator[Row]:
    table = checked_cases(dense, recipes, tokens)
    cases = {Point(case.layer.recipe, len(case.x)): case for each in table for case in each}
    calls = _calls(dense.weight.detach(), table)
    n, k = dense.weight.shape

    first = timer.sweep_times(calls, dense.weight.device)
    cheaper = {point: _cheaper(point, first, cases) for point in cases}
    slow = {point for point in cases if n * k >= LARGE_WEIGHTS and _speedup(point, first) < LEAST_SPEEDUP}
    again = slow.union(
        (point.dense for point in slow), *([point, *others] for point, others in cheaper.items() if others)
    )
    second = timer.sweep_times(
        {point: calls[point] for point in calls if point in again}, dense.weight.device
    )

    for point, case in cases.items():
        savings = {
            other.m: min(_saving(point, other, first), _saving(point, other, second))
            for other in _cheaper(point, second, cheaper[point])
        }
        second_speedup = _speedup(point, second) if point in slow else None
        yield Row(
            recipe=case.layer.recipe.name,
            dtype=DTYPE_NAMES[case.x.dtype],
            layers=layers,
            n=n,
            k=k,
            m=point.m,
            kernel=case.layer.kernel_for(point.m),
            correct=case.correct,
            error=case.error,
            baseline_us=first[point.dense].us,
            baseline_spread=first[point.dense].spread,
            hemibit_us=first[point].us,
            hemibit_spread=first[point].spread,
            speedup=_speedup(point, first),
            second_us=second[point].us if point in second else None,
            second_speedup=second_speedup,
            too_slow=second_speedup is not None and second_speedup < LEAST_SPEEDUP,
            cliff_m=max(savings, key=savings.__getitem__, default=None),
            cliff_saving=max(savings.values(), default=None),
        )


def _calls(dense: Tensor, table: Sequence[Sequence[Case]]) -> dict[Point, list[Call]]:
    """Every number of tokens shares one set of copies of each weight."""
    most = timer.sweep_copies(dense.device)
    weights: dict[Recipe | None, Sequence[Tensor | QuantizedWeight]] = {
        None: timer.cold_copies(dense, dense.nbytes, Tensor.clone, most=most)
    }
    for case in table[0]:
        weights[case.layer.recipe] = timer.cold_weights(case.layer.weight, most)
    return {
        Point(recipe, len(x)): linear_calls(x, copies)
        for x in (cases[0].x for cases in table)
        for recipe, copies in weights.items()
    }


def _cheaper(point: Point, times: Times, among: Collection[Point]) -> list[Point]:
    """The points that make this one the top of a cliff."""
    larger = (other for other in among if other.recipe == point.recipe and other.m > point.m)
    return [other for other in larger if _saving(point, other, times) > CLIFF_SAVING]


def _saving(point: Point, other: Point, times: Times) -> float:
    return (times[point].us - times[other].us) / times[point].us


def _speedup(point: Point, times: Times) -> float:
    return times[point.dense].us / times[point].us
