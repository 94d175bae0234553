"""A trained classifier from elsewhere, whole: with its head, the way it reads images and the names of its classes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from data_modules.storage.decoding import Preprocessing
from mnorm.backbones.factory import Standardize, size_options
from mnorm.backbones.heads import names_in_order
from mnorm.backbones.pretrained import find_weights, is_file, outside_a_run
from mnorm.backbones.weights import IMAGENET, architecture_of, read_weights
from mnorm.errors import ConfigError


class LoadedClassifier(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    standardize: Standardize


def load_classifier(
    name: str, architecture: str | Callable[[], nn.Module] | None, overrides: Mapping[str, Any]
) -> LoadedClassifier:
    """Loads any weights that `read_weights` reads.

    Args:
        architecture: For a file or torchvision: a name of timm's or torchvision's, or what builds the network.
        overrides: Any of image_size, crop, mean and std, in place of what the weights or the architecture say.
    """
    size = overrides.get("image_size")
    if is_file(name) and size is None:
        raise ConfigError(f"{name} does not say what size of image it was trained on. Give it as --image_size.")
    stated = architecture_of(name)
    if stated is None and architecture is None:
        raise ConfigError(f"{name} does not say which network it is for. Give that as --architecture.")
    options = size_options(stated, size) if stated and size else {}
    weights = read_weights(name, stated or str(architecture), options)
    network = weights.network or _network_for(weights.tensors, architecture, name, size)

    description = dict(weights.description)
    if "input_size" not in description:  # a file. Training code of one's own mostly resizes the whole image
        of_architecture = getattr(network, "pretrained_cfg", IMAGENET)
        description = (
            IMAGENET | {key: of_architecture[key] for key in ("mean", "std")} | {"crop_mode": "squash"} | description
        )
    description |= {key: overrides[key] for key in ("mean", "std") if overrides.get(key) is not None}
    if overrides.get("crop") is not None:
        description |= {"crop_pct": overrides["crop"], "crop_mode": "center"}
    preprocessing = _preprocessing(description, size, input_channels(network), name)
    mean, std = (_per_channel(description[key], preprocessing.channels, key) for key in ("mean", "std"))
    is_users_own = callable(architecture)  # its forward may call .view, which channels-last maps break
    return LoadedClassifier(network.eval(), preprocessing, Standardize(mean, std, channels_last=not is_users_own))


def input_channels(network: nn.Module) -> int:
    return next((layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), 3)


def class_names(network: Any) -> list[str] | None:
    """Those that a network of timm's or of Hugging Face's `transformers` carries, in the order of its outputs."""
    description = getattr(network, "pretrained_cfg", {})
    names = description.get("label_names") or getattr(getattr(network, "config", None), "id2label", None)
    if names is None and "in1k" in str(description.get("tag")) and network.num_classes == 1000:
        from timm.data import ImageNetInfo

        imagenet = ImageNetInfo()
        return [imagenet.index_to_description(number).partition(",")[0] for number in range(1000)]
    return names_in_order(names)


@outside_a_run()
def _network_for(tensors: dict[str, Tensor], architecture: Any, name: str, size: int | None) -> nn.Module:
    """The first network of that name which the weights fit."""
    unfit = ConfigError(
        f"The architecture {architecture!r} is unknown. Give a name of timm's or torchvision's, such as resnet18, or "
        "the import path of your own class."
    )
    for network in _networks_named(architecture, tensors, size):
        try:
            weights = find_weights(tensors, network, getattr(architecture, "__name__", architecture), name)
        except ConfigError as error:
            unfit = error
        else:
            network.load_state_dict({key: weights.get(key, value) for key, value in network.state_dict().items()})
            return network
    raise unfit


def _networks_named(architecture: Any, tensors: dict[str, Tensor], size: int | None) -> Iterator[nn.Module]:
    import timm
    import torchvision

    if callable(architecture):
        yield architecture()
        return
    builders = []
    if architecture in timm.list_models():
        channels = next((tensor.shape[1] for tensor in tensors.values() if tensor.ndim == 4), 3)
        options = size_options(architecture, size) if size else {}
        builders.append(partial(timm.create_model, architecture, in_chans=channels, **options))
    if architecture in torchvision.models.list_models(torchvision.models):
        builders.append(partial(torchvision.models.get_model, architecture))
    for build in builders:
        last_key = list(build(num_classes=2).state_dict())[-1]  # of the head, whose size the weights then give
        classes = next((len(tensor) for key, tensor in tensors.items() if f".{key}".endswith(f".{last_key}")), 1000)
        yield build(num_classes=classes)


def _preprocessing(description: Mapping[str, Any], size: int | None, channels: int, name: str) -> Preprocessing:
    height, width = (size, size) if size else description["input_size"][1:]
    mode, resample = description.get("crop_mode") or "center", description["interpolation"]
    if height != width or mode not in ("center", "squash") or resample not in ("bilinear", "bicubic", "lanczos"):
        raise ConfigError(
            f"{name} pads its images, or does not make them square. Load it with timm, and pass it to mnorm.adapt."
        )
    side = int(height / (description.get("crop_pct") or 1))
    if mode == "center":
        return Preprocessing(height, channels, resample, shorter_side=max(side, height))
    return Preprocessing(height, channels, resample, stretched_side=side if side > height else None)


def _per_channel(values: Any, channels: int, what: str) -> list[float]:
    if len(values) not in (1, channels):
        raise ConfigError(f"The network takes {channels} channel(s). Give --{what} with a value for each.")
    return list(values) * (channels // len(values))
