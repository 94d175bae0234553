"""Ranks that respect the intervals, by the rule of Meta-Dataset's leaderboard."""

import math
from collections.abc import Sequence
from statistics import fmean

Figure = tuple[float, float]  # an accuracy, and half its 95% interval


def tied_with_best(figures: dict[int, Figure]) -> list[int]:
    """The best, and those within √(ci_best² + ci²) of it."""
    best, best_margin = max(figures.values())
    return [key for key, (mean, margin) in figures.items() if best - mean <= math.hypot(best_margin, margin)]


def ranks(figures: Sequence[Figure]) -> list[float]:
    """Those tied with the best share the next places, and leave. The rest are ranked in the same way."""
    left, ranked = dict(enumerate(figures)), [0.0] * len(figures)
    while left:
        tied, next_place = tied_with_best(left), len(figures) - len(left) + 1
        for method in tied:
            ranked[method] = next_place + (len(tied) - 1) / 2
            del left[method]
    return ranked


def average_ranks(rows: Sequence[Sequence[Figure]]) -> list[float]:
    """For a method in each row, and a data set in each column."""
    by_column = [ranks(column) for column in zip(*rows, strict=True)]
    return [fmean(places) for places in zip(*by_column, strict=True)]
