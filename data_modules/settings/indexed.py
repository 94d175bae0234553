"""What the three settings share: data set → index → image cache."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from data_modules.batches import Split
from data_modules.datasets.base import DataSet
from data_modules.datasets.held_out import HeldOut, choose_domains, is_no_target
from data_modules.errors import DataError, check_at_least, check_at_most
from data_modules.protocol import Protocol
from data_modules.seeding import digest
from data_modules.settings.base import DataModule
from data_modules.settings.inspection import bit_depth_warnings, count_table, duplicate_report
from data_modules.settings.overlap import Contents
from data_modules.storage.cache import ImageCache
from data_modules.storage.decoding import ADDED_SUFFIXES, Preprocessing, open_image
from data_modules.storage.index import ImageIndex, has_image_suffix


class ImageDataModule(DataModule):
    """Serves the images of a `DataSet`, which are decoded once into a cache.

    Args:
        split_seed: The seed of the split, where no official list or folder gives one.
        skip_broken: Leave out images that cannot be decoded, instead of stopping.
        bit_depth: The bits in use in 16-bit grey images, such as 10 or 12. By default all 16.
        data_set: Finds the images and splits them.
    """

    def __init__(
        self,
        split_seed: int = 0,
        skip_broken: bool = False,
        *,
        bit_depth: int | None = None,
        data_set: DataSet,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(1, bit_depth=bit_depth)
        check_at_most(32, bit_depth=bit_depth)
        self.bit_depth = bit_depth
        self.data_set = data_set
        self.split_seed = split_seed
        self.skip_broken = skip_broken

    @cached_property
    def title(self) -> str:  # type: ignore[override]
        return self.data_set.title

    @cached_property
    def tests_on_imagenet(self) -> bool:  # type: ignore[override]
        return self.data_set.tests_on_imagenet

    @cached_property
    def split_rule(self) -> str:
        """How the data was split, in words."""
        raise NotImplementedError

    @property
    def preprocessing(self) -> Preprocessing:
        return replace(self.data_set.preprocessing(self.image_size), bit_depth=self.bit_depth)

    def download(self, mirror: str | None = None) -> None:
        self.data_set.download(self.cache_dir, mirror)

    def scan(self) -> ImageIndex:
        return self.data_set.scan(self.cache_dir)

    def images_by_split(self) -> dict[Split, np.ndarray]:
        """The numbers of the images that each split can draw."""
        raise NotImplementedError

    @cached_property
    def scanned(self) -> ImageIndex:
        """The index before the cache is built, so that a wrong class or domain name fails early."""
        if self._is_first_release_run:
            return self.scan().ignoring(ADDED_SUFFIXES)
        self.data_set.check_layout(index := self.scan())
        return index

    @cached_property
    def cache(self) -> ImageCache:
        cache = ImageCache(self.scanned, self.preprocessing, self.cache_dir)
        if cache.broken and not self.skip_broken:
            lines = [f"  {self.scanned.sources[number]}: {why}" for number, why in cache.broken.items()]
            head = f"{len(lines):,} images cannot be read. Replace them, or pass --data.skip_broken true."
            raise DataError("\n".join([head, *lines]))
        if self.bit_depth is not None and (bits := int(cache.used_bits[:, 0].max())) > self.bit_depth:
            raise DataError(
                f"data.bit_depth is {self.bit_depth}, but {self.scanned.sources[cache.used_bits[:, 0].argmax()]} has "
                f"values of {bits} bits. Set --data.bit_depth {bits}."
            )
        return cache

    @cached_property
    def skipped(self) -> list[int]:
        """The numbers of the images that are left out as broken."""
        earlier = self._skipped_by_run if self.skip_broken else ()
        return [n for n, name in enumerate(self.scanned.names) if n in self.cache.broken or name in earlier]

    @cached_property
    def index(self) -> ImageIndex:
        """The index without the broken images."""
        return self.scanned.without(self.skipped)

    @cached_property
    def contents(self) -> Contents:
        return Contents(
            self.index.names, self.cache.hashes, np.ones(len(self.index.names), int), self.images_by_split()
        )

    def relative_paths(self) -> list[str]:
        """Each image's path below the folder that holds them all. An image without a file of its own has its name."""
        sources = self.index.sources
        if self.index.open is not open_image or not all(map(has_image_suffix, sources)):
            return self.index.names
        top = os.path.commonpath([os.path.dirname(source) for source in sources])
        return [source[len(top) :].lstrip(os.sep).replace(os.sep, "/") for source in sources]

    def describe(self) -> list[str]:
        notes = [f"Split: {self.split_rule}"]
        if self.index.ignored_files:
            notes.append(f"Ignored {self.index.ignored_files:,} files without an image extension.")
        if self.skipped:
            notes.append(f"Skipped {len(self.skipped):,} broken images.")
        darkness = bit_depth_warnings(self.index, self.cache, self.bit_depth)
        return [*notes, *self.index.notes, *darkness, *self._overlap_warnings()]

    def _hold_out(self, target: str | None, sources: list[str] | None, may_be_none: bool = False) -> HeldOut:
        index = self.scanned
        if len(index.domain_names) < 2 and not (may_be_none and is_no_target(target, index.domain_names)):
            raise DataError(self.data_set.no_domains_message())
        return choose_domains(self.title, index.domain_names, target, sources, index.domain_aliases, may_be_none)

    def _protocol(self, **setting_fields: Any) -> Protocol:
        index, images = self.index, self.cache.fingerprint_without(set(self.skipped))
        return Protocol(
            setting=self.setting,
            fingerprint=digest((images, *index.labels.tolist(), *index.domains.tolist()))[:16],
            preprocessing=self.preprocessing.as_dict(),
            split_rule=self.split_rule,
            eval_seed=self.eval_seed,
            ignored_files=index.ignored_files,
            skipped_images=[index.names[number] for number in self.skipped],
            **self._content_fields(),
            **setting_fields,
        )

    def inspect(self) -> list[str]:
        splits = self.images_by_split()
        return [*count_table(self.index), *duplicate_report(self.index, self.cache, splits)]
