"""The base of all data modules: it serves numbered batches to ranks and loader workers."""

import os
from collections.abc import Callable
from typing import Any, ClassVar

import platformdirs
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from data_modules.batches import DataSpec, Setting, Split
from data_modules.errors import DataError, check_at_least
from data_modules.protocol import Protocol
from data_modules.sampling.loading import EvaluationBatches, Part, TrainingStream, ignore_signals_in_worker
from data_modules.sampling.transfer import copy_beside_compute
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.files import absolute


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

    def __init__(
        self, image_size: int, num_workers: int = 0, seed: int = 0, eval_seed: int = 0, cache_dir: str | None = None
    ) -> None:
        super().__init__()
        check_at_least(1, image_size=image_size)
        check_at_least(0, num_workers=num_workers)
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

    def check_shares(self, ranks: int, passes: int) -> None:
        """Checks that the batch size divides equally among the devices and the gradient accumulation passes."""
        parts = ranks * passes
        if self.update_size % parts:
            raise DataError(
                f"data.batch_size is {self.update_size} for a whole update, which {ranks} device(s) × {passes} "
                f"accumulated pass(es) cannot share equally. Set --data.batch_size to a multiple of {parts}, "
                f"such as {-(-self.update_size // parts) * parts}."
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
        return self._loader(TrainingStream(draw, steps, self.update_size, trainer.global_rank, ranks, passes))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if device.type == "cuda":
            return copy_beside_compute(batch, device)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _evaluation_loader(self, split: Split) -> DataLoader[Any]:
        batches = self.evaluation_batches(split)
        if self.trainer is None or self.trainer.world_size == 1:
            return self._loader(batches)
        # The sampler pads with repeats, so that no rank waits for another. The metric drops them.
        ranks, rank = self.trainer.world_size, self.trainer.global_rank
        return self._loader(batches, sampler=DistributedSampler(batches, ranks, rank, shuffle=False))

    def _loader(self, batches: Any, **options: Any) -> DataLoader[Any]:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            batches,
            batch_size=None,
            num_workers=self.num_workers,
            worker_init_fn=ignore_signals_in_worker,
            pin_memory=on_gpu,
            generator=torch.Generator(),  # otherwise starting a loader would advance torch's global generator
            **options,
        )
