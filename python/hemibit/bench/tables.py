"""What the table suites share: their options, their rows, and PyTorch's and FBGEMM's operators."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Final, TypeAlias

import torch
from torch import Tensor

from hemibit.bench import columns, driver
from hemibit.bench.driver import Suite, one, optional
from hemibit.console.options import whole_number
from hemibit.console.output import Column, figure, percent, ratio
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES
from hemibit.measure.timer import Method, Timing

Function: TypeAlias = Callable[[Tensor], Tensor]

FBGEMM_DTYPES: Final = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 5}
_TORCH_NAMES: Final = {8: "byte", 4: "4bit", 2: "2bit"}

as_size: Final = whole_number(1, 1_000_000)


class TableSuite(Suite[driver.Row]):
    """A suite with the timing options of FBGEMM's benchmarks."""

    iters = optional(whole_number(1, 10_000), "Calls in each sample. Default: the timer's rule.")
    warmup_runs = one(whole_number(0, 10_000), "2", "Untimed calls before the samples.")
    flush_gpu_cache_size_mb = one(
        whole_number(0, 1_000_000),
        str(timer.COLD_BYTES >> 20),
        "MiB of operands to rotate over. 0 leaves the cache warm.",
    )

    @property
    def method(self) -> Method:
        return Method(self.iters, self.warmup_runs, self.flush_gpu_cache_size_mb << 20)


@dataclass(frozen=True)
class CodecRow:
    codec: str
    direction: str
    rows: int
    width: int
    dtype: str
    correct: bool
    hemibit_us: float
    hemibit_spread: float
    gb_per_s: float
    """Of bytes read plus written."""
    copy_us: float
    share_of_copy: float
    torch_us: float | None
    speedup: float | None
    fbgemm_us: float | None
    speedup_over_fbgemm: float | None
    launches: int | None = None


def codec_row(
    codec: str, direction: str, x: Tensor, moved: int, correct: bool, times: Mapping[str, Timing], copy: float
) -> CodecRow:
    """`x` is the case's float tensor, and `times` has "hemibit" and the baselines that took it."""
    ours = times["hemibit"]
    pytorch, fbgemm = (times[variant].us if variant in times else None for variant in ("torch", "fbgemm"))
    return CodecRow(
        codec=codec,
        direction=direction,
        rows=x.shape[0],
        width=x.shape[1],
        dtype=DTYPE_NAMES[x.dtype],
        correct=correct,
        hemibit_us=ours.us,
        hemibit_spread=ours.spread,
        gb_per_s=moved / ours.us / 1e3,
        copy_us=copy,
        share_of_copy=copy / ours.us,
        torch_us=pytorch,
        speedup=pytorch and pytorch / ours.us,
        fbgemm_us=fbgemm,
        speedup_over_fbgemm=fbgemm and fbgemm / ours.us,
    )


def sampled_indices(length: int, count: int, device: torch.device) -> Tensor:
    """Up to `count` evenly spaced indices below `length`, the first and the last among them."""
    return torch.linspace(0, length - 1, min(length, count), dtype=torch.float64).round().long().to(device)


def pytorch_operator(bits: int, job: str) -> Any:
    return getattr(torch.ops.quantized, f"embedding_bag_{_TORCH_NAMES[bits]}_{job}").default


@cache
def has_fbgemm() -> bool:
    """Whether the real fbgemm_gpu imports. After `hb.compat.install_fbgemm_ops()` it does not."""
    try:
        importlib.import_module("fbgemm_gpu")
    except (ImportError, OSError, RuntimeError, AttributeError):  # it may be built for another PyTorch
        return False
    return True


def fbgemm_operator(name: str, *arguments: object) -> Function:
    operator = cache(lambda: getattr(torch.ops.fbgemm, name).default)
    return lambda tensor: operator()(tensor, *arguments)


SHAPE: Final[Column[Any]] = Column("shape", lambda row: f"{row.rows}x{row.width}")
OURS: Final = (columns.HEMIBIT, columns.SPREAD, columns.GB_PER_S)
TORCH: Final[tuple[Column[Any], ...]] = (Column("torch", lambda row: figure(row.torch_us)), columns.SPEEDUP)
CODEC_LEGEND: Final = (
    "spread: the range of hemibit's samples. GB/s: bytes read plus written. copy: speed as a share of a copy "
    "that moves as many."
)


def codec_columns(rows: Sequence[CodecRow]) -> list[Column[CodecRow]]:
    fbgemm: list[Column[CodecRow]] = [
        Column("FBGEMM", lambda row: figure(row.fbgemm_us)),
        Column("speed-up", lambda row: ratio(row.speedup_over_fbgemm)),
    ]
    return [
        SHAPE,
        *OURS,
        Column("copy", lambda row: percent(row.share_of_copy)),
        *(TORCH if any(row.torch_us for row in rows) else ()),
        *(fbgemm if any(row.fbgemm_us for row in rows) else ()),
        columns.OK,
    ]
