"""The dropout of the small networks. On a CPU, torch's takes longer to draw its masks than they take to convolve."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from mnorm.norms.kernels import is_captured

LEVELS = 2**16  # of the number that decides on one value


class Dropout(nn.Dropout):
    """Cuts each 64-bit draw into four numbers, where torch draws 64 bits for each value. p is rounded to 1 / LEVELS."""

    def forward(self, maps: Tensor) -> Tensor:
        if not (self.training and maps.is_cpu and 0 < self.p < 1) or is_captured():
            return super().forward(maps)
        return maps * scaled_mask(maps, self.p)


def scaled_mask(maps: Tensor, p: float) -> Tensor:
    """(B, C, H, W) -> the same, channels-last: 0 with probability p, and otherwise 1 / (1 − p)."""
    generator = np.random.SFC64(int(torch.randint(2**62, ())))  # seeded by torch's, and three times as fast
    bits = generator.random_raw(math.ceil(maps.numel() / 4))
    numbers = torch.from_numpy(bits.view(np.int16))[: maps.numel()].float()  # from −LEVELS / 2
    dropped = round(p * LEVELS)
    mask = numbers.ge_(dropped - LEVELS // 2).mul_(LEVELS / (LEVELS - dropped)).to(maps.dtype)
    return mask.view(maps.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
