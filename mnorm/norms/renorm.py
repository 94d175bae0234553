"""Batch renormalization (Ioffe, 2017)."""

import torch
from torch import Tensor, nn

from mnorm.errors import check_count, check_number
from mnorm.norms.core.base import Norm
from mnorm.norms.core.frame import Context
from mnorm.norms.core.moments import Moments


class BatchRenorm(Norm):
    """In training, the batch's moments corrected toward the running ones; at test, the running ones.

    Args:
        r_max: The limit of the correction to σ, as a factor.
        d_max: The limit of the correction to μ, in units of σ.
        ramp: The number of batches over which the limits rise, as in Ioffe's schedule. Both start to rise after an
            eighth of it, and d's reaches `d_max` after five eighths. With 0, the full limits apply from the start.
    """

    moments_hold_eps = True
    tracks_statistics = True

    def __init__(self, batch_norm: nn.BatchNorm2d, r_max: float = 3.0, d_max: float = 5.0, ramp: int = 40_000) -> None:
        super().__init__(batch_norm)
        check_number("The norm option r_max", r_max, minimum=1)
        check_number("The norm option d_max", d_max)
        check_count("The norm option ramp", ramp, minimum=0)
        self.r_max, self.d_max, self.ramp = r_max, d_max, ramp

    def moments(self, activations: Tensor, context: Context) -> Moments:
        running = self.stored_moments().widen(self.eps)
        if not self.training:
            return running
        context.require_frame()  # activation checkpointing would run it again after the running moments have moved
        seen = self.num_batches_tracked.to(activations.dtype)
        eighths = 8 * seen / self.ramp if self.ramp else torch.full_like(seen, 8)
        r_max = 1 + (self.r_max - 1) * ((eighths - 1) / 7).clamp(0, 1)
        d_max = self.d_max * ((eighths - 1) / 4).clamp(0, 1)

        batch = self.track(activations).widen(self.eps)
        r = (batch.var / running.var).sqrt().clamp(1 / r_max, r_max).detach()
        d = ((batch.mean - running.mean) / running.var.sqrt()).clamp(-d_max, d_max).detach()
        # r·(a − μ)/σ + d, written as one mean and one variance.
        return Moments(batch.mean - d * batch.var.sqrt() / r, batch.var / r.square())
