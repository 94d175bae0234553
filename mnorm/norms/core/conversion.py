"""Replaces the batch norm layers of any network."""

import copy
import warnings
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from mnorm.errors import ConfigError, check_count, check_number
from mnorm.norms.core.base import Norm
from mnorm.norms.core.batch_norms import DEFAULT_EPS, TENSORS, is_batch_norm, is_fused, obstacle
from mnorm.norms.core.factory import NormFactory, NormLike
from mnorm.norms.core.network import NormalizedNetwork
from mnorm.norms.native import Native

MAX_DOMAINS = 10_000
Memo = dict[int, Any]  # of copy.deepcopy: what takes the place of each object, by its id


def convert(backbone: nn.Module, norm: NormLike, **options: Any) -> NormalizedNetwork:
    """Returns a copy of `backbone` with `norm` in the place of every batch norm layer.

    The copy keeps γ, β, ε, running statistics, device, dtype, mode, hooks and timm's fused activations. A layer that
    cannot be replaced is named in an error or a warning.

    Args:
        backbone: Any module with batch norm layers: 1d, 2d, 3d, synchronized or frozen. It is not changed.
        norm: A name such as "metanorm", or a subclass of `Norm`. "native" replaces nothing.
        options: The norm's options.

    Example:
        >>> net = convert(torchvision.models.resnet18(), "metanorm")
        >>> support = net.support(support_images)
        >>> query = net.query(query_images, support)
        >>> loss = cross_entropy(query.features, labels) + 1e-3 * (support.kl + query.kl)
    """
    factory = NormFactory(norm, **options)
    if factory.kind is Native:
        return NormalizedNetwork(copy.deepcopy(backbone), factory, original_keys=backbone.state_dict())
    if factory.kind.needs_domains:
        check_count("The norm option domains, the number of source domains,", factory.options.get("domains"))
        check_number("The norm option domains", factory.options["domains"], 1, MAX_DOMAINS)
    layers = _replaceable_layers(backbone)

    # Pruning and weight_norm leave computed tensors among a layer's attributes, which deepcopy refuses.
    attributes = (value for module in backbone.modules() for value in vars(module).values())
    memo: Memo = {id(v): v.detach().clone() for v in attributes if isinstance(v, Tensor) and not v.is_leaf}
    # With the norms in the memo, the copy has them wherever the original refers to a layer, even in a plain list.
    norms = {path: _norm_for(path, layer, backbone, factory, memo) for path, layer in layers.items()}
    memo |= {id(layers[path]): norm for path, norm in norms.items()}
    converted = copy.deepcopy(backbone, memo)
    for path, layer in layers.items():
        if converted.get_submodule(path) is not norms[path]:  # a __deepcopy__ that ignores the memo
            converted.set_submodule(path, norms[path])
        _carry_over(layer, norms[path], memo)
    factory.kind.arrange(converted)
    return NormalizedNetwork(converted, factory, original_keys=backbone.state_dict())


def _replaceable_layers(backbone: nn.Module) -> dict[str, nn.Module]:
    """The batch norms to replace, by their paths. It names those that cannot be."""
    layers, left = {}, []
    for path, layer in backbone.named_modules():
        if not is_batch_norm(layer):
            continue
        if (reason := obstacle(layer)) is None:
            layers[path] = layer
            continue
        left.append(f"The layer {path!r}, a {type(layer).__name__}, cannot be converted. {reason}")
        # Version 0.1.0 left all other kinds of layer as they were, so programs with those must still run.
        if isinstance(layer, nn.BatchNorm2d | LazyModuleMixin):
            raise ConfigError(left[-1])
    if not layers:
        raise ConfigError(
            left[0]
            if left
            else f"{type(backbone).__name__} has no BatchNorm2d layer to replace, nor any other batch norm. "
            "Choose a network that has some, and convert it once, before any other change to its norms."
        )
    for problem in left:
        warnings.warn(f"{problem} Until then it stays as it is.", stacklevel=3)
    return layers


def _norm_for(path: str, layer: nn.Module, backbone: nn.Module, factory: NormFactory, memo: Memo) -> Norm:
    plain = _as_plain_batch_norm(layer, memo)
    norm = factory(plain)
    for name in _computed_weights(layer):
        if getattr(norm, name) is not getattr(plain, name):
            raise ConfigError(
                f"The {name} of the layer {path!r} is pruned or parametrized, which the norm {factory.name} cannot "
                "keep. Make it permanent first, with torch's prune.remove or parametrize.remove_parametrizations."
            )
    # A layer without any tensor takes its device and dtype from the rest of the network.
    tensors = chain(plain.parameters(), plain.buffers(), backbone.parameters(), backbone.buffers())
    if (like := next((tensor for tensor in tensors if tensor.is_floating_point()), None)) is not None:
        norm.to(like.device, like.dtype)
    return norm.train(layer.training)


def _as_plain_batch_norm(layer: nn.Module, memo: Memo) -> nn.BatchNorm2d:
    """A BatchNorm2d with copies of the layer's tensors, which is what every norm is built from."""
    with torch.no_grad():
        tensors = {name: getattr(layer, name, None) for name in (*TENSORS, "num_batches_tracked")}
    weight, bias, mean, var, count = (copy.deepcopy(tensor, memo) for tensor in tensors.values())
    # As in torch, the statistics count if they are there, whatever `track_running_stats` says.
    has_statistics = mean is not None and var is not None
    channels: Any = len(var) if var is not None else layer.num_features
    eps, momentum = getattr(layer, "eps", DEFAULT_EPS), getattr(layer, "momentum", 0.1)
    plain = nn.BatchNorm2d(channels, eps, momentum, weight is not None, has_statistics)
    for name, value in (("weight", weight), ("bias", bias)):
        if value is not None and not isinstance(value, nn.Parameter):  # a frozen layer keeps them as buffers
            value = nn.Parameter(value, requires_grad=False)
        setattr(plain, name, value)
    if mean is not None and var is not None:
        plain.running_mean, plain.running_var = mean.detach(), var.detach()
        plain.num_batches_tracked = mean.new_zeros((), dtype=torch.long) if count is None else count
    return plain.train(layer.training)


def _computed_weights(layer: nn.Module) -> list[str]:
    """Which of γ and β a hook or a parametrization computes anew in each call."""
    return [
        name
        for name in ("weight", "bias")
        if isinstance(vars(layer).get(name), Tensor) or parametrize.is_parametrized(layer, name)
    ]


def _carry_over(layer: nn.Module, norm: Norm, memo: Memo) -> None:
    """Gives `norm` what else `layer` has: fused activations, hooks, pruning, and tensors and attributes of its own."""
    if is_fused(layer):
        children = dict(layer.named_children())
        steps = [copy.deepcopy(children.get(name, nn.Identity()), memo) for name in ("drop", "act")]
        norm.fused = nn.Sequential(*steps)
        norm.fused.training = layer.training
    for name in _computed_weights(layer):
        if parametrize.is_parametrized(layer, name):
            parametrize.register_parametrization(norm, name, nn.Identity())
            parametrizations: Any = norm.parametrizations
            parametrizations[name] = copy.deepcopy(layer.get_submodule(f"parametrizations.{name}"), memo)
        else:
            delattr(norm, name)  # it comes back below, as the plain attribute that the hook sets
    saved = layer.state_dict()
    for name, buffer in layer.named_buffers(recurse=False):
        if not hasattr(norm, name):
            norm.register_buffer(name, copy.deepcopy(buffer, memo), persistent=name in saved)
    for name, value in chain(layer.named_parameters(recurse=False), vars(layer).items()):
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            # torch has no public way to list hooks. Those that the norm has registered itself come after the layer's.
            hooks: Any = copy.deepcopy(value, memo)
            own = getattr(norm, name, None)
            setattr(norm, name, hooks | own if isinstance(own, dict) else own if hooks is None else hooks)
        elif not hasattr(norm, name):
            setattr(norm, name, copy.deepcopy(value, memo))
