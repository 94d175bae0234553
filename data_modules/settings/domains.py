"""Domain generalization: train and validate on source domains, test on one that is held out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data_modules.batches import SPLITS, DataSpec, ImageBatch, Split
from data_modules.datasets.splits import NO_TARGET, HeldOut, ImageSplit, find_name, is_no_target
from data_modules.errors import DataError, truncated_list
from data_modules.limits import check_range
from data_modules.protocol import Protocol
from data_modules.sampling.augmentation import Augmentation, AugmentedBatches, Transform
from data_modules.sampling.colours import colour_tells_classes
from data_modules.sampling.loading import BatchSlice, EvaluationBatches
from data_modules.seeding import digest, draw_seed, random_state
from data_modules.settings.images import ImageDataModule, splits_of
from data_modules.storage.cache import ImageCache
from data_modules.storage.files import normalize_name, normalize_path
from data_modules.storage.index import ImageIndex

IMAGES_PER_SOURCE = 16
COLOUR_SAMPLE = 500  # images of each source


class DomainsDataModule(ImageDataModule):
    """Serves batches of images from any `data_set` with domains, leaving one domain out for the test.

    Args:
        target: The domain that is held out for the test. Training and validation never see it. With none, all
            domains are trained on, and the test images are held out within them. With all, each takes its turn.
        sources: The domains to train on. By default, all the others.
        batch_size: Images per update, over all domains and devices. By default 16 for each source.
        eval_batch_size: Images in an evaluation batch. Only a transductive norm's accuracy depends on it.
        even_classes: Draw each class of a source equally often in training, however many images it has.
        augment: The augmentation of training images: zoom, crop, basic (the same as true), jitter, styles, or false.
            auto is zoom, or false if the images' mean colour alone tells their classes apart.
        transform: Your own random transform of a training image, a (C, S, S) uint8 tensor. It follows `augment`.
    """

    setting = "domains"
    has_fixed_classes = True
    _trained: tuple[DataSpec, Protocol] | None = None  # set only where the target is tested without the sources

    def __init__(
        self,
        target: str | None = None,
        sources: list[str] | None = None,
        batch_size: int | None = None,
        eval_batch_size: int = 32,
        augment: bool | str = True,
        transform: Transform | None = None,
        even_classes: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_range(1, "images, classes or episodes at once", batch_size=batch_size)
        check_range(1, eval_batch_size=eval_batch_size)
        self.named_domains = (target, sources)
        self.batch_size = batch_size
        self.eval_batch_size = eval_batch_size
        self._is_automatic = augment == "auto"
        self._augmentation = Augmentation("zoom" if self._is_automatic else augment, transform)
        self.even_classes = even_classes

    def use_checkpoint_classes(self, spec: DataSpec, protocol: Protocol) -> None:
        """A target that the run did not split off is tested alone. The hashes of its images show that it is unseen."""
        index, (name, named_sources) = self.scanned, self.named_domains
        if self._seen_by_checkpoint is None or name is None or is_no_target(name, index.domain_names):
            return
        # The reader takes a lone domain's folder for a wrapper.
        if index.domain_names == [""] and find_name(name, list(Path(index.location(0)).parts)) is not None:
            index = replace(index, domain_names=[name])
        if (target := find_name(name, index.domain_names, index.domain_aliases)) is None:
            raise DataError(
                f"{self.title} has no domain {name!r}. Set --data.target to the name of the folder to test on: "
                f"{truncated_list(filter(None, index.domain_names)) or 'the one that holds the classes'}."
            )
        others = {other for other in index.domain_names if other != index.domain_names[target]}
        has_sources = others >= set(spec["sources"]) if named_sources else others == set(spec["sources"])
        if has_sources and protocol.target is not None:
            return
        found = [find_name(class_name, spec["classes"]) for class_name in index.class_names]
        labels = np.array([-1 if label is None else label for label in found], np.int64)[index.labels]
        if len(unknown := np.unique(index.labels[(labels < 0) & (index.domains == target)])):
            raise DataError(
                f"{name} has classes that the model does not know: "
                f"{truncated_list(index.class_names[label] for label in unknown)}. Leave them out, or give them the "
                f"names of its classes: {truncated_list(spec['classes'])}."
            )
        self.scanned = replace(index, labels=labels, class_names=list(spec["classes"]))
        self.domains, self._trained = HeldOut(target, []), (spec, protocol)

    @cached_property
    def domains(self) -> HeldOut:
        return self._hold_out(*self.named_domains, may_be_none=True)

    @property
    def target_name(self) -> str | None:
        return None if self.domains.target == NO_TARGET else self.scanned.domain_names[self.domains.target]

    def split(self, index: ImageIndex) -> ImageSplit:
        target, sources = self.domains
        images: Mapping[Split, Sequence[int] | np.ndarray]
        if self._trained is not None:
            images = {"train": [], "val": [], "test": np.flatnonzero(index.domains == target)}
            rule = self._trained[1].split_rule
        elif target == NO_TARGET:
            images, rule = self.data_set.split_within(index, sources, self.split_seed)
        elif index.question and self._target_shares_groups(index):
            raise DataError(index.question)
        else:
            by_source, rule = self.data_set.split_sources(index, sources, self.split_seed, self.cache_dir)
            train, val = (np.concatenate(parts) for parts in zip(*by_source.values(), strict=True))
            images = {"train": train, "val": val, "test": np.flatnonzero(index.domains == target)}
        # Domain by domain, since the fingerprints cover the order.
        return ImageSplit({s: sorted(map(int, images[s]), key=lambda n: (index.domains[n], n)) for s in SPLITS}, rule)

    def _target_shares_groups(self, index: ImageIndex) -> bool:
        (target, sources), groups = self.domains, np.array(index.groups)
        return bool(np.isin(groups[index.domains == target], groups[np.isin(index.domains, sources)]).any())

    def images_by_domain(self, split: Split) -> dict[int, np.ndarray]:
        """The numbers of a split's images, under each domain's id in batches."""
        (target, sources), images = self.domains, self.contents.splits[split]
        domains = {len(sources): target} if split == "test" and target != NO_TARGET else dict(enumerate(sources))
        found = {place: images[self.index.domains[images] == domain] for place, domain in domains.items()}
        for place, matches in found.items():
            if not len(matches):
                name = self.index.domain_names[domains[place]]
                subject = f"The domain {name}" if name else "The data"
                raise self._shortage(f"{subject} has no images left for the {split} split.", "Add other images.")
        return found

    def setup(self, stage: str) -> None:
        for split in splits_of(stage):
            self.images_by_domain(split)
        labels, contents = self.index.labels, self.contents
        lost = np.setdiff1d(labels[contents.assigned["train"]], labels[contents.splits["train"]])
        if stage == "fit" and len(lost):
            names = truncated_list(self.index.class_names[label] for label in lost)
            raise self._shortage(f"No training images of {names} are left.", "Add other images.")

    def least_batch(self, passes: int) -> int:
        return 2 * len(self.domains.sources) * passes  # the KL compares an image with others of its domain

    def check_shares(self, ranks: int, passes: int) -> None:
        sources = len(self.domains.sources)
        if self.update_size < (least := self.least_batch(passes)):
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
        sources = [self.scanned.domain_names[source] for source in self.domains.sources]
        return DataSpec(
            setting=self.setting,
            sources=self._trained[0]["sources"] if self._trained else sources,
            classes=self.scanned.class_names,
            preprocessing=self.preprocessing.as_dict(),
            ways=[],
        )

    def training_images(self) -> "BalancedBatches":
        sources = list(self.images_by_domain("train").values())
        return BalancedBatches(self.cache, self.index.labels, sources, self.seed, self.even_classes)

    @cached_property
    def differ_in_colour_or_size(self) -> bool:
        """Whether the classes do, in every source."""
        for images in self.images_by_domain("train").values():
            sample = random_state(self.split_seed, "colours").permutation(images)[:COLOUR_SAMPLE]
            if not colour_tells_classes(self.cache[sample], torch.from_numpy(self.index.labels[sample])):
                return False
        return True

    @cached_property
    def augmentation(self) -> Augmentation:
        if self._is_automatic and self.differ_in_colour_or_size:
            return replace(self._augmentation, name=False)
        return self._augmentation

    def source_images(self, count: int) -> torch.Tensor:
        """(N, C, S, S) uint8: up to `count` training images, without augmentation. Always the same ones."""
        drawn = random_state(self.eval_seed, "source images").permutation(self.contents.splits["train"])
        return self.cache[drawn[:count]]

    def training_batches(self) -> AugmentedBatches:
        return AugmentedBatches(self.training_images(), self.augmentation, self.seed)

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        # Each batch holds one domain, as at test time. Images are shuffled, because in file order a batch would
        # hold a single class, which would ruin a transductive norm.
        batches: list[tuple[int, np.ndarray]] = []
        for domain, images in self.images_by_domain(split).items():
            order = random_state(self.eval_seed, split, domain).permutation(images)
            batches += [(domain, part) for part in np.array_split(order, -(-len(order) // self.eval_batch_size))]
        return EvaluationBatches(partial(evaluation_batch, self.cache, self.index.labels, batches), len(batches))

    def _counts(self) -> dict[str, int]:
        counts: dict[str, int] = {split: len(images) for split, images in self.contents.splits.items()}
        return (self._trained[1].images or {}) | {"test": counts["test"]} if self._trained else counts

    def _absent_classes(self, images: np.ndarray) -> list[str]:
        present = set(self.index.labels[images].tolist())
        return [name for label, name in enumerate(self.index.class_names) if label not in present]

    def _absent_by_domain(self) -> dict[str, list[str]]:
        index, (target, sources) = self.index, self.domains
        domains = sources if target == NO_TARGET else [*sources, target]
        absent = {index.domain_names[domain]: self._absent_classes(index.domains == domain) for domain in domains}
        return {domain: names for domain, names in absent.items() if names}

    def _split_note(self) -> str:
        return (
            f"Tested on all of {self.target_name}, which is new to this model."
            if self._trained
            else super()._split_note()
        )

    def describe(self) -> list[str]:
        counts, spec = self._counts(), self.spec
        sources = f" from {', '.join(spec['sources'])}" if any(spec["sources"]) else ""
        notes = [
            f"{self.title}: {len(spec['classes'])} classes; {counts['train']:,} training and {counts['val']:,} "
            f"validation images{sources}; {counts['test']:,} test images from {self.target_name or 'the same data'}",
            *super().describe(),
            *(
                f"{name} has no images of: {truncated_list(absent)}"
                for name, absent in self._absent_by_domain().items()
            ),
        ]
        if self._is_automatic and self._trained is None and self.differ_in_colour_or_size:
            notes.append("These classes differ in colour or size, so the automatic augmentation changes neither.")
        of_sources = np.flatnonzero(np.isin(self.index.domains, self.domains.sources))
        if unused := len(np.setdiff1d(of_sources, np.concatenate(list(self.contents.assigned.values())))):
            notes.append(f"{unused:,} images of the sources are not used: they are marked as test, or not listed.")
        if self.target_name is None and (untested := self._absent_classes(self.contents.splits["test"])):
            notes.append(f"The test has no images of: {truncated_list(untested)}")
        return notes

    def protocol(self) -> Protocol:
        images = self.contents.assigned
        training = [(split, normalize_path(self.index.names[n])) for split in SPLITS[:2] for n in images[split]]
        training_split = digest([*map(normalize_name, self.index.class_names), *training])[:16]
        return self._protocol(
            target=self.target_name,
            sources=self.spec["sources"],
            training_split=self._trained[1].training_split if self._trained else training_split,
            images=self._counts(),
            absent_classes=self._absent_by_domain(),
            eval_batch_size=self.eval_batch_size,
        )


class BalancedBatches:
    """Training batches that take images from the source domains in turn, and with `even_classes` from their classes.

    Attributes:
        by_class: For each source, the images of each class that it has.
    """

    def __init__(
        self, cache: ImageCache, labels: np.ndarray, sources: list[np.ndarray], seed: int, even_classes: bool = False
    ) -> None:
        self.cache = cache
        self.labels = labels
        self.sources = sources
        self.seed = seed
        self.even_classes = even_classes
        self.by_class = [
            [of_source[labels[of_source] == label] for label in np.unique(labels[of_source])] for of_source in sources
        ]
        self._orders: dict[tuple[object, ...], tuple[int, np.ndarray]] = {}  # each pool's current epoch and its order

    def image(self, source: int, position: int) -> int:
        """The image at a position in the endless sequence that a source gives."""
        if not self.even_classes:
            return self._from_epochs(self.sources[source], position, source)
        classes = self.by_class[source]
        chosen = self._from_epochs(np.arange(len(classes)), position, source, "classes")
        return self._from_epochs(classes[chosen], position // len(classes), source, "class", chosen)

    def _from_epochs(self, pool: np.ndarray, position: int, *name: object) -> int:
        """Goes through `pool` again and again, each time in another order."""
        epoch, offset = divmod(position, len(pool))
        if name not in self._orders or self._orders[name][0] != epoch:
            self._orders[name] = (epoch, random_state(self.seed, "order", *name, epoch).permutation(pool))
        return int(self._orders[name][1][offset])

    def __call__(self, part: BatchSlice) -> ImageBatch:
        ids = np.array([self.image(item % len(self.sources), item // len(self.sources)) for item in part.items])
        return ImageBatch(
            self.cache[ids],
            labels=torch.from_numpy(self.labels[ids]),
            domains=torch.tensor(part.items) % len(self.sources),
            ids=torch.from_numpy(ids),
            meta_target=part.step % len(self.sources),
            seed=draw_seed(random_state(self.seed, "noise", part.items.start)),
        )


def evaluation_batch(
    cache: ImageCache, labels: np.ndarray, batches: list[tuple[int, np.ndarray]], number: int
) -> ImageBatch:
    domain, ids = batches[number]
    return ImageBatch(cache[ids], torch.tensor(labels[ids]), torch.full((len(ids),), domain), torch.tensor(ids))
