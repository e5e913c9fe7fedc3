"""`hemibit convert`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from hemibit._atomic import check_new_folder
from hemibit._text import format_bytes
from hemibit.compare import sources
from hemibit.console import models, options
from hemibit.console.output import print_json, print_text, write
from hemibit.console.progress import progress_bar, progress_lines, progress_steps
from hemibit.integrations.transformers.calibration_text import Document, batches_of
from hemibit.integrations.transformers.hub import Location
from hemibit.measure.machine import select_device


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
            help="A recipe, or a plan's .json file. Default: a quantized model's own, or else 6bit, or fp8 "
            "for compressed-tensors.",
        ),
    ] = None,
    calibrate: models.Calibrate = None,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Where to calibrate: cpu, cuda or cuda:N. Default: a GPU if one can be used."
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
    if device is not None and calibrate is None:
        raise typer.BadParameter("only --calibrate runs the model", param_hint="--device")
    target = None if calibrate is None else select_device(device)
    documents = models.calibration_documents(calibrate)
    check_new_folder(out)
    models.prepare_transformers(model)
    from hemibit.integrations.transformers.calibrating import Request
    from hemibit.integrations.transformers.folder import convert_folder

    progress_lines()(f"reading {model}")
    progress = partial(progress_bar, "writing")
    location = Location(model, revision)
    config = location.config  # a mistake in it is refused before the download
    source = location.download()
    exporting = file_format is Format.COMPRESSED_TENSORS
    calibration = None
    if target is not None:
        calibration = Request(partial(_batches, location, documents, target), target, progress_steps)
    report = convert_folder(
        source,
        config,
        out,
        chosen,
        patterns=models.patterns_of(skip, only),
        exporting=exporting,
        requantize=requantize,
        calibration=calibration,
        progress=progress,
    )
    size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    if as_json:
        sizes = {"bytes": size, "bytes_before": report.bytes_before, "bytes_after": report.bytes_after}
        print_json({"model": model, "out": str(out), "format": file_format, **sizes, **vars(report)})
    else:
        write(str(report))
        print_text(f"Wrote {out}, with {format_bytes(size)} of tensors in the {file_format} format")


def _batches(
    location: Location, documents: list[Document] | None, device: torch.device, skeleton: Any
) -> list[dict[str, Tensor]]:
    if documents is not None:
        return batches_of(skeleton, sources.tokenizer_of(location.name, location.download()), documents)
    try:
        source = sources.from_pretrained(location, None, device)
    except (MemoryError, ValueError) as error:
        raise ValueError(
            f"the model cannot write its own text, so give --calibrate a file: {error}"
        ) from error
    return batches_of(source.make(), source.tokenizer, None)
