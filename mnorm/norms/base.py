"""The base class of all norms. It computes γ·(a − μ)/√(v + ε) + β, and a subclass supplies μ and v."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from mnorm.errors import ConfigError
from mnorm.norms.context import Context, CurrentCall
from mnorm.norms.domains import Domains
from mnorm.norms.moments import Moments, at_least_float32, batch_moments, per_channel
from mnorm.norms.operations import Pooling, normalize


class Norm(nn.Module):
    """A replacement for one batch norm layer, whose γ, β, ε and running statistics it takes over.

    A subclass implements `moments`, and declares its needs in the attributes below. Keyword arguments of its
    constructor become its options. Whatever kind the layer was, the constructor gets a BatchNorm2d, and `moments`
    gets maps.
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
    tracks_statistics: bool = False
    """Whether training updates the running statistics. If so, torch's `update_bn` refreshes them."""
    spans_ranks: bool = False
    """Whether its batch moments and running statistics are those of a whole update, however that is shared out."""
    moments_hold_eps: ClassVar[bool] = False
    """Whether the variance that `moments` returns already includes ε."""
    replaces_layers: ClassVar[bool] = True
    """False if the network keeps its own layers."""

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
        self._was_trainable = self.weight is not None and self.weight.requires_grad
        # Conversion fills these in.
        self.name = ""
        self.current_call = CurrentCall()
        self.fused: nn.Module | None = None
        self.handle: BatchNormHandle | None = None

    def moments(self, activations: Tensor, context: Context) -> Moments:
        """The moments with which to normalize `activations`: (B, C, H, W), in float32 or wider."""
        raise NotImplementedError

    @property
    def adapts(self) -> bool:
        """Whether a support set decides how the queries are normalized. If not, a site's images are not run at all."""
        return self.needs_support

    def logs(self, support_size: int) -> dict[str, Tensor]:
        """Scalars to log in few-shot training, each under the tag `key/layer`."""
        return {}

    def summary(self) -> dict[str, float]:
        """What the layer has learned, for its entry in results.json."""
        return {}

    def is_channelwise(self) -> bool:
        """Whether the norm applies one rule to each channel independently, and updates no running statistics.

        If so, MAML packs the tasks of an update into the channel dimension, which is faster. False is always safe.
        """
        return False

    def takes_packed_tasks(self) -> bool:
        """Whether T tasks, side by side in T·C channels with T copies of γ, β and the statistics, stay apart."""
        return self.is_channelwise()

    def prepare_for_inner_loop(self) -> None:
        """Called once by an algorithm that takes gradient steps at test too, which must work as those in training."""

    def options_of_other_layers(self) -> dict[str, Any]:
        """The arguments of `AnchoredNorm`, which takes the place of the layers that `layers` leaves out."""
        return {"scope": "support" if self.needs_support else "example"}

    @classmethod
    def after_conversion(cls, backbone: nn.Module) -> None:
        """A hook for norms that depend on the network's structure. Called once, after all layers are replaced."""

    def forward(self, activations: Tensor, max_pool: Pooling | None = None) -> Tensor:
        """(B, C, ...) -> the same. A backbone may pass in the max-pooling that follows, which saves work."""
        if isinstance(activations, torch.fx.Proxy):
            raise ConfigError("torch.fx cannot trace a converted network. Trace the original and convert the result.")
        if self.current_call.call is not None and self.current_call.call.parts and self.adapts:
            return self.current_call.for_each_part(lambda of_task: Norm.forward(self, of_task, max_pool), activations)
        context = self.current_call.context(self.name, activations.shape)
        if self.has_kl and self.training and context.is_plain and _is_learning():
            warnings.warn(
                "net(images) returns no KL term, so this trains the norm without it. For the KL, call "
                "net.domains(images, domain_ids) and add its .kl to the loss. To go without, pass it with_kl=False.",
                stacklevel=1,
            )
        output = self.transform(at_least_float32(_as_maps(activations)), context, max_pool)
        if activations.ndim != 4:
            output = output.reshape(activations.shape)
        if activations.is_floating_point():
            output = output.to(activations.dtype)
        return output if self.fused is None else self.fused(output)

    def transform(self, activations: Tensor, context: Context, max_pool: Pooling | None) -> Tensor:
        """Normalizes activations, (B, C, H, W), with the moments that `moments` returns."""
        moments = self.moments(activations, context)
        weight = None if self.weight is None else per_channel(self.weight)
        bias = None if self.bias is None else per_channel(self.bias)
        moments = moments if self.moments_hold_eps else moments.widen(self.eps)
        context.show(activations, moments)
        return normalize(activations, *moments, weight, bias, max_pool)

    def stop_gradient(self, moments: Moments) -> Moments:
        """Detaches moments on purpose. `check_norm` then holds them constant in its finite differences too."""
        return moments.detach()

    def conventional(self, activations: Tensor) -> Moments:
        """Conventional BN's moments: the batch's in training, the running ones at test."""
        return self.track(activations) if self.training else self.stored_moments()

    def stored_moments(self) -> Moments:
        """A copy of the running statistics: (1, C, 1, 1)."""
        return Moments(per_channel(self.running_mean).clone(), per_channel(self.running_var).clone())

    def stored_with_eps(self) -> Moments:
        """`stored_moments`, with ε added to the variance."""
        return Moments(per_channel(self.running_mean).clone(), per_channel(self.running_var) + self.eps)

    def track(self, activations: Tensor, domains: Domains | None = None) -> Moments:
        """Returns the batch's moments, and updates the running statistics as BatchNorm2d does.

        Given the `domains` of a batch that is shared out among ranks, the moments are those of the whole batch.
        """
        moments, count = batch_moments(activations), activations.numel() // activations.shape[1]
        if domains is not None and domains.ranks > 1:
            moments, count = domains.over_ranks(moments), count * domains.ranks
        self.update_statistics(moments, count)
        return moments

    def update_statistics(self, moments: Moments, count: int) -> None:
        """Moves the running statistics toward the moments of `count` values in each channel."""
        momentum = self.next_momentum()
        with torch.no_grad():
            mean, var = (values.flatten() for values in moments.unbiased(count))
            update_buffer(self, "num_batches_tracked", self.num_batches_tracked + 1)
            update_buffer(self, "running_mean", self.running_mean + momentum * (mean - self.running_mean))
            update_buffer(self, "running_var", self.running_var + momentum * (var - self.running_var))

    def next_momentum(self) -> Tensor | float:
        """The next batch's share of the running statistics. A refresh makes them the plain mean over its batches."""
        self._check_not_frozen()
        count = self.num_batches_tracked
        if self.handle is not None and self.is_refreshing:
            return 1 / (self.handle.batches_since_reset(count) + 1).to(at_least_float32(self.running_var))
        return 1 / (count + 1) if self.momentum is None else self.momentum

    @property
    def is_refreshing(self) -> bool:
        return self.handle is not None and self.handle.momentum is None

    def _check_not_frozen(self) -> None:
        """Libraries freeze a layer's statistics only if it is torch's batch norm. Here they would go on moving."""
        lost_gradient = self._was_trainable and isinstance(self.weight, nn.Parameter) and not self.weight.requires_grad
        switched_off = self.handle is not None and self.training and not self.handle.training
        if (lost_gradient or switched_off) and _is_learning():
            raise ConfigError(
                f"The layer {self.name!r} was frozen after conversion, but training would still move its running "
                "statistics. To keep them, leave it out of convert(..., layers=...), or call its eval() after each "
                "net.train(). To freeze only γ and β, do so before converting."
            )

    def attach_handle(self) -> None:
        if self.tracks_statistics and self.handle is None:
            self.handle = BatchNormHandle(self.current_call).train(self.training)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name != "handle":  # convert_sync_batchnorm would swap it for a real layer, with keys in the state dict
            super().add_module(name, module)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"


class BatchNormHandle(_BatchNorm):
    """A dummy child of a norm layer, for code that looks for torch's batch norms. It saves nothing and never runs.

    `update_bn` resets it, and sets its momentum to None while it passes over the data. The norm itself is not of this
    class, or `convert_sync_batchnorm` and the like would turn it back into batch norm.
    """

    def __init__(self, current_call: CurrentCall) -> None:
        super().__init__(0, affine=False, track_running_stats=False)
        self.current_call = current_call
        self.count_at_reset: Tensor | None = None
        # Code that loops over batch norms expects tensors here. They are plain attributes, and so are never saved.
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            delattr(self, name)
            setattr(self, name, torch.zeros(0))

    def reset_running_stats(self) -> None:
        self.count_at_reset = None  # the statistics stay, since the next batch replaces them
        if (
            hasattr(self, "current_call") and not self.current_call.takes_plain_calls
        ):  # torch's constructor calls this too
            raise ConfigError(
                "update_bn calls net(images), which does not update this norm's statistics. Make the calls of "
                "training on your batches inside `with net.refreshing_statistics():`."
            )

    def batches_since_reset(self, count: Tensor) -> Tensor:
        if self.count_at_reset is None:
            self.count_at_reset = count.clone()
        return count - self.count_at_reset

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        """There is nothing to load, though torch's would ask for a count of batches."""

    def extra_repr(self) -> str:
        return ""


def update_buffer(module: nn.Module, name: str, value: Tensor) -> None:
    buffer = getattr(module, name)
    if torch.compiler.is_compiling():  # a compiled backward pass may read the buffer again
        setattr(module, name, value.to(buffer.dtype))
    else:  # in place, since clones of a network share its buffers
        buffer.copy_(value)


def norm_layers(network: nn.Module) -> dict[str, Norm]:
    """The norm layers of any module, by their names."""
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, Norm)}


def _is_learning() -> bool:
    return torch.is_grad_enabled() and not torch.compiler.is_compiling()


def _as_maps(activations: Tensor) -> Tensor:
    """(B, C, ...) -> (B, C, H, W). A vector becomes a 1×1 map, a sequence a column, and a volume its stacked slices."""
    # Like torch's batch norm, keep only the channels-last layout. The next layer may call `.view`.
    if activations.ndim < 4 or activations.stride(1) != 1:
        activations = activations.contiguous()
    while activations.ndim < 4:
        activations = activations.unsqueeze(-1)
    return activations.flatten(2, -2)
