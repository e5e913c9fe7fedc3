"""The machine that a measurement runs on: its devices, their memory, and the software's versions."""

import os
import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Final, TypeVar

import torch

from hemibit._text import Progress, Step, format_bytes
from hemibit.kernels import cuda_build_version

Item = TypeVar("Item")

DTYPES: Final = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
DTYPE_NAMES: Final = {dtype: name for name, dtype in DTYPES.items()}
OLDEST_GPU: Final = (8, 0)


def with_shares(items: Iterable[Item]) -> Iterator[tuple[float, Item]]:
    """Each item of a loop, with the share of the items that came before it."""
    every = list(items)
    return ((index / len(every), item) for index, item in enumerate(every))


def part_of(progress: Progress, label: str, index: int, count: int) -> Progress:
    """Tells of the steps within one of `count` equal parts of the work."""
    return lambda step: progress(Step(f"{label}: {step}", (index + getattr(step, "done", 0)) / count))


@dataclass(frozen=True)
class Environment:
    device: str
    device_name: str
    threads: int
    hemibit_version: str
    torch_version: str
    cuda_version: str | None

    @classmethod
    def of(cls, device: torch.device) -> "Environment":
        on_gpu = device.type == "cuda"
        return cls(
            device=str(device),
            device_name=torch.cuda.get_device_name(device) if on_gpu else cpu_name(),
            threads=torch.get_num_threads(),
            hemibit_version=version("hemibit"),
            torch_version=str(torch.__version__),
            cuda_version=torch.version.cuda if on_gpu else None,
        )

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'' if self.threads == 1 else 's'}"
        detail = f"CUDA {self.cuda_version}" if self.cuda_version else threads
        return f"{self.device_name}, {detail}; hemibit {self.hemibit_version}, PyTorch {self.torch_version}"


def cpu_name() -> str:
    return _find("/proc/cpuinfo", r"^model name\s*: (.+)") or platform.processor() or platform.machine()


def gpu_obstacle(index: int) -> str | None:
    """Why hemibit cannot run on this GPU, if it cannot."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        return "PyTorch finds no GPU" if torch.version.cuda else "this PyTorch was built without CUDA"
    if index >= count:
        return f"the last GPU is cuda:{count - 1}"
    if cuda_build_version() is None:
        return "this build of hemibit is CPU-only; install it again with nvcc on the PATH"
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < OLDEST_GPU:
        return f"its compute capability is {major}.{minor}, and the kernels need 8.0 or later"
    return None


def select_device(name: str | None) -> torch.device:
    """The named device, made current. By default the first GPU if hemibit can use it, or else the CPU."""
    if name is None:
        name = "cpu" if gpu_obstacle(0) else "cuda"
    if name.lower() == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name.lower())
    if match is None:
        raise ValueError(f"a device must be cpu, cuda or cuda:N, got {name!r}")
    index = int(match[1] or 0)
    if obstacle := gpu_obstacle(index):
        raise ValueError(f"cannot use {name}: {obstacle}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def require_memory(what: str, nbytes: int, device: torch.device) -> None:
    """Refuses work that cannot fit, which on a CPU would otherwise end with the process being killed."""
    free = free_memory(device)
    if nbytes > free:
        raise MemoryError(
            f"{what} needs about {format_bytes(nbytes)} on {device}, which has {format_bytes(free)} free"
        )


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = _find("/proc/meminfo", r"^MemAvailable:\s*([0-9]+) kB")
    free = int(available) << 10 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = _find("/sys/fs/cgroup/memory.max", r"^([0-9]+)")
    return min(free, int(container_limit)) if container_limit else free


def _find(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
