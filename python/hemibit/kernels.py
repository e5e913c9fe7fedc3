"""Which kernels may run. Limiting them is for testing and for comparing the slower paths."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Final

from hemibit.ops.native import ops

# Slowest first, as in hemibit/kernels.hpp.
CPU_KERNELS: Final = ("portable", "avx2", "avx512", "avx512bf16")
CUDA_KERNELS: Final = ("portable", "hopper")


def best_cpu_kernels() -> str:
    """The fastest CPU kernels that this processor can run, whatever the limits."""
    return CPU_KERNELS[int(ops.best_cpu_kernels())]


def cuda_build_version() -> str | None:
    """The CUDA toolkit that compiled the kernels, or None in a CPU-only build."""
    version = ops.cuda_build_version()
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


@cache
def apply_environment() -> None:
    """Sets the limits from the environment, or raises on every call if a value is bad."""
    ops.set_kernel_limits(
        _rank_from_environment("HEMIBIT_CPU_KERNELS", CPU_KERNELS),
        _rank_from_environment("HEMIBIT_CUDA_KERNELS", CUDA_KERNELS),
    )


def kernel_limits() -> tuple[str, str]:
    """The fastest CPU and CUDA kernels that are allowed at present."""
    apply_environment()
    cpu, cuda = ops.kernel_limits()
    return CPU_KERNELS[cpu], CUDA_KERNELS[cuda]


@contextmanager
def limit_kernels(*, cpu: str | None = None, cuda: str | None = None) -> Iterator[None]:
    """Allows no faster kernels than those named, in the whole process, until the block ends.

    HEMIBIT_CPU_KERNELS and HEMIBIT_CUDA_KERNELS set the same limits from the environment.
    """
    apply_environment()
    before = ops.kernel_limits()
    ops.set_kernel_limits(
        before[0] if cpu is None else _rank("cpu", cpu, CPU_KERNELS),
        before[1] if cuda is None else _rank("cuda", cuda, CUDA_KERNELS),
    )
    try:
        yield
    finally:
        ops.set_kernel_limits(*before)


def _rank(setting: str, name: str, names: tuple[str, ...]) -> int:
    if name not in names:
        raise ValueError(f"{setting} must be one of {', '.join(names)}, got {name!r}")
    return names.index(name)


def _rank_from_environment(variable: str, names: tuple[str, ...]) -> int:
    return _rank(variable, os.environ.get(variable) or names[-1], names)


# A bad value does not stop the import. It raises an ordinary error when a layer is made.
with suppress(ValueError):
    apply_environment()
