"""Keeps the copies of an image, and the images of a group, on one side of every comparison.

A unit is a set of images that are linked by equal bytes, equal decoded pixels, being saved again or resized, or a
group. Splits, episodes and estimates of accuracy all take units whole. Images are known by their content, so their
names do not matter.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import morphological_gradient
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from data_modules.batches import SPLITS, Split
from data_modules.seeding import digest
from data_modules.storage.cache import ImageCache
from data_modules.storage.files import short_hash

RULE_VERSION = 1  # part of the key under which the pairs of `find_resaved` are cached
LEVEL = 256  # one of an image's 256 levels. Pixels are compared in integers, so that all machines find the same copies
SMALLEST = 32  # pixels on a side. Smaller images show too little to tell a copy from a similar image
NEAR = 5 * LEVEL  # the most distance between the 3×3 thumbnails of copies
CROWD = 8  # an image with so many others about as near as its nearest is a fixed camera's, and no copy
AT_ONCE = 32  # images


def pixel_hashes(images: Iterable[Any]) -> np.ndarray:
    """N decoded images, as arrays or tensors -> (N, 1) int64."""
    return np.array([short_hash(np.asarray(image).tobytes()) for image in images], np.int64).reshape(-1, 1)


def find_resaved(images: ImageCache | Tensor, hashes: np.ndarray) -> list[list[int]]:
    """The pairs of images that differ only as lossy saving or resizing makes them differ.

    Args:
        images: (N, C, S, S) uint8.
        hashes: (N,) of their pixels. One image stands for all that have its hash.
    """
    numbers = np.sort(np.unique(hashes, return_index=True)[1])
    if images[numbers[:1]].shape[-1] < SMALLEST:
        return []
    thumbnails = [_grey(_cells(images[part].numpy(), 3)) for part in _batches(numbers)]
    pairs = numbers[_near_pairs(np.concatenate(thumbnails).reshape(len(numbers), -1) // LEVEL)]
    return [
        pair
        for part in _batches(pairs)
        for pair in part[_are_alike(images[part[:, 0]].numpy(), images[part[:, 1]].numpy())].tolist()
    ]


def _near_pairs(points: np.ndarray) -> np.ndarray:
    """(N, D) -> (P, 2): the points that are `NEAR`, and three times nearer than a `CROWD` of others."""
    tree = KDTree(points)
    # An exact search is slow within a crowd. A rough one overestimates the crowd's distance, and so loses no pair.
    rough = tree.query(points, [CROWD + 1], eps=8, distance_upper_bound=3 * NEAR)[0][:, 0]
    own = np.flatnonzero(tree.query_ball_point(points, np.minimum(NEAR, rough / 3), return_length=True) > 1)
    distances, nearest = tree.query(points[own], CROWD + 1, distance_upper_bound=3 * NEAR)
    row, rank = np.nonzero((distances < np.minimum(NEAR, distances[:, -1:] / 3)) & (nearest != own[:, None]))
    return np.unique(np.sort(np.column_stack([own[row], nearest[row, rank]])), axis=0)


def _are_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """(B, C, S, S) twice -> (B,) whether they agree in every small cell, and have no sensor noise of their own."""
    side = min(max(first.shape[-1] // 4, 16), 32)
    one, other = (_grey(images) for images in (first, second))
    # The noise of two shots adds up in their difference. That of a copy cancels, or is smoothed away.
    steps = (np.diff(grey, append=grey[..., -1:]) for grey in (one, other, one - other))
    grains = [np.median(_cells(step**2, side), (1, 2, 3)) for step in steps]
    alike = 2 * grains[2] <= 3 * np.maximum(*grains[:2]) + LEVEL**3
    colours = np.stack([_cells(first, side), _cells(second, side)])
    greys = _grey(colours)
    ink = abs(greys - np.median(greys, (3, 4), keepdims=True)).sum((2, 3, 4))
    alike &= (50 * ink > side**2 * np.ptp(greys, axis=(2, 3, 4))).all(0)  # a dot or two can agree by chance
    for cells, percent in ((greys, 2), (colours, 6)):  # JPEG keeps colour less well than brightness
        contrast = np.ptp(cells, axis=(3, 4), keepdims=True)
        edges = morphological_gradient(cells, (1, 1, 1, 3, 3))  # blur and ringing are strongest there
        allowed = percent * (contrast + 5 * edges).max(2, keepdims=True).min(0)
        alike &= (100 * abs(cells[0] - cells[1]) < allowed).all((1, 2, 3))
    return np.asarray(alike)


def _cells(images: np.ndarray, side: int) -> np.ndarray:
    """(B, C, S, S) -> (B, C, side, side): the mean of each cell of a grid, times `LEVEL`."""
    starts = np.arange(side) * images.shape[-1] // side
    rows = np.stack([band.sum(2, np.int64) for band in np.split(images, starts[1:], axis=2)], axis=2)
    widths = np.diff(starts, append=images.shape[-1])
    return np.asarray(LEVEL * np.add.reduceat(rows, starts, axis=3) // np.outer(widths, widths))


def _grey(images: np.ndarray) -> np.ndarray:
    """(..., C, H, W) -> (..., 1, H, W), times `LEVEL`: JPEG's brightness, or the mean of other channels."""
    channels = images.shape[-3]
    weights = np.array([[77, 150, 29] if channels == 3 else [LEVEL // channels] * channels], np.int64)
    return np.asarray(np.einsum("gc,...chw->...ghw", weights, images))


def _batches(items: np.ndarray) -> list[np.ndarray]:
    return [items[start : start + AT_ONCE] for start in range(0, len(items), AT_ONCE)]


def find_units(hashes: np.ndarray, groups: Sequence[str] = (), pairs: Sequence[Sequence[int]] = ()) -> np.ndarray:
    """(N, K) hashes, N groups with "" for none, and further links -> (N,) numbers below N, equal within a unit."""
    first: dict[tuple[int, object], int] = {}  # the first image with each hash or group
    links: list[Sequence[int]] = [
        (image, first.setdefault((kind, key), image))
        for kind, keys in enumerate([*hashes.T.tolist(), groups])
        for image, key in enumerate(keys)
        if key != ""
    ]
    links += pairs
    ends = np.array(links, np.int32).reshape(-1, 2).T  # scipy 1.11 takes no wider indices
    graph = coo_array((np.ones(len(links)), ends), shape=(len(hashes), len(hashes)))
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
