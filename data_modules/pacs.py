"""PACS (Li et al., ICCV 2017): 7 classes as photos, art paintings, cartoons and sketches."""

from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from data_modules.domains import DomainsDataModule
from data_modules.errors import DataError, some
from data_modules.files import child, entries, locate, nearest, plain, read_lines, subfolders, unpacked
from data_modules.index import FolderScan, ImageIndex

DOMAINS = ("art_painting", "cartoon", "photo", "sketch")
DOWNLOAD = "https://drive.google.com/uc?id=1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd"


class PACS(DomainsDataModule):
    """PACS, leave one domain out. The test set is the whole target domain.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        lists: The folder with the official `<domain>_{train,crossval}_kfold.txt`. By default they are looked
            for under `root`, and without them the split is seeded.
        image_size: The side of the square images, in pixels.
    """

    title = "PACS"

    def __init__(self, root: str = "data", lists: str | None = None, image_size: int = 224, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)
        self.root = Path(root).expanduser().absolute()
        self.lists = None if lists is None else Path(lists).expanduser().absolute()

    def scan(self) -> ImageIndex:
        folder = locate(self.root, "PACS", _has_domains, "pacs", self.cache_dir)
        if folder is None:
            raise DataError(
                f"PACS was not found at {self.root}: no folder there holds {', '.join(DOMAINS)}. Download it "
                f"from {DOWNLOAD}, and set --data.root to the archive or the unpacked folder."
            )
        scan = FolderScan()
        for domain in DOMAINS:
            before = len(scan.files)
            for class_folder in subfolders(child(folder, domain) or folder):
                scan.add_class(class_folder, class_folder.name, domain)
            if len(scan.files) == before:
                raise DataError(f"{folder / domain} has no <class>/<image> files. Unpack PACS again.")
        return scan.index()

    @cached_property
    def _lists_folder(self) -> Path | None:
        where = self.lists or self.root
        if where.is_file() and self.lists is None:
            where = unpacked(where, self.cache_dir)
        folder = nearest(where, "the PACS lists", _with_lists) if where.is_dir() else None
        if folder is None and self.lists is not None:
            raise DataError(
                f"{self.lists} has no lists such as photo_train_kfold.txt. Set --data.lists to the folder "
                "that holds them, or leave it out for a seeded split."
            )
        return folder

    def split_source(self, domain: int) -> tuple[list[int], list[int]]:
        if self._lists_folder is None:
            split = super().split_source(domain)
            self.split_rule += " (no official lists found; --data.lists names their folder)"
            return split
        self.split_rule = "the official lists"
        name = self.scanned.domain_names[domain]
        paths = [self._lists_folder / f"{name}_{part}_kfold.txt" for part in ("train", "crossval")]
        train, val = (self._read_list(path, domain) for path in paths)
        if both := set(train) & set(val):
            listed = some(self.scanned.names[number] for number in sorted(both))
            raise DataError(f"{paths[0]} and {paths[1].name} both list {listed}. Restore the official lists.")
        return train, val

    def _read_list(self, path: Path, domain: int) -> list[int]:
        """Lines are `<domain>/<class>/<file> <label>`. The folder gives the class, so the label is not read."""
        if not path.is_file():
            raise DataError(f"{path} is missing. Put all of the official lists there, or none.")
        index = self.scanned
        numbers = {plain(index.names[n]): n for n in np.flatnonzero(index.domains == domain).tolist()}
        names = [line.rsplit(maxsplit=1)[0].replace("\\", "/") for line in read_lines(path)]
        keys = {name: plain("/".join(PurePosixPath(name).parts[-3:])) for name in names}
        if unknown := [name for name, key in keys.items() if key not in numbers]:
            raise DataError(
                f"{path} lists images that {index.domain_names[domain]} does not have: {some(unknown, 3)}. "
                "Each line must be `<domain>/<class>/<file> <label>`, for a complete copy of PACS."
            )
        return sorted({numbers[key] for key in keys.values()})


def _has_domains(folder: Path) -> bool:
    return {plain(domain) for domain in DOMAINS} <= {plain(path.name) for path in subfolders(folder)}


def _with_lists(folder: Path) -> list[Path]:
    return [folder] if any(entry.name.endswith("_train_kfold.txt") for entry in entries(folder)) else []
