"""Which kernels each device runs, and why it runs no faster ones."""

import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Final

import torch

from hemibit.kernels import CPU_KERNELS, best_cpu_kernels, cuda_build_version, kernel_limits
from hemibit.measure.machine import cpu_name, gpu_obstacle
from hemibit.nn.linear import Linear

_HOPPER: Final = (9, 0)
_SAMPLE_SIZE: Final = 4096
_SAMPLE_TOKENS: Final = (1, 16, 512)
SAMPLE_LAYER: Final = f"fp6, {_SAMPLE_SIZE}x{_SAMPLE_SIZE}, bf16"


@dataclass(frozen=True)
class DeviceInfo:
    device: str
    name: str
    kernels: str | None
    """The family of kernels in use; None where hemibit cannot run."""
    why_not_faster: str | None
    kernel_by_tokens: dict[int, str]
    """What SAMPLE_LAYER runs."""


def versions() -> dict[str, str | None]:
    return {
        "hemibit": version("hemibit"),
        "hemibit_cuda": cuda_build_version(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "transformers": _installed("transformers"),
        "triton": _installed("triton"),
    }


def devices() -> list[DeviceInfo]:
    """The CPU and each GPU. Without a GPU, one entry says why there is none."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [_gpu(index) for index in range(count)]
    return [_cpu(), *(gpus or [DeviceInfo("cuda", "none", None, gpu_obstacle(0), {})])]


def _cpu() -> DeviceInfo:
    best = best_cpu_kernels()
    used = min(best, kernel_limits()[0], key=CPU_KERNELS.index)
    if used != best:
        why = f"HEMIBIT_CPU_KERNELS={used} rules out {best}"
    elif best != CPU_KERNELS[-1]:
        why = f"this processor lacks the instructions for {CPU_KERNELS[CPU_KERNELS.index(best) + 1]}"
    else:
        why = None
    return DeviceInfo("cpu", f"{cpu_name()}, threads: {torch.get_num_threads()}", used, why, _sample("cpu"))


def _gpu(index: int) -> DeviceInfo:
    device = f"cuda:{index}"
    major, minor = torch.cuda.get_device_capability(index)
    name = f"{torch.cuda.get_device_name(index)}, compute capability {major}.{minor}"
    if obstacle := gpu_obstacle(index):
        return DeviceInfo(device, name, None, obstacle, {})
    if (major, minor) != _HOPPER:
        why = "the tuned kernels need compute capability 9.0"
    elif kernel_limits()[1] == "portable":
        why = "HEMIBIT_CUDA_KERNELS=portable rules out the tuned kernels"
    else:
        why = None
    return DeviceInfo(device, name, "portable" if why else "hopper", why, _sample(device))


def _sample(device: str) -> dict[int, str]:
    layer = Linear(_SAMPLE_SIZE, _SAMPLE_SIZE, bias=False, device=device, dtype=torch.bfloat16)
    return {m: layer.kernel_for(m) for m in _SAMPLE_TOKENS}


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
