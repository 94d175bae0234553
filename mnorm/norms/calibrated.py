"""Norms that move the moments of `frozen` or `cbn` toward each image's own: InstCal and IABN."""

import torch
from torch import Tensor, nn

from mnorm.errors import check_number
from mnorm.norms.batch import Base, FrozenOrCBN
from mnorm.norms.context import Context
from mnorm.norms.moments import Moments, per_channel, unbiased_instance_moments

INITIAL_SHARE = 0.1


class InstCal(FrozenOrCBN):
    """The base moments mixed with each image's own, by learned shares (InstCal-U; Zou et al., ECCV 2022)."""

    hypernet_parts = ("mean_share", "var_share")

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen") -> None:
        super().__init__(batch_norm, base)
        self.mean_share = nn.Parameter(torch.full((self.num_features,), INITIAL_SHARE))
        self.var_share = nn.Parameter(torch.full((self.num_features,), INITIAL_SHARE))

    def moments(self, activations: Tensor, context: Context) -> Moments:
        base = super().moments(activations, context)
        instance = self.stop_gradient(unbiased_instance_moments(activations))
        mean_share, var_share = (_reflect(per_channel(share)) for share in (self.mean_share, self.var_share))
        return Moments(
            (1 - mean_share) * base.mean + mean_share * instance.mean,
            (1 - var_share) * base.var + var_share * instance.var,
        )


def _reflect(share: Tensor) -> Tensor:
    """Folds values back into [0, 1]. Clamping would leave a share that oversteps without a gradient for good."""
    return 1 - (1 - share.remainder(2)).abs()


class InstanceAwareBatchNorm(FrozenOrCBN):
    """The base moments, moved toward each image's own by the part of the difference that chance does not explain.

    It is the layer of NOTE (Gong et al., NeurIPS 2022).

    Args:
        k: The number of standard errors that count as chance.
    """

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen", k: float = 4.0) -> None:
        super().__init__(batch_norm, base)
        check_number("The norm option k", k)
        self.k = k

    def moments(self, activations: Tensor, context: Context) -> Moments:
        base, positions = super().moments(activations, context), activations.shape[2] * activations.shape[3]
        if self.training and self.tracks_statistics:
            base = base.unbiased(activations.shape[0] * positions)
        if positions == 1:  # one value has no variance to compare
            return base
        instance, var = unbiased_instance_moments(activations), base.var + self.eps
        mean_error, var_error = (var / positions).sqrt(), var * (2 / (positions - 1)) ** 0.5
        return Moments(
            base.mean + _shrink(instance.mean - base.mean, self.k * mean_error),
            base.var + _shrink(instance.var - base.var, self.k * var_error),
        )


def _shrink(difference: Tensor, limit: Tensor) -> Tensor:
    """Soft shrinkage: the part of `difference` that lies beyond ±limit."""
    return difference - difference.clamp(-limit, limit)
