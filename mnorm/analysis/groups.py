"""Scores in which a patient, slide or video counts once, however many images it has."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnorm.analysis.classes import Answers, auroc
from mnorm.analysis.intervals import share_interval


def by_group(answers: Answers, probabilities: Tensor | None, unit: str) -> dict[str, Any]:
    """The entry `by_group` of results.json. Empty if the images have no groups.

    `accuracy` is the mean of the groups' own accuracies. If every group has one class, each also gets one answer from
    the mean of its images' probabilities, (N, classes). `voted_accuracy` and `voted_auroc` score those answers.
    """
    if answers.groups is None:
        return {}
    _, first, group_of, sizes = np.unique(answers.groups, return_index=True, return_inverse=True, return_counts=True)
    accuracy = share_interval(answers.correct.numpy(), answers.groups, weights=1 / sizes[group_of])
    entry = {"unit": unit, "n": len(sizes), "accuracy": accuracy.mean, "interval": list(accuracy.interval or ())}

    labels = answers.labels[first]
    if probabilities is None or not torch.equal(labels[group_of], answers.labels):
        return entry
    sums = torch.zeros(len(sizes), probabilities.shape[1], dtype=probabilities.dtype)
    means = sums.index_add(0, torch.from_numpy(group_of), probabilities) / torch.from_numpy(sizes)[:, None]
    is_right = means.argmax(1) == labels
    return entry | {"voted_accuracy": is_right.double().mean().item(), "voted_auroc": auroc(means, labels)}
