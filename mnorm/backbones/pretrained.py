"""Pretrained weights, from a timm name, from torchvision or from a file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from mnorm.backbones.matching import Weights, find_weights
from mnorm.errors import ConfigError, first_line
from mnorm.norms import NormalizedNetwork

TIMM_PREFIX = "timm/"
TORCHVISION = "torchvision"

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


def load_pretrained(backbone: nn.Module, architecture: str, pretrained: str, timm_options: Any = None) -> Weights:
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
    loaded = {key: weights.get(key, value) for key, value in wanted.items()}
    # Some norms save a flag in the sign of this count.
    backbone.load_state_dict({key: v.abs() if key.endswith("num_batches_tracked") else v for key, v in loaded.items()})
    layers = tuple(key.removesuffix("running_mean") for key in weights if key.endswith(".running_mean"))
    extra = {key: value for key, value in weights.items() if key.startswith(layers) and key not in wanted}
    return {key: value for key, value in extra.items() if not key.endswith("num_batches_tracked")}


def load_norm_weights(network: NormalizedNetwork, weights: Weights | None, pretrained: str | None) -> None:
    """Gives the norms the weights that `load_pretrained` returned, such as hypernetworks, if they all fit."""
    if not weights:
        return
    own = network.backbone.state_dict()
    if unfit := [key for key, value in weights.items() if key not in own or own[key].shape != value.shape]:
        warnings.warn(
            f"The weights {pretrained!r} were trained with another norm, or other norm options. That norm's own "
            f"weights, such as {unfit[0]}, are left out. To keep them, use the norm and options of that training.",
            stacklevel=1,
        )
    else:
        own.update(weights)
        network.backbone.load_state_dict(own)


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
    return dict(timm.models.load_state_dict(str(path), weights_only=True))
