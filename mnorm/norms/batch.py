"""Batch normalization (Ioffe & Szegedy, 2015), and its few-shot variants, which differ in whose moments they use."""

from torch import Tensor

from mnorm.norms.core.base import Norm
from mnorm.norms.core.frame import Context, Role
from mnorm.norms.core.moments import Moments, batch_moments, instance_moments, pool


class ConventionalBatchNorm(Norm):
    """The batch's moments in training, running moments at test."""

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.conventional(activations)


class FrozenBatchNorm(Norm):
    """The pretrained network's running moments, never updated."""

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.stored_moments()


class TransductiveBatchNorm(Norm):
    """The batch's own moments, at test too."""

    transductive = True

    def is_channelwise(self) -> bool:
        return True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return batch_moments(activations)


class MetaBatchNorm(Norm):
    """The support set's moments, for support and queries alike."""

    needs_support = True

    def is_channelwise(self) -> bool:
        return True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if context.role is Role.QUERY:
            return context.support
        return context.keep(batch_moments(activations))


class ReptileNorm(Norm):
    """At test, each query's moments are those of the support set with that one query (Nichol et al., 2018)."""

    needs_support = True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        # As published, it is trained as batch norm and differs only at test.
        if self.training or context.role is Role.SUPPORT:
            return context.keep(batch_moments(activations))
        size = context.support_size
        return pool(context.support, instance_moments(activations), size / (size + 1))
