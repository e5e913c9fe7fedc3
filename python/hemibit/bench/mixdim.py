"""The `mixdim` suite: restoring 8-bit rows of many widths that lie side by side."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hemibit import rowwise
from hemibit.bench import floor
from hemibit.bench import tables as codecs
from hemibit.bench.rowwise import Row, make_row
from hemibit.bench.tables import FBGEMM_DTYPES, Function
from hemibit.measure import timer
from hemibit.measure.machine import DTYPE_NAMES, Progress, require_memory
from hemibit.measure.timer import Method

_DIM_UNIT = 8


@dataclass(frozen=True)
class Workload:
    batch_size: int
    num_tables: int
    min_dim: int
    """In units of 8 columns, as is `max_dim`."""
    max_dim: int

    def widths(self) -> list[int]:
        """The same as FBGEMM's benchmark draws."""
        draw = random.Random(0)
        return [_DIM_UNIT * draw.randint(self.min_dim, self.max_dim) for _ in range(self.num_tables)]


def run(
    workload: Workload,
    dtypes: Sequence[torch.dtype],
    device: torch.device,
    method: Method,
    progress: Progress,
) -> list[Row]:
    """Checks and times the mixed rows to each dtype, and the same bytes taken as rows of one width."""
    q, offsets = _random_rows(workload, device, method.cold_bytes)
    rows = []
    for dtype in dtypes:
        progress(f"Timing {workload.num_tables} tables to {DTYPE_NAMES[dtype]}")
        rows.append(_measure("mixed", q, _mixed_sides(offsets, dtype), dtype, method))
    progress("Timing the same bytes as one width")
    rows.append(_measure("one width", q, _plain_sides(dtypes[0]), dtypes[0], method))
    return rows


def profile(workload: Workload, dtype: torch.dtype, device: torch.device) -> None:
    """Launches one case for a profiler."""
    q, offsets = _random_rows(workload, device, timer.COLD_BYTES)
    timer.profile_launch(partial(rowwise.dequantize_mixed, q, offsets, dtype))


def _random_rows(workload: Workload, device: torch.device, cold_bytes: int) -> tuple[Tensor, Tensor]:
    row_bytes = [rowwise.row_bytes(width, 8) for width in workload.widths()]
    if sum(row_bytes) >= 1 << 31:
        raise ValueError(f"the tables' offsets are int32, and cannot reach {sum(row_bytes)} bytes")
    # The packed rows, and up to four float32 forms of them. The check runs on the CPU.
    nbytes = 18 * workload.batch_size * sum(row_bytes)
    require_memory("checking these tables", nbytes, torch.device("cpu"))
    if device.type == "cuda":
        require_memory("restoring these tables", nbytes + 2 * cold_bytes, device)
    torch.manual_seed(0)
    tables = [rowwise.quantize(torch.randn(workload.batch_size, width), 8) for width in workload.widths()]
    offsets = torch.tensor([0, *itertools.accumulate(row_bytes)], dtype=torch.int32)
    return torch.cat(tables, dim=1).to(device), offsets.to(device)


def _mixed_sides(offsets: Tensor, dtype: torch.dtype) -> dict[str, Function]:
    unpack, row_bytes = codecs.pytorch_operator(8, "unpack"), offsets.diff().tolist()
    return {
        "hemibit": lambda q: rowwise.dequantize_mixed(q, offsets, dtype),
        "torch": lambda q: torch.cat(
            [unpack(part.contiguous()).to(dtype) for part in q.split(row_bytes, 1)], 1
        ),
        "fbgemm": codecs.fbgemm_operator(
            "Fused8BitRowwiseQuantizedToFloatMixedDim", offsets, FBGEMM_DTYPES[dtype]
        ),
    }


def _plain_sides(dtype: torch.dtype) -> dict[str, Function]:
    int8, unpack = codecs.CODECS["int8"](dtype), codecs.pytorch_operator(8, "unpack")
    return {"hemibit": int8.ours[1], "torch": lambda q: unpack(q).to(dtype), "fbgemm": int8.fbgemm[1]}


def _measure(name: str, q: Tensor, sides: dict[str, Function], dtype: torch.dtype, method: Method) -> Row:
    y = sides["hemibit"](q)
    correct = y.dtype == dtype and torch.equal(y.cpu(), sides["torch"](q.cpu()))
    if q.is_cuda:
        del sides["torch"]
    if not (codecs.has_fbgemm() and timer.is_accepted(partial(sides["fbgemm"], q))):
        del sides["fbgemm"]
    times = method.times_of({side: (function, q) for side, function in sides.items()})
    moved = q.nbytes + y.nbytes
    return make_row(name, "restore", y, moved, correct, times, floor.copy_us(moved, q.device, method))
