"""Showing how long work is going, on stderr: as a bar on a terminal, and as plain lines elsewhere."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Final

from rich import progress
from rich.console import Console
from rich.table import Column

from hemibit._text import Progress, Step, format_bytes, printable
from hemibit.console.output import note

_LOG_INTERVAL_S: Final = 2


def progress_lines() -> Progress:
    """A line for each step."""
    start = time.monotonic()
    return lambda step: note(f"[{time.monotonic() - start:4.0f} s] {step}")


@contextmanager
def progress_steps() -> Iterator[Progress]:
    """Yields a function to tell of each step. A terminal shows a bar, and after a `Step` the time left.

    The bar is drawn only when a step starts, because a thread that animated it would disturb the timings.
    """
    console = Console(stderr=True)
    if not console.is_interactive:
        yield progress_lines()
        return
    with progress.Progress(
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[left]}"),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=console,
        auto_refresh=False,
        transient=True,
        expand=True,
        redirect_stdout=False,
    ) as bar:
        task, start, done = bar.add_task("", total=None, left=""), time.monotonic(), 0.0

        def show(step: str) -> None:
            nonlocal start, done
            if isinstance(step, Step):
                now, left = time.monotonic(), ""
                start, done = now if step.done < done else start, step.done  # the work has another phase
                if done > 0:
                    minutes, seconds = divmod(math.ceil((now - start) * (1 - done) / done), 60)
                    left = f"{minutes}:{seconds:02} left"
                bar.update(task, total=1, completed=done, left=left)
            bar.update(task, description=printable(step), refresh=True)

        yield show


@contextmanager
def progress_bar(title: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts more bytes as done. A terminal shows a bar, and a log up to ten lines."""
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (
            progress.TextColumn(printable(title), markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
        )
        with progress.Progress(*columns, console=console, transient=True) as bar:
            yield partial(bar.advance, bar.add_task(title, total=total_bytes))
        return
    log, done, next_bytes, next_time = progress_lines(), 0, 0, time.monotonic() + _LOG_INTERVAL_S

    def advance(count: int) -> None:
        nonlocal done, next_bytes, next_time
        done += count
        if done >= next_bytes and time.monotonic() >= next_time:
            log(f"{title}: {format_bytes(done)} of {format_bytes(total_bytes)}")
            next_bytes, next_time = done + total_bytes // 10, time.monotonic() + _LOG_INTERVAL_S

    yield advance
