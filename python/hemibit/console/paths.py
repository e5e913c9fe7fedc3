"""Checks a command's output paths before its work starts."""

import os
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TypeAlias

from hemibit._atomic import check_new_file, is_stream

_Identity: TypeAlias = tuple[int, int] | str


def check_outputs(*outputs: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Refuses an output that cannot be written, or that would overwrite an input or another output."""
    files: dict[_Identity, Path] = {}
    for path in filter(None, outputs):
        check_new_file(path)
        if path.exists() and not path.is_file():
            continue  # a pipe or a device holds nothing to lose
        identity = _identity(path) or os.path.realpath(path)
        if identity in files:
            raise ValueError(f"cannot write {path}: it is the same file as the output {files[identity]}")
        if identity in (_identity(1), _identity(2)) and not is_stream(path):
            raise ValueError(f"cannot write {path}: the command's printed output is redirected to that file")
        files[identity] = path
    if any(path.exists() for path in files.values()):
        for source in inputs:
            if output := files.get(_identity(source) or ""):
                raise ValueError(f"cannot write {output}: it is the input {source}, which would be lost")


def printing_beside(*outputs: Path | None) -> AbstractContextManager[object]:
    """Prints to stderr while one of these outputs is stdout, where a report would corrupt the file."""
    taken = any(path.exists() and _identity(path) == _identity(1) for path in filter(None, outputs))
    return redirect_stdout(sys.stderr) if taken else nullcontext()


def _identity(file: Path | int) -> tuple[int, int] | None:
    """The same for every name of a file, hard links included. None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116, since it may be a descriptor
    except OSError:
        return None
    return status.st_dev, status.st_ino
