"""Few-shot DomainNet (Du et al., ICLR 2021): classes of DomainNet (Peng et al., ICCV 2019) in six domains."""

from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Literal

import yaml

from data_modules.batches import SPLITS, Split
from data_modules.datasets.base import DataSet
from data_modules.datasets.locating import (
    listed_images,
    locate_file,
    locate_named,
    named_parquet_files,
    parquet_rows,
)
from data_modules.datasets.splits import ClassSplit, choose_domains, unrotated
from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import absolute, normalize_name, normalize_path, subfolders
from data_modules.storage.folders import FolderScan
from data_modules.storage.hub import cached_copy, is_hub_name
from data_modules.storage.index import ImageIndex
from data_modules.storage.options import LITERAL
from data_modules.storage.parquet import parquet_files
from data_modules.storage.tables.images import as_image_files

SERVER = "http://csr.bu.edu/ftp/visda/2019/multi-source"
OTHER_DATA_SETS = ("art_painting", "product")  # PACS has a sketch folder too, and Office-Home a clipart one
CHECKSUMS = {  # of each domain's archive, training list and test list
    "clipart": (
        "cd0d8f2d77a4e181449b78ed62bccf1e",
        "b4349693a7f9c05c53955725c47ed6cb",
        "f5ddbcfd657a3acf9d0f7da10db22565",
    ),
    "infograph": (
        "720380b86f9e6ab4805bb38b6bd135f8",
        "379b50054f4ac2018dca4f89421b92d9",
        "779626b50869edffe8ea6941c3755c71",
    ),
    "painting": (
        "1ae32cdb4f98fe7ab5eb0a351768abfd",
        "7db0e7ca73ad9982f6e1f7f3ef372c0a",
        "232b35dc53f26d414686ae579e38d9b5",
    ),
    "quickdraw": (
        "bdc1b6f09f277da1a263389efe0c7a66",
        "b732ced3939ac8efdd8c0a889dca56cc",
        "c1a828fdfe216fb109f1c0083a252c6f",
    ),
    "real": (
        "dcc47055e8935767784b7162e7c7cca6",
        "8ebf02c2075fadd564705f0dc7cd6291",
        "6098816791c3ebed543c71ffa11b9054",
    ),
    "sketch": (
        "658d8009644040ff7ce30bb2e820850f",
        "1233bd18aa9a8a200bf4cecf1c34ef3e",
        "d8a222e4672cfd585298aa14d02ea441",
    ),
}


class DomainNetDataSet(DataSet):
    """Few-shot DomainNet. Only the images in the official lists are used: the folders also hold duplicates.

    Only the `target` and `sources` domains are read or downloaded, since all six take 18 GB.

    Args:
        root: A folder with the domains, as folders or zips, or a folder above them.
        lists: The folder with `<domain>_{train,test}.txt`. By default they are looked for under `root`.
        split: `disjoint`, or the paper's tables as `printed`, where some test classes are trained on too.
    """

    title = "Few-shot DomainNet"
    downloadable = "it (18 GB for all domains)"

    def __init__(
        self,
        root: str = "data",
        lists: str | None = None,
        split: Literal["disjoint", "printed"] = "disjoint",
        *,
        target: str | None = None,
        sources: list[str] | None = None,
    ) -> None:
        self.hub_name = root if is_hub_name(root) else None
        self.root = absolute(root)
        self.lists = absolute(lists or root)
        self.split = split
        self.named_domains = (target, sources)

    @cached_property
    def _split_names(self) -> dict[Split, list[str]]:
        splits = yaml.safe_load(files("data_modules.datasets").joinpath("domainnet_classes.yaml").read_bytes())
        if self.split not in splits:
            raise DataError(f"data.split is {self.split!r}. Choose one of: {', '.join(splits)}.")
        return dict(splits[self.split])

    def _needed_domains(self) -> list[str]:
        names = list(CHECKSUMS)
        target, sources = choose_domains(self.title, names, *self.named_domains)
        return [names[number] for number in sorted([target, *sources])]

    def download(self, cache_dir: Path, mirror: str | None) -> None:
        downloads = []
        for domain in self._needed_domains():
            archive, *lists = CHECKSUMS[domain]
            if locate_named(self.root, domain, cache_dir, not_beside=OTHER_DATA_SETS) is None:
                folder = f"{SERVER}/groundtruth" if domain in ("clipart", "painting") else SERVER
                downloads.append(Download(f"{folder}/{domain}.zip", f"{domain}.zip", archive))
            for name, md5 in zip(_list_names(domain), lists, strict=True):
                downloads.append(Download(f"{SERVER}/domainnet/txt/{name}", name, md5))
        fetch(downloads, self.root, mirror)

    def scan(self, cache_dir: Path) -> ImageIndex:
        wanted = {normalize_name(name) for names in self._split_names.values() for name in names}
        if self.hub_name is not None:
            return self._scan_parquet(parquet_files(cached_copy(self.hub_name, cache_dir)), wanted, cache_dir)
        try:
            return self._scan_folders(wanted, cache_dir)
        except DataNotFound:
            if files := named_parquet_files(self.root, "DomainNet"):
                return self._scan_parquet(files, wanted, cache_dir)
            raise

    def _scan_parquet(self, files: list[Path], wanted: set[str], cache_dir: Path) -> ImageIndex:
        """The rows stand in for the official lists."""
        domains = self._needed_domains()
        rows = [row for row in parquet_rows(files, cache_dir) if normalize_name(row.label) in wanted]
        if absent := set(domains) - {row.domain for row in rows}:
            raise DataError(f"{files[0].parent} has no images of {truncated_list(sorted(absent))}. Give another copy.")
        return ImageIndex.of(as_image_files([row for row in rows if row.domain in domains], LITERAL))

    def _scan_folders(self, wanted: set[str], cache_dir: Path) -> ImageIndex:
        scan = FolderScan()
        for domain in self._needed_domains():
            folder = locate_named(self.root, domain, cache_dir, not_beside=OTHER_DATA_SETS)
            lists = [locate_file(self.lists, name, cache_dir) for name in _list_names(domain)]
            if folder is None or None in lists:
                absent = f"{domain}/ or {domain}.zip" if folder is None else " and ".join(_list_names(domain))
                raise DataNotFound(
                    f"DomainNet's {absent} was not found at {self.lists if folder else self.root}. Set "
                    "--data.root and --data.lists, or name the domains that you have with --data.sources."
                )
            listed = {key: name for path in filter(None, lists) for key, name in listed_images(path).items()}
            start = len(scan.files)
            for class_folder in subfolders(folder):
                if normalize_name(class_folder.name) in wanted:
                    scan.add_class(class_folder, class_folder.name, domain)
            found = {normalize_path(file.name): file for file in scan.files[start:]}
            needed = [key for key in listed if key.count("/") != 2 or key.split("/")[1] in wanted]
            if missing := [listed[key] for key in needed if key not in found]:
                raise DataError(
                    f"{folder} lacks images that its lists name: {truncated_list(missing, 3)}. Unpack it again."
                )
            scan.files[start:] = [found[key] for key in needed]
        return scan.index()

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        labels = {normalize_name(name): label for label, name in enumerate(index.class_names)}
        names = self._split_names
        rule = f"the {self.split} classes"
        if leaked := [name for name in names["test"] if name in names["train"] + names["val"]]:
            rule += f". WARNING: it leaks {len(leaked)} test classes into training or validation"
        if absent := [name for split in SPLITS for name in names[split] if normalize_name(name) not in labels]:
            rule += f"; no images of {truncated_list(absent)}"
        keys = {split: map(normalize_name, names[split]) for split in SPLITS}
        present = {split: sorted(labels[key] for key in keys[split] if key in labels) for split in SPLITS}
        return ClassSplit(unrotated(present), rule)


def _list_names(domain: str) -> tuple[str, str]:
    return f"{domain}_train.txt", f"{domain}_test.txt"
