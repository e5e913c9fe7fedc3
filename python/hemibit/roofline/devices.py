"""The figures of a GPU: from the built-in table, or from a TOML file."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple, Self, TypeAlias

import torch

from hemibit._atomic import new_file
from hemibit._text import printable, read_text
from hemibit.ops.native import ops

ORIGINS: Final = ("datasheet", "measured", "assumed")
"""As in hemibit::roofline::Origin."""
MEANINGS: Final[dict[str, str]] = dict(zip(*ops.roofline_figures(), strict=True))
DEFAULT_DEVICE: Final = "h100-sxm"

_REQUIRED: Final = ("sm_count", "memory_tb_s", "bf16_tflops")
_VERSION_KEY: Final = "hemibit_device"
_VERSION: Final = 1


class Figure(NamedTuple):
    value: float
    origin: str


@contextmanager
def checked_natively() -> Iterator[None]:
    """These operators fail only on bad arguments, but PyTorch makes every native error a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise ValueError(str(error)) from None


@dataclass(frozen=True, repr=False)
class Device:
    """A GPU as the cost model sees it. Print it for its figures, as the TOML that `load` reads."""

    name: str
    hopper: bool
    """Whether hemibit's tuned kernels run on it."""
    figures: Mapping[str, Figure]

    @classmethod
    def of(cls, name: str, hopper: bool, given: Mapping[str, Figure]) -> Self:
        """A device with these figures, and with assumptions for the others."""
        if unknown := [key for key in given if key not in MEANINGS]:
            raise ValueError(f"unknown figure {unknown[0]!r}; expected one of {', '.join(MEANINGS)}")
        if missing := [key for key in _REQUIRED if key not in given]:
            raise ValueError(f"it lacks {missing[0]} ({MEANINGS[missing[0]]})")
        assumed = zip(MEANINGS, ops.roofline_assumed(hopper), strict=True)
        device = cls(name, hopper, {key: given.get(key, Figure(value, "assumed")) for key, value in assumed})
        with checked_natively():
            ops.roofline_check(hopper, device.values)
        return device

    @property
    def values(self) -> list[float]:
        """The figures in the order that the native operators take."""
        return [self.figures[key].value for key in MEANINGS]

    def __repr__(self) -> str:
        lines = [
            f"{_VERSION_KEY} = {_VERSION}",
            f"name = {_toml_string(self.name)}",
            f"hopper = {json.dumps(self.hopper)}",
        ]
        for origin in ORIGINS:
            if keys := [key for key, figure in self.figures.items() if figure.origin == origin]:
                lines += ["", f"[{origin}]"]
                entries = {key: f"{key} = {self.figures[key].value:.15g}" for key in keys}
                lines += [f"{entry:<30} # {MEANINGS[key]}" for key, entry in entries.items()]
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        with new_file(Path(path).expanduser()) as draft:
            draft.write_text(f"{self}\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        text = read_text(Path(path).expanduser())
        try:
            return cls._from_document(tomllib.loads(text), Path(path).stem)
        except (ValueError, RecursionError, OverflowError) as error:
            raise ValueError(f"cannot use {path} as a device file: {error}") from error

    @classmethod
    def _from_document(cls, document: dict[str, Any], default_name: str) -> Self:
        if (version := document.pop(_VERSION_KEY, _VERSION)) != _VERSION:
            raise ValueError(f"it has version {version!r}, and this hemibit reads version {_VERSION}")
        name, hopper = document.pop("name", default_name), document.pop("hopper", False)
        if not isinstance(name, str) or not isinstance(hopper, bool):
            raise ValueError("name must be text in quotes, and hopper must be true or false")
        given: dict[str, Figure] = {}
        for origin, table in document.items():
            if origin not in ORIGINS or not isinstance(table, dict):
                raise ValueError(f"unexpected {origin!r}; figures go under [{'], ['.join(ORIGINS)}]")
            for key, value in table.items():
                if type(value) not in (int, float):
                    raise ValueError(f"[{origin}] holds only numbers, got {key} = {value!r}")
                if key in given:
                    raise ValueError(f"it gives {key} twice")
                given[key] = Figure(float(value), origin)
        return cls.of(name, hopper, given)


def _toml_string(text: str) -> str:
    """Quotes and escapes `text` for TOML. It may be a file's name, and so may not be valid Unicode."""
    quoted = json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


DeviceLike: TypeAlias = Device | str | os.PathLike[str] | torch.device | None


def known_devices() -> dict[str, Device]:
    """The built-in table, by short name."""
    return {name: find_device(name) for name in ops.roofline_cards()}


def find_device(device: DeviceLike = None) -> Device:
    """What a name, a TOML file or "cuda:N" stands for. None is the present GPU, or else an H100 SXM."""
    if isinstance(device, Device):
        return device
    if device is None:
        device = "cuda" if torch.cuda.is_available() else DEFAULT_DEVICE
    if not isinstance(device, str | os.PathLike | torch.device):
        raise TypeError(f"a device must be a name, a path or a Device, got {type(device).__name__}")
    if isinstance(device, os.PathLike):
        return Device.load(device)
    name = str(device)
    if files := device_files(name):
        return Device.load(*files)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name.lower()):
        index = None if match[1] is None else int(match[1])
        if not torch.cuda.is_available() or (index or 0) >= torch.cuda.device_count():
            raise ValueError(f"there is no {name} here; name a card instead, such as {DEFAULT_DEVICE}")
        name = torch.cuda.get_device_name(index)
    if known := lookup(name):
        return known
    raise ValueError(
        f"unknown device {name!r}; the known ones are {', '.join(ops.roofline_cards())}. For another, pass a "
        ".toml file of its figures: `hemibit roofline --calibrate` measures them on the card, and "
        "`hemibit roofline --device a100 --figures` prints a file to edit"
    )


def device_files(name: str | None) -> list[Path]:
    """The file that `find_device` reads for this name, if it reads one."""
    return [Path(name).expanduser()] if name is not None and name.lower().endswith(".toml") else []


def lookup(name: str) -> Device | None:
    """The table's entry for the name that a driver reports, or for a short name."""
    found, hopper, values, origins = ops.roofline_find(printable(name))
    if not found:
        return None
    figures = (Figure(value, ORIGINS[origin]) for value, origin in zip(values, origins, strict=True))
    return Device(found, hopper, dict(zip(MEANINGS, figures, strict=True)))
