"""Draws batches of images from domains."""

import numpy as np
import torch

from data_modules.batches import ImageBatch
from data_modules.sampling.loading import Part
from data_modules.seeding import draw_seed, random_state
from data_modules.storage.cache import ImageCache


class BalancedBatches:
    """Training batches that take images from the source domains in turn. Each domain is reshuffled every epoch."""

    def __init__(self, cache: ImageCache, labels: np.ndarray, sources: list[np.ndarray], seed: int) -> None:
        self.cache = cache
        self.labels = labels
        self.sources = sources
        self.seed = seed
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # caches each domain's current epoch and its order

    def _image(self, item: int) -> int:
        position, domain = divmod(item, len(self.sources))
        epoch, offset = divmod(position, len(self.sources[domain]))
        if domain not in self._orders or self._orders[domain][0] != epoch:
            rng = random_state(self.seed, "order", domain, epoch)
            self._orders[domain] = (epoch, rng.permutation(self.sources[domain]))
        return int(self._orders[domain][1][offset])

    def __call__(self, part: Part) -> ImageBatch:
        ids = np.array([self._image(item) for item in part.items])
        return ImageBatch(
            self.cache[ids],
            labels=torch.from_numpy(self.labels[ids]),
            domains=torch.tensor(part.items) % len(self.sources),
            ids=torch.from_numpy(ids),
            meta_target=part.step % len(self.sources),
            seed=draw_seed(random_state(self.seed, "noise", part.items.start)),
        )


def evaluation_batch(
    cache: ImageCache, labels: np.ndarray, batches: list[tuple[int, np.ndarray]], number: int
) -> ImageBatch:
    domain, ids = batches[number]
    return ImageBatch(cache[ids], torch.tensor(labels[ids]), torch.full((len(ids),), domain), torch.tensor(ids))
