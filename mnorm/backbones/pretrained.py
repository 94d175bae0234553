"""Pretrained weights, from a timm name, from torchvision or from a file."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError, first_line
from mnorm.migrations import migrate_counts

TIMM_PREFIX = "timm/"
TORCHVISION = "torchvision"
RGB = 3
MAX_NESTING = 3  # of the dicts around a state dict
MOMENTUM_COPIES = ("encoder_k.", "momentum_encoder.")  # MoCo's second encoder, which is only an aid in training

_checkpoint_follows = ContextVar("checkpoint_follows", default=False)


@contextmanager
def weights_from_checkpoint() -> Iterator[None]:
    """Skips loading pretrained weights within this block, for a caller that loads a checkpoint next."""
    token = _checkpoint_follows.set(True)
    try:
        yield
    finally:
        _checkpoint_follows.reset(token)


def is_file(pretrained: str) -> bool:
    return pretrained != TORCHVISION and not pretrained.startswith(TIMM_PREFIX)


def load_pretrained(
    backbone: nn.Module, architecture: str, pretrained: str, timm_options: Any = None
) -> dict[str, Tensor]:
    """Loads every weight of `backbone`, or raises ConfigError. The source's classifier weights are ignored.

    Returns what else the source has in its norm layers, as a checkpoint of mnorm may. Given an image size in
    `timm_options`, timm resamples a position embedding to it.
    """
    if _checkpoint_follows.get():
        return {}
    try:
        content = _fetch(architecture, pretrained, timm_options or {})
    except Exception as error:  # hubs, torch and safetensors each raise their own types
        raise ConfigError(
            f"The pretrained weights {pretrained!r} could not be loaded ({first_line(error)}). Set "
            "--model.pretrained to a timm name such as timm/resnet18.a1_in1k, to torchvision, to a file of "
            "weights, or to null for a random start."
        ) from error

    wanted, weights = backbone.state_dict(), find_weights(content, backbone, architecture, pretrained)
    backbone.load_state_dict({key: weights.get(key, value) for key, value in wanted.items()})
    layers = tuple(key.removesuffix("running_mean") for key in weights if key.endswith(".running_mean"))
    extra = {key: value for key, value in weights.items() if key.startswith(layers) and key not in wanted}
    # However they began, these weights are now pretrained.
    return {key: value for key, value in extra.items() if not key.endswith(("num_batches_tracked", "from_scratch"))}


def load_norm_weights(network: nn.Module, weights: dict[str, Tensor] | None, pretrained: str | None) -> None:
    """Gives the norms the weights that `load_pretrained` returned, such as hypernetworks, if they all fit."""
    if not weights:
        return
    own = network.state_dict()
    if unfit := [key for key, value in weights.items() if key not in own or own[key].shape != value.shape]:
        warnings.warn(
            f"The weights {pretrained!r} were trained with another norm, or other norm options. That norm's own "
            f"weights, such as {unfit[0]}, are left out. To keep them, use the norm and options of that training.",
            stacklevel=1,
        )
    else:
        own.update(weights)
        network.load_state_dict(own)


def _fetch(architecture: str, pretrained: str, timm_options: dict[str, Any]) -> dict[str, Any]:
    import timm  # slow to import, and only pretrained runs need it

    if pretrained == TORCHVISION:
        from torchvision.models import get_model_weights, list_models

        if "." in architecture:  # a user's backbone, which may be a function such as torchvision.models.resnet50
            name = architecture.rpartition(".")[2]
            architecture = name if name in list_models() else "resnet18"
        return dict(get_model_weights(architecture)["IMAGENET1K_V1"].get_state_dict(check_hash=True))
    if pretrained.startswith(TIMM_PREFIX):
        source: Any = timm.create_model(pretrained.removeprefix(TIMM_PREFIX), pretrained=True, **timm_options)
        return dict(source.state_dict())
    path = Path(pretrained).expanduser()
    if not path.is_file():
        raise FileNotFoundError("no such file")
    weights = dict(timm.models.load_state_dict(str(path), weights_only=True))
    migrate_counts(weights)
    return weights


def find_weights(content: Mapping[str, Any], backbone: nn.Module, architecture: str, source: str) -> dict[str, Tensor]:
    """The tensors under the prefix at which `content` holds all of the backbone's, without that prefix."""
    tensors = _flattened(content, MAX_NESTING)
    wanted = {key: value for key, value in backbone.state_dict().items() if not key.endswith("num_batches_tracked")}
    first = next(iter(wanted), "")
    prefixes = ["", *(key.removesuffix(first) for key in tensors if key.endswith(f".{first}"))]
    groups = {p: {key.removeprefix(p): value for key, value in tensors.items() if key.startswith(p)} for p in prefixes}
    for weights in groups.values():
        _widen_stem(weights, wanted)
    mismatched = {prefix: _mismatched(weights, wanted, backbone) for prefix, weights in groups.items()}

    fitting = [prefix for prefix in prefixes if not mismatched[prefix]]
    if not fitting:
        nearest = min(mismatched.values(), key=len)
        raise ConfigError(
            f"The pretrained weights {source!r} do not fit {architecture}: {len(nearest)} tensors differ, "
            f"first {nearest[0]}. Set --model.backbone to the network that they belong to. Weights that were trained "
            "with a branch for each domain cannot be used."
        )
    chosen, *others = [prefix for prefix in fitting if not prefix.endswith(MOMENTUM_COPIES)] or fitting
    differing = [p for p in others if not all(torch.equal(groups[p][key], groups[chosen][key]) for key in wanted)]
    if chosen and differing:
        raise ConfigError(
            f"The pretrained weights {source!r} hold more than one {architecture}, under the prefixes "
            f"{', '.join([chosen, *differing])} Save only the tensors of one of them to a new file, and give that."
        )
    return groups[chosen]


def _widen_stem(weights: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    """Repeats the first convolution's colour filters over more channels, as timm does."""
    stem = next((key for key, value in wanted.items() if value.ndim == 4), None)
    if stem in weights and weights[stem].ndim == 4 and weights[stem].shape[1] == RGB < wanted[stem].shape[1]:
        from timm.models import adapt_input_conv

        weights[stem] = adapt_input_conv(wanted[stem].shape[1], weights[stem])


def _flattened(content: Mapping[str, Any], nesting: int) -> dict[str, Tensor]:
    """{"a": {"b": tensor}} -> {"a.b": tensor}. All that is not a tensor is left out."""
    tensors = {}
    for key, value in content.items():
        if isinstance(value, Tensor):
            tensors[str(key)] = value
        elif isinstance(value, Mapping) and nesting:
            tensors |= {f"{key}.{inner}": tensor for inner, tensor in _flattened(value, nesting - 1).items()}
    return tensors


def _mismatched(weights: dict[str, Tensor], wanted: dict[str, Tensor], backbone: nn.Module) -> list[str]:
    differing = [key for key, value in wanted.items() if key not in weights or weights[key].shape != value.shape]
    # A norm layer where the backbone has no layer at all means a deeper network, such as a ResNet-34 for a ResNet-18.
    known = {f"{path}.running_mean".lstrip(".") for path, _ in backbone.named_modules(remove_duplicate=False)}
    return differing + [key for key in weights if key.endswith("running_mean") and key not in known]
