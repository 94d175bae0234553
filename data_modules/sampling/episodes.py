"""Draws episodes: which classes, and which of their images."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_modules.batches import Episode, Split
from data_modules.datasets.splits import TaskClass
from data_modules.errors import DataError
from data_modules.seeding import draw_seed, random_state
from data_modules.storage.cache import ImageCache
from data_modules.storage.index import ImageIndex

ALL_DOMAINS = -1  # a domain number that stands for the images of every domain
Groups = dict[tuple[int, int], np.ndarray]  # the numbers of the images of each (label, domain)


class TooFewClasses(DataError):
    """A split cannot fill an episode. The data module adds the advice, since it knows the other splits."""


class Shape(NamedTuple):
    ways: int
    shots: int  # per class and support domain
    queries: int  # per class


class Layout(NamedTuple):
    """The domains that give an episode its support set, and the one that gives its queries."""

    support: tuple[int, ...] = (ALL_DOMAINS,)
    query: int = ALL_DOMAINS

    def needs(self, shape: Shape) -> dict[int, int]:
        """How many images each class must have, by domain."""
        needs = dict.fromkeys(self.support, shape.shots)
        return needs | {self.query: needs.get(self.query, 0) + shape.queries}


class EpisodeSampler:
    """The episodes of one split. Each picks a layout at random, then classes with enough images for it.

    Attributes:
        left_out: The classes with too few images for some layout, each with the reason.
    """

    def __init__(
        self,
        index: ImageIndex,
        cache: ImageCache,
        split: Split,
        classes: Sequence[TaskClass],
        shape: Shape,
        layouts: Sequence[Layout],
        seed: int,
    ) -> None:
        self.cache = cache
        self.split = split
        self.shape = shape
        self.layouts = layouts
        self.seed = seed
        self.images = images_by_class_and_domain(index)
        self.left_out: dict[str, str] = {}
        self.classes = [self._eligible_classes(index, classes, layout) for layout in layouts]

    def _eligible_classes(self, index: ImageIndex, classes: Sequence[TaskClass], layout: Layout) -> list[TaskClass]:
        """The classes that have enough images for an episode with this layout."""
        too_small = shortages(index, self.images, classes, layout, self.shape)
        reasons = {index.class_names[label]: reason for label, reason in sorted(too_small.items())}
        self.left_out |= reasons

        eligible = [task_class for task_class in classes if task_class.label not in too_small]
        if len(eligible) < self.shape.ways:
            raise TooFewClasses(self._too_few_classes_message(len(classes), len(eligible), reasons))
        return eligible

    def _too_few_classes_message(self, classes: int, eligible: int, reasons: dict[str, str]) -> str:
        ways, shots, queries = self.shape
        if not reasons:
            return f"The {self.split} split has {classes:,} classes, too few for {ways} ways."
        name, reason = next(iter(reasons.items()))
        return (
            f"Only {eligible} of the {classes:,} {self.split} classes can fill an episode of {ways} ways, {shots} "
            f"shots and {queries} queries: for example, {name} {reason}."
        )

    def __call__(self, number: int) -> Episode:
        rng = random_state(self.seed, self.split, number)
        ways, shots, queries = self.shape
        which = rng.randint(len(self.layouts))
        layout, eligible = self.layouts[which], self.classes[which]
        classes = [eligible[position] for position in rng.permutation(len(eligible))[:ways]]

        support, query = [], []
        for task_class in classes:
            # One draw per domain, so that no image is in both the support set and the queries.
            drawn = {
                domain: rng.permutation(self.images[task_class.label, domain])[:need]
                for domain, need in layout.needs(self.shape).items()
            }
            support.append(np.concatenate([drawn[domain][:shots] for domain in layout.support]))
            query.append(drawn[layout.query][-queries:])

        domains = torch.from_numpy(np.tile(np.arange(len(layout.support)).repeat(shots), ways))
        return Episode(
            *self._labelled(classes, support),
            *self._labelled(classes, query),
            ways=ways,
            support_domains=domains if len(layout.support) > 1 else None,
            number=number,
            seed=draw_seed(rng),
        )

    def _labelled(self, classes: list[TaskClass], images: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        pixels = self.cache[np.concatenate(images)]
        by_class = pixels.numpy().reshape(len(classes), -1, *pixels.shape[1:])  # a view; NumPy has less overhead
        for task_class, class_pixels in zip(classes, by_class, strict=True):
            if task_class.quarter_turns:
                class_pixels[:] = np.rot90(class_pixels, task_class.quarter_turns, (2, 3))
        return pixels, torch.from_numpy(np.arange(len(classes)).repeat(len(images[0])))


def shortages(
    index: ImageIndex, images: Groups, classes: Sequence[TaskClass], layout: Layout, shape: Shape
) -> dict[int, str]:
    """The labels of the classes that have too few images for an episode, each with the reason."""
    too_small = {}
    for label in {task_class.label for task_class in classes}:
        for domain, need in layout.needs(shape).items():
            if (have := len(images.get((label, domain), ()))) < need:
                where = "" if domain == ALL_DOMAINS else f" in {index.domain_names[domain]}"
                too_small[label] = f"has {have} images{where} and needs {need}"
    return too_small


def images_by_class_and_domain(index: ImageIndex) -> Groups:
    groups = defaultdict(list)
    for number, (label, domain) in enumerate(zip(index.labels.tolist(), index.domains.tolist(), strict=True)):
        if label >= 0:
            groups[label, domain].append(number)
            groups[label, ALL_DOMAINS].append(number)
    return {key: np.array(numbers) for key, numbers in groups.items()}
