"""The named augmentations, as random draws of the changes in changes.py, and a user's own transform."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from data_modules.errors import DataError
from data_modules.sampling import changes
from data_modules.seeding import draw_seed, seeded_generators

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
GREY_PROBABILITY = 0.1
STYLE_PROBABILITY = 0.5
JITTER = 0.3  # of brightness, contrast, saturation and hue, as in DomainBed

Transform = Callable[[Tensor], Tensor]


class Change(NamedTuple):
    """A function of changes.py, and the numbers that were drawn for one image."""

    function: Callable[[Tensor, Tensor], Tensor]
    values: Sequence[float] = (0,)


Stages = list[Change | None]  # a step gives every image the same number of stages


def crop_and_flip(rng: RandomState, channels: int, size: int) -> Stages:
    area, ratio = rng.uniform(*CROP_AREA), math.exp(rng.uniform(*np.log(CROP_RATIO)))
    height, width = (min(size, math.ceil(size * math.sqrt(area * r))) for r in (1 / ratio, ratio))
    top, left = rng.randint(size - height + 1), rng.randint(size - width + 1)
    return [Change(changes.crop_and_flip, (top, left, height, width, rng.rand() < 0.5))]


def sometimes_grey(rng: RandomState, channels: int, size: int) -> Stages:
    return [Change(changes.grey) if rng.rand() < GREY_PROBABILITY else None]


def sometimes_restyle(rng: RandomState, channels: int, size: int) -> Stages:
    return [STYLES[rng.randint(len(STYLES))](rng, channels) if rng.rand() < STYLE_PROBABILITY else None]


def colour_jitter(rng: RandomState, channels: int, size: int) -> Stages:
    """As torchvision's ColorJitter: four changes, in a random order."""
    centres = {changes.brightness: 1, changes.contrast: 1, changes.saturation: 1, changes.hue: 0}
    drawn = [Change(function, [centre + rng.uniform(-JITTER, JITTER)]) for function, centre in centres.items()]
    return [drawn[place] for place in rng.permutation(len(drawn))]


def _random_kernel(rng: RandomState, channels: int) -> list[float]:
    side = rng.choice([1, 3, 5])
    margin = [(changes.KERNEL_SIDE - side) // 2] * 2
    return np.pad(rng.normal(size=(channels, channels, side, side)), [[0, 0], [0, 0], margin, margin]).ravel().tolist()


STYLES: tuple[Callable[[RandomState, int], Change], ...] = (
    lambda rng, channels: Change(changes.random_convolution, _random_kernel(rng, channels)),
    lambda rng, channels: Change(changes.edges, [rng.uniform(1, 3), *rng.uniform(0.7, 1, channels).tolist()]),
    lambda rng, channels: Change(changes.solarize, [rng.randint(64, 192)]),
    lambda rng, channels: Change(changes.posterize, [rng.randint(2, 4)]),
    lambda rng, channels: Change(changes.grey),
    lambda rng, channels: Change(changes.shuffle_channels, rng.permutation(channels).tolist()),
)

AUGMENTATIONS = {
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
