"""Draws a sample of images from whatever a user has: files, images in memory, tensors, a Dataset or a DataLoader.

Floats are taken to be what the model takes. Everything else is an image, and gets the model's preprocessing.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from data_modules.errors import DataError
from data_modules.seeding import seeded_generators
from data_modules.storage.decoding import (
    BrokenImage,
    Picture,
    Preprocessing,
    open_image,
    opened,
    pixel_limit,
    turned_upright,
    values_of,
)
from data_modules.storage.torch_datasets import as_picture
from mnorm.inference.files import UNKNOWN_SCALE, Files, ImageReader, note
from mnorm.inference.models import TrainedModel

IMAGE_KEYS, LABEL_KEYS = ("pixel_values", "image", "images", "img"), ("label", "labels")


class Item(NamedTuple):
    """One image of the user's, in any form, with its position among all of them and its label if it has one."""

    position: int
    image: Any
    label: Any = None


class Sample(NamedTuple):
    """Images as the model takes them.

    Attributes:
        images: (N, C, H, W).
        names: For each, its path, or else its position among the `total` that were given.
        labels: For each, what was given: a name, a number or None.
        folders: The names of the folders that hold the files, sorted.
        groups: For each file, its patient or other group, or else "".
    """

    images: Tensor
    names: list[Path | int]
    labels: list[Any]
    total: int
    folders: Sequence[str] = ()
    groups: Sequence[str] = ()


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def picture_in_memory(image: Any, preprocessing: Preprocessing) -> Picture:
    """A PIL image, an array, a tensor or the bytes of a file. The caller's own image is never changed or closed."""
    if isinstance(image, bytes | bytearray | memoryview):
        with pixel_limit(), opened(lambda _: open_image(io.BytesIO(image)), "An image in memory") as decoded:
            picture = decoded.copy()
    else:
        picture = as_picture(image, "this call")
    values = values_of(picture)
    if values is not None and values.dtype != np.uint8 and not (preprocessing.bit_depth or preprocessing.value_range):
        raise DataError(f"An image in memory {UNKNOWN_SCALE}")
    return picture


def pixels_of(picture: Picture, preprocessing: Preprocessing) -> Tensor:
    """(C, S, S) uint8."""
    try:
        return torch.from_numpy(preprocessing(picture, upright=True)).permute(2, 0, 1)
    except ValueError as error:
        raise DataError(f"An image cannot be used: {error}.") from error


class Sampler:
    """Draws samples for one model. The same arguments always give the same sample."""

    def __init__(self, model: TrainedModel, reader: ImageReader) -> None:
        self.model, self.reader = model, reader

    def unlabelled(self, given: Any, count: int, sets_scale: bool = False) -> Sample:
        """Up to `count` images. With `sets_scale`, the scale that suits deep files holds for all later images."""
        paths = [given] if is_path(given) else given
        if not (isinstance(paths, list | tuple) and paths and all(map(is_path, paths))):
            return self._from_memory(given, count)
        files = self.reader.listed(paths)
        order = np.random.RandomState(0).permutation(len(files.paths)).tolist()
        if sets_scale:
            files = self.reader.on_their_scale(files)
            self.reader.preprocessing = files.preprocessing
            drawn = files.only(order)
        else:
            drawn = self.reader.on_their_scale(files.only(order[: 2 * count]))  # with spares for broken ones
        folders = sorted({path.parent.name for path in files.paths})
        return self._from_files(drawn, count)._replace(total=len(files.paths), folders=folders)

    def labelled(self, given: Any, count: int) -> Sample:
        """From a table, class folders, a pair of images and labels, or what yields such pairs."""
        if not is_path(given):
            return self._from_memory(given, count)
        files = self.reader.labelled(given)
        return self._from_files(files.only(np.random.RandomState(0).permutation(len(files.paths)).tolist()), count)

    def _from_files(self, files: Files, count: int) -> Sample:
        """The first `count` that can be read."""
        index, images, numbers = files.index, [], []
        for number, source in enumerate(index.sources):
            try:
                images.append(self._read(index.open, source, files.preprocessing))
            except BrokenImage as error:
                note(f"{error} It is left out.")
                continue
            numbers.append(number)
            if len(images) == count:
                break
        if not images:
            raise DataError(f"None of the images beside {files.paths[0]} could be read. Give others.")
        labels = [index.class_names[label] for label in index.labels[numbers]]
        paths: list[Path | int] = [files.paths[number] for number in numbers]
        groups = [index.groups[number] for number in numbers]
        return Sample(_stacked(images), paths, labels, len(files.paths), groups=groups)

    def _from_memory(self, given: Any, count: int) -> Sample:
        with seeded_generators(0):  # for a loader that shuffles, and for random transforms
            items, total = _draw(given, count)
            images = [self._as_input(item.image) for item in items]
        if not items:
            raise DataError("There are no images. Give a folder, images, a batch, a Dataset or a DataLoader.")
        return Sample(_stacked(images), [item.position for item in items], [item.label for item in items], total)

    def _as_input(self, image: Any) -> Tensor:
        preprocessing = self.reader.preprocessing
        if is_path(image):
            return self._read(open_image, os.fspath(image), preprocessing)
        if isinstance(image, np.ndarray) and image.dtype.kind == "f" and image.shape[0] == preprocessing.channels:
            image = torch.from_numpy(image)
        reads_images = self.model.as_input is not None or self.model.transform is not None
        if isinstance(image, Tensor) and (image.is_floating_point() or not reads_images):
            return image.detach().cpu()
        return self._transformed(self._prepared(picture_in_memory(image, preprocessing), preprocessing))

    def _read(self, open: Any, source: str, preprocessing: Preprocessing) -> Tensor:
        with pixel_limit(), opened(open, source) as picture:
            prepared = self._prepared(picture, preprocessing)
        return self._transformed(prepared)  # outside the block, which blames any failure on the file

    def _prepared(self, picture: Picture, preprocessing: Preprocessing) -> Tensor | Image.Image:
        """The pixels for the model's `as_input`, or else the image for its transform."""
        if self.model.as_input is not None:
            return pixels_of(picture, preprocessing)
        return preprocessing.as_8_bits(turned_upright(picture) if isinstance(picture, Image.Image) else picture)[0]

    def _transformed(self, prepared: Any) -> Tensor:
        return (
            self.model.transformed(prepared) if self.model.as_input is None else self.model.as_input(prepared[None])[0]
        )


def _stacked(images: list[Tensor]) -> Tensor:
    if other := next((image.shape for image in images if image.shape != images[0].shape), None):
        raise DataError(f"The images have the shapes {tuple(images[0].shape)} and {tuple(other)}. Resize them to one.")
    return torch.stack(images)


def _draw(given: Any, count: int) -> tuple[list[Item], int]:
    """An even draw, in the order given, and the number that it was drawn from. Only the drawn images are kept."""
    rng = np.random.RandomState(0)
    positions: Sequence[int]
    fetch: Callable[[int], tuple[Any, Any]]
    if isinstance(given, DataLoader) and given.batch_sampler and not isinstance(given.dataset, IterableDataset):
        positions = sorted({position for batch in given.batch_sampler for position in batch})
        fetch = partial(_from_loader, given)
    elif isinstance(given, Dataset | Tensor) or hasattr(given, "column_names"):  # the last is Hugging Face's Dataset
        if isinstance(given, IterableDataset) or not hasattr(given, "__len__"):
            return _reservoir(_pairs(iter(given)), count, rng)
        positions, fetch = range(len(given)), lambda position: _image_and_label(given[position])
    else:
        return _reservoir(_pairs(given), count, rng)
    drawn = np.sort(rng.choice(len(positions), min(count, len(positions)), replace=False))
    return [Item(positions[place], *fetch(positions[place])) for place in drawn.tolist()], len(positions)


def _from_loader(loader: DataLoader[Any], position: int) -> tuple[Any, Any]:
    images, labels = _image_and_label(loader.collate_fn([loader.dataset[position]]))
    return images[0], None if labels is None else labels[0]


def _reservoir(pairs: Iterable[tuple[Any, Any]], count: int, rng: np.random.RandomState) -> tuple[list[Item], int]:
    """Vitter's algorithm R, for images that can only be gone through."""
    kept: dict[int, Item] = {}
    total = 0
    for total, (image, label) in enumerate(pairs, start=1):
        place = total - 1 if total <= count else rng.randint(total)
        if place < count:  # a copy, since a view would keep its whole batch in memory
            kept[place] = Item(total - 1, image.clone() if isinstance(image, Tensor) else image, label)
    return sorted(kept.values(), key=lambda item: item.position), total


def _pairs(given: Any) -> Iterator[tuple[Any, Any]]:
    """Each image with its label, out of batches and lists of any depth."""
    images, labels = _image_and_label(given)
    if is_one_image(images) or is_path(images):
        yield images, labels
    elif not isinstance(images, Iterable):
        raise DataError(f"A value of type {type(images).__name__} is no image. Give images, batches or a folder.")
    elif labels is None:
        for part in images:
            yield from _pairs(part)
    else:
        images, labels = list(images), list(labels)
        if len(images) != len(labels):
            raise DataError(f"There are {len(images)} images and {len(labels)} labels. Give one for each.")
        yield from zip(images, labels, strict=True)


def is_one_image(value: Any) -> bool:
    is_array = isinstance(value, Tensor | np.ndarray)
    return isinstance(value, Image.Image | bytes | bytearray | memoryview) or (is_array and value.ndim < 4)


def _image_and_label(item: Any) -> tuple[Any, Any]:
    """Takes apart what a Dataset or a DataLoader yields. Anything else comes back whole, with the label None."""
    if isinstance(item, Mapping):
        image, label = (next((item[key] for key in keys if key in item), None) for keys in (IMAGE_KEYS, LABEL_KEYS))
        if image is None:
            raise DataError(f"An item has the keys {', '.join(map(str, item))}. Call the image one of {IMAGE_KEYS}.")
        return image, label
    if isinstance(item, tuple | list) and len(item) > 1 and _are_labels(item[1]):
        return item[0], item[1]
    return (item[0], None) if isinstance(item, tuple | list) and len(item) == 1 else (item, None)


def _are_labels(value: Any) -> bool:
    """Whether it is one label, or those of a batch."""
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim <= 1 or value.shape[1:] == (1,)
    if isinstance(value, list | tuple):
        return all(map(_are_labels, value))
    return isinstance(value, int | float | np.number) or (isinstance(value, str) and not os.path.isfile(value))
