"""A trained checkpoint as a classifier of image files."""

import functools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from data_modules.storage.decoding import Preprocessing
from mnorm.algorithms import Algorithm
from mnorm.algorithms.episodic import EpisodicAlgorithm
from mnorm.algorithms.noise import seeded
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.config.components import build_model
from mnorm.config.plugins import Plugins
from mnorm.errors import ConfigError, check_count, first_line
from mnorm.inference.exporting import export_classifier
from mnorm.inference.images import ImageReader, UnreadableImage, find_images, support_classes
from mnorm.runs.checkpoint_files import load_weights, read_checkpoint


class Labelled(NamedTuple):
    """An image, its likeliest class, and that class's probability."""

    path: Path
    label: str
    probability: float


class Probabilities(nn.Module):
    """Resized images, (B, C, S, S) uint8 -> (B, classes). This is what is exported."""

    def __init__(self, model: Algorithm) -> None:
        super().__init__()
        self.model = model
        self.task: Any = None

    def scaled(self, images: Tensor) -> Tensor:
        # Inverted here, so that the user of an exported model only has to resize.
        values = images.float() / 255
        return 1 - values if self.model.spec["preprocessing"]["invert"] else values

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.model, EpisodicAlgorithm):
            return self.model.classify(self.scaled(images), self.task).logits.softmax(1)
        return self.model(self.scaled(images)).softmax(1)


class Classifier:
    """A checkpoint of `mnorm fit`, ready for new images. A few-shot one is adapted here, once.

    Args:
        ckpt_path: The checkpoint, such as <run>/checkpoints/best.ckpt.
        support: For a few-shot checkpoint: a folder with a folder of example images for each class.
        device: Where it computes, such as cpu or cuda.
        trust: The modules from which the checkpoint may import its plug-ins.
        algorithm, norm, backbone: A plug-in that has no import path, such as an nn.Module, given again.

    Attributes:
        classes: The class names, in the order of an exported model's outputs.
    """

    def __init__(
        self,
        ckpt_path: str | Path,
        support: str | Path | None = None,
        device: str = "cpu",
        *,
        trust: str | Iterable[str] = (),
        algorithm: Any = None,
        norm: Any = None,
        backbone: Any = None,
    ) -> None:
        norm = norm.func if isinstance(norm, functools.partial) else norm  # its options are in the checkpoint
        given = {"algorithm": algorithm, "model.norm": norm, "model.backbone": backbone}
        model = _load(Path(ckpt_path).expanduser(), Plugins(trust), given).to(_usable(device))
        self._module = Probabilities(model).eval()
        self._preprocessing = replace(Preprocessing(**model.spec["preprocessing"]), invert=False)
        if not isinstance(model, EpisodicAlgorithm):
            if support is not None:
                raise ConfigError(f"{ckpt_path} has the fixed classes of its training. Leave out --support.")
            self.classes = list(model.spec["classes"])
        elif support is None:
            raise ConfigError(
                f"{ckpt_path} is a few-shot model, which learns its classes from examples. "
                "Give --support: a folder with a folder of images for each class."
            )
        else:
            self.classes = self._adapt(model, support_classes(Path(support).expanduser()))

    def _adapt(self, model: EpisodicAlgorithm[Any], classes: dict[str, list[Path]]) -> list[str]:
        read = ImageReader(self._preprocessing)
        try:
            images = torch.stack([read(file) for own in classes.values() for file in own])
        except UnreadableImage as error:
            raise ConfigError(f"{error} Replace it, or take it out of the support folder.") from error
        read.warn_of_bit_depth()
        labels = torch.tensor([label for label, own in enumerate(classes.values()) for _ in own], device=model.device)
        with torch.no_grad(), seeded(0, model.device):
            self._module.task = model.adapt(self._module.scaled(images.to(model.device)), labels, len(classes))
        return list(classes)

    def predict(self, *paths: str | Path, batch_size: int = 64, skip_broken: bool = False) -> list[Labelled]:
        """Classifies image files, and all images at or below folders, with `batch_size` in memory at a time.

        With `skip_broken`, an image that cannot be read gives a warning and no row.
        """
        check_count("batch_size", batch_size)
        files, model = find_images(Path(path).expanduser() for path in paths), self._module.model
        order = np.arange(len(files))
        if model.network.transductive:
            warnings.warn(
                f"The norm {model.norm.name} is transductive: each prediction depends on the other images in its "
                "batch, and is poor if they are few or all of one class.",
                stacklevel=2,
            )
            order = np.random.RandomState(0).permutation(order)  # in file order, a batch would often hold one class
        rows: dict[Path, Labelled] = {}
        read = ImageReader(self._preprocessing)
        for numbers in np.array_split(order, max(-(-len(files) // batch_size), 1)):
            if images := _read_all(read, [files[number] for number in numbers], skip_broken):
                with torch.no_grad():
                    best = self._module(torch.stack(list(images.values())).to(model.device)).max(1)
                for file, probability, label in zip(images, best.values.tolist(), best.indices.tolist(), strict=True):
                    rows[file] = Labelled(file, self.classes[label], probability)
        read.warn_of_bit_depth()
        if any(np.isnan(row.probability) for row in rows.values()):
            raise ConfigError("The model's outputs are not finite for these images. Try another checkpoint or support.")
        return [rows[file] for file in files if file in rows]

    def export(self, path: str | Path) -> None:
        """Writes a .onnx or .pt2 file that runs without mnorm, after checking that its outputs match."""
        model = self._module.model
        if model.network.transductive:
            raise ConfigError(
                f"The norm {model.norm.name} is transductive: an image's class depends on the other images in its "
                "batch, so an exported model would change its answers with the batch. Train with an inductive "
                "norm, such as metanorm."
            )
        export_classifier(self._module, self.classes, self._preprocessing, Path(path).expanduser())


def _read_all(read: ImageReader, files: list[Path], skip_broken: bool) -> dict[Path, Tensor]:
    images = {}
    for file in files:
        try:
            images[file] = read(file)
        except UnreadableImage as error:
            if not skip_broken:
                raise ConfigError(f"{error} Replace it, or pass --skip_broken.") from error
            warnings.warn(f"{error} It is skipped.", stacklevel=3)
    return images


def _load(path: Path, plugins: Plugins, given: dict[str, Any]) -> Algorithm:
    """The checkpoint's model. Its data set is not needed, and so is never imported."""
    checkpoint = read_checkpoint(path)
    config = checkpoint.record.config
    for key, value in given.items():
        if value is not None and (name := plugins.add(key, value)) != (stored := config.flat().get(key)):
            raise ConfigError(f"{path} was trained with the {key} {stored}, not {name}. Pass that one.")
    algorithm, spec = plugins.load("algorithm", config.algorithm), checkpoint.content["hyper_parameters"]["spec"]
    with weights_from_checkpoint(), torch.random.fork_rng(devices=[]):
        try:
            model = build_model(algorithm, spec, config, plugins)
        except TypeError as error:
            raise ConfigError(
                f"The settings in {path} do not fit {config.algorithm} ({first_line(error)}). Use the versions of "
                "mnorm and of any plug-in that trained it."
            ) from error
    load_weights(model, checkpoint)
    return model.requires_grad_(False)


def _usable(device: str) -> torch.device:
    try:
        (probe := torch.zeros(1, device=device)).item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"The device {device} cannot be used ({first_line(error)}). Try cpu.") from error
