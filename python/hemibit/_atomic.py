"""Files and folders that appear whole or not at all.

The work goes into a draft beside the target, which one rename puts in its place. Only a process that is
killed outright leaves its draft behind, under a name that ends in `.partial`.

A folder that exists already may be a mount point, which no rename can replace. Its draft lies inside it, and
the finished files are moved up.

A stream is never replaced. Its draft lies in the temporary folder, and is copied to it once complete.
"""

import errno
import fcntl
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from hemibit._text import format_bytes

_NO_ROOM: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_LINKS: Final = 40


class _AbandonedError(Exception):
    """Leaves `new_file` without writing anything."""


def is_stream(path: Path) -> bool:
    """Whether `path` is a pipe, a device, or an open descriptor such as /dev/stdout, wherever that leads."""
    return _descriptor(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


def check_new_file(path: Path) -> None:
    """Refuses, before the work, a path that `new_file` would fail on after it."""
    with suppress(_AbandonedError), new_file(path):
        raise _AbandonedError


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """An empty draft that replaces `path`, or what it links to, if the block ends without an error.

    If `path` is a stream, the draft's contents are written to it instead.
    """
    if path.is_dir():
        raise _cannot_write(path, "it is a folder")
    if path.exists() and _descriptor(path) is None and not os.access(path, os.W_OK):
        raise _cannot_write(path, "it is read-only")
    if is_stream(path):
        with _stream_draft(path) as draft:
            yield draft
        return
    with _draft(path, Path(os.path.realpath(path))) as draft:
        draft.touch(exist_ok=False)
        yield draft
        _flush(draft)


def check_new_folder(path: Path, draft: Path | None = None) -> None:
    """Refuses an existing folder that holds anything but its `draft`, since those files could be lost."""
    allowed = {"lost+found", draft and draft.name}  # a new ext4 volume has the first
    if path.exists() and (not path.is_dir() or any(each.name not in allowed for each in path.iterdir())):
        raise FileExistsError(f"cannot write {path}: it exists already; remove it or choose another name")


@contextmanager
def new_folder(path: Path, last: str | None = None) -> Iterator[Path]:
    """An empty draft whose contents become those of the folder `path` if the block ends without an error.

    If the folder exists, its files appear one by one, and the one named `last` comes after the others.
    """
    check_new_folder(path)
    target = Path(os.path.realpath(path))
    inside = target.exists()
    with _scratch(path, target / "hemibit") if inside else _draft(path, target) as draft:
        draft.mkdir(parents=True)
        yield draft
        for each in (*draft.rglob("*"), draft):
            _flush(each)
        if inside:
            check_new_folder(path, draft)
            _move_up(draft, last)


def _move_up(draft: Path, last: str | None) -> None:
    """Moves all the draft's entries to its parent, or else none."""
    names = sorted((each.name for each in draft.iterdir()), key=lambda name: name == last)
    try:
        for name in names:
            (draft / name).rename(draft.parent / name)
    except BaseException:
        for name in names:
            if not (draft / name).exists():
                (draft.parent / name).rename(draft / name)
        raise


def check_room(path: Path, draft: Path, nbytes: int) -> None:
    """Refuses, before the work, a draft of `path` that its disk could not hold."""
    if nbytes > (free := shutil.disk_usage(draft).free):
        raise _cannot_write(path, f"it takes {format_bytes(nbytes)}, and {format_bytes(free)} are free")


@contextmanager
def _draft(path: Path, target: Path) -> Iterator[Path]:
    with _scratch(path, target) as draft:
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


@contextmanager
def _scratch(path: Path, beside: Path) -> Iterator[Path]:
    """An unused name for a draft of `path`. Whatever has that name at the end is removed."""
    draft = beside.with_name(f"{beside.name[:48]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
    except OSError as error:
        # Errors from reading the block's input pass through unchanged.
        if error.errno in _NO_ROOM or str(error.filename).startswith(str(draft)):
            raise _cannot_write(path, str(error.strerror)) from error
        raise
    finally:
        if os.path.isdir(draft):  # noqa: PTH112, since Path.is_dir raises where there is no access
            shutil.rmtree(draft, ignore_errors=True)
        elif os.path.lexists(draft):
            draft.unlink()


@contextmanager
def _stream_draft(path: Path) -> Iterator[Path]:
    descriptor = _descriptor(path)
    if descriptor is None and path.is_socket():
        raise _cannot_write(path, "it is a socket")
    if descriptor is not None and not (
        path.exists() and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    ):
        raise _cannot_write(path, "it is not open for writing")
    with tempfile.NamedTemporaryFile(prefix="hemibit-", suffix=".partial") as draft:
        yield Path(draft.name)
        if descriptor == 1:
            sys.stdout.flush()  # what was printed earlier must come first
        try:
            # Opening /dev/stdout by name would truncate the file that it is redirected to.
            with path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as stream:
                shutil.copyfileobj(draft, stream)
        except OSError as error:
            raise _cannot_write(path, str(error.strerror)) from error


def _descriptor(path: Path) -> int | None:
    """The descriptor of this process that `path` names, such as 1 for /dev/stdout or a link to it."""
    for _ in range(_MAX_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := re.fullmatch(rf"/proc/{os.getpid()}(?:/task/[0-9]+)?/fd/([0-9]+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _flush(path: Path) -> None:
    """Syncs to disk. Otherwise a power cut could keep the rename and lose the data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cannot_write(path: Path, reason: str) -> OSError:
    return OSError(f"cannot write {path}: {reason}")
