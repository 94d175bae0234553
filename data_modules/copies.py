"""Keeps the copies of an image, and the images of a group, on one side of every comparison.

A duplicate group is a set of images that are linked by equal bytes, equal decoded pixels, being saved again or
resized, or a group such as a patient. Splits, episodes and estimates of accuracy all take duplicate groups whole.
Images are known by their content, so their names do not matter.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.ndimage import morphological_gradient
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor

from data_modules.batches import SPLITS, Split
from data_modules.seeding import digest
from data_modules.storage.cache import ImageCache
from data_modules.storage.files import short_hash

LEVEL = 256  # one of an image's 256 levels. Pixels are compared in integers, so that all machines find the same copies
SMALLEST = 32  # pixels on a side. Smaller images show too little to tell a copy from a similar image
NEAR = 5 * LEVEL  # the most distance between the 3×3 thumbnails of copies
CROWD = 8  # eight close neighbours suggest a fixed camera, and not copies
MOST_VERSIONS = 128  # more may be copies all the same, if they stand apart from the other images
MOST_SHARE_OF_CLASS = 1 / 3  # and make up no more than this of their class
AT_ONCE = 32  # images


def pixel_hashes(images: Iterable[Any]) -> np.ndarray:
    """N decoded images, as arrays or tensors -> (N, 1) int64."""
    return np.array([short_hash(np.asarray(image).tobytes()) for image in images], np.int64).reshape(-1, 1)


def find_resaved(images: ImageCache | Tensor, hashes: np.ndarray, labels: np.ndarray | None = None) -> list[list[int]]:
    """The pairs of images that differ only as lossy saving or resizing makes them differ.

    Args:
        images: (N, C, S, S) uint8.
        hashes: (N,) of their pixels. One image stands for all that have its hash.
        labels: (N,). With them, an image may have more versions than a `CROWD`.
    """
    numbers = np.sort(np.unique(hashes, return_index=True)[1])
    if images[numbers[:1]].shape[-1] < SMALLEST:
        return []
    thumbnails = np.concatenate([grey_of(cell_means(images[part].numpy(), side=3)) for part in batches_of(numbers)])
    points = thumbnails.reshape(len(numbers), -1) // LEVEL
    pairs = _near_pairs(points)
    if labels is not None:
        class_sizes = np.bincount(labels[numbers])[labels[numbers]]
        most_versions = np.minimum(class_sizes * MOST_SHARE_OF_CLASS, MOST_VERSIONS)
        pairs = np.unique(np.vstack([pairs, _pairs_in_clusters(points, most_versions)]), axis=0)
    candidates = numbers[pairs]

    copies = []
    for pairs in batches_of(candidates):
        first, second = images[pairs[:, 0]].numpy(), images[pairs[:, 1]].numpy()
        side = min(max(first.shape[-1] // 4, 16), 32)  # of the grid on which they are compared
        are_copies = _share_their_noise(first, second, side) & _agree_in_every_cell(first, second, side)
        copies += pairs[are_copies].tolist()
    return copies


def _near_pairs(points: np.ndarray) -> np.ndarray:
    """(N, D) -> (P, 2): the points that are `NEAR`, and three times nearer than a `CROWD` of others."""
    tree = KDTree(points)

    # An exact search is slow within a crowd. A rough one overestimates the crowd's distance, and so loses no pair.
    rough_distances, _ = tree.query(points, [CROWD + 1], eps=8, distance_upper_bound=3 * NEAR)
    rough_radius = np.minimum(NEAR, rough_distances[:, 0] / 3)
    has_neighbour = tree.query_ball_point(points, rough_radius, return_length=True) > 1  # each finds itself
    searched = np.flatnonzero(has_neighbour)

    distances, neighbours = tree.query(points[searched], CROWD + 1, distance_upper_bound=3 * NEAR)
    radius = np.minimum(NEAR, distances[:, -1:] / 3)
    is_pair = (distances < radius) & (neighbours != searched[:, None])
    row, rank = np.nonzero(is_pair)
    pairs = np.column_stack([searched[row], neighbours[row, rank]])
    return np.unique(np.sort(pairs), axis=0)


def _pairs_in_clusters(points: np.ndarray, most_versions: np.ndarray) -> np.ndarray:
    """(N, D) and (N,) -> (P, 2): links within each crowd that is three times nearer than all else, if not too large."""
    tree = KDTree(points)
    crowd_distances, _ = tree.query(points, [CROWD + 1], eps=8, distance_upper_bound=3 * NEAR)
    beyond, _ = tree.query(points, [MOST_VERSIONS + 1], eps=8, distance_upper_bound=NEAR)
    searched = np.flatnonzero(3 * crowd_distances[:, 0] < np.where(np.isinf(beyond[:, 0]), 9 * NEAR, beyond[:, 0]))

    pairs = [np.zeros((0, 2), np.int64)]
    for point in searched:
        distances, neighbours = tree.query(points[point], MOST_VERSIONS + 1, distance_upper_bound=3 * NEAR)
        sizes = np.arange(1, MOST_VERSIONS + 1)
        inner, outer = distances[:-1], distances[1:]
        is_apart = (inner < NEAR) & (outer > 3 * np.maximum(inner, LEVEL))
        if len(fitting := sizes[is_apart & (sizes > CROWD) & (sizes <= most_versions[point])]):
            cluster = neighbours[: fitting[-1]]
            partners = {*cluster[:CROWD], cluster.min()} - {point}  # the first one holds the whole cluster together
            pairs.append(np.sort([(point, partner) for partner in partners]))
    return np.vstack(pairs)


def _share_their_noise(first: np.ndarray, second: np.ndarray, side: int) -> np.ndarray:
    """(B, C, S, S) twice -> (B,). The noise of two shots adds up in their difference, and that of a copy cancels."""

    def grain(grey: np.ndarray) -> np.ndarray:
        steps = np.diff(grey, append=grey[..., -1:])  # from each pixel to the next
        return np.asarray(np.median(cell_means(steps**2, side), axis=(1, 2, 3)))

    one, other = grey_of(first), grey_of(second)
    larger_grain = np.maximum(grain(one), grain(other))
    return np.asarray(2 * grain(one - other) <= 3 * larger_grain + LEVEL**3)


def _agree_in_every_cell(first: np.ndarray, second: np.ndarray, side: int) -> np.ndarray:
    """(B, C, S, S) twice -> (B,)."""
    colours = np.stack([cell_means(first, side), cell_means(second, side)])  # (2, B, C, side, side)
    greys = grey_of(colours)

    # Two images with only a dot or two on a blank ground can agree by chance.
    ground = np.median(greys, axis=(3, 4), keepdims=True)
    ink = abs(greys - ground).sum((2, 3, 4))
    shows_enough = 50 * ink > side**2 * np.ptp(greys, axis=(2, 3, 4))
    agree = shows_enough.all(0)

    for cells, percent in ((greys, 2), (colours, 6)):  # JPEG keeps colour less well than brightness
        contrast = np.ptp(cells, axis=(3, 4), keepdims=True)
        edges = morphological_gradient(cells, (1, 1, 1, 3, 3))  # blur and ringing are strongest there
        scale = (contrast + 5 * edges).max(2, keepdims=True).min(0)
        difference = abs(cells[0] - cells[1])
        agree &= (100 * difference < percent * scale).all((1, 2, 3))
    return np.asarray(agree)


def cell_means(images: np.ndarray, side: int) -> np.ndarray:
    """(B, C, S, S) -> (B, C, side, side): the mean of each cell of a grid, times `LEVEL`."""
    starts = np.arange(side) * images.shape[-1] // side
    rows = np.stack([band.sum(2, np.int64) for band in np.split(images, starts[1:], axis=2)], axis=2)
    widths = np.diff(starts, append=images.shape[-1])
    return np.asarray(LEVEL * np.add.reduceat(rows, starts, axis=3) // np.outer(widths, widths))


def grey_of(images: np.ndarray) -> np.ndarray:
    """(..., C, H, W) -> (..., 1, H, W), times `LEVEL`: JPEG's brightness, or the mean of other channels."""
    channels = images.shape[-3]
    weights = np.array([[77, 150, 29] if channels == 3 else [LEVEL // channels] * channels], np.int64)
    return np.asarray(np.einsum("gc,...chw->...ghw", weights, images))


def batches_of(items: np.ndarray) -> list[np.ndarray]:
    return [items[start : start + AT_ONCE] for start in range(0, len(items), AT_ONCE)]


def find_duplicate_groups(
    hashes: np.ndarray, groups: Sequence[str] = (), pairs: Sequence[Sequence[int]] = ()
) -> np.ndarray:
    """(N, K) hashes, N groups with "" for none, and further links -> (N,) numbers that name the duplicate groups."""
    links = list(pairs)
    for keys in [*hashes.T.tolist(), groups]:
        first_with_key: dict[object, int] = {}
        for image, key in enumerate(keys):
            if key != "":
                links.append((image, first_with_key.setdefault(key, image)))
    ends = np.array(links, np.int32).reshape(-1, 2).T  # scipy 1.11 takes no wider indices
    graph = coo_array((np.ones(len(links)), ends), shape=(len(hashes), len(hashes)))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


@dataclass(frozen=True)
class Contents:
    """What a data module's splits hold. An item is an image, or in Meta-Dataset all images of a class.

    Attributes:
        hashes: (N, K) int64. The first depends on no decoder.
        sizes: (N,) images in each item.
        duplicate_groups: (N,) from `find_duplicate_groups`.
        assigned: The items that the folders, the lists or the seed put into each split.
    """

    names: Sequence[str]
    hashes: np.ndarray
    sizes: np.ndarray
    duplicate_groups: np.ndarray
    assigned: Mapping[Split, np.ndarray]

    @cached_property
    def is_linked(self) -> np.ndarray:
        """(N,) whether an item's duplicate group has other items."""
        return np.bincount(self.duplicate_groups)[self.duplicate_groups] > 1

    @cached_property
    def splits(self) -> dict[Split, np.ndarray]:
        """The items in use. A duplicate group in several splits stays only in the last, so the test set is whole."""
        last = np.zeros(len(self.duplicate_groups), int)
        for place, split in enumerate(SPLITS):
            last[self.duplicate_groups[self.assigned[split]]] = place
        in_use = {}
        for place, split in enumerate(SPLITS):
            items = self.assigned[split]
            is_in_last = last[self.duplicate_groups[items]] == place
            in_use[split] = items[is_in_last | ~self.is_linked[items]]
        return in_use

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
        return digest([*parts, digest(self.duplicate_groups.tolist())] if self.linked() else parts)[:16]

    def among(self, items: np.ndarray, *known: np.ndarray) -> np.ndarray:
        """Those of `items` whose duplicate group has one of the `known` hashes."""
        is_known = np.isin(self.hashes, np.concatenate(known, axis=None)).any(1)
        return items[np.isin(self.duplicate_groups[items], self.duplicate_groups[is_known])]
