"""The index: which images a data set has, and the class and domain of each."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_modules.decoding import IMAGE_SUFFIXES
from data_modules.files import entries, plain
from data_modules.seeding import digest


class ImageFile(NamedTuple):
    """One image. `name` is the same wherever the data set lies; `source` is what opens it."""

    domain: str
    class_name: str
    name: str
    source: str
    stamp: object  # changes when the image does


@dataclass(frozen=True)
class ImageIndex:
    """Images in a fixed order. One map from class names to labels serves all domains."""

    names: list[str]
    sources: list[str]
    labels: np.ndarray
    domains: np.ndarray
    class_names: list[str]
    domain_names: list[str]
    stamp: str
    open: Callable[[str], Image.Image]
    ignored_files: int = 0

    @classmethod
    def of(
        cls,
        files: Iterable[ImageFile],
        open: Callable[[str], Image.Image] = Image.open,
        ignored_files: int = 0,
    ) -> "ImageIndex":
        ordered = sorted(files, key=lambda file: (plain(file.domain), plain(file.class_name), file.name))
        class_names, labels = _numbered([file.class_name for file in ordered])
        domain_names, domains = _numbered([file.domain for file in ordered])
        stamp = digest((file.source, file.stamp) for file in ordered)
        names, sources = [file.name for file in ordered], [file.source for file in ordered]
        return cls(names, sources, labels, domains, class_names, domain_names, stamp, open, ignored_files)

    def without(self, images: Iterable[int]) -> "ImageIndex":
        """The same index, with these images in no class and no domain, so that nothing draws them."""
        labels, domains, images = self.labels.copy(), self.domains.copy(), list(images)
        labels[images] = domains[images] = -1
        return replace(self, labels=labels, domains=domains)


def _numbered(names: list[str]) -> tuple[list[str], np.ndarray]:
    """The distinct names in order, and each entry's number. Spellings of one name count as one."""
    keys = {name: plain(name) for name in set(names)}
    spelling = {keys[name]: name for name in sorted(keys)}
    numbers = {key: number for number, key in enumerate(sorted(spelling))}
    return [spelling[key] for key in numbers], np.array([numbers[keys[name]] for name in names], dtype=np.int64)


class FolderScan:
    """Collects the images of class folders, and counts the other files that it passes."""

    def __init__(self) -> None:
        self.files: list[ImageFile] = []
        self.ignored_files = 0

    def add_class(self, folder: Path, class_name: str, domain: str = "") -> None:
        """Adds every image in `folder` and below it."""
        prefix = f"{domain}/{class_name}" if domain else class_name
        for name, entry in _walk(folder, prefix, ()):
            if not entry.name.lower().endswith(IMAGE_SUFFIXES):
                self.ignored_files += 1
                continue
            stat = entry.stat(follow_symlinks=entry.is_file())  # a dead link is reported as a broken image
            stamp = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            self.files.append(ImageFile(_nfc(domain), _nfc(class_name), _nfc(name), entry.path, stamp))

    def index(self) -> ImageIndex:
        return ImageIndex.of(self.files, ignored_files=self.ignored_files)


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS spells accents in two characters


def _walk(folder: Path, prefix: str, parents: tuple[Path, ...]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    if (real := folder.resolve()) in parents:  # a link back up the tree
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}/{entry.name}", (*parents, real))
        else:
            yield f"{prefix}/{entry.name}", entry
