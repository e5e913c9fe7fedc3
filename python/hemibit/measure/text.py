"""The sample text on which quality is measured, unless the user gives one."""

from importlib.resources import as_file, files

from hemibit._text import read_text


def bundled_text() -> str:
    with as_file(files("hemibit.measure") / "sample.txt") as path:
        return read_text(path)
