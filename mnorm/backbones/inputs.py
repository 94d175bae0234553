"""Turns images into what a backbone expects."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """(B, C, H, W), uint8 or floats from 0 to 1 -> floats with the backbone's mean, scale and channels."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        scale = 1 / (self.std * (255 if images.dtype == torch.uint8 else 1))
        # Broadcasting repeats a grey image over a colour backbone's channels.
        standardized = torch.addcmul(-self.mean / self.std, images.to(self.mean.dtype), scale)
        return standardized.contiguous(memory_format=torch.channels_last)
