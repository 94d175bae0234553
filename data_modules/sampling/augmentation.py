"""Augments training batches: image by image in the loader, or as whole batches on a GPU. The draws are the same."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from data_modules.batches import Episode, ImageBatch
from data_modules.errors import DataError
from data_modules.sampling import transforms
from data_modules.sampling.loading import BatchSlice
from data_modules.seeding import draw_seed, random_state, seeded_generators

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
GREY_PROBABILITY = 0.1
STYLE_PROBABILITY = 0.5
JITTER = 0.3  # of brightness, contrast, saturation and hue, as in DomainBed

Transform = Callable[[Tensor], Tensor]
Batch = ImageBatch | list[Episode]


class Change(NamedTuple):
    """A function of transforms.py, and the numbers that were drawn for one image."""

    function: Callable[[Tensor, Tensor], Tensor]
    values: Sequence[float] = (0,)


Stages = list[Change | None]  # a step gives every image the same number of stages


def crop_and_flip(rng: RandomState, channels: int, size: int, flip_probability: float = 0.5) -> Stages:
    area, ratio = rng.uniform(*CROP_AREA), math.exp(rng.uniform(*np.log(CROP_RATIO)))
    height, width = (min(size, math.ceil(size * math.sqrt(area * r))) for r in (1 / ratio, ratio))
    top, left = rng.randint(size - height + 1), rng.randint(size - width + 1)
    return [Change(transforms.crop_and_flip, (top, left, height, width, rng.rand() < flip_probability))]


def crop_alone(rng: RandomState, channels: int, size: int) -> Stages:
    return crop_and_flip(rng, channels, size, flip_probability=0)


def sometimes_grey(rng: RandomState, channels: int, size: int) -> Stages:
    return [Change(transforms.grey) if rng.rand() < GREY_PROBABILITY else None]


def sometimes_restyle(rng: RandomState, channels: int, size: int) -> Stages:
    return [STYLES[rng.randint(len(STYLES))](rng, channels) if rng.rand() < STYLE_PROBABILITY else None]


def colour_jitter(rng: RandomState, channels: int, size: int) -> Stages:
    """As torchvision's ColorJitter: four changes, in a random order."""
    centres = {transforms.brightness: 1, transforms.contrast: 1, transforms.saturation: 1, transforms.hue: 0}
    drawn = [Change(function, [centre + rng.uniform(-JITTER, JITTER)]) for function, centre in centres.items()]
    return [drawn[place] for place in rng.permutation(len(drawn))]


def _random_kernel(rng: RandomState, channels: int) -> list[float]:
    side = rng.choice([1, 3, 5])
    margin = [(transforms.KERNEL_SIDE - side) // 2] * 2
    return np.pad(rng.normal(size=(channels, channels, side, side)), [[0, 0], [0, 0], margin, margin]).ravel().tolist()


STYLES: tuple[Callable[[RandomState, int], Change], ...] = (
    lambda rng, channels: Change(transforms.random_convolution, _random_kernel(rng, channels)),
    lambda rng, channels: Change(transforms.edges, [rng.uniform(1, 3), *rng.uniform(0.7, 1, channels).tolist()]),
    lambda rng, channels: Change(transforms.solarize, [rng.randint(64, 192)]),
    lambda rng, channels: Change(transforms.posterize, [rng.randint(2, 4)]),
    lambda rng, channels: Change(transforms.grey),
    lambda rng, channels: Change(transforms.shuffle_channels, rng.permutation(channels).tolist()),
)

AUGMENTATIONS = {
    "zoom": (crop_alone,),
    "crop": (crop_and_flip,),
    "basic": (crop_and_flip, sometimes_grey),
    "jitter": (crop_and_flip, colour_jitter, sometimes_grey),
    "styles": (crop_and_flip, sometimes_restyle, colour_jitter),
}


@dataclass(frozen=True)
class Augmentation:
    """A named augmentation (true is `basic`), and then the user's transform. Either may be absent."""

    name: bool | str | None
    transform: Transform | None = None

    def __post_init__(self) -> None:
        if isinstance(self.name, str) and self.name not in AUGMENTATIONS:
            raise DataError(
                f"data.augment is {self.name!r}. Choose false, or one of: {', '.join(AUGMENTATIONS)}. "
                "Give your own transform as data.transform."
            )

    def draw(self, rng: RandomState, channels: int, size: int) -> Stages:
        """The changes that the named augmentation makes to one image, in order."""
        steps = AUGMENTATIONS["basic" if self.name is True else self.name] if self.name else ()
        if channels > 3:  # the other steps take the channels for colours
            steps = steps[:1]
        return [change for step in steps for change in step(rng, channels, size)]

    def apply(self, image: Tensor, rng: RandomState) -> Tensor:
        """(C, S, S) uint8 -> the same."""
        for function, values in filter(None, self.draw(rng, *image.shape[:2])):
            image = function(image[None], torch.tensor([values], dtype=torch.float32))[0]
        return image if self.transform is None else _transformed(self.transform, image, draw_seed(rng))


def _transformed(transform: Transform, image: Tensor, seed: int) -> Tensor:
    contract = f"It must take a uint8 tensor of shape {tuple(image.shape)}, and return one of the same shape and dtype"
    try:
        with seeded_generators(seed):
            output = transform(image.contiguous())
    except Exception as error:  # the user's code can fail in any way
        raise DataError(f"data.transform failed ({type(error).__name__}: {error}). {contract}.") from error
    if not isinstance(output, Tensor) or (output.shape, output.dtype) != (image.shape, torch.uint8):
        found = (
            f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise DataError(f"data.transform returned {found}. {contract}: leave out ToTensor, Normalize and resizing.")
    return output


class BatchedChange(NamedTuple):
    """The images of a batch that get one kind of change at one stage."""

    change: Callable[[Tensor, Tensor], Tensor]
    rows: Tensor  # (B,)
    value_bits: Tensor  # (B, N) float32 viewed as int32, since Lightning casts a batch's floats to the precision


class Unaugmented(NamedTuple):
    """A batch, and the changes that are still to be made to it."""

    batch: Batch
    changes: list[BatchedChange]

    def augmented(self) -> Batch:
        sets = _image_sets(self.batch)
        images = torch.cat(sets)
        for change, rows, value_bits in self.changes:
            images[rows] = change(images[rows], value_bits.view(torch.float32))
        for image_set, changed in zip(sets, images.split([len(image_set) for image_set in sets]), strict=True):
            image_set.copy_(changed)
        return self.batch


@dataclass
class AugmentedBatches:
    """The batches of `draw`, augmented. Each image's draws depend only on `seed` and its place in the run."""

    draw: Callable[[BatchSlice], Batch]
    augmentation: Augmentation
    seed: int

    def __call__(self, part: BatchSlice) -> Batch:
        batch = self.draw(part)
        if self.augmentation.name or self.augmentation.transform is not None:
            images = (image for image_set in _image_sets(batch) for image in image_set)
            for image, place in zip(images, self._places(batch, part), strict=True):
                image.copy_(self.augmentation.apply(image, random_state(*place)))
        return batch

    def for_device(self, part: BatchSlice) -> Batch | Unaugmented:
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
        changes = [
            BatchedChange(
                function, torch.tensor(list(rows)), torch.tensor(list(rows.values())).float().view(torch.int32)
            )
            for (_, function), rows in sorted(members.items(), key=lambda member: member[0][0])
        ]
        return Unaugmented(batch, changes)

    def _places(self, batch: Batch, part: BatchSlice) -> list[tuple[object, ...]]:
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
