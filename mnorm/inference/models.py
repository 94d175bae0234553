"""A trained model, however the user gives it: a checkpoint of mnorm, weights from elsewhere, or a module."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from data_modules.limits import check_limit
from data_modules.seen import SeenImages
from data_modules.storage.decoding import Preprocessing
from mnorm.algorithms import Algorithm
from mnorm.backbones.classifiers import class_names, input_channels, load_classifier
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.backbones.weights import timm_address
from mnorm.config.components import build_model
from mnorm.config.plugins import Plugins
from mnorm.config.settings import agree
from mnorm.errors import ConfigError, check_count, check_number, first_line
from mnorm.inference.trained import Scale
from mnorm.runs.checkpoints import SavedCheckpoint, load_weights, read_checkpoint
from mnorm.runs.first_stage import images_seen_by

NO_SIZE = 1  # of the `Preprocessing` of a module whose transform does the resizing


@dataclass(frozen=True)
class TrainedModel:
    """A network, with what is known of its inputs and outputs.

    Attributes:
        name: For reports and exports. It holds no path.
        preprocessing: From an image to uint8 pixels.
        as_input: From those pixels to what the network takes. None for a user's module, which has a `transform`.
        transform: From a PIL image to what the network takes, if that is known.
        is_literal: Whether it was trained on pixels as a viewer shows them, with no scale of their own.
        checkpoint: Its file, if `mnorm fit` wrote it.
        seen: The images that such a checkpoint learned from.
    """

    network: nn.Module
    name: str
    classes: list[str] | None
    preprocessing: Preprocessing
    as_input: nn.Module | None = None
    transform: Callable[[Any], Any] | None = None
    is_literal: bool = False
    checkpoint: Path | None = None
    seen: Sequence[SeenImages] = ()

    def transformed(self, image: Image.Image) -> Tensor:
        if self.transform is None:
            raise ConfigError(
                f"The preprocessing of {self.name} is not known. Pass its validation transform as transform=, "
                "or give batches that are already preprocessed."
            )
        try:
            output = self.transform(image)
            # An image processor of Hugging Face's returns a batch of one.
            return torch.as_tensor(output["pixel_values"][0] if isinstance(output, Mapping) else output)
        except Exception as error:  # the user's code can fail in any way
            raise ConfigError(
                f"The transform failed ({first_line(error)}). It must take a PIL image, and return a tensor."
            ) from error

    def black_and_white(self) -> tuple[Tensor, Tensor] | None:
        """Their values in the network's input, each (C,). None if the user made that input."""
        channels, levels = self.preprocessing.channels, (0, 255)
        if self.as_input is not None:
            plain = self.as_input(torch.tensor(levels, dtype=torch.uint8).view(2, 1, 1, 1).repeat(1, channels, 1, 1))
        elif self.transform is not None:
            mode = "L" if channels == 1 else "RGB"
            plain = torch.stack([self.transformed(Image.new("L", (256, 256), level).convert(mode)) for level in levels])
        else:
            return None
        black, white = plain.cpu().float().flatten(2).median(2).values
        return black, white

    def pixels_of(self, inputs: Tensor) -> Tensor:
        """Undoes `as_input`: (N, C, S, S) floats -> uint8."""
        black, white = (level[:, None, None] for level in self.black_and_white() or ())
        return (255 * (inputs - black) / (white - black)).round().clamp(0, 255).to(torch.uint8)

    def with_classes(self, classes: Sequence[str] | None) -> "TrainedModel":
        return self if classes is None else replace(self, classes=list(map(str, classes)))


def of_module(network: nn.Module, transform: Callable[[Any], Any] | None = None) -> TrainedModel:
    if isinstance(network, Algorithm):
        preprocessing = Preprocessing(**network.spec["preprocessing"])
        name = f"{network.architecture} with {network.norm.name}"
        scale = Scale(preprocessing.invert)
        return TrainedModel(network, name, list(network.spec["classes"]), replace(preprocessing, invert=False), scale)
    description = getattr(network, "pretrained_cfg", None)
    if transform is None and description is not None:
        from timm.data import create_transform, resolve_model_data_config

        transform = create_transform(**resolve_model_data_config(network))
    name = (description or {}).get("architecture") or type(network).__name__
    preprocessing = Preprocessing(NO_SIZE, input_channels(network))
    return TrainedModel(network, name, class_names(network), preprocessing, transform=transform)


def load_model(
    name: str | Path, plugins: Plugins, architecture: str | None = None, overrides: Mapping[str, Any] | None = None
) -> TrainedModel:
    """A checkpoint of mnorm, or else weights from elsewhere, as `load_classifier` takes them."""
    import timm

    name, path = str(name), Path(name).expanduser()
    overrides = {key: value for key, value in (overrides or {}).items() if value is not None}
    if not path.exists() and timm.is_model(name):
        name = f"timm/{name}"
    check_count("--image_size", overrides.get("image_size", 1))
    check_limit("--image_size", overrides.get("image_size", 1), "pixels on an image's side")
    check_number("--crop", overrides.get("crop", 1), 0.1, 1)
    if architecture is None and timm_address(name) is None:
        try:
            model = load_checkpoint(path, plugins, {})
        except ConfigError as error:
            if path.suffix == ".ckpt":
                raise
            raise ConfigError(f"{error} For other weights, give their --architecture and --image_size.") from error
        if overrides:
            raise ConfigError(f"A checkpoint has its own preprocessing. Leave out --{', --'.join(overrides)}.")
        return model
    built_by = architecture and plugins.load("model.backbone", plugins.add("model.backbone", architecture))
    with torch.random.fork_rng(devices=[]):
        network, preprocessing, standardize = load_classifier(name, built_by, overrides)
    shown = path.resolve().name if path.exists() else name
    return TrainedModel(network, shown, class_names(network), preprocessing, standardize)


def load_checkpoint(path: Path, plugins: Plugins, given: dict[str, Any]) -> TrainedModel:
    """Its data set is not needed, and so is never imported. `given` are plug-ins that have no import path."""
    checkpoint = read_checkpoint(path)
    config = checkpoint.record.config
    for key, value in given.items():
        value = value.func if key == "model.norm" and isinstance(value, functools.partial) else value
        if value is not None and not agree(stored := config.flat().get(key), name := plugins.add(key, value)):
            raise ConfigError(f"{path} was trained with the {key} {stored}, not {name}. Pass that one.")
    model = _build(checkpoint, plugins)
    load_weights(model, checkpoint)
    trained = of_module(model.requires_grad_(False).eval())
    name = f"{path.name} ({trained.name}, step {checkpoint.step})"
    is_literal = bool(config.data.get("literal"))
    return replace(trained, name=name, is_literal=is_literal, checkpoint=path, seen=images_seen_by(checkpoint))


def _build(checkpoint: SavedCheckpoint, plugins: Plugins) -> Algorithm:
    config, spec = checkpoint.record.config, checkpoint.content["hyper_parameters"]["spec"]
    algorithm = plugins.load("algorithm", config.algorithm)
    with weights_from_checkpoint(checkpoint.content), torch.random.fork_rng(devices=[]):
        try:
            return build_model(algorithm, spec, config, plugins)
        except TypeError as error:
            raise ConfigError(
                f"The settings in {checkpoint.path} do not fit {config.algorithm} ({first_line(error)}). Use the "
                "versions of mnorm and of any plug-in that trained it."
            ) from error
