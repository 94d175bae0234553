"""One progress bar for the whole run, counted in updates."""

import sys
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import ProgressBar
from tqdm import tqdm


class UpdatesBar(ProgressBar):
    """Lightning's bars count the batches of an epoch, which a run of episodes does not have."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._training: tqdm | None = None
        self._evaluating: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def _bar(self, title: str, total: Any, **options: Any) -> tqdm:
        interval = 0.2 if sys.stderr.isatty() else 15  # a log file wants few lines
        options |= {"mininterval": interval, "maxinterval": 60, "dynamic_ncols": True}
        return tqdm(desc=title, total=total, disable=not self._enabled, **options)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._training = self._bar("Training", trainer.max_steps, initial=trainer.global_step, unit="step")

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        # update() is true when it redraws, which is often enough to fetch the metrics from the device.
        if self._training is not None and self._training.update(trainer.global_step - self._training.n):
            self._show_metrics(trainer)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._show_metrics(trainer)
        self._close_evaluation()

    def _show_metrics(self, trainer: pl.Trainer) -> None:
        metrics, formats = trainer.callback_metrics, {"train/loss": ".3f", "val/accuracy": ".1%"}
        shown = [f"{key} {float(metrics[key]):{form}}" for key, form in formats.items() if key in metrics]
        if self._training is not None:
            self._training.set_postfix_str(", ".join(shown), refresh=False)

    def on_validation_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if sys.stderr.isatty() and not trainer.sanity_checking:
            self._evaluating = self._bar("Validating", self.total_val_batches, leave=False)

    def on_test_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._evaluating = self._bar("Testing", sum(trainer.num_test_batches), leave=False)

    def _count_evaluation(self, *args: Any, **kwargs: Any) -> None:
        if self._evaluating is not None:
            self._evaluating.update()

    def _close_evaluation(self) -> None:
        if self._evaluating is not None:
            self._evaluating.close()
        self._evaluating = None

    def _close(self, *args: Any, **kwargs: Any) -> None:
        self._close_evaluation()
        if self._training is not None:
            self._training.close()
        self._training = None

    on_validation_batch_end = on_test_batch_end = _count_evaluation
    on_train_end = on_test_end = on_exception = _close
