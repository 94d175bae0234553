"""Norms with a branch for each source domain. An unseen domain gets the mean of all branches' outputs."""

import torch
from torch import Tensor, nn

from mnorm.errors import check_count
from mnorm.norms.base import Norm
from mnorm.norms.context import Context, Role
from mnorm.norms.moments import Moments, at_least_float32, instance_moments, mix
from mnorm.norms.operations import Pooling, normalize


class DomainSpecificBatchNorm(Norm):
    """DSBN (Chang et al., CVPR 2019): a whole batch norm for each source domain.

    Args:
        domains: The number of source domains. The algorithm sets it.
    """

    needs_domains = True
    tracks_statistics = True
    spans_ranks = True

    def __init__(self, batch_norm: nn.BatchNorm2d, domains: int | None = None) -> None:
        super().__init__(batch_norm)
        check_count("The norm option domains, the number of source domains,", domains)
        self.branches = domains or 0
        for name, value in [*self.named_parameters(), *self.named_buffers()]:  # (C,) -> (domains, C)
            copies = value.detach().expand(self.branches, *value.shape).clone()
            is_parameter = isinstance(value, nn.Parameter)
            setattr(self, name, nn.Parameter(copies, value.requires_grad) if is_parameter else copies)

    def transform(self, activations: Tensor, context: Context, max_pool: Pooling | None) -> Tensor:
        weight = None if self.weight is None else self._select(self.weight, context)
        bias = None if self.bias is None else self._select(self.bias, context)
        moments = self.moments(activations, context).widen(self.eps)
        context.show(activations, moments)
        return normalize(activations, *moments, weight, bias, max_pool)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if self.training and context.role is Role.DOMAINS:
            return self._track_domains(activations, context)
        return Moments(self._select(self.running_mean, context), self._select(self.running_var, context))

    def _select(self, per_domain: Tensor, context: Context) -> Tensor:
        """(domains, K) -> each example's row, (B, K, 1, 1), or the running branch's, (1, K, 1, 1)."""
        rows = per_domain[context.domains.ids] if context.role is Role.DOMAINS else per_domain[context.branch][None]
        return at_least_float32(rows)[..., None, None]

    def _track_domains(self, activations: Tensor, context: Context) -> Moments:
        """The batch moments of each example's domain, (B, C, 1, 1). Updates those domains' running statistics."""
        domains, instance = context.domains, instance_moments(activations)
        mean = domains.means(instance.mean)
        var = domains.means(instance.var + (instance.mean - mean[domains.ids]).square())
        share = self.next_momentum()
        with torch.no_grad():
            count = (domains.sizes * activations.shape[2] * activations.shape[3]).to(var.dtype).unsqueeze(1)
            momentum = ((domains.sizes > 0).to(var.dtype) * share).unsqueeze(1)
            self.num_batches_tracked += domains.sizes > 0
            self.running_mean += momentum * (mean.flatten(1) - self.running_mean)
            self.running_var += momentum * (var.flatten(1) * count / (count - 1).clamp(min=1) - self.running_var)
        return Moments(mean[domains.ids], var[domains.ids])


class DomainSpecificOptimizedNorm(DomainSpecificBatchNorm):
    """DSON (Seo et al., ECCV 2020): for each source domain, a learned mixture of instance and batch moments."""

    def __init__(self, batch_norm: nn.BatchNorm2d, domains: int | None = None) -> None:
        super().__init__(batch_norm, domains)
        self.mean_logits = nn.Parameter(torch.zeros(self.branches, 2))
        self.var_logits = nn.Parameter(torch.zeros(self.branches, 2))

    def moments(self, activations: Tensor, context: Context) -> Moments:
        # (2, B, 1, 1, 1): a logit for each source of moments and each example.
        logits = [
            self._select(per_domain, context).movedim(1, 0).unsqueeze(-1)
            for per_domain in (self.mean_logits, self.var_logits)
        ]
        return mix([instance_moments(activations), super().moments(activations, context)], *logits)
