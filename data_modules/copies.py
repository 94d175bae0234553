"""Keeps the copies of an image, and the images of a group, on one side of every comparison.

A unit is a set of images that are linked by equal bytes, equal decoded pixels or a group. Splits, episodes and
estimates of accuracy all take units whole. Images are known by their content, so their names do not matter.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from data_modules.batches import SPLITS, Split
from data_modules.seeding import digest
from data_modules.storage.files import short_hash


def pixel_hashes(images: Iterable[Any]) -> np.ndarray:
    """N decoded images, as arrays or tensors -> (N, 1) int64."""
    return np.array([short_hash(np.asarray(image).tobytes()) for image in images], np.int64).reshape(-1, 1)


def find_units(hashes: np.ndarray, groups: Sequence[str] = ()) -> np.ndarray:
    """(N, K) hashes, and N groups with "" for none -> (N,) numbers below N, equal for the images of a unit."""
    first: dict[tuple[int, object], int] = {}  # the first image with each hash or group
    links = [
        (image, first.setdefault((kind, key), image))
        for kind, keys in enumerate([*hashes.T.tolist(), groups])
        for image, key in enumerate(keys)
        if key != ""
    ]
    graph = coo_array((np.ones(len(links)), np.reshape(links, (-1, 2)).T), shape=(len(hashes), len(hashes)))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


@dataclass(frozen=True)
class Contents:
    """What a data module's splits hold. An item is an image, or in Meta-Dataset all images of a class.

    Attributes:
        hashes: (N, K) int64. The first depends on no decoder.
        sizes: (N,) images in each item.
        units: (N,) from `find_units`.
        assigned: The items that the folders, the lists or the seed put into each split.
    """

    names: Sequence[str]
    hashes: np.ndarray
    sizes: np.ndarray
    units: np.ndarray
    assigned: Mapping[Split, np.ndarray]

    @cached_property
    def is_linked(self) -> np.ndarray:
        """(N,) whether an item's unit has other items."""
        return np.bincount(self.units)[self.units] > 1

    @cached_property
    def splits(self) -> dict[Split, np.ndarray]:
        """The items in use. A unit in several splits stays only in the last of them, so the test set is whole."""
        last = np.zeros(len(self.units), int)
        for place, split in enumerate(SPLITS):
            last[self.units[self.assigned[split]]] = place
        return {
            split: (items := self.assigned[split])[~self.is_linked[items] | (last[self.units[items]] == place)]
            for place, split in enumerate(SPLITS)
        }

    def count(self, items: np.ndarray) -> int:
        return int(self.sizes[items].sum())

    def linked(self) -> dict[str, int]:
        """For each split that has any, its images with a copy or another image of their group, anywhere."""
        counts = {split: self.count(items[self.is_linked[items]]) for split, items in self.assigned.items()}
        return {split: count for split, count in counts.items() if count}

    def left_out(self) -> dict[str, int]:
        """For each split that lost any, the images that it lost to a later split."""
        counts = {split: self.count(self.assigned[split]) - self.count(self.splits[split]) for split in SPLITS}
        return {split: count for split, count in counts.items() if count}

    def fingerprint(self) -> str:
        parts = [digest(self.hashes[self.splits[split], 0].tolist()) for split in SPLITS]
        return digest([*parts, digest(self.units.tolist())] if self.linked() else parts)[:16]

    def among(self, items: np.ndarray, *known: np.ndarray) -> np.ndarray:
        """Those of `items` whose unit has one of the `known` hashes."""
        is_known = np.isin(self.hashes, np.concatenate(known, axis=None)).any(1)
        return items[np.isin(self.units[items], self.units[is_known])]


class SeenImages(NamedTuple):
    """The hashes of the images that a run learned from, which its checkpoints hold.

    Attributes:
        val: These chose the checkpoint, so they cannot test it either.
        copied: Those that the run itself tested on. There are none, unless its settings asked for a split that leaks.
    """

    train: np.ndarray
    val: np.ndarray
    copied: np.ndarray

    @classmethod
    def of(cls, contents: Contents) -> "SeenImages":
        train, val = (np.unique(contents.hashes[contents.splits[split]]) for split in SPLITS[:2])
        return cls(train, val, np.unique(contents.hashes[contents.among(contents.splits["test"], train, val)]))

    def as_tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(hashes) for name, hashes in self._asdict().items()}

    @classmethod
    def from_tensors(cls, stored: Mapping[str, Tensor]) -> "SeenImages":
        return cls(*(stored[name].cpu().numpy() for name in cls._fields))

    def in_test(self, contents: Contents) -> np.ndarray:
        return contents.among(contents.splits["test"], self.train, self.val)

    def new_in(self, split: Split, contents: Contents) -> np.ndarray:
        """The seen items that have come into a held-out split since the run."""
        if split == "test":
            seen, from_the_start = self.in_test(contents), self.copied
        else:
            seen, from_the_start = contents.among(contents.splits[split], self.train), self.val
        return np.setdiff1d(seen, contents.among(seen, from_the_start))
