"""Augments training batches: image by image in the loader, or as whole batches on a GPU. The draws are the same."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_modules.batches import Episode, ImageBatch
from data_modules.sampling.augmentation import Augmentation
from data_modules.sampling.loading import Part
from data_modules.seeding import random_state

Batch = ImageBatch | list[Episode]


class Group(NamedTuple):
    """The images of a batch that get one kind of change at one stage."""

    change: Callable[[Tensor, Tensor], Tensor]
    rows: Tensor  # (B,)
    value_bits: Tensor  # (B, N) float32 viewed as int32, since Lightning casts a batch's floats to the precision


class Unaugmented(NamedTuple):
    """A batch, and the changes that are still to be made to it."""

    batch: Batch
    groups: list[Group]

    def augmented(self) -> Batch:
        sets = _image_sets(self.batch)
        images = torch.cat(sets)
        for change, rows, value_bits in self.groups:
            images[rows] = change(images[rows], value_bits.view(torch.float32))
        for own, changed in zip(sets, images.split([len(own) for own in sets]), strict=True):
            own.copy_(changed)
        return self.batch


@dataclass
class AugmentedBatches:
    """The batches of `draw`, augmented. Each image's draws depend only on `seed` and its place in the run."""

    draw: Callable[[Part], Batch]
    augmentation: Augmentation
    seed: int

    def __call__(self, part: Part) -> Batch:
        batch = self.draw(part)
        if self.augmentation.name or self.augmentation.transform is not None:
            images = (image for own in _image_sets(batch) for image in own)
            for image, place in zip(images, self._places(batch, part), strict=True):
                image.copy_(self.augmentation.apply(image, random_state(*place)))
        return batch

    def for_device(self, part: Part) -> Batch | Unaugmented:
        """Only draws the changes. A user's transform takes one image on the CPU, and keeps all work in the loader."""
        if not self.augmentation.name or self.augmentation.transform is not None:
            return self(part)
        batch = self.draw(part)
        members: dict[tuple[int, Any], dict[int, Any]] = defaultdict(dict)
        channels, size = _image_sets(batch)[0].shape[1:3]
        for row, place in enumerate(self._places(batch, part)):
            for stage, change in enumerate(self.augmentation.draw(random_state(*place), channels, size)):
                if change is not None:
                    members[stage, change.function][row] = change.values
        groups = [
            Group(function, torch.tensor(list(rows)), torch.tensor(list(rows.values())).float().view(torch.int32))
            for (_, function), rows in sorted(members.items(), key=lambda group: group[0][0])
        ]
        return Unaugmented(batch, groups)

    def _places(self, batch: Batch, part: Part) -> list[tuple[object, ...]]:
        if isinstance(batch, ImageBatch):
            return [(self.seed, "augment", item) for item in part.items]
        return [
            (self.seed, "augment", episode.number, role, row)
            for episode in batch
            for role, images in (("support", episode.support_images), ("query", episode.query_images))
            for row in range(len(images))
        ]


def _image_sets(batch: Batch) -> list[Tensor]:
    if isinstance(batch, ImageBatch):
        return [batch.images]
    return [images for episode in batch for images in (episode.support_images, episode.query_images)]
