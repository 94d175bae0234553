"""Draws episodes: which classes, and which of their images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_modules.batches import Episode, Split
from data_modules.copies import Contents
from data_modules.datasets.splits import TaskClass
from data_modules.seeding import draw_seed, random_state
from data_modules.storage.cache import ImageCache
from data_modules.storage.index import ImageIndex

ALL_DOMAINS = -1  # a domain number that stands for the images of every domain
Pools = dict[TaskClass, dict[int, np.ndarray]]  # the numbers of some classes' images, by domain


class Shape(NamedTuple):
    ways: int
    shots: int  # per class and support domain
    queries: int  # per class


class Sides(NamedTuple):
    """The domains that give an episode its support set, and the one that gives its queries."""

    support: tuple[int, ...] = (ALL_DOMAINS,)
    query: int = ALL_DOMAINS

    def needs(self, shape: Shape) -> dict[int, int]:
        """How many images each class must have, by domain."""
        needs = dict.fromkeys(self.support, shape.shots)
        return needs | {self.query: needs.get(self.query, 0) + shape.queries}

    def masks(self, domains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(N,) images' domains -> which of them can be support images, and which queries."""
        support, query = (np.isin(domains, side) | (ALL_DOMAINS in side) for side in (self.support, [self.query]))
        return support, query


class EpisodeSampler:
    """The episodes of one split. Each picks one of `sides` at random, then classes with enough images for it.

    Attributes:
        left_out: The classes with too few images for some of the sides, each with the reason.
        shortage: Why no episode can be filled, or None.
    """

    def __init__(
        self,
        index: ImageIndex,
        cache: ImageCache,
        contents: Contents,
        split: Split,
        classes: Sequence[TaskClass],
        shape: Shape,
        sides: Sequence[Sides],
        seed: int,
    ) -> None:
        self.cache = cache
        self.duplicate_groups = contents.duplicate_groups
        self.split = split
        self.shape = shape
        self.sides = sides
        self.seed = seed
        self.numbers = {one: number for number, one in enumerate(sorted(classes))}
        self.images = _by_class_and_domain(index, contents.splits[split])
        sizes = np.bincount(self.duplicate_groups[contents.splits[split]], minlength=len(self.duplicate_groups))
        self.smallest_first = sizes * len(sizes) + np.arange(len(sizes))  # a rank for each unit, without ties

        self.classes: list[list[TaskClass]] = []
        self.left_out: dict[str, str] = {}
        self.shortage: str | None = None
        for side in sides:
            too_small = self._too_small(index, sorted({label for label, _ in classes}), side)
            reasons = {index.class_names[label]: reason for label, reason in sorted(too_small.items())}
            self.left_out |= reasons
            self.classes.append(eligible := [one for one in classes if one.label not in too_small])
            if len(eligible) < shape.ways:
                example = next((f": for example, {name} {reason}" for name, reason in reasons.items()), "")
                self.shortage = (
                    f"The {split} split has {len(classes):,} classes, of which {len(eligible):,} have enough images, "
                    f"and an episode needs {shape.ways}{example}."
                )

    def __call__(self, number: int) -> Episode:
        rng = random_state(self.seed, self.split, number)
        ways, shots, count = self.shape
        which = rng.randint(len(self.sides))
        sides, eligible = self.sides[which], self.classes[which]
        classes = [eligible[position] for position in rng.permutation(len(eligible))[:ways]]
        needs = sides.needs(self.shape)
        pools = {one: {domain: rng.permutation(self.images[one.label, domain]) for domain in needs} for one in classes}

        for rank in self._support_ranks(rng):
            support, queries = self._take(pools, sides, rank)
            if all(len(of_class) == count for of_class in queries):
                break

        domains = torch.from_numpy(np.tile(np.arange(len(sides.support), dtype=np.int64).repeat(shots), ways))
        return Episode(
            *self._labelled(classes, support),
            *self._labelled(classes, queries),
            ways=ways,
            support_domains=domains if len(sides.support) > 1 else None,
            number=number,
            seed=draw_seed(rng),
            classes=torch.tensor([self.numbers[one] for one in classes]),
        )

    def _support_ranks(self, rng: np.random.RandomState) -> Iterator[np.ndarray | None]:
        """The ways to pick the support images. The next is tried if one leaves too few images for the queries."""
        yield None  # as they were drawn
        yield rng.permutation(len(self.duplicate_groups))  # group by group, which uses up fewer groups
        yield self.smallest_first  # `_too_small` has checked that this leaves enough

    def _take(self, pools: Pools, sides: Sides, rank: np.ndarray | None) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Each class's support images, by the `rank` of their groups, and its queries, from other groups."""
        # By quarter turns, since a rotated image is no copy.
        in_support = np.zeros((4, len(self.duplicate_groups)), bool)
        support, queries = [], []
        for (_, turns), images in pools.items():
            ordered = (images[domain] for domain in sides.support)
            if rank is not None:
                ordered = (
                    of_class[np.argsort(rank[self.duplicate_groups[of_class]], kind="stable")] for of_class in ordered
                )
            support.append(np.concatenate([of_class[: self.shape.shots] for of_class in ordered]))
            in_support[turns, self.duplicate_groups[support[-1]]] = True
        for (_, turns), images in pools.items():
            of_class = images[sides.query]
            queries.append(of_class[~in_support[turns, self.duplicate_groups[of_class]]][: self.shape.queries])
        return support, queries

    def _too_small(self, index: ImageIndex, labels: list[int], sides: Sides) -> dict[int, str]:
        """The labels of the classes that cannot fill an episode, each with the reason."""
        reasons, needs = {}, sides.needs(self.shape)
        for label in labels:
            for domain, need in needs.items():
                if (have := len(self.images.get((label, domain), ()))) < need:
                    where = "" if domain == ALL_DOMAINS else f" in {index.domain_names[domain]}"
                    reasons[label] = f"has {have} images{where} and needs {need}"
        pools = {TaskClass(n): {domain: self.images[n, domain] for domain in needs} for n in labels if n not in reasons}
        for (label, _), queries in zip(pools, self._take(pools, sides, self.smallest_first)[1], strict=True):
            if len(queries) < self.shape.queries:
                reasons[label] = (
                    f"has {len(queries)} images besides the support set, its copies and its groups, "
                    f"and needs {self.shape.queries} as queries"
                )
        return reasons

    def _labelled(self, classes: list[TaskClass], images: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        pixels = self.cache[np.concatenate(images)]
        by_class = pixels.numpy().reshape(len(classes), -1, *pixels.shape[1:])  # a view; NumPy has less overhead
        for task_class, class_pixels in zip(classes, by_class, strict=True):
            if task_class.quarter_turns:
                class_pixels[:] = np.rot90(class_pixels, task_class.quarter_turns, (2, 3))
        return pixels, torch.arange(len(classes)).repeat_interleave(len(images[0]))


def _by_class_and_domain(index: ImageIndex, images: np.ndarray) -> dict[tuple[int, int], np.ndarray]:
    cells = defaultdict(list)
    for number, label, domain in np.stack([images, index.labels[images], index.domains[images]], 1).tolist():
        cells[label, domain].append(number)
        cells[label, ALL_DOMAINS].append(number)
    return {key: np.array(numbers) for key, numbers in cells.items()}
