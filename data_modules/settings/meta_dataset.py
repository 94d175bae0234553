"""The data module for Meta-Dataset, whose episodes vary in shape and whose images are too many to cache."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.batches import SPLITS, DataSpec, Episode, Split
from data_modules.copies import Contents
from data_modules.datasets.meta_dataset.sources import (
    TEST,
    TORCHVISION,
    TRAINING,
    VALIDATION,
    RecordSource,
    Source,
    TorchvisionSource,
    download_test_set,
)
from data_modules.datasets.meta_dataset.specs import MIN_WAYS
from data_modules.errors import DataError, truncated_list
from data_modules.limits import check_range
from data_modules.protocol import Protocol
from data_modules.sampling.loading import BatchSlice, EvaluationBatches
from data_modules.sampling.meta_dataset import MAX_QUERIES, LargestEpisode, VariableEpisodes, usable_groups
from data_modules.seeding import digest
from data_modules.settings.base import DataModule
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.files import absolute, nearest, subfolders


class MetaDataset(DataModule):
    """Meta-Dataset: variable-way, variable-shot episodes from thirteen sources, each reported separately.

    Args:
        root: The folder with a folder of converted records for each source. MNIST and CIFAR go there too.
        train_sources: By default the eight of the paper.
        val_sources: By default those eight and mscoco.
        test_sources: By default all thirteen.
        train_max_ways: The most classes in a training episode. Evaluation has up to 50.
        train_max_support: The most support images in a training episode. Evaluation has up to 500.
        batch_size: Episodes per update, over all devices.
        val_episodes: Validation episodes from each source.
        test_episodes: Test episodes from each source.
        image_size: The side of the square images, in pixels.
    """

    setting = "few_shot"
    title = "Meta-Dataset"
    downloadable = "MNIST and CIFAR"

    def __init__(
        self,
        root: str = "data",
        train_sources: list[str] | None = None,
        val_sources: list[str] | None = None,
        test_sources: list[str] | None = None,
        train_max_ways: int = 50,
        train_max_support: int = 500,
        batch_size: int = 1,
        val_episodes: int = 200,
        test_episodes: int = 600,
        image_size: int = 84,
        **kwargs: Any,
    ) -> None:
        super().__init__(image_size=image_size, **kwargs)
        check_range(MIN_WAYS, train_max_ways=train_max_ways)
        check_range(train_max_ways, "images, classes or episodes at once", train_max_support=train_max_support)
        check_range(1, "images, classes or episodes at once", batch_size=batch_size)
        check_range(1, "episodes in a split", val_episodes=val_episodes, test_episodes=test_episodes)
        self.root = absolute(root)
        self.names: dict[Split, list[str]] = {
            "train": _chosen("train_sources", train_sources, TRAINING),
            "val": _chosen("val_sources", val_sources, VALIDATION),
            "test": _chosen("test_sources", test_sources, TEST),
        }
        self.tests_on_imagenet = "ilsvrc_2012" in self.names["test"]
        self.largest = LargestEpisode(train_max_ways, train_max_support)
        self.batch_size = batch_size
        self.episodes = {"val": val_episodes, "test": test_episodes}

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, resample="aligned_bilinear")

    @cached_property
    def _folder(self) -> Path:
        def with_sources(folder: Path) -> list[Path]:
            return [folder] if any((path / "dataset_spec.json").is_file() for path in subfolders(folder)) else []

        return (nearest(self.root, self.title, with_sources) if self.root.is_dir() else None) or self.root

    @cached_property
    def sources(self) -> dict[str, Source]:
        return {
            name: TorchvisionSource(name, self._folder)
            if name in TORCHVISION
            else RecordSource(self._folder / name, self.cache_dir)
            for name in TEST
            if any(name in names for names in self.names.values())
        }

    def download(self, mirror: str | None = None) -> None:
        for name in (name for name in TORCHVISION if name in self.names["test"]):
            download_test_set(name, self._folder, mirror)

    def sampler(self, split: Split) -> VariableEpisodes:
        chosen = {name: self.sources[name] for name in self.names[split]}
        copied = [self._classes[n] for n in np.setdiff1d(self.contents.assigned[split], self.contents.splits[split])]
        groups = {
            name: usable_groups(
                source.spec, split, without={class_id for _, copied_in, class_id in copied if copied_in == name}
            )
            for name, source in chosen.items()
        }
        if empty := [name for name in chosen if not groups[name]]:
            raise DataError(
                f"{truncated_list(empty)}: fewer than {MIN_WAYS} {split} classes. Set --data.{split}_sources."
            )
        seed, largest = (self.seed, self.largest) if split == "train" else (self.eval_seed, LargestEpisode())
        count = self.episodes.get(split, 0)
        return VariableEpisodes(chosen, groups, split, seed, largest, self.preprocessing, count, self.keep_apart)

    def setup(self, stage: str) -> None:
        for split in SPLITS:
            self.sampler(split)

    @property
    def update_size(self) -> int:
        return self.batch_size

    @property
    def images_per_item(self) -> int:
        return self.largest.support + MAX_QUERIES * self.largest.ways

    @cached_property
    def _classes(self) -> list[tuple[Split, str, int]]:
        """The split, the source and the id of each class that has images."""
        return [
            (split, name, class_id)
            for split in SPLITS
            for name in self.names[split]
            for class_id in self.sources[name].spec.classes(split)
            if self.sources[name].spec.sizes.get(class_id)
        ]

    @cached_property
    def contents(self) -> Contents:
        """By class, since there are 50 million images."""
        for source in self.sources.values():  # fail now rather than hours into a run
            source.verify()
        classes = [(name, self.sources[name], class_id) for _, name, class_id in self._classes]
        hashes = np.array([source.content_hash(class_id) for _, source, class_id in classes], np.int64).reshape(-1, 1)
        return Contents(
            names=[f"{name}/{source.spec.names[class_id]}" for name, source, class_id in classes],
            hashes=hashes,
            sizes=np.array([source.spec.sizes[class_id] for _, source, class_id in classes], int),
            duplicate_groups=self._duplicate_groups(hashes),
            assigned={
                split: np.flatnonzero([class_split == split for class_split, _, _ in self._classes]) for split in SPLITS
            },
        )

    @property
    def spec(self) -> DataSpec:
        specs = {name: self.sources[name].spec for name in self.names["train"]}
        return DataSpec(
            setting=self.setting,
            preprocessing=self.preprocessing.as_dict(),
            classes=[f"{name}/{spec.names[i]}" for name, spec in specs.items() for i in spec.classes("train")],
            sources=[],
            ways=list(range(MIN_WAYS, max(LargestEpisode().ways, self.largest.ways) + 1)),
        )

    def training_batches(self) -> Callable[[BatchSlice], list[Episode]]:
        return self.sampler("train").training_batch

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        return EvaluationBatches(self.sampler(split).evaluation_batch, len(self.names[split]) * self.episodes[split])

    def parts(self, split: Split) -> dict[str, range]:
        count = self.episodes[split]
        return {
            name: range(position * count, (position + 1) * count) for position, name in enumerate(self.names[split])
        }

    def _left_out(self) -> list[str]:
        specs = {name: source.spec for name, source in self.sources.items()}
        return [f"{name}/{spec.names[i]}" for name, spec in specs.items() for i, n in spec.sizes.items() if n < 2]

    def describe(self) -> list[str]:
        notes = [f"{self.title}, {split} sources: {', '.join(names)}" for split, names in self.names.items()]
        if left_out := self._left_out():
            notes.append(f"Left out, for having under 2 images: {truncated_list(left_out)}")
        return [*notes, *self._notes_on_copies()]

    def protocol(self) -> Protocol:
        return Protocol(
            setting=self.setting,
            fingerprint=digest((name, source.stamp()) for name, source in self.sources.items())[:16],
            training_split=digest(self.spec["classes"])[:16],
            split_rule="each source's dataset_spec.json",
            preprocessing=self.preprocessing.as_dict(),
            eval_seed=self.eval_seed,
            train_sources=self.names["train"],
            val_sources=self.names["val"],
            test_sources=self.names["test"],
            left_out=self._left_out(),
            **self._content_fields(),
        )

    def inspect(self) -> list[str]:
        lines = []
        for name, source in self.sources.items():
            source.verify()
            classes = " / ".join(str(len(source.spec.classes(split))) for split in SPLITS)
            lines.append(f"{name}: {classes} classes, {sum(source.spec.sizes.values()):,} images")
        return [*lines, "Every record file is complete. The images were not decoded or compared."]


def _chosen(key: str, named: list[str] | None, possible: Sequence[str]) -> list[str]:
    if named is not None and (not named or not set(named) <= set(possible)):
        raise DataError(f"data.{key} is {named}. Choose one or more of: {', '.join(possible)}.")
    return [name for name in possible if named is None or name in named]
