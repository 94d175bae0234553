"""The callbacks that every `Algorithm` adds to its Trainer: logging, accuracy, the transduction probe and more."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from data_modules.settings.base import DataModule
from mnorm.algorithms.optimization import AverageWeights
from mnorm.analysis.accuracy import Evaluation, Scores
from mnorm.analysis.classes import Answers, Calibration

PROBED_BATCHES = 3  # transduction is measured on this many batches of each test
IN_PROGRESS_BAR = ("train/loss", "val/accuracy")


def _log(model: Any, values: dict[str, float], **options: Any) -> None:
    for name, value in values.items():
        model.log(name, value, prog_bar=name in IN_PROGRESS_BAR, **options)


class LogTraining(pl.Callback):
    """Logs the losses, learning rates and the norm's own values, averaged over all ranks and passes of an update.

    It runs before the backward pass, so it logs the learning rates and α that the update used.
    """

    def on_train_start(self, trainer: pl.Trainer, model: Any) -> None:
        self._passes: list[Tensor] = []

    def on_train_batch_start(self, trainer: pl.Trainer, model: Any, batch: Any, batch_index: int) -> None:
        self._batch, self._batch_index = batch, batch_index

    def on_before_backward(self, trainer: Any, model: Any, loss: Tensor) -> None:
        batch, self._batch = self._batch, None
        step, every = trainer.global_step + 1, trainer.log_every_n_steps
        is_due = step == trainer.max_steps or (every and step % every == 0)
        if not is_due or not model.loss_terms:  # a subclass with its own training_step has no terms
            return
        logs = model.loss_terms | model.norm_logs(batch)
        self._passes.append(torch.stack([value.detach().float() for value in logs.values()]))
        if (self._batch_index + 1) % trainer.accumulate_grad_batches:
            return
        means = trainer.strategy.reduce(torch.stack(self._passes).mean(0))
        self._passes.clear()
        groups = enumerate(trainer.optimizers[0].param_groups)  # those of a subclass's optimizer may have no names
        learning_rates = {f"lr/{group.get('name', number)}": float(group["lr"]) for number, group in groups}
        values = dict(zip(logs, means.tolist(), strict=True)) | learning_rates
        _log(model, values, logger=False)  # for other callbacks
        # Written directly, since Lightning's count of logging steps can shift when a run is resumed.
        for logger in trainer.loggers:
            logger.log_metrics(values, step)
            logger.save()


class _EvaluationCallback(pl.Callback):
    """Runs its validation hooks in a test too."""

    def on_test_epoch_start(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_epoch_start(*args, **kwargs)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_end(*args, **kwargs)

    def on_test_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_epoch_end(*args, **kwargs)


class MeasureAccuracy(_EvaluationCallback):
    """Collects the scores of a validation or test into `model.evaluation`, and logs the accuracy and its interval.

    With fixed classes it also collects `model.answers`, and during training calibrates the model on them.
    """

    _has_logged_step = False

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        """Lightning calls a model's callbacks last. This one goes first, so that the others find what it logs."""
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]

    def on_train_batch_start(self, trainer: pl.Trainer, *args: Any) -> None:
        if self._has_logged_step:  # ModelCheckpoint would name later files after it
            trainer.callback_metrics.pop("step", None)
            self._has_logged_step = False

    def on_validation_epoch_start(self, trainer: pl.Trainer, model: Any) -> None:
        self._scores: list[Scores] = []

    def on_validation_batch_end(
        self, trainer: pl.Trainer, model: Any, outputs: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        if not isinstance(outputs, dict) or "scores" not in outputs:  # a subclass's own step did not return them
            with trainer.precision_plugin.val_step_context():
                outputs = {"scores": model.scores(model.as_batch(batch))}
        self._scores.append(move_data_to_device(outputs["scores"], "cpu"))

    def on_validation_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        scores, data = self._gathered(trainer), getattr(trainer, "datamodule", None)
        groups = data.groups_of(scores.ids.numpy()) if isinstance(data, DataModule) and data.has_fixed_classes else None
        model.evaluation = evaluation = Evaluation.of(scores, model.unit, groups)
        accuracy = evaluation.accuracy
        logs = {"accuracy": accuracy.mean, "cross_entropy": evaluation.cross_entropy}
        if accuracy.interval is not None and accuracy.ci95 is not None:
            low, high = accuracy.interval
            logs |= {"ci95": accuracy.ci95, "accuracy_low": low, "accuracy_high": high}
        model.answers = answers = Answers.of(evaluation)
        if answers is not None:
            logs["balanced_accuracy"] = answers.balanced_accuracy
            if trainer.state.fn == "fit":
                model.calibration = Calibration.of(answers)
        named = {f"{'test' if trainer.testing else 'val'}/{name}": value for name, value in logs.items()}
        _log(model, named | {"step": float(model.global_step)}, rank_zero_only=True)  # all ranks have the same
        self._has_logged_step = True

    def _gathered(self, trainer: pl.Trainer) -> Scores:
        """The scores of all ranks."""
        by_rank = [self._scores] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(by_rank, self._scores)
        self._scores = []
        return Scores.joined([scores for of_rank in by_rank for scores in of_rank])


class ProbeTransduction(_EvaluationCallback):
    """Sets `model.dependence` from the first batches of `trainer.test` or `trainer.validate`. It is skipped in fit."""

    def setup(self, trainer: pl.Trainer, model: Any, stage: str) -> None:
        self._batches = 0 if stage == "fit" else PROBED_BATCHES

    def on_validation_epoch_start(self, trainer: pl.Trainer, model: Any) -> None:
        model.dependence = 0.0

    def on_validation_batch_end(
        self, trainer: pl.Trainer, model: Any, outputs: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        if index < self._batches:
            with trainer.precision_plugin.val_step_context():  # the precision of the step itself
                model.dependence = max(model.dependence, model.query_dependence(model.as_batch(batch)))

    def on_validation_epoch_end(self, trainer: pl.Trainer, model: Any) -> None:
        dependence = torch.tensor(model.dependence, device=model.device)
        model.dependence = float(trainer.strategy.reduce(dependence, reduce_op="max"))


class ValidateLastStep(pl.Callback):
    """Validates after the last update, even if `val_check_interval` does not divide `max_steps`."""

    def on_before_optimizer_step(self, trainer: pl.Trainer, model: Any, optimizer: Any) -> None:
        # Lightning always validates before an early stop.
        trainer.should_stop |= trainer.global_step + 1 == trainer.max_steps


class ResumeSchedule(pl.Callback):
    """Recomputes the learning rates when training starts. A checkpoint's are out of date if `max_steps` was raised."""

    def on_train_start(self, trainer: pl.Trainer, model: Any) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        # A subclass may bring any scheduler or none. Only a lone LambdaLR is a function of the step alone.
        if len(schedulers) == 1 and isinstance(scheduler := schedulers[0], LambdaLR):
            groups = zip(scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
            for group, peak, factor in groups:
                group["lr"] = peak * factor(scheduler.last_epoch)


CALLBACKS = (ResumeSchedule, AverageWeights, LogTraining, MeasureAccuracy, ProbeTransduction, ValidateLastStep)


def keeping_own_callbacks(configure_callbacks: Callable[[Any], Any]) -> Any:
    """Adds the algorithm's own to what a `configure_callbacks` returns, but for those that its Trainer has already."""

    @functools.wraps(configure_callbacks)
    def with_own(model: Any) -> list[pl.Callback]:
        returned = configure_callbacks(model) or []
        callbacks = [returned] if isinstance(returned, pl.Callback) else list(returned)
        present = list(callbacks)
        with suppress(RuntimeError):  # the model has no Trainer yet
            present += model.trainer.callbacks
        missing = [
            kind for kind in model._callback_kinds() if not any(isinstance(callback, kind) for callback in present)
        ]
        return [*(kind() for kind in missing), *callbacks]

    return with_own
