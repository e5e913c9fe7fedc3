"""Runs a model on several batches at once, and stops them all before each layer.

Each batch runs the model's own `forward` in a thread of its own, and only one thread runs at a time. So one
pass shows each layer all of its inputs together, for any nn.Module, and nothing is known of its structure.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Stop(NamedTuple):
    """A layer, and the input of each batch that has come to it, by the batch's index."""

    name: str
    inputs: dict[int, Tensor]


class _Ended(BaseException):
    """Unwinds a batch's pass. A model's own `except Exception` does not catch it."""


class _Pass(threading.Thread):
    def __init__(self, call: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.waiting: tuple[str, Tensor] | None = None
        self.seen: set[str] = set()
        self._call = call
        self._cuda_stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._must_end = False
        self._failure: BaseException | None = None

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad(), ExitStack() as stack:
                if self._cuda_stream is not None:
                    stack.enter_context(torch.cuda.stream(self._cuda_stream))
                self._call()
        except _Ended:
            pass
        except BaseException as error:
            self._failure = error
        self._has_stopped.release()

    def advance(self) -> None:
        """Lets the batch run to its next stop, or to its end."""
        self.waiting = None
        self._may_run.release()
        self._has_stopped.acquire()
        if self._failure is not None:
            raise self._failure

    def stop_at(self, name: str, x: Tensor) -> None:
        self.waiting = name, x
        self._has_stopped.release()
        self._wait()

    def end(self) -> None:
        self._must_end = True
        self._may_run.release()
        self.join()

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._must_end:
            raise _Ended


class Lockstep:
    """`layers` are in the model's order. A batch that reaches `last` after all of them ends there."""

    def __init__(self, layers: Mapping[str, nn.Module], last: nn.Module | None) -> None:
        self._layers, self._last = layers, last
        self._done: set[str] = set()
        self.repeated: set[str] = set()
        """The layers that ran more than once in a pass, of whose inputs only the first were shown."""

    @contextmanager
    def running(self, calls: Sequence[Callable[[], object]]) -> Iterator[Iterator[Stop]]:
        with ExitStack() as stack:
            for name, layer in self._layers.items():
                stack.enter_context(
                    layer.register_forward_pre_hook(partial(self._before, name), with_kwargs=True)
                )
            if self._last is not None:
                stack.enter_context(self._last.register_forward_pre_hook(self._before_last))
            passes = [_Pass(call) for call in calls]
            for each in passes:
                each.start()
                stack.callback(each.end)
            yield self._stops(passes)

    def _stops(self, passes: Sequence[_Pass]) -> Iterator[Stop]:
        place = {name: index for index, name in enumerate(self._layers)}
        for each in passes:
            each.advance()
        while waiting := {index: each.waiting for index, each in enumerate(passes) if each.waiting}:
            # Batches part ways where they are routed to different experts.
            name = min((name for name, _ in waiting.values()), key=place.__getitem__)
            stop = Stop(name, {index: x for index, (at, x) in waiting.items() if at == name})
            del waiting
            yield stop
            self._done.add(name)
            for index in list(stop.inputs):
                del stop.inputs[index]
                passes[index].advance()

    def _before(self, name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not isinstance(own := threading.current_thread(), _Pass):
            return
        if name in own.seen:
            self.repeated.add(name)
        own.seen.add(name)
        if name not in self._done:
            own.stop_at(name, (*args, *kwargs.values())[0])

    def _before_last(self, *_: object) -> None:
        if isinstance(threading.current_thread(), _Pass) and len(self._done) == len(self._layers):
            raise _Ended
