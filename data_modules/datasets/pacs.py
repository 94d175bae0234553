"""PACS (Li et al., ICCV 2017): 7 classes as photos, art paintings, cartoons and sketches."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.datasets.named_domains import NamedDomainsDataModule
from data_modules.errors import DataError, truncated_list
from data_modules.settings.base import absolute
from data_modules.storage.downloading import google_drive
from data_modules.storage.files import canonical, listed_images, locate_file


class PACS(NamedDomainsDataModule):
    """PACS, leave one domain out. The test set is the whole target domain.

    Args:
        lists: The folder with the official `<domain>_{train,crossval}_kfold.txt`. By default they are looked
            for under `root`, and without them the split is seeded.
    """

    title = "PACS"
    domain_names = ("art_painting", "cartoon", "photo", "sketch")
    archive = google_drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "PACS.zip", "fd5db817f7cdafeef3bfd525aaf9b42e")

    def __init__(self, root: str = "data", lists: str | None = None, **kwargs: Any) -> None:
        super().__init__(root=root, **kwargs)
        self.lists = None if lists is None else absolute(lists)

    @cached_property
    def _lists_folder(self) -> Path | None:
        name = f"{self.spec['sources'][0]}_train_kfold.txt"
        if found := locate_file(self.lists or self.root, name, self.cache_dir):
            return found.parent
        if self.lists is not None:
            raise DataError(
                f"{self.lists} has no {name}. Set --data.lists to the folder "
                "of the lists, or leave it out for a seeded split."
            )
        return None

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
            listed = truncated_list(self.scanned.names[number] for number in sorted(both))
            raise DataError(f"{paths[0]} and {paths[1].name} both list {listed}. Restore the official lists.")
        return train, val

    def _read_list(self, path: Path, domain: int) -> list[int]:
        if not path.is_file():
            raise DataError(f"{path} is missing. Put all of the official lists there, or none.")
        index, listed = self.scanned, listed_images(path)
        numbers = {canonical(index.names[n]): n for n in np.flatnonzero(index.domains == domain).tolist()}
        if unknown := [name for key, name in listed.items() if key not in numbers]:
            raise DataError(
                f"{path} lists images that {index.domain_names[domain]} does not have: {truncated_list(unknown, 3)}. "
                "Each line must be `<domain>/<class>/<file> <label>`, for a complete copy of PACS."
            )
        return sorted(numbers[key] for key in listed)
