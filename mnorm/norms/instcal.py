"""InstCal-U, instance-specific calibration of batch norm (Zou et al., ECCV 2022)."""

import torch
from torch import Tensor, nn

from mnorm.norms.core.base import per_channel
from mnorm.norms.core.frame import Context
from mnorm.norms.core.moments import Moments, unbiased_instance_moments
from mnorm.norms.running import Base, RunningNorm

INITIAL_SHARE = 0.1


class InstCal(RunningNorm):
    """The base moments mixed with each image's own, by a learned share for each channel's mean and variance."""

    hypernet_parts = ("mean_share", "var_share")

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen") -> None:
        super().__init__(batch_norm, base)
        self.mean_share = nn.Parameter(torch.full((self.num_features,), INITIAL_SHARE))
        self.var_share = nn.Parameter(torch.full((self.num_features,), INITIAL_SHARE))

    def moments(self, activations: Tensor, context: Context) -> Moments:
        base = super().moments(activations, context)
        own = self.stop_gradient(unbiased_instance_moments(activations))
        mean_share, var_share = (_reflect(per_channel(share)) for share in (self.mean_share, self.var_share))
        return Moments(
            (1 - mean_share) * base.mean + mean_share * own.mean, (1 - var_share) * base.var + var_share * own.var
        )


def _reflect(share: Tensor) -> Tensor:
    """Folds values back into [0, 1]. Clamping would leave a share that oversteps without a gradient for good."""
    return 1 - (1 - share.remainder(2)).abs()
