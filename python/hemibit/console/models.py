"""What the commands that run a language model share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Final, TypeVar

import typer

from hemibit.measure.decoding import DecodeMode
from hemibit.planning.plan import Plan
from hemibit.recipes import SparseFP8, as_recipe

Choice = TypeVar("Choice")

_RESULT_SUFFIXES: Final = (".csv", ".toml", ".png", ".svg", ".pdf")

DECODE_MODE_HELP: Final = (
    "compiled (torch.compile, and a CUDA graph on a GPU), graph (the CUDA graph alone) or eager. "
    "Default: compiled on a GPU, eager on a CPU."
)
Mode = Annotated[DecodeMode | None, typer.Option("--decode-mode", metavar="MODE", help=DECODE_MODE_HELP)]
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


def with_pruning(choices: Sequence[Choice], prune: bool) -> list[Choice]:
    """The recipes and plans, with pruning turned on in the sparse ones if `prune`."""
    pruning: list[Any] = list(map(_pruning, choices)) if prune else list(choices)
    if prune and pruning == list(choices):
        raise typer.BadParameter("it needs the recipe fp8-sparse, or a plan with it", param_hint="--prune")
    return pruning


def _pruning(choice: object) -> object:
    if isinstance(choice, Plan):
        return Plan({name: as_recipe(recipe, prune=True) for name, recipe in choice.items()})
    return as_recipe(choice, prune=True) if isinstance(choice, SparseFP8) else choice


def files_of(model: str) -> Iterator[Path]:
    """A model's files, in its folder or in the hub's cache. Results kept beside them are left out."""
    prepare_transformers()
    from huggingface_hub import try_to_load_from_cache

    folder = Path(model)
    if not folder.is_dir():
        with suppress(ValueError):  # loading the model explains a malformed name
            if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                folder = Path(config).parent
    for path in folder.rglob("*"):
        if path.suffix.lower() not in _RESULT_SUFFIXES and not _is_plan(path):
            yield path


def _is_plan(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return path.suffix.lower() == ".json" and Plan.load(path) is not None
    return False


def prepare_transformers() -> None:
    """Checks that the optional dependency is there, and keeps its chatter out of the progress lines."""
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
