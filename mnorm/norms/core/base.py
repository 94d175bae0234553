"""The base class of all norms. It computes γ·(a − μ)/√(v + ε) + β, and a subclass supplies μ and v."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from mnorm.norms.core.frame import Context, FrameSlot
from mnorm.norms.core.moments import Moments, at_least_float32, batch_moments
from mnorm.norms.core.operations import MaxPool, normalize


def per_channel(values: Tensor) -> Tensor:
    """(C,) -> (1, C, 1, 1), in float32 or wider."""
    return at_least_float32(values).view(1, -1, 1, 1)


def _as_maps(activations: Tensor) -> Tensor:
    """(B, C, ...) -> (B, C, H, W). A vector becomes a 1×1 map, a sequence a column, and a volume its stacked slices."""
    # Like torch's batch norm, keep only the channels-last layout. The next layer may call `.view`.
    if activations.ndim < 4 or activations.stride(1) != 1:
        activations = activations.contiguous()
    while activations.ndim < 4:
        activations = activations.unsqueeze(-1)
    return activations.flatten(2, -2)


class Norm(nn.Module):
    """A replacement for one batch norm layer, whose γ, β, ε and running statistics it takes over.

    A subclass implements `moments`. Keyword arguments of its constructor become its options. Whatever kind the
    layer was, the constructor gets a BatchNorm2d, and `moments` gets maps.
    """

    transductive: bool = False
    """Whether, at test, an image's output depends on the other test images."""
    needs_support: ClassVar[bool] = False
    """Whether the norm needs a support set, and so works only through the network's `support` and `query`."""
    needs_domains: ClassVar[bool] = False
    """Whether the norm has a branch for each source domain, and so is trained through the network's `domains`."""
    has_kl: ClassVar[bool] = False
    """Whether the norm adds a KL term to the loss, so that `kl_weight` matters."""
    hypernet_parts: ClassVar[tuple[str, ...]] = ()
    """The names of the parameters and submodules that learn at `hypernet_lr`."""
    moments_hold_eps: ClassVar[bool] = False
    """Whether the variance that `moments` returns already includes ε."""
    tracks_statistics: bool = False
    """Whether training updates the running statistics. If so, torch's `update_bn` refreshes them."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.num_features = batch_norm.num_features
        self.eps = batch_norm.eps
        self.momentum = batch_norm.momentum
        self.weight: nn.Parameter | None = batch_norm.weight
        self.bias: nn.Parameter | None = batch_norm.bias
        tracked = nn.BatchNorm2d(self.num_features) if batch_norm.running_var is None else batch_norm
        for name, buffer in tracked.named_buffers(recurse=False):
            self.register_buffer(name, buffer)
        # Conversion fills these in.
        self.name = ""
        self.frame_slot = FrameSlot()
        self.fused: nn.Module | None = None

    @classmethod
    def arrange(cls, backbone: nn.Module) -> None:
        """A hook for norms that depend on the network's structure. Called once, after all layers are replaced."""

    def is_channelwise(self) -> bool:
        """Whether the norm applies one rule to each channel independently, and updates no running statistics.

        If so, MAML packs the tasks of an update into the channel dimension, which is faster. False is always safe.
        """
        return False

    def moments(self, activations: Tensor, context: Context) -> Moments:
        """The moments with which to normalize `activations`: (B, C, H, W), in float32 or wider."""
        raise NotImplementedError

    def forward(self, activations: Tensor, max_pool: MaxPool | None = None) -> Tensor:
        """(B, C, ...) -> the same. A backbone may pass in the max-pooling that follows, which saves work."""
        context = self.frame_slot.context(self.name, activations.shape)
        output = self.transform(at_least_float32(_as_maps(activations)), context, max_pool)
        if activations.ndim != 4:
            output = output.reshape(activations.shape)
        if activations.is_floating_point():
            output = output.to(activations.dtype)
        return output if self.fused is None else self.fused(output)

    def transform(self, activations: Tensor, context: Context, max_pool: MaxPool | None) -> Tensor:
        """Normalizes activations, (B, C, H, W), with the moments that `moments` returns."""
        moments = self.moments(activations, context)
        weight, bias = (None if own is None else per_channel(own) for own in (self.weight, self.bias))
        moments = moments if self.moments_hold_eps else moments.widen(self.eps)
        context.show(activations, moments)
        return normalize(activations, *moments, weight, bias, max_pool)

    def conventional(self, activations: Tensor) -> Moments:
        """Conventional BN's moments: the batch's in training, the running ones at test."""
        return self.track(activations) if self.training else self.stored_moments()

    def stored_moments(self) -> Moments:
        """A copy of the running statistics: (1, C, 1, 1)."""
        return Moments(per_channel(self.running_mean).clone(), per_channel(self.running_var).clone())

    def stop_gradient(self, moments: Moments) -> Moments:
        """Detaches moments on purpose. `check_norm` then holds them constant in its finite differences too."""
        return moments.detach()

    def track(self, activations: Tensor) -> Moments:
        """Returns the batch's moments, and updates the running statistics as BatchNorm2d does."""
        moments = batch_moments(activations)
        count = activations.numel() // self.num_features
        # Not in place: a compiled backward pass may read the old tensors again, and would not notice the change.
        with torch.no_grad():
            momentum = self._next_momentum()
            self.num_batches_tracked = self.num_batches_tracked + 1
            unbiased_var = moments.unbiased(count).var
            mean, var = self.running_mean, self.running_var
            self.running_mean = (mean + momentum * (moments.mean.flatten() - mean)).to(mean.dtype)
            self.running_var = (var + momentum * (unbiased_var.flatten() - var)).to(var.dtype)
        return moments

    def _next_momentum(self) -> Tensor | float:
        """The next batch's share of the running statistics. A refresh makes them the plain mean over its batches."""
        count = self.num_batches_tracked
        if (counts := self.frame_slot.counts_before_refresh) is not None:
            return 1 / (count + 1 - counts.setdefault(self.name, count.clone())).to(at_least_float32(self.running_var))
        return 1 / (count + 1) if self.momentum is None else self.momentum

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
