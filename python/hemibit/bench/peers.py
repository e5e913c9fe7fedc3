"""The `peers` suite: whole layers beside other libraries' layers of the same number formats.

A peer may crash, hang or spoil its CUDA context, so each layer runs in a process of its own. Compiling takes
far longer than running, so a group of processes compiles at once. Then each is timed while the others wait.
"""

import itertools
import math
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Final, cast

import torch
from torch import Tensor

from hemibit import sparse
from hemibit.bench import columns
from hemibit.bench.accuracy import TOLERANCE, reference_linear, relative_error
from hemibit.bench.adapters import PEERS, Adapter, Peer
from hemibit.bench.driver import Rows, Suite, many, one, optional
from hemibit.bench.layers import (
    LLAMA_70B,
    Case,
    Shape,
    checked_cases,
    linear_calls,
    random_layer,
    recipes_option,
    require_room,
    shapes_option,
    tokens_option,
)
from hemibit.bench.workers import started
from hemibit.console.options import as_count, one_of, whole_number
from hemibit.console.output import Column, figure, percent, print_table, print_text, ratio, verdict
from hemibit.measure import timer
from hemibit.measure.machine import free_memory, select_device
from hemibit.measure.timer import Call
from hemibit.nn.weight import rows_shape
from hemibit.recipes import Recipe, SparseFP8

DTYPE: Final = torch.bfloat16
# Each library rounds activations in its own way, so a peer is checked against the unrounded input, from
# which e4m3 alone strays by 2.6%.
_FP8_INPUT_TOLERANCE: Final = 0.035
_CHUNK_ROWS: Final = 2048
_WARM_UP_ROWS: Final = 256
_MESSAGE_LENGTH: Final = 400
_PROCESS_BYTES: Final = 3 << 30
_PROCESSES_PER_CORE: Final = 2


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
    """The peer's fastest setting with a correct result, or its fastest of all if none is correct."""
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


class Peers(Suite[Row]):
    """Time layers beside those of Humming and torchao, where they are installed."""

    example = "--peers humming --recipes fp6"
    peers = many(one_of(PEERS), ",".join(PEERS), "The other libraries.")
    recipes = recipes_option("fp6,e2m1,fp8-a16,fp8,fp8-fast,fp6-a8-fast,fp8-sparse-fast")
    shapes = shapes_option(LLAMA_70B, "8192x8192")
    tokens = tokens_option("1,16,64,128,256,1024", "1,16")
    processes = optional(as_count, "Layers compiled at once. Default: two a core, memory allowing.")
    timeout = one(whole_number(1, 86400), "600", "Give a layer up if a step takes longer.", metavar="SECONDS")

    def run(self) -> Rows[Row]:
        most = min(_PROCESSES_PER_CORE * (os.cpu_count() or 1), free_memory(self.device) // _PROCESS_BYTES)
        processes = self.processes or max(1, most)
        for shape in self.shapes:
            require_room(shape, max(self.tokens), 2, self.device)
        for peer in (PEERS[name] for name in self.peers):
            installed, jobs = _version(peer), []
            for recipe, shape in itertools.product(self.recipes, self.shapes):
                job = Job(peer, installed, recipe, shape, self.tokens, self.device)
                if why_not := _obstacle(job):
                    yield from (job.blank_row(m, why_not) for m in self.tokens)
                else:
                    jobs.append(job)
            for first in range(0, len(jobs), processes):
                yield from self._run_group(jobs[first : first + processes])

    def _run_group(self, jobs: Sequence[Job]) -> Iterator[Row]:
        """Leads the processes through the steps of `_serve`."""
        self.progress(f"Starting {jobs[0].peer.name} for {len(jobs)} layers")
        with started([partial(_serve, job) for job in jobs], self.timeout) as workers:
            for worker in workers:
                worker.receive()
                worker.proceed()
                worker.receive()
            self.progress("Compiling and checking them")
            for worker in workers:
                worker.receive()
            for job, worker in zip(jobs, workers, strict=True):
                self.progress(f"Timing {job.recipe.name}, {job.shape[0]}x{job.shape[1]}")
                worker.proceed()
                # All rows are received first, so that saving them does not disturb the timing.
                yield from [worker.receive() or job.blank_row(m, worker.failure) for m in job.tokens]

    def worth_saving(self, rows: Sequence[Row]) -> bool:
        return any(row.speedup is not None for row in rows)

    def print(self, rows: Sequence[Row]) -> None:
        for peer, own in columns.grouped(rows, lambda row: row.peer).items():
            if timed := [row for row in own if row.speedup is not None]:
                print_table(f"{peer} {timed[0].peer_version or ''}", _CASE + _TIMES, timed)
                columns.print_kernel_between(_CASE, "peer", timed)
            print_text()
            _print_summary(peer, own)
        if any(row.speedup is not None for row in rows):
            columns.print_legend(
                "The layers are in bf16. ok: the peer's result, then hemibit's. setting: the peer's fastest. "
                "The summaries leave wrong results out."
            )


@dataclass(frozen=True)
class _Setting:
    name: str
    forward: Callable[..., Tensor]
    error: float


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_MESSAGE_LENGTH]


class Trial:
    """A job's steps: `load`, `check` and `rows`, in that order. The constructor warms up the conversion."""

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
        chunks = (job.adapter.rounded(rows, job.recipe) for rows in weight.split(_CHUNK_ROWS))
        self._reference = torch.cat([reference_linear(self._x, chunk) for chunk in chunks], dim=-1)

    def check(self) -> None:
        """Runs each setting once, which compiles it. One that raises is left out."""
        job, layer = self._job, self._layers[-1]
        # Jobs share kernels. In a random order, one job compiles each and the others find it in the cache.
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
        variants: Mapping[_Setting | None, Sequence[Call]] = {None: our_calls} | theirs
        times = timer.sweep_times(variants, x.device)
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
            times = timer.sweep_times(variants, x.device, kernel_between=True)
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


@torch.no_grad()
def _serve(job: Job, connection: Connection) -> None:
    """Runs in the worker. It sends None after each step and then the rows, or the text of a failure."""

    def step_done() -> None:
        torch.cuda.empty_cache()
        connection.send(None)

    os.dup2(2, 1)  # what a peer prints is no part of the results
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            select_device(str(job.device))
            trial = Trial(job)
            step_done()
            connection.recv()  # workers load one at a time, to limit the peak memory
            trial.load()
            step_done()
            trial.check()
            step_done()
            connection.recv()
            for row in trial.rows():
                connection.send(row)
            del trial
            torch.cuda.empty_cache()
        except Exception as error:
            connection.send(describe(error))
        connection.recv()  # destroying the CUDA context now would disturb the next worker's timing


def _version(peer: Peer) -> str | None:
    try:
        return version(peer.distribution)
    except PackageNotFoundError:
        return None


def _obstacle(job: Job) -> str | None:
    if find_spec(job.peer.name) is None:
        return f"it is not installed; pip install {job.peer.distribution}"
    return job.adapter.obstacle(job.recipe, job.device)


def _print_summary(peer: str, rows: Sequence[Row]) -> None:
    speedups: dict[str, list[float]] = defaultdict(list)
    notes: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if row.speedup is not None and row.correct and row.peer_correct:
            speedups[row.recipe].append(row.speedup)
        if row.note:
            notes[row.note].append(row.recipe)
    for recipe, each in speedups.items():
        print_text(
            f"{recipe} is {ratio(min(each))} to {ratio(max(each))} as fast as {peer}, and slower at "
            f"{sum(speedup < 1 for speedup in each)} of {len(each)} points."
        )
    for note, recipes in notes.items():
        print_text(f"Left out for {peer} ({', '.join(dict.fromkeys(recipes))}): {note}")


_CASE: list[Column[Row]] = [columns.RECIPE, columns.SHAPE, columns.M]
_TIMES: list[Column[Row]] = [
    Column("peer", lambda row: figure(row.peer_us)),
    columns.HEMIBIT,
    Column("spread", lambda row: percent(row.spread)),
    columns.SPEEDUP,
    Column("ok", lambda row: f"{verdict(bool(row.peer_correct))}, {verdict(bool(row.correct))}", words=True),
    Column("setting", lambda row: row.setting or "", words=True),
]
