"""What a checkpoint remembers of the images that it learned from, so that no command scores it on them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_modules.batches import Split
from data_modules.copies import SMALLEST, Contents, batches_of, cell_means, grey_of, pixel_hashes
from data_modules.storage.cache import ImageCache

GRID = 16  # cells on a side
BITS = 256
# Saving an image again flips up to about 10 bits. Among real cells and scenes, the nearest other image differed in 16.
MOST_FLIPPED = 12
CROWD, CROWD_DISTANCE = 16, 36  # so many seen images within so many bits suggest a fixed camera, and not a copy
NO_SKETCHES = np.zeros((0, 1 + BITS // 64), np.int64)


def sketches_of(images: ImageCache | Tensor, numbers: np.ndarray) -> np.ndarray:
    """(N, BITS / 64) int64: hashes in which few bits change when an image is resized or saved again.

    Each bit is the sign of a random sum of the steps in brightness between neighbouring cells (Charikar, 2002).
    """
    directions = np.random.RandomState(0).choice([-1.0, 1.0], (2 * GRID * (GRID - 1), BITS))
    sketches = [NO_SKETCHES[:, 1:]]
    for part in batches_of(numbers):
        grey = grey_of(cell_means(images[part].numpy(), GRID))[:, 0]
        steps = np.hstack([np.diff(grey, axis=axis).reshape(len(part), -1) for axis in (1, 2)])
        sketches.append(np.packbits(steps @ directions > 0, axis=1).view("<i8"))
    return np.concatenate(sketches)


def resemble(sketches: np.ndarray, known: np.ndarray) -> np.ndarray:
    """(N, BITS / 64) and (M, BITS / 64) -> (N,): whether an image is a version of one of the known."""

    def signs(packed: np.ndarray) -> Tensor:
        bits = np.unpackbits(np.ascontiguousarray(packed, "<i8").view(np.uint8), axis=1)
        return 2 * torch.from_numpy(bits).float() - 1

    known_signs, found = signs(known), []
    for part in signs(sketches).split(256):
        flipped = (BITS - part @ known_signs.T) / 2
        is_in_crowd = (flipped <= CROWD_DISTANCE).sum(1) >= CROWD
        found.append((flipped <= MOST_FLIPPED).any(1) & ~is_in_crowd)
    shows_something = sketches.any(1)  # all blank images have the same sketch
    return np.asarray(torch.cat(found).numpy() & shows_something)


class SeenImages(NamedTuple):
    """The hashes of the images that a run learned from.

    Attributes:
        train: Also those that its starting weights had learned from.
        val: These chose the checkpoint, so they cannot test it either.
        copied: Those that the run itself tested on. There are none, unless its settings asked for a split that leaks.
        sketches: For each of a user's own images in `train` and `val`, its first hash and then its sketch.
    """

    train: np.ndarray
    val: np.ndarray
    copied: np.ndarray
    sketches: np.ndarray = NO_SKETCHES

    @classmethod
    def of(cls, contents: Contents) -> "SeenImages":
        train = np.unique(contents.hashes[contents.splits["train"]])
        val = np.unique(contents.hashes[contents.splits["val"]])
        copied = contents.among(contents.splits["test"], train, val)
        return cls(train, val, np.unique(contents.hashes[copied]))

    def after(self, earlier: "SeenImages") -> "SeenImages":
        """With all that the weights had learned from before."""
        train = np.union1d(self.train, np.union1d(earlier.train, np.setdiff1d(earlier.val, self.val)))
        return self._replace(train=train, sketches=np.unique(np.vstack([self.sketches, earlier.sketches]), axis=0))

    def as_tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(hashes) for name, hashes in self._asdict().items()}

    @classmethod
    def from_tensors(cls, stored: Mapping[str, Tensor]) -> "SeenImages":
        return cls(**{name: tensor.cpu().numpy() for name, tensor in stored.items()})

    def in_test(self, contents: Contents) -> np.ndarray:
        return contents.among(contents.splits["test"], self.train, self.val)

    def new_in(self, split: Split, contents: Contents) -> np.ndarray:
        """The seen items that have come into a held-out split since the run."""
        if split == "test":
            seen, from_the_start = self.in_test(contents), self.copied
        else:
            seen, from_the_start = contents.among(contents.splits[split], self.train), self.val
        return np.setdiff1d(seen, contents.among(seen, from_the_start))

    def resaved_in_test(self, contents: Contents, sketch: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The test items that are versions of seen images. Those that are among the data were compared whole."""
        absent = self.sketches[~np.isin(self.sketches[:, 0], contents.hashes[:, 0]), 1:]
        tested = contents.splits["test"]
        if not len(absent) or not len(sketches := sketch(tested)):
            return tested[:0]
        return np.asarray(tested[resemble(sketches, absent)])

    def has(self, images: Tensor) -> np.ndarray:
        """(N, C, S, S) uint8 -> (N,): whether each is a seen image, or a version of one."""
        is_seen = np.isin(pixel_hashes(images.permute(0, 2, 3, 1))[:, 0], np.union1d(self.train, self.val))
        if images.shape[-1] >= SMALLEST:
            is_seen |= resemble(sketches_of(images, np.arange(len(images))), self.sketches[:, 1:])
        return is_seen
