"""The norms by name, and the factory that builds one for each layer of a network."""

import functools
import inspect
from collections import ChainMap
from typing import Any

from torch import nn

from mnorm.errors import ConfigError, check_choice
from mnorm.norms import batch, calibrated, domain_specific, metanorm, mixtures, per_example, styles, tasknorm
from mnorm.norms.base import Norm

NORMS: dict[str, type[Norm]] = {
    "none": per_example.NoNorm,
    "cbn": batch.ConventionalBatchNorm,
    "frozen": batch.FrozenBatchNorm,
    "adabn": batch.AdaBN,
    "tbn": batch.TransductiveBatchNorm,
    "brn": batch.BatchRenorm,
    "ln": per_example.LayerNorm,
    "in": per_example.InstanceNorm,
    "gn": per_example.GroupNorm,
    "rn": batch.ReptileNorm,
    "metabn": batch.MetaBatchNorm,
    "tasknorm_i": tasknorm.TaskNormI,
    "tasknorm_l": tasknorm.TaskNormL,
    "tasknorm_r": tasknorm.TaskNormR,
    "metanorm": metanorm.MetaNorm,
    "metanorm_gated": metanorm.GatedMetaNorm,
    "metanorm_site": metanorm.SiteMetaNorm,
    "metanorm_direct": metanorm.DirectMetaNorm,
    "ibn_a": mixtures.IBNa,
    "ibn_b": mixtures.IBNb,
    "dsbn": domain_specific.DomainSpecificBatchNorm,
    "sn": mixtures.SwitchableNorm,
    "dson": domain_specific.DomainSpecificOptimizedNorm,
    "mixstyle": styles.MixStyle,
    "dsu": styles.DSU,
    "instcal": calibrated.InstCal,
    "iabn": calibrated.InstanceAwareBatchNorm,
}
CHOICES = ChainMap[str, type[Norm]]({"native": per_example.Native}, NORMS)  # NORMS holds only the layers
CONVERSION_OPTIONS = ("layers", "only_2d", "only_convertible")  # any norm takes them, and `convert` documents them


class UnknownNameError(ConfigError):
    """The `name` given for an `argument`, norm or backbone, is not a registered one."""

    def __init__(self, message: str, argument: str = "", name: object = None) -> None:
        super().__init__(message)
        self.argument = argument
        self.name = name


def option_names(kind: type[Norm]) -> list[str]:
    """The arguments of a norm's constructor after `batch_norm`. `**kwargs` stands for those of its parent class."""
    names: list[str] = []
    for owner in (owner for owner in kind.__mro__ if "__init__" in vars(owner)):
        parameters = list(inspect.signature(vars(owner)["__init__"]).parameters.values())[2:]
        names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return list(dict.fromkeys(names))


def _registered(name: object) -> type[Norm]:
    try:
        check_choice("The norm", name, CHOICES)
    except ConfigError as error:
        raise UnknownNameError(str(error), "norm", name) from None
    return CHOICES[str(name)]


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
        if isinstance(norm, type) and not issubclass(norm, Norm):
            raise ConfigError(f"{norm.__name__} cannot be used as a norm. Make it a subclass of mnorm.norms.Norm.")
        self.kind: type[Norm] = norm if isinstance(norm, type) else _registered(norm)
        self.name = next((name for name, kind in CHOICES.items() if kind is self.kind), self.kind.__name__)
        self.options: dict[str, Any] = options

        known = [*option_names(self.kind), *CONVERSION_OPTIONS]
        for option in options:
            if option not in known and not (option == "domains" and self.kind.needs_domains):
                other = f"{self.name}_{option}"
                offer = f"Use the norm {other}." if other in NORMS else f"Its options are: {', '.join(known)}."
                raise ConfigError(f"The norm {self.name} has no option {option!r}. {offer}")

    def conversion_option(self, name: str) -> Any:
        """The value of one of `CONVERSION_OPTIONS`, unless the norm has an option of its own with that name."""
        return None if name in option_names(self.kind) else self.options.get(name)

    def __call__(self, batch_norm: nn.BatchNorm2d) -> Norm:
        # The network reads the option `domains`, so a norm that needs domains may leave it out of its constructor.
        known = option_names(self.kind)
        return self.kind(batch_norm, **{name: value for name, value in self.options.items() if name in known})


NormLike = str | type[Norm] | functools.partial | NormFactory
