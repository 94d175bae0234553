"""The form of `metanorm_site`: it infers a site's moments from any number of its images."""

import math

import torch
from torch import Tensor, nn

from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.base import update_buffer
from mnorm.norms.context import Context, Role
from mnorm.norms.domains import Domains
from mnorm.norms.forms.base import Form, Inferred, corrected, zeroed
from mnorm.norms.forms.gated import GATE_GAIN, as_correction, in_units
from mnorm.norms.moments import Moments, batch_moments, instance_moments, per_channel

SOURCE_MOMENTUM = 0.1  # of the running moments of the training sites


class SiteForm(Form):
    """With (μₛ, σₛ) the running moments of the training sites, and u a sample of n images in their units, it infers
    (δ, s) = sigmoid(g + log n)·(u + f(u)). So one model serves any n, and without a support set each image is its own.
    The site's moments are μ̂ = μₛ + σₛ·δ and σ̂ = σₛ·exp(s), and the frozen layer gets (a − μ̂)/σ̂·σₛ + μₛ.
    """

    source_mean: Tensor  # both in units of the frozen moments
    source_var: Tensor
    source_batches: Tensor

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__(channels, hidden)
        size = 2 * channels
        self.gate = nn.Parameter(torch.full((size,), -1 / GATE_GAIN))
        self.hypernetwork = nn.Sequential(nn.Linear(size, hidden), nn.ELU(), zeroed(nn.Linear(hidden, size)))
        self.register_buffer("source_mean", torch.zeros(channels))
        self.register_buffer("source_var", torch.ones(channels))
        self.register_buffer("source_batches", torch.tensor(0))

    def infer_from_set(self, layer: AnchoredNorm, activations: Tensor) -> Inferred:
        if layer.anchor.from_scratch:  # the stored moments lag behind the weights, and only this gradient keeps up
            sample = batch_moments(activations)
        else:
            sample = layer.stop_gradient(batch_moments(activations.detach()))
        return Inferred(self._infer(layer, sample, activations.shape[0], layer.stored_with_eps()))

    def infer_from_each(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments) -> Inferred:
        instance = layer.stop_gradient(instance_moments(activations.detach()))
        return Inferred(self._infer(layer, instance, 1, anchor), instance)

    def as_p(self, layer: AnchoredNorm, sample: Moments) -> Moments:
        """What the layer would use if it trusted the sample in full."""
        frozen = layer.stored_with_eps()
        return self._as_one_norm(self._u(layer, layer.stop_gradient(sample), frozen), frozen)

    def _infer(self, layer: AnchoredNorm, sample: Moments, count: int, frozen: Moments) -> Moments:
        u = self._u(layer, sample, layer.stop_gradient(frozen))
        trust = torch.sigmoid(GATE_GAIN * self.gate + math.log(count))
        return self._as_one_norm(trust * (u + self.hypernetwork(u.to(self.gate.dtype))), frozen)

    def _u(self, layer: AnchoredNorm, sample: Moments, frozen: Moments) -> Tensor:
        mean, var = per_channel(self.source_mean), per_channel(self.source_var)
        sources = Moments(frozen.mean + frozen.var.sqrt() * mean, frozen.var * var)
        return in_units(sample.widen(layer.eps), sources, layer.num_features)

    def _as_one_norm(self, inferred: Tensor, frozen: Moments) -> Moments:
        """The map onto the training sites and the frozen layer after it, as one mean and one variance."""
        delta, s = as_correction(inferred)
        mean, var = per_channel(self.source_mean).clone(), per_channel(self.source_var)
        return corrected(frozen, var.sqrt() * delta - mean * s.expm1(), s)

    @torch.no_grad()
    def observe(self, layer: AnchoredNorm, activations: Tensor, anchor: Moments, context: Context) -> None:
        """Updates (μₛ, σₛ). The variance is that within a site, which is what a site's own sample shows."""
        # Episodes are spread over the ranks, so only a call that sees a whole update gives the same on any number.
        if not layer.training or context.role not in (Role.PLAIN, Role.DOMAINS):
            return
        sites = context.domains if context.role is Role.DOMAINS else Domains.one(len(activations), activations.device)
        instance = instance_moments(activations)
        z = (instance.mean - anchor.mean) * anchor.var.rsqrt()
        within_site = instance.widen(layer.eps).var / anchor.var + (z - sites.means(z)[sites.ids]).square()

        shares = (sites.sizes / sites.sizes.sum()).view(-1, 1, 1, 1)
        mean = (shares * sites.means(z)).sum(0).flatten()
        var = (shares * sites.means(within_site)).sum(0).flatten()
        mean, var = layer.stop_gradient(Moments(mean, var))

        momentum = (1 / (self.source_batches + 1).to(mean.dtype)).clamp(min=SOURCE_MOMENTUM)
        update_buffer(self, "source_mean", self.source_mean + momentum * (mean - self.source_mean))
        update_buffer(self, "source_var", self.source_var + momentum * (var - self.source_var))
        update_buffer(self, "source_batches", self.source_batches + 1)
