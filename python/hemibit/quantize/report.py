"""What `quantize_` did to a model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from hemibit._text import format_bytes, printable

_MOST_UNFOLDED: Final = 8


@dataclass(frozen=True)
class ConvertedLayer:
    name: str
    recipe: str
    shape: tuple[int, int]
    bytes_before: int
    bytes_after: int
    error: float
    """|W - dequantized W| / |W| in the Frobenius norm; NaN on the meta device."""


@dataclass(frozen=True)
class SkippedWeight:
    """A layer, or another parameter of two or more dimensions, that was left alone."""

    name: str
    shape: tuple[int, ...]
    bytes: int
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """Print it for a table, in which a layer that many blocks repeat takes one line.

    The byte counts are those of the weights, without biases.
    """

    converted: tuple[ConvertedLayer, ...]
    skipped: tuple[SkippedWeight, ...]
    fused: tuple[tuple[str, str], ...] = ()
    """The two layers of each feed-forward block that runs as one call."""

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.converted)

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.converted)

    def __repr__(self) -> str:
        count = len(self.converted)
        lines = [
            f"Converted {count} layer{'' if count == 1 else 's'}: "
            f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)}"
        ]
        lines += _columns([_converted_row(name, layers) for name, layers in _folded(self.converted)])
        if self.fused:
            lines.append("Fused with the squared ReLU between them:")
            lines += _columns([(printable(up), printable(down)) for up, down in self.fused])
        if self.skipped:
            lines.append("Left alone:")
            lines += _columns(
                [
                    (*_name_and_shape(w.name, w.shape), format_bytes(w.bytes), printable(w.reason))
                    for w in self.skipped
                ]
            )
        return "\n".join(lines)


def _folded(layers: Sequence[ConvertedLayer]) -> Iterator[tuple[str, list[ConvertedLayer]]]:
    """The table's lines, in order. Many layers that differ only in the numbers of their names share one."""

    def kind(layer: ConvertedLayer) -> tuple[str, str, tuple[int, int]]:
        return re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.name), layer.recipe, layer.shape

    alike = defaultdict(list)
    for layer in layers:
        alike[kind(layer)].append(layer)
    for layer in layers:
        group = alike[kind(layer)]
        if len(group) <= _MOST_UNFOLDED:
            yield layer.name, [layer]
        elif layer is group[0]:
            yield f"{kind(layer)[0]} ({len(group)} layers)", group


def _converted_row(name: str, layers: list[ConvertedLayer]) -> tuple[str, ...]:
    before, after = sum(layer.bytes_before for layer in layers), sum(layer.bytes_after for layer in layers)
    error = max(layer.error for layer in layers)
    return (
        *_name_and_shape(name, layers[0].shape),
        layers[0].recipe,
        f"{format_bytes(before)} -> {format_bytes(after)}",
        f"error {'up to ' if len(layers) > 1 else ''}{error:.2%}",
    )


def _name_and_shape(name: str, shape: tuple[int, ...]) -> tuple[str, str]:
    return printable(name) or "(the model)", str(list(shape))


def _columns(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
