"""Draws Meta-Dataset's variable-way, variable-shot episodes (section 3.2 of its paper), and decodes their images."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_modules.batches import Episode, Split
from data_modules.copies import pixel_hashes
from data_modules.datasets.meta_dataset.sources import Source
from data_modules.datasets.meta_dataset.specs import MIN_WAYS, SourceSpec
from data_modules.errors import DataError
from data_modules.sampling.loading import BatchSlice
from data_modules.seeding import draw_seed, random_state
from data_modules.storage.decoding import Preprocessing

MAX_QUERIES = 10  # per class
MAX_CONTRIBUTION = 100  # the most that one class adds to the support budget


class LargestEpisode(NamedTuple):
    ways: int = 50
    support: int = 500


class Draw(NamedTuple):
    """One class of an episode, and which of its images serve as support and as queries."""

    class_id: int
    support: np.ndarray
    queries: np.ndarray


def usable_groups(spec: SourceSpec, split: Split, without: Collection[int] = ()) -> list[list[int]]:
    """The split's groups of classes. Drops classes with under 2 images, then groups with under MIN_WAYS classes."""
    groups = [[c for c in group if spec.sizes[c] >= 2 and c not in without] for group in spec.groups[split]]
    return [group for group in groups if len(group) >= MIN_WAYS]


def draw_episode(
    spec: SourceSpec, groups: list[list[int]], largest: LargestEpisode, rng: np.random.RandomState
) -> list[Draw]:
    group = groups[rng.randint(len(groups))]
    most = min(largest.ways, len(group))
    ways = most if spec.whole_groups else rng.randint(MIN_WAYS, most + 1)
    classes = rng.permutation(group)[:ways].tolist()

    sizes = np.array([spec.sizes[class_id] for class_id in classes])
    queries = min(MAX_QUERIES, int(sizes.min()) // 2)
    spare = sizes - queries
    budget = min(largest.support, np.floor(rng.uniform() * np.minimum(MAX_CONTRIBUTION, spare) + 1).sum())
    shares = sizes * np.exp(rng.uniform(math.log(0.5), math.log(2), ways))
    shots = np.minimum(np.floor(shares / shares.sum() * (budget - ways)).astype(int) + 1, spare)

    # Draw from the whole class, since neighbouring records may be frames of one video.
    chosen = [rng.permutation(size)[: count + queries] for size, count in zip(sizes, shots, strict=True)]
    return [Draw(c, images[queries:], images[:queries]) for c, images in zip(classes, chosen, strict=True)]


@dataclass
class VariableEpisodes:
    """The episodes of one split."""

    sources: dict[str, Source]
    groups: dict[str, list[list[int]]]
    split: Split
    seed: int
    largest: LargestEpisode
    preprocessing: Preprocessing
    episodes_per_source: int
    keep_apart: bool

    def training_batch(self, part: BatchSlice) -> list[Episode]:
        names, rngs = list(self.sources), {n: random_state(self.seed, self.split, n) for n in part.items}
        return [self._episode(names[rng.randint(len(names))], number, rng) for number, rng in rngs.items()]

    def evaluation_batch(self, number: int) -> list[Episode]:
        position, within = divmod(number, self.episodes_per_source)
        name = list(self.sources)[position]
        # Seeded by the source's name, so that a source's episodes do not depend on which others are tested.
        return [self._episode(name, number, random_state(self.seed, self.split, name, within))]

    def _episode(self, name: str, number: int, rng: np.random.RandomState) -> Episode:
        source = self.sources[name]
        draws = draw_episode(source.spec, self.groups[name], self.largest, rng)
        support = self._labelled(source.images(draw.class_id, draw.support) for draw in draws)
        queries, labels = self._labelled(source.images(draw.class_id, draw.queries) for draw in draws)
        if self.keep_apart:  # the images are too many to hash beforehand, so copies are found here
            is_new = torch.from_numpy(~np.isin(pixel_hashes(queries), pixel_hashes(support[0]))[:, 0])
            if not is_new.any():
                raise DataError(f"All queries of an episode of {name} are copies of its support set. Convert it again.")
            queries, labels = queries[is_new], labels[is_new]
        classes = torch.tensor([self._numbers[name, draw.class_id] for draw in draws])
        return Episode(*support, queries, labels, len(draws), number=number, seed=draw_seed(rng), classes=classes)

    @cached_property
    def _numbers(self) -> dict[tuple[str, int], int]:
        classes = ((name, one) for name, source in self.sources.items() for one in source.spec.classes(self.split))
        return {one: number for number, one in enumerate(classes)}

    def _labelled(self, classes: Iterable[Iterable[Image.Image]]) -> tuple[Tensor, Tensor]:
        # Each image is shrunk as soon as it is decoded: a full-size episode would take gigabytes.
        pairs = [(self.preprocessing(image), label) for label, images in enumerate(classes) for image in images]
        pixels, labels = zip(*pairs, strict=True)
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), torch.tensor(labels)
