"""The `fp8` suite's speed-ups over all shapes, for few tokens and for many."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from hemibit.bench import fp8 as fp8_gemm
from hemibit.bench import fpx

_ANY: Final = 1 << 63
_FEW: Final = ("M <= 128", range(1, 129))
_MANY: Final = ("M >= 256", range(256, _ANY))
# hemibit's accumulation, the baseline's, and the tokens.
_GEMM_BANDS: Final = (("accurate", "fast", _FEW), ("fast", "fast", _MANY), ("accurate", "accurate", _MANY))
_LAYER_BANDS: Final = (("M <= 64", range(1, 65)), ("64 < M < 256", range(65, 256)), _MANY)


@dataclass(frozen=True)
class Summary:
    measured: str
    against: str
    tokens: str
    points: int
    geometric_mean: float
    worst: float
    worst_case: str


def of_gemm(rows: Sequence[fp8_gemm.Row]) -> list[Summary]:
    summaries: list[Summary] = []
    for ours, theirs, (band, tokens) in _GEMM_BANDS:
        points = [
            (row.speedup_over_fast if theirs == "fast" else row.speedup, row)
            for row in rows
            if row.accumulation == ours and row.m in tokens
        ]
        summaries += _summarize(f"{ours} GEMM", f"torch {theirs}", band, points)
    return summaries


def of_layers(rows: Sequence[fpx.Row]) -> list[Summary]:
    summaries: list[Summary] = []
    for recipe in dict.fromkeys(row.recipe for row in rows):
        for band, tokens in _LAYER_BANDS:
            points = [(row.speedup, row) for row in rows if row.recipe == recipe and row.m in tokens]
            summaries += _summarize(recipe, "dense", band, points)
    return summaries


def _summarize(
    measured: str, against: str, band: str, points: Sequence[tuple[float | None, fp8_gemm.Row | fpx.Row]]
) -> Iterator[Summary]:
    """One summary of the points that have a baseline, or none if none has."""
    speedups = {f"{row.n}x{row.k}, M = {row.m}": speedup for speedup, row in points if speedup is not None}
    if speedups:
        worst = min(speedups, key=speedups.__getitem__)
        mean = statistics.geometric_mean(speedups.values())
        yield Summary(measured, against, band, len(speedups), mean, speedups[worst], worst)
