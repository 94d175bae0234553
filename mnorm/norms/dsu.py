"""DSU, domain shifts with uncertainty (Li et al., ICLR 2022)."""

import torch
from torch import Tensor, nn

from mnorm.norms.core.moments import batch_moments
from mnorm.norms.running import Base
from mnorm.norms.styles import STYLE_EPS, Style, StyleNorm


class DSU(StyleNorm):
    """In training, adds Gaussian noise to each image's style, as wide as the styles' spread over the batch."""

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen", p: float = 0.5, stages: int = 4) -> None:
        super().__init__(batch_norm, base, p, stages)

    def places(self, resnet: nn.Module) -> list[nn.Module]:
        stem = [module for name, module in resnet.named_children() if name in ("conv1", "maxpool")]
        return stem + super().places(resnet)

    def draw_style(self, own: Style) -> Style:
        return Style(*(values + _spread(values) * torch.randn_like(values) for values in own))


def _spread(values: Tensor) -> Tensor:
    """The standard deviation over the batch: (B, C, 1, 1) -> (1, C, 1, 1)."""
    return (batch_moments(values).unbiased(values.shape[0]).var + STYLE_EPS).sqrt()
