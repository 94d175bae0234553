"""What all data modules share: files → index → image cache → batches."""

import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import platformdirs
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from data_modules.batches import DataSpec, Setting, Split
from data_modules.cache import ImageCache
from data_modules.decoding import Preprocessing
from data_modules.errors import DataError, check_at_least
from data_modules.files import plain
from data_modules.index import ImageIndex
from data_modules.loading import EvaluationBatches, Part, TrainingStream, leave_signals_to_parent
from data_modules.seeding import digest


class ImageDataModule(pl.LightningDataModule):
    """A data set whose every batch is a pure function of (seed, split, number).

    Args:
        image_size: The side of the square images, in pixels.
        num_workers: Loader processes for each device. They change the speed and nothing else.
        seed: Decides the training batches.
        eval_seed: Decides the validation and test episodes, so that all runs can be scored on the same ones.
        split_seed: Decides a split that no list gives.
        skip_broken: Leave out images that cannot be decoded, instead of stopping.
        cache_dir: Where decoded images are kept. By default $MNORM_CACHE_DIR, or the user's cache folder.
    """

    setting: ClassVar[Setting]
    title: ClassVar[str]
    split_rule: str
    """How the data was split, in words. Set by the method that splits it."""

    def __init__(
        self,
        image_size: int,
        num_workers: int = 0,
        seed: int = 0,
        eval_seed: int = 0,
        split_seed: int = 0,
        skip_broken: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        super().__init__()
        check_at_least(1, image_size=image_size)
        check_at_least(0, num_workers=num_workers)
        self.image_size = image_size
        self.num_workers = num_workers
        self.seed = seed
        self.eval_seed = eval_seed
        self.split_seed = split_seed
        self.skip_broken = skip_broken
        chosen = cache_dir or os.environ.get("MNORM_CACHE_DIR") or platformdirs.user_cache_dir("mnorm")
        self.cache_dir = Path(chosen).expanduser().absolute()

    # A data set supplies these two, and its setting's split.

    def scan(self) -> ImageIndex:
        """Finds the images, or raises a `DataError` that says how to get them."""
        raise NotImplementedError

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size)

    # A setting supplies these.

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
        """What a run should say of its data before it starts."""
        notes = [f"Split: {self.split_rule}"]
        if self.index.ignored_files:
            notes.append(f"Ignored {self.index.ignored_files:,} files without an image extension.")
        if self.cache.broken:
            notes.append(f"Skipped {len(self.cache.broken):,} broken images.")
        return notes

    def protocol(self) -> dict[str, Any]:
        """All that decides what a score means, in plain values."""
        index = self.index
        return {
            "setting": self.setting,
            "fingerprint": digest((self.cache.pixel_hash, *index.labels.tolist(), *index.domains.tolist()))[:16],
            "preprocessing": asdict(self.preprocessing),
            "split_rule": self.split_rule,
            "eval_seed": self.eval_seed,
            "ignored_files": index.ignored_files,
            "skipped_images": [index.names[number] for number in self.cache.broken],
        }

    # The rest is shared.

    @cached_property
    def scanned(self) -> ImageIndex:
        """The index before any image is opened: enough to check names against."""
        return self.scan()

    @cached_property
    def cache(self) -> ImageCache:
        cache = ImageCache(self.scanned, self.preprocessing, self.cache_dir)
        if cache.broken and not self.skip_broken:
            lines = [f"  {self.scanned.sources[number]}: {why}" for number, why in cache.broken.items()]
            head = f"{len(lines):,} images cannot be read. Replace them, or pass --data.skip_broken true."
            raise DataError("\n".join([head, *lines]))
        return cache

    @cached_property
    def index(self) -> ImageIndex:
        """The images that can be drawn."""
        return self.scanned.without(self.cache.broken)

    def choose_domains(self, target: str | None, sources: list[str] | None) -> tuple[int, list[int]]:
        """The numbers of the target and source domains. Unless named, all others are sources."""
        names = self.scanned.domain_names
        numbers = {plain(name): number for number, name in enumerate(names)}

        def number(key: str, name: str | None) -> int:
            if name is None or plain(name) not in numbers:
                problem = "needs a domain to hold out" if name is None else f"has no domain {name!r}"
                raise DataError(f"{self.title} {problem}. Set --data.{key} to one of: {', '.join(names)}.")
            return numbers[plain(name)]

        held_out = number("target", target)
        if sources is None:
            chosen = [other for other in range(len(names)) if other != held_out]
        else:
            chosen = sorted({number("sources", name) for name in sources})
        if held_out in chosen or not chosen:
            raise DataError(
                f"Training needs source domains other than the target, {names[held_out]}. "
                f"Set --data.sources to some of the others among: {', '.join(names)}."
            )
        return held_out, chosen

    def check_parts(self, ranks: int, passes: int) -> None:
        """Refuses an update that the devices and accumulated passes cannot share equally."""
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
        self.check_parts(ranks, passes)
        steps = range(trainer.global_step, trainer.max_steps)
        draw = self.training_batches()
        return self._loader(TrainingStream(draw, steps, self.update_size, trainer.global_rank, ranks, passes))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._evaluation_loader("test")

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
            worker_init_fn=leave_signals_to_parent,
            pin_memory=on_gpu,
            generator=torch.Generator(),  # or starting a loader would draw from the model's generator
            **options,
        )
