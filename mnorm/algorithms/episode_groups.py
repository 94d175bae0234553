"""Makes one update of episodes that run in groups, one group after another. The grouping changes only rounding."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from data_modules.batches import Episode
from mnorm.norms import Norm, norm_layers
from mnorm.norms.moments import at_least_float32

Returned = TypeVar("Returned")
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def in_turn(
    network: nn.Module, run: Callable[[list[Episode]], Returned], groups: list[list[Episode]]
) -> list[Returned]:
    """Runs each group from the same running statistics, which end as the mean of where the episodes left them."""
    layers = _sharing_statistics(network)
    if not layers or len(groups) == 1:
        return [run(group) for group in groups]
    start, ends, results = _statistics(layers), [], []
    for group in groups:
        _set_statistics(layers, start)
        results.append(run(group))
        ends.append(len(group) * _statistics(layers))
    _set_statistics(layers, torch.stack(ends).sum(0) / sum(map(len, groups)))
    return results


class AverageStatisticsOverRanks(pl.Callback):
    """Does for the ranks what `in_turn` does for the groups, so that it does not matter where an episode runs."""

    def on_after_backward(self, trainer: pl.Trainer, model: Any) -> None:
        if trainer.world_size > 1 and (layers := _sharing_statistics(model.network)):
            _set_statistics(layers, trainer.strategy.reduce(_statistics(layers)))


def _sharing_statistics(network: nn.Module) -> list[Norm]:
    return [layer for layer in norm_layers(network).values() if layer.tracks_statistics and layer.spans_ranks]


def _statistics(layers: list[Norm]) -> Tensor:
    """The layers' running statistics and counts, as one vector."""
    return torch.cat([at_least_float32(getattr(layer, name)).flatten() for layer in layers for name in STATISTICS])


def _set_statistics(layers: list[Norm], values: Tensor) -> None:
    """Replaces the buffers, since a compiled backward pass of an earlier group may yet read them."""
    places = [(layer, name, getattr(layer, name)) for layer in layers for name in STATISTICS]
    sizes = [buffer.numel() for _, _, buffer in places]
    for (layer, name, buffer), flat in zip(places, values.split(sizes), strict=True):
        if not buffer.is_floating_point():  # the count of batches
            flat = flat.round()
        setattr(layer, name, flat.view_as(buffer).to(buffer, copy=True))


class DifferentiatedSum:
    """A sum of losses, each of which is differentiated when it is added, so that its activations can be freed.

    Lightning clears the gradients after a training step, and DDP expects one backward pass. So the gradients are
    kept here, until the backward pass of `total` hands them on.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._gradients: dict[Tensor, Tensor] = {}
        self._losses: list[Tensor] = []

    def add(self, loss: Tensor) -> None:
        with torch.autocast(loss.device.type, enabled=False):  # as in any backward pass
            gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is not None:
                before = self._gradients.get(parameter)
                self._gradients[parameter] = gradient if before is None else before + gradient
        self._losses.append(loss.detach())

    def total(self) -> Tensor:
        return _WithGradients.apply(torch.stack(self._losses).sum(), list(self._gradients.values()), *self._gradients)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        context.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(factor * gradient for gradient in context.saved_tensors)
