"""Finds a backbone's weights in a file, where training code has put them under a prefix or among other things."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError

Weights = dict[str, Tensor]
MAX_NESTING = 3  # of the dicts around a state dict
MOMENTUM_COPIES = ("encoder_k.", "momentum_encoder.")  # MoCo's second encoder, which is only an aid in training


def find_weights(content: Mapping[str, Any], backbone: nn.Module, architecture: str, source: str) -> Weights:
    """The tensors under the prefix at which `content` holds all of the backbone's, without that prefix."""
    tensors = _flattened(content, MAX_NESTING)
    wanted = {key: value for key, value in backbone.state_dict().items() if not key.endswith("num_batches_tracked")}
    first = next(iter(wanted), "")
    prefixes = ["", *(key.removesuffix(first) for key in tensors if key.endswith(f".{first}"))]
    groups = {p: {key.removeprefix(p): value for key, value in tensors.items() if key.startswith(p)} for p in prefixes}
    mismatched = {prefix: _mismatched(weights, wanted, backbone) for prefix, weights in groups.items()}

    fitting = [prefix for prefix in prefixes if not mismatched[prefix]]
    if not fitting:
        nearest = min(mismatched.values(), key=len)
        raise ConfigError(
            f"The pretrained weights {source!r} do not fit {architecture}: {len(nearest)} tensors differ, "
            f"first {nearest[0]}. Set --model.backbone to the network that they belong to. Weights that were trained "
            "with the norm dsbn or dson cannot be used."
        )
    chosen, *others = [prefix for prefix in fitting if not prefix.endswith(MOMENTUM_COPIES)] or fitting
    differing = [p for p in others if not all(torch.equal(groups[p][key], groups[chosen][key]) for key in wanted)]
    if chosen and differing:
        raise ConfigError(
            f"The pretrained weights {source!r} hold more than one {architecture}, under the prefixes "
            f"{', '.join([chosen, *differing])} Save only the tensors of one of them to a new file, and give that."
        )
    return groups[chosen]


def _flattened(content: Mapping[str, Any], nesting: int) -> Weights:
    """{"a": {"b": tensor}} -> {"a.b": tensor}. All that is not a tensor is left out."""
    tensors = {}
    for key, value in content.items():
        if isinstance(value, Tensor):
            tensors[str(key)] = value
        elif isinstance(value, Mapping) and nesting:
            tensors |= {f"{key}.{inner}": tensor for inner, tensor in _flattened(value, nesting - 1).items()}
    return tensors


def _mismatched(weights: Weights, wanted: Weights, backbone: nn.Module) -> list[str]:
    differing = [key for key, value in wanted.items() if key not in weights or weights[key].shape != value.shape]
    # A norm layer where the backbone has no layer at all means a deeper network, such as a ResNet-34 for a ResNet-18.
    known = {f"{path}.running_mean".lstrip(".") for path, _ in backbone.named_modules(remove_duplicate=False)}
    return differing + [key for key in weights if key.endswith("running_mean") and key not in known]
