"""Means and variances of activations. Variances are biased, so that a single value has one."""

from typing import NamedTuple

import torch
from torch import Tensor


class Moments(NamedTuple):
    """A mean and a variance that broadcast against activations of shape (B, C, H, W)."""

    mean: Tensor
    var: Tensor

    def detach(self) -> "Moments":
        return Moments(self.mean.detach(), self.var.detach())

    def widen(self, eps: float) -> "Moments":
        """The same mean, with ε added to the variance."""
        return Moments(self.mean, self.var + eps)


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _moments_over(activations: Tensor, dims: tuple[int, ...]) -> Moments:
    mean = activations.mean(dims, keepdim=True)
    return Moments(mean, (activations - mean).square().mean(dims, keepdim=True))


def batch_moments(activations: Tensor) -> Moments:
    """(B, C, H, W) -> (1, C, 1, 1)."""
    return _moments_over(activations, (0, 2, 3))


def instance_moments(activations: Tensor) -> Moments:
    """(B, C, H, W) -> (B, C, 1, 1)."""
    return _moments_over(activations, (2, 3))


def pool(first: Moments, second: Moments, share: Tensor | float) -> Moments:
    """The moments of a mixture that draws `share` of its values from `first` and the rest from `second`."""
    mean = share * first.mean + (1 - share) * second.mean
    spread_of_means = share * (1 - share) * (first.mean - second.mean).square()
    return Moments(mean, share * first.var + (1 - share) * second.var + spread_of_means)


def gaussian_kl(q: Moments, p: Moments) -> Tensor:
    """KL(q‖p) between Gaussians, element by element. Both variances must be positive."""
    ratio = q.var / p.var
    return 0.5 * (ratio - 1 - ratio.log() + (q.mean - p.mean).square() / p.var)
