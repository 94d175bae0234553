"""The base of all data modules: it serves numbered batches to ranks and loader workers."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from data_modules.batches import DataSpec, Split
from data_modules.copies import Contents, find_duplicate_groups
from data_modules.errors import DataError, truncated_list
from data_modules.limits import check_limit, check_range
from data_modules.protocol import Protocol
from data_modules.sampling.augmentation import AugmentedBatches, Unaugmented
from data_modules.sampling.loading import (
    BatchSlice,
    EvaluationBatches,
    SignalSafeLoader,
    TrainingStream,
    copy_beside_compute,
    ignore_signals_in_worker,
    start_method,
)
from data_modules.seen import NO_SKETCHES, SeenImages
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.files import cache_folder
from data_modules.storage.stored_index import StoredIndex


class DataModule(pl.LightningDataModule):
    """A data module whose every batch is a pure function of (seed, split, number).

    Args:
        image_size: The side of the square images, in pixels.
        num_workers: Loader processes for each device. They affect only the speed.
        seed: The seed of the training batches. By default that of `seed_everything`, or else 0.
        eval_seed: The seed of the validation and test episodes. Runs that share it are scored on the same episodes.
        cache_dir: Where decoded images are kept. By default $MNORM_CACHE_DIR, or the user's cache folder.
        keep_apart: Keep the copies of an image, and the images of a group, on one side of each split and episode.
            With false they count as unrelated, and incomplete split folders are pooled, so scores can be too high.

    Attributes:
        setting: The name by which an algorithm knows the kind of its batches.
        has_fixed_classes: Whether each image is scored, with the classes of training. If not, each episode is.
        downloadable: What `download` fetches, worded to follow "To download". Empty if there is nothing.
        tests_on_imagenet: Whether the test classes are ImageNet classes, which pretrained weights have usually seen.
        group_unit: What one of `groups_of` is, such as a patient.
        batch_arrived_at: The `time.perf_counter` at which the loader gave the latest batch.
    """

    setting: ClassVar[str]
    has_fixed_classes: ClassVar[bool] = False
    downloadable: ClassVar[str] = ""
    title: str
    tests_on_imagenet = False
    _seen_by_checkpoint: SeenImages | None = None
    _seen_before: tuple[SeenImages, ...] = ()
    group_unit = "group"
    batch_arrived_at: float | None = None

    def __init__(
        self,
        image_size: int,
        num_workers: int = 0,
        seed: int | None = None,
        eval_seed: int = 0,
        cache_dir: str | None = None,
        keep_apart: bool = True,
    ) -> None:
        super().__init__()
        check_range(1, "pixels on an image's side", image_size=image_size)
        check_range(0, "loader workers", num_workers=num_workers)
        self.keep_apart = keep_apart
        self.image_size = image_size
        self.num_workers = num_workers
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self.eval_seed = eval_seed
        self.cache_dir = cache_folder(cache_dir)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size)

    @property
    def update_size(self) -> int:
        """Tasks or images per update, over all devices."""
        raise NotImplementedError

    @property
    def images_per_item(self) -> int:
        """The most images in one of the `update_size` tasks or images."""
        return 1

    @property
    def spec(self) -> DataSpec:
        """What an algorithm needs to build its network."""
        raise NotImplementedError

    def training_batches(self) -> Callable[[BatchSlice], Any]:
        raise NotImplementedError

    def evaluation_batches(self, split: Split) -> EvaluationBatches:
        raise NotImplementedError

    def describe(self) -> list[str]:
        """The lines about the data that a run prints before it starts."""
        raise NotImplementedError

    def protocol(self) -> Protocol:
        """Everything about the data that decides what a score means."""
        raise NotImplementedError

    def inspect(self) -> list[str]:
        """The detailed report that `mnorm data` prints."""
        raise NotImplementedError

    def download(self, mirror: str | None = None) -> None:
        """Downloads the data into `data.root`, if it is `downloadable`."""
        raise NotImplementedError

    def parts(self, split: Split) -> dict[str, range]:
        """The episodes of each source, for a data set whose sources are reported separately."""
        return {}

    @property
    def contents(self) -> Contents:
        """The hashes of each split's images."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Lightning puts this into each checkpoint, which so knows the images that it was trained on."""
        seen = reduce(SeenImages.after, self._seen_before, self._seen_with_sketches)
        return {"seen_images": seen.as_tensors()}

    def count_as_trained_on(self, seen: SeenImages) -> None:
        """Adds images that the run's starting weights learned from, so that its checkpoints know them too."""
        self._seen_before += (seen,)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            if "seen_images" in state_dict:
                self._seen_by_checkpoint = SeenImages.from_tensors(state_dict["seen_images"])
                self.count_as_trained_on(self._seen_by_checkpoint)
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError("The checkpoint's list of its training images is damaged. Copy the file again.") from error

    def stored_index(self) -> StoredIndex | None:
        """What a run is to store of its images, if they are a user's own files."""
        return None

    def obey(self, stored: StoredIndex) -> None:
        """Says, before any file is looked at, how a run read and split them. That holds while they are the same."""

    def use_checkpoint_classes(self, spec: DataSpec, protocol: Protocol) -> None:
        """Says, before any file is looked at, that the data is to test a model that was trained with these."""

    def relative_paths(self) -> list[str]:
        """How the user knows each item of `contents`."""
        return list(self.contents.names)

    def groups_of(self, images: np.ndarray) -> np.ndarray | None:
        """The name of each image's group, for intervals. None if the images are independent of each other."""
        return None

    def sketches(self, items: np.ndarray) -> np.ndarray:
        """Their `sketches_of`. There are none where resaved versions are not looked for."""
        return NO_SKETCHES[:, 1:]

    def seen_among(self, split: Split, seen: SeenImages) -> np.ndarray:
        """The items of a held-out split that other weights have learned from."""
        items = seen.new_in(split, self.contents)
        return np.union1d(items, seen.resaved_in_test(self.contents, self.sketches)) if split == "test" else items

    def refuse_seen_images(self, split: Split) -> None:
        """Raises a `DataError` if images that the loaded checkpoint was trained on have since come into this split."""
        if self._seen_by_checkpoint and len(items := self.seen_among(split, self._seen_by_checkpoint)):
            use = "were trained on, or validated on," if split == "test" else "were trained on"
            paths = self.relative_paths()
            raise DataError(
                f"{self.contents.count(items):,} of the {split} images {use} by this checkpoint, as copies or through "
                f"their group: {truncated_list((paths[item] for item in items), 3)}. Give the images as "
                "they were in training, or take these out."
            )

    def _duplicate_groups(
        self, hashes: np.ndarray, groups: Sequence[str] = (), pairs: Sequence[list[int]] = ()
    ) -> np.ndarray:
        return find_duplicate_groups(hashes, groups, pairs) if self.keep_apart else np.arange(len(hashes))

    @cached_property
    def _seen(self) -> SeenImages:
        return SeenImages.of(self.contents)

    @cached_property
    def _seen_with_sketches(self) -> SeenImages:
        items = np.concatenate([self.contents.splits["train"], self.contents.splits["val"]])
        if not len(sketches := self.sketches(items)):
            return self._seen
        return self._seen._replace(sketches=np.column_stack([self.contents.hashes[items, 0], sketches]))

    def _content_fields(self) -> dict[str, Any]:
        """The fields of `Protocol` that come from `contents`."""
        contents, seen = self.contents, self._seen_by_checkpoint or self._seen
        return {
            "split_fingerprint": contents.fingerprint(),
            "copies": contents.linked() or None,
            "copies_left_out": contents.left_out() or None,
            "test_images_trained_on": contents.count(seen.in_test(contents)) or None,
        }

    def _notes_on_copies(self) -> list[str]:
        notes = []
        if count := sum(self.contents.linked().values()):
            notes.append(
                f"{count:,} images have copies or share a group, such as a patient. Related images are never divided "
                "between splits, or between an episode's support set and queries."
            )
        if left_out := self.contents.left_out():
            counts = " and ".join(f"{count:,} {split}" for split, count in left_out.items())
            notes.append(f"Left out {counts} images that are copies of held-out images, or in a group with one.")
        if count := self.contents.count(self._seen.in_test(self.contents)):
            notes.append(f"WARNING: with these settings, {count:,} test images are trained or validated on.")
        return notes

    def batch_multiple(self, ranks: int, passes: int) -> int:
        return ranks * passes

    def check_shares(self, ranks: int, passes: int) -> None:
        """Checks that the batch size divides equally among the devices and the gradient accumulation passes."""
        parts, multiple = ranks * passes, self.batch_multiple(ranks, passes)
        if self.update_size % multiple:
            raise DataError(
                f"data.batch_size is {self.update_size} per update, which cannot be divided among {ranks} device(s) × "
                f"{passes} accumulation step(s). Set --data.batch_size to a multiple of {multiple}, "
                f"such as {-(-self.update_size // multiple) * multiple}."
            )
        images = self.update_size // parts * self.images_per_item
        check_limit(
            f"A training pass of {images:,} images of {self.image_size} px",
            images * self.image_size**2 * self.preprocessing.channels,
            "bytes of pixels on one device",
            "Lower --data.batch_size or --data.image_size.",
        )

    def train_dataloader(self) -> DataLoader[Any]:
        """The batches from the trainer's current step to its last, as one long epoch. Without one they never end."""
        trainer = self.trainer
        if trainer is None:
            steps, rank, ranks, passes = range(sys.maxsize), 0, 1, 1
        elif trainer.max_steps < 0:
            raise DataError("Training is counted in updates, not epochs: give the Trainer max_steps.")
        else:
            steps = range(trainer.global_step, trainer.max_steps)
            rank, ranks, passes = trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches
        self.check_shares(ranks, passes)
        draw = self.training_batches()
        if self._feeds_a_gpu and isinstance(draw, AugmentedBatches):
            draw = draw.for_device
        return self._loader(TrainingStream(draw, steps, self.update_size, rank, ranks, passes))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        self.batch_arrived_at = time.perf_counter()
        if device.type == "cuda":
            batch = copy_beside_compute(batch, device)
        else:
            batch = super().transfer_batch_to_device(batch, device, dataloader_idx)
        return batch.augmented() if isinstance(batch, Unaugmented) else batch

    @property
    def _feeds_a_gpu(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _evaluation_loader(self, split: Split) -> DataLoader[Any]:
        batches = self.evaluation_batches(split)
        if self.trainer is None or self.trainer.world_size == 1:
            return self._loader(batches)
        # The sampler pads with repeats, so that no rank waits for another. The metric drops them.
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        return self._loader(batches, sampler=DistributedSampler(batches, ranks, rank, shuffle=False))

    def _loader(self, batches: Any, **options: Any) -> DataLoader[Any]:
        if self.num_workers:
            # A spawned worker imports torch anew, which is too slow to repeat for each validation.
            options |= {"multiprocessing_context": start_method(), "persistent_workers": start_method() == "spawn"}
        return SignalSafeLoader(
            batches,
            batch_size=None,
            num_workers=self.num_workers,
            worker_init_fn=ignore_signals_in_worker,
            pin_memory=self._feeds_a_gpu,
            generator=torch.Generator(),  # otherwise starting a loader would advance torch's global generator
            **options,
        )
