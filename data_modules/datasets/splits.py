"""Training, validation and test splits, and the seeded ones that are used where there is no official split.

Results store a split's `rule` and reports compare it, so the wording of a rule must not change.
"""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from data_modules.batches import SPLITS, Split
from data_modules.errors import DataError, truncated_list
from data_modules.seeding import shuffled
from data_modules.storage.files import normalize_name, normalize_path
from data_modules.storage.index import ImageIndex

VALIDATION_FRACTION = 0.1


class TaskClass(NamedTuple):
    """A class that episodes can draw. On Omniglot, each rotation of a character is a separate class."""

    label: int
    quarter_turns: int = 0


class ClassSplit(NamedTuple):
    """A few-shot split."""

    classes: dict[Split, list[TaskClass]]
    rule: str  # how the split was made, in words


class SourceSplit(NamedTuple):
    """A domain generalization split."""

    images: dict[int, tuple[list[int], list[int]]]  # for each source domain, its training and validation images
    rule: str  # how the split was made, in words


def unrotated(labels: dict[Split, list[int]]) -> dict[Split, list[TaskClass]]:
    return {split: [TaskClass(label) for label in split_labels] for split, split_labels in labels.items()}


def seeded_class_split(index: ImageIndex, seed: int, train: int, val: int) -> ClassSplit:
    """Draws `train` training classes and `val` validation classes. The rest are test classes."""
    order = shuffled(dict(enumerate(map(normalize_name, index.class_names))), seed)
    parts = (order[:train], order[train : train + val], order[train + val :])
    labels = {split: sorted(part) for split, part in zip(SPLITS, parts, strict=True)}
    return ClassSplit(unrotated(labels), f"classes drawn with split_seed {seed}")


def seeded_source_split(index: ImageIndex, sources: list[int], seed: int) -> SourceSplit:
    """Draws each source domain's validation images, independently of the other domains."""
    images = {}
    for domain in sources:
        numbers = np.flatnonzero(index.domains == domain).tolist()
        order = shuffled({number: normalize_path(index.names[number]) for number in numbers}, seed)
        held_out = max(1, round(len(order) * VALIDATION_FRACTION))
        images[domain] = sorted(order[held_out:]), sorted(order[:held_out])
    return SourceSplit(images, f"{VALIDATION_FRACTION:.0%} of each source held out with split_seed {seed}")


def check_disjoint_classes(index: ImageIndex, labels: Mapping[Split, Iterable[int]], where: object, fix: str) -> None:
    """Raises a `DataError` if a class, in any spelling, is in two splits."""
    names = {split: {normalize_name(n := index.class_names[i]): n for i in labels[split]} for split in labels}
    for first, second in combinations(names, 2):
        if shared := [name for key, name in names[first].items() if key in names[second]]:
            raise DataError(
                f"In {where}, {first} and {second} share the classes {truncated_list(shared)}. Few-shot learning "
                f"tests on unseen classes. {fix}"
            )
