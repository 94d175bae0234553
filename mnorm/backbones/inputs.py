"""Turns images into what a backbone expects."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """(B, C, H, W), uint8 or floats from 0 to 1 -> floats with the backbone's mean, scale and channels.

    Args:
        channels_last: Whether to return that memory layout. It is faster, but breaks a backbone that calls `.view`.
    """

    mean: Tensor
    std: Tensor
    channels_last = True

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels_last: bool = True) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        scale = 1 / (self.std * (255 if images.dtype == torch.uint8 else 1))
        # Broadcasting repeats a grey image over a colour backbone's channels.
        standardized = torch.addcmul(-self.mean / self.std, images.to(self.mean.dtype), scale)
        if self.channels_last:
            return standardized.contiguous(memory_format=torch.channels_last)
        # A copy, since contiguous() would keep the channels-last strides of an image with one channel.
        return standardized.clone(memory_format=torch.contiguous_format)
