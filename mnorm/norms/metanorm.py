"""MetaNorm, with hypernetworks that predict a bounded correction to anchor moments.

This parametrization is the project's own. The paper's is in metanorm_direct.py. Both get their KL term from
inferred.py.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnorm.errors import ConfigError
from mnorm.norms.core.cells import GRID, cell_means
from mnorm.norms.core.moments import Moments
from mnorm.norms.core.operations import mean_over
from mnorm.norms.hypernetwork import Hypernetwork
from mnorm.norms.inferred import InferredNorm

LOG_FLOOR = 0.1  # keeps the logarithm of a flat cell finite


class Anchored(NamedTuple):
    """The anchor (μ₀, σ₀²), and z = (a − μ₀)/σ₀ and z², each averaged over the cells: (B, C, GRID²)."""

    anchor: Moments
    z: Tensor
    z_squared: Tensor

    @classmethod
    def of(cls, anchor: Moments, centred: Tensor, squared: Tensor) -> "Anchored":
        var = anchor.var.squeeze(-1)
        return cls(anchor, centred * var.rsqrt(), squared / var)


class MetaNorm(InferredNorm):
    """Moments inferred by hypernetworks, from the support set or from each example alone (Du et al., 2021)."""

    from_scratch: Tensor
    # Bools, so that no step reads from the device. Training in the support scope updates no running statistics.
    _trained_on_tasks = _tracked = False

    def build(self, hidden: int) -> None:
        self.f_mu = Hypernetwork(GRID * GRID, hidden, 1)
        self.f_sigma = Hypernetwork(GRID * GRID, hidden, 1)
        # Running statistics that are still (0, 1) have seen no data, so training has to estimate them. The buffer
        # saves this flag in checkpoints. The bool avoids a read from the device in every step.
        self._from_scratch = bool((self.running_mean == 0).all() and (self.running_var == 1).all())
        self.register_buffer("from_scratch", torch.tensor(float(self._from_scratch)))  # bools cannot be averaged

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._from_scratch = bool(self.from_scratch)
        self._tracked = bool(self.num_batches_tracked)
        if (last := state_dict.get(f"{prefix}f_mu.last.weight")) is not None:
            self._trained_on_tasks = bool(last.any())  # it starts at zero

    def infer(self, activations: Tensor, per_example: bool) -> Moments:
        """(B, C, H, W) -> (B, C, 1, 1) if `per_example`, else (1, C, 1, 1)."""
        anchor, z, z_squared = (self._stored_anchor if per_example else self._computed_anchor)(activations)
        delta = self.f_mu(z, per_example).tanh()
        # Pooled (z − δ)², from the two pooled maps. Only rounding can make it negative.
        spread = (z_squared - delta * (2 * z - delta)).clamp(min=0)
        s = self.f_sigma((spread + LOG_FLOOR).log(), per_example).tanh()
        return Moments(anchor.mean + anchor.var.sqrt() * delta[..., None], anchor.var * (2 * s[..., None]).exp())

    def _stored_anchor(self, activations: Tensor) -> Anchored:
        anchor = self.stored_moments().widen(self.eps)
        if self.training and self._from_scratch:
            self.track(activations.detach())
            self._tracked = True
        elif self._from_scratch and self._trained_on_tasks and not self._tracked:
            raise ConfigError(
                "This metanorm network was trained from scratch on tasks alone, so it has no running statistics with "
                "which to normalize single images. Call support = net.support(images), then "
                "net.query(images, support), or train it with the norm option scope='example'."
            )
        cells = cell_means(activations, anchor.mean)
        return Anchored.of(anchor, cells.first, cells.second)

    def _computed_anchor(self, activations: Tensor) -> Anchored:
        if self.training:
            self._trained_on_tasks = True
        centre = mean_over(activations.detach(), (0, 2, 3))
        cells = cell_means(activations, centre)
        # μ₀ − centre is zero up to rounding. It is kept because it carries μ₀'s gradient.
        offset = cells.whole_first.mean(0, keepdim=True)
        var = (cells.whole_second.mean(0, keepdim=True) - offset.square()).clamp(min=0)
        anchor = Moments(centre + offset[..., None], var[..., None]).widen(self.eps)
        return Anchored.of(anchor, cells.first - offset, cells.second - offset * (2 * cells.first - offset))
