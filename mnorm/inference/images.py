"""Finds the images to classify and the classes of a support folder, and reads them."""

import unicodedata
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_modules.errors import truncated_list
from data_modules.storage.decoding import Preprocessing, open_image, pixel_limit, used_bits
from data_modules.storage.files import subfolders
from data_modules.storage.index import FolderScan, ImageIndex, has_image_suffix
from data_modules.storage.spreadsheet import is_csv, read_csv
from mnorm.errors import ConfigError, first_line


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The files among `paths`, and the images at or below the folders, each once. Warns of the folders' other files."""
    found: list[Path] = []
    finder = _ImageFinder()
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist. Give image files, or folders of them.")
        images = finder.below(path) if path.is_dir() else [path]
        if not images:
            raise ConfigError(f"There are no images in {path}. Give image files, or folders of them.")
        found += images
    finder.warn_of_other_files()
    return list(dict.fromkeys(found))


def support_classes(folder: Path) -> dict[str, list[Path]]:
    """The images of each class, by its folder's name or by the labels of a CSV file."""
    if is_csv(folder):
        return _listed_classes(folder)
    layout = "A support folder holds a folder for each class, two or more, with one image or more in each."
    if not folder.is_dir():
        raise ConfigError(f"The support {folder} is not a folder. {layout}")
    finder = _ImageFinder()
    if loose := [path.name for path in finder.below(folder) if path.parent == folder]:
        raise ConfigError(f"In {folder}, these images are in no class: {truncated_list(loose, 4)}. {layout}")
    folders = subfolders(folder)
    if len(folders) == 1 and subfolders(folders[0]):  # as unzipping leaves it
        return support_classes(folders[0])
    if len(folders) < 2:
        raise ConfigError(f"{folder} has {len(folders)} class folder(s). {layout}")
    classes: dict[str, list[Path]] = {}
    for own in folders:
        classes.setdefault(unicodedata.normalize("NFC", own.name), []).extend(finder.below(own))
    if empty := [name for name, images in classes.items() if not images]:
        raise ConfigError(f"In {folder}, there are no images of {truncated_list(empty)}. {layout}")
    finder.warn_of_other_files()
    return dict(sorted(classes.items()))


def _listed_classes(table: Path) -> dict[str, list[Path]]:
    index = ImageIndex.of(read_csv(table))
    if len(index.class_names) < 2:
        raise ConfigError(f"{table} has only the label {index.class_names[0]}. Add examples of another class.")
    files = np.array(index.sources)
    return {name: [*map(Path, files[index.labels == label])] for label, name in enumerate(index.class_names)}


class ImageReader:
    """Reads images as a classifier expects them, and notices if 16-bit ones have another range than it assumed."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self._grey_bits = self._colour_bits = 0

    def __call__(self, path: Path) -> Tensor:
        """(C, S, S) uint8."""
        try:
            with pixel_limit(), open_image(str(path)) as image:
                grey, colour = used_bits(image)
                pixels = np.array(self.preprocessing(image))
        except MemoryError as error:
            raise ConfigError(f"There is not enough memory to decode {path}. Scale it down.") from error
        except Exception as error:  # each of Pillow's decoders fails in its own way
            raise UnreadableImage(f"{path} cannot be read ({first_line(error)}).") from error
        self._grey_bits, self._colour_bits = max(self._grey_bits, grey), max(self._colour_bits, colour)
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def warn_of_bit_depth(self) -> None:
        for bits, assumed in ((self._grey_bits, self.preprocessing.bit_depth or 16), (self._colour_bits, 16)):
            if bits and bits not in (assumed - 1, assumed):
                warnings.warn(
                    f"The 16-bit images hold values of {bits} bits, and this classifier reads them as {assumed}, "
                    f"which is far too {'dark' if bits < assumed else 'bright'}. Scale them to 8 bits, and save them.",
                    stacklevel=3,
                )


class UnreadableImage(ConfigError):
    """A file is not an image, or is broken."""


class _ImageFinder:
    """An image is a file with an image's extension, or with an image's content under any name."""

    def __init__(self) -> None:
        self.other_files: set[str] = set()

    def is_image(self, path: str) -> bool:
        try:
            if not has_image_suffix(path):
                with pixel_limit():
                    open_image(path).close()
        except Exception:  # each of Pillow's decoders fails in its own way
            self.other_files.add(path)
        return path not in self.other_files

    def below(self, folder: Path) -> list[Path]:
        return [Path(entry) for _, entry in FolderScan(self.is_image).walk(folder)]

    def warn_of_other_files(self) -> None:
        if others := sorted(self.other_files):
            message = (
                f"Ignored {len(others):,} file(s) that are not images of a known format: {truncated_list(others)}."
            )
            warnings.warn(message, stacklevel=4)
