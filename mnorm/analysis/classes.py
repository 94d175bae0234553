"""With fixed classes: scores that unbalanced classes cannot flatter, and how far a probability can be trusted."""

import math
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from mnorm.adaptation.labelling import UNSURE_BELOW
from mnorm.analysis.accuracy import Evaluation
from mnorm.analysis.intervals import Estimate, class_weights, share_interval

UNLIKE_SHARE = 0.01  # of the validation images, the least like any class
TEMPERATURES = (0.05, 20)
CALIBRATION_BINS = 15
COVERAGES = (100, 90, 75, 50, 25)  # percent


def balanced_accuracy(labels: np.ndarray, correct: np.ndarray) -> float:
    """The mean accuracy of the classes that have images."""
    sizes = np.bincount(labels)
    return float((np.bincount(labels, correct)[sizes > 0] / sizes[sizes > 0]).mean())


def balanced_estimate(labels: np.ndarray, correct: np.ndarray, groups: np.ndarray | None = None) -> Estimate:
    return share_interval(correct, groups, class_weights(labels))


def balanced_above_chance(labels: np.ndarray, correct: np.ndarray, groups: np.ndarray | None = None) -> bool:
    """Whether the balanced accuracy's 95% interval lies above 1 / classes, which is what any guess scores."""
    interval = balanced_estimate(labels, correct, groups).interval
    return interval is not None and interval[0] > 1 / len(np.unique(labels))


def auroc(probabilities: Tensor, labels: Tensor) -> float | None:
    """(N, classes) and (N,) -> the mean area under the ROC curve, of each class with images against the rest."""
    from torchmetrics.functional.classification import binary_auroc  # slow to import, and reports do not need it

    if len(classes := labels.unique()) < 2:
        return None
    return fmean(binary_auroc(probabilities[:, label], (labels == label).long()).item() for label in classes)


def macro_f1(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The mean F1 score of the classes that have images or were predicted."""
    mentions = np.bincount(np.concatenate([labels, predictions]))
    hits = np.bincount(labels[labels == predictions], minlength=len(mentions))
    return float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean())


class Answers(NamedTuple):
    """What a model gave for N images. A plug-in's own step may give neither logits nor features.

    Attributes:
        logits: (N, classes).
        features: (N, D), the input of the head.
        groups: (N,), as in `Evaluation`.
    """

    ids: Tensor
    labels: Tensor
    correct: Tensor
    logits: Any
    features: Any
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, evaluation: Evaluation) -> "Answers | None":
        """None for episodes."""
        scores = evaluation.scores
        if scores.labels is None:
            return None
        return cls(scores.ids, scores.labels, scores.correct, scores.logits, scores.features, evaluation.groups)

    @property
    def balanced_accuracy(self) -> float:
        return balanced_accuracy(self.labels.numpy(), self.correct.numpy())

    @property
    def balanced_above_chance(self) -> bool:
        return balanced_above_chance(self.labels.numpy(), self.correct.numpy(), self.groups)

    @property
    def balanced_interval(self) -> tuple[float, float] | None:
        return balanced_estimate(self.labels.numpy(), self.correct.numpy(), self.groups).interval

    @property
    def macro_f1(self) -> float | None:
        return None if self.logits is None else macro_f1(self.labels.numpy(), self.logits.argmax(1).numpy())

    def probabilities(self, calibration: "Calibration | None") -> Tensor:
        """(N, classes), in float64, where confident answers do not tie at 1."""
        return (self.logits.double() / (calibration.temperature if calibration else 1)).softmax(1)

    def confidence(self, calibration: "Calibration | None") -> dict[str, Any]:
        """The entry `confidence` of results.json.

        `mean` is that of the probability of each answer, and `calibration_error` its expected gap to the accuracy.
        `accuracy_by_coverage` is the accuracy on the most confident share of the images. A calibrated model also has
        its `temperature`, the shares of the images that are `unsure` and `unlike`, and `accuracy_of_the_rest`.
        """
        if self.logits is None:
            return {}
        probabilities, correct = self.probabilities(calibration), self.correct.double()
        confidence = probabilities.amax(1)
        bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
        ranked = correct[confidence.argsort(descending=True, stable=True)]
        entry = {
            "mean": confidence.mean().item(),
            "calibration_error": bins.bincount(confidence - correct).abs().sum().item() / len(correct),
            "accuracy_by_coverage": {
                f"{c}%": ranked[: math.ceil(c * len(ranked) / 100)].mean().item() for c in COVERAGES
            },
        }
        if calibration is None:
            return entry
        doubts = np.array(calibration.doubts(probabilities, self.features))
        return entry | {
            "temperature": calibration.temperature,
            "unsure": float((doubts == "unsure").mean()),
            "unlike": float((doubts == "unlike").mean()),
            "accuracy_of_the_rest": correct[doubts == ""].mean().item() if "" in doubts else None,
        }


class Calibration(NamedTuple):
    """What the validation images say about a model's answers. It changes no answer.

    Attributes:
        temperature: Divides the logits (Guo et al., 2017).
        class_means: (classes, D), the direction of each class's features. Zero for a class that had no image.
        least_likeness: An image is unlike any class if its features' cosine with each class's mean is below this.
    """

    temperature: float
    class_means: Tensor | None = None
    least_likeness: float = -1

    @classmethod
    def of(cls, answers: Answers) -> "Calibration | None":
        if answers.logits is None or not answers.logits.isfinite().all():
            return None
        temperature = _best_temperature(answers.logits.double(), answers.labels)
        if answers.features is None:
            return cls(temperature)
        return cls.of_features(answers.features, answers.labels, answers.logits.shape[1], temperature)

    @classmethod
    def of_features(cls, features: Tensor, labels: Tensor, classes: int, temperature: float = 1) -> "Calibration":
        """From the features, (N, D), and labels, (N,), of ordinary images."""
        features = normalize(features.float())
        sums = features.new_zeros(classes, features.shape[1]).index_add(0, labels, features)
        # A new image has no part in its class's mean, so here too each is left out of it.
        to_own = (features * normalize(sums[labels] - features)).sum(1, keepdim=True)
        likeness = (features @ normalize(sums).T).scatter(1, labels[:, None], to_own).amax(1)
        return cls(temperature, normalize(sums), likeness.quantile(UNLIKE_SHARE, interpolation="lower").item())

    def with_examples(self, features: Tensor, labels: Tensor) -> "Calibration":
        """Labelled examples from a new site, (N, D) and (N,), move their classes' means half way to their own."""
        if self.class_means is None:
            return self
        sums = torch.zeros_like(self.class_means).index_add(0, labels, normalize(features.float()))
        return self._replace(class_means=normalize(self.class_means + normalize(sums)))

    def unlikeness(self, probabilities: Tensor, features: Tensor) -> Tensor:
        """(B, classes) and (B, D) -> (B,): the cosine distance from the nearest class's mean, where 1 is the limit.

        It is 0 for an image whose likeliest class has no mean.
        """
        assert self.class_means is not None
        means = self.class_means.to(features.device)
        likeness = (normalize(features.float()) @ means.T).amax(1)
        has_mean = means.abs().amax(1).sign()[probabilities.argmax(1)]
        return has_mean * (1 - likeness) / max(1 - self.least_likeness, 1e-6)

    def doubts(self, probabilities: Tensor, features: Tensor | None) -> list[str]:
        """(B, classes) and (B, D) -> for each image "unlike" any class, or else "unsure", or else ""."""
        doubts = np.where(probabilities.amax(1).cpu() < UNSURE_BELOW, "unsure", "")
        if features is not None and self.class_means is not None:
            doubts = np.where(self.unlikeness(probabilities, features).cpu() > 1, "unlike", doubts)
        return list(doubts.tolist())


def _best_temperature(logits: Tensor, labels: Tensor) -> float:
    """With Platt's smoothed targets, since N images without an error are no proof that there will be none."""

    def loss(log_temperature: float) -> float:
        return cross_entropy(logits / math.exp(log_temperature), labels, label_smoothing=1 / (len(labels) + 2)).item()

    return math.exp(minimize_scalar(loss, bounds=np.log(TEMPERATURES), method="bounded").x)
