"""Data sets of image files: files → index → image cache."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from data_modules.batches import Split
from data_modules.errors import DataError
from data_modules.seeding import digest
from data_modules.settings.base import DataModule
from data_modules.settings.inspection import count_table, duplicate_report
from data_modules.storage.cache import ImageCache
from data_modules.storage.index import ImageIndex


class ImageDataModule(DataModule):
    """A data set whose images are decoded once. It supplies `scan`, and its setting's split.

    Args:
        split_seed: Decides a split that no list gives.
        skip_broken: Leave out images that cannot be decoded, instead of stopping.
    """

    split_rule: str
    """How the data was split, in words. Set by the method that splits it."""

    def __init__(self, split_seed: int = 0, skip_broken: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.split_seed = split_seed
        self.skip_broken = skip_broken

    def scan(self) -> ImageIndex:
        """Finds the images, or raises a `DataError` that says how to get them."""
        raise NotImplementedError

    def images_by_split(self) -> dict[Split, np.ndarray]:
        """The numbers of the images that each split can draw."""
        raise NotImplementedError

    @cached_property
    def scanned(self) -> ImageIndex:
        """The index before any image is opened: enough to check names against."""
        return self.scan()

    @cached_property
    def cache(self) -> ImageCache:
        cache = ImageCache(self.scanned, self.preprocessing, self.cache_dir)
        if cache.broken and not self.skip_broken:
            lines = [f"  {self.scanned.sources[number]}: {why}" for number, why in cache.broken.items()]
            head = f"{len(lines):,} images cannot be read. Replace them, or pass --data.skip_broken true."
            raise DataError("\n".join([head, *lines]))
        return cache

    @cached_property
    def index(self) -> ImageIndex:
        """The images that can be drawn."""
        return self.scanned.without(self.cache.broken)

    def describe(self) -> list[str]:
        notes = [f"Split: {self.split_rule}"]
        if self.index.ignored_files:
            notes.append(f"Ignored {self.index.ignored_files:,} files without an image extension.")
        if self.cache.broken:
            notes.append(f"Skipped {len(self.cache.broken):,} broken images.")
        return notes

    def protocol(self) -> dict[str, Any]:
        index = self.index
        return {
            "setting": self.setting,
            "fingerprint": digest((self.cache.fingerprint, *index.labels.tolist(), *index.domains.tolist()))[:16],
            "preprocessing": asdict(self.preprocessing),
            "split_rule": self.split_rule,
            "eval_seed": self.eval_seed,
            "ignored_files": index.ignored_files,
            "skipped_images": [index.names[number] for number in self.cache.broken],
        }

    def inspect(self) -> list[str]:
        splits = self.images_by_split()
        return [*count_table(self.index), *duplicate_report(self.index, self.cache, splits)]
