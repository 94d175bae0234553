"""Checkpoints: what they hold, how they are read, and when they are saved. They are tensors and plain values only."""

import io
import math
import pickle
import time
import zipfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.callbacks import Checkpoint, ModelCheckpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import Tensor

from data_modules.protocol import Protocol
from data_modules.storage.decoding import Preprocessing
from mnorm.algorithms import Algorithm
from mnorm.config.request import is_plain
from mnorm.config.settings import Config
from mnorm.errors import ConfigError, Diverged, Stopped
from mnorm.migrations import CHECKPOINT_FORMAT_KEY, migrate_checkpoint
from mnorm.runs.folder import RunFolder
from mnorm.runs.lightning_internals import RunTrainer, reset_loop_counters
from mnorm.writing import atomic_write

RECORD_KEY = "mnorm_run"
CHECK_EVERY = 20  # batches between checks of the loss; each check waits for the device
AGREE_SECONDS = 2


@dataclass
class RunRecord:
    """What a checkpoint holds about its run, beside Lightning's own state.

    Attributes:
        config: The experiment, without the settings that belong to a machine.
        best_step: The step of best.ckpt, and `best_accuracy` its validation accuracy.
        initial_accuracy: From pretrained weights, the validation accuracy before the first update.
        last_cross_entropy: That of the latest validation, and `last_train_cross_entropy` that of the update before it.
        validation_due: Whether this step's validation is still to come.
        stop_requested: Whether a callback has asked to end the training before max_steps.
        seconds: Time spent training, summed over resumes.
        extensions: For each increase of max_steps: the step at which it came, and the values before and after.
        callbacks: The user's callbacks that may change the training, each with the steps for which it was there.
        ranks: The number of ranks, if it changes the weights.
        pretrained_sha256: The hash of the weights that the run began with.
        pretrained_on_own_split: Whether those weights had learned from nothing but this run's training classes.
        origin: If this run's folder began with a checkpoint from elsewhere, that checkpoint's hash.
    """

    config: Config
    protocol: Protocol
    best_step: int | None = None
    best_accuracy: float | None = None
    initial_accuracy: float | None = None
    last_cross_entropy: float | None = None
    last_train_cross_entropy: float | None = None
    validation_due: bool = False
    stop_requested: bool = False
    seconds: float = 0.0
    extensions: list[dict[str, int]] = field(default_factory=list)
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    ranks: int | None = None
    pretrained_sha256: str | None = None
    pretrained_on_own_split: bool = False
    origin: str | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunRecord":
        config, protocol = Config.from_dict(stored["config"]), Protocol.from_dict(stored["protocol"])
        return replace(cls(**stored), config=config, protocol=protocol)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"config": self.config.as_dict(), "protocol": self.protocol.as_dict()}


@dataclass
class SavedCheckpoint:
    """A checkpoint that `mnorm fit` wrote: checked, migrated and in memory."""

    path: Path
    content: dict[str, Any]
    record: RunRecord

    @property
    def step(self) -> int:
        return int(self.content["global_step"])


def read_checkpoint(path: Path) -> SavedCheckpoint:
    if not path.is_file():
        raise ConfigError(f"There is no checkpoint at {path}. Give a file, such as <run>/checkpoints/best.ckpt.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not verify the checksums
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        raise ConfigError(
            f"{path} is damaged, or holds more than tensors and plain values. Copy it again. If there is no copy, "
            "delete it: a run resumes from whichever of last.ckpt and best.ckpt is left."
        ) from error
    try:
        if CHECKPOINT_FORMAT_KEY in content:
            content = migrate_checkpoint(content, path)
            if _is_complete(content, record := RunRecord.from_dict(content[RECORD_KEY])):
                return SavedCheckpoint(path, content, record)
    except ConfigError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
        pass
    raise ConfigError(f"{path} was not written by `mnorm fit`. Give a checkpoint from a run folder.")


def _is_complete(content: dict[str, Any], record: RunRecord) -> bool:
    spec = content["hyper_parameters"]["spec"]
    Preprocessing(**spec["preprocessing"])
    return (
        isinstance(content["state_dict"], dict)
        and isinstance(content["global_step"], int)
        and spec.keys() >= {"setting", "classes", "sources", "ways"}
        and is_plain(record.config.as_dict())
        and bool(record.config.norm and record.config.max_steps)
    )


def load_weights(model: Algorithm, checkpoint: SavedCheckpoint) -> None:
    try:
        model.load_state_dict(checkpoint.content["state_dict"])
    except RuntimeError as error:
        raise ConfigError(
            f"The weights in {checkpoint.path} do not fit the network for these settings. Keep the data.image_size "
            "and data.ways of its training, and the layers of any plug-in as they were."
        ) from error
    model.load_measurements(checkpoint.content)


def write_checkpoint(content: dict[str, Any], *paths: Path) -> None:
    torch.save(content, buffer := io.BytesIO())
    for path in paths:
        atomic_write(path, buffer.getbuffer())


class CheckpointIO(TorchCheckpointIO):
    """What Lightning resumes from, and a user's callbacks save through. Its own writer ignores a PermissionError.

    Attributes:
        reserved: The files that callbacks may neither replace nor remove.
    """

    reserved: tuple[Path, ...] = ()

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path)).content

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, self._unreserved(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        super().remove_checkpoint(self._unreserved(Path(path)))

    def is_reserved(self, path: Path) -> bool:
        # Some file systems ignore case.
        return any(str(path.resolve()).casefold() == str(reserved.resolve()).casefold() for reserved in self.reserved)

    def _unreserved(self, path: Path) -> Path:
        if self.is_reserved(path):
            raise ConfigError(f"A callback would replace {path}, which is the run's own. Give it another file name.")
        return path


class SaveCheckpoints(Checkpoint):
    """Keeps best.ckpt and last.ckpt, saves before a stop, and never saves weights that are not finite.

    Lightning's ModelCheckpoint may leave last.ckpt stale, and forgets the best score when a run is moved.

    Args:
        step: The step at which the run starts or resumes.
        stop_reason: Gives the exit status to stop with, or 0 to continue.
        every_seconds: The longest time between two saves of last.ckpt.
        validates_untrained: Makes Lightning's sanity check a whole validation, so that step 0 can be the best.
    """

    def __init__(
        self,
        folder: RunFolder,
        record: RunRecord,
        step: int,
        stop_reason: Callable[[], int],
        every_seconds: float,
        validates_untrained: bool,
    ) -> None:
        self.folder, self.record = folder, record
        self.stop_reason, self.every_seconds, self.validates_untrained = stop_reason, every_seconds, validates_untrained
        self._validated_step = step
        self._saved_at = time.monotonic()
        self._loss_is_finite: Tensor | bool = True  # stays on the device, so that a step never waits for it

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trainer.validation_due = self.record.validation_due
        if self.validates_untrained:
            trainer.num_sanity_val_steps = math.inf
        writer = trainer.strategy.checkpoint_io
        writer.reserved = (self.folder.best, self.folder.last)
        # A user's ModelCheckpoint writes beside ours by default, and may want the same names.
        for theirs in [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]:
            place = Path(theirs.dirpath or self.folder.last.parent)
            names = [theirs.filename, theirs.save_last and theirs.CHECKPOINT_NAME_LAST]
            if any(writer.is_reserved(place / f"{name}{theirs.FILE_EXTENSION}") for name in names if name):
                theirs.dirpath = str(self.folder.last.parent.resolve() / "callbacks")

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[RECORD_KEY] = replace(self.record, validation_due=self._awaits_validation(trainer)).as_dict()
        try:  # or the run would train to its end, and then fail to read its own best.ckpt
            torch.save(checkpoint.get("callbacks"), buffer := io.BytesIO())
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"A state_dict may hold only tensors, numbers, text, lists and dicts. That of one of these callbacks "
                f"holds more: {', '.join(checkpoint['callbacks'])}."
            ) from error

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        reset_loop_counters(checkpoint, trainer.accumulate_grad_batches)
        trainer.should_stop = self.record.stop_requested

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if self.validates_untrained:
            self.record.initial_accuracy = pl_module.validation_score
            for logger in trainer.loggers:  # Lightning logs nothing of a sanity check
                logger.log_metrics({"val/accuracy": pl_module.evaluation.accuracy.mean}, 0)
                logger.save()
            self._save_validated(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._saved_at = time.monotonic()
        self._next_agreement, self._agreed_at = 0, (trainer.global_step, self._saved_at)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0 and trainer.global_step >= self._next_agreement:
            self._save_or_stop_if_due(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if outputs and "loss" in outputs:  # a subclass's step may skip a batch
            self._loss_is_finite = outputs["loss"].isfinite() & self._loss_is_finite
        if (batch_idx + 1) % CHECK_EVERY == 0:
            self._check_finite(trainer, bool(self._loss_is_finite))
        # Save now: stopping during validation saves nothing.
        if self._awaits_validation(trainer) and (status := trainer.max_over_ranks(self.stop_reason())[0]):
            self._save(trainer, self.folder.last)
            raise Stopped(status, trainer.global_step)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save_validated(trainer, pl_module)

    def _awaits_validation(self, trainer: RunTrainer) -> bool:
        step = trainer.global_step
        is_validation_step = step % self.record.config.trainer["val_check_interval"] == 0 or step == trainer.max_steps
        return is_validation_step and step != self._validated_step

    def _save_or_stop_if_due(self, trainer: RunTrainer) -> None:
        is_due = time.monotonic() - self._saved_at >= self.every_seconds
        status, is_due_anywhere, minus_pause = trainer.max_over_ranks(self.stop_reason(), is_due, -self._pause(trainer))
        self._next_agreement = trainer.global_step - minus_pause
        if status or is_due_anywhere:
            self._save(trainer, self.folder.last)
        if status:
            raise Stopped(status, trainer.global_step)

    def _pause(self, trainer: RunTrainer) -> int:
        """Updates until the next all-reduce of the stop flag. It forces a GPU sync, so there it runs every 2 s."""
        (step, then), self._agreed_at = self._agreed_at, (trainer.global_step, time.monotonic())
        if trainer.world_size == 1 or trainer.strategy.root_device.type == "cpu":
            return 1
        updates_per_second = (trainer.global_step - step) / max(time.monotonic() - then, 1e-6)
        return int(min(max(updates_per_second * AGREE_SECONDS, 1), CHECK_EVERY))

    def _save_validated(self, trainer: RunTrainer, model: Any) -> None:
        record, accuracy = self.record, model.validation_score
        self._check_finite(trainer, math.isfinite(model.evaluation.cross_entropy))
        record.last_cross_entropy, self._validated_step = model.evaluation.cross_entropy, trainer.global_step
        if (training_loss := model.loss_terms.get("train/cross_entropy")) is not None:
            record.last_train_cross_entropy = float(training_loss)
        if record.best_accuracy is None or accuracy >= record.best_accuracy:  # a tie goes to the later step
            record.best_step, record.best_accuracy = trainer.global_step, accuracy
            self._save(trainer, self.folder.best, self.folder.last)  # so last.ckpt never names an unwritten best
        else:
            self._save(trainer, self.folder.last)

    def _save(self, trainer: RunTrainer, *paths: Path) -> None:
        weights = trainer.lightning_module.state_dict().values()
        weights_are_finite = torch.stack([value.isfinite().all() for value in weights]).all()
        self._check_finite(trainer, bool(weights_are_finite & self._loss_is_finite))
        now = time.monotonic()
        self.record.seconds += now - self._saved_at
        self._saved_at = now
        self.record.stop_requested |= bool(trainer.should_stop) and trainer.global_step < trainer.max_steps
        content = trainer.checkpoint()
        if trainer.is_global_zero:
            write_checkpoint(content, *paths)
        trainer.strategy.barrier()

    def _check_finite(self, trainer: RunTrainer, is_finite: bool) -> None:
        if trainer.max_over_ranks(not is_finite)[0]:
            in_float16 = trainer.precision.startswith("16")
            fix = (
                "--trainer.precision bf16-mixed" if in_float16 else "a lower --model.lr, or --trainer.gradient_clip_val"
            )
            raise Diverged(
                f"The run diverged: the loss or the weights stopped being finite by step {trainer.global_step}, and "
                f"no checkpoint was replaced. Start a run in a new folder with {fix}."
            )
