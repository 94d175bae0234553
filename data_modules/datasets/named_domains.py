"""PACS and Office-Home: <domain>/<class>/<image> or parquet files, with domains known by name."""

from pathlib import Path

import numpy as np

from data_modules.datasets.base import DataSet
from data_modules.datasets.locating import (
    listed_images,
    locate,
    locate_file,
    named_parquet_files,
    parquet_rows,
)
from data_modules.datasets.splits import SourceSplit, seeded_source_split
from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.downloading import Download, fetch, google_drive
from data_modules.storage.files import absolute, child, normalize_name, normalize_path, subfolders
from data_modules.storage.folders import FolderScan, add_tree
from data_modules.storage.hub import cached_copy, download_from_hub, is_hub_name
from data_modules.storage.index import ImageIndex
from data_modules.storage.options import LITERAL
from data_modules.storage.parquet import is_parquet, parquet_files
from data_modules.storage.tables.images import as_image_files


class NamedDomainsDataSet(DataSet):
    """Finds the folder at or below `root` that holds all of `domain_names`, in any spelling.

    Args:
        root: The data set's folder, a folder above it, its archive or its parquet files.
    """

    downloadable = "it"
    domain_names: tuple[str, ...]
    on_hub: str
    archive: Download

    def __init__(self, root: str = "data") -> None:
        self.hub_name = root if is_hub_name(root) else None
        self.root = absolute(root)

    def download(self, cache_dir: Path, mirror: str | None) -> None:
        """From the Hub, or else the authors' archive. A mirror has the archive."""
        if mirror is None:
            try:
                return download_from_hub(self.on_hub, self.root / self.title)
            except DataError as error:
                print(f"{error}\nTrying the authors' archive.", flush=True)
        fetch([self.archive], self.root, mirror)

    def scan(self, cache_dir: Path) -> ImageIndex:
        if self.hub_name is not None:
            return self._scan_parquet(parquet_files(cached_copy(self.hub_name, cache_dir)), cache_dir)
        folder = (
            None if is_parquet(self.root) else locate(self.root, self.title, self._has_domains, self.title, cache_dir)
        )
        if folder is None:
            if files := named_parquet_files(self.root, self.title):
                return self._scan_parquet(files, cache_dir)
            raise DataNotFound(
                f"{self.title} was not found at {self.root}: no folder there holds {', '.join(self.domain_names)}. "
                "Set --data.root to its folder, archive or parquet files."
            )
        scan = FolderScan()
        for domain in self.domain_names:
            domain_folder = child(folder, domain) or folder
            add_tree(domain_folder, list(scan.walk(domain_folder)), scan, domain=domain)
        return scan.index()

    def _scan_parquet(self, files: list[Path], cache_dir: Path) -> ImageIndex:
        rows, names = parquet_rows(files, cache_dir), {normalize_name(name): name for name in self.domain_names}
        if (found := {normalize_name(row.domain) for row in rows}) != names.keys():
            raise DataError(
                f"{files[0]} is not {self.title}, which has the domains {', '.join(self.domain_names)}. This has "
                f"{truncated_list(sorted(found)) or 'none'}. Set --data.root to another copy."
            )
        renamed = [row._replace(domain=names[normalize_name(row.domain)]) for row in rows]
        return ImageIndex.of(as_image_files(renamed, LITERAL))

    def _has_domains(self, folder: Path) -> bool:
        return set(map(normalize_name, self.domain_names)) <= {normalize_name(path.name) for path in subfolders(folder)}


class OfficeHomeDataSet(NamedDomainsDataSet):
    """Office-Home (Venkateswara et al., CVPR 2017): 65 classes as art, clip art, product and real-world photos."""

    title = "Office-Home"
    domain_names = ("art", "clipart", "product", "real_world")
    on_hub = "hf://datasets/flwrlabs/office-home"
    archive = google_drive("1uY0pj7oFsjMxRwaD3Sxy0jgel0fsYXLC", "OfficeHome.zip", "b1c14819770c4448fd5b6d931031c91c")


class PACSDataSet(NamedDomainsDataSet):
    """PACS (Li et al., ICCV 2017): 7 classes as photos, art paintings, cartoons and sketches.

    Args:
        lists: The folder with the official `<domain>_{train,crossval}_kfold.txt`. By default they are looked
            for under `root`, and without them the split is seeded.
    """

    title = "PACS"
    domain_names = ("art_painting", "cartoon", "photo", "sketch")
    on_hub = "hf://datasets/flwrlabs/pacs@394113073258ead631f617d2e13bb377c0715c4b"
    archive = google_drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd", "PACS.zip", "fd5db817f7cdafeef3bfd525aaf9b42e")

    def __init__(self, root: str = "data", lists: str | None = None) -> None:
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
