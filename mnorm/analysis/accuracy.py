"""The record that a validation or test step gives, and the accuracy of many such."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnorm.analysis.intervals import Estimate, share_interval, student_interval, wilson_interval

Unit = Literal["episode", "image"]


class Scores(NamedTuple):
    """One entry for each of N episodes or images. A field that does not apply is None.

    Attributes:
        ids, correct, total, cross_entropy: Each (N,).
        ways: (N,), for episodes.
        labels: (N,), for images.
        logits: (N, classes), for images.
        features: (N, D), for images: the input of the head.
    """

    ids: Tensor
    correct: Tensor
    total: Tensor
    cross_entropy: Tensor
    ways: Any = None
    labels: Any = None
    logits: Any = None
    features: Any = None

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """Sorted by id. Each id counts once, so the repeats with which DDP pads its ranks change nothing."""
        ids = torch.cat([part.ids for part in parts])
        _, first_of_each = np.unique(ids.numpy(), return_index=True)
        fields = zip(*parts, strict=True)
        return cls._make(None if field[0] is None else torch.cat(field)[first_of_each] for field in fields)


class Evaluation(NamedTuple):
    """The result of evaluating a split. `groups` names each image's patient or other group, if some share one."""

    accuracy: Estimate
    cross_entropy: float
    scores: Scores
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, scores: Scores, unit: Unit, groups: np.ndarray | None = None) -> "Evaluation":
        """With an interval over the groups, or else Wilson's over the images, or Student's over the episodes."""
        if groups is not None:
            accuracy = share_interval(scores.correct.numpy(), groups)
        elif unit == "image":
            accuracy = wilson_interval(int(scores.correct.sum()), len(scores.ids))
        else:
            accuracy = student_interval((scores.correct.double() / scores.total).tolist())
        return cls(accuracy, fmean(scores.cross_entropy.tolist()), scores, groups)

    @property
    def rows(self) -> list[tuple[int, int, int, float]]:
        """As in scores.csv."""
        columns = (self.scores.ids, self.scores.correct, self.scores.total, self.scores.cross_entropy)
        return list(zip(*(column.tolist() for column in columns), strict=True))
