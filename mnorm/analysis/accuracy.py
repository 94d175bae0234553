"""Accuracy that keeps its per-episode or per-image scores, as a torchmetrics metric."""

from statistics import fmean
from typing import Literal, NamedTuple

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from mnorm.analysis.intervals import Estimate, student_interval, wilson_interval

Unit = Literal["episode", "image"]


class Scores(NamedTuple):
    """One entry per episode or image, each of shape (n,)."""

    ids: Tensor
    correct: Tensor
    total: Tensor
    cross_entropy: Tensor


class Evaluation(NamedTuple):
    """The result of evaluating a split. `rows` has the fields of `Scores` for each id, sorted by id."""

    accuracy: Estimate
    cross_entropy: float
    rows: list[tuple[int, int, int, float]]


class AccuracyWithInterval(Metric):
    """Accuracy with Student's t interval over episodes, or Wilson's binomial interval over images.

    Each id counts once, so the repeats with which DDP pads its ranks change nothing.
    """

    full_state_update = False
    higher_is_better = True

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self.unit = unit
        for column in Scores._fields:
            self.add_state(column, default=[], dist_reduce_fx="cat")

    def update(self, scores: Scores) -> None:
        for column, values in zip(Scores._fields, scores, strict=True):
            getattr(self, column).append(values.detach())

    def compute(self) -> Evaluation:
        columns = [dim_zero_cat(getattr(self, column)).tolist() for column in Scores._fields]
        rows = sorted({row[0]: row for row in zip(*columns, strict=True)}.values())
        shares = [correct / total for _, correct, total, _ in rows]
        accuracy = wilson_interval(round(sum(shares)), len(rows)) if self.unit == "image" else student_interval(shares)
        return Evaluation(accuracy, fmean(row[3] for row in rows), rows)
