"""Measures whether a test image's logits depend on the other test images."""

from collections.abc import Callable

import torch
from torch import Tensor

DEPENDENCE_TOLERANCE = 1e-4


def dependence_on_others(logits_of: Callable[[Tensor], Tensor], images: Tensor) -> float:
    """The change in the first image's logits when all others become noise, relative to their size.

    The batch keeps its shape, so that the same kernels run and an inductive model gives exactly 0.
    """
    noise = torch.randint(256, images.shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    among_noise = images.clone()
    among_noise[1:] = (noise / 255 if images.is_floating_point() else noise)[1:].to(images)
    before, after = logits_of(images)[0], logits_of(among_noise)[0]
    return float((after - before).abs().max() / before.abs().max().clamp(min=1e-12))
