"""MixStyle (Zhou et al., ICLR 2021)."""

import math

import torch
from torch import Tensor, nn

from mnorm.errors import check_number
from mnorm.norms.core.moments import Moments
from mnorm.norms.running import Base
from mnorm.norms.styles import Style, StyleNorm


class MixStyle(StyleNorm):
    """In training, mixes each image's style with that of a random image of its batch.

    Args:
        alpha: An image keeps the share λ ~ Beta(alpha, alpha) of its own style.
    """

    def __init__(
        self, batch_norm: nn.BatchNorm2d, base: Base = "frozen", p: float = 0.5, stages: int = 3, alpha: float = 0.1
    ) -> None:
        super().__init__(batch_norm, base, p, stages)
        check_number("The norm option alpha", alpha, minimum=0.001)
        self.alpha = alpha

    def style_moments(self, maps: Tensor) -> Moments:
        return self.stop_gradient(super().style_moments(maps))

    def draw_style(self, own: Style) -> Style:
        share = draw_beta(self.alpha, like=own.mean[:, :1])
        partner = torch.randperm(share.shape[0], device=share.device)
        return Style(*(share * values + (1 - share) * values[partner] for values in own))


def draw_beta(alpha: float, like: Tensor) -> Tensor:
    """Draws from Beta(alpha, alpha), in the shape of `like`. torch's own sampler does not run on every device.

    Bailey's polar method turns two uniform draws into Student's t with ν = 2·alpha, and (1 + t/√(ν + t²))/2 has
    this distribution. The terms are arranged so that none overflows for a small alpha.
    """
    radial = torch.rand_like(like) ** (1 / alpha)
    projected = (1 - radial).sqrt() * (2 * math.pi * torch.rand_like(like)).cos()
    return (1 + projected / (radial + projected.square()).sqrt()) / 2
