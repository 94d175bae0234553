"""What a run made of a user's files. It is stored with the run, so that a later reader cannot change the experiment."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_modules.seeding import digest
from data_modules.storage.decoding import Picture
from data_modules.storage.files import file_hash, file_stamp
from data_modules.storage.index import ImageIndex

MARK = "mnorm_images_format"
FORMAT = 1


class StoredImage(NamedTuple):
    """One image.

    Attributes:
        path: From the folder of the data.
        name, marked_split, group: As in `ImageIndex`. The last two are what the files say.
        label, domain: Places in `StoredIndex.class_names` and `domain_names`.
        duplicate_group: Equal for the copies of an image, and for the images of a group.
    """

    path: str
    name: str
    label: int
    domain: int
    marked_split: str
    group: str
    duplicate_group: int


@dataclass(frozen=True)
class StoredIndex:
    """The images of a run, and its splits.

    Attributes:
        listing: From `digest_of_listing`. The labels, domains and groups hold as long as it stays the same.
        contents: A hash of all images' bytes. The splits hold as long as it and the `target` stay the same too.
        splits: The numbers of each split's images.
    """

    listing: str
    contents: str
    target: str | None
    class_names: list[str]
    domain_names: list[str]
    ignored_files: list[str]
    notes: list[str]
    split_rule: str
    splits: dict[str, list[int]]
    images: list[StoredImage]
    group_unit: str = "group"

    def as_bytes(self) -> bytes:
        return json.dumps({MARK: FORMAT} | asdict(self)).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "StoredIndex":
        fields = json.loads(content)
        if fields.pop(MARK) != FORMAT:
            raise ValueError("it has a newer format")
        return cls(**fields | {"images": [StoredImage(*image) for image in fields["images"]]})

    def index_in(self, folder: Path, open: Callable[[str], Picture]) -> ImageIndex | None:
        """None if an image is not where it was, as seen from `folder`."""
        sources = [os.path.normpath(folder / image.path) for image in self.images]
        if not all(map(os.path.exists, sources)):
            return None
        return ImageIndex(
            names=[image.name for image in self.images],
            sources=sources,
            splits=[image.marked_split for image in self.images],
            groups=[image.group for image in self.images],
            labels=np.array([image.label for image in self.images], np.int64),
            domains=np.array([image.domain for image in self.images], np.int64),
            class_names=self.class_names,
            domain_names=self.domain_names,
            stamp=digest((source, file_stamp(os.stat(source))) for source in sources),
            open=open,
            identify=file_hash,
            ignored_files=tuple(self.ignored_files),
            notes=tuple(self.notes),
            group_unit=self.group_unit,
        )


def digest_of_listing(image_names: Iterable[str], tables: Iterable[Path]) -> str:
    """A hash of all that a reader goes by: where the images lie, and what the tables say."""
    return digest([*sorted(image_names), *sorted(map(file_hash, tables))])
