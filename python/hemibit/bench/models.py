"""The `models` suite: real models' layers at awkward numbers of tokens, and where their speed falls short.

It looks for cliffs, where more tokens cost less than fewer, and for large layers that are much slower than
dense ones. Among thousands of points noise alone would make some of each, so a suspect is captured and timed
again, in turn with the point that it is compared with, and counts only if it fails both times.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple, TypeAlias

import torch
import typer
from torch import Tensor, nn

from hemibit._text import Step
from hemibit.bench import columns
from hemibit.bench.driver import Rows, Suite, many
from hemibit.bench.layers import (
    Case,
    Shape,
    checked_cases,
    linear_calls,
    profile_layer,
    random_layer,
    recipes_option,
    require_room,
    shapes_option,
    tokens_option,
)
from hemibit.console.options import as_count, one_of
from hemibit.console.output import Column, figure, percent, print_table, print_text, ratio
from hemibit.measure import shapes, timer
from hemibit.measure.machine import DTYPE_NAMES, with_shares
from hemibit.measure.timer import Call, Timing
from hemibit.nn.weight import QuantizedWeight
from hemibit.recipes import Recipe

CLIFF_SAVING: Final = 0.05
"""It is a cliff if a call with more tokens takes less time by over this share."""
LEAST_SPEEDUP: Final = 0.8
"""A layer of at least LARGE_WEIGHTS weights is too slow if its speed-up is below this."""
LARGE_WEIGHTS: Final = 16_000_000

MODELS: Final = (*shapes.SHAPES, "gpt2")
_DEFAULT_MODELS: Final = {"cuda": ("llama-3-8b", "qwen2.5-7b", "gpt2"), "cpu": ("gpt2",)}
_DEFAULT_WAYS: Final = {"cuda": (1, 2, 4, 8), "cpu": (1,)}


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
    """hemibit's second time, if this point was a suspect or was compared with one."""
    second_speedup: float | None
    """None unless the first speed-up was too low."""
    too_slow: bool
    cliff_m: int | None
    """If a call with more tokens is faster than this one, the number of tokens of the fastest."""
    cliff_saving: float | None
    """The share of the time that such a call saves. It is the smaller of the two timings' figures."""


class Point(NamedTuple):
    recipe: Recipe | None
    """None for the dense layer."""
    m: int

    @property
    def dense(self) -> "Point":
        return Point(None, self.m)


Times: TypeAlias = Mapping[Point, Timing]


class Models(Suite[Row]):
    """Sweep real models' layers and their shards for cliffs and slow points."""

    example = "--models gpt2 --ways 1,2"
    recipes = recipes_option("fp6,fp8,fp6-a8,fp8-sparse,fp8-sparse-fast")
    models = many(
        one_of(MODELS),
        None,
        f"Of {', '.join(MODELS)}. Default: llama-3-8b,qwen2.5-7b,gpt2 on a GPU, gpt2 on a CPU.",
    )
    ways = many(as_count, None, "Tensor-parallel ranks. Default: 1,2,4,8 on a GPU, 1 on a CPU.")
    shapes = shapes_option(None, None, "Output by input features, instead of models.")
    tokens = tokens_option("3,8,16,17,32,33,64,65,100,128,200,256,1000,1024", "3,8,16,17,32,33")

    def check(self) -> None:
        if self.shapes and (self.models or self.ways):
            raise typer.BadParameter("it replaces --models and --ways; give it alone", param_hint="--shapes")
        models = self.models or _DEFAULT_MODELS[self.device.type]
        ways = self.ways or _DEFAULT_WAYS[self.device.type]
        self._layers = dict.fromkeys(self.shapes, "") or layer_shapes(models, ways)
        self._dtype = shapes.default_dtype(self.device)

    @torch.no_grad()
    def run(self) -> Rows[Row]:
        for shape in self._layers:  # the graphs of all numbers of tokens are alive at once
            require_room(shape, sum(self.tokens), len(self.recipes), self.device)
        for done, ((n, k), layers) in with_shares(self._layers.items()):
            self.progress(Step(f"Timing layers of {n}x{k}", done))
            yield from _sweep(
                random_layer(n, k, self._dtype, self.device), layers, self.recipes, sorted(self.tokens)
            )

    def profile(self) -> str:
        return profile_layer(
            self.recipes[0], next(iter(self._layers)), self.tokens[0], self._dtype, self.device
        )

    def print(self, rows: Sequence[Row]) -> None:
        _print_findings(rows)


def layer_shapes(models: Sequence[str], ways: Sequence[int]) -> dict[Shape, str]:
    """Each distinct shape and the layers that have it, such as "gpt2 up/4" for a 4-way shard."""
    names: dict[Shape, list[str]] = defaultdict(list)
    for model in models:
        for (name, (n, k)), ranks in itertools.product(_block(model).items(), ways):
            # This is the first rank's shard, which is the largest where the split is uneven.
            shard = (n, -(-k // ranks)) if name in ("o", "down") else (-(-n // ranks), k)
            names[shard].append(f"{model} {name}" + (f"/{ranks}" if ranks > 1 else ""))
    return {shape: ", ".join(each) for shape, each in names.items()}


def _block(model: str) -> dict[str, Shape]:
    """A transformer block's layers. v is left out because it has the shape of k, and gate that of up."""
    if model == "gpt2":
        return {"qkv": (2304, 768), "up": (3072, 768), "o": (768, 768), "down": (768, 3072)}
    fields = shapes.shape_fields(model)
    size, inner = fields["hidden_size"], fields["intermediate_size"]
    keys = size // fields["num_attention_heads"] * fields["num_key_value_heads"]
    return {
        "q": (size, size),
        "k": (keys, size),
        "up": (inner, size),
        "o": (size, size),
        "down": (size, inner),
    }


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
    """The points of the same recipe that have more tokens and yet are clearly faster."""
    larger = (other for other in among if other.recipe == point.recipe and other.m > point.m)
    return [other for other in larger if _saving(point, other, times) > CLIFF_SAVING]


def _saving(point: Point, other: Point, times: Times) -> float:
    return (times[point].us - times[other].us) / times[point].us


def _speedup(point: Point, times: Times) -> float:
    return times[point.dense].us / times[point].us


def _print_findings(rows: Sequence[Row]) -> None:
    for group in columns.grouped(rows, lambda row: row.recipe).values():
        _print_speedups(group)
    if cliffs := [row for row in rows if row.cliff_m is not None]:
        _print_cliffs(cliffs, rows)
    if slow := [row for row in rows if row.too_slow]:
        print_table("Slow points", _POINT + _SLOW, slow)
    if wrong := [row for row in rows if not row.correct]:
        print_table("WRONG results", [*_POINT, Column("error", lambda row: figure(row.error))], wrong)

    large = [row for row in rows if row.n * row.k >= LARGE_WEIGHTS]
    print_text()
    print_text(
        f"Cliffs, where more tokens cost over {CLIFF_SAVING:.0%} less: {len(cliffs)} of {len(rows)} points."
    )
    print_text(
        f"Slow points, under {LEAST_SPEEDUP}x of dense {rows[0].dtype} on a layer of at least "
        f"{LARGE_WEIGHTS // 10**6}M weights: {len(slow)} of {len(large)}."
    )
    if lowest := min(large, key=lambda row: row.speedup, default=None):
        where = f"{lowest.recipe}, {lowest.n}x{lowest.k}, M = {lowest.m}"
        print_text(f"The lowest speed-up on such a layer is {ratio(lowest.speedup)}: {where}.")
    retimed = sum(row.second_us is not None for row in rows)
    print_text(f"A point counts if it fails in two timings; {retimed} were timed again.")


def _print_speedups(rows: Sequence[Row]) -> None:
    """One recipe's rows: a line for each shape, and a column for each number of tokens."""
    lines: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in rows:
        lines[f"{row.n}x{row.k}"][row.m] = row

    def speedup(m: int, shape: str) -> str:
        return f"{lines[shape][m].speedup:.2f}"

    table: list[Column[str]] = [
        Column("shape", str),
        *(Column(str(m), partial(speedup, m)) for m in sorted({row.m for row in rows})),
        Column("layers", lambda shape: lines[shape][rows[0].m].layers, words=True),
    ]
    print_table(f"{rows[0].recipe}: speed-up over dense {rows[0].dtype}, by tokens", table, lines)


def _print_cliffs(cliffs: Sequence[Row], rows: Sequence[Row]) -> None:
    by_point: dict[object, Row] = {(row.recipe, row.n, row.k, row.m): row for row in rows}

    def cheaper(row: Row) -> Row:
        return by_point[row.recipe, row.n, row.k, row.cliff_m]

    table: list[Column[Row]] = [
        *_POINT,
        Column("more", lambda row: str(row.cliff_m)),
        Column("us", lambda row: figure(cheaper(row).hemibit_us)),
        Column("kernel", lambda row: cheaper(row).kernel, words=True),
        Column("saving", lambda row: percent(row.cliff_saving, 1)),
    ]
    print_table("Cliffs", table, cliffs)


_POINT: list[Column[Row]] = [
    columns.RECIPE,
    columns.SHAPE,
    columns.M,
    Column("us", lambda row: figure(row.hemibit_us)),
    columns.KERNEL,
]
_SLOW: list[Column[Row]] = [
    Column("dense", lambda row: figure(row.baseline_us)),
    columns.SPEEDUP,
    Column("again", lambda row: ratio(row.second_speedup)),
]
