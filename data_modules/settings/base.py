"""The base of all data modules: it serves numbered batches to ranks and loader workers."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import platformdirs
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from data_modules.batches import DataSpec, Setting, Split
from data_modules.errors import DataError, check_at_least, check_at_most, truncated_list
from data_modules.protocol import Protocol
from data_modules.sampling.augmented import AugmentedBatches, Unaugmented
from data_modules.sampling.loading import EvaluationBatches, Part, TrainingStream
from data_modules.sampling.transfer import copy_beside_compute
from data_modules.sampling.workers import SignalSafeLoader, ignore_signals_in_worker, start_method
from data_modules.settings.overlap import Contents, SeenImages
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.files import absolute

MAX_IMAGE_SIZE = 4096
MAX_WORKERS = 256
MAX_BATCH_SIZE = 100_000  # and the most ways, shots and queries
MAX_EPISODES = 1_000_000
MAX_PASS_BYTES = 4 * 10**9  # of uint8 pixels on one device. As floats they take four times that, before any layer


class DataModule(pl.LightningDataModule):
    """A data module whose every batch is a pure function of (seed, split, number).

    Args:
        image_size: The side of the square images, in pixels.
        num_workers: Loader processes for each device. They affect only the speed.
        seed: The seed of the training batches.
        eval_seed: The seed of the validation and test episodes. Runs that share it are scored on the same episodes.
        cache_dir: Where decoded images are kept. By default $MNORM_CACHE_DIR, or the user's cache folder.
    """

    setting: ClassVar[Setting]
    title: str
    downloadable: ClassVar[str] = ""
    """What `download` fetches, worded to follow "To download". Empty if the data cannot be downloaded."""
    tests_on_imagenet = False
    """Whether the test classes are ImageNet classes, which pretrained weights have usually seen."""
    _is_first_release_run = False
    _skipped_by_run: frozenset[str] = frozenset()
    _seen_by_checkpoint: SeenImages | None = None

    def __init__(
        self, image_size: int, num_workers: int = 0, seed: int = 0, eval_seed: int = 0, cache_dir: str | None = None
    ) -> None:
        super().__init__()
        check_at_least(1, image_size=image_size)
        check_at_least(0, num_workers=num_workers)
        check_at_most(MAX_IMAGE_SIZE, image_size=image_size)
        check_at_most(MAX_WORKERS, num_workers=num_workers)
        self.image_size = image_size
        self.num_workers = num_workers
        self.seed = seed
        self.eval_seed = eval_seed
        self.cache_dir = absolute(
            cache_dir or os.environ.get("MNORM_CACHE_DIR") or platformdirs.user_cache_dir("mnorm")
        )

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

    def training_batches(self) -> Callable[[Part], Any]:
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

    @cached_property
    def contents(self) -> Contents | None:
        """The hashes of each split's images. Without them, copies of training images go unnoticed."""
        return None

    def read_as(self, run: Protocol) -> None:
        """Reads the files as an earlier run did. Call it before anything else that looks at them.

        The first release ignored or skipped some files that can now be read. Its runs keep their fingerprints.
        """
        self._is_first_release_run = run.split_fingerprint is None
        self._skipped_by_run = frozenset(run.skipped_images or () if self._is_first_release_run else ())

    def state_dict(self) -> dict[str, Any]:
        """Lightning puts this into each checkpoint, which so knows the images that it was trained on."""
        return {} if self._seen is None else {"seen_images": self._seen.as_tensors()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            if "seen_images" in state_dict:
                self._seen_by_checkpoint = SeenImages.from_tensors(state_dict["seen_images"])
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError("The checkpoint's list of its training images is damaged. Copy the file again.") from error

    def refuse_seen_images(self, split: Split) -> None:
        """Raises a `DataError` if images that the loaded checkpoint was trained on have since come into this split."""
        if self.contents is None or self._seen_by_checkpoint is None:
            return
        if len(items := self._seen_by_checkpoint.new_in(split, self.contents)):
            raise DataError(
                f"{self.contents.sizes[items].sum():,} of the {split} images were trained on by this checkpoint"
                f"{', or chose it in validation' * (split == 'test')}: "
                f"{truncated_list((self.contents.names[item] for item in items), 3)}. Give the images as they were "
                "in training, or take these out."
            )

    @cached_property
    def _seen(self) -> SeenImages | None:
        return None if self.contents is None else SeenImages.of(self.contents)

    def _content_fields(self) -> dict[str, Any]:
        """The fields of `Protocol` that come from `contents`."""
        if self.contents is None or (seen := self._seen_by_checkpoint or self._seen) is None:
            return {}
        return {
            "split_fingerprint": None if self._is_first_release_run else self.contents.fingerprint(),
            "test_images_trained_on": int(self.contents.sizes[seen.in_test(self.contents)].sum()) or None,
        }

    def _overlap_warnings(self) -> list[str]:
        if not (count := self._content_fields().get("test_images_trained_on")):
            return []
        return [
            f"WARNING: {count:,} test images were trained on: they are copies of training or validation images, and "
            "can raise the accuracy. `mnorm data` lists the copies."
        ]

    def check_shares(self, ranks: int, passes: int) -> None:
        """Checks that the batch size divides equally among the devices and the gradient accumulation passes."""
        parts = ranks * passes
        if self.update_size % parts:
            raise DataError(
                f"data.batch_size is {self.update_size} for a whole update, which {ranks} device(s) × {passes} "
                f"accumulated pass(es) cannot share equally. Set --data.batch_size to a multiple of {parts}, "
                f"such as {-(-self.update_size // parts) * parts}."
            )
        images = self.update_size // parts * self.images_per_item
        if (size := images * self.image_size**2 * self.preprocessing.channels) > MAX_PASS_BYTES:
            raise DataError(
                f"A training pass would hold {images:,} images of {self.image_size} px, which is {size / 1e9:,.1f} GB "
                f"of pixels. The limit is {MAX_PASS_BYTES // 10**9} GB. Lower --data.batch_size or --data.image_size."
            )

    def train_dataloader(self) -> DataLoader[Any]:
        """The batches from the trainer's current step to its last, as one long epoch."""
        trainer = self.trainer
        if trainer is None or trainer.max_steps < 0:
            raise DataError("Training is counted in updates, not epochs: give the Trainer max_steps.")
        ranks, passes = trainer.world_size, trainer.accumulate_grad_batches
        self.check_shares(ranks, passes)
        steps = range(trainer.global_step, trainer.max_steps)
        draw = self.training_batches()
        if self._feeds_a_gpu and isinstance(draw, AugmentedBatches):
            draw = draw.for_device
        return self._loader(TrainingStream(draw, steps, self.update_size, trainer.global_rank, ranks, passes))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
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
