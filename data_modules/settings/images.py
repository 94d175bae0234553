"""A data set × a setting: the steps from files to splits, which all settings share.

A setting is a subclass in a file of its own. It supplies `split`, and draws its batches from `prepared`.
"""

import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.batches import SPLITS, Split
from data_modules.copies import SMALLEST, Contents, find_resaved
from data_modules.datasets.base import DataSet
from data_modules.datasets.own_images import OwnImages
from data_modules.datasets.splits import HeldOut, ImageSplit, choose_domains, is_no_target
from data_modules.errors import DataError, truncated_list
from data_modules.limits import check_range
from data_modules.protocol import DISTINCT_IMAGE, WITHIN_DOMAINS, Protocol
from data_modules.seeding import digest
from data_modules.seen import sketches_of
from data_modules.settings.base import DataModule
from data_modules.settings.inspection import copies_report, count_table
from data_modules.storage.cache import ImageCache
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.files import remembered
from data_modules.storage.index import ImageIndex
from data_modules.storage.options import RULES_VERSION
from data_modules.storage.stored_index import StoredImage, StoredIndex


@dataclass(frozen=True)
class Prepared:
    index: ImageIndex  # a skipped image is in no class and no domain
    cache: ImageCache
    contents: Contents
    split_rule: str
    skipped: list[int]


class ImageDataModule(DataModule):
    """Serves the images of a `DataSet`, which are decoded once into a cache.

    Args:
        split_seed: The seed of the split, where no official list or folder gives one.
        skip_broken: Leave out images that cannot be decoded, instead of stopping.
        skip_images: Further images to leave out as if they were broken, by their names in a run's results.
        bit_depth: The bits in use in images deeper than 8 bits, such as 10 or 12. By default your own images are
            looked at to find it.
        rules_version: That of the rules by which images are read, grouped and drawn. A stored run keeps its own.
        data_set: Finds the images and splits them.
    """

    named_domains: tuple[str | None, list[str] | None] = (None, None)  # the target and the sources, as given
    _trained_preprocessing: Preprocessing | None = None

    def __init__(
        self,
        split_seed: int = 0,
        skip_broken: bool = False,
        *,
        skip_images: list[str] | None = None,
        bit_depth: int | None = None,
        rules_version: int = RULES_VERSION,
        data_set: DataSet,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range(1, "bits in a pixel's value", bit_depth=bit_depth)
        self.data_set = data_set
        self.title = data_set.title
        self.tests_on_imagenet = data_set.tests_on_imagenet
        self.split_seed = split_seed
        self.skip_broken = skip_broken
        self.skip_images = set(skip_images or ())
        self.bit_depth = bit_depth
        self.has_latest_rules = rules_version >= RULES_VERSION

    @cached_property
    def prepared(self) -> Prepared:
        """Runs the steps, once. The last, drawing, is left to `training_batches` and `evaluation_batches`."""
        # 1. Find the images. `spec` needs no more, so a wrong domain or list fails before the slow step.
        index, _ = self.scanned, self.spec
        # 2. Decode them.
        cache = ImageCache(index, self.preprocessing, self.cache_dir)
        skipped = self._skipped(cache)
        hashes = cache.hashes.copy()
        hashes[skipped] = np.array(skipped, np.int64)[:, None]  # these may all be blank, and must link to nothing
        if (stored := self._stored_splits(hashes)) is not None:
            duplicate_groups = np.array([image.duplicate_group for image in stored.images], np.int64)
            images: Any = stored.splits
            rule = stored.split_rule
        else:
            # 3. Join copies and groups.
            duplicate_groups = self._duplicate_groups(hashes, index.groups, self._resaved(cache, skipped))
            # 4. Split. What is drawn takes whole duplicate groups, and `Contents` resolves those that splits share.
            images, rule = self.split(replace(index, groups=list(map(str, duplicate_groups.tolist()))))
        assigned = {split: np.array(images[split], np.int64) for split in SPLITS}
        assigned = {split: numbers[~np.isin(numbers, skipped)] for split, numbers in assigned.items()}
        contents = Contents(index.names, hashes, np.ones(len(hashes), int), duplicate_groups, assigned)
        return Prepared(index.without(skipped), cache, contents, rule, skipped)

    def obey(self, stored: StoredIndex) -> None:
        self.data_set.stored = stored

    def _stored_splits(self, hashes: np.ndarray) -> StoredIndex | None:
        """The stored index, if it has the splits of these very images and this target."""
        stored = self.data_set.stored
        now = (self.scanned.listing, digest(hashes[:, 0].tolist()), self.named_domains[0])
        return stored if stored is not None and (stored.listing, stored.contents, stored.target) == now else None

    def stored_index(self) -> StoredIndex | None:
        index, contents = self.scanned, self.contents
        if not index.listing:
            return None
        paths = [Path(os.path.relpath(source, index.folder)).as_posix() for source in index.sources]
        numbers = (index.labels.tolist(), index.domains.tolist())
        columns = (paths, index.names, *numbers, index.splits, index.groups, contents.duplicate_groups.tolist())
        return StoredIndex(
            listing=index.listing,
            contents=digest(contents.hashes[:, 0].tolist()),
            target=self.named_domains[0],
            class_names=index.class_names,
            domain_names=index.domain_names,
            ignored_files=list(index.ignored_files),
            notes=list(index.notes),
            split_rule=self.prepared.split_rule,
            splits={split: images.tolist() for split, images in contents.assigned.items()},
            images=list(map(StoredImage, *columns)),
            group_unit=index.group_unit,
        )

    def split(self, index: ImageIndex) -> ImageSplit:
        """The images that each split can draw. Each of `index.groups` is a duplicate group."""
        raise NotImplementedError

    @cached_property
    def scanned(self) -> ImageIndex:
        """The images that were found, including any that will turn out to be broken."""
        return self.data_set.scan(self.cache_dir)

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """With the channels and the scale of the loaded checkpoint, or else those that the images need."""
        trained = self._trained_preprocessing
        start = replace(trained, size=self.image_size) if trained else self.data_set.preprocessing(self.image_size)
        if self.bit_depth is not None:
            start = replace(start, bit_depth=self.bit_depth, value_range=None)
        return self.data_set.fit_pixels(start, self.scanned, self.cache_dir, trained=trained is not None)

    def _skipped(self, cache: ImageCache) -> list[int]:
        if cache.broken and not self.skip_broken:
            lines = [f"  {self.scanned.location(number)}: {why}" for number, why in cache.broken.items()]
            head = f"{len(lines):,} images cannot be read. Replace them, or pass --data.skip_broken true."
            raise DataError("\n".join([head, *lines]))
        return [n for n, name in enumerate(self.scanned.names) if n in cache.broken or name in self.skip_images]

    @property
    def _looks_for_versions(self) -> bool:
        """Only among the user's own images: a benchmark keeps its published protocol."""
        return self.keep_apart and isinstance(self.data_set, OwnImages)

    def _resaved(self, cache: ImageCache, skipped: list[int]) -> list[list[int]]:
        if not self._looks_for_versions:
            return []
        pixels, labels = cache.hashes[:, 1], self.scanned.labels.clip(0) if self.has_latest_rules else None
        key = digest([RULES_VERSION, *pixels.tolist(), *([] if labels is None else labels.tolist())])
        note = self.cache_dir / "copies" / key[:24]
        pairs = json.loads(remembered(note, lambda: json.dumps(find_resaved(cache, pixels, labels))))
        left_out = set(skipped)
        return [pair for pair in pairs if left_out.isdisjoint(pair)]

    def sketches(self, items: np.ndarray) -> np.ndarray:
        is_possible = self._looks_for_versions and self.image_size >= SMALLEST
        return sketches_of(self.cache, items) if is_possible else super().sketches(items)

    def groups_of(self, images: np.ndarray) -> np.ndarray | None:
        """An image without a group is in one with its copies, under the name of the first."""
        if not (self._looks_for_versions and self.has_latest_rules):
            return None
        index, first_copy = self.scanned, dict[int, str]()
        names = [
            index.groups[image] or first_copy.setdefault(duplicate_group, index.names[image])
            for image, duplicate_group in zip(images, self.contents.duplicate_groups[images].tolist(), strict=True)
        ]
        return np.array(names) if len(set(names)) < len(names) else None

    @property
    def group_unit(self) -> str:  # type: ignore[override]
        return self.scanned.group_unit if any(self.scanned.groups) else DISTINCT_IMAGE

    @property
    def index(self) -> ImageIndex:
        return self.prepared.index

    @property
    def cache(self) -> ImageCache:
        return self.prepared.cache

    @property
    def contents(self) -> Contents:
        return self.prepared.contents

    def relative_paths(self) -> list[str]:
        return self.scanned.relative_paths()

    def download(self, mirror: str | None = None) -> None:
        self.data_set.download(self.cache_dir, mirror)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"preprocessing": self.preprocessing.as_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        try:
            if "preprocessing" in state_dict:
                self._trained_preprocessing = Preprocessing(**state_dict["preprocessing"])
        except TypeError as error:
            raise DataError("The checkpoint's preprocessing is damaged. Copy the file again.") from error

    def _split_note(self) -> str:
        return f"Split: {self.prepared.split_rule.removeprefix(WITHIN_DOMAINS)}"

    def describe(self) -> list[str]:
        notes = [self._split_note()]
        if ignored := self.index.ignored_files:
            why = "that are not images, or match data.ignore"
            notes.append(f"Ignored {len(ignored):,} file(s) or folder(s) {why}: {truncated_list(ignored, 3)}.")
        if skipped := list(map(self.index.location, self.prepared.skipped)):
            notes.append(f"Skipped {len(skipped):,} broken image(s): {truncated_list(skipped, 3)}.")
        return [*notes, *self.index.notes, *self.preprocessing.describe(), *self._notes_on_copies()]

    def inspect(self) -> list[str]:
        return [*count_table(self.index), *copies_report(self.contents, self.relative_paths())]

    def _hold_out(self, target: str | None, sources: list[str] | None, may_be_none: bool = False) -> HeldOut:
        index = self.scanned
        if len(index.domain_names) < 2 and not (may_be_none and is_no_target(target, index.domain_names)):
            raise DataError(self.data_set.no_domains_message())
        return choose_domains(self.title, index.domain_names, target, sources, index.domain_aliases, may_be_none)

    def _shortage(self, problem: str, fix: str) -> DataError:
        """Copies are often why a folder holds fewer images than it seems to."""
        return DataError(" ".join([problem, *self._notes_on_copies(), fix]))

    def _protocol(self, **setting_fields: Any) -> Protocol:
        index, skipped = self.index, self.prepared.skipped
        images = self.cache.fingerprint_without(set(skipped))
        return Protocol(
            setting=self.setting,
            fingerprint=digest((images, *index.labels.tolist(), *index.domains.tolist()))[:16],
            preprocessing=self.preprocessing.as_dict(),
            split_rule=self.prepared.split_rule,
            eval_seed=self.eval_seed,
            ignored_files=len(index.ignored_files),
            skipped_images=[index.names[number] for number in skipped],
            **self._content_fields(),
            **setting_fields,
        )


def splits_of(stage: str) -> tuple[Split, ...]:
    """The splits that one of Lightning's stages checks. Training checks the test too, so that it cannot fail later."""
    needed: dict[str, tuple[Split, ...]] = {"fit": SPLITS, "validate": ("val",)}
    return needed.get(stage, ("test",))
