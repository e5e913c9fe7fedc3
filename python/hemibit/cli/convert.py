"""`hemibit convert`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hemibit._atomic import check_new_folder
from hemibit._text import format_bytes
from hemibit.console import models, options
from hemibit.console.output import print_json, print_text, write
from hemibit.console.progress import progress_bar, progress_lines
from hemibit.integrations.transformers.hub import Location


class Format(StrEnum):
    HEMIBIT = "hemibit"
    COMPRESSED_TENSORS = "compressed-tensors"


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", parser=options.as_path, help="The folder to make.")],
    recipe: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A recipe, or a plan's .json file. Default: a quantized model's own, or else fp6, or fp8 "
            "for compressed-tensors.",
        ),
    ] = None,
    prune: models.Prune = False,
    skip: models.Skip = None,
    only: models.Only = None,
    revision: models.Revision = None,
    file_format: Annotated[
        Format,
        typer.Option(
            "--format",
            metavar="NAME",
            case_sensitive=False,
            help="hemibit, or compressed-tensors.",
        ),
    ] = Format.HEMIBIT,
    requantize: Annotated[
        bool,
        typer.Option("--requantize", help="Accept rounding quantized weights again, for another recipe."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Write a quantized checkpoint, one tensor at a time."""
    chosen = None if recipe is None else options.parse_recipe("--recipe", recipe)
    (chosen,) = models.with_pruning([chosen], prune)
    check_new_folder(out)
    models.prepare_transformers(model)
    from hemibit.integrations.transformers.folder import convert_folder

    progress_lines()(f"reading {model}")
    progress = partial(progress_bar, "writing")
    location = Location(model, revision)
    config = location.config  # a mistake in it is refused before the download
    source = location.download()
    exporting = file_format is Format.COMPRESSED_TENSORS
    report = convert_folder(
        source,
        config,
        out,
        chosen,
        patterns=models.patterns_of(skip, only),
        exporting=exporting,
        requantize=requantize,
        progress=progress,
    )
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    if as_json:
        sizes = {"bytes": size, "bytes_before": report.bytes_before, "bytes_after": report.bytes_after}
        print_json({"model": model, "out": str(out), "format": file_format, **sizes, **vars(report)})
    else:
        write(str(report))
        print_text(f"Wrote {out}, with {format_bytes(size)} of tensors in the {file_format} format")
