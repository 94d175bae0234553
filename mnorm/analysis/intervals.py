"""95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A mean of n values and its 95% interval. One value has no interval."""

    mean: float
    n: int
    interval: tuple[float, float] | None

    @property
    def ci95(self) -> float | None:
        """Half the interval's width."""
        return None if self.interval is None else (self.interval[1] - self.interval[0]) / 2


def student_interval(values: Sequence[float]) -> Estimate:
    """Student's t interval for the mean of independent values, such as the accuracies of episodes."""
    n, mean = len(values), fmean(values)
    if n < 2:
        return Estimate(mean, n, None)
    half_width = float(stdtrit(n - 1, 0.975)) * stdev(values) / math.sqrt(n)
    return Estimate(mean, n, (mean - half_width, mean + half_width))


def wilson_interval(correct: float, n: float) -> Estimate:
    """Wilson's interval for a binomial proportion, which stays sensible at 0% and 100%."""
    z, share = NormalDist().inv_cdf(0.975), correct / n
    centre = (correct + z**2 / 2) / (n + z**2)
    half_width = z * math.sqrt(n * share * (1 - share) + z**2 / 4) / (n + z**2)
    return Estimate(share, round(n), (max(centre - half_width, 0.0), min(centre + half_width, 1.0)))


class _Spread(NamedTuple):
    """A weighted mean, and how far it would vary with other groups.

    Attributes:
        effective_groups: Kish's: as many groups of equal weight would give as precise a mean.
    """

    mean: float
    groups: int
    effective_groups: float
    variance: float

    @classmethod
    def of(cls, values: np.ndarray, groups: np.ndarray | None, weights: np.ndarray | None) -> "_Spread":
        weights = np.ones(len(values)) if weights is None else weights
        group_of = np.arange(len(values)) if groups is None else np.unique(groups, return_inverse=True)[1]
        mean = float(np.average(values, weights=weights))
        shares = np.bincount(group_of, weights) / weights.sum()
        deviations = np.bincount(group_of, weights * (values - mean)) / weights.sum()
        return cls(mean, len(shares), float(1 / (shares**2).sum()), float((deviations**2).sum()))

    def student(self) -> tuple[float, float] | None:
        if self.groups < 2:
            return None
        count = max(self.effective_groups, 2)
        half_width = float(stdtrit(count - 1, 0.975)) * math.sqrt(self.variance * count / (count - 1))
        return self.mean - half_width, self.mean + half_width


def mean_interval(values: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None) -> Estimate:
    """Student's t interval for a weighted mean of values, of which only those of different groups are independent."""
    spread = _Spread.of(values, groups, weights)
    return Estimate(spread.mean, len(values), spread.student())


def share_interval(values: np.ndarray, groups: np.ndarray | None = None, weights: np.ndarray | None = None) -> Estimate:
    """The same for values from 0 to 1, such as whether each image was right.

    A few groups that agree are no proof that the next one will. So the interval also covers Wilson's, with the variance
    between the groups in place of the binomial one. One group says nothing of another, and gets all of 0 to 1.
    """
    spread = _Spread.of(values, groups, weights)
    z, count = NormalDist().inv_cdf(0.975), spread.effective_groups
    centre = (count * spread.mean + z**2 / 2) / (count + z**2)
    half_width = z * math.sqrt(count**2 * spread.variance + z**2 / 4) / (count + z**2)
    student_low, student_high = spread.student() or (0, 1)
    low, high = min(centre - half_width, student_low), max(centre + half_width, student_high)
    return Estimate(spread.mean, len(values), (max(low, 0.0), min(high, 1.0)))


def class_weights(labels: np.ndarray) -> np.ndarray:
    """The weights under which a mean accuracy is the balanced one."""
    _, class_of, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(1 / sizes[class_of])
