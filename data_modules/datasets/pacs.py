"""PACS (Li et al., ICCV 2017): 7 classes as photos, art paintings, cartoons and sketches."""

from pathlib import Path

import numpy as np

from data_modules.datasets.named_domains import NamedDomainsDataSet
from data_modules.datasets.splits import SourceSplit, seeded_source_split
from data_modules.errors import DataError, truncated_list
from data_modules.storage.downloading import google_drive
from data_modules.storage.files import absolute, listed_images, locate_file, normalize_path
from data_modules.storage.index import ImageIndex


class PACSDataSet(NamedDomainsDataSet):
    """Split by the official lists, if they are in `lists` or under `root`, and otherwise by seed."""

    title = "PACS"
    domain_names = ("art_painting", "cartoon", "photo", "sketch")
    on_hub = "hf://datasets/flwrlabs/pacs@394113073258ead631f617d2e13bb377c0715c4b"
    archive = google_drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "PACS.zip", "fd5db817f7cdafeef3bfd525aaf9b42e")

    def __init__(self, root: str, lists: str | None = None) -> None:
        super().__init__(root)
        self.lists = None if lists is None else absolute(lists)

    def split_sources(self, index: ImageIndex, sources: list[int], seed: int, cache_dir: Path) -> SourceSplit:
        name = f"{index.domain_names[sources[0]]}_train_kfold.txt"
        if found := locate_file(self.lists or self.root, name, cache_dir):
            images = {domain: _official_split(found.parent, index, domain) for domain in sources}
            return SourceSplit(images, "the official lists")
        if self.lists is not None:
            raise DataError(
                f"{self.lists} has no {name}. Set --data.lists to the folder "
                "of the lists, or leave it out for a seeded split."
            )
        images, rule = seeded_source_split(index, sources, seed)
        return SourceSplit(images, f"{rule} (no official lists found; --data.lists names their folder)")


def _official_split(folder: Path, index: ImageIndex, domain: int) -> tuple[list[int], list[int]]:
    paths = [folder / f"{index.domain_names[domain]}_{part}_kfold.txt" for part in ("train", "crossval")]
    train, val = (_read_list(path, index, domain) for path in paths)
    if both := set(train) & set(val):
        listed = truncated_list(index.names[number] for number in sorted(both))
        raise DataError(f"{paths[0]} and {paths[1].name} both list {listed}. Restore the official lists.")
    return train, val


def _read_list(path: Path, index: ImageIndex, domain: int) -> list[int]:
    if not path.is_file():
        raise DataError(f"{path} is missing. Put all of the official lists there, or none.")
    listed = listed_images(path)
    numbers = {normalize_path(index.names[n]): n for n in np.flatnonzero(index.domains == domain).tolist()}
    if unknown := [name for key, name in listed.items() if key not in numbers]:
        raise DataError(
            f"{path} lists images that {index.domain_names[domain]} does not have: {truncated_list(unknown, 3)}. "
            "Check that your copy of PACS is complete, and that each line is `<domain>/<class>/<file> <label>`."
        )
    return sorted(numbers[key] for key in listed)
