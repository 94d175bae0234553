"""The base class of both forms of MetaNorm (Du et al., ICLR 2021): the scopes and the KL term."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

from mnorm.errors import check_choice, check_count, check_number
from mnorm.norms.core.base import Norm, per_channel
from mnorm.norms.core.frame import Context, Role
from mnorm.norms.core.moments import Moments, batch_moments, gaussian_kl, instance_moments

Scope = Literal["support", "example"]
KLTarget = Literal["inferred", "computed", "meta_target"]

MAX_HIDDEN = 4096  # each norm layer holds 2·hidden² weights


class InferredNorm(Norm):
    """A norm whose moments are inferred by hypernetworks. A subclass supplies `build` and `infer`.

    Args:
        scope: In a few-shot task, whether moments are inferred from the `support` set or from each `example`.
            Outside tasks they are always inferred per example.
        hidden: Units in each hidden layer of the hypernetworks.
        kl_target: Where p in KL(q‖p) comes from. `inferred`: the same hypernetworks. `computed`: the sample moments
            of the queries, or of the rest of the domain. `meta_target`: the sample moments of that domain.
    """

    moments_hold_eps = True
    has_kl = True
    hypernet_parts = ("f_mu", "f_sigma")

    def __init__(
        self,
        batch_norm: nn.BatchNorm2d,
        scope: Scope = "support",
        hidden: int = 128,
        kl_target: KLTarget = "inferred",
    ) -> None:
        super().__init__(batch_norm)
        check_choice("The norm option scope", scope, get_args(Scope))
        check_count("The norm option hidden", hidden)
        check_number("The norm option hidden", hidden, 1, MAX_HIDDEN)
        check_choice("The norm option kl_target", kl_target, get_args(KLTarget))
        self.scope = scope
        self.kl_target = kl_target
        self.build(hidden)

    def build(self, hidden: int) -> None:
        """Makes the hypernetworks."""
        raise NotImplementedError

    def infer(self, activations: Tensor, per_example: bool) -> Moments:
        """Eq. 6 and 7, for each example alone or for the whole set."""
        raise NotImplementedError

    def infer_examples(self, activations: Tensor) -> tuple[Moments, Moments | None]:
        """Each example's inferred moments, and its instance moments if they were computed on the way."""
        return self.infer(activations, per_example=True), None

    def as_target(self, sample: Moments) -> Moments:
        """Sample moments as the p of the KL term, whose variance must be positive."""
        return sample.widen(self.eps)

    def is_channelwise(self) -> bool:
        return self.scope == "support"  # the hypernetworks are shared by the channels, and the KL is their mean

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if self.scope == "support" and context.role in (Role.SUPPORT, Role.QUERY):
            return self._support_scope(activations, context)
        return self._example_scope(activations, context)

    def _support_scope(self, activations: Tensor, context: Context) -> Moments:
        """Eq. 5 and 8: the support's moments normalize both sets. The queries' moments feed only the KL."""
        if context.role is Role.SUPPORT:
            return context.keep(self.infer(activations, per_example=False))
        if context.with_kl:
            if self.kl_target == "inferred":
                target = self.infer(activations, per_example=False)
            else:
                target = self.as_target(batch_moments(activations.detach()))
            context.add_kl(gaussian_kl(context.support, target).mean())
        return context.support

    def _example_scope(self, activations: Tensor, context: Context) -> Moments:
        """Eq. 9 to 11: each example is normalized with moments inferred from itself alone."""
        own, instance = self.infer_examples(activations)
        context.keep(own)
        if not context.with_kl:
            return own
        # In an episode the queries are the meta-target, so a KL toward it is computed in the query call.
        waits_for_queries = self.kl_target == "meta_target" and context.role is not Role.DOMAINS
        if context.role is Role.QUERY and waits_for_queries:
            target = self.as_target(batch_moments(activations.detach()))
            context.add_kl(gaussian_kl(context.support, target).mean())
        elif context.role is not Role.QUERY and not waits_for_queries:
            target = self._domain_target(activations, own, instance, context)
            context.add_kl(context.domains.mean_kl(gaussian_kl(own, target)))
        return own

    def _domain_target(self, activations: Tensor, own: Moments, instance: Moments | None, context: Context) -> Moments:
        """p for each example: the rest of its domain, or the meta-target domain."""
        domains = context.domains
        if self.kl_target == "inferred":
            return Moments(domains.mean_of_rest(own.mean), domains.mean_of_rest(own.var))

        def average(values: Tensor) -> Tensor:
            if self.kl_target == "computed":
                return domains.mean_of_rest(values)
            if domains.meta_target is None:
                raise ValueError("kl_target='meta_target' needs the meta_target argument of domains().")
            return domains.means(values)[domains.meta_target].unsqueeze(0)

        instance = instance or instance_moments(activations.detach())
        origin = per_channel(self.running_mean)  # near the means, so that their squares lose no precision
        offset = instance.mean - origin
        mean_offset, mean_square = average(torch.cat([offset, instance.var.addcmul(offset, offset)], 1)).chunk(2, 1)
        var = mean_square.addcmul(mean_offset, mean_offset, value=-1).clamp(min=0)
        return self.as_target(Moments(origin + mean_offset, var))
