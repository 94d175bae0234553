"""Random crop, flip and grey, drawn from a generator that the caller seeds."""

import math

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
GREY_PROBABILITY = 0.1


def augment(image: Tensor, rng: np.random.RandomState) -> Tensor:
    """Takes and returns a (C, S, S) uint8 image."""
    channels, size, _ = image.shape
    area, ratio = rng.uniform(*CROP_AREA), math.exp(rng.uniform(*np.log(CROP_RATIO)))
    height, width = (min(size, math.ceil(size * math.sqrt(area * r))) for r in (1 / ratio, ratio))
    top, left = rng.randint(size - height + 1), rng.randint(size - width + 1)
    image = transforms.resized_crop(image, top, left, height, width, [size, size])
    if rng.rand() < 0.5:
        image = transforms.horizontal_flip(image)
    if rng.rand() < GREY_PROBABILITY:
        image = transforms.rgb_to_grayscale(image, num_output_channels=channels)
    return image
