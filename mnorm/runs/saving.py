"""Decides when checkpoints are saved, and never saves weights that are not finite."""

import io
import math
import pickle
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint
from torch import Tensor

from mnorm.errors import ConfigError, RunError, Stopped
from mnorm.runs.checkpoint_files import RECORD_KEY, RunRecord, SavedCheckpoint
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import reset_loop_counters
from mnorm.runs.stopping import StopRequest, max_over_ranks

CHECK_EVERY = 20  # batches between checks of the loss; each check waits for the device
AGREE_SECONDS = 2
QUEUED_DEVICES = ("cuda",)  # they work through a queue, behind the host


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
        self._validated_step = resumed.step if resumed else 0
        self._has_checked_callback_states = False
        self._counts_sanity_check = False

    def validate_before_training(self, trainer: pl.Trainer) -> None:
        """Makes Lightning's sanity check a whole validation, so that the untrained weights can be the best."""
        trainer.num_sanity_val_steps = float("inf")
        self._counts_sanity_check = True

    def on_sanity_check_end(self, trainer: pl.Trainer, module: Any) -> None:
        if self._counts_sanity_check:
            self.record.initial_accuracy = module.evaluation.accuracy.mean
            for logger in trainer.loggers:  # Lightning logs nothing of a sanity check
                logger.log_metrics({"val/accuracy": module.evaluation.accuracy.mean}, 0)
                logger.save()
            self._save_validated(trainer, module)

    def setup(self, trainer: Any, module: pl.LightningModule, stage: str) -> None:
        writer = trainer.strategy.checkpoint_io
        writer.reserved = (self.folder.best, self.folder.last)
        # A user's ModelCheckpoint writes beside ours by default, and may want the same names.
        for theirs in [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]:
            place = Path(theirs.dirpath or self.folder.last.parent)
            names = [theirs.filename, theirs.save_last and theirs.CHECKPOINT_NAME_LAST]
            if any(writer.is_reserved(place / f"{name}{theirs.FILE_EXTENSION}") for name in names if name):
                theirs.dirpath = str(self.folder.callbacks_checkpoints.resolve())
        # A repeated validation runs outside `fit`, where such as EarlyStopping would not count it.
        self._finishes_validations = any(
            type(callback).state_dict is not pl.Callback.state_dict for callback in trainer.callbacks
        )

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: Any) -> None:
        step, record = trainer.global_step, self.record
        checkpoint[RECORD_KEY] = record.as_dict()
        is_validation_step = step % record.config.trainer["val_check_interval"] == 0 or step == trainer.max_steps
        if is_validation_step and step != self._validated_step:  # a user's callback saves before this one does
            checkpoint[RECORD_KEY]["validation_due"] = True
        if not self._has_checked_callback_states:
            _refuse_unreadable_states(checkpoint["callbacks"])
            self._has_checked_callback_states = True

    def on_load_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: Any) -> None:
        reset_loop_counters(checkpoint, trainer.accumulate_grad_batches)
        trainer.should_stop = self.record.stop_requested

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._saved_at = time.monotonic()
        self._next_agreement, self._agreed_at = 0, (trainer.global_step, self._saved_at)

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_index: int) -> None:
        if batch_index % trainer.accumulate_grad_batches or trainer.global_step < self._next_agreement:
            return
        is_due = time.monotonic() - self._saved_at >= self.every_seconds
        stop, is_due_anywhere, minus_pause = max_over_ranks(trainer, self.stop.status, is_due, -self._pause(trainer))
        self._next_agreement = trainer.global_step - minus_pause
        if stop or is_due_anywhere:
            self._save(trainer)
        if stop:
            raise Stopped(stop, trainer.global_step)

    def _pause(self, trainer: pl.Trainer) -> int:
        """The updates until the ranks next agree on stopping and saving. On GPUs, that drains each one's queue."""
        (step, then), self._agreed_at = self._agreed_at, (trainer.global_step, time.monotonic())
        if trainer.world_size == 1 or trainer.strategy.root_device.type not in QUEUED_DEVICES:
            return 1
        updates_per_second = (trainer.global_step - step) / max(time.monotonic() - then, 1e-6)
        return int(min(max(updates_per_second * AGREE_SECONDS, 1), CHECK_EVERY))

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if outputs and "loss" in outputs:  # a subclass's step may skip a batch
            self._loss_is_finite = outputs["loss"].isfinite() & self._loss_is_finite
        if (index + 1) % CHECK_EVERY == 0:
            self._check_finite(bool(self._loss_is_finite), trainer)

    def on_validation_batch_start(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.sanity_checking or self._finishes_validations:
            return
        if stop := max_over_ranks(trainer, self.stop.status)[0]:
            self.record.validation_due = True
            self._save(trainer)
            raise Stopped(stop, trainer.global_step)

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._save_validated(trainer, module)

    def _save_validated(self, trainer: pl.Trainer, module: Any) -> None:
        self._check_finite(math.isfinite(module.evaluation.cross_entropy), trainer)
        record, accuracy = self.record, module.evaluation.accuracy.mean
        record.validation_due, self._validated_step = False, trainer.global_step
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
        self.record.stop_requested |= bool(trainer.should_stop) and trainer.global_step < trainer.max_steps
        writer: Any = trainer.strategy.checkpoint_io
        reserved, writer.reserved = writer.reserved, ()
        try:
            # best.ckpt first, so that last.ckpt never records a best.ckpt that was not written.
            for path in [self.folder.best, self.folder.last] if as_best else [self.folder.last]:
                self._write(trainer, path)
        finally:
            writer.reserved = reserved

    def _write(self, trainer: pl.Trainer, path: Path) -> None:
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
                f"was replaced. {_against_divergence(trainer.precision)}"
            )


def _against_divergence(precision: str) -> str:
    if precision == "16-true":
        return (
            "With 16-true the optimizer computes in float16, where small numbers round to 0. Start a run in a new "
            "folder with --trainer.precision bf16-mixed."
        )
    overflow = " float16 can also overflow, where --trainer.precision bf16-mixed does not." * (precision == "16-mixed")
    return f"Start a run in a new folder with a lower --model.lr, or with --trainer.gradient_clip_val.{overflow}"


def _refuse_unreadable_states(states: dict[str, Any]) -> None:
    """Otherwise the run would train to its end, and then fail to read its own best.ckpt."""
    for name, state in states.items():
        try:
            torch.save(state, buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"The state_dict of the callback {name} holds objects that a checkpoint may not. Make it return only "
                "tensors, numbers, text, lists and dicts."
            ) from error
