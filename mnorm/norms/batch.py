"""Batch normalization (Ioffe & Szegedy, 2015), and its few-shot variants, which differ in whose moments they use."""

from typing import Any

from torch import Tensor, nn

from mnorm.norms.core.base import Norm
from mnorm.norms.core.frame import Context, Role
from mnorm.norms.core.moments import Moments, batch_moments, instance_moments, pool


class ConventionalBatchNorm(Norm):
    """The batch's moments in training, running moments at test."""

    tracks_statistics = True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.conventional(activations)


class FrozenBatchNorm(Norm):
    """The pretrained network's running moments, never updated. A layer that had none goes on using the batch's."""

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        super().__init__(batch_norm)
        if batch_norm.running_var is None:
            self._use_running_moments(False)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return batch_moments(activations) if self.transductive else self.stored_moments()

    def _use_running_moments(self, use: bool) -> None:
        self.transductive = not use
        for name in ("running_mean", "running_var"):
            self.register_buffer(name, self.get_buffer(name), persistent=use)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.transductive and f"{prefix}running_var" in state_dict:  # as in a checkpoint of version 0.1.0
            self._use_running_moments(True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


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
