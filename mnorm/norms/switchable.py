"""Switchable normalization (Luo et al., ICLR 2019)."""

import torch
from torch import Tensor, nn

from mnorm.norms.core.base import Norm
from mnorm.norms.core.frame import Context
from mnorm.norms.core.moments import Moments, instance_moments, merge, mix


class SwitchableNorm(Norm):
    """A learned mixture of instance, layer and batch moments. At test the last are running moments."""

    tracks_statistics = True

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        super().__init__(batch_norm)
        self.mean_logits = nn.Parameter(torch.zeros(3))
        self.var_logits = nn.Parameter(torch.zeros(3))

    def moments(self, activations: Tensor, context: Context) -> Moments:
        instance = instance_moments(activations)
        sources = [instance, merge(instance, dim=1), self.conventional(activations)]
        return mix(sources, self.mean_logits, self.var_logits)
