"""Norms that use one example at a time, and so treat support and query images alike."""

import math
import warnings

import torch
from torch import Tensor, nn

from mnorm.errors import check_count
from mnorm.norms.base import Norm
from mnorm.norms.context import Context
from mnorm.norms.moments import Moments, instance_moments, layer_moments


class Native(Norm):
    """The backbone keeps its own layers, whatever they are."""

    replaces_layers = False


class NoNorm(Norm):
    """No normalization: only γ and β."""

    moments_hold_eps = True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        zero = activations.new_zeros(1, 1, 1, 1)
        return Moments(zero, torch.ones_like(zero))


class LayerNorm(Norm):
    """Each example's moments over channels and positions (Ba et al., 2016)."""

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return layer_moments(activations)


class InstanceNorm(Norm):
    """Each example's moments over positions, channel by channel (Ulyanov et al., 2016)."""

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return _left_as_batch_norm(self, activations) if len(context.shape) == 2 else instance_moments(activations)


class GroupNorm(Norm):
    """Each example's moments over positions and a group of channels (Wu & He, 2018).

    Args:
        groups: The number of groups. If it does not divide a layer's channels, their greatest common divisor is used.
    """

    def __init__(self, batch_norm: nn.BatchNorm2d, groups: int = 8) -> None:
        super().__init__(batch_norm)
        check_count("The norm option groups", groups)
        self.groups = math.gcd(groups, self.num_features)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if len(context.shape) == 2 and self.groups == self.num_features:
            return _left_as_batch_norm(self, activations)
        # (B, groups, channels of a group, positions): a group takes the place of a channel.
        mean, var = instance_moments(activations.flatten(2).unflatten(1, (self.groups, -1)))
        width = self.num_features // self.groups
        return Moments(mean.repeat_interleave(width, dim=1), var.repeat_interleave(width, dim=1))


def _left_as_batch_norm(layer: Norm, activations: Tensor) -> Moments:
    """For vectors, (B, C). A channel has one value there, which its own mean would erase."""
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"The layer {layer.name!r} gets one value for each channel, which this norm would erase, so it stays "
            "conventional batch norm. To replace it too, use the norm ln.",
            stacklevel=1,
        )
    return layer.conventional(activations)
