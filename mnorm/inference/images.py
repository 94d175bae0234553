"""Finds the images to classify and the classes of a support folder, and reads them."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_modules.errors import truncated_list
from data_modules.storage.decoding import Preprocessing, open_image, pixel_limit
from data_modules.storage.files import subfolders
from data_modules.storage.index import FolderScan
from mnorm.errors import ConfigError, first_line


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The files among `paths`, and the images at or below the folders, each once."""
    found: list[Path] = []
    for path in paths:
        if not path.exists():
            raise ConfigError(f"{path} does not exist. Give image files, or folders of them.")
        images = _below(path) if path.is_dir() else [path]
        if not images:
            raise ConfigError(f"There are no images in {path}. Give image files, or folders of them.")
        found += images
    return list(dict.fromkeys(found))


def support_classes(folder: Path) -> dict[str, list[Path]]:
    """The images of each class, by its folder's name."""
    layout = "A support folder holds a folder for each class, two or more, with one image or more in each."
    if not folder.is_dir():
        raise ConfigError(f"The support {folder} is not a folder. {layout}")
    if loose := [entry.name for parts, entry in FolderScan().walk(folder) if not parts]:
        raise ConfigError(f"In {folder}, these images are in no class: {truncated_list(loose, 4)}. {layout}")
    folders = subfolders(folder)
    if len(folders) == 1 and subfolders(folders[0]):  # as unzipping leaves it
        return support_classes(folders[0])
    if len(folders) < 2:
        raise ConfigError(f"{folder} has {len(folders)} class folder(s). {layout}")
    classes: dict[str, list[Path]] = {}
    for own in folders:
        classes.setdefault(unicodedata.normalize("NFC", own.name), []).extend(_below(own))
    if empty := [name for name, images in classes.items() if not images]:
        raise ConfigError(f"In {folder}, there are no images of {truncated_list(empty)}. {layout}")
    return dict(sorted(classes.items()))


def read_image(path: Path, preprocessing: Preprocessing) -> Tensor:
    """(C, S, S) uint8."""
    try:
        with pixel_limit(), open_image(str(path)) as image:
            return torch.from_numpy(np.array(preprocessing(image))).permute(2, 0, 1)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImage(f"{path} cannot be read ({first_line(error)}).") from error


class UnreadableImage(ConfigError):
    """A file is not an image, or is broken."""


def _below(folder: Path) -> list[Path]:
    return [Path(entry) for _, entry in FolderScan().walk(folder)]
