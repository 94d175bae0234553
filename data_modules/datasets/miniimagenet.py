"""miniImageNet (Vinyals et al., NeurIPS 2016), in the split of Ravi & Larochelle (ICLR 2017)."""

from pathlib import Path

from data_modules.batches import SPLITS
from data_modules.datasets.base import DataSet
from data_modules.datasets.locating import locate, locate_file
from data_modules.datasets.splits import ClassSplit, check_disjoint_classes, unrotated
from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.archives import unpacked
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.files import absolute, child, normalize_name, subfolders
from data_modules.storage.folders import FolderScan
from data_modules.storage.index import ImageFile, ImageIndex
from data_modules.storage.options import SPLIT_NAMES, ReadingOptions
from data_modules.storage.tables.formats import given_tables

CLASSES = {"train": 64, "val": 16, "test": 20}
IMAGES = 60_000


class MiniImageNetDataSet(DataSet):
    """miniImageNet, as train, val and test folders, or as one folder of images with the three CSV files.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        lists: The folder with train.csv, val.csv and test.csv, if they are not with the images.
    """

    title = "miniImageNet"
    tests_on_imagenet = True

    def __init__(self, root: str = "data", lists: str | None = None) -> None:
        self.root = absolute(root)
        self.lists = None if lists is None else absolute(lists)

    def preprocessing(self, image_size: int) -> Preprocessing:
        return Preprocessing(image_size, resample="lanczos")

    def scan(self, cache_dir: Path) -> ImageIndex:
        scan = FolderScan()
        if self.lists is not None and self.root.exists():
            lists = locate_file(self.lists, "train.csv", cache_dir) or self.lists / "train.csv"
            self._scan_listed(self.root if self.root.is_dir() else unpacked(self.root, cache_dir), lists, scan)
        elif (folder := locate(self.root, self.title, _is_miniimagenet, self.title, cache_dir)) is None:
            raise DataNotFound(
                f"miniImageNet was not found at {self.root}. It is derived from ImageNet, so it cannot be "
                "downloaded for you. Set --data.root to a folder with train/, val/ and test/, each holding class "
                "folders, or with the images beside train.csv, val.csv and test.csv."
            )
        elif splits := _split_folders(folder):
            for split, split_folder in splits.items():
                for class_folder in subfolders(split_folder):
                    scan.add_class(class_folder, class_folder.name, split=split)
        else:
            self._scan_listed(child(folder, "images") or folder, folder / "train.csv", scan)
        return scan.index()

    def _scan_listed(self, folder: Path, train_list: Path, scan: FolderScan) -> None:
        found = {entry.name.casefold(): entry for _, entry in scan.walk(folder)}
        for split in SPLITS:
            rows = _labels(path := train_list.with_name(f"{split}.csv"))
            if missing := [name for name in rows if name.casefold() not in found]:
                raise DataError(
                    f"{path} lists images that are not in {folder}: {truncated_list(missing, 3)}. "
                    "Set --data.root to the folder of the images, and --data.lists to the folder of their CSV files."
                )
            for name, label in rows.items():
                scan.files.append(ImageFile.at(found[name.casefold()], "", label, f"{label}/{name}", split))

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        given = index.labels_by_split()
        labels = {split: given.get(split, []) for split in SPLITS}
        fix = "This may be the classification data set of the same name. Get the few-shot one."
        check_disjoint_classes(index, labels, self.root, fix)
        rule = "as given"
        if {split: len(labels[split]) for split in SPLITS} != CLASSES or len(index.names) != IMAGES:
            rule += f"; {len(index.names):,} images, not the published 64/16/20 classes of 600"
        return ClassSplit(unrotated(labels), rule)


def _split_folders(folder: Path) -> dict[str, Path]:
    splits = {
        SPLIT_NAMES[key]: path for path in subfolders(folder) if (key := normalize_name(path.name)) in SPLIT_NAMES
    }
    return splits if len(splits) == len(SPLITS) and all(map(subfolders, splits.values())) else {}


def _is_miniimagenet(folder: Path) -> bool:
    return bool(_split_folders(folder)) or all((folder / f"{split}.csv").is_file() for split in SPLITS)


def _labels(path: Path) -> dict[str, str]:
    """Each file's class, from the columns `filename` and `label`."""
    if not path.is_file():
        raise DataError(f"{path} is missing. Set --data.lists to the folder with train.csv, val.csv and test.csv.")
    rows = given_tables(path, ReadingOptions(), "path", "label")[0].rows()
    if short := [row.line for row in rows if not (row.path and row.label)]:
        raise DataError(f"Line {short[0]} of {path} lacks a filename or label. Complete or delete it.")
    return {row.path: row.label for row in rows}
