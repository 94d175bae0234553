"""Batch normalization (Ioffe & Szegedy, 2015) and its variants, which differ in whose moments they use."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError, check_choice, check_count, check_number
from mnorm.norms.base import Norm
from mnorm.norms.context import Context, Role
from mnorm.norms.moments import Moments, batch_moments, instance_moments, pool

Base = Literal["frozen", "cbn"]
Scope = Literal["support", "example"]


class ConventionalBatchNorm(Norm):
    """The batch's moments in training, running moments at test."""

    tracks_statistics = True

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.conventional(activations)


class AdaBN(ConventionalBatchNorm):
    """Trained as `cbn`. At test a support set's moments replace the running ones (Li et al., 2017)."""

    @property
    def adapts(self) -> bool:
        return not self.training

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if self.adapts and context.role is Role.SUPPORT:
            return context.keep(batch_moments(activations))
        if self.adapts and context.role is Role.QUERY:
            return context.support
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
        if self.transductive and f"{prefix}running_var" in state_dict:  # the loaded weights bring some
            self._use_running_moments(True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class TransductiveBatchNorm(Norm):
    """The batch's own moments, at test too."""

    transductive = True
    ignores_support = True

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


class BatchRenorm(Norm):
    """In training, the batch's moments corrected toward the running ones; at test, the running ones.

    Args:
        r_max: The limit of the correction to σ, as a factor.
        d_max: The limit of the correction to μ, in units of σ.
        ramp: The number of batches over which the limits rise, as in Ioffe's schedule. Both start to rise after an
            eighth of it, and d's reaches `d_max` after five eighths. With 0, the full limits apply from the start.
    """

    moments_hold_eps = True
    tracks_statistics = True

    def __init__(self, batch_norm: nn.BatchNorm2d, r_max: float = 3.0, d_max: float = 5.0, ramp: int = 40_000) -> None:
        super().__init__(batch_norm)
        check_number("The norm option r_max", r_max, minimum=1)
        check_number("The norm option d_max", d_max)
        check_count("The norm option ramp", ramp, minimum=0)
        self.r_max, self.d_max, self.ramp = r_max, d_max, ramp

    def moments(self, activations: Tensor, context: Context) -> Moments:
        running = self.stored_with_eps()
        if not self.training:
            return running
        context.require_frame()  # activation checkpointing would run it again after the running moments have moved
        seen = self.num_batches_tracked.to(activations.dtype)
        eighths = 8 * seen / self.ramp if self.ramp else torch.full_like(seen, 8)
        r_max = 1 + (self.r_max - 1) * ((eighths - 1) / 7).clamp(0, 1)
        d_max = self.d_max * ((eighths - 1) / 4).clamp(0, 1)

        batch = self.track(activations).widen(self.eps)
        r = (batch.var / running.var).sqrt().clamp(1 / r_max, r_max).detach()
        d = ((batch.mean - running.mean) / running.var.sqrt()).clamp(-d_max, d_max).detach()
        # r·(a − μ)/σ + d, written as one mean and one variance.
        return Moments(batch.mean - d * batch.var.sqrt() / r, batch.var / r.square())


class StoredNorm(Norm):
    """A base for norms that build on pretrained running moments, which stay frozen.

    Running moments that are still (0, 1) have seen no data. Such a layer is trained from scratch, and tracks them.
    """

    from_scratch: Tensor

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        super().__init__(batch_norm)
        # The buffer saves the flag, as a float since weights get averaged. The bool spares a read from the device.
        self._from_scratch = _have_seen_no_data(self.running_mean, self.running_var)
        self.register_buffer("from_scratch", torch.tensor(float(self._from_scratch)))

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self._from_scratch

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        mean, var = (state_dict.get(f"{prefix}running_{name}") for name in ("mean", "var"))
        if mean is not None and var is not None:
            state_dict.setdefault(f"{prefix}from_scratch", var.new_tensor(float(_have_seen_no_data(mean, var))))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._from_scratch = bool(self.from_scratch)
        self.attach_handle()


def _have_seen_no_data(mean: Tensor, var: Tensor) -> bool:
    return bool((mean == 0).all() and (var == 1).all())


class FrozenOrCBN(StoredNorm):
    """The moments of `frozen` or `cbn`, for a subclass to build on. At test both are the running moments.

    Args:
        base: In training, `frozen` keeps pretrained running moments, and `cbn` takes the batch's. From scratch it is
            always `cbn`.
    """

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen") -> None:
        super().__init__(batch_norm)
        check_choice("The norm option base", base, get_args(Base))
        self.base = base

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self.base == "cbn" or self._from_scratch

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.conventional(activations) if self.tracks_statistics else self.stored_moments()


class FrozenOrMetaBN(StoredNorm):
    """`metabn` in a task and `frozen` otherwise, or from scratch `cbn`. MetaNorm starts as this, and corrects it.

    Args:
        scope: With `example`, it is `frozen` in a task too.
        lagged: From scratch, whether training normalizes with the running moments and updates them one task after
            another. They lag behind the weights and follow one rank, so by default the batch's are used.
    """

    moments_hold_eps = True
    tracks_tasks = False  # whether support sets update the running statistics of a layer from scratch
    has_tracked = False

    def __init__(
        self, batch_norm: nn.BatchNorm2d, scope: Scope, lagged: bool = False, tracks_tasks: bool = False
    ) -> None:
        super().__init__(batch_norm)
        check_choice("The norm option scope", scope, get_args(Scope))
        if not isinstance(lagged, bool):
            raise ConfigError(f"The norm option lagged must be true or false, not {lagged!r}.")
        self.scope, self.lagged, self.tracks_tasks = scope, lagged, tracks_tasks
        self.spans_ranks = not lagged

    def options_of_other_layers(self) -> dict[str, Any]:
        return {"scope": self.scope, "lagged": self.lagged, "tracks_tasks": self.tracks_tasks}

    def prepare_for_inner_loop(self) -> None:
        self.lagged = True  # steps that were learned under the batch's moments fail under the running ones

    def is_channelwise(self) -> bool:
        return self.scope == "support" and not self.tracks_tasks

    def takes_packed_tasks(self) -> bool:
        # Lagged statistics pass from one task to the next.
        return self.is_channelwise() or (self.scope == "support" and self.tracks_tasks and self.spans_ranks)

    @property
    def adapts(self) -> bool:
        return self.scope == "support"

    def uses_support(self, context: Context) -> bool:
        return self.adapts and context.role in (Role.SUPPORT, Role.QUERY)

    def moments(self, activations: Tensor, context: Context) -> Moments:
        if not self.uses_support(context):
            return self.anchor(activations, context)
        if context.role is Role.QUERY:
            return context.support
        sample = batch_moments(activations)
        self.track_task(sample, activations)
        return context.keep(sample.widen(self.eps))

    def track_task(self, sample: Moments, activations: Tensor) -> None:
        """Takes a support set's activations, and their own moments."""
        if self.tracks_tasks and self.training and self.tracks_statistics:
            self.update_statistics(sample, activations.numel() // activations.shape[1])
            self.has_tracked = True

    @property
    def anchors_on_batch(self) -> bool:
        return self.training and self.tracks_statistics and (self.is_refreshing or not self.lagged)

    def anchor(self, activations: Tensor, context: Context) -> Moments:
        """The moments where no support set gives them, with ε: (1, C, 1, 1)."""
        if self.training and self.tracks_statistics:
            self.has_tracked = True  # without reading it, or a compiler would make a second graph
        if self.anchors_on_batch:
            return self.track(activations, context.require_frame().domains).widen(self.eps)
        stored = self.stored_with_eps()
        if self.training and self.tracks_statistics:
            self.track(activations.detach())
        return stored

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.has_tracked = bool(self.num_batches_tracked)
