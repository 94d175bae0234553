"""The index: which images a data set has, and the class and domain of each."""

import hashlib
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.storage.decoding import IMAGE_SUFFIXES, open_image
from data_modules.storage.files import entries, normalize_name, normalize_path


def file_hash(source: str) -> str:
    with open(source, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ImageFile(NamedTuple):
    """One image. `name` does not depend on where the data set is stored. `source` is passed to the index's `open`."""

    domain: str
    class_name: str
    name: str
    source: str
    stamp: object  # changes when the image does
    split: str = ""  # if the user's folders or lists give one

    @classmethod
    def at(cls, entry: os.DirEntry[str], domain: str, class_name: str, name: str, split: str = "") -> "ImageFile":
        stat = entry.stat(follow_symlinks=entry.is_file())  # a dead link is reported as a broken image
        # macOS spells an accented letter in two characters.
        domain, class_name, name = (unicodedata.normalize("NFC", text) for text in (domain, class_name, name))
        return cls(domain, class_name, name, entry.path, (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns), split)


@dataclass(frozen=True)
class ImageIndex:
    """Images in a fixed order. One map from class names to labels serves all domains."""

    names: list[str]
    sources: list[str]
    splits: list[str]
    labels: np.ndarray
    domains: np.ndarray
    class_names: list[str]
    domain_names: list[str]
    stamp: str
    open: Callable[[str], Image.Image]
    identify: Callable[[str], str]  # hashes a source's content, independently of its path and the decoder
    ignored_files: int = 0
    domain_aliases: dict[str, int] = field(default_factory=dict)  # other names that `data.target` may use
    thread_safe: bool = True  # whether `open` may be called from other threads

    @classmethod
    def of(
        cls,
        files: Iterable[ImageFile],
        open: Callable[[str], Image.Image] = open_image,
        identify: Callable[[str], str] = file_hash,
        ignored_files: int = 0,
    ) -> "ImageIndex":
        ordered = sorted(files, key=lambda file: (normalize_path(file.name), file.name))
        domain_names = sorted({file.domain for file in ordered}, key=lambda name: (normalize_name(name), name))
        for first, second in pairwise(domain_names):
            if normalize_name(first) == normalize_name(second):
                raise DataError(
                    f"The folders {first!r} and {second!r} name the same domain. Merge them, or rename one."
                )
        class_names, labels = _number_classes({(f"{file.domain}/{file.split}", file.class_name) for file in ordered})
        domains = {name: number for number, name in enumerate(domain_names)}
        return cls(
            names=[file.name for file in ordered],
            sources=[file.source for file in ordered],
            splits=[file.split for file in ordered],
            labels=np.array([labels[file.class_name] for file in ordered], dtype=np.int64),
            domains=np.array([domains[file.domain] for file in ordered], dtype=np.int64),
            class_names=class_names,
            domain_names=domain_names,
            stamp=digest((file.source, file.stamp) for file in ordered),
            open=open,
            identify=identify,
            ignored_files=ignored_files,
        )

    def without(self, images: Iterable[int]) -> "ImageIndex":
        """The same index, with these images in no class and no domain, so that nothing draws them."""
        labels, domains, images = self.labels.copy(), self.domains.copy(), list(images)
        labels[images] = domains[images] = -1
        return replace(self, labels=labels, domains=domains)

    def labels_by_split(self) -> dict[str, list[int]]:
        """The classes in each of the splits that the files came with."""
        pairs = sorted(set(zip(self.splits, self.labels.tolist(), strict=True)))
        return {split: [label for other, label in pairs if other == split] for split, _ in pairs}


def _number_classes(classes: set[tuple[str, str]]) -> tuple[list[str], dict[str, int]]:
    """Takes (parent folder, class) pairs. Returns the class names in label order, and each spelling's label.

    `Alarm Clock` in one folder is `alarm_clock` in another. But `a` and `A` side by side are two classes.
    """
    spellings = defaultdict(set)
    for parent, name in classes:
        spellings[parent, normalize_name(name)].add(name)
    side_by_side = {key for (_, key), names in spellings.items() if len(names) > 1}
    keys = {
        name: (normalize_name(name), name if normalize_name(name) in side_by_side else "")
        for _, name in sorted(classes)
    }
    shown = dict(sorted((key, name) for name, key in keys.items()))
    labels = {key: label for label, key in enumerate(shown)}
    return list(shown.values()), {name: labels[key] for name, key in keys.items()}


class FolderScan:
    """Collects images from folders, and counts the files that are not images."""

    def __init__(self) -> None:
        self.files: list[ImageFile] = []
        self.ignored_files = 0

    def walk(
        self, folder: Path, _parts: tuple[str, ...] = (), _above: tuple[Path, ...] = ()
    ) -> Iterator[tuple[tuple[str, ...], os.DirEntry[str]]]:
        """Yields (names of the subfolders, file) for each image at or below `folder`. Follows links."""
        if (real := folder.resolve()) in _above:  # a link back up the tree
            return
        for entry in entries(folder):
            if entry.is_dir():
                yield from self.walk(Path(entry), (*_parts, entry.name), (*_above, real))
            elif entry.name.lower().endswith(IMAGE_SUFFIXES):
                yield _parts, entry
            else:
                self.ignored_files += 1

    def add_class(self, folder: Path, class_name: str, domain: str = "", split: str = "") -> None:
        """Adds every image in `folder` and below it."""
        for parts, entry in self.walk(folder):
            name = "/".join(filter(None, (domain, class_name, *parts, entry.name)))
            self.files.append(ImageFile.at(entry, domain, class_name, name, split))

    def index(self) -> ImageIndex:
        return ImageIndex.of(self.files, ignored_files=self.ignored_files)
