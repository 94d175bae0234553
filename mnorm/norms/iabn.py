"""Instance-aware batch normalization, from NOTE (Gong et al., NeurIPS 2022)."""

from torch import Tensor, nn

from mnorm.errors import check_number
from mnorm.norms.core.frame import Context
from mnorm.norms.core.moments import Moments, unbiased_instance_moments
from mnorm.norms.running import Base, RunningNorm


class InstanceAwareBatchNorm(RunningNorm):
    """The base moments, moved toward each image's own by the part of the difference that chance does not explain.

    Args:
        k: The number of standard errors that count as chance.
    """

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen", k: float = 4.0) -> None:
        super().__init__(batch_norm, base)
        check_number("The norm option k", k)
        self.k = k

    def moments(self, activations: Tensor, context: Context) -> Moments:
        base, positions = super().moments(activations, context), activations.shape[2] * activations.shape[3]
        if self.uses_batch:
            base = base.unbiased(activations.shape[0] * positions)
        if positions == 1:  # one value has no variance to compare
            return base
        own, var = unbiased_instance_moments(activations), base.var + self.eps
        mean_error, var_error = (var / positions).sqrt(), var * (2 / (positions - 1)) ** 0.5
        return Moments(
            base.mean + _shrink(own.mean - base.mean, self.k * mean_error),
            base.var + _shrink(own.var - base.var, self.k * var_error),
        )


def _shrink(difference: Tensor, limit: Tensor) -> Tensor:
    """Soft shrinkage: the part of `difference` that lies beyond ±limit."""
    return difference - difference.clamp(-limit, limit)
