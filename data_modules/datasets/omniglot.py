"""Omniglot (Lake et al., Science 2015): 1,623 handwritten characters, 20 drawings of each."""

import re
from pathlib import Path

from data_modules.batches import SPLITS
from data_modules.datasets.base import DataSet
from data_modules.datasets.locating import locate_named
from data_modules.datasets.splits import ClassSplit, TaskClass, check_disjoint_classes, seeded_class_split
from data_modules.errors import DataError, DataNotFound
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import absolute, normalize_name, read_lines, subfolders
from data_modules.storage.folders import FolderScan
from data_modules.storage.index import ImageIndex

PARTS = ("images_background", "images_evaluation")
CHARACTERS = {"train": 1100, "val": 100, "test": 423}


class OmniglotDataSet(DataSet):
    """Omniglot, with each rotation by 90° a class of its own. Characters are split before they are rotated.

    Args:
        root: A folder that holds images_background and images_evaluation, as folders or zips, or one above it.
        lists: A folder with Vinyals' train.txt, val.txt and test.txt. By default the split is 1,100/100/423.
    """

    title = "Omniglot"
    downloadable = "it"

    def __init__(self, root: str = "data", lists: str | None = None) -> None:
        self.root = absolute(root)
        self.lists = None if lists is None else absolute(lists)

    def preprocessing(self, image_size: int) -> Preprocessing:
        return Preprocessing(image_size, channels=1, resample="lanczos", invert=True)

    def download(self, cache_dir: Path, mirror: str | None) -> None:
        from torchvision.datasets import Omniglot as Official

        files = [Download(f"{Official.download_url_prefix}/{p}.zip", f"{p}.zip", Official.zips_md5[p]) for p in PARTS]
        fetch(files, self.root, mirror)

    def scan(self, cache_dir: Path) -> ImageIndex:
        scan = FolderScan()
        for part in PARTS:
            folder = locate_named(self.root, part, cache_dir)
            if folder is None:
                raise DataNotFound(
                    f"Omniglot's {part} was not found at {self.root}. Set --data.root to the folder that holds "
                    f"{' and '.join(PARTS)}, as folders or zips."
                )
            for alphabet in subfolders(folder):
                for character in subfolders(alphabet):
                    scan.add_class(character, f"{alphabet.name}/{character.name}")
        return scan.index()

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        if self.lists is not None:
            return _listed_split(self.lists, index)
        if (found := len(index.class_names)) != sum(CHARACTERS.values()):
            raise DataError(
                f"Omniglot has 1,623 characters, but {self.root} holds {found:,}. Download it again, "
                "or name the characters of each split with --data.lists."
            )
        characters, rule = seeded_class_split(index, seed, CHARACTERS["train"], CHARACTERS["val"])
        rotated = {
            split: [TaskClass(label, turns) for label, _ in classes for turns in range(4)]
            for split, classes in characters.items()
        }
        return ClassSplit(rotated, f"{rule}, then each in 4 rotations")


def _listed_split(folder: Path, index: ImageIndex) -> ClassSplit:
    classes = {split: _read_list(folder / f"{split}.txt", index) for split in SPLITS}
    labels = {split: [label for label, _ in classes[split]] for split in SPLITS}
    check_disjoint_classes(index, labels, folder, "Keep all rotations of a character in one list.")
    return ClassSplit(classes, "the lists in data.lists")


def _read_list(path: Path, index: ImageIndex) -> list[TaskClass]:
    if not path.is_file():
        raise DataError(f"{path} is missing. Set --data.lists to a folder with train.txt, val.txt, test.txt.")
    labels = {normalize_name(name): label for label, name in enumerate(index.class_names)}
    classes = set()
    for line in read_lines(path):
        match = re.fullmatch(r"(.+)/rot(000|090|180|270)", line.replace("\\", "/"))
        if match is None or normalize_name(match[1]) not in labels:
            raise DataError(
                f"{path} lists {line!r}, which is not a character in this copy of Omniglot. "
                "Lines must look like Greek/character01/rot090."
            )
        classes.add(TaskClass(labels[normalize_name(match[1])], int(match[2]) // 90))
    return sorted(classes)
