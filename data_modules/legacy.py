"""Keeps working the data sets that are written as a subclass of a setting's data module.

Such a class imports from `data_modules.few_shot` and other flat module paths, overrides `scan` and `split_classes` or
`split_source`, and sets `self.split_rule`. New data sets subclass `datasets.base.DataSet` instead.
"""

import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from data_modules import errors
from data_modules.batches import Split
from data_modules.datasets import splits
from data_modules.datasets.base import DataSet
from data_modules.datasets.named_domains import NamedDomainsDataSet
from data_modules.sampling import workers
from data_modules.settings import domains, few_shot, few_shot_domains, indexed
from data_modules.storage import archives, files
from data_modules.storage.downloading import Download


class ImageDataModule(indexed.ImageDataModule):
    """Takes no `data_set`. The classes below inherit from it last, because subclasses mix it in too."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(data_set=DataSet(), **kwargs)


class FewShotDataModule(few_shot.FewShotDataModule, ImageDataModule):
    def seeded_split(self, train: int, val: int) -> dict[Split, list[int]]:
        classes, self.split_rule = splits.seeded_class_split(self.scanned, self.split_seed, train, val)
        return {split: [label for label, _ in classes[split]] for split in classes}

    def refuse_shared_classes(self, labels: Mapping[Split, Iterable[int]], where: object, fix: str) -> None:
        splits.check_disjoint_classes(self.scanned, labels, where, fix)


class FewShotDomainsDataModule(few_shot_domains.FewShotDomainsDataModule, FewShotDataModule):
    pass


class DomainsDataModule(domains.DomainsDataModule, ImageDataModule):
    def split_source(self, domain: int) -> tuple[list[int], list[int]]:
        images, self.split_rule = splits.seeded_source_split(self.scanned, [domain], self.split_seed)
        return images[domain]


class NamedDomainsDataModule(DomainsDataModule):
    """A subclass sets `title`, `domain_names` and, to be downloadable, `archive`.

    Args:
        root: The data set's folder, a folder above it, or its archive.
        image_size: The side of the square images, in pixels.
    """

    downloadable = "it"
    domain_names: tuple[str, ...]
    archive: Download

    def __init__(self, root: str = "data", image_size: int = 224, **kwargs: Any) -> None:
        super().__init__(image_size=image_size, **kwargs)
        self.data_set = data_set = NamedDomainsDataSet(root)
        self.root = data_set.root
        for name in ("title", "domain_names", "archive"):
            setattr(data_set, name, getattr(self, name, None))


# Where the module behind each flat name is. "*" stands for that name.
_FLAT_NAMES = {
    "storage.*": "cache decoding downloading files index layouts",
    "datasets.*": "drawing held_out named_domains",
    "sampling.*": "augmentation domain_batches episodes loading transfer",
    "settings.*": "base domains few_shot few_shot_domains indexed inspection meta_dataset",
    "pairings": "domainnet folders generated miniimagenet officehome omniglot pacs",
}
_FLAT_ONLY: dict[str, dict[str, Any]] = {
    "files": {
        "plain": files.normalize_name,
        "canonical": files.normalize_path,
        "ARCHIVE_SUFFIXES": archives.ARCHIVE_SUFFIXES,
    },
    "loading": {"ignore_signals_in_worker": workers.ignore_signals_in_worker},
    "indexed": {"ImageDataModule": ImageDataModule},
    "few_shot": {"FewShotDataModule": FewShotDataModule, "unrotated": splits.unrotated},
    "few_shot_domains": {"FewShotDomainsDataModule": FewShotDomainsDataModule},
    "domains": {"DomainsDataModule": DomainsDataModule},
    "named_domains": {"NamedDomainsDataModule": NamedDomainsDataModule},
}


def register_module_aliases() -> None:
    """Makes `data_modules.index` and the other flat paths importable."""
    vars(errors)["some"] = errors.truncated_list
    for path, names in _FLAT_NAMES.items():
        for name in names.split():
            module = import_module(f"data_modules.{path.replace('*', name)}")
            alias = sys.modules[f"data_modules.{name}"] = ModuleType(f"data_modules.{name}", module.__doc__)
            vars(alias).update({key: value for key, value in vars(module).items() if not key.startswith("__")})
            vars(alias).update(_FLAT_ONLY.get(name, {}))
            setattr(sys.modules["data_modules"], name, alias)
