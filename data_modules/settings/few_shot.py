"""Few-shot learning: episodes whose test classes were never seen in training."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from data_modules.batches import SPLITS, DataSpec, Episode, Setting, Split
from data_modules.datasets.splits import ClassSplit, TaskClass
from data_modules.errors import DataError, check_at_least, check_at_most, truncated_list
from data_modules.protocol import Protocol
from data_modules.sampling.augmentation import Augmentation, Transform
from data_modules.sampling.augmented import AugmentedBatches
from data_modules.sampling.episodes import (
    EpisodeSampler,
    Layout,
    Shape,
    TooFewClasses,
    images_by_class_and_domain,
    shortages,
)
from data_modules.sampling.loading import EvaluationBatches, Part
from data_modules.seeding import digest
from data_modules.settings.base import MAX_BATCH_SIZE, MAX_EPISODES
from data_modules.settings.indexed import ImageDataModule
from data_modules.storage.files import normalize_name


class FewShotDataModule(ImageDataModule):
    """Serves lists of episodes from any `data_set`.

    Args:
        ways: Classes in an episode.
        shots: Support images for each class.
        queries: Query images for each class. With null, as many as `shots`.
        train_ways: Classes in a training episode, if not `ways`.
        train_queries: Query images for each class in training, if not `queries`.
        batch_size: Episodes per update, over all devices.
        val_episodes: The number of validation episodes.
        test_episodes: The number of test episodes.
        augment: The augmentation of training images: basic, jitter or styles. By default there is none.
        transform: Your own random transform of a training image, a (C, S, S) uint8 tensor. It follows `augment`.
    """

    setting: ClassVar[Setting] = "few_shot"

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
        check_at_least(2, ways=ways, train_ways=train_ways)
        check_at_least(1, shots=shots, queries=queries, train_queries=train_queries, batch_size=batch_size)
        check_at_least(1, val_episodes=val_episodes, test_episodes=test_episodes)
        check_at_most(MAX_BATCH_SIZE, ways=ways, shots=shots, queries=queries, batch_size=batch_size)
        check_at_most(MAX_BATCH_SIZE, train_ways=train_ways, train_queries=train_queries)
        check_at_most(MAX_EPISODES, val_episodes=val_episodes, test_episodes=test_episodes)
        self._for_training_only = {"ways": train_ways, "queries": train_queries}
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

    @cached_property
    def split_rule(self) -> str:
        return self._class_split.rule

    def split_classes(self) -> dict[Split, list[TaskClass]]:
        return self._class_split.classes

    def layouts(self, split: Split) -> list[Layout]:
        return [Layout()]

    @cached_property
    def classes(self) -> dict[Split, list[TaskClass]]:
        return self.split_classes()

    def class_names(self, split: Split) -> list[str]:
        return [self.scanned.class_names[label] for label in sorted({label for label, _ in self.classes[split]})]

    def images_by_split(self) -> dict[Split, np.ndarray]:
        labels = {split: [label for label, _ in classes] for split, classes in self.classes.items()}
        return {split: np.flatnonzero(np.isin(self.index.labels, labels[split])) for split in SPLITS}

    def sampler(self, split: Split) -> EpisodeSampler:
        """A split's episodes, by number. Raises a `DataError` if too few classes have enough images."""
        if split not in self._samplers:
            shape, seed = (self.train_shape, self.seed) if split == "train" else (self.shape, self.eval_seed)
            layouts, classes = self.layouts(split), self.classes[split]
            self._samplers[split] = EpisodeSampler(self.index, self.cache, split, classes, shape, layouts, seed)
        return self._samplers[split]

    def setup(self, stage: str) -> None:
        # Training checks the test split too, so that it cannot fail hours later.
        needed: dict[str, tuple[Split, ...]] = {"fit": SPLITS, "validate": ("val",)}
        splits = needed.get(stage, ("test",))
        try:
            for split in splits:
                self.sampler(split)
        except TooFewClasses as error:
            raise DataError(f"{error} {self._advice(splits)}") from error

    def _advice(self, splits: Sequence[Split]) -> str:
        """Settings with which all of these splits fill their episodes, so that following it once is enough."""
        images = images_by_class_and_domain(self.index)
        wanted = {split: self.train_shape if split == "train" else self.shape for split in splits}

        def most_ways(split: Split, per_class: int) -> int:
            """If shots and queries are each cut to `per_class`."""
            shape, classes = _cut(wanted[split], MAX_BATCH_SIZE, per_class), self.classes[split]
            too_small = (shortages(self.index, images, classes, layout, shape) for layout in self.layouts(split))
            return min(sum(label not in labels for label, _ in classes) for labels in too_small)

        if min(len(self.classes[split]) for split in splits) < 2:
            return self.data_set.more_classes_advice(self.index)
        possible = {split: most_ways(split, 1) for split in splits}
        if min(possible.values()) < 2:
            return "Add images: each split needs two classes that have a support image and a query."
        # One number of ways for all splits, unless the user chose another for training. MAML needs them equal.
        ways = {s: min(possible[other] for other in splits if wanted[other].ways == wanted[s].ways) for s in splits}
        ways = {split: min(ways[split], wanted[split].ways) for split in splits}
        sizes = range(1, max(max(shape.shots, shape.queries) for shape in wanted.values()) + 1)
        per_class = bisect_left(sizes, True, key=lambda size: any(most_ways(s, size) < ways[s] for s in splits))

        flags = {}
        for split, shape in reversed(wanted.items()):
            for key, value in _cut(shape, ways[split], per_class)._asdict().items():
                if value != getattr(shape, key):
                    flags[f"train_{key}" if split == "train" and self._for_training_only.get(key) else key] = value
        return f"The images are enough for {' '.join(f'--data.{key} {value}' for key, value in flags.items())}"

    @property
    def update_size(self) -> int:
        return self.batch_size

    @property
    def images_per_item(self) -> int:
        return self.train_shape.ways * (self.train_shape.shots + self.train_shape.queries)

    @property
    def spec(self) -> DataSpec:
        return DataSpec(
            setting=self.setting,
            preprocessing=self.preprocessing.as_dict(),
            classes=self.class_names("train"),
            sources=[],
            ways=sorted({self.shape.ways, self.train_shape.ways}),
        )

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
            notes.append(f"Left out of the {split} episodes for which they have too few images: {listed}")
        if self.setting == "few_shot" and len(domains := self.scanned.domain_names) > 1:
            notes.append(f"Classes with the same name are pooled over the domains {', '.join(domains)}.")
        return notes

    def protocol(self) -> Protocol:
        spec = self.spec
        trained_on = [*spec["sources"], "/", *spec["classes"], "/", *self.class_names("val")]
        return self._protocol(
            training_split=digest(map(normalize_name, trained_on))[:16],
            classes={split: len(self.class_names(split)) for split in SPLITS},
            left_out=self._left_out(),
            **self.shape._asdict(),
        )


def _cut(shape: Shape, ways: int, per_class: int) -> Shape:
    return Shape(min(shape.ways, ways), min(shape.shots, per_class), min(shape.queries, per_class))


def _training_batch(sampler: EpisodeSampler, part: Part) -> list[Episode]:
    return [sampler(number) for number in part.items]


def _evaluation_batch(sampler: EpisodeSampler, number: int) -> list[Episode]:
    return [sampler(number)]
