"""The norms by name, and the factory that builds one for each layer of a network."""

import functools
import inspect
from typing import Any

from torch import nn

from mnorm.errors import ConfigError, check_choice
from mnorm.norms import (
    batch,
    domain_specific,
    ibn,
    metanorm,
    metanorm_direct,
    per_example,
    renorm,
    switchable,
    tasknorm,
)
from mnorm.norms.core.base import Norm

NORMS: dict[str, type[Norm]] = {
    "none": per_example.NoNorm,
    "cbn": batch.ConventionalBatchNorm,
    "frozen": batch.FrozenBatchNorm,
    "tbn": batch.TransductiveBatchNorm,
    "brn": renorm.BatchRenorm,
    "ln": per_example.LayerNorm,
    "in": per_example.InstanceNorm,
    "gn": per_example.GroupNorm,
    "rn": batch.ReptileNorm,
    "metabn": batch.MetaBatchNorm,
    "tasknorm_i": tasknorm.TaskNormI,
    "tasknorm_l": tasknorm.TaskNormL,
    "tasknorm_r": tasknorm.TaskNormR,
    "metanorm": metanorm.MetaNorm,
    "metanorm_direct": metanorm_direct.DirectMetaNorm,
    "ibn_a": ibn.IBNa,
    "ibn_b": ibn.IBNb,
    "dsbn": domain_specific.DomainSpecificBatchNorm,
    "sn": switchable.SwitchableNorm,
    "dson": domain_specific.DomainSpecificOptimizedNorm,
}


def option_names(kind: type[Norm]) -> list[str]:
    return list(inspect.signature(kind).parameters)[1:]


class NormFactory:
    """A norm and its options.

    Args:
        norm: A name in `NORMS`, a subclass of `Norm`, a partial of one, or another factory.
        options: Keyword arguments for the norm's constructor.
    """

    def __init__(self, norm: "NormLike", /, **options: Any) -> None:
        if isinstance(norm, NormFactory):
            options, norm = norm.options | options, norm.kind
        if isinstance(norm, functools.partial) and isinstance(norm.func, type):
            options, norm = norm.keywords | options, norm.func
        if isinstance(norm, type) and issubclass(norm, Norm):
            self.kind: type[Norm] = norm
        else:
            check_choice("The norm", norm, NORMS)
            self.kind = NORMS[str(norm)]
        self.name = next((name for name, kind in NORMS.items() if kind is self.kind), self.kind.__name__)
        self.options: dict[str, Any] = options

        known = option_names(self.kind)
        for option in options:
            if option not in known:
                offer = f"Its options are: {', '.join(known)}." if known else "It has no options."
                raise ConfigError(f"The norm {self.name} has no option {option!r}. {offer}")

    def __call__(self, batch_norm: nn.BatchNorm2d) -> Norm:
        return self.kind(batch_norm, **self.options)


NormLike = str | type[Norm] | functools.partial | NormFactory
