"""Batch normalization (Ioffe & Szegedy, 2015) and its variants, which differ in whose moments they use."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from mnorm.errors import check_choice, check_count, check_number
from mnorm.norms.base import Norm
from mnorm.norms.context import Context, Role
from mnorm.norms.moments import Moments, batch_moments, instance_moments, pool
from mnorm.norms.scratch import complete_from_scratch, register_from_scratch

Base = Literal["frozen", "cbn"]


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
        context.require_call()  # activation checkpointing would run it again after the running moments have moved
        seen = self.num_batches_tracked.to(activations.dtype)
        eighths = 8 * seen / self.ramp if self.ramp else torch.full_like(seen, 8)
        r_max = 1 + (self.r_max - 1) * ((eighths - 1) / 7).clamp(0, 1)
        d_max = self.d_max * ((eighths - 1) / 4).clamp(0, 1)

        batch = self.track(activations).widen(self.eps)
        r = (batch.var / running.var).sqrt().clamp(1 / r_max, r_max).detach()
        d = ((batch.mean - running.mean) / running.var.sqrt()).clamp(-d_max, d_max).detach()
        # r·(a − μ)/σ + d, written as one mean and one variance.
        return Moments(batch.mean - d * batch.var.sqrt() / r, batch.var / r.square())


class FrozenOrCBN(Norm):
    """The moments of `frozen` or `cbn`, for a subclass to build on. At test both are the running moments.

    Args:
        base: In training, `frozen` keeps pretrained running moments, and `cbn` takes the batch's. From scratch it is
            always `cbn`.
    """

    from_scratch: Tensor

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen") -> None:
        super().__init__(batch_norm)
        check_choice("The norm option base", base, get_args(Base))
        self.base = base
        self._is_from_scratch = register_from_scratch(self)

    @property
    def tracks_statistics(self) -> bool:  # type: ignore[override]
        return self.base == "cbn" or self._is_from_scratch

    def moments(self, activations: Tensor, context: Context) -> Moments:
        return self.conventional(activations) if self.tracks_statistics else self.stored_moments()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        complete_from_scratch(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._is_from_scratch = bool(self.from_scratch)
        self.attach_handle()
