"""An average of the weights over training, which is what is validated, tested and saved."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

TRAINED_KEY = "unaveraged_state_dict"  # in a checkpoint, whose `state_dict` is the average


class AverageWeights(pl.Callback):
    """After update t, average ← average + max(1 − decay, 1/t) · (weights − average), running moments included.

    It does nothing unless the model has an `average_decay`. Lightning's WeightAveraging would swap the two sets of
    weights in a checkpoint that is saved during a validation, as a stopped run's is.
    """

    def __init__(self) -> None:
        self._average: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}  # filled only while the model holds the average

    def on_train_batch_end(self, trainer: pl.Trainer, model: Any, outputs: Any, batch: Any, index: int) -> None:
        decay = model.optimization.average_decay
        if decay is None or (index + 1) % trainer.accumulate_grad_batches:
            return
        if not self._average:
            self._average = _copy_of_state(model)
        share = max(1 - decay, 1 / trainer.global_step)
        state = model.state_dict()
        self._average = {name: self._average[name].to(value) for name, value in state.items()}
        floats = [name for name, value in state.items() if value.is_floating_point()]
        # All at once, since a GPU's step is bound by the number of kernels that it launches.
        torch._foreach_lerp_([self._average[name] for name in floats], [state[name] for name in floats], share)
        self._average |= {name: value.clone() for name, value in state.items() if not value.is_floating_point()}

    def _load_average(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._average and not self._trained and trainer.state.fn == "fit":
            self._trained = _copy_of_state(pl_module)
            pl_module.load_state_dict(self._average)

    def _load_trained(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._trained and trainer.state.fn == "fit":
            pl_module.load_state_dict(self._trained)
            self._trained = {}

    on_validation_start = on_train_end = _load_average
    on_validation_end = on_train_start = _load_trained

    def on_save_checkpoint(self, trainer: pl.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        if self._average:
            checkpoint[TRAINED_KEY] = self._trained or checkpoint["state_dict"]
            checkpoint["state_dict"] = self._average

    def on_load_checkpoint(self, trainer: pl.Trainer, model: Any, checkpoint: dict[str, Any]) -> None:
        if TRAINED_KEY in checkpoint and trainer.state.fn == "fit":
            self._average, self._trained = dict(checkpoint["state_dict"]), checkpoint[TRAINED_KEY]


@torch.no_grad()
def _copy_of_state(model: pl.LightningModule) -> dict[str, Tensor]:
    return {name: value.clone() for name, value in model.state_dict().items()}
