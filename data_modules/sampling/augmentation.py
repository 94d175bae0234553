"""The named augmentations, and a user's own transform. Each image's draws depend only on its place in the run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from data_modules.errors import DataError
from data_modules.sampling.styles import STYLES, grey
from data_modules.seeding import draw_seed, random_state, seeded_generators

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
GREY_PROBABILITY = 0.1
STYLE_PROBABILITY = 0.5
JITTER = 0.3  # of brightness, contrast, saturation and hue, as in DomainBed

Transform = Callable[[Tensor], Tensor]


def crop_and_flip(image: Tensor, rng: np.random.RandomState) -> Tensor:
    size = image.shape[-1]
    area, ratio = rng.uniform(*CROP_AREA), math.exp(rng.uniform(*np.log(CROP_RATIO)))
    height, width = (min(size, math.ceil(size * math.sqrt(area * r))) for r in (1 / ratio, ratio))
    top, left = rng.randint(size - height + 1), rng.randint(size - width + 1)
    image = transforms.resized_crop(image, top, left, height, width, [size, size])
    return transforms.horizontal_flip(image) if rng.rand() < 0.5 else image


def sometimes_grey(image: Tensor, rng: np.random.RandomState) -> Tensor:
    return grey(image, rng) if rng.rand() < GREY_PROBABILITY else image


def sometimes_restyle(image: Tensor, rng: np.random.RandomState) -> Tensor:
    return STYLES[rng.randint(len(STYLES))](image, rng) if rng.rand() < STYLE_PROBABILITY else image


def colour_jitter(image: Tensor, rng: np.random.RandomState) -> Tensor:
    """As torchvision's ColorJitter: four changes, in a random order."""
    changes = (transforms.adjust_brightness, transforms.adjust_contrast, transforms.adjust_saturation)
    steps = [(change, 1 + rng.uniform(-JITTER, JITTER)) for change in changes]
    steps.append((transforms.adjust_hue, rng.uniform(-JITTER, JITTER)))
    for place in rng.permutation(len(steps)):
        change, amount = steps[place]
        image = change(image, amount)
    return image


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

    def apply(self, images: Tensor, places: Sequence[tuple[object, ...]]) -> None:
        """Changes (B, C, S, S) uint8 images in place. Each image's place seeds its draws."""
        steps = AUGMENTATIONS["basic" if self.name is True else self.name] if self.name else ()
        if not steps and self.transform is None:
            return
        for image, place in zip(images, places, strict=True):
            rng, changed = random_state(*place), image
            for step in steps:
                changed = step(changed, rng)
            image.copy_(changed if self.transform is None else _transformed(self.transform, changed, draw_seed(rng)))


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
