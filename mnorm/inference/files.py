"""A classifier's files: the examples and the images to label, through the one reader, and the table of predictions."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_modules.copies import find_duplicate_groups, find_resaved, pixel_hashes
from data_modules.errors import DataError, truncated_list
from data_modules.storage.decoding import BrokenImage, Preprocessing, decode, open_picture
from data_modules.storage.files import absolute, cache_folder
from data_modules.storage.index import ImageFile, ImageIndex
from data_modules.storage.pixel_scale import fit_pixels
from data_modules.storage.reading import Needs, ReadingOptions, read_images
from mnorm.errors import ConfigError, check_choice, check_count, check_number
from mnorm.text import as_csv, path_text
from mnorm.writing import check_output, write_output

HEADER = re.compile(rb"path,label,probability(,label_\d+,probability_\d+)*(,doubt)?\r\n")
SCALE_KEYS = ("bit_depth", "value_range")
UNKNOWN_SCALE = (
    "has more than 8 bits, and this model does not know which value is white. Give the camera's, such as "
    "--data.bit_depth 12 or --data.value_range '[0, 4095]'."
)


class Labelled(NamedTuple("Labelled", [("path", Any), ("label", str), ("probability", float)])):
    """An image's path, a class, and that class's probability. An image that was given in memory has no path: None.

    Attributes:
        doubt: From a calibrated model: "unlike" if the image is unlike any class, "unsure" if no class is likely
            enough, and otherwise "".
    """

    doubt: str | None = None  # no field, so that a row unpacks alike from every model

    def with_doubt(self, doubt: str | None) -> "Labelled":
        self.doubt = doubt
        return self


class Examples(NamedTuple):
    """A support set, in the order of its classes.

    Attributes:
        images: (N, C, S, S) uint8.
        labels: (N,).
        duplicate_groups: (N,), equal for the copies of an image and for the images of a group.
    """

    images: Tensor
    labels: Tensor
    duplicate_groups: Tensor
    paths: list[Path]
    classes: list[str]


@dataclass(frozen=True)
class Files:
    """Image files: their paths as the user wrote them, their index, and how to read them."""

    paths: list[Path]
    index: ImageIndex
    preprocessing: Preprocessing

    def only(self, numbers: Sequence[int]) -> "Files":
        return Files([self.paths[number] for number in numbers], self.index.only(numbers), self.preprocessing)


class ImageReader:
    """Reads images as one classifier takes them.

    Args:
        data: The caller's `data` settings: those of `ReadingOptions`, and a scale in place of the model's.
        is_literal: Whether the model was trained on pixels as a viewer shows them, with no scale of their own.
    """

    def __init__(self, preprocessing: Preprocessing, data: Mapping[str, Any], is_literal: bool = False) -> None:
        for key in data:
            check_choice("A data setting", key, [*(option.name for option in fields(ReadingOptions)), *SCALE_KEYS])
        self.preprocessing = _with_given_scale(preprocessing, *map(data.get, SCALE_KEYS))
        self.options = ReadingOptions(**{key: value for key, value in data.items() if key not in SCALE_KEYS})
        self.check_scale = not any(map(data.get, SCALE_KEYS))  # the caller knows the scale of these images
        self.is_literal = data.get("literal", is_literal)
        self.cache_dir = cache_folder(None)

    def examples(self, support: str | Path, trained: bool) -> Examples:
        """Also fixes the scale of the pixels, unless it is set, and the channels, unless they are `trained`."""
        index = self._index(support, "classes")
        usable = [number for number, split in enumerate(index.splits) if split in ("", "train")]
        if held_out := len(index.splits) - len(usable):
            note(f"Left out {held_out:,} image(s) of {support} that are marked for validation or test.")
        if len(set(index.labels[usable])) < 2:
            raise ConfigError(f"{support} has examples of fewer than two classes. Add those of another class.")
        index = index.only(sorted(usable, key=lambda number: index.labels[number]))
        index, self.preprocessing = self._fitted(index, trained)
        try:
            images = torch.stack([read_image(index, number, self.preprocessing) for number in range(len(usable))])
        except BrokenImage as error:
            raise BrokenImage(f"{error} Replace it, or take it out of the support set.") from error

        hashes = pixel_hashes(images)
        kept = np.sort(np.unique(np.column_stack([hashes, index.labels]), axis=0, return_index=True)[1])
        if copies := len(images) - len(kept):
            note(f"Left out {copies:,} example(s) that are copies of others in their class.")
        resaved = find_resaved(images, hashes[:, 0], index.labels)
        all_duplicate_groups = find_duplicate_groups(hashes, index.groups, resaved)
        labels, duplicate_groups = (torch.from_numpy(values[kept]) for values in (index.labels, all_duplicate_groups))
        return Examples(
            images[kept], labels, duplicate_groups, [_as_given(support, index, n) for n in kept], index.class_names
        )

    def listed(self, paths: Iterable[str | Path]) -> "Files":
        """The images at or below `paths`, each once. No label is read."""
        found: dict[str, tuple[Path, str]] = {}
        for path in paths:
            index = self._index(path, "images")
            for number, source in enumerate(index.sources):
                found.setdefault(source, (_as_given(path, index, number), index.stamp))
        # One index of them all, in which the names fix the order.
        files = [ImageFile("", "", f"{n:09}", source, stamp) for n, (source, (_, stamp)) in enumerate(found.items())]
        return Files([path for path, _ in found.values()], ImageIndex.of(files, index.open), self.preprocessing)

    def labelled(self, source: str | Path) -> "Files":
        """The images that a table or class folders give a label."""
        index = self._index(source, "classes")
        paths = [_as_given(source, index, number) for number in range(len(index.sources))]
        return self.on_known_scale(Files(paths, index, self.preprocessing))

    def on_their_scale(self, files: "Files") -> "Files":
        """Images deeper than 8 bits get the model's scale, or if it has none, the one that suits them."""
        return Files(files.paths, *self._fitted(files.index, trained=True))

    def on_known_scale(self, files: "Files") -> "Files":
        """For images to label. A scale that came from them would make each label depend on the other images."""
        files = self.on_their_scale(files)
        if files.preprocessing != self.preprocessing:
            raise DataError(f"One of the images, among them {files.paths[0]}, {UNKNOWN_SCALE}")
        return files

    def _fitted(self, index: ImageIndex, trained: bool) -> tuple[ImageIndex, Preprocessing]:
        """A model that was trained on images as a viewer shows them gets these the same way."""
        fit = partial(fit_pixels, self.preprocessing, index, self.cache_dir, trained, check_scale=self.check_scale)
        if not self.is_literal:
            return index, fit()
        advice = "The model reads pixels as in training. If these images use another scale, give --data.literal false."
        try:
            if (fitted := fit()).scale()[1].max() < self.preprocessing.scale()[1].max() / 3:
                note(f"These images hold values up to {fitted.scale()[1].max():g}, and are read as dark. {advice}")
        except DataError as error:
            note(f"{error} {advice}")
        return replace(index, open=open_picture), self.preprocessing

    def _index(self, source: str | Path, needs: Needs) -> ImageIndex:
        index = read_images(source, self.cache_dir, self.options, needs)
        for text in index.notes:
            note(text)
        if ignored := index.ignored_files:
            why = "that are not images, or match data.ignore"
            note(f"Ignored {len(ignored):,} file(s) in {source} {why}: {truncated_list(ignored, 3)}.")
        return index


def read_image(index: ImageIndex, number: int, preprocessing: Preprocessing) -> Tensor:
    """(C, S, S) uint8."""
    return torch.from_numpy(decode(index.open, index.sources[number], preprocessing)).permute(2, 0, 1)


def _with_given_scale(preprocessing: Preprocessing, bit_depth: Any, value_range: Any) -> Preprocessing:
    if bit_depth is not None:
        check_count("data.bit_depth", bit_depth)
        check_number("data.bit_depth", bit_depth, 1, 32)
        return replace(preprocessing, bit_depth=bit_depth, value_range=None)
    match value_range:
        case None:
            return preprocessing
        case [int(low) | float(low), int(high) | float(high)] if low < high:
            return replace(preprocessing, bit_depth=None, value_range=[[float(low), float(high)]])
    raise ConfigError(f"data.value_range is {value_range}. Give a low and a higher value, such as [0, 4095].")


def _as_given(given: object, index: ImageIndex, number: int) -> Path:
    """An image's path, which starts as the caller wrote it."""
    location = Path(index.location(number))
    if isinstance(given, str | os.PathLike):
        for start in (Path(given).expanduser(), Path(given).expanduser().parent):
            if location.is_relative_to(absolute(start)):
                return start / location.relative_to(absolute(start))
    return location


def note(text: str) -> None:
    warnings.warn(text, stacklevel=4)


def check_predictions_path(path: Path, inputs: Iterable[object] = ()) -> None:
    if path.suffix.lower() != ".csv":
        raise ConfigError(f"--output {path} must be a file that ends in .csv.")
    check_output(path, HEADER.match, inputs)


def path_in_table(image: Path, table: Path) -> str:
    """A relative path must hold both from here and from the table's folder, so elsewhere it is absolute."""
    return path_text(image if absolute(table).parent == Path.cwd() else image.absolute())


def write_predictions(path: Path, rows: Sequence[Labelled]) -> None:
    if not rows:
        raise ConfigError("None of the images could be read. Give others.")
    lines = []
    for (image, doubt), of_image in groupby(rows, lambda row: (row.path, row.doubt)):
        ranked = [value for row in of_image for value in (row.label, round(row.probability, 6))]
        lines.append([path_in_table(image, path), *ranked, *([] if doubt is None else [doubt])])
    runners_up = [f"{name}_{rank}" for rank in range(2, len(ranked) // 2 + 1) for name in ("label", "probability")]
    header = ["path", "label", "probability", *runners_up, *([] if doubt is None else ["doubt"])]
    write_output(path, as_csv(header, lines).encode(errors="surrogateescape"))
