"""Builds a backbone from its name."""

from typing import Any, NamedTuple

import torch
from torch import nn

from mnorm.backbones.convnet import DESIGNS, ConvNet
from mnorm.backbones.inputs import Standardize
from mnorm.backbones.pretrained import TIMM_PREFIX, load_pretrained
from mnorm.errors import ConfigError, first_line


class Backbone(NamedTuple):
    """A network from standardized images to (B, num_features), and the step that standardizes them."""

    network: nn.Module
    standardize: Standardize
    num_features: int


def choose_architecture(backbone: str | None, pretrained: str | None, default: str) -> str:
    """The named backbone; else the one that the pretrained weights imply; else `default`."""
    if backbone is not None:
        return backbone
    if pretrained is None:
        return default
    if pretrained.startswith(TIMM_PREFIX):
        return pretrained.removeprefix(TIMM_PREFIX).partition(".")[0]
    return "resnet18"


def create_backbone(
    architecture: str, pretrained: str | None, channels: int, image_size: int, filters: int
) -> Backbone:
    """Builds one of the small networks, with `filters` channels, or any of timm's architectures."""
    if architecture in DESIGNS:
        convnet = ConvNet(DESIGNS[architecture], channels, filters, image_size)
        backbone = Backbone(convnet, Standardize([0.0] * channels, [1.0] * channels), convnet.num_features)
    else:
        backbone = _timm_backbone(architecture, pretrained, image_size)
    if pretrained is not None:
        load_pretrained(backbone.network, architecture, pretrained)
    return backbone


def _timm_backbone(architecture: str, pretrained: str | None, image_size: int) -> Backbone:
    import timm  # slow to import

    # Registered names only: timm reads other strings as addresses to fetch from.
    if architecture not in timm.list_models():
        raise ConfigError(
            f"The backbone {architecture!r} is unknown. Set --model.backbone to {', '.join(DESIGNS)} or an "
            "architecture of timm's, such as resnet18, and --model.pretrained to weights that fit it."
        )
    network: Any = timm.create_model(architecture, num_classes=0)
    inputs = network.pretrained_cfg
    if pretrained in [TIMM_PREFIX + name for name in timm.list_pretrained(f"{architecture}.*")]:
        inputs = vars(timm.models.get_pretrained_cfg(str(pretrained).removeprefix(TIMM_PREFIX)))
    try:
        with torch.no_grad():
            num_features = network.eval()(torch.zeros(1, len(inputs["mean"]), image_size, image_size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"{architecture} cannot take images of {image_size} px ({first_line(error)}). "
            f"Set --data.image_size to its usual {inputs['input_size'][-1]}."
        ) from error
    return Backbone(network.train(), Standardize(inputs["mean"], inputs["std"]), num_features)
