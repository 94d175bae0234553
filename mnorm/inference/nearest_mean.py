"""A classifier that needs no training: the nearest class mean of a pretrained network's features, by cosine."""

import copy
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from mnorm.analysis.intervals import wilson_interval
from mnorm.backbones.factory import choose_architecture, create_backbone, lay_out_weights
from mnorm.backbones.pretrained import outside_a_run
from mnorm.inference.files import Examples

# The first three were chosen by `python -m benchmarks.photos`, on other images than those of the reported accuracy.
DEFAULT_WEIGHTS = "timm/vit_small_patch14_dinov2.lvd142m"
DEFAULT_IMAGE_SIZE = 224
SCALE = 30  # from cosines to logits
DOUBTFUL = 0.8  # an example looks mislabelled if the others give one other class this probability
EXAMPLES_AT_ONCE = 32


class Doubtful(NamedTuple):
    """An example that the other examples put into another class, with that probability."""

    path: Path
    label: str
    likelier: str
    probability: float


class LeaveOneOut(NamedTuple):
    """How well each example is classified by all the others. A class's only example cannot be tried.

    The images of a group, and copies, are left out together and count as one example.

    Attributes:
        accuracy: A fraction of the `n` examples that were tried, with Wilson's 95% `interval`.
        doubtful: Those that look mislabelled, the most doubtful first.
    """

    accuracy: float
    interval: tuple[float, float]
    n: int
    doubtful: list[Doubtful]


class NearestMean(nn.Module):
    """Resized images, (B, C, S, S) uint8 -> probabilities, (B, classes), once `adapt` has been called."""

    means: Tensor

    def __init__(self, pretrained: str, image_size: int, channels: int = 3, architecture: str | None = None) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]), outside_a_run():
            architecture = choose_architecture(architecture, pretrained, "")
            built = create_backbone(architecture, pretrained, channels, image_size, filters=0)
        self.standardize, self.network = built.standardize, built.network
        self.register_buffer("means", torch.empty(0))
        self.requires_grad_(False).eval()
        lay_out_weights(self)

    def features(self, images: Tensor) -> Tensor:
        """(B, C, S, S) -> (B, D), each of length 1."""
        return normalize(self.network(self.standardize(images)))

    def adapt(self, examples: Examples) -> Tensor:
        """Returns the examples' `leave_one_out`."""
        device, batches = self.means.device, examples.images.split(EXAMPLES_AT_ONCE)
        features = torch.cat([self.features(images.to(device)).cpu() for images in batches])
        self.means = normalize(class_sums(features, examples.labels)).to(device)
        return leave_one_out(features, examples.labels, examples.duplicate_groups)

    def forward(self, images: Tensor) -> Tensor:
        return (SCALE * self.features(images) @ self.means.T).softmax(1)

    def copy_on_cpu(self) -> "NearestMean":
        return copy.deepcopy(self).cpu()


def class_sums(features: Tensor, labels: Tensor) -> Tensor:
    """(N, D) -> (classes, D). A sum points the same way as the mean."""
    return one_hot(labels).T.to(features) @ features


def leave_one_out(features: Tensor, labels: Tensor, duplicate_groups: Tensor) -> Tensor:
    """(N, D), (N,), (N,) -> (N, classes): each example's probabilities, from the examples outside its unit.

    A class that has none outside the unit gets a probability of 0.
    """
    members = one_hot(labels).to(features)
    sums, counts, logits = members.T @ features, members.sum(0), torch.empty_like(members)
    for inside in duplicate_groups.argsort().split(duplicate_groups.unique(return_counts=True)[1].tolist()):
        means = normalize(sums - members[inside].T @ features[inside])
        logits[inside] = (SCALE * features[inside] @ means.T).masked_fill(counts == members[inside].sum(0), -torch.inf)
    return logits.softmax(1).nan_to_num()


def summarize(probabilities: Tensor, examples: Examples) -> LeaveOneOut | None:
    """Takes what `leave_one_out` gave. None if no class has two images that are not copies."""
    labels, classes = examples.labels.tolist(), examples.classes
    best, guesses = (part.tolist() for part in probabilities.max(1))
    right_in_unit: dict[int, list[bool]] = defaultdict(list)
    doubtful = []
    for number, (label, guess, unit) in enumerate(
        zip(labels, guesses, examples.duplicate_groups.tolist(), strict=True)
    ):
        if probabilities[number, label] > 0:
            right_in_unit[unit].append(guess == label)
            if guess != label and best[number] >= DOUBTFUL:
                doubtful.append(Doubtful(examples.paths[number], classes[label], classes[guess], best[number]))
    if not right_in_unit:
        return None
    accuracy = wilson_interval(sum(fmean(answers) for answers in right_in_unit.values()), len(right_in_unit))
    assert accuracy.interval is not None
    doubtful.sort(key=lambda example: -example.probability)
    return LeaveOneOut(accuracy.mean, accuracy.interval, len(right_in_unit), doubtful)
