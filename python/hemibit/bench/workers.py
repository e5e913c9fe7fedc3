"""Runs each trial in a process of its own.

A peer may crash, hang or spoil its CUDA context, and it spends far longer compiling than running. So a group
of processes compiles at once; then each is timed in turn, while the others wait.
"""

import multiprocessing
import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Final

import torch

from hemibit.bench.adapters import Peer
from hemibit.bench.layers import Shape, require_room
from hemibit.bench.peers import Job, Row, Trial, describe
from hemibit.measure.machine import Progress, free_memory, select_device
from hemibit.recipes import Recipe

# The defaults, by device type.
TOKENS: Final = {"cuda": (1, 16, 64, 128, 256, 1024), "cpu": (1, 16)}
RECIPES: Final = "fp6,e2m1,fp8-a16,fp8,fp8-fast,fp6-a8-fast,fp8-sparse-fast"

_PROCESS_BYTES: Final = 3 << 30
_PROCESSES_PER_CORE: Final = 2
_EXIT_S: Final = 10


def default_processes(device: torch.device) -> int:
    return max(1, min(_PROCESSES_PER_CORE * (os.cpu_count() or 1), free_memory(device) // _PROCESS_BYTES))


def run(
    peers: Sequence[Peer],
    recipes: Sequence[Recipe],
    shapes: Sequence[Shape],
    tokens: Sequence[int],
    device: torch.device,
    *,
    processes: int,
    timeout_s: float,
    progress: Progress,
) -> Generator[list[Row], None, None]:
    """The rows of each peer, recipe and shape, as soon as they are known."""
    for shape in shapes:
        require_room(shape, max(tokens), 2, device)
    for peer in peers:
        installed, jobs = _version(peer), []
        for job in (Job(peer, installed, r, shape, tokens, device) for r in recipes for shape in shapes):
            if why_not := _obstacle(job):
                yield [job.blank_row(m, why_not) for m in tokens]
            else:
                jobs.append(job)
        for first in range(0, len(jobs), processes):
            yield from _run_group(jobs[first : first + processes], timeout_s, progress)


def _version(peer: Peer) -> str | None:
    try:
        return version(peer.distribution)
    except PackageNotFoundError:
        return None


def _obstacle(job: Job) -> str | None:
    if find_spec(job.peer.name) is None:
        return f"it is not installed; pip install {job.peer.distribution}"
    return job.adapter.obstacle(job.recipe, job.device)


def _run_group(jobs: Sequence[Job], timeout_s: float, progress: Progress) -> Iterator[list[Row]]:
    workers: list[_Worker] = []
    try:
        progress(f"Starting {jobs[0].peer.name} for {len(jobs)} layers")
        workers.extend(_Worker(job, timeout_s) for job in jobs)
        for worker in workers:
            worker.receive()
            worker.proceed()
            worker.receive()
        progress("Compiling and checking them")
        for worker in workers:
            worker.receive()
        for worker in workers:
            job = worker.job
            progress(f"Timing {job.recipe.name}, {job.shape[0]}x{job.shape[1]}")
            worker.proceed()
            yield [worker.receive() or job.blank_row(m, worker.failure) for m in job.tokens]
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            worker.process.join(_EXIT_S)
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    """The near end of `_serve`. After a failure it does nothing."""

    def __init__(self, job: Job, timeout_s: float) -> None:
        self.job, self.failure, self._timeout_s = job, "", timeout_s
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, far_end))
        self.process.start()
        far_end.close()
        self._deadline = time.monotonic() + timeout_s

    def proceed(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s
        with suppress(OSError):  # `receive` finds out why
            self.connection.send(None)

    def receive(self) -> Row | None:
        if self.failure:
            return None
        message: Row | str | None = f"it took over {self._timeout_s:g} s"
        try:
            if self.connection.poll(max(0, self._deadline - time.monotonic())):
                message = self.connection.recv()
        except (EOFError, OSError):
            self.process.join(_EXIT_S)
            message = f"its process ended with status {self.process.exitcode}"
        if not isinstance(message, str):
            return message
        self.failure = message
        self.stop()
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


@torch.no_grad()
def _serve(job: Job, connection: Connection) -> None:
    """Sends None after each step, then the rows; or else the text of a failure."""

    def step_done() -> None:
        torch.cuda.empty_cache()
        connection.send(None)

    os.dup2(2, 1)  # what a peer prints is no part of the results
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            select_device(str(job.device))
            trial = Trial(job)
            step_done()
            connection.recv()  # one loads at a time, for memory's sake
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
        connection.recv()  # taking a context down would disturb the next timing
