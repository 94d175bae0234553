"""Random changes of style, which make new domains out of the training images. Images are (C, S, S) uint8."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad
from torchvision.transforms.v2 import functional as transforms

SOBEL = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])


def random_convolution(image: Tensor, rng: np.random.RandomState) -> Tensor:
    """Keeps shapes, and replaces colours and fine textures (Xu et al., ICLR 2021)."""
    channels, side = len(image), rng.choice([1, 3, 5])
    kernel = torch.from_numpy(rng.normal(size=(channels, channels, side, side))).float()
    return _as_uint8(_stretched(_convolved(image.float(), kernel)))


def edges(image: Tensor, rng: np.random.RandomState) -> Tensor:
    """Dark outlines on a plain, light ground."""
    gradients = _convolved(image.float().mean(0, keepdim=True), torch.stack([SOBEL, SOBEL.T])[:, None])
    ink = (rng.uniform(1, 3) * _stretched(gradients.norm(dim=0, keepdim=True))).clamp(max=1)
    ground = torch.from_numpy(rng.uniform(0.7, 1, (len(image), 1, 1))).float()
    return _as_uint8(ground * (1 - ink))


def solarize(image: Tensor, rng: np.random.RandomState) -> Tensor:
    return transforms.solarize(image, rng.randint(64, 192))


def posterize(image: Tensor, rng: np.random.RandomState) -> Tensor:
    return transforms.posterize(image, rng.randint(2, 4))


def grey(image: Tensor, rng: np.random.RandomState) -> Tensor:
    return transforms.rgb_to_grayscale(image, num_output_channels=len(image))


def shuffle_channels(image: Tensor, rng: np.random.RandomState) -> Tensor:
    return image[rng.permutation(len(image))]


STYLES = (random_convolution, edges, solarize, posterize, grey, shuffle_channels)


def _convolved(image: Tensor, kernel: Tensor) -> Tensor:
    return conv2d(pad(image, [kernel.shape[-1] // 2] * 4, mode="replicate"), kernel)


def _stretched(values: Tensor) -> Tensor:
    """From 0 to 1. A range below one grey level is rounding noise, and stays near 0."""
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1)


def _as_uint8(image: Tensor) -> Tensor:
    return (255 * image).round().to(torch.uint8)
