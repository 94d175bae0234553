"""Translates a state dict of the network as it was before conversion into one of the converted network."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from mnorm.norms.core.network import NormalizedNetwork

PREFIX = "backbone."


def is_of_original(state: Mapping[str, Any], network: "NormalizedNetwork") -> bool:
    """The prefix alone does not tell, since the original may have a child named `backbone` too."""
    own = network.backbone.state_dict()
    if state.keys() == network.original_keys:
        return True
    return sum(key in own for key in state) > sum(PREFIX + key in state for key in own)


def converted_state(state: Mapping[str, Any], network: "NormalizedNetwork") -> dict[str, Any]:
    """The original's weights as conversion would hand them to the norms. What the norms have learned is kept."""
    current, translated = network.backbone.state_dict(), dict(state)
    for path, layer in network.backbone.named_modules(remove_duplicate=False):
        if isinstance(layer, network.norm.kind):
            _translate_layer(translated, f"{path}." if path else "", layer, network)
    added = {key: value for key, value in current.items() if key in network.added_keys}
    result: Any = OrderedDict((PREFIX + key, value) for key, value in (added | translated).items())
    # The versions of the layers, without which some, such as torchvision's MNASNet, refuse to load.
    versions = getattr(state, "_metadata", {})
    result._metadata = {(PREFIX + path).rstrip("."): dict(version) for path, version in versions.items()}
    return result


def _translate_layer(state: dict[str, Any], prefix: str, layer: Any, network: "NormalizedNetwork") -> None:
    for key in [key for key in state if key.startswith(f"{prefix}act.")]:  # timm's fused activation may have weights
        state[f"{prefix}fused.1.{key.removeprefix(f'{prefix}act.')}"] = state.pop(key)
    plain = nn.BatchNorm2d(layer.num_features, layer.eps, layer.momentum)
    given = {name: state[prefix + name] for name in plain.state_dict() if prefix + name in state}
    if "running_var" not in given or given["running_var"].shape != (layer.num_features,):
        return  # torch reports it, if the layer needs them
    plain.to(given["running_var"]).load_state_dict(given, strict=False)
    # A norm may reshape these tensors, or derive buffers from them, so it is built anew.
    with torch.random.fork_rng(devices=[]):
        fresh = network.norm(plain)
    saved, buffers = fresh.state_dict(), dict(fresh.named_buffers())
    for name, value in saved.items():
        is_new = prefix + name in network.added_keys or name == "num_batches_tracked"  # old files have no count
        if name in given or (name in buffers and is_new):
            state[prefix + name] = value
