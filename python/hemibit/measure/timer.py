"""The timer of every benchmark.

A variant is one of the implementations that a case compares, such as hemibit's or cuBLAS's. A ratio is only
ever taken between two times from the same function here.
"""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Final, TypeAlias, TypeVar

import torch
from torch import Tensor

from hemibit.measure.machine import synchronize
from hemibit.nn.weight import QuantizedWeight

Call: TypeAlias = Callable[[], object]
Key = TypeVar("Key")
Operand = TypeVar("Operand")

COLD_BYTES: Final = 256 << 20
"""Several times the size of any GPU's L2 cache."""
MAX_COPIES: Final = 2048
"""Bounds the length of a graph. Operands under 128 KiB therefore total less than COLD_BYTES."""
TOKENS_WITH_KERNEL_BETWEEN: Final = (1, 16)
"""These GEMMs are so short that overlap through dependent launch improves their times; see `graph_time`."""

# A replay sometimes carries a fixed cost of tens of microseconds, which a long graph dilutes.
_GRAPH_CALLS: Final = 48
_SLOW_GRAPH_CALLS: Final = 12
_SLOW_CALL_US: Final = 250
_SWEEP_COPIES: Final = 96
_REPLAYS: Final = 7
_PAUSE_S: Final = 0.003  # keeps the card from its power limit, where the clocks drop
_EAGER_CALLS: Final = 200
_EAGER_ROUNDS: Final = 3
_CPU_ROUNDS: Final = 9
_CPU_CALLS: Final = 100
_CPU_SAMPLE_US: Final = 5000
_IDLE_SHARE_OF_FREE_MEMORY: Final = 1 / 16


@dataclass(frozen=True)
class Timing:
    us: float
    """The median time of one call, in microseconds."""
    spread: float
    """The slowest sample minus the fastest, as a share of the median."""

    @classmethod
    def of(cls, samples_us: Sequence[float]) -> "Timing":
        median = statistics.median(samples_us)
        return cls(median, (max(samples_us) - min(samples_us)) / median)


@dataclass(frozen=True)
class Method:
    """The timer with the settings that FBGEMM's benchmarks have, for calls that may be very short."""

    iters: int | None = None
    """Calls in a sample. By default `graph_length` on a GPU, and on a CPU up to 100, to fill 5 ms."""
    warmup_runs: int = 2
    cold_bytes: int = COLD_BYTES
    """The total size of an operand's copies. With 0 there is one copy, which stays in cache if it fits."""

    def times(self, variants: Mapping[Key, Sequence[Call]], device: torch.device) -> dict[Key, Timing]:
        """The time of one call of each variant, whose calls are made in rotation."""
        rotating = {key: partial(_call_next, itertools.cycle(calls)) for key, calls in variants.items()}
        for call in rotating.values():
            for _ in range(self.warmup_runs):
                call()
        if device.type == "cuda":
            return {key: graph_time(calls, least_calls=self.iters) for key, calls in variants.items()}
        count = self.iters
        if count is None:
            slowest = max(elapsed_us(call, device) for call in rotating.values())
            count = min(math.ceil(_CPU_SAMPLE_US / slowest), _CPU_CALLS)
        return _in_turn(rotating, device, count, _CPU_ROUNDS)

    def times_of(
        self, variants: Mapping[Key, tuple[Callable[[Tensor], object], Tensor]]
    ) -> dict[Key, Timing]:
        """The same for variants that are a function and its operand, of which a GPU gets cold copies."""
        if all(x.is_cpu for _, x in variants.values()):
            return self.times({key: [partial(f, x)] for key, (f, x) in variants.items()}, torch.device("cpu"))
        times: dict[Key, Timing] = {}
        for key, (function, x) in variants.items():  # one at a time, so that only its copies take memory
            copies = cold_copies(x, x.nbytes, Tensor.clone, self.cold_bytes)
            times |= self.times({key: [partial(function, copy) for copy in copies]}, x.device)
        return times


def cold_bytes(device: torch.device) -> int:
    """The memory to allow for one operand's copies. Only a GPU's timer uses them."""
    return COLD_BYTES if device.type == "cuda" else 0


def sweep_copies(device: torch.device) -> int:
    """The most copies of an operand that `sweep_times` needs."""
    return _SWEEP_COPIES if device.type == "cuda" else 1


def cold_copies(
    operand: Operand,
    nbytes: int,
    clone: Callable[[Operand], Operand],
    total: int = COLD_BYTES,
    most: int = MAX_COPIES,
) -> list[Operand]:
    """The operand and enough clones that, used in turn, each has left L2 before it is used again."""
    count = min(math.ceil(total / nbytes), most)
    return [operand, *(clone(operand) for _ in range(count - 1))]


def cold_weights(weight: QuantizedWeight, most: int = MAX_COPIES) -> list[QuantizedWeight]:
    return cold_copies(weight, weight.nbytes, QuantizedWeight.copy, most=most)


def graph_length(copies: int, call_us: float, least_calls: int | None = None) -> int:
    """The number of calls to capture. It is a multiple of `copies`, so that every replay starts cold."""
    least = least_calls or (_SLOW_GRAPH_CALLS if call_us > _SLOW_CALL_US else _GRAPH_CALLS)
    return math.ceil(least / copies) * copies


def graph_time(
    calls: Sequence[Call], *, kernel_between: bool = False, least_calls: int | None = None
) -> Timing:
    """GPU time of one call, from a CUDA graph that rotates over `calls`, one for each of `cold_copies`.

    Successive calls can overlap through dependent launch. `kernel_between` puts an ordinary small kernel
    after each, as a model would; its time is included. Each result is dropped at once, so the graph holds
    the memory of one call, however long it is.
    """
    return graph_times({None: calls}, kernel_between=kernel_between, least_calls=least_calls)[None]


def graph_times(
    variants: Mapping[Key, Sequence[Call]], *, kernel_between: bool = False, least_calls: int | None = None
) -> dict[Key, Timing]:
    """`graph_time` of each variant. They take turns, as a card's clock depends on what it has just done."""
    return _replay_in_turn(variants, kernel_between, least_calls, lambda _: time.sleep(_PAUSE_S))


def sweep_times(
    variants: Mapping[Key, Sequence[Call]], device: torch.device, *, kernel_between: bool = False
) -> dict[Key, Timing]:
    """A quicker `graph_times`, for sweeps over thousands of small cases.

    L2 is emptied before each replay, so `sweep_copies` are cold however small they are. No pause is longer
    than the replay before it. A CPU times the first call of each variant.
    """
    if device.type != "cuda":
        return cpu_times({key: calls[0] for key, calls in variants.items()})
    filler = torch.ones(COLD_BYTES // 4, device="cuda")

    def prepare(last_replay_us: float) -> None:
        time.sleep(min(_PAUSE_S, last_replay_us * 1e-6))
        filler.sum()

    return _replay_in_turn(variants, kernel_between, None, prepare)


def capture(work: Call, warm_up: Call) -> torch.cuda.CUDAGraph:
    """Captures `work`. `warm_up` runs first on the same stream, for set-up that a capture forbids."""
    stream = _capture_stream(torch.cuda.current_device())
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        warm_up()
        torch.cuda.synchronize()
        _release_idle_memory()
        # torch.cuda.graph would empty the allocator's cache for each of a suite's hundreds of captures.
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def wall_times(variants: Mapping[Key, Call], device: torch.device) -> dict[Key, Timing]:
    """Eager time of one call, the host's part included: many calls between two synchronisations."""
    return _in_turn(variants, device, _EAGER_CALLS, _EAGER_ROUNDS)


def cpu_times(variants: Mapping[Key, Call]) -> dict[Key, Timing]:
    """CPU time of one call. The variants take turns, so that a busy moment costs them all alike."""
    return _in_turn(variants, torch.device("cpu"), 1, _CPU_ROUNDS)


def long_call_time(call: Call, device: torch.device) -> Timing:
    """Eager time of a call that is long enough to time alone, such as a whole model's."""
    return _in_turn({call: call}, device, 1, _EAGER_ROUNDS)[call]


def elapsed_us(call: Call, device: torch.device, count: int = 1) -> float:
    """The mean wall time of `count` calls between two synchronisations."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e6 / count


def profile_launch(call: Call) -> None:
    """Runs `call` once with L2 cold, between cudaProfilerStart and cudaProfilerStop."""
    call()
    # The sum leaves no dirty lines in L2, so the call does not pay for writing the filler back.
    torch.ones(COLD_BYTES // 4, device="cuda").sum()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()


def count_launches(call: Call) -> int | None:
    """The kernels and copies that a call starts on the GPU; None where the profiler is not allowed to look.

    The profiler can leave later launches slower, so count after timing.
    """
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profiler:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profiler.events()) or None


def is_accepted(baseline: Call) -> bool:
    """Whether another library takes these operands on this device."""
    try:
        baseline()
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, ValueError):
        return False
    return True


def _replay_in_turn(
    variants: Mapping[Key, Sequence[Call]],
    kernel_between: bool,
    least_calls: int | None,
    prepare: Callable[[float], None],
) -> dict[Key, Timing]:
    counter = torch.zeros(1, device="cuda") if kernel_between else None
    graphs = [(key, *_rotation_graph(calls, counter, least_calls)) for key, calls in variants.items()]
    samples: dict[Key, list[float]] = {key: [] for key in variants}
    replay_us = math.inf
    for _ in range(_REPLAYS):
        for key, graph, length in graphs:
            torch.cuda.synchronize()
            prepare(replay_us)
            replay_us = _event_us(graph.replay)
            samples[key].append(replay_us / length)
        graphs.reverse()  # so that no variant always follows the same one
    return {key: Timing.of(times) for key, times in samples.items()}


def _rotation_graph(
    calls: Sequence[Call], counter: Tensor | None, least_calls: int | None
) -> tuple[torch.cuda.CUDAGraph, int]:
    def run(count: int) -> None:
        for index in range(count):
            calls[index % len(calls)]()
            if counter is not None:
                counter.add_(1)

    run(1)
    length = graph_length(len(calls), _event_us(calls[-1]), least_calls)
    graph = capture(lambda: run(length), warm_up=lambda: run(1))
    graph.replay()  # the first replay uploads the graph
    return graph, length


def _call_next(calls: Iterator[Call]) -> None:
    next(calls)()


def _in_turn(
    variants: Mapping[Key, Call], device: torch.device, count: int, rounds: int
) -> dict[Key, Timing]:
    for call in variants.values():
        call()
    samples: dict[Key, list[float]] = {key: [] for key in variants}
    for _ in range(rounds):
        for key, call in variants.items():
            samples[key].append(elapsed_us(call, device, count))
    return {key: Timing.of(times) for key, times in samples.items()}


def _release_idle_memory() -> None:
    # A deleted graph's memory stays cached where no other graph can use it, and a capture cannot free it.
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if idle > _IDLE_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()


def _event_us(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for every stream that it has seen, so all captures share one.
    return torch.cuda.Stream(device)
