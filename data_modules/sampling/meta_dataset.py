"""Builds Meta-Dataset's episodes, decoding the drawn images on the fly."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_modules.batches import Episode, Split
from data_modules.datasets.meta_dataset.sources import Source
from data_modules.sampling.loading import Part
from data_modules.sampling.variable_shots import Limits, draw_episode
from data_modules.seeding import draw_seed, random_state
from data_modules.storage.decoding import Preprocessing


@dataclass
class Sampler:
    """The episodes of one split."""

    sources: dict[str, Source]
    groups: dict[str, list[list[int]]]
    split: Split
    seed: int
    limits: Limits
    preprocessing: Preprocessing
    episodes_per_source: int

    def training_batch(self, part: Part) -> list[Episode]:
        names, rngs = list(self.sources), {n: random_state(self.seed, self.split, n) for n in part.items}
        return [self._episode(names[rng.randint(len(names))], number, rng) for number, rng in rngs.items()]

    def evaluation_batch(self, number: int) -> list[Episode]:
        position, within = divmod(number, self.episodes_per_source)
        name = list(self.sources)[position]
        # Seeded by the source's name, so that a source's episodes do not depend on which others are tested.
        return [self._episode(name, number, random_state(self.seed, self.split, name, within))]

    def _episode(self, name: str, number: int, rng: np.random.RandomState) -> Episode:
        source = self.sources[name]
        draws = draw_episode(source.spec, self.groups[name], self.limits, rng)
        support = self._labelled(source.images(draw.class_id, draw.support) for draw in draws)
        queries = self._labelled(source.images(draw.class_id, draw.queries) for draw in draws)
        return Episode(*support, *queries, ways=len(draws), number=number, seed=draw_seed(rng))

    def _labelled(self, classes: Iterable[Iterable[Image.Image]]) -> tuple[Tensor, Tensor]:
        # Each image is shrunk as soon as it is decoded: a full-size episode would take gigabytes.
        pairs = [(self.preprocessing(image), label) for label, images in enumerate(classes) for image in images]
        pixels, labels = zip(*pairs, strict=True)
        return torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2), torch.tensor(labels)
