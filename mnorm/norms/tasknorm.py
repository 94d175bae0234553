"""TaskNorm (Bronskill et al., ICML 2020): the support set's moments, pooled with a second source."""

import torch
from torch import Tensor, nn

from mnorm.norms.base import Norm
from mnorm.norms.context import Context, Role
from mnorm.norms.moments import Moments, at_least_float32, batch_moments, instance_moments, merge, pool


class TaskNorm(Norm):
    """Weights the support set's moments by α = sigmoid(scale·n + offset), for n support images."""

    needs_support = True

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        super().__init__(batch_norm)
        self.scale = nn.Parameter(torch.zeros(()))
        self.offset = nn.Parameter(torch.zeros(()))

    def alpha(self, support_size: int) -> Tensor:
        return torch.sigmoid(at_least_float32(self.scale) * support_size + self.offset)

    def logs(self, support_size: int) -> dict[str, Tensor]:
        return {"alpha": self.alpha(support_size)}

    def summary(self) -> dict[str, float]:
        return {"alpha_scale": self.scale.item(), "alpha_offset": self.offset.item()}

    def secondary_moments(self, instance: Moments) -> Moments:
        """The second source, given each example's instance moments."""
        raise NotImplementedError

    def moments(self, activations: Tensor, context: Context) -> Moments:
        instance = instance_moments(activations)
        support = context.support if context.role is Role.QUERY else context.keep(merge(instance, dim=0))
        return pool(support, self.secondary_moments(instance), self.alpha(context.support_size))


class TaskNormI(TaskNorm):
    """The support set's moments, pooled with each example's instance moments."""

    def is_channelwise(self) -> bool:
        return True

    def secondary_moments(self, instance: Moments) -> Moments:
        return instance


class TaskNormL(TaskNorm):
    """The support set's moments, pooled with each example's layer moments."""

    def secondary_moments(self, instance: Moments) -> Moments:
        return merge(instance, dim=1)


class TaskNormR(TaskNorm):
    """The support set's moments, pooled with running moments of the training support sets."""

    tracks_statistics = True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if context.role is Role.QUERY:
            return context.support  # already pooled, with the running moments as they were before this task
        running = self.stored_moments()
        support = self.track(activations) if self.training else batch_moments(activations)
        return context.keep(pool(support, running, self.alpha(activations.shape[0])))
