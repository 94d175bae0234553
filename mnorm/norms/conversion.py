"""Replaces the batch norm layers of any network."""

import copy
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

from torch import nn

from mnorm.copying import Memo, memo_for
from mnorm.errors import ConfigError, check_count, check_limit
from mnorm.norms.anchor import AnchoredNorm
from mnorm.norms.base import Norm, norm_layers
from mnorm.norms.context import CurrentCall
from mnorm.norms.network import Conversion, NormalizedNetwork, as_normalized
from mnorm.norms.originals import as_plain_batch_norm, carry_over, is_batch_norm, why_not_convertible
from mnorm.norms.registry import NormFactory, NormLike


def convert(backbone: nn.Module, norm: NormLike, **options: Any) -> NormalizedNetwork:
    """Returns a copy of `backbone` with `norm` in the place of its batch norm layers.

    The copy is an instance of the original's class, with the same children, parameter names and `forward`. It keeps
    γ, β, ε, running statistics, device, dtype, mode, hooks and timm's fused activations.

    Args:
        backbone: Any module with batch norm layers: 1d, 2d, 3d, synchronized or frozen. It is not changed.
        norm: A name such as "metanorm", or a subclass of `Norm`. "native" replaces nothing.
        options: The norm's own options, and three that every norm takes.
            `layers` chooses the layers that get the norm: a number for the first so many, or a name, a pattern such
            as "layer[12]" or a list of those. The others become `frozen`, or `metabn` where the norm uses a support
            set. With `only_2d`, all batch norms but BatchNorm2d stay as they are, and with `only_convertible`, those
            that would be refused.

    Example:
        >>> net = convert(torchvision.models.resnet18(), "metanorm")
        >>> support = net.support(support_images)
        >>> query = net.query(query_images, support)
        >>> loss = cross_entropy(query.features, labels) + 1e-3 * (support.kl + query.kl)
    """
    factory = NormFactory(norm, **options)
    if factory.kind.needs_domains:
        check_count("The norm option domains, the number of source domains,", factory.options.get("domains"))
        check_limit("The norm option domains", factory.options["domains"], "source domains")
    memo = memo_for(backbone)
    network = _with_norms(backbone, factory, memo) if factory.kind.replaces_layers else copy.deepcopy(backbone, memo)

    current = CurrentCall(takes_plain_calls=not (factory.kind.needs_support or factory.kind.needs_domains))
    for name, layer in norm_layers(network).items():
        layer.name, layer.current_call = name, current
        layer.attach_handle()
    added_keys = frozenset(network.state_dict().keys() - backbone.state_dict().keys())
    return as_normalized(network, Conversion(factory, current, added_keys))


def _with_norms(backbone: nn.Module, factory: NormFactory, memo: Memo) -> nn.Module:
    layers = {path: layer for path, layer in backbone.named_modules() if is_batch_norm(layer)}
    if factory.conversion_option("only_2d"):
        layers = {path: layer for path, layer in layers.items() if isinstance(layer, nn.BatchNorm2d)}
    if factory.conversion_option("only_convertible"):
        layers = {path: layer for path, layer in layers.items() if not why_not_convertible(layer)}
    if not layers:
        raise ConfigError(
            f"{type(backbone).__name__} has no batch norm layer to replace. Choose a network that has some, and "
            "convert it only once, or take the norm native, which keeps a network's own layers."
        )

    norms: dict[str, Norm] = {}
    for path in (chosen := _chosen(list(layers), factory.conversion_option("layers"))):
        if reason := why_not_convertible(layers[path]):
            raise ConfigError(
                f"The layer {path!r}, a {type(layers[path]).__name__}, cannot be converted. {reason} To keep it as it "
                "is, choose the other layers with the norm option layers."
            )
        norms[path] = factory(as_plain_batch_norm(layers[path], memo))
    for path, layer in layers.items():
        if path not in norms and not why_not_convertible(layer):
            norms[path] = AnchoredNorm(as_plain_batch_norm(layer, memo), **norms[chosen[0]].options_of_other_layers())

    # With the norms in the memo, the copy has them wherever the original refers to a layer, even in a plain list.
    memo |= {id(layers[path]): norm for path, norm in norms.items()}
    network = copy.deepcopy(backbone, memo)
    for path, norm in norms.items():
        if network.get_submodule(path) is not norm:  # a __deepcopy__ that ignores the memo
            network.set_submodule(path, norm)
        layer = layers[path]
        # A layer without any tensor takes its device and dtype from the rest of the network.
        tensors = chain(layer.parameters(), layer.buffers(), backbone.parameters(), backbone.buffers())
        if (like := next((tensor for tensor in tensors if tensor.is_floating_point()), None)) is not None:
            norm.to(like.device, like.dtype)
        carry_over(path, layer, norm.train(layer.training), memo)
    factory.kind.after_conversion(network)
    return network


def _chosen(paths: list[str], layers: Any) -> list[str]:
    """The paths that the option `layers` selects. A name selects all layers inside that module too."""
    if layers is None:
        return paths
    patterns = [layers] if isinstance(layers, str) else layers
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(p, str) for p in patterns):
        check_count("The norm option layers, unless it is a name or a list of names,", layers)
        return paths[:layers]
    selected = set()
    for pattern in patterns:
        if not (found := [path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")]):
            raise ConfigError(
                f"The norm option layers has {pattern!r}, which names no batch norm layer and no module that holds "
                f"one. The layers are {', '.join(paths[:8])}{', ...' if len(paths) > 8 else '.'}"
            )
        selected.update(found)
    return [path for path in paths if path in selected]
