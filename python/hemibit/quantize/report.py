"""What `quantize_` did to a model."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hemibit._text import WIDTH, common_pattern, folded, format_bytes, printable, size_change, without_numbers


@dataclass(frozen=True)
class ConvertedLayer:
    name: str
    recipe: str
    shape: tuple[int, int]
    bytes_before: int
    bytes_after: int
    error: float
    """|W - dequantized W| / |W| in the Frobenius norm; NaN on the meta device."""
    calibrated: bool = False
    why_nearest: str | None = None
    """Why it was rounded to nearest although calibration was asked for."""


@dataclass(frozen=True)
class SkippedWeight:
    """A layer, or another parameter of two or more dimensions, that was left alone."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a table, in which a layer that blocks repeat is listed once.

    `bytes_before` and `bytes_after` count the converted weights, without their biases.
    """

    converted: tuple[ConvertedLayer, ...]
    skipped: tuple[SkippedWeight, ...]
    fused: tuple[tuple[str, str], ...] = ()
    """The two layers of each feed-forward block that runs as one call."""
    model_bytes_before: int = 0
    """The size of all the model's parameters, converted or not."""
    model_bytes_after: int = 0

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.converted)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.converted)

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        count = len(self.converted)
        if self.model_bytes_before:
            yield f"The whole model: {size_change(self.model_bytes_before, self.model_bytes_after)}"
        change = size_change(self.bytes_before, self.bytes_after)
        yield f"Converted {count} layer{'' if count == 1 else 's'}: {change}"
        groups = folded(self.converted, lambda layer: layer.name, lambda layer: (layer.recipe, layer.shape))
        yield from _columns([_converted_row(name, layers) for name, layers in groups], "  ")
        if calibrated := sum(layer.calibrated for layer in self.converted):
            yield f"Calibrated {calibrated} of them"
        for reason in dict.fromkeys(layer.why_nearest for layer in self.converted if layer.why_nearest):
            yield from _wrap(f"Rounded to nearest, without calibration, as {reason}:", "")
            names = [layer.name for layer in self.converted if layer.why_nearest == reason]
            for name, repeats in folded(names, str, lambda _: None):
                yield from _wrap(_label(name, len(repeats)), "  ")
        if self.fused:
            yield "Fused with the squared ReLU between them:"
            blocks = folded(self.fused, lambda pair: pair[0], lambda pair: without_numbers(pair[1]))
            rows = [
                (_label(up, len(pairs)), printable(common_pattern([down for _, down in pairs])))
                for up, pairs in blocks
            ]
            yield from _columns(rows, "  ")
        by_reason = defaultdict(list)
        for weight in self.skipped:
            by_reason[without_numbers(weight.reason)].append(weight)
        if self.skipped:
            yield f"Left alone: {format_bytes(sum(weight.bytes for weight in self.skipped))}"
        for weights in by_reason.values():
            yield from _wrap(f"{printable(common_pattern([weight.reason for weight in weights]))}:", "  ")
            alike = folded(weights, lambda weight: weight.name, lambda weight: weight.shape)
            yield from _columns([_skipped_row(name, each) for name, each in alike], "    ")


def _converted_row(name: str, layers: list[ConvertedLayer]) -> tuple[str, ...]:
    before, after = sum(layer.bytes_before for layer in layers), sum(layer.bytes_after for layer in layers)
    error = max(layer.error for layer in layers)
    return (
        _label(name, len(layers)),
        str(list(layers[0].shape)),
        layers[0].recipe,
        f"{format_bytes(before)} -> {format_bytes(after)}",
        f"error {'up to ' if len(layers) > 1 else ''}{error:.2%}",
    )


def _skipped_row(name: str, weights: list[SkippedWeight]) -> tuple[str, ...]:
    size = format_bytes(sum(weight.bytes for weight in weights))
    return _label(name, len(weights)), str(list(weights[0].shape)), size


def _label(name: str, count: int) -> str:
    return (printable(name) or "(the model)") + (f" ({count} layers)" if count > 1 else "")


def _columns(rows: Sequence[tuple[str, ...]], indent: str) -> Iterator[str]:
    """The rows, aligned. If they are too wide, each name has a line of its own."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    fits = len(indent) + sum(widths) + 2 * (len(widths) - 1) <= WIDTH
    for row in rows:
        cells = list(map(str.ljust, row, widths))
        if fits:
            yield indent + "  ".join(cells).rstrip()
        else:
            yield from _wrap(row[0], indent)
            yield from _wrap("  ".join(cells[1:]), f"{indent}  ")


def _wrap(text: str, indent: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
