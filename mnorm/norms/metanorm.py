"""MetaNorm, with hypernetworks that predict a correction to anchor moments.

This parametrization is the project's own. The paper's is in metanorm_direct.py. Both get their KL term from
inferred.py.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError, check_count
from mnorm.norms.core.base import per_channel
from mnorm.norms.core.cells import GRID, cell_means
from mnorm.norms.core.frame import Context, Role
from mnorm.norms.core.moments import Moments, batch_moments, instance_moments
from mnorm.norms.core.operations import mean_over
from mnorm.norms.gated import VARIANCE_FLOOR, GatedHypernetwork
from mnorm.norms.hypernetwork import Hypernetwork
from mnorm.norms.inferred import InferredNorm, KLTarget, Scope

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


def _corrected(anchor: Moments, delta: Tensor, s: Tensor) -> Moments:
    """μ = μ₀ + σ₀·δ and σ = σ₀·exp(s)."""
    return Moments(anchor.mean.addcmul(anchor.var.sqrt(), delta), anchor.var * (2 * s).exp())


class MetaNorm(InferredNorm):
    """Moments inferred by hypernetworks, from the support set or from each example alone (Du et al., 2021).

    Args:
        gated: Whether one hypernetwork reads the mean and σ of all channels, beside a learned gate for each channel.
            Otherwise the channels share f_μ and f_σ, which read one channel's pooled map at a time.
        layers: If set, only the first so many norm layers infer their moments. The others keep the anchor moments,
            which are those of `metabn` in the support scope and of `frozen` in the example scope.
    """

    from_scratch: Tensor
    # Bools, so that no step reads from the device. Only gated layers track running statistics in the support scope.
    _trained_on_tasks = _tracked = False
    gated = False
    infers = True  # `arrange` clears it beyond the first `layers`

    def __init__(
        self,
        batch_norm: nn.BatchNorm2d,
        scope: Scope = "support",
        hidden: int = 128,
        kl_target: KLTarget = "inferred",
        gated: bool = False,
        layers: int | None = None,
    ) -> None:
        if not isinstance(gated, bool):
            raise ConfigError(f"The norm option gated must be true or false, not {gated!r}.")
        if layers is not None:
            check_count("The norm option layers", layers)
        self.gated, self.layers = gated, layers
        super().__init__(batch_norm, scope, hidden, kl_target)

    def build(self, hidden: int) -> None:
        if self.gated:
            self.hypernetwork = GatedHypernetwork(self.num_features, hidden)
        else:
            self.f_mu = Hypernetwork(GRID * GRID, hidden, 1)
            self.f_sigma = Hypernetwork(GRID * GRID, hidden, 1)
        # Running statistics that are still (0, 1) have seen no data, so training has to estimate them. The buffer
        # saves this flag in checkpoints. The bool avoids a read from the device in every step.
        self._from_scratch = bool((self.running_mean == 0).all() and (self.running_var == 1).all())
        self.register_buffer("from_scratch", torch.tensor(float(self._from_scratch)))  # bools cannot be averaged

    @classmethod
    def arrange(cls, backbone: nn.Module) -> None:
        norms = [module for module in backbone.modules() if isinstance(module, cls)]
        for norm in norms[norms[0].layers or len(norms) :]:
            norm.infers = False
            for name in ["hypernetwork"] if norm.gated else ["f_mu", "f_sigma"]:
                delattr(norm, name)

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self._from_scratch

    def is_channelwise(self) -> bool:
        return super().is_channelwise() and not self.gated

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._from_scratch = bool(self.from_scratch)
        self._tracked = bool(self.num_batches_tracked)
        if (last := state_dict.get(f"{prefix}f_mu.last.weight")) is not None:
            self._trained_on_tasks = bool(last.any())  # it starts at zero

    def moments(self, activations: Tensor, context: Context) -> Moments:
        of_support = self.scope == "support" and context.role in (Role.SUPPORT, Role.QUERY)
        if self.infers:
            moments = super().moments(activations, context)
        elif not of_support:
            moments = self._stored_anchor(activations)
        elif context.role is Role.SUPPORT:
            moments = context.keep(batch_moments(activations).widen(self.eps))
        else:
            moments = context.support
        if self.gated and of_support and context.role is Role.SUPPORT:
            self._track_if_from_scratch(activations)
        return moments

    def infer(self, activations: Tensor, per_example: bool) -> Moments:
        """(B, C, H, W) -> (B, C, 1, 1) if `per_example`, else (1, C, 1, 1)."""
        if self.gated:
            return self._infer_gated(activations, per_example)[0]
        anchor, z, z_squared = (self._pooled_around_stored if per_example else self._pooled_around_own)(activations)
        delta = self.f_mu(z, per_example).tanh()
        # Pooled (z − δ)², from the two pooled maps. Only rounding can make it negative.
        spread = (z_squared - delta * (2 * z - delta)).clamp(min=0)
        s = self.f_sigma((spread + LOG_FLOOR).log(), per_example).tanh()
        return _corrected(anchor, delta[..., None], s[..., None])

    def infer_examples(self, activations: Tensor) -> tuple[Moments, Moments | None]:
        return self._infer_gated(activations, per_example=True) if self.gated else super().infer_examples(activations)

    def as_target(self, sample: Moments) -> Moments:
        target = super().as_target(sample)
        if self.gated:  # with the floor of the hypernetwork's input, so that a flat channel cannot rule the KL
            return Moments(target.mean, target.var.add(per_channel(self.running_var), alpha=VARIANCE_FLOOR))
        return target

    def _infer_gated(self, activations: Tensor, per_example: bool) -> tuple[Moments, Moments]:
        """The inferred moments, and the sample moments from which they were inferred."""
        if per_example:
            anchor = stored = self._stored_anchor(activations)
            sample = instance_moments(activations.detach())
        else:
            sample = batch_moments(activations)
            anchor, stored = sample.widen(self.eps), self.stored_moments().widen(self.eps)
        sample = self.stop_gradient(sample)
        return _corrected(anchor, *self.hypernetwork(sample, stored)), sample

    def _track_if_from_scratch(self, activations: Tensor) -> None:
        if self.training and self._from_scratch:
            self.track(activations.detach())
            self._tracked = True

    def _stored_anchor(self, activations: Tensor) -> Moments:
        anchor = self.stored_moments().widen(self.eps)
        self._track_if_from_scratch(activations)
        if self.frame_slot.counts_before_refresh is not None:  # the old statistics must not reach later layers
            anchor = self.stored_moments().widen(self.eps)
        if self._from_scratch and self._trained_on_tasks and not self._tracked:
            raise ConfigError(
                "This metanorm network was trained from scratch on tasks alone, so it has no running statistics with "
                "which to normalize single images. Call support = net.support(images), then "
                "net.query(images, support), or train it with the norm option scope='example'."
            )
        return anchor

    def _pooled_around_stored(self, activations: Tensor) -> Anchored:
        anchor = self._stored_anchor(activations)
        cells = cell_means(activations, anchor.mean)
        return Anchored.of(anchor, cells.first, cells.second)

    def _pooled_around_own(self, activations: Tensor) -> Anchored:
        if self.training:
            self._trained_on_tasks = True
        centre = mean_over(activations.detach(), (0, 2, 3))
        cells = cell_means(activations, centre)
        # μ₀ − centre is zero up to rounding. It is kept because it carries μ₀'s gradient.
        offset = cells.whole_first.mean(0, keepdim=True)
        var = (cells.whole_second.mean(0, keepdim=True) - offset.square()).clamp(min=0)
        anchor = Moments(centre + offset[..., None], var[..., None]).widen(self.eps)
        return Anchored.of(anchor, cells.first - offset, cells.second - offset * (2 * cells.first - offset))


class GatedMetaNorm(MetaNorm):
    """MetaNorm with one hypernetwork for all of a layer's channels, and a learned gate for each."""

    hypernet_parts = ("hypernetwork",)

    def __init__(
        self,
        batch_norm: nn.BatchNorm2d,
        scope: Scope = "support",
        hidden: int = 128,
        kl_target: KLTarget = "inferred",
        layers: int | None = None,
    ) -> None:
        super().__init__(batch_norm, scope, hidden, kl_target, True, layers)
