"""A classifier that needs no training: the nearest class mean of a pretrained network's features, by cosine."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from mnorm.analysis.intervals import wilson_interval
from mnorm.backbones.factory import choose_architecture, create_backbone

# The first three were chosen by `python -m benchmarks.photos`, on other images than those of the reported accuracy.
DEFAULT_WEIGHTS = "timm/vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224
SCALE = 30  # from cosines to logits
DOUBTFUL = 0.8  # an example looks mislabelled if the others give one other class this probability


class Doubtful(NamedTuple):
    """An example that the other examples put into another class, with that probability."""

    path: Path
    label: str
    likelier: str
    probability: float


class LeaveOneOut(NamedTuple):
    """How well each example is classified by all the others. A class's only example cannot be tried.

    Attributes:
        accuracy: A fraction of the `n` examples that were tried, with Wilson's 95% `interval`.
        doubtful: Those that look mislabelled, the most doubtful first.
    """

    accuracy: float
    interval: tuple[float, float]
    n: int
    doubtful: list[Doubtful]


class NearestMean(nn.Module):
    """Resized images, (B, 3, S, S) uint8 -> probabilities, (B, classes), once `adapt` has been called."""

    means: Tensor

    def __init__(self, pretrained: str, image_size: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            built = create_backbone(choose_architecture(None, pretrained, ""), pretrained, 3, image_size, filters=0)
        self.standardize, self.network = built.standardize, built.network
        self.register_buffer("means", torch.empty(0))
        self.requires_grad_(False).eval()

    def features(self, images: Tensor) -> Tensor:
        """(B, 3, S, S) -> (B, D), each of length 1."""
        return normalize(self.network(self.standardize(images)))

    def adapt(self, batches: Iterable[Tensor], labels: Tensor) -> Tensor:
        """Takes the examples' images in batches, and their labels, (N,). Returns their `leave_one_out`."""
        features = torch.cat([self.features(images.to(labels.device)) for images in batches])
        self.means = normalize(class_sums(features, labels))
        return leave_one_out(features, labels)

    def forward(self, images: Tensor) -> Tensor:
        return (SCALE * self.features(images) @ self.means.T).softmax(1)


def class_sums(features: Tensor, labels: Tensor) -> Tensor:
    """(N, D) -> (classes, D). A sum points the same way as the mean."""
    return one_hot(labels).T.to(features) @ features


def leave_one_out(features: Tensor, labels: Tensor) -> Tensor:
    """(N, D) and (N,) -> (N, classes): each example's probabilities, with its own class's mean made without it."""
    sums = class_sums(features, labels)
    own = (features * normalize(sums[labels] - features)).sum(1, keepdim=True)
    return (SCALE * (features @ normalize(sums).T).scatter(1, labels[:, None], own)).softmax(1)


def summarize(probabilities: Tensor, labels: Tensor, files: Sequence[Path], classes: list[str]) -> LeaveOneOut | None:
    """Takes what `leave_one_out` gave. None if every class has one example."""
    tried = (labels.bincount()[labels] > 1).nonzero().flatten().tolist()
    if not tried:
        return None
    (best, guesses), truths = (part.tolist() for part in probabilities.max(1)), labels.tolist()
    wrong = sorted((n for n in tried if guesses[n] != truths[n]), key=lambda n: -best[n])
    doubtful = [Doubtful(files[n], classes[truths[n]], classes[guesses[n]], best[n]) for n in wrong]
    accuracy = wilson_interval(len(tried) - len(wrong), len(tried))
    assert accuracy.interval is not None
    return LeaveOneOut(accuracy.mean, accuracy.interval, len(tried), [d for d in doubtful if d.probability >= DOUBTFUL])
