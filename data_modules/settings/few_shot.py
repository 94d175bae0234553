"""Few-shot learning: episodes whose test classes were never seen in training."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from itertools import combinations
from typing import Any, ClassVar

import numpy as np

from data_modules.batches import SPLITS, DataSpec, Episode, Setting, Split
from data_modules.errors import DataError, check_at_least, truncated_list
from data_modules.sampling.episodes import EpisodeSampler, Layout, Shape, TaskClass
from data_modules.sampling.loading import EvaluationBatches, Part
from data_modules.seeding import digest, shuffled
from data_modules.settings.indexed import ImageDataModule
from data_modules.storage.files import plain


class FewShotDataModule(ImageDataModule):
    """Serves lists of episodes. A data set supplies `scan` and `split_classes`.

    Args:
        ways: Classes in an episode.
        shots: Support images for each class.
        queries: Query images for each class. With null, as many as `shots`.
        train_ways: Classes in a training episode, if not `ways`.
        train_queries: Query images for each class in training, if not `queries`.
        batch_size: Episodes per update, over all devices.
        val_episodes: Episodes in a validation.
        test_episodes: Episodes in a test.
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
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(2, ways=ways, train_ways=train_ways)
        check_at_least(1, shots=shots, queries=queries, train_queries=train_queries, batch_size=batch_size)
        check_at_least(1, val_episodes=val_episodes, test_episodes=test_episodes)
        queries = queries or shots
        self.shape = Shape(ways, shots, queries)
        self.train_shape = Shape(train_ways or ways, shots, train_queries or queries)
        self.batch_size = batch_size
        self.episodes = {"val": val_episodes, "test": test_episodes}
        self._samplers: dict[Split, EpisodeSampler] = {}

    def split_classes(self) -> dict[Split, list[TaskClass]]:
        """The classes of each split. Also sets `split_rule`."""
        raise NotImplementedError

    def seeded_split(self, train: int, val: int) -> dict[Split, list[int]]:
        """Labels for `train` and `val` classes chosen by `split_seed`, and for the rest to test on."""
        order = shuffled(dict(enumerate(map(plain, self.scanned.class_names))), self.split_seed)
        self.split_rule = f"classes drawn with split_seed {self.split_seed}"
        parts = (order[:train], order[train : train + val], order[train + val :])
        return {split: sorted(part) for split, part in zip(SPLITS, parts, strict=True)}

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

    def refuse_shared_classes(self, labels: Mapping[Split, Iterable[int]], where: object, fix: str) -> None:
        names = {split: {plain(n := self.scanned.class_names[i]): n for i in labels[split]} for split in labels}
        for first, second in combinations(names, 2):
            if shared := [name for key, name in names[first].items() if key in names[second]]:
                raise DataError(
                    f"In {where}, {first} and {second} share the classes {truncated_list(shared)}. Few-shot learning "
                    f"tests on unseen classes. {fix}"
                )

    def sampler(self, split: Split) -> EpisodeSampler:
        """A split's episodes, by number. Refuses a shape that too few of its classes can fill."""
        if split not in self._samplers:
            shape, seed = (self.train_shape, self.seed) if split == "train" else (self.shape, self.eval_seed)
            layouts, classes = self.layouts(split), self.classes[split]
            self._samplers[split] = EpisodeSampler(self.index, self.cache, split, classes, shape, layouts, seed)
        return self._samplers[split]

    def setup(self, stage: str) -> None:
        # Training checks the test split too, so that it cannot fail hours later.
        needed: dict[str, tuple[Split, ...]] = {"fit": SPLITS, "validate": ("val",)}
        for split in needed.get(stage, ("test",)):
            self.sampler(split)

    @property
    def update_size(self) -> int:
        return self.batch_size

    @property
    def spec(self) -> DataSpec:
        return DataSpec(
            setting=self.setting,
            preprocessing=asdict(self.preprocessing),
            classes=self.class_names("train"),
            sources=[],
            ways=sorted({self.shape.ways, self.train_shape.ways}),
        )

    def training_batches(self) -> Callable[[Part], list[Episode]]:
        return partial(_part, self.sampler("train"))

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        return EvaluationBatches(partial(_single, self.sampler(split)), self.episodes[split])

    def _left_out(self) -> dict[str, dict[str, str]]:
        return {split: sampler.left_out for split, sampler in self._samplers.items() if sampler.left_out}

    def describe(self) -> list[str]:
        counts = " / ".join(f"{len(self.class_names(split)):,}" for split in SPLITS)
        notes = [f"{self.title}: {counts} classes for training / validation / test", *super().describe()]
        for split, reasons in self._left_out().items():
            listed = truncated_list(f"{name} ({reason})" for name, reason in reasons.items())
            notes.append(f"Left out of the {split} episodes that they cannot fill: {listed}")
        return notes

    def protocol(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "training_split": digest(
                map(plain, [*spec["sources"], "/", *spec["classes"], "/", *self.class_names("val")])
            )[:16],
            "classes": {split: len(self.class_names(split)) for split in SPLITS},
            **self.shape._asdict(),
            "left_out": self._left_out(),
            **super().protocol(),
        }


def unrotated(labels: dict[Split, list[int]]) -> dict[Split, list[TaskClass]]:
    return {split: [TaskClass(label) for label in of_split] for split, of_split in labels.items()}


def _part(sampler: EpisodeSampler, part: Part) -> list[Episode]:
    return [sampler(number) for number in part.items]


def _single(sampler: EpisodeSampler, number: int) -> list[Episode]:
    return [sampler(number)]
