"""Intervals over patients, scores by patient, and AUROC."""

import numpy as np
import pytest
import torch
from scipy import stats

from mnorm.analysis.classes import Answers, auroc
from mnorm.analysis.groups import by_group
from mnorm.analysis.intervals import class_weights, mean_interval, share_interval, wilson_interval


def test_with_equal_groups_the_interval_is_students_over_their_means():
    values = np.random.default_rng(0).normal(size=(7, 5))
    expected = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    assert mean_interval(values.ravel(), np.arange(35) // 5).interval == pytest.approx(expected)


@pytest.mark.parametrize("patients", [4, 12, 60])
@pytest.mark.parametrize(("a", "b"), [(0.1, 0.1), (0.9, 0.1), (18, 2)])
def test_the_interval_covers_the_truth_however_patients_differ(patients, a, b):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        groups = np.repeat(np.arange(patients), rng.integers(5, 40, patients))
        correct = rng.random(len(groups)) < rng.beta(a, b, patients)[groups]
        low, high = share_interval(correct, groups).interval
        covered += low <= a / (a + b) <= high
    assert covered >= 0.92 * 200  # two standard errors below 95%


def test_four_patients_who_are_all_right_prove_as_little_as_four_images():
    assert share_interval(np.ones(100), np.arange(100) // 25).interval == pytest.approx(wilson_interval(4, 4).interval)
    assert share_interval(np.ones(25), np.zeros(25)).interval == (0, 1)


def test_class_weights_give_the_balanced_accuracy():
    assert share_interval(np.array([1, 1, 1, 0]), weights=class_weights(np.array([0, 0, 0, 1]))).mean == 0.5


def test_auroc_is_the_mean_of_mann_whitneys_statistics():
    probabilities, labels = torch.rand(60, 4, dtype=torch.float64).softmax(1), torch.arange(60) % 3
    of_classes = [
        stats.mannwhitneyu(probabilities[labels == label, label], probabilities[labels != label, label]).statistic
        for label in range(3)
    ]
    assert auroc(probabilities, labels) == pytest.approx(np.mean(of_classes) / (20 * 40))
    assert auroc(probabilities, torch.zeros(60, dtype=torch.long)) is None


def test_each_patient_counts_once_and_gets_one_answer():
    of_class_1 = torch.tensor([0.9, 0.4, 0.4, 0.2, 0.6], dtype=torch.float64)
    probabilities, labels = torch.stack([1 - of_class_1, of_class_1], 1), torch.tensor([1, 1, 1, 0, 0])
    answers = Answers(None, labels, (probabilities.argmax(1) == labels).long(), None, None, np.array(list("aaabc")))
    scores = by_group(answers, probabilities, "patient")
    assert (scores["n"], scores["accuracy"]) == (3, pytest.approx((1 / 3 + 1 + 0) / 3))
    assert (scores["voted_accuracy"], scores["voted_auroc"]) == pytest.approx((2 / 3, 0.5))
    assert "voted_accuracy" not in by_group(answers._replace(groups=np.array(list("aabbc"))), probabilities, "patient")
