"""The files of plots."""

from pathlib import Path
from typing import Any, Final

from hemibit._atomic import is_stream, new_file

_FORMATS: Final = ("png", "svg", "pdf")


def check_plot(path: Path) -> None:
    """Refuses, before the work, a plot that could not be drawn."""
    if _format(path) not in _FORMATS:
        raise ValueError(f"a plot's name must end in .{', .'.join(_FORMATS)}, got {path.name!r}")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"a plot needs matplotlib ({error}); install it with pip install matplotlib"
        ) from error


def save_plot(figure: Any, path: Path) -> None:
    with new_file(path) as draft:
        figure.savefig(draft, format=_format(path), dpi=110)


def _format(path: Path) -> str:
    """A stream whose name gives no format gets a PNG."""
    suffix = path.suffix.lower().removeprefix(".")
    return "png" if suffix not in _FORMATS and is_stream(path) else suffix
