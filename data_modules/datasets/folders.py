"""The user's own images: folders, a CSV file that lists them, or parquet files."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from data_modules.batches import SPLITS
from data_modules.datasets.base import DataSet
from data_modules.datasets.splits import ClassSplit, SourceSplit, check_disjoint_classes, unrotated
from data_modules.datasets.within import WithinSplit, within_split
from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.seeding import shuffled
from data_modules.storage.archives import unpacked
from data_modules.storage.files import absolute, normalize_name
from data_modules.storage.hub import cached_copy, is_hub_name
from data_modules.storage.index import FolderScan, ImageIndex
from data_modules.storage.layouts import scan_tree
from data_modules.storage.parquet import is_parquet, parquet_files, read_parquet
from data_modules.storage.spreadsheet import is_csv, read_csv
from data_modules.storage.tables import as_image_files

Subfolders = Literal["same_class", "own_class"]
MIN_SHARED = 0.1  # domains have at least this fraction of the classes in common; a stray `misc` in two does not count
FEW_CLASSES = (
    "For these very classes, train an ordinary classifier with --config folder_classes.yaml, or label images "
    "without training: mnorm predict --support FOLDER."
)


class FolderDataSet(DataSet):
    """Images as <class>/<image> or <domain>/<class>/<image>, split by any train, val and test folders or by seed.

    Args:
        subfolders: Whether the folders inside a class folder belong to that class, or each is a class of its own.
        needs_domains: Whether the setting holds out a domain, so that the classes are on the second level.
    """

    title = "Image folders"

    def __init__(
        self, root: str, split_folders: bool = True, subfolders: Subfolders | None = None, needs_domains: bool = False
    ) -> None:
        if subfolders not in (None, *get_args(Subfolders)):
            raise DataError(f"data.subfolders is {subfolders!r}. Choose one of: {', '.join(get_args(Subfolders))}.")
        self.hub_name = root if is_hub_name(root) else None
        self.root = absolute(root)
        self._is_table = False
        self.split_folders = split_folders
        self.subfolders = subfolders
        self.needs_domains = needs_domains

    def scan(self, cache_dir: Path) -> ImageIndex:
        root = self.root if self.hub_name is None else cached_copy(self.hub_name, cache_dir)
        if not root.exists():
            raise DataNotFound(
                f"{root} does not exist. Set --data.root to the folder, archive or table of your images."
            )
        try:
            if not (is_csv(root) or is_parquet(root)):
                return self._scan_folder(root if root.is_dir() else unpacked(root, cache_dir))
        except DataError:
            if not parquet_files(root):
                raise
        self._is_table = True
        return ImageIndex.of(
            read_csv(root) if is_csv(root) else as_image_files(read_parquet(parquet_files(root), cache_dir))
        )

    def _scan_folder(self, folder: Path) -> ImageIndex:
        scan = FolderScan()
        if self.subfolders == "same_class":
            scan_tree(folder, scan, class_depth=2 if self.needs_domains else 1)
        else:
            layout = "<domain>/<class>" if self.needs_domains else "<class>"
            scan_tree(folder, scan, advice=f"With --data.subfolders same_class, all below a {layout} belongs to it.")
        index = scan.index()
        return replace(index, notes=(*index.notes, *self._other_reading(index)))

    def _other_reading(self, index: ImageIndex) -> list[str]:
        """Classes whose subfolders have the same names, such as front and back, look exactly like domains."""
        if self.needs_domains or self._is_table or self.subfolders is not None or len(index.domain_names) < 2:
            return []
        return [
            f"If {truncated_list(index.domain_names, 3)} are classes, not domains, pass --data.subfolders same_class."
        ]

    def more_classes_advice(self, index: ImageIndex) -> str:
        advice = super().more_classes_advice(index)
        if self.split_folders and set(index.splits) == {"train", "test"}:
            advice = "Add classes: the test folder needs 2, and the train folder 6, of which a third validate."
        return " ".join([advice, *self._other_reading(index), FEW_CLASSES])

    def check_layout(self, index: ImageIndex) -> None:
        """Read as domains, <class>/<shoot>/<image> would put shoots of one class into training and into the test."""
        if self._is_table or self.subfolders == "own_class" or len(index.domain_names) < 2:
            return
        labels, _ = np.unique(np.stack([index.labels, index.domains]), axis=1)
        shared = int((np.bincount(labels) > 1).sum())
        if shared < MIN_SHARED * len(index.class_names):
            preset = "use folder_fewshot.yaml with" if self.needs_domains else "pass"
            raise DataError(
                f"In {self.root}, the folders {truncated_list(index.domain_names, 3)} share "
                f"{f'only {shared}' if shared else 'none'} of their {len(index.class_names):,} subfolders' names, so "
                f"they are not domains. If they are the classes, {preset} --data.subfolders same_class. If each "
                "subfolder is a class of its own, pass --data.subfolders own_class."
            )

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

    def split_within(self, index: ImageIndex, sources: list[int], seed: int) -> WithinSplit:
        return within_split(index, sources, seed, self.split_folders)

    def no_domains_message(self) -> str:
        return (
            f"{self.hub_name or self.root} has classes, and no domains to hold out. Arrange it as "
            "<domain>/<class>/<image> with two domains or more, or use folder_classes.yaml or folder_fewshot.yaml."
        )
