"""Files and folders that appear whole or not at all.

The work goes into a draft beside the target, which one rename puts in its place. Only a process that is
killed outright leaves its draft behind, under a name that ends in `.partial`.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from hemibit._text import format_bytes

_NO_ROOM: Final = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """An empty draft that replaces `path`, or what it links to, if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise _cannot_write(path, "it is a folder" if target.is_dir() else "it is not a regular file")
    if target.exists() and not os.access(target, os.W_OK):
        raise _cannot_write(path, "it is read-only")
    with _draft(path, target) as draft:
        draft.touch(exist_ok=False)
        yield draft
        _flush(draft)


def check_new_folder(path: Path) -> None:
    """A folder that exists must be empty, since its files would be lost."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"cannot write {path}: it exists already; remove it or choose another name")
    if path.exists() and path.samefile("."):
        raise _cannot_write(path, "it is the current folder; name a new one")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """An empty draft that becomes the folder `path` if the block ends without an error."""
    check_new_folder(path)
    target = Path(os.path.realpath(path))
    with _draft(path, target) as draft:
        draft.mkdir(parents=True)
        yield draft
        for each in (*draft.rglob("*"), draft):
            _flush(each)


def check_room(path: Path, draft: Path, nbytes: int) -> None:
    """Refuses, before the work, a draft of `path` that its disk could not hold."""
    if nbytes > (free := shutil.disk_usage(draft).free):
        raise _cannot_write(path, f"it takes {format_bytes(nbytes)}, and {format_bytes(free)} are free")


@contextmanager
def _draft(path: Path, target: Path) -> Iterator[Path]:
    draft = target.with_name(f"{target.name[:48]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        # The block may also fail to read its input, and that error must keep its own words.
        if error.errno in _NO_ROOM or str(error.filename).startswith(str(draft)):
            raise _cannot_write(path, str(error.strerror)) from error
        raise
    finally:
        if os.path.isdir(draft):  # noqa: PTH112, since Path.is_dir raises where there is no access
            shutil.rmtree(draft, ignore_errors=True)
        elif os.path.lexists(draft):
            draft.unlink()


def _flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _cannot_write(path: Path, reason: str) -> OSError:
    return OSError(f"cannot write {path}: {reason}")
