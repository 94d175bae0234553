"""Scores for unbalanced classes, and calibration, against torchmetrics and against data of known temperature."""

import numpy as np
import pytest
import torch
from torchmetrics.functional import classification

from mnorm.analysis.accuracy import Evaluation, Scores
from mnorm.analysis.classes import Answers, Calibration, balanced_above_chance


def answers(logits, labels, features=None):
    return Answers(torch.arange(len(labels)), labels, (logits.argmax(1) == labels).long(), logits, features)


def overconfident(count, temperature):
    logits = 2 * torch.randn(count, 5) + torch.tensor([2.0, 0, 0, 0, -1])
    return answers(temperature * logits, logits.softmax(1).multinomial(1)[:, 0])


def test_the_scores_are_those_of_torchmetrics():
    given = overconfident(500, temperature=2)
    arguments = (given.logits, given.labels, 5)
    assert given.balanced_accuracy == pytest.approx(classification.multiclass_recall(*arguments).item())
    assert given.macro_f1 == pytest.approx(classification.multiclass_f1_score(*arguments).item())
    error = classification.multiclass_calibration_error(*arguments, n_bins=15).item()
    assert given.confidence(None)["calibration_error"] == pytest.approx(error, abs=1e-5)


def test_always_naming_the_largest_class_earns_nothing_and_an_absent_class_does_not_count():
    given = answers(torch.tensor([[0.0, 0, 1]] * 10), torch.tensor([2] * 9 + [0]))
    assert (given.balanced_accuracy, given.macro_f1) == pytest.approx((0.5, 18 / 19 / 2))


@pytest.mark.parametrize("sizes", [(25, 25, 25, 25), (206, 88, 33, 21), (300, 4)])
def test_a_guess_is_seldom_above_chance_and_a_fair_model_mostly_is(sizes):
    rng, classes = np.random.default_rng(0), len(sizes)
    labels = np.repeat(np.arange(classes), sizes)

    def share_above(right):
        return np.mean([balanced_above_chance(labels, rng.random(len(labels)) < right) for _ in range(1000)])

    for guesses in (np.full(classes, 1 / classes), np.array(sizes) / sum(sizes), np.eye(classes)[0]):
        assert share_above(guesses[labels]) < 0.07  # 0.025 but for rounding to whole images: four are right 1 in 16
    assert share_above(0.9) > 0.8


def test_the_least_confident_answers_are_dropped_first():
    logits = torch.tensor([[2.0, 0], [4, 0], [1, 0], [3, 0]])
    by_coverage = answers(logits, torch.tensor([1, 0, 1, 0])).confidence(None)["accuracy_by_coverage"]
    assert by_coverage == pytest.approx({"100%": 0.5, "90%": 0.5, "75%": 2 / 3, "50%": 1, "25%": 1})


def test_the_ranks_padding_counts_once():
    whole = overconfident(7, temperature=1)
    ones = torch.ones(7)
    scores = Scores(whole.ids, whole.correct, ones, ones, labels=whole.labels, logits=whole.logits)
    parts = [Scores(*(None if v is None else v[rows] for v in scores)) for rows in ([6, 0, 2, 4], [1, 3, 5, 6])]
    torch.testing.assert_close(Answers.of(Evaluation.of(Scores.joined(parts), "image")), whole)


@pytest.mark.parametrize("temperature", [0.3, 4])
def test_calibration_finds_the_temperature_and_mends_new_images(temperature):
    calibration, new = Calibration.of(overconfident(4000, temperature)), overconfident(4000, temperature)
    assert calibration.temperature == pytest.approx(temperature, rel=0.06)
    assert new.confidence(calibration)["calibration_error"] < 0.03 < 0.1 < new.confidence(None)["calibration_error"]


def test_a_few_validation_images_without_an_error_give_no_certainty():
    labels = torch.arange(8) % 2
    given = answers(9.0 * torch.eye(2)[labels], labels)
    assert given.probabilities(Calibration.of(given)).max().item() == pytest.approx(0.95, abs=1e-3)


def test_doubts_mark_what_is_far_from_every_class_and_few_ordinary_images():
    def clusters(labels):
        return 5 * torch.eye(16)[labels] + 0.5 * torch.randn(len(labels), 16)

    labels = torch.arange(600) % 3  # the fourth class has no validation image
    calibration = Calibration.of(answers(torch.eye(4)[labels], labels, clusters(labels)))
    sure = torch.eye(4)[labels]
    assert calibration.doubts(sure, clusters(labels)).count("unlike") < 20
    assert set(calibration.doubts(sure, clusters(labels + 8))) == {"unlike"}
    assert set(calibration.doubts(torch.eye(4)[[3] * 600], clusters(labels + 8))) == {""}
    assert calibration.doubts(torch.tensor([[0.7, 0.3, 0, 0], [0.9, 0.1, 0, 0]]), torch.eye(16)[[0, 0]]) == [
        "unsure",
        "",
    ]
    moved = calibration.with_examples(clusters(labels[:9] + 8), labels[:9])
    assert (moved.class_means[:3, 8:11].diag() > 0.6).all()
