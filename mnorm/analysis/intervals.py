"""95% confidence intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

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
