"""Processes that work in steps, and whose crash or timeout costs only their own results."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, Final

_EXIT_S: Final = 10


class Worker:
    """Runs `serve` in a process. A message that is text reports a failure, after which this does nothing."""

    def __init__(self, serve: Callable[[Connection], None], timeout_s: float) -> None:
        self.failure, self._timeout_s = "", timeout_s
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end,))
        self.process.start()
        far_end.close()
        self._deadline = time.monotonic() + timeout_s

    def proceed(self) -> None:
        self._deadline = time.monotonic() + self._timeout_s
        with suppress(OSError):  # `receive` finds out why
            self.connection.send(None)

    def receive(self) -> Any:
        if self.failure:
            return None
        message: object = f"it took over {self._timeout_s:g} s"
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


@contextmanager
def started(servers: Sequence[Callable[[Connection], None]], timeout_s: float) -> Iterator[list[Worker]]:
    """A worker for each function. They get time to end after the block, but are killed after an error."""
    workers: list[Worker] = []
    try:
        workers.extend(Worker(serve, timeout_s) for serve in servers)
        yield workers
        for worker in workers:
            worker.connection.close()
        for worker in workers:
            worker.process.join(_EXIT_S)
    finally:
        for worker in workers:
            worker.stop()
