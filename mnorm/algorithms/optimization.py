"""The optimizer: parameter groups, learning rates, their schedule, gradient clipping and weight averaging."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from mnorm.errors import check_choice, check_count, check_number
from mnorm.norms import norm_layers
from mnorm.norms.originals import is_batch_norm

Schedule = Literal["constant", "halving", "one_cycle"]
OptimizerName = Literal["adamw", "sgd"]

WARMUP_SHARE = 0.1
START, END = 1 / 25, 1 / 250_000  # one_cycle's first and last learning rate, relative to the peak, as in torch
TRAINED_KEY = "unaveraged_state_dict"  # in a checkpoint, whose `state_dict` is the average


@dataclass
class Optimization:
    """The settings of the optimizer and its schedule. `Algorithm` documents them."""

    lr: float
    head_lr: float
    hypernet_lr: float
    weight_decay: float
    schedule: Schedule
    halve_every: int
    optimizer: OptimizerName
    momentum: float
    average_decay: float | None

    def __post_init__(self) -> None:
        for key in ("lr", "head_lr", "hypernet_lr", "weight_decay"):
            check_number(f"model.{key}", getattr(self, key))
        check_count("model.halve_every", self.halve_every)
        check_choice("model.schedule", self.schedule, get_args(Schedule))
        check_choice("model.optimizer", self.optimizer, get_args(OptimizerName))
        check_number("model.momentum", self.momentum, maximum=0.9999)
        if self.average_decay is not None:
            check_number("model.average_decay", self.average_decay, maximum=1)

    @property
    def learning_rates(self) -> dict[str, float]:
        """The peak learning rate of each part of a model."""
        return {"backbone": self.lr, "head": self.head_lr, "hypernetworks": self.hypernet_lr}

    def factor(self, step: int, max_steps: int) -> float:
        """The schedule's factor on the learning rates after `step` updates."""
        return rate_factor(step, self.schedule, max_steps, self.halve_every)

    def configure(self, model: pl.LightningModule, backbone: nn.Module) -> OptimizerLRScheduler:
        """Builds the optimizer and scheduler of `model`, in the form that `configure_optimizers` returns."""
        groups = parameter_groups(model, backbone, self.learning_rates, self.weight_decay)
        # With float16's loss scaling, a fused step would unscale the gradients only after they were clipped.
        # fused=False would turn off the foreach kernels too.
        can_fuse = getattr(model.trainer.precision_plugin, "scaler", None) is None
        optimizer = (
            torch.optim.SGD(groups, momentum=self.momentum)
            if self.optimizer == "sgd"
            else torch.optim.AdamW(groups, betas=(self.momentum, 0.999), fused=can_fuse or None)
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: self.factor(step, model.trainer.max_steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fine_tuning_rate(backbone: nn.Module) -> float:
    """A learning rate for pretrained weights under AdamW. At a ResNet's rate, DINOv2 forgets all that it knew."""
    has_batch_norm = any(is_batch_norm(layer) for layer in backbone.modules())
    return 2e-4 if has_batch_norm else 2e-5


def clip_gradients(optimizer: torch.optim.Optimizer, limit: float | None, algorithm: str | None) -> None:
    """Clips by norm or by value. Lightning's default refuses a fused optimizer even in bfloat16, where it is safe."""
    if limit is not None and limit > 0:
        clip = nn.utils.clip_grad_value_ if algorithm == "value" else nn.utils.clip_grad_norm_
        clip([parameter for group in optimizer.param_groups for parameter in group["params"]], limit)


def parameter_groups(
    model: nn.Module, backbone: nn.Module, learning_rates: dict[str, float], weight_decay: float
) -> list[dict[str, Any]]:
    """Groups the trainable weights as `backbone`, `head` and `hypernetworks`. Biases and norm weights do not decay."""
    in_backbone = set(backbone.parameters())
    layers = norm_layers(model).values()
    in_norms = {p for layer in layers for p in layer.parameters(recurse=False)}
    in_hypernetworks = {
        p for layer in layers for name, p in layer.named_parameters() if name.partition(".")[0] in layer.hypernet_parts
    }
    groups: dict[str, dict[str, Any]] = {}
    for parameter in (p for p in model.parameters() if p.requires_grad):
        part = "hypernetworks" if parameter in in_hypernetworks else "backbone" if parameter in in_backbone else "head"
        decay = weight_decay if parameter.ndim > 1 and parameter not in in_norms else 0.0
        name = f"{part}_decayed" if decay else part
        groups.setdefault(name, {"name": name, "params": [], "lr": learning_rates[part], "weight_decay": decay})
        groups[name]["params"].append(parameter)
    return list(groups.values())


def rate_factor(step: int, schedule: Schedule, max_steps: int, halve_every: int) -> float:
    """The learning rate after `step` updates, relative to its peak. It is stateless, so resuming is exact."""
    if schedule == "halving":
        return 0.5 ** (step // halve_every)
    if schedule == "one_cycle":
        peak = max(WARMUP_SHARE * max_steps - 1, 0)
        if step < peak:
            return _cosine(START, 1, step / peak)
        return _cosine(1, END, min((step - peak) / max(max_steps - 1 - peak, 1), 1))
    return 1.0


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class AverageWeights(pl.Callback):
    """After update t, average ← average + max(1 − decay, 1/t) · (weights − average), running moments included.

    It does nothing unless the model has an `average_decay`. Lightning's WeightAveraging copies the model before it
    has its device, its precision and its probed head, and would validate that copy at step 0.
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
