"""Summarizes, compares and ranks the scores of runs with several training seeds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

import numpy as np

from mnorm.analysis.accuracy import Unit
from mnorm.analysis.intervals import mean_interval, share_interval, student_interval, wilson_interval

BySeed = dict[int, np.ndarray]  # each seed's accuracy on each episode or image, in one order
Score = tuple[float, float]  # an accuracy, and half its 95% interval
Method = TypeVar("Method")


@dataclass(frozen=True)
class Summary:
    """A mean accuracy with two 95% intervals, one over test items and one over seeds. Reports show them apart.

    Attributes:
        ci95: Half the width of the interval over episodes or images, for these trained models.
        by_seed: Each training seed's own mean.
    """

    mean: float
    ci95: float | None
    by_seed: dict[int, float]

    @property
    def seed_ci95(self) -> float | None:
        return student_interval(list(self.by_seed.values())).ci95 if self.by_seed else None

    @property
    def margin(self) -> float:
        """The margin for deciding ties: both intervals combined, assuming that they are independent."""
        return math.hypot(self.ci95 or 0, self.seed_ci95 or 0)


def summarize(
    scores: BySeed, unit: Unit, groups: np.ndarray | None = None, weights: np.ndarray | None = None
) -> Summary:
    """With `groups`, the interval is over those. With `weights`, the means are weighted."""
    # All seeds are tested on the same episodes, so they are averaged per episode and do not increase n.
    shares = _over_seeds(scores)
    is_binomial = unit == "image" and len(scores) == 1 and np.isin(shares, (0, 1)).all()  # not a mean of repeats
    if groups is not None or weights is not None:
        estimate = share_interval(shares, groups, weights)
    elif is_binomial:
        estimate = wilson_interval(round(shares.sum()), len(shares))
    else:
        estimate = student_interval(shares.tolist())
    by_seed = {seed: float(np.average(of_seed, weights=weights)) for seed, of_seed in scores.items()}
    return Summary(estimate.mean, estimate.ci95, by_seed)


def paired_difference(
    scores: BySeed, baseline: BySeed, groups: np.ndarray | None = None, weights: np.ndarray | None = None
) -> Summary:
    """The difference from the baseline, paired by episode or image. Seeds are paired too, if both sides share them."""
    estimate = mean_interval(_over_seeds(scores) - _over_seeds(baseline), groups, weights)
    seeds = scores if scores.keys() == baseline.keys() else ()
    by_seed = {seed: float(np.average(scores[seed] - baseline[seed], weights=weights)) for seed in seeds}
    return Summary(estimate.mean, estimate.ci95, by_seed)


def difference_margin(difference: Summary, first: Summary, second: Summary) -> float:
    """The margin of `first` minus `second`. If seeds cannot be paired, each side's own spread over them counts."""
    if difference.ci95 is None and difference.seed_ci95 is None:
        return math.inf
    if difference.by_seed:
        return difference.margin
    return math.hypot(difference.margin, first.seed_ci95 or 0, second.seed_ci95 or 0)


def mean_over_test_sets(summaries: Sequence[Summary | None]) -> Summary | None:
    """The unweighted mean over test sets, or None unless every seed has been run on every test set."""
    present = [summary for summary in summaries if summary is not None]
    if len(present) < len(summaries) or any(s.by_seed.keys() != present[0].by_seed.keys() for s in present):
        return None
    margins = [summary.ci95 for summary in present if summary.ci95 is not None]
    return Summary(
        fmean(summary.mean for summary in present),
        math.hypot(*margins) / len(present) if len(margins) == len(present) else None,
        {seed: fmean(summary.by_seed[seed] for summary in present) for seed in present[0].by_seed},
    )


def tied_with_best(scores: Mapping[Method, Score]) -> list[Method]:
    """The best method, and those within √(ci_best² + ci²) of it."""
    best, best_margin = max(scores.values())
    return [method for method, (mean, margin) in scores.items() if best - mean <= math.hypot(best_margin, margin)]


def ranks(scores: Sequence[Score]) -> list[float]:
    """Meta-Dataset's rule: the methods tied with the best share the top places, then the rest are ranked likewise."""
    left, ranked = dict(enumerate(scores)), [0.0] * len(scores)
    while left:
        tied, next_place = tied_with_best(left), len(scores) - len(left) + 1
        for method in tied:
            ranked[method] = next_place + (len(tied) - 1) / 2
            del left[method]
    return ranked


def average_ranks(rows: Sequence[Sequence[Score]]) -> list[float]:
    """Each method's mean rank, given one row per method and one column per data set."""
    by_column = [ranks(column) for column in zip(*rows, strict=True)]
    return [fmean(places) for places in zip(*by_column, strict=True)]


def _over_seeds(scores: BySeed) -> np.ndarray:
    return np.mean(list(scores.values()), axis=0)
