"""MetaNorm (Du et al., ICLR 2021): hypernetworks infer the moments, and a KL term trains them.

The hypernetworks here predict a bounded correction to anchor moments, not the moments themselves. That
parametrization is this project's; docs/norms.md sets it beside the paper's.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from mnorm.errors import check_choice, check_count
from mnorm.norms.base import Norm
from mnorm.norms.frame import Context, Role
from mnorm.norms.hypernetwork import Hypernetwork
from mnorm.norms.moments import Moments, batch_moments, gaussian_kl, instance_moments

GRID = 4  # maps are pooled to GRID × GRID cells, so that one set of weights serves any image size
LOG_FLOOR = 0.1  # keeps the logarithm of a flat cell finite


class MetaNorm(Norm):
    """Moments inferred by hypernetworks, from the support set or from each example alone.

    Args:
        scope: Where `support` and `query` take their moments from. The other calls always work per example.
        hidden: Units in each hidden layer of the hypernetworks.
        kl_target: p in KL(q‖p). `inferred` by the same hypernetworks; `computed` plainly from the queries or
            the rest of the domain; or computed plainly from the `meta_target` domain.
    """

    moments_hold_eps = True
    from_scratch: Tensor

    def __init__(
        self,
        batch_norm: nn.BatchNorm2d,
        scope: Literal["support", "example"] = "support",
        hidden: int = 128,
        kl_target: Literal["inferred", "computed", "meta_target"] = "inferred",
    ) -> None:
        super().__init__(batch_norm)
        check_choice("The norm option scope", scope, ("support", "example"))
        check_count("The norm option hidden", hidden)
        check_choice("The norm option kl_target", kl_target, ("inferred", "computed", "meta_target"))
        self.scope = scope
        self.kl_target = kl_target
        self.f_mu = Hypernetwork(GRID * GRID, hidden, 1)
        self.f_sigma = Hypernetwork(GRID * GRID, hidden, 1)
        # Stored moments that are still (0, 1) never saw data, so training has to estimate them. The buffer
        # takes that fact into checkpoints, and the bool spares each step a read from the device.
        self._from_scratch = bool((self.running_mean == 0).all() and (self.running_var == 1).all())
        self.register_buffer("from_scratch", torch.tensor(self._from_scratch))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._from_scratch = bool(self.from_scratch)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if self.scope == "support" and context.role in (Role.SUPPORT, Role.QUERY):
            return self._support_scope(activations, context)
        return self._example_scope(activations, context)

    def infer(self, activations: Tensor, per_example: bool) -> Moments:
        """Eq. 6 and 7: (B, C, H, W) -> (B, C, 1, 1) if `per_example`, else (1, C, 1, 1)."""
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

    def _support_scope(self, activations: Tensor, context: Context) -> Moments:
        """Eq. 5 and 8: the support's moments normalize both sets. The queries' moments feed only the KL."""
        if context.role is Role.SUPPORT:
            return context.keep(self.infer(activations, per_example=False))
        if context.with_kl:
            if self.kl_target == "inferred":
                target = self.infer(activations, per_example=False)
            else:
                target = batch_moments(activations.detach()).widen(self.eps)
            context.add_kl(gaussian_kl(context.support, target).mean())
        return context.support

    def _example_scope(self, activations: Tensor, context: Context) -> Moments:
        """Eq. 9 to 11: each example is normalized with moments inferred from itself alone."""
        own = context.keep(self.infer(activations, per_example=True))
        if not context.with_kl:
            return own
        # In an episode the queries are the meta-target, so a KL toward it has to wait for them.
        waits_for_queries = self.kl_target == "meta_target" and context.role is not Role.DOMAINS
        if context.role is Role.QUERY and waits_for_queries:
            target = batch_moments(activations.detach()).widen(self.eps)
            context.add_kl(gaussian_kl(context.support, target).mean())
        elif context.role is not Role.QUERY and not waits_for_queries:
            target = self._domain_target(activations, own, context)
            context.add_kl(context.domains.mean_kl(gaussian_kl(own, target)))
        return own

    def _domain_target(self, activations: Tensor, own: Moments, context: Context) -> Moments:
        """p for each example: the rest of its domain, or the meta-target domain."""
        domains = context.domains
        if self.kl_target == "inferred":
            return Moments(domains.mean_of_rest(own.mean), domains.mean_of_rest(own.var))

        def average(values: Tensor) -> Tensor:
            if self.kl_target == "computed":
                return domains.mean_of_rest(values)
            if domains.meta_target is None:
                raise ValueError("kl_target='meta_target' needs the meta_target argument of domains().")
            return domains.mean_of(domains.meta_target, values)

        instance = instance_moments(activations.detach())
        origin = self.stored_moments().mean  # near the means, so that their squares lose no precision
        offset = instance.mean - origin
        mean_offset = average(offset)
        var = (average(instance.var + offset.square()) - mean_offset.square()).clamp(min=0)
        return Moments(origin + mean_offset, var + self.eps)
