"""Omniglot (Lake et al., Science 2015): 1,623 handwritten characters, 20 drawings of each."""

import re
from pathlib import Path
from typing import Any

from data_modules.batches import SPLITS, Split
from data_modules.errors import DataError, DataNotFound
from data_modules.sampling.episodes import TaskClass
from data_modules.settings.base import absolute
from data_modules.settings.few_shot import FewShotDataModule
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import locate_named, plain, read_lines, subfolders
from data_modules.storage.index import FolderScan, ImageIndex

PARTS = ("images_background", "images_evaluation")
CHARACTERS = {"train": 1100, "val": 100, "test": 423}


class Omniglot(FewShotDataModule):
    """Omniglot, with each rotation by 90° a class of its own. Characters are split before they are rotated.

    Args:
        root: A folder that holds images_background and images_evaluation, as folders or zips, or one above it.
        lists: A folder with Vinyals' train.txt, val.txt and test.txt. By default the split is 1,100/100/423.
        image_size: The side of the square images, in pixels.
    """

    title = "Omniglot"
    downloadable = "it"

    def __init__(self, root: str = "data", lists: str | None = None, image_size: int = 28, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)
        self.root = absolute(root)
        self.lists = None if lists is None else absolute(lists)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, channels=1, resample="lanczos", invert=True)

    def download(self, mirror: str | None = None) -> None:
        from torchvision.datasets import Omniglot as Official

        files = [Download(f"{Official.download_url_prefix}/{p}.zip", f"{p}.zip", Official.zips_md5[p]) for p in PARTS]
        fetch(files, self.root, mirror)

    def scan(self) -> ImageIndex:
        scan = FolderScan()
        for part in PARTS:
            folder = locate_named(self.root, part, self.cache_dir)
            if folder is None:
                raise DataNotFound(
                    f"Omniglot's {part} was not found at {self.root}. Set --data.root to the folder that holds "
                    f"{' and '.join(PARTS)}, as folders or zips."
                )
            for alphabet in subfolders(folder):
                for character in subfolders(alphabet):
                    scan.add_class(character, f"{alphabet.name}/{character.name}")
        return scan.index()

    def split_classes(self) -> dict[Split, list[TaskClass]]:
        if self.lists is not None:
            return self._listed_classes(self.lists)
        if (found := len(self.scanned.class_names)) != sum(CHARACTERS.values()):
            raise DataError(
                f"Omniglot has 1,623 characters, but {self.root} holds {found:,}. Get it again, "
                "or name the characters of each split with --data.lists."
            )
        characters = self.seeded_split(CHARACTERS["train"], CHARACTERS["val"])
        self.split_rule += ", then each in 4 rotations"
        return {
            split: [TaskClass(label, turns) for label in labels for turns in range(4)]
            for split, labels in characters.items()
        }

    def _listed_classes(self, folder: Path) -> dict[Split, list[TaskClass]]:
        self.split_rule = "the lists in data.lists"
        classes = {split: self._read_list(folder / f"{split}.txt") for split in SPLITS}
        labels = {split: [label for label, _ in classes[split]] for split in SPLITS}
        self.refuse_shared_classes(labels, folder, "Keep all rotations of a character in one list.")
        return classes

    def _read_list(self, path: Path) -> list[TaskClass]:
        if not path.is_file():
            raise DataError(f"{path} is missing. Set --data.lists to a folder with train.txt, val.txt, test.txt.")
        labels = {plain(name): label for label, name in enumerate(self.scanned.class_names)}
        classes = set()
        for line in read_lines(path):
            match = re.fullmatch(r"(.+)/rot(000|090|180|270)", line.replace("\\", "/"))
            if match is None or plain(match[1]) not in labels:
                raise DataError(
                    f"{path} lists {line!r}, which is no character of this copy of Omniglot. "
                    "Lines must look like Greek/character01/rot090."
                )
            classes.add(TaskClass(labels[plain(match[1])], int(match[2]) // 90))
        return sorted(classes)
