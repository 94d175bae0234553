"""MetaNorm, with hypernetworks that predict a bounded correction to anchor moments.

This parametrization is the project's own. The paper's is in metanorm_direct.py, and what the two share, the
KL term included, is in inferred.py.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from mnorm.norms.hypernetwork import Hypernetwork
from mnorm.norms.inferred import InferredNorm
from mnorm.norms.moments import Moments, batch_moments

GRID = 4  # maps are pooled to GRID × GRID cells, so that one set of weights serves any image size
LOG_FLOOR = 0.1  # keeps the logarithm of a flat cell finite


class MetaNorm(InferredNorm):
    """Moments inferred by hypernetworks, from the support set or from each example alone (Du et al., 2021)."""

    from_scratch: Tensor

    def build(self, hidden: int) -> None:
        self.f_mu = Hypernetwork(GRID * GRID, hidden, 1)
        self.f_sigma = Hypernetwork(GRID * GRID, hidden, 1)
        # Stored moments that are still (0, 1) never saw data, so training has to estimate them. The buffer
        # takes that fact into checkpoints, and the bool spares each step a read from the device.
        self._from_scratch = bool((self.running_mean == 0).all() and (self.running_var == 1).all())
        self.register_buffer("from_scratch", torch.tensor(self._from_scratch))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._from_scratch = bool(self.from_scratch)

    def infer(self, activations: Tensor, per_example: bool) -> Moments:
        """(B, C, H, W) -> (B, C, 1, 1) if `per_example`, else (1, C, 1, 1)."""
        anchor = self._anchor(activations, per_example).widen(self.eps)
        centred = activations - anchor.mean
        sigma = anchor.var.sqrt()
        z = adaptive_avg_pool2d(centred, GRID) / sigma
        z_squared = adaptive_avg_pool2d(centred.square(), GRID) / anchor.var

        delta = self.f_mu(z.flatten(2), per_example).tanh().unsqueeze(-1)
        # Pooled (z − δ)², from the two pooled maps. Only rounding can make it negative.
        spread = (z_squared - 2 * delta * z + delta.square()).clamp(min=0)
        s = self.f_sigma((spread + LOG_FLOOR).log().flatten(2), per_example).tanh().unsqueeze(-1)
        return Moments(anchor.mean + sigma * delta, anchor.var * (2 * s).exp())

    def _anchor(self, activations: Tensor, per_example: bool) -> Moments:
        if not per_example:
            return batch_moments(activations)
        stored = self.stored_moments()
        if self.training and self._from_scratch:
            self.track(activations.detach())
        return stored
