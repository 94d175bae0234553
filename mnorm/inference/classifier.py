"""A classifier of image files, from a checkpoint or from examples alone."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.limits import check_limit
from data_modules.storage.decoding import BrokenImage, Preprocessing
from data_modules.storage.index import ImageIndex
from mnorm.algorithms import Algorithm, DomainGeneralization, EpisodicAlgorithm, SiteAdaptation
from mnorm.backbones.pretrained import weights_from_checkpoint
from mnorm.config.components import build_model
from mnorm.config.plugins import Plugins
from mnorm.config.settings import Config, agree
from mnorm.errors import ConfigError, check_count, first_line
from mnorm.inference.exporting import check_export_path, export_classifier
from mnorm.inference.files import MOST_SITE_IMAGES, ImageReader, Labelled, read_image
from mnorm.inference.nearest_mean import DEFAULT_IMAGE_SIZE, DEFAULT_WEIGHTS, LeaveOneOut, NearestMean, summarize
from mnorm.inference.trained import FewShot, FixedClasses
from mnorm.norms import norm_layers
from mnorm.runs.checkpoints import load_weights, read_checkpoint


class Classifier:
    """Labels image files, by a checkpoint of `mnorm fit` or by example images alone. It adapts to examples once.

    Args:
        ckpt_path: The checkpoint, such as <run>/checkpoints/best.ckpt. Without one nothing is trained: an image takes
            the class whose examples are nearest in a pretrained network's features.
        support: The examples, as `data.root` takes them: a folder for each class, an archive of those, or a table.
            For a model with fixed classes they are optional, and adapt its head.
        site: Unlabelled images of a new site, to which a model of `folder_sites.yaml` adapts its norm.
        device: Where it computes, such as cpu or cuda.
        pretrained, image_size: Without a checkpoint: the network, as timm/<name>, and the side of its input.
        data: How files are read, as in a config: subfolders, split_names, columns, ignore, literal, bit_depth and
            value_range.
        trust: The modules from which the checkpoint may import its plug-ins.
        algorithm, norm, backbone: A plug-in that has no import path, such as an nn.Module, given again.

    Attributes:
        classes: The class names, in the order of an exported model's outputs.
        site_images: How many images of the site the norm was adapted to.
        leave_one_out: Without a checkpoint, and if a class has two unrelated examples: the accuracy to expect, and
            the examples that look mislabelled. Otherwise None.

    Example:
        >>> Classifier(support="examples").predict("new_photos")[0].label
    """

    def __init__(
        self,
        ckpt_path: str | Path | None = None,
        support: str | Path | None = None,
        device: str = "cpu",
        *,
        site: str | Path | None = None,
        pretrained: str | None = None,
        image_size: int | None = None,
        data: Mapping[str, Any] | None = None,
        trust: str | Iterable[str] = (),
        algorithm: Any = None,
        norm: Any = None,
        backbone: Any = None,
    ) -> None:
        norm = norm.func if isinstance(norm, functools.partial) else norm  # its options are in the checkpoint
        given = {"algorithm": algorithm, "model.norm": norm, "model.backbone": backbone}
        self._device, self._inputs = _usable(device), (ckpt_path, support, site, pretrained)
        self.site_images = 0
        self._transductive_norm: str | None = None
        self.leave_one_out: LeaveOneOut | None = None
        if ckpt_path is not None:
            if pretrained is not None or image_size is not None:
                raise ConfigError("A checkpoint has its own weights and size. Leave out --pretrained and --image_size.")
            model, config = load_model(Path(ckpt_path).expanduser(), Plugins(trust), given)
            self._start_from_model(model, config, support, site, data or {})
        elif site is not None:
            raise ConfigError("--site adapts a trained model. Give its --ckpt_path, or leave out --site.")
        elif support is None:
            raise ConfigError("Give --support, a folder with a folder of examples for each class, or --ckpt_path.")
        elif any(value is not None for value in given.values()):
            raise ConfigError("algorithm, norm and backbone belong to a checkpoint. Without one, give pretrained.")
        else:
            size = DEFAULT_IMAGE_SIZE if image_size is None else image_size
            self._start_from_examples(support, pretrained or DEFAULT_WEIGHTS, size, data or {})

    def _start_from_examples(self, support: str | Path, pretrained: str, size: int, data: Mapping[str, Any]) -> None:
        check_count("image_size", size)
        check_limit("image_size", size, "pixels on an image's side")
        self._reader = ImageReader(Preprocessing(size), data)
        examples = self._reader.examples(support, trained=False)  # first, so that a refusal needs no download
        module = NearestMean(pretrained, size, self._reader.preprocessing.channels).to(self._device)
        self.leave_one_out = summarize(module.adapt(examples), examples)
        self.classes = examples.classes
        self._module: NearestMean | FewShot | FixedClasses = module

    def _start_from_model(
        self,
        model: Algorithm,
        config: Config,
        support: str | Path | None,
        site: str | Path | None,
        data: Mapping[str, Any],
    ) -> None:
        if support is None and isinstance(model, EpisodicAlgorithm):
            raise ConfigError(
                "This is a few-shot model, which learns its classes from examples. "
                "Give --support: a folder with a folder of images for each class."
            )
        if support is not None and not isinstance(model, EpisodicAlgorithm | DomainGeneralization):
            raise ConfigError("This model has no head that examples could adapt. Leave out --support.")
        adapts_to_sites = isinstance(model, SiteAdaptation) and model.adapts
        if site is not None and not adapts_to_sites:
            raise ConfigError(
                f"A model of {config.algorithm} with the norm {config.norm} does not adapt to unlabelled images. "
                "Leave out --site, or train one with folder_sites.yaml."
            )
        preprocessing = replace(Preprocessing(**model.spec["preprocessing"]), invert=False)
        self._reader = ImageReader(preprocessing, data, is_literal=bool(config.data.get("literal")))
        examples = None if support is None else self._reader.examples(support, trained=True)
        self._transductive_norm = config.norm if any(own.transductive for own in norm_layers(model).values()) else None
        if isinstance(model, EpisodicAlgorithm):
            assert examples is not None
            self.classes, self._module = examples.classes, FewShot(model.to(self._device), examples)
            return
        site_images = None if site is None else self._reader.site_images(site)
        if site_images is None and examples is not None and adapts_to_sites:  # the examples are of the site too
            order = torch.randperm(len(examples.images), generator=torch.Generator().manual_seed(0))
            site_images = examples.images[order[:MOST_SITE_IMAGES]]
        self.classes, self.site_images = list(model.spec["classes"]), 0 if site_images is None else len(site_images)
        self._module = module = FixedClasses(model.to(self._device), site_images)
        if examples is not None:
            module.adapt_head(examples)

    def predict(
        self, *paths: str | Path, batch_size: int = 64, skip_broken: bool = False, top_k: int = 1
    ) -> list[Labelled]:
        """Classifies image files, and those in folders, archives and tables, with `batch_size` in memory at a time.

        Each image gets a row for each of its `top_k` likeliest classes, the likeliest first. With `skip_broken`, an
        image that cannot be read gives a warning and no row.
        """
        check_count("batch_size", batch_size)
        check_count("top_k", top_k)
        files, index, preprocessing = self._reader.unlabelled(paths)
        order = np.arange(len(files))
        if self._transductive_norm:
            warnings.warn(
                f"The norm {self._transductive_norm} is transductive: each prediction depends on the other images in "
                "its batch, and is poor if they are few or all of one class.",
                stacklevel=2,
            )
            order = np.random.RandomState(0).permutation(order)  # in file order, a batch would often hold one class
        rows: dict[int, list[Labelled]] = {}
        for numbers in np.array_split(order, math.ceil(len(files) / batch_size)):
            if images := _read_batch(index, numbers.tolist(), preprocessing, skip_broken):
                probabilities, doubts = self._classify(torch.stack(list(images.values())))
                best = (part[:, :top_k].tolist() for part in probabilities.sort(descending=True, stable=True))
                for number, doubt, values, labels in zip(images, doubts, *best, strict=True):
                    ranked = zip((self.classes[label] for label in labels), values, strict=True)
                    rows[number] = [Labelled(files[number], *pair).with_doubt(doubt) for pair in ranked]
        return [row for number in sorted(rows) for row in rows[number]]

    @torch.no_grad()
    def _classify(self, images: Tensor) -> tuple[Tensor, Sequence[str | None]]:
        if isinstance(self._module, FixedClasses):
            probabilities, doubts = self._module.with_doubts(images.to(self._device))
        else:
            probabilities, doubts = self._module(images.to(self._device)), [None] * len(images)
        if probabilities.isnan().any():
            raise ConfigError("The model's outputs are not finite for these images. Try another checkpoint or support.")
        return probabilities, doubts

    def export(self, path: str | Path) -> None:
        """Writes a .onnx or .pt2 file that runs on any machine without mnorm, after checking that its outputs match."""
        if self._transductive_norm:
            raise ConfigError(
                f"The norm {self._transductive_norm} is transductive: an image's class depends on the other images in "
                "its batch, so an exported model would change its answers with the batch. Train with an inductive "
                "norm, such as metanorm."
            )
        check_export_path(path := Path(path).expanduser(), self._inputs)
        module = self._module if self._device.type == "cpu" else self._module.copy_on_cpu()
        export_classifier(module, self.classes, self._reader.preprocessing, path, self.site_images)


def load_model(path: Path, plugins: Plugins, given: dict[str, Any]) -> tuple[Algorithm, Config]:
    """A checkpoint's model and settings. Its data set is not needed, and so is never imported."""
    checkpoint = read_checkpoint(path)
    config = checkpoint.record.config
    for key, value in given.items():
        if value is not None and not agree(stored := config.flat().get(key), name := plugins.add(key, value)):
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
    return model.requires_grad_(False), config


def _read_batch(
    index: ImageIndex, numbers: list[int], preprocessing: Preprocessing, skip_broken: bool
) -> dict[int, Tensor]:
    images = {}
    for number in numbers:
        try:
            images[number] = read_image(index, number, preprocessing)
        except BrokenImage as error:
            if not skip_broken:
                raise BrokenImage(f"{error} Replace it, or pass --skip_broken.") from error
            warnings.warn(f"{error} It is skipped.", stacklevel=3)
    return images


def _usable(device: str) -> torch.device:
    try:
        (probe := torch.zeros(1, device=device)).item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"The device {device} cannot be used ({first_line(error)}). Try cpu.") from error
