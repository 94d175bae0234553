"""Meta-Dataset's variable-way, variable-shot episodes (section 3.2 of its paper)."""

import math
from typing import NamedTuple

import numpy as np

from data_modules.batches import Split
from data_modules.datasets.meta_dataset.specs import MIN_WAYS, SourceSpec

MAX_QUERIES = 10  # per class
MAX_CONTRIBUTION = 100  # the most that one class adds to the support budget


class Limits(NamedTuple):
    ways: int = 50
    support: int = 500


class Draw(NamedTuple):
    """One class of an episode, and which of its images serve as support and as queries."""

    class_id: int
    support: np.ndarray
    queries: np.ndarray


def usable_groups(spec: SourceSpec, split: Split) -> list[list[int]]:
    """The split's groups of classes. Drops classes with under 2 images, then groups with under MIN_WAYS classes."""
    groups = [[class_id for class_id in group if spec.sizes[class_id] >= 2] for group in spec.groups[split]]
    return [group for group in groups if len(group) >= MIN_WAYS]


def draw_episode(spec: SourceSpec, groups: list[list[int]], limits: Limits, rng: np.random.RandomState) -> list[Draw]:
    group = groups[rng.randint(len(groups))]
    most = min(limits.ways, len(group))
    ways = most if spec.whole_groups else rng.randint(MIN_WAYS, most + 1)
    classes = rng.permutation(group)[:ways].tolist()

    sizes = np.array([spec.sizes[class_id] for class_id in classes])
    queries = min(MAX_QUERIES, int(sizes.min()) // 2)
    spare = sizes - queries
    budget = min(limits.support, np.floor(rng.uniform() * np.minimum(MAX_CONTRIBUTION, spare) + 1).sum())
    shares = sizes * np.exp(rng.uniform(math.log(0.5), math.log(2), ways))
    shots = np.minimum(np.floor(shares / shares.sum() * (budget - ways)).astype(int) + 1, spare)

    # Draw from the whole class, since neighbouring records may be frames of one video.
    chosen = [rng.permutation(size)[: count + queries] for size, count in zip(sizes, shots, strict=True)]
    return [Draw(c, images[queries:], images[:queries]) for c, images in zip(classes, chosen, strict=True)]
