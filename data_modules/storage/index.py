"""The index: which images a data set has, and the class and domain of each."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.storage.archives import MAX_FILES
from data_modules.storage.decoding import IMAGE_SUFFIXES, open_image
from data_modules.storage.files import entries, normalize_name, normalize_path
from data_modules.storage.hashing import file_hash, file_stamp

MAX_DEPTH = 100  # folders inside one another
MAX_VISITS = 1000  # to one folder, through links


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
        return cls(domain, class_name, name, entry.path, file_stamp(stat), split)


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
    notes: tuple[str, ...] = ()  # for the user, about how the folders were read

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

    def ignoring(self, suffixes: tuple[str, ...]) -> "ImageIndex":
        """The index that a scan would have given if it had not taken these extensions for images."""
        kept = [number for number, source in enumerate(self.sources) if not str(source).lower().endswith(suffixes)]
        if len(kept) == len(self.names) or self.open is not open_image:
            return self
        classes, labels = np.unique(self.labels[kept], return_inverse=True)
        used_domains, domains = np.unique(self.domains[kept], return_inverse=True)
        return replace(
            self,
            names=[self.names[number] for number in kept],
            sources=[self.sources[number] for number in kept],
            splits=[self.splits[number] for number in kept],
            labels=labels,
            domains=domains,
            class_names=[self.class_names[label] for label in classes],
            domain_names=[self.domain_names[domain] for domain in used_domains],
            stamp=digest((self.stamp, *suffixes)),
            ignored_files=self.ignored_files + len(self.names) - len(kept),
        )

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


def has_image_suffix(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


class FolderScan:
    """Collects images from folders, and counts the other files. `is_image` tells them apart, given a path."""

    def __init__(self, is_image: Callable[[str], bool] = has_image_suffix) -> None:
        self.is_image = is_image
        self.files: list[ImageFile] = []
        self.ignored_files = 0
        self.notes: list[str] = []
        self._visits = Counter[Path]()
        self._entries = 0

    def walk(
        self, folder: Path, _parts: tuple[str, ...] = (), _above: tuple[Path, ...] = ()
    ) -> Iterator[tuple[tuple[str, ...], os.DirEntry[str]]]:
        """Yields (names of the subfolders, file) for each image at or below `folder`. Follows links."""
        if (real := folder.resolve()) in _above:  # a link back up the tree
            return
        found = entries(folder)
        self._check_limits((*_above, real), len(found))
        for entry in found:
            if entry.is_dir():
                yield from self.walk(Path(entry), (*_parts, entry.name), (*_above, real))
            # A pipe or a device could be read forever. A dead link is kept, to be reported as a broken image.
            elif (entry.is_file() or not os.path.exists(entry)) and self.is_image(entry.path):
                yield _parts, entry
            else:
                self.ignored_files += 1

    def _check_limits(self, folders: tuple[Path, ...], new_entries: int) -> None:
        top, folder = folders[0], folders[-1]
        self._entries += new_entries
        self._visits[folder] += 1
        if self._entries > MAX_FILES:
            raise DataError(f"There are more than {MAX_FILES:,} files in {top}. Give a folder with fewer.")
        if len(folders) > MAX_DEPTH:
            raise DataError(f"The folders in {top} are more than {MAX_DEPTH} levels deep. Move the images up.")
        if self._visits[folder] > MAX_VISITS:
            raise DataError(f"The links in {top} lead to {folder} more than {MAX_VISITS:,} times. Remove them.")

    def add_class(self, folder: Path, class_name: str, domain: str = "", split: str = "") -> None:
        """Adds every image in `folder` and below it."""
        for parts, entry in self.walk(folder):
            name = "/".join(filter(None, (domain, class_name, *parts, entry.name)))
            self.files.append(ImageFile.at(entry, domain, class_name, name, split))

    def index(self) -> ImageIndex:
        return replace(ImageIndex.of(self.files, ignored_files=self.ignored_files), notes=tuple(self.notes))
