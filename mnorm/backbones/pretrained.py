"""Pretrained weights, from a timm name, from torchvision or from a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mnorm.errors import ConfigError, first_line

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


def load_pretrained(backbone: nn.Module, architecture: str, pretrained: str) -> None:
    """Loads every weight of `backbone`, or raises ConfigError. The source's classifier weights are ignored."""
    if _checkpoint_follows.get():
        return
    try:
        weights = _fetch(architecture, pretrained)
    except Exception as error:  # hubs, torch and safetensors each raise their own types
        raise ConfigError(
            f"The pretrained weights {pretrained!r} could not be loaded ({first_line(error)}). Set "
            "--model.pretrained to a timm name such as timm/resnet18.a1_in1k, to torchvision, to a file of "
            "weights, or to null for a random start."
        ) from error

    wanted = backbone.state_dict()
    mismatched = [
        key
        for key, value in wanted.items()
        if not key.endswith("num_batches_tracked") and getattr(weights.get(key), "shape", None) != value.shape
    ]
    # Extra norm layers mean a deeper network, such as a ResNet-34 given for a ResNet-18.
    mismatched += [key for key in weights if key.endswith("running_mean") and key not in wanted]
    if mismatched:
        raise ConfigError(
            f"The pretrained weights {pretrained!r} do not fit {architecture}: {len(mismatched)} tensors differ, "
            f"first {mismatched[0]}. Set --model.backbone to the network that they belong to."
        )
    backbone.load_state_dict({key: weights.get(key, value) for key, value in wanted.items()})


def _fetch(architecture: str, pretrained: str) -> dict[str, Tensor]:
    import timm  # slow to import, and only pretrained runs need it

    if pretrained == TORCHVISION:
        from torchvision.models import get_model_weights, list_models

        if "." in architecture:  # a user's backbone, which may be a function such as torchvision.models.resnet50
            name = architecture.rpartition(".")[2]
            architecture = name if name in list_models() else "resnet18"
        return dict(get_model_weights(architecture)["IMAGENET1K_V1"].get_state_dict(check_hash=True))
    if pretrained.startswith(TIMM_PREFIX):
        source: Any = timm.create_model(pretrained.removeprefix(TIMM_PREFIX), pretrained=True)
        return dict(source.state_dict())
    path = Path(pretrained).expanduser()
    if not path.is_file():
        raise FileNotFoundError("no such file")
    return dict(timm.models.load_state_dict(str(path), weights_only=True))
