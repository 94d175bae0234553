"""The data module for Meta-Dataset, whose episodes vary in shape and whose images are too many to cache."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from data_modules.batches import SPLITS, DataSpec, Episode, Setting, Split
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
from data_modules.errors import DataError, check_at_least, check_at_most, truncated_list
from data_modules.protocol import Protocol
from data_modules.sampling.loading import EvaluationBatches, Part
from data_modules.sampling.meta_dataset import Sampler
from data_modules.sampling.variable_shots import MAX_QUERIES, Limits, usable_groups
from data_modules.seeding import digest
from data_modules.settings.base import MAX_BATCH_SIZE, MAX_EPISODES, DataModule
from data_modules.settings.overlap import Contents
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

    setting: ClassVar[Setting] = "few_shot"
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
        check_at_least(MIN_WAYS, train_max_ways=train_max_ways)
        check_at_least(train_max_ways, train_max_support=train_max_support)
        check_at_least(1, batch_size=batch_size, val_episodes=val_episodes, test_episodes=test_episodes)
        check_at_most(MAX_BATCH_SIZE, batch_size=batch_size, train_max_support=train_max_support)
        check_at_most(MAX_EPISODES, val_episodes=val_episodes, test_episodes=test_episodes)
        self.root = absolute(root)
        self.names: dict[Split, list[str]] = {
            "train": _chosen("train_sources", train_sources, TRAINING),
            "val": _chosen("val_sources", val_sources, VALIDATION),
            "test": _chosen("test_sources", test_sources, TEST),
        }
        self.tests_on_imagenet = "ilsvrc_2012" in self.names["test"]
        self.train_limits = Limits(train_max_ways, train_max_support)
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

    def sampler(self, split: Split) -> Sampler:
        chosen = {name: self.sources[name] for name in self.names[split]}
        groups = {name: usable_groups(source.spec, split) for name, source in chosen.items()}
        if empty := [name for name in chosen if not groups[name]]:
            raise DataError(
                f"{truncated_list(empty)}: fewer than {MIN_WAYS} {split} classes. Set --data.{split}_sources."
            )
        seed, limits = (self.seed, self.train_limits) if split == "train" else (self.eval_seed, Limits())
        return Sampler(chosen, groups, split, seed, limits, self.preprocessing, self.episodes.get(split, 0))

    def setup(self, stage: str) -> None:
        for split in SPLITS:
            self.sampler(split)
        for source in self.sources.values():  # fail now rather than hours into a run
            source.verify()

    @property
    def update_size(self) -> int:
        return self.batch_size

    @property
    def images_per_item(self) -> int:
        return self.train_limits.support + MAX_QUERIES * self.train_limits.ways

    @cached_property
    def contents(self) -> Contents:
        """By class, since there are 50 million images."""
        names: list[str] = []
        hashes, sizes, splits = [], [], {}
        for split in SPLITS:
            start = len(names)
            for name in self.names[split]:
                (source := self.sources[name]).verify()
                for class_id in filter(source.spec.sizes.get, source.spec.classes(split)):
                    names.append(f"{name}/{source.spec.names[class_id]}")
                    hashes.append([source.content_hash(class_id)])
                    sizes.append(source.spec.sizes[class_id])
            splits[split] = np.arange(start, len(names))
        return Contents(names, np.array(hashes, np.int64).reshape(-1, 1), np.array(sizes, int), splits)

    @property
    def spec(self) -> DataSpec:
        specs = {name: self.sources[name].spec for name in self.names["train"]}
        return DataSpec(
            setting=self.setting,
            preprocessing=self.preprocessing.as_dict(),
            classes=[f"{name}/{spec.names[i]}" for name, spec in specs.items() for i in spec.classes("train")],
            sources=[],
            ways=list(range(MIN_WAYS, max(Limits().ways, self.train_limits.ways) + 1)),
        )

    def training_batches(self) -> Callable[[Part], list[Episode]]:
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
        return [*notes, *self._overlap_warnings()]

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
