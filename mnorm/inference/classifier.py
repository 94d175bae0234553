"""A classifier of image files, from a checkpoint or from examples alone."""

import functools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from data_modules.settings.base import MAX_IMAGE_SIZE
from data_modules.storage.decoding import Preprocessing
from mnorm.algorithms.episodic import EpisodicAlgorithm
from mnorm.algorithms.noise import seeded
from mnorm.config.plugins import Plugins
from mnorm.errors import ConfigError, check_count, check_number, first_line
from mnorm.inference.exporting import export_classifier
from mnorm.inference.images import ImageReader, UnreadableImage, find_images, support_classes
from mnorm.inference.nearest_mean import DEFAULT_IMAGE_SIZE, DEFAULT_WEIGHTS, LeaveOneOut, NearestMean, summarize
from mnorm.inference.trained import Probabilities, load_model

EXAMPLES_AT_ONCE = 32


class Labelled(NamedTuple):
    """An image, a class, and that class's probability."""

    path: Path
    label: str
    probability: float


class Classifier:
    """Labels image files, by a checkpoint of `mnorm fit` or by example images alone. It adapts to examples once.

    Args:
        ckpt_path: The checkpoint, such as <run>/checkpoints/best.ckpt. Without one nothing is trained: an image takes
            the class whose examples are nearest in a pretrained network's features.
        support: A folder with a folder of example images for each class, or a CSV file of path and label.
        device: Where it computes, such as cpu or cuda.
        pretrained, image_size: Without a checkpoint: the network, as timm/<name>, and the side of its input.
        trust: The modules from which the checkpoint may import its plug-ins.
        algorithm, norm, backbone: A plug-in that has no import path, such as an nn.Module, given again.

    Attributes:
        classes: The class names, in the order of an exported model's outputs.
        leave_one_out: Without a checkpoint, and if a class has two examples: the accuracy to expect, and the
            examples that look mislabelled. Otherwise None.

    Example:
        >>> Classifier(support="examples").predict("new_photos")[0].label
    """

    def __init__(
        self,
        ckpt_path: str | Path | None = None,
        support: str | Path | None = None,
        device: str = "cpu",
        *,
        pretrained: str | None = None,
        image_size: int | None = None,
        trust: str | Iterable[str] = (),
        algorithm: Any = None,
        norm: Any = None,
        backbone: Any = None,
    ) -> None:
        norm = norm.func if isinstance(norm, functools.partial) else norm  # its options are in the checkpoint
        given = {"algorithm": algorithm, "model.norm": norm, "model.backbone": backbone}
        self._device = _usable(device)
        self._transductive_norm: str | None = None
        self.leave_one_out: LeaveOneOut | None = None
        if ckpt_path is not None:
            if pretrained is not None or image_size is not None:
                raise ConfigError("A checkpoint has its own weights and size. Leave out --pretrained and --image_size.")
            self._start_from_checkpoint(Path(ckpt_path).expanduser(), support, Plugins(trust), given)
        elif support is None:
            raise ConfigError("Give --support, a folder with a folder of examples for each class, or --ckpt_path.")
        elif any(value is not None for value in given.values()):
            raise ConfigError("algorithm, norm and backbone belong to a checkpoint. Without one, give pretrained.")
        else:
            size = DEFAULT_IMAGE_SIZE if image_size is None else image_size
            self._start_from_examples(support_classes(Path(support).expanduser()), pretrained or DEFAULT_WEIGHTS, size)

    def _start_from_examples(self, classes: dict[str, list[Path]], pretrained: str, image_size: int) -> None:
        check_count("image_size", image_size)
        check_number("image_size", image_size, 1, MAX_IMAGE_SIZE)
        self.classes, self._preprocessing = list(classes), Preprocessing(image_size)
        files, labels = _examples(classes, self._device)
        images = self._read_examples(files)  # first, so that a broken file is named before any download
        module = NearestMean(pretrained, image_size).to(self._device)
        probabilities = module.adapt(images.split(EXAMPLES_AT_ONCE), labels)
        self.leave_one_out = summarize(probabilities, labels, files, self.classes)
        self._module: nn.Module = module

    def _start_from_checkpoint(
        self, path: Path, support: str | Path | None, plugins: Plugins, given: dict[str, Any]
    ) -> None:
        model = load_model(path, plugins, given).to(self._device)
        self._module = module = Probabilities(model).eval()
        self._preprocessing = replace(Preprocessing(**model.spec["preprocessing"]), invert=False)
        self._transductive_norm = model.norm.name if model.network.transductive else None
        if not isinstance(model, EpisodicAlgorithm):
            if support is not None:
                raise ConfigError(f"{path} has the fixed classes of its training. Leave out --support.")
            self.classes = list(model.spec["classes"])
        elif support is None:
            raise ConfigError(
                f"{path} is a few-shot model, which learns its classes from examples. "
                "Give --support: a folder with a folder of images for each class."
            )
        else:
            classes = support_classes(Path(support).expanduser())
            self.classes, (files, labels) = list(classes), _examples(classes, self._device)
            images = module.scaled(self._read_examples(files).to(self._device))
            with torch.no_grad(), seeded(0, self._device):
                module.task = model.adapt(images, labels, len(classes))

    def _read_examples(self, files: list[Path]) -> Tensor:
        read = ImageReader(self._preprocessing)
        try:
            images = torch.stack([read(file) for file in files])
        except UnreadableImage as error:
            raise ConfigError(f"{error} Replace it, or take it out of the support folder.") from error
        read.warn_of_bit_depth()
        return images

    def predict(
        self, *paths: str | Path, batch_size: int = 64, skip_broken: bool = False, top_k: int = 1
    ) -> list[Labelled]:
        """Classifies image files, and all images at or below folders, with `batch_size` in memory at a time.

        Each image gets a row for each of its `top_k` likeliest classes, the likeliest first. With `skip_broken`, an
        image that cannot be read gives a warning and no row.
        """
        check_count("batch_size", batch_size)
        check_count("top_k", top_k)
        files = find_images(Path(path).expanduser() for path in paths)
        order = np.arange(len(files))
        if self._transductive_norm:
            warnings.warn(
                f"The norm {self._transductive_norm} is transductive: each prediction depends on the other images in "
                "its batch, and is poor if they are few or all of one class.",
                stacklevel=2,
            )
            order = np.random.RandomState(0).permutation(order)  # in file order, a batch would often hold one class
        rows: dict[Path, list[Labelled]] = {}
        read = ImageReader(self._preprocessing)
        for numbers in np.array_split(order, max(-(-len(files) // batch_size), 1)):
            if images := _read_all(read, [files[number] for number in numbers], skip_broken):
                with torch.no_grad():
                    probabilities = self._module(torch.stack(list(images.values())).to(self._device))
                if probabilities.isnan().any():
                    raise ConfigError(
                        "The model's outputs are not finite for these images. Try another checkpoint or support."
                    )
                ranked = (part[:, :top_k].tolist() for part in probabilities.sort(descending=True, stable=True))
                for file, values, labels in zip(images, *ranked, strict=True):
                    rows[file] = [Labelled(file, self.classes[n], p) for p, n in zip(values, labels, strict=True)]
        read.warn_of_bit_depth()
        return [row for file in files for row in rows.get(file, ())]

    def export(self, path: str | Path) -> None:
        """Writes a .onnx or .pt2 file that runs without mnorm, after checking that its outputs match."""
        if self._transductive_norm:
            raise ConfigError(
                f"The norm {self._transductive_norm} is transductive: an image's class depends on the other images in "
                "its batch, so an exported model would change its answers with the batch. Train with an inductive "
                "norm, such as metanorm."
            )
        export_classifier(self._module, self.classes, self._preprocessing, Path(path).expanduser())


def _examples(classes: dict[str, list[Path]], device: torch.device) -> tuple[list[Path], Tensor]:
    labels = [label for label, own in enumerate(classes.values()) for _ in own]
    return [file for own in classes.values() for file in own], torch.tensor(labels, device=device)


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


def _usable(device: str) -> torch.device:
    try:
        (probe := torch.zeros(1, device=device)).item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"The device {device} cannot be used ({first_line(error)}). Try cpu.") from error
