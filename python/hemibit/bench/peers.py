"""One peer's layer beside hemibit's, for one recipe and shape."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Final, cast

import torch
from torch import Tensor

from hemibit import sparse
from hemibit.bench.accuracy import TOLERANCE, reference_linear, relative_error
from hemibit.bench.adapters import Adapter, Peer
from hemibit.bench.layers import Case, Shape, checked_cases, linear_calls, random_layer
from hemibit.measure import timer
from hemibit.measure.timer import Call
from hemibit.nn.weight import rows_shape
from hemibit.recipes import Recipe, SparseFP8

DTYPE: Final = torch.bfloat16
# Each library rounds activations in its own way, so a peer is checked against the unrounded input, from
# which e4m3 alone strays by 2.6%.
_FP8_INPUT_TOLERANCE: Final = 0.035
_PANEL_ROWS: Final = 2048
_WARM_UP_ROWS: Final = 256
_MESSAGE_LENGTH: Final = 400


@dataclass(frozen=True)
class Row:
    """Where nothing could be timed, `note` says why and the results are None."""

    peer: str
    peer_version: str | None
    recipe: str
    n: int
    k: int
    m: int
    kernel: str | None = None
    correct: bool | None = None
    hemibit_us: float | None = None
    setting: str | None = None
    """The peer's fastest among those with a correct result, if any has one."""
    peer_correct: bool | None = None
    peer_error: float | None = None
    peer_us: float | None = None
    spread: float | None = None
    speedup: float | None = None
    between_baseline_us: float | None = None
    between_hemibit_us: float | None = None
    between_speedup: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Job:
    peer: Peer
    version: str | None
    recipe: Recipe
    shape: Shape
    tokens: Sequence[int]
    device: torch.device

    @property
    def adapter(self) -> Adapter:
        return cast(Adapter, import_module(self.peer.adapter))

    def blank_row(self, m: int, note: str) -> Row:
        return Row(self.peer.name, self.version, self.recipe.name, *self.shape, m, note=note)


@dataclass(frozen=True)
class _Setting:
    name: str
    forward: Callable[..., Tensor]
    error: float


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MESSAGE_LENGTH]


class Trial:
    """A job's steps, to be taken in order. Making it compiles whatever the peer converts weights with."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._most_copies = timer.sweep_copies(job.device)
        self._settings: dict[int, list[_Setting]] = {m: [] for m in job.tokens}
        self._failures: dict[int, list[str]] = {m: [] for m in job.tokens}
        rows = self._dense(_WARM_UP_ROWS).weight.detach()
        job.adapter.build(rows, job.recipe)
        job.adapter.rounded(rows, job.recipe)

    def load(self) -> None:
        """Makes the peer's layers, which briefly takes many times their memory."""
        job = self._job
        weight = self._dense(job.shape[0]).weight.detach()
        build = partial(job.adapter.build, weight, job.recipe)
        nbytes = math.prod(rows_shape(job.recipe, *job.shape))
        self._layers = timer.cold_copies(build(), nbytes, lambda _: build(), most=self._most_copies)
        self._x = weight.new_empty(max(job.tokens), job.shape[1]).normal_()
        panels = (job.adapter.rounded(rows, job.recipe) for rows in weight.split(_PANEL_ROWS))
        self._reference = torch.cat([reference_linear(self._x, panel) for panel in panels], dim=-1)

    def check(self) -> None:
        """Runs each setting once, which compiles it. One that raises is left out."""
        job, layer = self._job, self._layers[-1]
        # Jobs have kernels in common. Out of step, they find them in the peer's cache on disk.
        for m in random.sample(job.tokens, len(job.tokens)):
            for name, forward in job.adapter.settings(layer, job.recipe, m).items():
                try:
                    error = relative_error(forward(self._input(m), layer), self._reference[:m])
                    self._settings[m].append(_Setting(name, forward, error))
                except Exception as failure:
                    self._failures[m].append(f"{name}: {describe(failure)}")
        del self._reference

    def rows(self) -> Iterator[Row]:
        job = self._job
        cases = [case for (case,) in checked_cases(self._dense(job.shape[0]), [job.recipe], job.tokens)]
        weights = timer.cold_weights(cases[0].layer.weight, self._most_copies)
        for m, case in zip(job.tokens, cases, strict=True):
            row = job.blank_row(m, "; ".join(self._failures[m]))
            yield self._timed(row, case, linear_calls(case.x, weights)) if self._settings[m] else row

    def _timed(self, row: Row, case: Case, our_calls: Sequence[Call]) -> Row:
        tolerance = _FP8_INPUT_TOLERANCE if self._job.recipe.fp8_activations else TOLERANCE[DTYPE]
        correct = [setting for setting in self._settings[row.m] if setting.error < tolerance]
        x = self._input(row.m)
        theirs = {
            setting: [partial(setting.forward, x, layer) for layer in self._layers]
            for setting in correct or self._settings[row.m]
        }
        sides: Mapping[_Setting | None, Sequence[Call]] = {None: our_calls} | theirs
        times = timer.sweep_times(sides, x.device)
        best = min(theirs, key=lambda setting: times[setting].us)
        row = replace(
            row,
            kernel=case.layer.kernel_for(row.m),
            correct=case.correct,
            hemibit_us=times[None].us,
            setting=best.name,
            peer_correct=bool(correct),
            peer_error=best.error,
            peer_us=times[best].us,
            spread=max(times[None].spread, times[best].spread),
            speedup=times[best].us / times[None].us,
        )
        if x.is_cuda and row.m in timer.TOKENS_WITH_KERNEL_BETWEEN:
            times = timer.sweep_times(sides, x.device, kernel_between=True)
            peer, ours = min(times[setting].us for setting in theirs), times[None].us
            row = replace(row, between_baseline_us=peer, between_hemibit_us=ours, between_speedup=peer / ours)
        return row

    def _input(self, m: int) -> Tensor:
        return self._x[:m].clone()  # torch.compile would also guard on the tensor behind a view

    def _dense(self, n: int) -> torch.nn.Linear:
        layer = random_layer(n, self._job.shape[1], DTYPE, self._job.device)
        if isinstance(self._job.recipe, SparseFP8):
            layer.weight.copy_(sparse.prune(layer.weight))
        return layer
