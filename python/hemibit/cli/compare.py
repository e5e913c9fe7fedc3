"""`hemibit compare`."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Final

import typer

from hemibit._text import MAX_BYTES, read_text
from hemibit.cli.compare_tables import print_comparison
from hemibit.compare import sources
from hemibit.compare.comparison import Comparison, NamedPlan, compare
from hemibit.compare.plot import plot
from hemibit.console import models, options
from hemibit.console.options import as_dtype, parse_one
from hemibit.console.output import (
    note,
    print_json,
)
from hemibit.console.paths import check_outputs, printing_beside
from hemibit.console.progress import progress_steps
from hemibit.integrations.transformers.calibration_text import batches_of
from hemibit.integrations.transformers.hub import Location
from hemibit.measure.figures import check_plot
from hemibit.measure.machine import select_device
from hemibit.measure.shapes import SHAPES, as_shape
from hemibit.measure.text import bundled_text
from hemibit.planning.plan import Plan
from hemibit.table_recipes import AnyRecipe

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_RECIPES: Final = "fp8,fp8-a16,6bit,fp6-a8,e2m2"


def command(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help=f"A Hugging Face name or a folder. Default: {DEFAULT_MODEL}."),
    ] = None,
    converted: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CONVERTED]...", help="Converted folders of that model, to measure beside it."
        ),
    ] = None,
    recipes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help=f"{options.RECIPES_HELP} A plan's .json file counts as a recipe. "
            f"Default: {DEFAULT_RECIPES}, or none with a converted folder.",
        ),
    ] = None,
    calibrate: models.Calibrate = None,
    prune: models.Prune = False,
    skip: models.Skip = None,
    only: models.Only = None,
    revision: models.Revision = None,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=options.as_path,
            help=f"Measure quality on this text, of at most {MAX_BYTES >> 20} MiB.",
        ),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Random weights, for size and speed only: {', '.join(SHAPES)}."),
    ] = None,
    fallback_shape: Annotated[
        str | None, typer.Option(metavar="NAME", help="The shape to use if the model cannot be downloaded.")
    ] = None,
    device: options.Device = None,
    dtype: models.Dtype = None,
    decode_mode: models.Mode = None,
    no_speed: Annotated[
        bool, typer.Option("--no-speed", help="Skip the timing; show size and quality.")
    ] = False,
    plot_file: Annotated[
        Path | None,
        typer.Option(
            "--plot",
            metavar="FILE",
            parser=options.as_path,
            help="Draw KL against bits a weight: PNG, SVG or PDF.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Quantize a model with each recipe; show size, quality and speed."""
    if shape is not None and (model, revision, text, fallback_shape, calibrate, plot_file) != (None,) * 6:
        raise typer.BadParameter(
            "random weights cannot be combined with MODEL, --revision, --text or --fallback-shape, "
            "nor with --calibrate or --plot",
            param_hint="--shape",
        )
    if no_speed and decode_mode is not None:
        raise typer.BadParameter("nothing is decoded with --no-speed", param_hint="--decode-mode")
    default = None if converted else DEFAULT_RECIPES
    recipe_list = _parse_recipes(default if recipes is None else recipes, prune)
    patterns = models.patterns_of(skip, only, converts=bool(recipe_list))
    shape = None if shape is None else parse_one("--shape", shape, as_shape)
    fallback = None if fallback_shape is None else parse_one("--fallback-shape", fallback_shape, as_shape)
    precision = None if dtype is None else parse_one("--dtype", dtype, as_dtype)
    target = select_device(device)
    content = bundled_text() if text is None else read_text(text)
    if calibrate is not None and not recipe_list:
        raise typer.BadParameter("there is no recipe to apply it to", param_hint="--calibrate")
    documents = models.calibration_documents(calibrate)
    name = DEFAULT_MODEL if model is None else model
    if plot_file is not None:
        check_plot(plot_file)
        given = filter(None, [text, models.calibration_file(calibrate)])
        check_outputs(plot_file, inputs=chain(given, models.files_of(name, revision)))
    models.prepare_transformers(model)

    def run(source: sources.Source) -> Comparison:
        folders = [
            sources.from_checkpoint(name, source.dtype, target, any_task=True) for name in converted or ()
        ]
        if plot_file is not None and not (
            source.predicts_tokens and source.tokenizer and (recipe_list or folders)
        ):
            raise ValueError(
                "--plot draws the KL from the original, so it needs a language model and a recipe"
            )
        batches = (
            None
            if calibrate is None
            else partial(batches_of, tokenizer=source.tokenizer, documents=documents)
        )
        with progress_steps() as progress:
            candidates = [*recipe_list, *folders]
            return compare(
                source, candidates, content, decode_mode, progress, patterns, not no_speed, batches
            )

    if shape is not None:
        result = run(sources.from_shape(shape, precision, target))
    else:
        try:
            location = Location(name, revision)
            if (
                recipes is None
                and not (converted or patterns or calibrate)
                and sources.is_quantized(location.config)
            ):
                recipe_list = []
                result = run(sources.from_checkpoint(location, precision, target, any_task=True))
            else:
                result = run(sources.from_pretrained(location, precision, target, any_task=True))
        except sources.DownloadError as error:
            if fallback is None or converted:
                raise
            note(f"{error}. Falling back to the shape {fallback}, with random weights.")
            result = run(sources.from_shape(fallback, precision, target))

    with printing_beside(plot_file):
        if as_json:
            print_json(result)
        else:
            print_comparison(result)
    if plot_file is not None:
        plot(result, plot_file)


def _parse_recipes(text: str | None, prune: bool) -> list[AnyRecipe | NamedPlan]:
    words = [word.strip() for word in (text or "").split(",") if word.strip()]
    if text is not None and not words:
        raise typer.BadParameter(f"expected at least one value, got {text!r}", param_hint="--recipes")
    choices = models.with_pruning([options.parse_recipe("--recipes", word) for word in words], prune)
    parsed = dict(zip(words, choices, strict=True))
    plans = [NamedPlan(word, each) for word, each in parsed.items() if isinstance(each, Plan)]
    return [*dict.fromkeys(each for each in parsed.values() if not isinstance(each, Plan)), *plans]
