"""Decides when checkpoints are saved, and never saves weights that are not finite."""

import math
import time
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor

from mnorm.errors import RunError, Stopped
from mnorm.runs.checkpoint_files import RECORD_KEY, RunRecord, SavedCheckpoint
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import reset_loop_counters
from mnorm.runs.stopping import StopRequest, max_over_ranks

CHECK_EVERY = 20  # batches between checks of the loss; each check waits for the device


class SaveCheckpoints(Checkpoint):
    """Keeps best.ckpt and last.ckpt, and saves before a requested stop.

    Lightning's ModelCheckpoint may leave last.ckpt stale, and forgets the best score when a run is moved.

    Args:
        resumed: The checkpoint from which the run resumes, if any.
        every_seconds: The longest time between two saves of last.ckpt.
    """

    def __init__(
        self,
        folder: RunFolder,
        record: RunRecord,
        resumed: SavedCheckpoint | None,
        stop: StopRequest,
        every_seconds: float,
    ) -> None:
        self.folder = folder
        self.record = record
        self.resumed = resumed
        self.stop = stop
        self.every_seconds = every_seconds
        self._saved_at = time.monotonic()
        self._loss_is_finite: Tensor | bool = True  # stays on the device, so that a step never waits for it

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: Any) -> None:
        checkpoint[RECORD_KEY] = self.record.as_dict()

    def on_load_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: Any) -> None:
        reset_loop_counters(checkpoint, trainer.accumulate_grad_batches)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_index: int) -> None:
        if batch_index % trainer.accumulate_grad_batches:
            return
        is_due = time.monotonic() - self._saved_at >= self.every_seconds
        stop, is_due_anywhere = max_over_ranks(trainer, self.stop.status, is_due)
        if stop or is_due_anywhere:
            self._save(trainer)
        if stop:
            raise Stopped(stop, trainer.global_step)

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._loss_is_finite = outputs["loss"].isfinite() & self._loss_is_finite
        if (index + 1) % CHECK_EVERY == 0:
            self._check_finite(bool(self._loss_is_finite), trainer)

    def on_validation_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if not trainer.sanity_checking and (stop := max_over_ranks(trainer, self.stop.status)[0]):
            self.record.validation_due = True
            self._save(trainer)
            raise Stopped(stop, trainer.global_step)

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        self._check_finite(math.isfinite(module.evaluation.cross_entropy), trainer)
        record, accuracy = self.record, module.evaluation.accuracy.mean
        record.validation_due = False
        # A tie goes to the longer-trained model.
        is_best = record.best_accuracy is None or accuracy >= record.best_accuracy
        if is_best:
            record.best_step, record.best_accuracy = trainer.global_step, accuracy
        self._save(trainer, as_best=is_best)

    def _save(self, trainer: pl.Trainer, as_best: bool = False) -> None:
        weights = trainer.lightning_module.state_dict().values()
        weights_are_finite = torch.stack([value.isfinite().all() for value in weights])
        self._check_finite(bool(weights_are_finite.all() & self._loss_is_finite), trainer)
        now = time.monotonic()
        self.record.seconds += now - self._saved_at
        self._saved_at = now
        # best.ckpt first, so that last.ckpt never records a best.ckpt that was not written.
        for path in [self.folder.best, self.folder.last] if as_best else [self.folder.last]:
            if trainer.state.fn == "fit":
                trainer.save_checkpoint(path, weights_only=False)
            else:  # repeating an interrupted validation: there is no optimizer, so the resumed state is saved
                assert self.resumed is not None
                trainer.strategy.save_checkpoint(self.resumed.content | {RECORD_KEY: self.record.as_dict()}, path)
                trainer.strategy.barrier()

    def _check_finite(self, is_finite: bool, trainer: pl.Trainer) -> None:
        if max_over_ranks(trainer, not is_finite)[0]:
            raise RunError(
                f"The loss or the weights stopped being finite by step {trainer.global_step}, and no checkpoint "
                "was replaced. Start a run with a lower --model.lr, or with --trainer.gradient_clip_val."
            )
