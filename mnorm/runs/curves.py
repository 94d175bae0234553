"""What a run logs: TensorBoard curves that continue across a resume, the first batch, and the hyperparameters."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor
from torch.utils.tensorboard.summary import hparams
from torchvision.utils import make_grid

from data_modules.batches import Episode
from mnorm.writing import writing

ROWS, COLUMNS = 10, 16  # the most that a picture shows
COMPARED_METRICS = ("val/accuracy", "test/accuracy")  # the columns of TensorBoard's HParams


class RunLogger(TensorBoardLogger):
    """Writes one file of events into the run folder itself, for the training and the test.

    Args:
        first_step: TensorBoard hides the folder's earlier events from this step on, since they will come again.
    """

    def __init__(self, folder: Path, first_step: int | None) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False, purge_step=first_step)
        self.folder = folder

    @contextmanager
    def opened(self) -> Iterator["RunLogger"]:
        # TensorBoard reads the files in the order of their names, which is that of their age only to the second.
        if any(self.folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)

        def report(failure: Any) -> None:
            """The writer's thread would print a failed write's traceback, though the run raises it again."""
            if not (
                issubclass(failure.exc_type, OSError) and type(failure.thread).__module__.startswith("tensorboard")
            ):
                before(failure)

        before, threading.excepthook = threading.excepthook, report
        try:
            yield self
            self.save()
        finally:
            with suppress(OSError):  # the error that led here is the one to report
                super().finalize("finished")
            threading.excepthook = before

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with writing(self.folder):  # Lightning's own would report a full disk as a value that cannot be logged
            for tag, value in metrics.items():
                self.experiment.add_scalar(tag, value, step)

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning's own would add a made-up point to the curve of each metric.
        values = {key: value if isinstance(value, int | float) else str(value) for key, value in params.items()}
        with writing(self.folder):
            for summary in hparams(values, dict.fromkeys(COMPARED_METRICS)):
                self.experiment.file_writer.add_summary(summary)

    @rank_zero_only
    def log_picture(self, tag: str, pixels: Any, step: int) -> None:
        """Takes (height, width, 3) uint8."""
        with writing(self.folder):
            self.experiment.add_image(tag, pixels, step, dataformats="HWC")

    @rank_zero_only
    def save(self) -> None:
        # No hparams.yaml: config.yaml has it all. Flushing keeps the events as recent as the checkpoints.
        with writing(self.folder):
            self.experiment.flush()

    def finalize(self, status: str) -> None:
        """The file stays open until the end of `opened`."""


class LogHyperparameters(pl.Callback):
    """Gives every logger the run's settings, by their dotted keys."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self.settings:
            for logger in trainer.loggers:
                logger.log_hyperparams(self.settings)
                logger.save()
        self.settings = {}  # a test that follows the training does not log them again


class LogFirstBatch(pl.Callback):
    """Logs the first training episode, with a row for each class, or the first batch, with a row for each domain."""

    def __init__(self, logger: RunLogger) -> None:
        self.logger = logger

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx > 0:
            return
        if isinstance(episode := batch[0], Episode):
            support = _rows(episode.support_images, episode.support_labels)
            gap = torch.full_like(support[:, :8], 128)
            picture = torch.cat([support, gap, _rows(episode.query_images, episode.query_labels)], dim=1)
            self.logger.log_picture("train/episode", picture, 0)
        elif isinstance(batch, list):  # of sites
            sites = torch.cat([torch.full_like(of_site.labels, place) for place, of_site in enumerate(batch)])
            self.logger.log_picture("train/batch", _rows(torch.cat([of_site.images for of_site in batch]), sites), 0)
        else:
            self.logger.log_picture("train/batch", _rows(batch.images, batch.domains), 0)


class LogDataWait(pl.Callback):
    """Logs the share of training time between one batch's end and the next one's arrival, validation left out."""

    def on_train_start(self, *args: Any) -> None:
        self._waited = self._worked = 0.0
        self._since: float | None = time.perf_counter()

    def on_validation_end(self, *args: Any) -> None:
        self._since = None  # this gap holds the validation and its checkpoint

    def on_train_batch_start(self, trainer: Any, *args: Any) -> None:
        # Moving a batch to a GPU, and augmenting it there, is work.
        self._waited += self._lap(trainer.datamodule.batch_arrived_at)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._worked += self._lap()
        is_update = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if is_update and trainer.global_step % trainer.log_every_n_steps == 0:
            share = self._waited / (self._waited + self._worked)
            for logger in trainer.loggers:
                logger.log_metrics({"time/data_wait": share}, trainer.global_step)
            self._waited = self._worked = 0.0

    def _lap(self, end: float | None = None) -> float:
        before, self._since = self._since, end or time.perf_counter()
        return 0.0 if before is None else self._since - before


def as_rgb(images: Tensor) -> Tensor:
    """(B, C, H, W) of any range -> (B, 3, H, W) uint8, from the first three channels."""
    images = images.cpu()
    if images.dtype != torch.uint8:
        images = images.float() - images.float().min()
        images = (255 * images / images.max().clamp(min=1e-12)).to(torch.uint8)
    return images[:, torch.arange(3) % images.shape[1]]


def _rows(images: Tensor, groups: Tensor) -> Tensor:
    """(B, C, H, W) -> one picture, (height, width, 3), with a row for each group."""
    images, groups = as_rgb(images), groups.cpu()
    rows = [images[groups == group][:COLUMNS] for group in groups.unique()[:ROWS]]
    width = max(len(row) for row in rows)
    padded = [torch.cat([row, row.new_full((width - len(row), *row.shape[1:]), 128)]) for row in rows]
    return make_grid(torch.cat(padded), nrow=width, pad_value=128).permute(1, 2, 0)
