"""MetaNorm as the paper's Tables 9 and 10 print it: a mean and a σ for every position of the map."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mnorm.errors import ConfigError
from mnorm.norms.core.moments import Moments
from mnorm.norms.hypernetwork import Hypernetwork
from mnorm.norms.inferred import InferredNorm

SIGMA_FLOOR = 0.1


class DirectMetaNorm(InferredNorm):
    """MetaNorm whose hypernetworks yield the moments themselves. Its first input fixes the image size."""

    def build(self, hidden: int) -> None:
        self.f_mu = Hypernetwork(None, hidden, None)
        self.f_sigma = Hypernetwork(None, hidden, None)

    def infer(self, activations: Tensor, per_example: bool) -> Moments:
        """(B, C, H, W) -> the same if `per_example`, else (1, C, H, W)."""
        size = activations.shape[2:]
        if self.f_mu.inputs not in (None, size[0] * size[1]):
            raise ConfigError(
                "metanorm_direct is tied to the image size of its first input. Keep that size, or use metanorm."
            )
        # In units of the stored moments, so that a pretrained network starts as itself. From scratch they
        # are (0, 1) and change nothing.
        stored = self.stored_moments().widen(self.eps)
        unit = stored.var.sqrt()
        z = ((activations - stored.mean) / unit).flatten(2)
        mean = self.f_mu(z, per_example)
        raw = self.f_sigma((z - mean).square(), per_example)
        sigma = SIGMA_FLOOR + (1 - SIGMA_FLOOR) * softplus(raw) / math.log(2)  # 1 where raw is 0
        return Moments(stored.mean + unit * mean.unflatten(2, size), torch.square(unit * sigma.unflatten(2, size)))
