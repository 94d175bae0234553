"""Builds a backbone from a name, or from a user's own module."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.backbones.convnet import DESIGNS, ConvNet
from mnorm.backbones.heads import TrainedHead, head_among
from mnorm.backbones.pretrained import RGB, load_pretrained, stored_architecture, weights_to_load
from mnorm.backbones.weights import IMAGENET, architecture_of
from mnorm.errors import ConfigError, first_line
from mnorm.norms.originals import is_batch_norm
from mnorm.norms.registry import UnknownNameError

BackboneLike = str | nn.Module | Callable[[], nn.Module]


class Standardize(nn.Module):
    """(B, C, H, W), uint8 or floats from 0 to 1 -> floats with the backbone's mean, scale and channels.

    Args:
        channels_last: Whether to return that memory layout. It is faster, but breaks a backbone that calls `.view`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels_last: bool = True) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def adopt(self, description: Mapping[str, Any]) -> None:
        """Takes the mean and std that weights came with."""
        for key in description.keys() & {"mean", "std"}:
            buffer, values = getattr(self, key), description[key]
            buffer.copy_(torch.tensor(values if len(values) == buffer.numel() else [fmean(values)]).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        scale = 1 / (self.std * (255 if images.dtype == torch.uint8 else 1))
        # Broadcasting repeats a grey image over a colour backbone's channels.
        standardized = torch.addcmul(-self.mean / self.std, images.to(self.mean.dtype), scale)
        if self.channels_last:
            return standardized.contiguous(memory_format=torch.channels_last)
        # A copy, since contiguous() would keep the channels-last strides of an image with one channel.
        return standardized.clone(memory_format=torch.contiguous_format)


def lay_out_weights(model: nn.Module) -> None:
    """Gives convolutions the memory layout of their input. Otherwise each call copies their weights into it."""
    if any(isinstance(layer, Standardize) and layer.channels_last for layer in model.modules()):
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)


class Backbone(NamedTuple):
    """A network from standardized images to (B, num_features), and the step that standardizes them."""

    network: nn.Module
    standardize: Standardize
    num_features: int
    norm_weights: dict[str, Tensor] | None = None  # pretrained weights that only a converted network can take
    head: TrainedHead | None = None  # the pretrained weights' own


def backbone_name(backbone: BackboneLike) -> str:
    """A name as it is. For a user's backbone, the dotted path of its class or function, which is never imported."""
    if isinstance(backbone, str):
        return backbone
    if isinstance(backbone, functools.partial):
        return backbone_name(backbone.func)
    named: Any = backbone if hasattr(backbone, "__qualname__") else type(backbone)
    return f"{named.__module__}.{named.__qualname__}"


def choose_architecture(backbone: BackboneLike | None, pretrained: str | None, default: str) -> str:
    """The name of `backbone` if one is given, else the one that the pretrained weights imply, else `default`."""
    if backbone is not None:
        return backbone_name(backbone)
    if pretrained is None:
        return default
    return stored_architecture() or architecture_of(pretrained) or "resnet18"


def create_backbone(
    source: BackboneLike,
    pretrained: str | None,
    channels: int,
    image_size: int,
    filters: int,
    needs_batch_norm: bool = False,
) -> Backbone:
    """Builds a backbone for images of shape (channels, image_size, image_size).

    Args:
        source: The name of a small network, which gets `filters` channels; the name of a timm architecture; a
            module, which is copied; or a class or function that returns a module when called without arguments.
        pretrained: Weights to load into it, if any.
        needs_batch_norm: Whether to refuse a timm architecture that has none, before its weights are downloaded.
    """
    if not isinstance(source, str):
        backbone = _users_backbone(source, channels, image_size)
    elif source in DESIGNS:
        convnet = ConvNet(DESIGNS[source], channels, filters, image_size)
        backbone = Backbone(convnet, Standardize([0.0] * channels, [1.0] * channels), convnet.num_features)
    else:
        backbone = _timm_backbone(source, channels, image_size, needs_batch_norm)
    name = backbone_name(source)
    options = size_options(name, image_size) if isinstance(source, str) and source not in DESIGNS else {}
    weights = weights_to_load(pretrained, name, options)
    if weights is None:
        return backbone
    norm_weights = load_pretrained(backbone.network, weights.tensors, name, str(pretrained))
    backbone.standardize.adopt(weights.description)
    head = head_among(weights.tensors, backbone.network, backbone.num_features, weights.description.get("label_names"))
    return backbone._replace(norm_weights=norm_weights, head=head)


def size_options(architecture: str, image_size: int) -> dict[str, Any]:
    """What timm needs to build a network that is tied to one image size, as a ViT is by its position embedding."""
    import timm

    is_tied = getattr(timm.models.get_pretrained_cfg(architecture), "fixed_input_size", False)
    return {"img_size": image_size} if is_tied else {}


def _timm_backbone(architecture: str, channels: int, image_size: int, needs_batch_norm: bool) -> Backbone:
    import timm  # slow to import

    # Registered names only: timm treats other strings as addresses to download from.
    if architecture not in timm.list_models():
        message = (
            f"The backbone {architecture!r} is unknown. Set --model.backbone to {', '.join(DESIGNS)} or a "
            "timm architecture, such as resnet18, and --model.pretrained to weights that fit it."
        )
        raise UnknownNameError(message, "backbone", architecture)
    options: dict[str, Any] = {"num_classes": 0} | ({"in_chans": channels} if channels > RGB else {})
    try:
        network: Any = timm.create_model(architecture, **options, **size_options(architecture, image_size))
    except (TypeError, ValueError, RuntimeError, AssertionError, ZeroDivisionError):  # the size is refused below
        network = timm.create_model(architecture, **options)
    if needs_batch_norm and not any(map(is_batch_norm, network.modules())):
        raise ConfigError(
            f"{architecture} has no batch norm layer to replace. Set --model.norm native to keep its own "
            "layers, or choose a backbone that has batch norm, such as resnet18."
        )
    inputs = network.pretrained_cfg
    mean, std = (_for_channels(inputs[key], channels) for key in ("mean", "std"))
    try:
        with torch.no_grad():
            num_features = network.eval()(torch.zeros(1, len(mean), image_size, image_size)).shape[1]
    except (RuntimeError, AssertionError, ValueError) as error:
        raise ConfigError(
            f"{architecture} cannot take images of {image_size} px ({first_line(error)}). "
            f"Set --data.image_size to its usual {inputs['input_size'][-1]}."
        ) from error
    return Backbone(network.train(), Standardize(mean, std), num_features)


def _for_channels(values: Sequence[float], channels: int) -> Sequence[float]:
    """A colour network's means or scales. Images with more channels get their average in each."""
    return [fmean(values)] * channels if channels > RGB and len(values) != channels else values


def _users_backbone(source: nn.Module | Callable[[], nn.Module], channels: int, image_size: int) -> Backbone:
    name, network = backbone_name(source), _users_module(source)
    inputs = getattr(network, "pretrained_cfg", None) or {}
    mean, std = (
        _for_channels(inputs.get(key, [value] * channels), channels) for key, value in (("mean", 0.0), ("std", 1.0))
    )
    standardize = Standardize(mean, std, channels_last=False)
    if not inputs and type(network).__module__.startswith("torchvision.models."):
        standardize.adopt(IMAGENET)
    shape = (2, len(mean), image_size, image_size)
    try:
        with torch.no_grad():
            features = network.eval()(torch.zeros(shape))
    except Exception as error:  # a user's forward may raise anything
        raise ConfigError(
            f"The backbone {name} failed on a batch of shape {shape} ({first_line(error)}). Make its forward accept "
            f"images with {len(mean)} channel(s) and {image_size} px, or set --data.image_size to a size it accepts."
        ) from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != shape[0]:
        found = f"shape {tuple(features.shape)}" if isinstance(features, Tensor) else f"a {type(features).__name__}"
        raise ConfigError(
            f"The backbone {name} must return one tensor of shape (batch, features), but for {shape[0]} images it "
            f"returned {found}. End it with pooling and flattening, such as nn.AdaptiveAvgPool2d(1), nn.Flatten()."
        )
    return Backbone(network.train(), standardize, features.shape[1])


def _users_module(source: nn.Module | Callable[[], nn.Module]) -> nn.Module:
    """A private copy of the module, on the default device and in the default dtype, like the rest of a new model."""
    advice = "Give an nn.Module, or a class or function that returns one when called without arguments."
    try:
        module = copy.deepcopy(source if isinstance(source, nn.Module) else source())
    except Exception as error:  # a user's constructor may raise anything
        raise ConfigError(
            f"The backbone {backbone_name(source)} could not be built ({first_line(error)}). {advice}"
        ) from error
    if not isinstance(module, nn.Module):
        raise ConfigError(f"The backbone {backbone_name(source)} returned a {type(module).__name__}. {advice}")
    return module.to(torch.get_default_device(), torch.get_default_dtype())
