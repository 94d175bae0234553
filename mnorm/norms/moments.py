"""Means and variances of activations. Variances are biased unless named otherwise, and a single value's is zero."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mnorm.norms.operations import mean_and_var


class Moments(NamedTuple):
    """A mean and a variance that broadcast against activations of shape (B, C, H, W)."""

    mean: Tensor
    var: Tensor

    def detach(self) -> "Moments":
        return Moments(self.mean.detach(), self.var.detach())

    def widen(self, eps: float) -> "Moments":
        """The same mean, with ε added to the variance."""
        return Moments(self.mean, self.var + eps)

    def unbiased(self, count: int) -> "Moments":
        """The same mean, with Bessel's correction for a variance of `count` values."""
        return Moments(self.mean, self.var * (count / max(count - 1, 1)))


def at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def per_channel(values: Tensor) -> Tensor:
    """(C,) -> (1, C, 1, 1), in float32 or wider."""
    return at_least_float32(values).view(1, -1, 1, 1)


def batch_moments(activations: Tensor) -> Moments:
    """(B, C, H, W) -> (1, C, 1, 1)."""
    return Moments(*mean_and_var(activations, (0, 2, 3)))


def instance_moments(activations: Tensor) -> Moments:
    """(B, C, H, W) -> (B, C, 1, 1)."""
    return Moments(*mean_and_var(activations, (2, 3)))


def unbiased_instance_moments(activations: Tensor) -> Moments:
    """(B, C, H, W) -> (B, C, 1, 1)."""
    return instance_moments(activations).unbiased(activations.shape[2] * activations.shape[3])


def layer_moments(activations: Tensor) -> Moments:
    """(B, C, H, W) -> (B, 1, 1, 1)."""
    return Moments(*mean_and_var(activations, (1, 2, 3)))


def merge(instance: Moments, dim: int) -> Moments:
    """Combines instance moments, (B, C, 1, 1), into batch moments (`dim` 0) or layer moments (`dim` 1)."""
    mean, spread_of_means = mean_and_var(instance.mean, (dim,))
    return Moments(mean, instance.var.mean(dim, keepdim=True) + spread_of_means)


def mix(sources: Sequence[Moments], mean_logits: Tensor, var_logits: Tensor) -> Moments:
    """Averages means and variances with softmax weights. Unlike `pool`, it ignores the spread of the means."""

    def weighted(values: Sequence[Tensor], logits: Tensor) -> Tensor:
        terms = [weight * value for weight, value in zip(at_least_float32(logits).softmax(0), values, strict=True)]
        return sum(terms[1:], start=terms[0])

    means, variances = zip(*sources, strict=True)
    return Moments(weighted(means, mean_logits), weighted(variances, var_logits))


def pool(first: Moments, second: Moments, share: Tensor | float) -> Moments:
    """The moments of a mixture that draws `share` of its values from `first` and the rest from `second`."""
    mean = share * first.mean + (1 - share) * second.mean
    spread_of_means = share * (1 - share) * (first.mean - second.mean).square()
    return Moments(mean, share * first.var + (1 - share) * second.var + spread_of_means)


def side_by_side(parts: Sequence[Moments]) -> Moments:
    """Several layers' moments, as those of one layer with all their channels."""
    if len(parts) == 1:
        return parts[0]
    means, variances = zip(*parts, strict=True)
    return Moments(torch.cat(means, 1), torch.cat(variances, 1))


def gaussian_kl(q: Moments, p: Moments) -> Tensor:
    """KL(q‖p) between Gaussians, element by element. Both variances must be positive."""
    ratio = q.var / p.var
    return 0.5 * (ratio - 1 - ratio.log() + (q.mean - p.mean).square() / p.var)
