"""Few-shot learning: episodes whose test classes were never seen in training."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from data_modules.batches import SPLITS, DataSpec, Episode, Split
from data_modules.datasets.splits import ClassSplit, ImageSplit, TaskClass
from data_modules.errors import truncated_list
from data_modules.limits import check_range
from data_modules.protocol import Protocol
from data_modules.sampling.augmentation import Augmentation, AugmentedBatches, Transform
from data_modules.sampling.episodes import EpisodeSampler, Shape, Sides
from data_modules.sampling.loading import BatchSlice, EvaluationBatches
from data_modules.seeding import digest
from data_modules.settings.images import ImageDataModule, splits_of
from data_modules.storage.files import normalize_name
from data_modules.storage.index import ImageIndex


class FewShotDataModule(ImageDataModule):
    """Serves lists of episodes from any `data_set`.

    Args:
        ways: Classes in an episode.
        shots: Support images for each class.
        queries: Query images for each class. With null, as many as `shots`.
        train_ways: Classes in a training episode, if not `ways`.
        train_queries: Query images for each class in training, if not `queries`.
        batch_size: Episodes per update, over all devices. With fixed classes it counts images.
        val_episodes: The number of validation episodes.
        test_episodes: The number of test episodes.
        augment: The augmentation of training images: zoom, crop, basic, jitter or styles. By default there is none.
        transform: Your own random transform of a training image, a (C, S, S) uint8 tensor. It follows `augment`.
    """

    setting = "few_shot"

    def __init__(
        self,
        ways: int = 5,
        shots: int = 1,
        queries: int | None = 15,
        train_ways: int | None = None,
        train_queries: int | None = None,
        batch_size: int = 1,
        val_episodes: int = 200,
        test_episodes: int = 600,
        augment: bool | str | None = None,
        transform: Transform | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        at_once = "images, classes or episodes at once"
        check_range(2, at_once, ways=ways, train_ways=train_ways)
        check_range(1, at_once, shots=shots, queries=queries, train_queries=train_queries, batch_size=batch_size)
        check_range(1, "episodes in a split", val_episodes=val_episodes, test_episodes=test_episodes)
        queries = queries or shots
        self.shape = Shape(ways, shots, queries)
        self.train_shape = Shape(train_ways or ways, shots, train_queries or queries)
        self.batch_size = batch_size
        self.augmentation = Augmentation(augment, transform)
        self.episodes = {"val": val_episodes, "test": test_episodes}
        self._samplers: dict[Split, EpisodeSampler] = {}

    @cached_property
    def _class_split(self) -> ClassSplit:
        return self.data_set.split_classes(self.scanned, self.split_seed)

    @property
    def classes(self) -> dict[Split, list[TaskClass]]:
        return self._class_split.classes

    def class_names(self, split: Split) -> list[str]:
        return [self.scanned.class_names[label] for label in sorted({label for label, _ in self.classes[split]})]

    def split(self, index: ImageIndex) -> ImageSplit:
        images = {}
        for split in SPLITS:
            in_classes = np.isin(index.labels, [label for label, _ in self.classes[split]])
            in_domains = np.any([sides.masks(index.domains) for sides in self.sides(split)], axis=(0, 1))
            images[split] = np.flatnonzero(in_classes & in_domains)
        return ImageSplit(images, self._class_split.rule)

    def sides(self, split: Split) -> list[Sides]:
        """The choices of domains for an episode's support set and queries."""
        return [Sides()]

    def sampler(self, split: Split) -> EpisodeSampler:
        """A split's episodes, by number. Raises a `DataError` if too few classes have enough images."""
        self._build_samplers(split)
        return self._samplers[split]

    def setup(self, stage: str) -> None:
        self._build_samplers(*splits_of(stage))

    def _build_samplers(self, *splits: Split) -> None:
        for split in (split for split in splits if split not in self._samplers):
            shape, seed = (self.train_shape, self.seed) if split == "train" else (self.shape, self.eval_seed)
            self._samplers[split] = EpisodeSampler(
                self.index, self.cache, self.contents, split, self.classes[split], shape, self.sides(split), seed
            )
        if shortages := [shortage for split in splits if (shortage := self._samplers[split].shortage)]:
            fix = "Lower --data.ways, --data.shots or --data.queries, or add images."
            if self.train_shape != self.shape:
                fix += " Training follows --data.train_ways and --data.train_queries."
            if any(len(self.classes[split]) < 2 for split in splits):
                fix = self.data_set.more_classes_advice(self.index)
            raise self._shortage(" ".join(shortages), fix)

    @property
    def update_size(self) -> int:
        return self.batch_size

    @property
    def images_per_item(self) -> int:
        return self.train_shape.ways * (self.train_shape.shots + self.train_shape.queries)

    @property
    def spec(self) -> DataSpec:
        spec = DataSpec(
            setting=self.setting,
            classes=self.class_names("train"),
            preprocessing=self.preprocessing.as_dict(),
            sources=[],
            ways=sorted({self.shape.ways, self.train_shape.ways}),
        )
        if (turns := len({quarter_turns for _, quarter_turns in self.classes["train"]})) > 1:
            spec["turns"] = turns
        return spec

    def training_batches(self) -> AugmentedBatches:
        return AugmentedBatches(partial(_training_batch, self.sampler("train")), self.augmentation, self.seed)

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        return EvaluationBatches(partial(_evaluation_batch, self.sampler(split)), self.episodes[split])

    def _left_out(self) -> dict[str, dict[str, str]]:
        return {split: sampler.left_out for split, sampler in self._samplers.items() if sampler.left_out}

    def describe(self) -> list[str]:
        counts = " / ".join(f"{len(self.class_names(split)):,}" for split in SPLITS)
        notes = [f"{self.title}: {counts} classes for training / validation / test", *super().describe()]
        for split, reasons in self._left_out().items():
            listed = truncated_list(f"{name} ({reason})" for name, reason in reasons.items())
            notes.append(f"Classes left out of {split} episodes where they have too few images: {listed}")
        if self.sides("test") == [Sides()] and len(domains := self.scanned.domain_names) > 1:
            notes.append(f"Classes with the same name are pooled over the domains {', '.join(domains)}.")
        return notes

    def protocol(self) -> Protocol:
        spec = self.spec
        trained_on = [*spec["sources"], "/", *spec["classes"], "/", *self.class_names("val")]
        return self._protocol(
            training_split=digest(map(normalize_name, trained_on))[:16],
            classes={split: len(self.class_names(split)) for split in SPLITS},
            left_out=self._left_out(),
            redrawn=[split for split in SPLITS if self._is_redrawn(split)] or None,
            **self.shape._asdict(),
        )

    def _is_redrawn(self, split: Split) -> bool:
        """Whether the split lost images to a later one, or has a unit that could give both support and a query."""
        images = self.contents.splits[split]
        duplicate_groups = self.contents.duplicate_groups[images]
        return split in self.contents.left_out() or any(
            (
                np.bincount(duplicate_groups[support | query])[
                    np.intersect1d(duplicate_groups[support], duplicate_groups[query])
                ]
                > 1
            ).any()
            for support, query in (sides.masks(self.index.domains[images]) for sides in self.sides(split))
        )


def _training_batch(sampler: EpisodeSampler, part: BatchSlice) -> list[Episode]:
    return [sampler(number) for number in part.items]


def _evaluation_batch(sampler: EpisodeSampler, number: int) -> list[Episode]:
    return [sampler(number)]
