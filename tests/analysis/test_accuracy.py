import pytest
import torch
from scipy import stats

from mnorm.analysis.accuracy import Evaluation, Scores
from mnorm.analysis.intervals import student_interval, wilson_interval


def test_students_interval():
    assert student_interval([0.5, 0.6, 0.7]).ci95 == pytest.approx(4.303 * 0.1 / 3**0.5, abs=1e-4)  # t from a table
    assert student_interval([0.5]).ci95 is None


@pytest.mark.parametrize(("correct", "n"), [(0, 10), (10, 10), (1, 1), (2409, 3929)])
def test_wilsons_interval(correct, n):
    expected = stats.binomtest(correct, n).proportion_ci(method="wilson")
    assert wilson_interval(correct, n).interval == pytest.approx(tuple(expected))


def test_episodes_weigh_alike_and_a_repeat_counts_once():
    steps = ([(2, 70, 100, 3)], [(0, 1, 2, 1), (1, 6, 10, 2)], [(0, 1, 2, 1)])
    evaluation = Evaluation.of(Scores.joined([Scores(*torch.tensor(rows).T) for rows in steps]), "episode")
    accuracy, cross_entropy, rows = evaluation.accuracy, evaluation.cross_entropy, evaluation.rows
    assert (accuracy.mean, accuracy.n, accuracy.ci95, cross_entropy) == pytest.approx((0.6, 3, 0.2484, 2), abs=1e-4)
    assert [row[0] for row in rows] == [0, 1, 2]
