"""Your own domain generalization method: CORAL, compared with plain training (ERM) on synthetic glyphs.

    python coral.py
    python coral.py --seed_everything '[0,1,2]'  # any flag of `mnorm sweep`

The class works from the command too: mnorm fit --config generated_domains.yaml --algorithm coral.CORAL
"""

import sys
from itertools import combinations
from typing import Any

from torch import Tensor

import mnorm
from data_modules import DataSpec
from mnorm.algorithms import DomainGeneralization


class CORAL(DomainGeneralization):
    """Deep CORAL (Sun and Saenko, 2016), as in DomainBed: all source domains are to share their features' moments.

    Args:
        coral_weight: The weight of the mean squared difference of means and covariances, over all pairs of domains.
    """

    def __init__(self, spec: DataSpec, coral_weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(spec, **kwargs)
        self.coral_weight = coral_weight  # becomes --model.coral_weight

    def feature_penalty(self, features: Tensor, labels: Tensor, domains: Tensor) -> Tensor:
        """(B, D), (B,) and (B,) -> a scalar."""
        by_domain = [features[domains == domain] for domain in domains.unique()]
        moments = [(of_domain.mean(0), of_domain.T.cov()) for of_domain in by_domain]
        distances = [
            (mean - other_mean).square().mean() + (covariance - other_covariance).square().mean()
            for (mean, covariance), (other_mean, other_covariance) in combinations(moments, 2)
        ]
        return self.coral_weight * sum(distances, features.new_zeros(())) / max(len(distances), 1)


if __name__ == "__main__":
    results = mnorm.sweep(
        "generated_domains.yaml",
        grid={"seed_everything": [0], "method": {"ERM": {}, "CORAL": {"algorithm": CORAL}}},
        model={"norm": "cbn"},
        sweep_dir="lightning_logs/coral",
        flags=sys.argv[1:],
    )
    mnorm.report(results, baseline="ERM")
