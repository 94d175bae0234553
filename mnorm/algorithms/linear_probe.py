"""Starts a classifier's head from a linear probe, so that a random head's gradients do not distort the features."""

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from data_modules.sampling.loading import Part
from mnorm.errors import ConfigError

BATCH_SIZE = 48


class StartFromLinearProbe(pl.Callback):
    """Before the first update, fits the head to the features of the run's first `probe_images` training images."""

    _is_fitted = False

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        self._is_fitted = False

    def on_sanity_check_start(self, trainer: Any, model: Any) -> None:
        self.on_train_start(trainer, model)  # a validation before training is to score the probe

    def on_train_start(self, trainer: Any, model: Any) -> None:
        if trainer.global_step > 0 or self._is_fitted:
            return
        self._is_fitted = True
        if not hasattr(trainer.datamodule, "training_batches"):
            raise ConfigError("probe_images draws its images from one of mnorm's data modules. Pass one to fit.")
        # Every rank uses the same images, so the head does not depend on the number of devices.
        draw, items = trainer.datamodule.training_batches(), range(model.probe_images)
        features, labels = [], []
        model.eval()
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            for start in items[::BATCH_SIZE]:
                batch = draw(Part(0, items[start : start + BATCH_SIZE]))
                features.append(model.network(model.standardize(batch.images.to(model.device))).cpu().double())
                labels.append(batch.labels)
        model.train()
        weight, bias = logistic_regression(torch.cat(features), torch.cat(labels), model.head.out_features)
        weight, bias = weight.to(model.head.weight.dtype), bias.to(model.head.bias.dtype)  # MPS has no float64
        model.head.load_state_dict(trainer.strategy.broadcast({"weight": weight, "bias": bias}))


def logistic_regression(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """(N, D) and (N,) -> the W, (classes, D), and b, (classes,), that minimize Σ cross-entropy + (‖W‖² + ‖b‖²) / 2.

    The penalty on b keeps it finite for a class that has no image.
    """
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = (weight.square().sum() + bias.square().sum()) / 2
        value = cross_entropy(features @ weight.T + bias, labels) + penalty / len(labels)
        value.backward()
        return value

    optimizer.step(loss)
    return weight.detach(), bias.detach()
