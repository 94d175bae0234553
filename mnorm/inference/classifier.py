"""A classifier of images, from a trained model or from examples alone."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.limits import check_limit
from data_modules.storage.decoding import BrokenImage, Preprocessing
from mnorm.adaptation.adapting import MOST_SITE_IMAGES
from mnorm.adaptation.outputs import find_head, run
from mnorm.algorithms import Algorithm, EpisodicAlgorithm
from mnorm.config.plugins import Plugins
from mnorm.errors import ConfigError, check_count, first_line
from mnorm.inference.adapting import Adapted, class_names_for, label_numbers
from mnorm.inference.exporting import check_export_path, export_classifier
from mnorm.inference.files import Examples, ImageReader, Labelled, read_image
from mnorm.inference.models import TrainedModel, load_checkpoint, load_model
from mnorm.inference.nearest_mean import DEFAULT_IMAGE_SIZE, DEFAULT_WEIGHTS, LeaveOneOut, NearestMean, summarize
from mnorm.inference.samples import is_one_image, is_path, picture_in_memory, pixels_of
from mnorm.inference.sharing import save_for_sharing
from mnorm.inference.trained import FewShot, FixedClasses
from mnorm.norms import norm_layers
from mnorm.runs.first_stage import first_stage, images_seen_by

Unread = tuple[Path | None, Callable[[], Tensor]]  # an image's path, and the call that gives its (C, S, S) pixels


class Classifier:
    """Labels images, by a trained model or by example images alone. It adapts to a site or to examples once.

    Args:
        ckpt_path: A checkpoint, such as <run>/checkpoints/best.ckpt, or a name or folder of timm's. Without one
            nothing is trained: an image takes the class whose examples are nearest in a pretrained network's features.
        support: The examples, as `data.root` takes them: a folder for each class, an archive of those, or a table.
            For a model with fixed classes they are optional, and adapt its head.
        device: Where it computes, such as cpu or cuda.
        site, source, labelled: For a model with fixed classes, as `mnorm.adapt` takes them.
        pretrained, image_size: Without a checkpoint: the weights, such as timm/<name>, and the side of their input.
        architecture: The network that a `pretrained` file is for.
        data: How files are read, with the keys of a config, such as subfolders, columns, ignore and bit_depth.
        trust: The modules from which the checkpoint may import its plug-ins.
        algorithm, norm, backbone: A plug-in that has no import path, such as an nn.Module, given again.

    Attributes:
        classes: The class names, in the order of an exported model's outputs.
        adapted: Given a site, what `mnorm.adapt` would return. Otherwise None.
        leave_one_out: Without a checkpoint, and if a class has two unrelated examples: the accuracy to expect, and
            the examples that look mislabelled. Otherwise None.

    Example:
        >>> Classifier(support="examples").predict("new_photos")[0].label
    """

    def __init__(
        self,
        ckpt_path: str | Path | TrainedModel | None = None,
        support: str | Path | None = None,
        device: str = "cpu",
        *,
        site: Any = None,
        source: Any = None,
        labelled: Any = None,
        pretrained: str | None = None,
        architecture: str | None = None,
        image_size: int | None = None,
        data: Mapping[str, Any] | None = None,
        trust: str | Iterable[str] = (),
        algorithm: Any = None,
        norm: Any = None,
        backbone: Any = None,
    ) -> None:
        given = {"algorithm": algorithm, "model.norm": norm, "model.backbone": backbone}
        has_plugins = any(value is not None for value in given.values())
        self._device, self._inputs = _usable(device), (ckpt_path, support, site, source, pretrained)
        self.adapted: Adapted | None = None
        self.leave_one_out: LeaveOneOut | None = None
        self._transductive_norm: str | None = None
        self._checkpoint_to_share: Path | None = None
        self._real_images: Tensor | None = None
        if site is None and (source is not None or labelled is not None):
            raise ConfigError("--source and --labelled serve to adapt to a site. Give its images as --site.")
        if ckpt_path is not None:
            if (pretrained, architecture, image_size) != (None, None, None):
                raise ConfigError(
                    "A checkpoint has its own weights and size. Leave out --pretrained, --architecture, --image_size."
                )
            if isinstance(ckpt_path, TrainedModel):
                model = ckpt_path
            elif has_plugins:
                model = load_checkpoint(Path(ckpt_path).expanduser(), Plugins(trust), given)
            else:
                model = load_model(ckpt_path, Plugins(trust))
            self._start_from_model(model, support, (site, source, labelled), data or {})
        elif site is not None:
            raise ConfigError("--site adapts a trained model. Give its --ckpt_path, or leave out --site.")
        elif support is None:
            raise ConfigError("Give --support, a folder with a folder of examples for each class, or --ckpt_path.")
        elif has_plugins:
            raise ConfigError("algorithm, norm and backbone belong to a checkpoint. Without one, give pretrained.")
        else:
            size = DEFAULT_IMAGE_SIZE if image_size is None else image_size
            self._start_from_examples(support, pretrained or DEFAULT_WEIGHTS, architecture, size, data or {})

    @property
    def site_images(self) -> int:
        """How many images of a site the model was adapted to."""
        return 0 if self.adapted is None else self.adapted.images_used

    def _start_from_examples(
        self, support: str | Path, pretrained: str, architecture: str | None, size: int, data: Mapping[str, Any]
    ) -> None:
        check_count("image_size", size)
        check_limit("image_size", size, "pixels on an image's side")
        self._reader = ImageReader(Preprocessing(size), data)
        examples = self._reader.examples(support, trained=False)  # first, so that a refusal needs no download
        module = NearestMean(pretrained, size, self._reader.preprocessing.channels, architecture).to(self._device)
        self.leave_one_out = summarize(module.adapt(examples), examples)
        earlier = first_stage(pretrained)
        if earlier is not None and any(seen.has(examples.images).any() for seen in images_seen_by(earlier)):
            warnings.warn(f"{pretrained} learned from some of the examples, so no accuracy is estimated.", stacklevel=3)
            self.leave_one_out = None
        self.classes, self._real_images = examples.classes, examples.images[:4]
        self._name = Path(pretrained).name
        self._module: NearestMean | FewShot | FixedClasses = module

    def _start_from_model(
        self, model: TrainedModel, support: str | Path | None, of_site: tuple[Any, Any, Any], data: Mapping[str, Any]
    ) -> None:
        network, (site, source, labelled) = model.network.to(self._device), of_site
        self._name, self._reader = model.name, ImageReader(model.preprocessing, data, model.is_literal)
        if any(layer.transductive for layer in norm_layers(network).values()):
            self._transductive_norm = network.norm.name  # type: ignore[union-attr,assignment]
        examples = None if support is None else self._reader.examples(support, trained=True)
        if examples is None and site is None:
            self._checkpoint_to_share = model.checkpoint
        if site is None and examples is not None and isinstance(network, Algorithm) and network.adapts_itself:
            order = torch.randperm(len(examples.images), generator=torch.Generator().manual_seed(0))
            site = examples.images[order[:MOST_SITE_IMAGES]]  # the examples are of the site too
        if site is not None:
            self.adapted = Adapted(model, self._reader, site, source, labelled)
            self._real_images = model.pixels_of(self.adapted.site_sample.images[:4])
        if examples is not None:
            self._real_images = examples.images[:4]

        if not isinstance(network, EpisodicAlgorithm):
            self._start_with_fixed_classes(model, examples)
        elif examples is not None:
            self.classes, self._module = examples.classes, FewShot(network, examples)
        else:
            raise ConfigError(
                "This is a few-shot model, which learns its classes from examples. "
                "Give --support: a folder with a folder of images for each class."
            )

    def _start_with_fixed_classes(self, model: TrainedModel, examples: Examples | None) -> None:
        assert model.as_input is not None
        if (adapted := self.adapted) is not None:
            self.classes = adapted.classes
            module = FixedClasses(adapted.model, model.as_input, adapted.adaptation.head, adapted.calibration)
        else:
            network, preprocessing = model.network, model.preprocessing
            if isinstance(network, Algorithm) and network.norm.kind.needs_support:
                raise ConfigError(f"The norm {network.norm.name} cannot work without site images. Give --site FOLDER.")
            shape = (2, preprocessing.channels, preprocessing.size, preprocessing.size)
            black = model.as_input(torch.zeros(shape, dtype=torch.uint8))
            head = find_head(network, black)
            self.classes = class_names_for(model, run(network, black, head).logits.shape[1], source=None)
            module = FixedClasses(network, model.as_input, head, getattr(network, "calibration", None))
        self._module = module.to(self._device)
        if examples is not None:
            labels = label_numbers(examples.classes, self.classes)[examples.labels]
            module.adapt_head(examples.images.to(self._device), labels)

    def predict(self, *images: Any, batch_size: int = 64, skip_broken: bool = False, top_k: int = 1) -> list[Labelled]:
        """Classifies images, with `batch_size` of them in memory at a time.

        Args:
            images: Files, folders, archives or tables; PIL images; arrays of shape (H, W, C) or tensors of shape
                (C, H, W), as uint8 or as floats from 0 to 1; the bytes of image files; or lists or batches of those.
            skip_broken: Whether a file that cannot be read gives a warning and no row.
            top_k: Each image gets a row for each of this many likeliest classes, the likeliest first.
        """
        check_count("batch_size", batch_size)
        check_count("top_k", top_k)
        if not (unread := list(self._unread(images))):
            raise ConfigError("There is nothing to label. Give images, or folders of them.")
        order = np.arange(len(unread))
        if self._transductive_norm:
            warnings.warn(
                f"The norm {self._transductive_norm} is transductive: each prediction depends on the other images in "
                "its batch, and is poor if they are few or all of one class.",
                stacklevel=2,
            )
            order = np.random.RandomState(0).permutation(order)  # in file order, a batch would often hold one class
        rows: dict[int, list[Labelled]] = {}
        for numbers in np.array_split(order, math.ceil(len(unread) / batch_size)):
            if pixels := _read_batch(unread, numbers.tolist(), skip_broken):
                probabilities, doubts = self._classify(torch.stack(list(pixels.values())))
                best = (part[:, :top_k].tolist() for part in probabilities.sort(descending=True, stable=True))
                for number, doubt, values, labels in zip(pixels, doubts, *best, strict=True):
                    path, ranked = unread[number][0], zip(labels, values, strict=True)
                    rows[number] = [Labelled(path, self.classes[n], value).with_doubt(doubt) for n, value in ranked]
        return [row for number in sorted(rows) for row in rows[number]]

    def _unread(self, images: Iterable[Any]) -> Iterator[Unread]:
        preprocessing = self._reader.preprocessing
        for are_paths, neighbours in groupby(_one_by_one(images), is_path):
            if are_paths:
                files = self._reader.on_known_scale(self._reader.listed(neighbours))
                for number, path in enumerate(files.paths):
                    yield path, partial(read_image, files.index, number, preprocessing)
            else:
                for image in neighbours:
                    yield None, partial(_read_from_memory, image, preprocessing)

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
        """Writes a .onnx or .pt2 file that runs on any machine without mnorm, after checking that its outputs match.

        A path that ends in .ckpt gets the checkpoint for sharing: without the optimizer's state or any local path.
        """
        check_export_path(path := Path(path).expanduser(), self._inputs)
        if path.suffix.lower() == ".ckpt":
            if self._checkpoint_to_share is None:
                raise ConfigError("A .ckpt file is a checkpoint of mnorm as it was trained. Give only --ckpt_path.")
            save_for_sharing(self._checkpoint_to_share, path)
            return
        if self._transductive_norm:
            raise ConfigError(
                f"The norm {self._transductive_norm} is transductive: an image's class depends on the other images in "
                "its batch, so an exported model would change its answers with the batch. Train with a norm that is "
                "not transductive, such as metanorm."
            )
        origin = {"source_model": self._name, "date": date.today().isoformat()}
        origin |= {} if self.adapted is None else self.adapted.description()
        module = self._module if self._device.type == "cpu" else self._module.copy_on_cpu()
        export_classifier(module, self.classes, self._reader.preprocessing, origin, path, self._real_images)


def _one_by_one(images: Iterable[Any]) -> Iterator[Any]:
    for image in images:
        if is_path(image) or is_one_image(image) or not isinstance(image, Iterable):
            yield image
        else:
            yield from _one_by_one(image)


def _read_from_memory(image: Any, preprocessing: Preprocessing) -> Tensor:
    return pixels_of(picture_in_memory(image, preprocessing), preprocessing)


def _read_batch(unread: list[Unread], numbers: list[int], skip_broken: bool) -> dict[int, Tensor]:
    images = {}
    for number in numbers:
        path, read = unread[number]
        try:
            images[number] = read()
        except BrokenImage as error:
            if path is None:  # without a path, nothing would show which row is missing
                raise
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
