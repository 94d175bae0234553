"""The user's own image folders."""

from pathlib import Path

import numpy as np

from data_modules.batches import SPLITS
from data_modules.datasets.base import DataSet
from data_modules.datasets.splits import ClassSplit, SourceSplit, check_disjoint_classes, unrotated
from data_modules.errors import DataError, DataNotFound
from data_modules.seeding import shuffled
from data_modules.storage.files import absolute, normalize_name, unpacked
from data_modules.storage.index import FolderScan, ImageIndex
from data_modules.storage.layouts import scan_tree


class FolderDataSet(DataSet):
    """Images as <class>/<image> or <domain>/<class>/<image>, split by any train, val and test folders or by seed."""

    title = "Image folders"

    def __init__(self, root: str, split_folders: bool = True) -> None:
        self.root = absolute(root)
        self.split_folders = split_folders

    def scan(self, cache_dir: Path) -> ImageIndex:
        if not self.root.exists():
            raise DataNotFound(f"{self.root} does not exist. Set --data.root to the folder or archive of your images.")
        scan = FolderScan()
        scan_tree(self.root if self.root.is_dir() else unpacked(self.root, cache_dir), scan)
        return scan.index()

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        given = index.labels_by_split()
        if len(given) == 1 or not self.split_folders:
            return super().split_classes(index, seed)

        fix = "--data.split_folders false pools the folders and splits the classes by seed."
        if "" in given or "train" not in given or "test" not in given:
            raise DataError(f"{self.root} needs all of its images in train, test and optionally val folders. {fix}")
        labels = {split: given[split] for split in SPLITS if split in given}
        check_disjoint_classes(index, labels, self.root, fix)
        if "val" in labels:
            return ClassSplit(unrotated(labels), "the train, val and test folders")
        order = shuffled({label: normalize_name(index.class_names[label]) for label in labels["train"]}, seed)
        labels["val"], labels["train"] = sorted(order[: len(order) // 3]), sorted(order[len(order) // 3 :])
        rule = f"the test folder; a third of train's classes drawn for validation, seed {seed}"
        return ClassSplit(unrotated(labels), rule)

    def split_sources(self, index: ImageIndex, sources: list[int], seed: int, cache_dir: Path) -> SourceSplit:
        splits = np.array(index.splits)

        def images(source: int, split: str) -> list[int]:
            return list(np.flatnonzero((index.domains == source) & (splits == split)).tolist())

        given = {source: (images(source, "train"), images(source, "val")) for source in sources}
        if self.split_folders and all(train and val for train, val in given.values()):
            return SourceSplit(given, "the sources' train and val folders; all of the target is tested")
        return super().split_sources(index, sources, seed, cache_dir)

    def no_domains_message(self) -> str:
        return (
            f"{self.root} holds <class>/<image>, and no domains. Arrange it as <domain>/<class>/<image> with "
            "two domains or more, or use folder_fewshot_cosine.yaml."
        )
