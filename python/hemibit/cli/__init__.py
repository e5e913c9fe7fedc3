"""The `hemibit` command. It parses and prints; the work is in the rest of the package."""

import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated

import torch
import typer

from hemibit._text import WIDTH
from hemibit.cli import bench, compare, convert, generate, info, plan, roofline, table
from hemibit.console.models import with_optional_values
from hemibit.console.output import note, write

app = typer.Typer(
    help="Linear layers in fewer bits: see what a model gains and what it loses.",
    epilog="Example: hemibit compare openai-community/gpt2 --recipes fp6",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": WIDTH},
)
app.command("compare", epilog="Example: hemibit compare --shape llama-3-8b --recipes fp6")(compare.command)
app.command("convert", epilog="Example: hemibit convert openai-community/gpt2 gpt2-fp6 --recipe fp6")(
    convert.command
)
app.command("generate", epilog='Example: hemibit generate gpt2-fp6 "The Moon is"')(generate.command)
app.command("table", epilog="Example: hemibit table items.npy items-int4.npy --bits 4")(table.command)
app.command("roofline", epilog="Example: hemibit roofline llama-3-8b --device h200 --tokens 1,512")(
    roofline.command
)
app.command("plan", epilog="Example: hemibit plan openai-community/gpt2 --tokens 16 --max-kl 0.01")(
    plan.command
)
app.add_typer(bench.app, name="bench")
app.command(epilog="Example: hemibit info --json")(info.info)


def _show_version(wanted: bool) -> None:
    if wanted:
        write(f"hemibit {version('hemibit')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit status."""
    words = with_optional_values(sys.argv[1:] if args is None else args)
    if words in ([], ["bench"]):
        words.append("--help")
    try:
        with _exit_on_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            return int(app(words, prog_name="hemibit", standalone_mode=False) or 0)
    except Exception as error:
        message = _explain(error)
        if message is None or os.environ.get("HEMIBIT_TRACEBACK") == "1":
            raise
        note(f"hemibit: {' '.join(message.split())}")
        return int(getattr(error, "exit_code", 1))


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Makes `kill` and a closed terminal unwind as Ctrl-C does, so that half-written files are removed."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _explain(error: Exception) -> str | None:
    """What to tell the user, or None for a fault of the program, which keeps its traceback."""
    # The class of usage errors comes from Click or from Typer, depending on Typer's version.
    if hasattr(error, "format_message"):
        return str(error.format_message())
    if isinstance(error, torch.OutOfMemoryError):
        return "out of GPU memory; choose a smaller model or shape, or --device cpu"
    if isinstance(error, RuntimeError) and re.search("can't allocate memory|^out of memory", str(error)):
        return "out of memory; choose a smaller model or shape"
    if isinstance(error, MemoryError):
        return str(error) or "out of memory"
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    return None
