"""The sample text on which quality is measured: the bundled one, or a user's file."""

from importlib.resources import as_file, files

from hemibit._text_file import MAX_BYTES, read_text

__all__ = ["MAX_BYTES", "bundled_text", "read_text"]


def bundled_text() -> str:
    with as_file(files("hemibit.compare") / "sample.txt") as path:
        return read_text(path)
