"""Replaces the BatchNorm2d layers of any network."""

import copy
from itertools import chain
from typing import Any

from torch import nn

from mnorm.errors import ConfigError, check_count
from mnorm.norms.core.base import Norm
from mnorm.norms.core.factory import NormFactory, NormLike
from mnorm.norms.core.network import NormalizedNetwork


def convert(backbone: nn.Module, norm: NormLike, **options: Any) -> NormalizedNetwork:
    """Returns a copy of `backbone` with `norm` in the place of every BatchNorm2d layer.

    The copy keeps γ, β, ε, running statistics, device, dtype, mode and timm's fused activations.

    Args:
        backbone: Any module with BatchNorm2d layers. It is not changed.
        norm: A name such as "metanorm", or a subclass of `Norm`.
        options: The norm's options.

    Example:
        >>> net = convert(torchvision.models.resnet18(), "metanorm")
        >>> support = net.support(support_images)
        >>> query = net.query(query_images, support)
        >>> loss = cross_entropy(query.features, labels) + 1e-3 * (support.kl + query.kl)
    """
    factory = NormFactory(norm, **options)
    if factory.kind.needs_domains:
        check_count("The norm option domains, the number of source domains,", factory.options.get("domains"))
    root = nn.ModuleDict({"backbone": copy.deepcopy(backbone)})  # lets the backbone itself be replaced too
    replacements: dict[nn.Module, Norm] = {}  # a layer with two names stays one layer
    for path, layer in list(root.named_modules(remove_duplicate=False)):
        if isinstance(layer, nn.BatchNorm2d):
            if layer not in replacements:
                replacements[layer] = _replace(path, layer, factory)
            root.set_submodule(path, replacements[layer])
    if not replacements:
        raise ConfigError(
            f"{type(backbone).__name__} has no BatchNorm2d layer to replace. "
            "Choose a network that has some, and convert it once, before any other change to its norms."
        )
    factory.kind.arrange(root["backbone"])
    return NormalizedNetwork(root["backbone"], factory)


def _replace(path: str, batch_norm: nn.BatchNorm2d, factory: NormFactory) -> Norm:
    norm = factory(batch_norm)
    if (like := next(chain(batch_norm.parameters(), batch_norm.buffers()), None)) is not None:
        norm.to(like.device, like.dtype)

    forward = type(batch_norm).forward
    if forward.__module__.startswith("timm.") and forward.__qualname__ == "BatchNormAct2d.forward":
        norm.fused = nn.Sequential(batch_norm.get_submodule("drop"), batch_norm.get_submodule("act"))
    elif forward is not nn.BatchNorm2d.forward:
        raise ConfigError(
            f"{path} is a {type(batch_norm).__name__}, whose own forward() would be lost in conversion. "
            "Rewrite it as a plain BatchNorm2d followed by whatever else it does."
        )
    return norm.train(batch_norm.training)
