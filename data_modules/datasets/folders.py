"""The user's own images, in all three settings."""

from typing import Any

import numpy as np

from data_modules.batches import SPLITS, Split
from data_modules.errors import DataError, DataNotFound
from data_modules.sampling.episodes import TaskClass
from data_modules.seeding import shuffled
from data_modules.settings.base import absolute
from data_modules.settings.domains import DomainsDataModule
from data_modules.settings.few_shot import FewShotDataModule, unrotated
from data_modules.settings.few_shot_domains import FewShotDomainsDataModule
from data_modules.settings.indexed import ImageDataModule
from data_modules.storage.files import plain, unpacked
from data_modules.storage.index import FolderScan, ImageIndex
from data_modules.storage.layouts import scan_tree


class Folder(ImageDataModule):
    """Images as <class>/<image> or <domain>/<class>/<image>.

    Args:
        root: The folder above the classes or domains, or an archive of it.
        image_size: The side of the square images, in pixels.
        split_folders: Whether train, val and test folders give the split. If not, they are pooled.
    """

    title = "Image folders"

    def __init__(self, root: str = "data", image_size: int = 112, split_folders: bool = True, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)
        self.root = absolute(root)
        self.split_folders = split_folders

    def scan(self) -> ImageIndex:
        if not self.root.exists():
            raise DataNotFound(f"{self.root} does not exist. Set --data.root to the folder or archive of your images.")
        scan = FolderScan()
        scan_tree(self.root if self.root.is_dir() else unpacked(self.root, self.cache_dir), scan)
        index = scan.index()
        if self.setting != "few_shot" and len(index.domain_names) < 2:
            raise DataError(
                f"{self.root} holds <class>/<image>, and no domains. Arrange it as <domain>/<class>/<image> with "
                "two domains or more, or use folder_fewshot_cosine.yaml."
            )
        return index


class FolderFewShot(Folder, FewShotDataModule):
    """Your own images, in episodes. Without train, val and test folders the classes are split 50/25/25."""

    def split_classes(self) -> dict[Split, list[TaskClass]]:
        given, names = self.scanned.labels_by_split(), self.scanned.class_names
        if len(given) == 1 or not self.split_folders:
            return unrotated(self.seeded_split(train=len(names) // 2, val=(len(names) + 1) // 4))

        pool_them = "--data.split_folders false pools the folders and splits the classes by seed."
        if "" in given or "train" not in given or "test" not in given:
            raise DataError(f"{self.root} needs all of its images in train, test and, if wanted, val. {pool_them}")
        labels = {split: given[split] for split in SPLITS if split in given}
        self.refuse_shared_classes(labels, self.root, pool_them)
        self.split_rule = "the train, val and test folders"
        if "val" not in labels:
            order = shuffled({label: plain(names[label]) for label in labels["train"]}, self.split_seed)
            labels["val"], labels["train"] = sorted(order[: len(order) // 3]), sorted(order[len(order) // 3 :])
            self.split_rule = (
                f"the test folder; a third of train's classes drawn for validation, seed {self.split_seed}"
            )
        return unrotated(labels)

    def describe(self) -> list[str]:
        domains = self.scanned.domain_names
        pooled = self.setting == "few_shot" and len(domains) > 1
        return super().describe() + [f"Classes of one name are pooled over the domains {', '.join(domains)}."] * pooled


class FolderDomains(Folder, DomainsDataModule):
    """Your own images as <domain>/<class>/<image>, leave one domain out."""

    def split_source(self, domain: int) -> tuple[list[int], list[int]]:
        index = self.scanned
        splits = np.array(index.splits)

        def images(source: int, split: str) -> list[int]:
            return list(np.flatnonzero((index.domains == source) & (splits == split)).tolist())

        if self.split_folders and all(images(s, "train") and images(s, "val") for s in self.domains.sources):
            self.split_rule = "the sources' train and val folders; all of the target is tested"
            return images(domain, "train"), images(domain, "val")
        return super().split_source(domain)


class FolderFewShotDomains(FolderFewShot, FewShotDomainsDataModule):
    """Your own images as <domain>/<class>/<image>, with unseen classes and queries from an unseen domain."""
