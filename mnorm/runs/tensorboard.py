"""TensorBoard events in the run folder: curves that continue across a resume, and a picture of the first batch."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor
from torchvision.utils import make_grid

from data_modules.batches import Episode, ImageBatch
from mnorm.runs.lightning_internals import logging_interval
from mnorm.writing import writing

ROWS, COLUMNS = 10, 16  # the most that a picture shows


class RunLogger(TensorBoardLogger):
    """Writes into the run folder itself. On a resume, it hides the events after the resumed step."""

    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        """Without a step, it adds to the folder's events and hides none."""
        purge_step = None if resumed_step is None else resumed_step + 1
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=purge_step)
        self.folder = folder

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with writing(self.folder):  # Lightning's own would report a full disk as a value that cannot be logged
            for tag, value in metrics.items():
                self.experiment.add_scalar(tag, value, step)

    @rank_zero_only
    def save(self) -> None:
        # No hparams.yaml: config.yaml has it all. Flushing keeps the events as recent as the checkpoints.
        with writing(self.folder):
            self.experiment.flush()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        # After a failure, the error that caused it is the one to report.
        with writing(self.folder), suppress(OSError) if status == "failed" else nullcontext():
            super().finalize(status)


@contextmanager
def quiet_writer_thread() -> Iterator[None]:
    """TensorBoard's writer thread prints a failed write's traceback, then raises it again in the run."""

    def report(failure: Any) -> None:
        if not (issubclass(failure.exc_type, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            before(failure)

    before, threading.excepthook = threading.excepthook, report
    try:
        yield
    finally:
        threading.excepthook = before


class LogFirstBatch(pl.Callback):
    """Logs the first training episode, with a row for each class, or the first batch, with a row for each domain."""

    def on_train_batch_start(self, trainer: pl.Trainer, module: Any, batch: Any, batch_index: int) -> None:
        if batch_index > 0:
            return
        tag, picture = ("batch", _domains(batch)) if isinstance(batch, ImageBatch) else ("episode", _task(batch[0]))
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                with writing(Path(logger.log_dir)):
                    logger.experiment.add_image(f"train/{tag}", picture, global_step=0)


class LogDataWait(pl.Callback):
    """Logs the share of training time between one batch's end and the next one's start, validation left out."""

    def __init__(self) -> None:
        self._waited = self._worked = 0.0
        self._since = time.perf_counter()
        self._has_validated = False

    def _lap(self, *args: Any) -> float:
        before, self._since = self._since, time.perf_counter()
        return self._since - before

    def on_train_start(self, *args: Any) -> None:
        self._lap()

    def on_validation_end(self, *args: Any) -> None:
        self._has_validated = True

    def on_train_batch_start(self, *args: Any) -> None:
        gap = self._lap()
        self._waited += 0 if self._has_validated else gap  # that gap holds the validation and its checkpoint
        self._has_validated = False

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self._worked += self._lap()
        every = logging_interval(trainer)
        if (index + 1) % trainer.accumulate_grad_batches == 0 and trainer.global_step % every == 0:
            for logger in trainer.loggers:
                logger.log_metrics(
                    {"time/data_wait": self._waited / (self._waited + self._worked)}, trainer.global_step
                )
            self._waited = self._worked = 0.0


def _domains(batch: ImageBatch) -> Tensor:
    return _rows(batch.images, batch.domains)


def _task(episode: Episode) -> Tensor:
    support = _rows(episode.support_images, episode.support_labels)
    gap = torch.full_like(support[:, :, :8], 128)
    return torch.cat([support, gap, _rows(episode.query_images, episode.query_labels)], dim=2)


def _rows(images: Tensor, groups: Tensor) -> Tensor:
    """(B, C, H, W) uint8 -> one picture, (3, height, width), with a row for each group."""
    rows = [images[groups == group][:COLUMNS].cpu() for group in groups.unique()[:ROWS]]
    width = max(len(row) for row in rows)
    padded = [torch.cat([row, row.new_full((width - len(row), *row.shape[1:]), 128)]) for row in rows]
    return make_grid(torch.cat(padded), nrow=width, pad_value=128)
