"""What the commands that run a language model share."""

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, TypeVar

import typer

from hemibit.checkpoint.files import CONFIG
from hemibit.console.options import as_path
from hemibit.integrations.transformers.calibration_text import Document, read_documents
from hemibit.integrations.transformers.config import read_settings
from hemibit.measure.decoding import DecodeMode
from hemibit.planning.plan import Plan
from hemibit.quantize.patterns import Patterns
from hemibit.recipes import SparseFP8, as_recipe

Choice = TypeVar("Choice")

_RESULT_SUFFIXES: Final = (".csv", ".toml", ".png", ".svg", ".pdf")

DECODE_MODE_HELP: Final = (
    "compiled (torch.compile, and a CUDA graph on a GPU), graph (the CUDA graph alone) or eager. "
    "Default: compiled on a GPU, eager on a CPU."
)
Mode = Annotated[
    DecodeMode | None,
    typer.Option("--decode-mode", metavar="MODE", case_sensitive=False, help=DECODE_MODE_HELP),
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype", metavar="NAME", help="fp16, bf16 or fp32. Default: the model's, or the nearest fast one."
    ),
]
Prune = Annotated[
    bool,
    typer.Option(
        "--prune", help="Let fp8-sparse drop the two smaller of each four weights, which changes the model."
    ),
]
Skip = Annotated[
    list[str] | None,
    typer.Option(
        "--skip",
        metavar="PATTERN",
        help="Leave the layers that match as they are, such as '*vision*'. May be repeated.",
    ),
]
Only = Annotated[
    list[str] | None,
    typer.Option(
        "--only",
        metavar="PATTERN",
        help="Convert only the layers that match, such as '*.mlp.*'. May be repeated.",
    ),
]
Revision = Annotated[
    str | None,
    typer.Option(
        "--revision", metavar="NAME", help="A branch, tag or commit of the model on the hub. Default: main."
    ),
]
Calibrate = Annotated[
    str | None,
    typer.Option(
        "--calibrate",
        metavar="[FILE]",
        help="Round the weights so that the outputs change least on this text, or on these JSON Lines of "
        "texts or chats. Without a file, the model writes a text itself.",
    ),
]
OWN_TEXT: Final = "\0"
"""Stands for the file of a --calibrate that has none. No path can hold it."""


def with_optional_values(words: Sequence[str]) -> list[str]:
    """Typer has no option whose value may be left out, so this fills one in."""
    filled = list(words)
    if filled[:1] in (["convert"], ["compare"], ["plan"]):
        for index, (word, following) in enumerate(itertools.pairwise([*words, "-"])):
            if word == "--calibrate" and following.startswith("-"):
                filled[index] = f"--calibrate={OWN_TEXT}"
    return filled


def calibration_file(value: str | None) -> Path | None:
    return None if value is None or value == OWN_TEXT else as_path(value)


def calibration_documents(value: str | None) -> list[Document] | None:
    path = calibration_file(value)
    return None if path is None else read_documents(path)


def patterns_of(skip: Sequence[str] | None, only: Sequence[str] | None, converts: bool = True) -> Patterns:
    """The patterns of --skip and --only, each of which may be a list with commas."""
    if (skip or only) and not converts:
        raise typer.BadParameter(
            "there is no recipe to apply it to", param_hint="--skip" if skip else "--only"
        )
    return Patterns.of(
        *([word.strip() for text in texts or () for word in text.split(",")] for texts in (skip, only))
    )


def with_pruning(choices: Sequence[Choice], prune: bool) -> list[Choice]:
    """The recipes and plans, with pruning turned on in the sparse ones if `prune`."""
    if not prune:
        return list(choices)
    recipes = (
        each for choice in choices for each in (choice.values() if isinstance(choice, Plan) else [choice])
    )
    if not any(isinstance(recipe, SparseFP8) for recipe in recipes):
        raise typer.BadParameter("it needs the recipe fp8-sparse, or a plan with it", param_hint="--prune")
    return list(map(_pruning, choices))


def _pruning(choice: Any) -> Any:
    if isinstance(choice, Plan):
        return Plan(choice.layers, prune=True)
    return as_recipe(choice, prune=True) if isinstance(choice, SparseFP8) else choice


def files_of(model: str, revision: str | None) -> Iterator[Path]:
    """A model's files, in its folder or in the hub's cache. Results kept beside them are left out."""
    prepare_transformers()
    from huggingface_hub import try_to_load_from_cache

    folder = as_path(model)
    if not folder.is_dir():
        with suppress(ValueError):  # loading the model explains a malformed name
            if isinstance(config := try_to_load_from_cache(model, "config.json", revision=revision), str):
                folder = Path(config).parent
    for path in folder.rglob("*"):
        if path.suffix.lower() not in _RESULT_SUFFIXES and not _is_plan(path):
            yield path


def _is_plan(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.suffix.lower() == ".json" and Plan.load(path) is not None
    return False


def prepare_transformers(model: str | None = None) -> None:
    """Checks that the optional dependency is there, and keeps its chatter out of the progress lines.

    Importing it takes seconds, so a `model` in a folder whose config is absurd is refused first.
    """
    if model is not None and os.path.isfile(path := as_path(model) / CONFIG):  # noqa: PTH113
        read_settings(path, model)
    try:
        from transformers.utils import logging
    except ImportError as error:
        raise ImportError(
            f"this command needs transformers ({error}); install it with pip install 'transformers>=5.17'"
        ) from error
    from huggingface_hub.utils import enable_progress_bars  # type: ignore[attr-defined]
    from huggingface_hub.utils import logging as hub_logging

    logging.set_verbosity_error()
    hub_logging.get_logger().setLevel("ERROR")
    logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()  # downloads can be long
