"""`hemibit compare`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Final

import typer

from hemibit._text import MAX_BYTES, format_bytes, printable, read_text
from hemibit.compare import sources
from hemibit.compare.comparison import Comparison, Conversion, NamedPlan, Variant, compare
from hemibit.console import models, options
from hemibit.console.options import as_dtype, parse_one
from hemibit.console.output import (
    Column,
    figure,
    kernels_column,
    note,
    print_json,
    print_table,
    print_text,
    progress_lines,
    ratio,
)
from hemibit.integrations.transformers.hub import Location
from hemibit.measure.machine import select_device
from hemibit.measure.quality import Quality
from hemibit.measure.shapes import SHAPES, as_shape
from hemibit.measure.text import bundled_text
from hemibit.planning.plan import Plan
from hemibit.table_recipes import AnyRecipe

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_RECIPES: Final = "fp8,fp8-a16,fp6,fp6-a8,e2m2"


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
    as_json: options.Json = False,
) -> None:
    """Quantize a language model with each recipe; show size, quality and speed."""
    if shape is not None and (model, revision, text, fallback_shape) != (None,) * 4:
        raise typer.BadParameter(
            "random weights cannot be combined with MODEL, --revision, --text or --fallback-shape",
            param_hint="--shape",
        )
    default = None if converted else DEFAULT_RECIPES
    recipe_list = _parse_recipes(default if recipes is None else recipes, prune)
    patterns = models.patterns_of(skip, only, converts=bool(recipe_list))
    shape = None if shape is None else parse_one("--shape", shape, as_shape)
    fallback = None if fallback_shape is None else parse_one("--fallback-shape", fallback_shape, as_shape)
    precision = None if dtype is None else parse_one("--dtype", dtype, as_dtype)
    target = select_device(device)
    content = bundled_text() if text is None else read_text(text)
    progress = progress_lines()
    models.prepare_transformers()

    def run(source: sources.Source) -> Comparison:
        folders = [sources.from_checkpoint(name, source.dtype, target) for name in converted or ()]
        return compare(source, [*recipe_list, *folders], content, decode_mode, progress, patterns)

    name = DEFAULT_MODEL if model is None else model
    if shape is not None:
        result = run(sources.from_shape(shape, precision, target))
    else:
        try:
            location = Location(name, revision)
            if recipes is None and not (converted or patterns) and sources.is_quantized(location.config):
                result = compare(
                    sources.from_checkpoint(location, precision, target), [], content, decode_mode, progress
                )
            else:
                result = run(sources.from_pretrained(location, precision, target))
        except sources.DownloadError as error:
            if fallback is None or converted:
                raise
            note(f"{error}. Falling back to the shape {fallback}, with random weights.")
            result = run(sources.from_shape(fallback, precision, target))

    if as_json:
        print_json(result)
    else:
        _print(result)


def _parse_recipes(text: str | None, prune: bool) -> list[AnyRecipe | NamedPlan]:
    words = [word.strip() for word in (text or "").split(",") if word.strip()]
    if text is not None and not words:
        raise typer.BadParameter(f"expected at least one value, got {text!r}", param_hint="--recipes")
    choices = models.with_pruning([options.parse_recipe("--recipes", word) for word in words], prune)
    parsed = dict(zip(words, choices, strict=True))
    plans = [NamedPlan(word, each) for word, each in parsed.items() if isinstance(each, Plan)]
    return [*dict.fromkeys(each for each in parsed.values() if not isinstance(each, Plan)), *plans]


def _print(result: Comparison) -> None:
    work, variants = result.workload, result.variants

    def shown(columns: list[Column[Variant]]) -> list[Column[Variant]]:
        return [column for column in columns if len(variants) > 1 or column.heading not in _RELATIVE]

    print_text(f"{result.model} in {result.dtype}{', with random weights' if result.random_weights else ''}")
    print_text(str(result.environment))
    title = "Size" if result.random_weights else f"Size, and quality on {work.text_tokens} tokens of text"
    print_table(title, shown(_size_columns(result)), variants)
    print_table(
        f"Tokens a second: prefill of {work.prefill_tokens} tokens, and {work.decode_mode} decode at batch 1",
        shown(_speed_columns(variants[0])),
        variants,
    )
    if conversions := [variant for variant in variants if variant.conversion]:
        print_table("Conversion", _conversion_columns(conversions[0]), conversions)
    print_table("Kernels", _KERNELS, variants[1:] or variants)
    if work.prompt is not None:
        print_text()
        print_text(f'Greedy continuation of "{work.prompt}"')
        width = max(len(variant.recipe) for variant in variants) + 2
        for variant in variants:
            print_text((variant.sample or "").strip(), label=printable(variant.recipe).ljust(width))


_RELATIVE: Final = ("of original", "KL (nats)", "top-1 agreement", "speed-up")
"""The columns that mean nothing for a converted model on its own."""
_RECIPE: Column[Variant] = Column("recipe", lambda variant: variant.recipe, words=True)
_KERNELS: list[Column[Variant]] = [
    _RECIPE,
    kernels_column("prefill", lambda variant: variant.prefill_kernel),
    kernels_column("decode", lambda variant: variant.decode_kernel),
]


def _size_columns(result: Comparison) -> list[Column[Variant]]:
    def quality(heading: str, cell: Callable[[Quality], str]) -> Column[Variant]:
        return Column(heading, lambda variant: cell(variant.quality) if variant.quality else "-")

    size: list[Column[Variant]] = [
        _RECIPE,
        Column("size", lambda variant: format_bytes(variant.bytes)),
        Column("of original", lambda variant: f"{variant.bytes / result.variants[0].bytes:.0%}"),
    ]
    if result.random_weights:
        return size
    return [
        *size,
        quality(
            "perplexity", lambda q: f"{q.perplexity:.2f}" if q.perplexity < 1e6 else figure(q.perplexity)
        ),
        quality("KL (nats)", lambda q: figure(q.kl)),
        quality("top-1 agreement", lambda q: f"{q.top1_agreement:.1%}"),
    ]


def _speed_columns(original: Variant) -> list[Column[Variant]]:
    return [
        _RECIPE,
        Column("prefill", lambda variant: figure(variant.prefill_tokens_per_s)),
        Column(
            "speed-up", lambda variant: ratio(variant.prefill_tokens_per_s / original.prefill_tokens_per_s)
        ),
        Column("decode", lambda variant: figure(variant.decode_tokens_per_s)),
        Column("speed-up", lambda variant: ratio(variant.decode_tokens_per_s / original.decode_tokens_per_s)),
        Column("decode spread", lambda variant: f"{variant.decode_spread:.0%}"),
    ]


def _conversion_columns(sample: Variant) -> list[Column[Variant]]:
    def conversion(heading: str, cell: Callable[[Conversion], str]) -> Column[Variant]:
        return Column(heading, lambda variant: cell(variant.conversion) if variant.conversion else "-")

    on_gpu = sample.conversion is not None and sample.conversion.peak_extra_bytes is not None
    return [
        _RECIPE,
        conversion("layers", lambda c: str(c.layers)),
        conversion("seconds", lambda c: f"{c.seconds:.2f}"),
        *([conversion("peak extra", lambda c: format_bytes(c.peak_extra_bytes or 0))] if on_gpu else []),
    ]
