"""Ranks that respect the intervals, by the rule of Meta-Dataset's leaderboard."""

import math
from collections.abc import Sequence
from statistics import fmean

Figure = tuple[float, float]  # an accuracy, and half its 95% interval


def tied_with_best(figures: dict[int, Figure]) -> list[int]:
    """The keys of the best figure and of those within √(ci_best² + ci²) of it."""
    best, best_margin = max(figures.values())
    return [key for key, (mean, margin) in figures.items() if best - mean <= math.hypot(best_margin, margin)]


def ranks(figures: Sequence[Figure]) -> list[float]:
    """Each method's rank. Methods tied with the best share the top places, then the rest are ranked likewise."""
    left, ranked = dict(enumerate(figures)), [0.0] * len(figures)
    while left:
        tied, next_place = tied_with_best(left), len(figures) - len(left) + 1
        for method in tied:
            ranked[method] = next_place + (len(tied) - 1) / 2
            del left[method]
    return ranked


def average_ranks(rows: Sequence[Sequence[Figure]]) -> list[float]:
    """Each method's mean rank, given one row per method and one column per data set."""
    by_column = [ranks(column) for column in zip(*rows, strict=True)]
    return [fmean(places) for places in zip(*by_column, strict=True)]
