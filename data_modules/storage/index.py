"""The index: which images a data set has, and the class, domain, split and group of each."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.storage.decoding import Picture, has_image_suffix, open_picture
from data_modules.storage.files import file_hash, file_stamp, name_key, normalize_path


class ImageFile(NamedTuple):
    """One image. `name` does not depend on where the data set is stored. `source` is passed to the index's `open`."""

    domain: str
    class_name: str
    name: str
    source: str
    stamp: object  # changes when the image does
    split: str = ""  # if the user's folders or lists give one
    group: str = ""  # shared by the images of one patient, burst or source photo

    @classmethod
    def at(cls, entry: os.DirEntry[str], domain: str, class_name: str, name: str, split: str = "") -> "ImageFile":
        stat = entry.stat(follow_symlinks=entry.is_file())  # a dead link is reported as a broken image
        # macOS spells an accented letter in two characters.
        domain, class_name, name = (unicodedata.normalize("NFC", text) for text in (domain, class_name, name))
        return cls(domain, class_name, name, entry.path, file_stamp(stat), split)


@dataclass(frozen=True)
class ImageIndex:
    """Images in a fixed order. One map from class names to labels serves all domains.

    Attributes:
        splits: train, val or test where the files are marked so, and otherwise empty.
        groups: Images of one group must stay on one side of any comparison. Empty for an image that has none.
        identify: Hashes a source's content, independently of its path and the decoder.
        domain_aliases: Other names that `data.target` may use.
        thread_safe: Whether `open` may be called from other threads.
        is_8_bit: Whether `open` is known to give only ordinary pictures, so that no scale has to be found.
        notes: For the user: how the files were read, and what was left out.
        container: The archive or parquet files that the images were unpacked from.
        listing, folder: For a user's own files: a hash of their listing, and the folder that their paths start from.
        group_unit: What a group is, such as patient or slide.
        question: What the user must answer before a domain is held out, if anything.
    """

    names: list[str]
    sources: list[str]
    splits: list[str]
    groups: list[str]
    labels: np.ndarray
    domains: np.ndarray
    class_names: list[str]
    domain_names: list[str]
    stamp: str
    open: Callable[[str], Picture]
    identify: Callable[[str], str]
    ignored_files: tuple[str, ...] = ()
    domain_aliases: dict[str, int] = field(default_factory=dict)
    thread_safe: bool = True
    is_8_bit: bool = False
    notes: tuple[str, ...] = ()
    container: str = ""
    listing: str = ""
    folder: str = ""
    group_unit: str = "group"
    question: str = ""

    @classmethod
    def of(
        cls,
        files: Iterable[ImageFile],
        open: Callable[[str], Picture] = open_picture,
        identify: Callable[[str], str] = file_hash,
        key: Callable[[str], tuple[str, str]] = name_key,
    ) -> "ImageIndex":
        """`key` is equal for the spellings of one class or domain."""
        ordered = sorted(files, key=lambda file: (normalize_path(file.name), file.name))
        domain_names = sorted({file.domain for file in ordered}, key=lambda name: (key(name), name))
        for first, second in pairwise(domain_names):
            if key(first) == key(second):
                raise DataError(
                    f"The folders {first!r} and {second!r} name the same domain. Merge them, or rename one."
                )
        class_names, labels = _number_classes(
            {(f"{file.domain}/{file.split}", file.class_name) for file in ordered}, key
        )
        domains = {name: number for number, name in enumerate(domain_names)}
        return cls(
            names=[file.name for file in ordered],
            sources=[file.source for file in ordered],
            splits=[file.split for file in ordered],
            groups=[file.group for file in ordered],
            labels=np.array([labels[file.class_name] for file in ordered], dtype=np.int64),
            domains=np.array([domains[file.domain] for file in ordered], dtype=np.int64),
            class_names=class_names,
            domain_names=domain_names,
            stamp=digest((file.source, file.stamp) for file in ordered),
            open=open,
            identify=identify,
        )

    def without(self, images: Iterable[int]) -> "ImageIndex":
        """The same index, with these images in no class and no domain, so that nothing draws them."""
        labels, domains, images = self.labels.copy(), self.domains.copy(), list(images)
        labels[images] = domains[images] = -1
        return replace(self, labels=labels, domains=domains)

    def only(self, images: Sequence[int]) -> "ImageIndex":
        """The index of these images alone, with their classes and domains numbered anew."""
        kept = list(images)
        classes, labels = np.unique(self.labels[kept], return_inverse=True)
        used_domains, domains = np.unique(self.domains[kept], return_inverse=True)
        return replace(
            self,
            names=[self.names[number] for number in kept],
            sources=[self.sources[number] for number in kept],
            splits=[self.splits[number] for number in kept],
            groups=[self.groups[number] for number in kept],
            labels=labels,
            domains=domains,
            class_names=[self.class_names[label] for label in classes],
            domain_names=[self.domain_names[domain] for domain in used_domains],
            domain_aliases={},
            stamp=digest((self.stamp, *kept)),
        )

    @property
    def has_files(self) -> bool:
        """Whether the sources are paths. Those of a Dataset or of generated images are not."""
        return self.identify is file_hash

    def relative_paths(self) -> list[str]:
        """Each image's path below the folder that holds them all. An image without a file of its own has its name."""
        if not self.has_files or (self.container and not any(map(has_image_suffix, self.sources))):
            return self.names
        top = os.path.commonpath([os.path.dirname(source) for source in self.sources])
        return [source[len(top) :].lstrip(os.sep).replace(os.sep, "/") for source in self.sources]

    def location(self, image: int) -> str:
        """Where the user finds an image: its path, or its name inside the archive or parquet files."""
        return f"{self.container}/{self.names[image]}" if self.container else self.sources[image]

    def labels_by_split(self) -> dict[str, list[int]]:
        """The classes in each of the splits that the files came with."""
        pairs = sorted(set(zip(self.splits, self.labels.tolist(), strict=True)))
        return {split: [label for other, label in pairs if other == split] for split, _ in pairs}


def _number_classes(
    classes: set[tuple[str, str]], key: Callable[[str], tuple[str, str]]
) -> tuple[list[str], dict[str, int]]:
    """Takes (parent folder, class) pairs. Returns the class names in label order, and each spelling's label.

    `Alarm Clock` in one folder is `alarm_clock` in another. But `a` and `A` side by side are two classes.
    """
    spellings = defaultdict(set)
    for parent, name in classes:
        spellings[parent, key(name)].add(name)
    side_by_side = {shared_key for (_, shared_key), names in spellings.items() if len(names) > 1}
    identities = {name: (key(name), name if key(name) in side_by_side else "") for _, name in sorted(classes)}
    shown = dict(sorted((identity, name) for name, identity in identities.items()))
    labels = {identity: label for label, identity in enumerate(shown)}
    return list(shown.values()), {name: labels[identity] for name, identity in identities.items()}
