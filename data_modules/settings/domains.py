"""Domain generalization: train and validate on source domains, test on one that is held out."""

from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from data_modules.batches import SPLITS, DataSpec, Setting, Split
from data_modules.datasets.held_out import NO_TARGET, HeldOut
from data_modules.datasets.splits import SourceSplit
from data_modules.datasets.within import WithinSplit
from data_modules.errors import DataError, check_at_least, check_at_most, truncated_list
from data_modules.protocol import Protocol
from data_modules.sampling.augmentation import Augmentation, Transform
from data_modules.sampling.augmented import AugmentedBatches
from data_modules.sampling.domain_batches import BalancedBatches, evaluation_batch
from data_modules.sampling.loading import EvaluationBatches
from data_modules.seeding import digest, random_state
from data_modules.settings.base import MAX_BATCH_SIZE
from data_modules.settings.indexed import ImageDataModule
from data_modules.storage.files import normalize_name, normalize_path

IMAGES_PER_SOURCE = 16


class DomainsDataModule(ImageDataModule):
    """Serves batches of images from any `data_set` with domains, leaving one domain out for the test.

    Args:
        target: The domain that is held out for the test. Training and validation never see it. With none, all
            domains are trained on, and the test images are held out within them.
        sources: The domains to train on. By default, all the others.
        batch_size: Images per update, over all domains and devices. By default 16 for each source.
        eval_batch_size: Images in an evaluation batch. Only a transductive norm's accuracy depends on it.
        augment: The augmentation of training images: basic (the same as true), jitter, styles, or false.
        transform: Your own random transform of a training image, a (C, S, S) uint8 tensor. It follows `augment`.
    """

    setting: ClassVar[Setting] = "domains"

    def __init__(
        self,
        target: str | None = None,
        sources: list[str] | None = None,
        batch_size: int | None = None,
        eval_batch_size: int = 32,
        augment: bool | str = True,
        transform: Transform | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_at_least(1, batch_size=batch_size, eval_batch_size=eval_batch_size)
        check_at_most(MAX_BATCH_SIZE, batch_size=batch_size)
        self.named_domains = (target, sources)
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self.augmentation = Augmentation(augment, transform)

    @cached_property
    def domains(self) -> HeldOut:
        return self._hold_out(*self.named_domains, may_be_none=True)

    @property
    def _target_name(self) -> str | None:
        return None if self.domains.target == NO_TARGET else self.scanned.domain_names[self.domains.target]

    @cached_property
    def _within_split(self) -> WithinSplit:
        return self.data_set.split_within(self.scanned, self.domains.sources, self.split_seed)

    @cached_property
    def _source_split(self) -> SourceSplit:
        return self.data_set.split_sources(self.scanned, self.domains.sources, self.split_seed, self.cache_dir)

    @cached_property
    def split_rule(self) -> str:
        return self._within_split.rule if self._target_name is None else self._source_split.rule

    def split_source(self, domain: int) -> tuple[list[int], list[int]]:
        """A source domain's training and validation images."""
        return self._source_split.images[domain]

    @cached_property
    def images(self) -> dict[Split, list[np.ndarray]]:
        """The numbers of each split's images, domain by domain."""
        target, sources = self.domains

        def usable(split: Split, domain: int, numbers: Any) -> np.ndarray:
            kept = np.intersect1d(numbers, np.flatnonzero(self.index.domains == domain)).astype(np.int64)
            if not len(kept):
                name = self.index.domain_names[domain]
                subject = f"The domain {name}" if name else "The data"
                raise DataError(f"{subject} has no images left for the {split} split. Add some.")
            return kept

        if target == NO_TARGET:
            within = self._within_split.images
            return {split: [usable(split, source, within[split]) for source in sources] for split in SPLITS}
        train, val = zip(*map(self.split_source, sources), strict=True)
        return {
            "train": [usable("train", *pair) for pair in zip(sources, train, strict=True)],
            "val": [usable("val", *pair) for pair in zip(sources, val, strict=True)],
            "test": [usable("test", target, np.arange(len(self.index.names)))],
        }

    def images_by_split(self) -> dict[Split, np.ndarray]:
        return {split: np.concatenate(images) for split, images in self.images.items()}

    def setup(self, stage: str) -> None:
        _ = self.images

    def check_shares(self, ranks: int, passes: int) -> None:
        sources = len(self.domains.sources)
        if self.update_size < (least := 2 * sources * passes):  # the KL compares an image with others of its domain
            raise DataError(
                f"data.batch_size is {self.update_size}, but each of its {passes} accumulated pass(es) needs two "
                f"images from each of the {sources} source domains. Set it to {least} or more."
            )
        super().check_shares(ranks, passes)

    @property
    def update_size(self) -> int:
        return self.batch_size or IMAGES_PER_SOURCE * len(self.domains.sources)

    @property
    def spec(self) -> DataSpec:
        return DataSpec(
            setting=self.setting,
            preprocessing=self.preprocessing.as_dict(),
            classes=self.scanned.class_names,
            sources=[self.scanned.domain_names[source] for source in self.domains.sources],
            ways=[],
        )

    def training_batches(self) -> AugmentedBatches:
        batches = BalancedBatches(self.cache, self.index.labels, self.images["train"], self.seed)
        return AugmentedBatches(batches, self.augmentation, self.seed)

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        # Each batch holds one domain, as at test time. Images are shuffled, because in file order a batch would
        # hold a single class, which would ruin a transductive norm.
        batches: list[tuple[int, np.ndarray]] = []
        is_target = split == "test" and self._target_name is not None
        for domain, images in enumerate(self.images[split], len(self.domains.sources) if is_target else 0):
            order = random_state(self.eval_seed, split, domain).permutation(images)
            batches += [(domain, part) for part in np.array_split(order, -(-len(order) // self.eval_batch_size))]
        return EvaluationBatches(partial(evaluation_batch, self.cache, self.index.labels, batches), len(batches))

    def _counts(self) -> dict[str, int]:
        return {split: len(images) for split, images in self.images_by_split().items()}

    def _absent_classes(self) -> dict[str, list[str]]:
        index, (target, sources) = self.index, self.domains
        absent = {}
        for domain in sources if target == NO_TARGET else [*sources, target]:
            present = set(index.labels[index.domains == domain].tolist())
            if missing := [name for label, name in enumerate(index.class_names) if label not in present]:
                absent[index.domain_names[domain]] = missing
        return absent

    def describe(self) -> list[str]:
        counts, spec = self._counts(), self.spec
        sources = f" from {', '.join(spec['sources'])}" * any(spec["sources"])
        return [
            f"{self.title}: {len(spec['classes'])} classes; {counts['train']:,} training and {counts['val']:,} "
            f"validation images{sources}; {counts['test']:,} test images from {self._target_name or 'the same data'}",
            *super().describe(),
            *(
                f"{domain} has no images of: {truncated_list(names)}"
                for domain, names in self._absent_classes().items()
            ),
        ]

    def protocol(self) -> Protocol:
        images = self.images_by_split()
        training = [(split, normalize_path(self.index.names[n])) for split in SPLITS[:2] for n in images[split]]
        return self._protocol(
            target=self._target_name,
            sources=self.spec["sources"],
            training_split=digest([*map(normalize_name, self.index.class_names), *training])[:16],
            images=self._counts(),
            absent_classes=self._absent_classes(),
            eval_batch_size=self.eval_batch_size,
        )
