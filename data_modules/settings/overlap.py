"""Finds held-out images that were trained on. Images are known by their content, so their names do not matter."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_modules.batches import SPLITS, Split
from data_modules.seeding import digest


class Contents(NamedTuple):
    """What a data module's splits hold. An item is an image, or in Meta-Dataset all images of a class.

    Attributes:
        hashes: (N, K) int64. Two items are the same if they share a hash. The first depends on no decoder.
        sizes: (N,) images in each item.
        splits: The numbers of each split's items.
    """

    names: Sequence[str]
    hashes: np.ndarray
    sizes: np.ndarray
    splits: Mapping[Split, np.ndarray]

    def fingerprint(self) -> str:
        return digest(digest(self.hashes[self.splits[split], 0].tolist()) for split in SPLITS)[:16]

    def among(self, items: np.ndarray, *known: np.ndarray) -> np.ndarray:
        """Those of `items` that have one of the `known` hashes."""
        return items[np.isin(self.hashes[items], np.concatenate(known, axis=None)).any(1)]


class SeenImages(NamedTuple):
    """The hashes of the images that a run learned from, which its checkpoints hold.

    Attributes:
        val: These chose the checkpoint, so they cannot test it either.
        copied: Those of `train` and `val` that the run's data held a second time, outside these two splits.
    """

    train: np.ndarray
    val: np.ndarray
    copied: np.ndarray

    @classmethod
    def of(cls, contents: Contents) -> "SeenImages":
        train, val = contents.splits["train"], contents.splits["val"]
        seen = np.unique(contents.hashes[train]), np.unique(contents.hashes[val])
        others = np.setdiff1d(np.arange(len(contents.hashes)), np.union1d(train, val))
        return cls(*seen, copied=np.unique(contents.hashes[contents.among(others, *seen)]))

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
