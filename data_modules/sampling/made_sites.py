"""Made sites: one random change of camera, stain and light, which all images of an episode share."""

import math

import torch
from numpy.random import RandomState
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample
from torchvision.transforms.v2.functional import gaussian_blur

from data_modules.sampling import transforms

# Each factor is drawn evenly in its logarithm, between these limits.
ZOOM = (0.78, 1.28)
SATURATION = (0.5, 2.0)
CONTRAST = (0.55, 1.42)
GAMMA = (0.6, 1.65)
BRIGHTNESS = (0.74, 1.16)
CHANNEL_GAIN = (0.82, 1.22)
HUE = 0.12  # of a full turn, either way
BLUR = (0.005, 0.023)  # σ, as a share of the image's side
BLUR_PROBABILITY = 0.5


def as_made_site(images: Tensor, rng: RandomState) -> Tensor:
    """(B, C, S, S) uint8 -> the same, as if they had all been taken at one other site."""
    count, channels, size = images.shape[:3]

    def factor(limits: tuple[float, float]) -> float:
        return math.exp(rng.uniform(math.log(limits[0]), math.log(limits[1])))

    def for_all(value: float) -> Tensor:
        return torch.full((count, 1), value)

    images = _zoomed(images, factor(ZOOM))
    if channels == 3:  # other channels are not colours
        images = transforms.hue(images, for_all(rng.uniform(-HUE, HUE)))
        images = transforms.saturation(images, for_all(factor(SATURATION)))
        images = transforms.contrast(images, for_all(factor(CONTRAST)))
    gains = factor(BRIGHTNESS) * torch.tensor([factor(CHANNEL_GAIN) for _ in range(channels)]).view(-1, 1, 1)
    values = (gains * (images / 255) ** factor(GAMMA)).clamp(max=1)
    if rng.rand() < BLUR_PROBABILITY:
        sigma = size * rng.uniform(*BLUR)
        values = gaussian_blur(values, [2 * round(2.5 * sigma) + 1] * 2, [sigma] * 2)
    return (255 * values).round().to(torch.uint8)


def _zoomed(images: Tensor, zoom: float) -> Tensor:
    """Magnified about the centre. Below 1, mirror images fill the border."""
    grid = affine_grid(torch.eye(2, 3)[None] / zoom, [1, *images.shape[1:]], align_corners=False)
    grid = grid.expand(len(images), -1, -1, -1)
    return grid_sample(images.float(), grid, padding_mode="reflection", align_corners=False).round().to(torch.uint8)
