import numpy as np
import pytest
from scipy import stats

from mnorm.analysis.comparison import average_ranks, mean_over_test_sets, paired_difference, ranks, summarize

# ProtoNets on Meta-Dataset, as published in the TaskNorm slides (Bronskill et al., 2020). A line for each source;
# TBN, CBN, BRN, LN, IN, RN, MetaBN, TaskNorm-r, TaskNorm-L and TaskNorm-I.
PUBLISHED = """
44.7±1.0 43.6±1.0 43.0±1.0 33.9±0.9 32.5±0.9 45.1±1.0 44.2±1.0 42.7±1.0 45.1±1.1 44.9±1.0
90.7±0.6 77.5±1.1 89.1±0.7 90.8±0.6 83.4±0.8 90.8±0.6 90.4±0.6 88.6±0.7 90.2±0.6 90.6±0.6
83.3±0.6 77.0±0.7 84.4±0.5 73.9±0.7 75.0±0.6 80.9±0.6 82.3±0.6 79.6±0.6 81.2±0.6 84.7±0.5
69.6±0.9 67.5±0.9 69.0±0.9 54.1±1.0 50.2±1.0 68.6±0.9 68.6±0.8 64.2±0.9 68.8±0.9 71.0±0.9
61.2±0.7 57.7±0.7 58.0±0.7 55.8±0.7 45.3±0.7 64.1±0.7 60.5±0.7 60.8±0.7 63.4±0.8 65.9±0.7
75.0±0.8 62.1±1.0 74.3±0.8 72.5±0.8 70.8±0.8 75.4±0.7 74.2±0.7 73.2±0.8 75.4±0.7 77.5±0.7
46.4±1.0 43.6±1.0 46.5±1.0 33.2±1.1 29.8±1.0 46.7±1.0 46.5±1.0 42.3±1.1 46.5±1.0 49.6±1.1
83.1±0.6 82.3±0.6 84.5±0.6 78.3±0.8 69.4±0.8 84.4±0.7 86.0±0.6 81.1±0.7 82.9±0.7 83.2±0.6
64.0±0.8 59.5±0.8 65.7±0.8 69.1±0.7 60.7±0.8 66.0±0.8 63.2±0.8 64.9±0.8 67.0±0.7 65.8±0.7
38.2±1.0 36.6±1.0 38.4±1.0 30.1±0.9 27.7±0.9 37.3±1.0 38.6±1.1 35.4±1.0 39.2±1.0 38.5±1.0
93.4±0.4 86.5±0.6 91.9±0.4 94.0±0.4 87.4±0.5 93.9±0.4 93.9±0.4 92.5±0.4 91.9±0.4 93.3±0.4
64.7±0.8 57.3±0.8 60.1±0.8 51.5±0.8 50.5±0.8 62.3±0.8 63.0±0.8 61.4±0.8 66.9±0.8 67.6±0.8
48.0±1.1 43.1±1.0 43.9±1.0 34.0±0.9 32.1±1.0 47.2±1.1 47.0±1.0 45.2±1.0 51.3±1.1 50.0±1.0
"""


def half_width(values):
    return np.ptp(stats.ttest_1samp(values, 0).confidence_interval()) / 2


def test_the_published_average_ranks():
    sources = [[tuple(map(float, cell.split("±"))) for cell in line.split()] for line in PUBLISHED.strip().splitlines()]
    published = [4.04, 8.19, 5.31, 7.46, 9.58, 3.65, 3.96, 6.73, 3.58, 2.50]
    assert average_ranks(list(zip(*sources, strict=True))) == pytest.approx(published, abs=0.005)


def test_a_tie_does_not_chain():
    assert ranks([(90, 1), (89, 1), (88, 1)]) == [1.5, 1.5, 3]


def test_seeds_and_episodes_are_kept_apart():
    wobble = np.array([-0.01, 0.01] * 5)
    summary = summarize({seed: mean + wobble for seed, mean in enumerate((0.5, 0.6, 0.7))}, "episode")
    assert summary.mean == pytest.approx(0.6)
    assert summary.seed_ci95 == pytest.approx(0.248, abs=5e-4)
    assert summary.ci95 == pytest.approx(half_width(wobble))
    assert summarize({0: 0.5 + wobble}, "episode").seed_ci95 is None


def test_the_paired_difference_is_that_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    baseline = rng.random(30)
    ours = baseline + rng.normal(0.02, 0.01, 30)
    low, high = stats.ttest_rel(ours, baseline).confidence_interval()
    gain = paired_difference({0: ours}, {0: baseline})
    assert (gain.mean - gain.ci95, gain.mean + gain.ci95) == pytest.approx((low, high))
    assert paired_difference({0: ours, 1: ours}, {0: baseline, 2: baseline}).seed_ci95 is None


def test_an_incomplete_row_has_no_mean():
    small, large = ({seed: np.linspace(0, top, n) for seed in (0, 1)} for top, n in ((1, 3), (0.5, 30)))
    small, large, one_seed = (summarize(scores, "episode") for scores in (small, large, {0: large[0]}))
    assert mean_over_test_sets([small, large]).mean == pytest.approx(0.375)
    assert mean_over_test_sets([small, None]) is None
    assert mean_over_test_sets([small, one_seed]) is None
