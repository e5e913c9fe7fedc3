"""What `hemibit compare` prints for people."""

from collections.abc import Callable
from typing import Final

from hemibit._text import format_bytes, printable
from hemibit.compare.comparison import Comparison
from hemibit.compare.trial import Conversion, Variant
from hemibit.console.output import Column, figure, percent, print_table, print_text, ratio
from hemibit.measure.quality import Quality

_RELATIVE: Final = ("of original", "KL (nats)", "top-1 agreement", "distance", "speed-up")
"""The columns that mean nothing for a converted model on its own."""
_RECIPE: Column[Variant] = Column("recipe", lambda variant: variant.recipe, words=True)
_KERNELS: list[Column[Variant]] = [
    _RECIPE,
    Column("prefill", lambda variant: variant.prefill_kernel or "-", words=True),
    Column("decode", lambda variant: variant.decode_kernel or "-", words=True),
]


def print_comparison(result: Comparison) -> None:
    work, variants = result.workload, result.variants

    def shown(columns: list[Column[Variant]]) -> list[Column[Variant]]:
        return [column for column in columns if len(variants) > 1 or column.heading not in _RELATIVE]

    print_text(f"{result.model} in {result.dtype}{', with random weights' if result.random_weights else ''}")
    print_text(str(result.environment))
    title = "Size of the whole model"
    if work.text_tokens:
        title += f", and quality on {work.text_tokens} tokens of text"
    if work.distance_on and len(variants) > 1:
        title += f". The distance is |y - original y| / |original y| for the outputs y on {work.distance_on}"
    print_table(title, shown(_size_columns(result)), variants)
    if work.decode_mode:
        print_table(
            f"Tokens a second: prefill of {work.prefill_tokens} tokens, "
            f"and {work.decode_mode} decode at batch 1",
            shown(_decoding_columns(variants[0])),
            variants,
        )
    if work.pass_on:
        print_table(f"One eager pass over {work.pass_on}", shown(_pass_columns(variants[0])), variants)
    if conversions := [variant for variant in variants if variant.conversion]:
        print_table("Conversion", _conversion_columns(conversions[0]), conversions)
    if work.decode_mode:
        print_table("Kernels", _KERNELS, variants[1:] or variants)
    if work.prompt is not None:
        print_text()
        print_text(f'Greedy continuation of "{work.prompt}"')
        width = min(max(len(variant.recipe) for variant in variants), 30)
        for variant in variants:
            print_text((variant.sample or "").strip(), label=f"{printable(variant.recipe):{width}}  ")


def _size_columns(result: Comparison) -> list[Column[Variant]]:
    def quality(heading: str, cell: Callable[[Quality], str]) -> Column[Variant]:
        return Column(heading, lambda variant: cell(variant.quality) if variant.quality else "-")

    columns: list[Column[Variant]] = [
        _RECIPE,
        Column("size", lambda variant: format_bytes(variant.bytes)),
        Column("of original", lambda variant: f"{variant.bytes / result.variants[0].bytes:.0%}"),
    ]
    if result.workload.text_tokens:
        columns += [
            quality(
                "perplexity", lambda q: f"{q.perplexity:.2f}" if q.perplexity < 1e6 else figure(q.perplexity)
            ),
            quality("KL (nats)", lambda q: figure(q.kl)),
            quality("top-1 agreement", lambda q: f"{q.top1_agreement:.1%}"),
        ]
    if result.workload.distance_on:
        columns.append(Column("distance", lambda variant: percent(variant.distance, 2)))
    return columns


def _quotient(top: float | None, bottom: float | None) -> str:
    return ratio(top / bottom if top and bottom else None)


def _decoding_columns(original: Variant) -> list[Column[Variant]]:
    return [
        _RECIPE,
        Column("prefill", lambda each: figure(each.prefill_tokens_per_s)),
        Column("speed-up", lambda each: _quotient(each.prefill_tokens_per_s, original.prefill_tokens_per_s)),
        Column("decode", lambda each: figure(each.decode_tokens_per_s)),
        Column("speed-up", lambda each: _quotient(each.decode_tokens_per_s, original.decode_tokens_per_s)),
        Column("decode spread", lambda each: percent(each.decode_spread)),
    ]


def _pass_columns(original: Variant) -> list[Column[Variant]]:
    return [
        _RECIPE,
        Column("time, ms", lambda each: figure(each.pass_seconds and each.pass_seconds * 1e3)),
        Column("speed-up", lambda each: _quotient(original.pass_seconds, each.pass_seconds)),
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
