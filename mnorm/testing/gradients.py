"""Compares gradients with finite differences along random directions, which needs two evaluations per direction."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mnorm.norms import Moments, Norm


def gradient_problem(
    loss_of: Callable[[], Tensor],
    tensors: Mapping[str, Tensor],
    tolerance: float = 1e-5,
    steps: Sequence[float] = (1e-6, 1e-8),
    may_be_zero: tuple[str, ...] = (),
) -> str | None:
    """What is wrong with the gradients of `loss_of()`, or None if they are all correct and not zero.

    Args:
        loss_of: Returns a scalar, the same in every call.
        tensors: The float64 leaves of the loss, by name.
        tolerance: The relative error allowed.
        steps: Step sizes, of which one must fit. A smaller one is less likely to cross a corner, such as ReLU's.
        may_be_zero: Prefixes of the names whose gradient may be zero.
    """
    leaves = list(tensors.values())
    gradients = torch.autograd.grad(loss_of(), leaves, materialize_grads=True)
    for name, gradient in zip(tensors, gradients, strict=True):
        if not gradient.any() and not name.startswith(may_be_zero):
            return f"{name} gets no gradient"
    for _ in range(2):
        directions = [torch.randn_like(leaf) for leaf in leaves]
        slope = sum(float((gradient * d).sum()) for gradient, d in zip(gradients, directions, strict=True))
        for step in steps:
            up, down = (_loss_at(loss_of, leaves, directions, distance) for distance in (step, -step))
            if math.isclose(measured := (up - down) / (2 * step), slope, rel_tol=tolerance):
                break
        else:
            return f"Autograd gives a slope of {slope:.6g}, but finite differences give {measured:.6g}"
    return None


def _loss_at(loss_of: Callable[[], Tensor], leaves: list[Tensor], directions: list[Tensor], distance: float) -> float:
    originals = [leaf.data for leaf in leaves]
    try:
        for leaf, direction in zip(leaves, directions, strict=True):
            leaf.data = leaf.data.add(direction, alpha=distance)
        return float(loss_of().detach())
    finally:
        for leaf, original in zip(leaves, originals, strict=True):
            leaf.data = original


def keeping_buffers(module: nn.Module, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Wraps `function`, so that every call starts from the running statistics that `module` has now."""
    saved = [buffer.clone() for buffer in module.buffers()]

    def restored() -> Tensor:
        for buffer, value in zip(module.buffers(), saved, strict=True):
            buffer.data.copy_(value)
        return function()

    return restored


def keeping_stopped_moments(module: nn.Module, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Wraps `function`, so that in every call `Norm.stop_gradient` returns what it did in the first.

    Finite differences then treat as constants exactly those values that autograd is told to.
    """
    recorded: dict[int, Moments] = {}

    def replayed() -> Tensor:
        calls = count()

        def stop_gradient(moments: Moments) -> Moments:
            return recorded.setdefault(next(calls), moments.detach())

        with ExitStack() as stack:
            for layer in (layer for layer in module.modules() if isinstance(layer, Norm)):
                stack.enter_context(patch.object(layer, "stop_gradient", stop_gradient))
            return function()

    return replayed
