"""Finite differences along random directions: two evaluations for a whole tensor."""

import pytest
import torch


def assert_gradients_match(loss_of, tensors, rel=1e-5, step=1e-6, may_be_zero=()):
    """`tensors` maps names to float64 leaves of `loss_of()`. Each must get a gradient that is right and not 0.

    `may_be_zero` names parts that add the same to every logit through their last bias, which a softmax ignores.
    """
    gradients = torch.autograd.grad(loss_of(), list(tensors.values()))
    for name, gradient in zip(tensors, gradients, strict=True):
        assert gradient.abs().max() > 0 or name.startswith(may_be_zero), f"{name} gets no gradient"
    for _ in range(2):
        directions = [torch.randn_like(tensor) for tensor in tensors.values()]
        originals = [tensor.detach().clone() for tensor in tensors.values()]
        losses = []
        for distance in (step, -step, 0):
            for tensor, original, direction in zip(tensors.values(), originals, directions, strict=True):
                tensor.data.copy_(original + distance * direction)
            losses.append(float(loss_of().detach()) if distance else None)
        slope = sum(float((g * direction).sum()) for g, direction in zip(gradients, directions, strict=True))
        assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(slope, rel=rel)


def keeping_buffers(module, function):
    """`function`, started from the same running statistics each time."""
    saved = [buffer.clone() for buffer in module.buffers()]

    def restored():
        for buffer, value in zip(module.buffers(), saved, strict=True):
            buffer.data.copy_(value)
        return function()

    return restored


def assert_same_to_second_order(fast, plain, *inputs):
    """Two functions that return tensors agree in values, in gradients with and without a graph, and in theirs."""
    outcomes = []
    for function in (fast, plain):
        leaves = [value.clone().requires_grad_() for value in inputs]
        outputs = list(function(*leaves))
        loss = sum((number * output).sin().sum() for number, output in enumerate(outputs, 1))
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        with_graph = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(gradient.sin().sum() for gradient in with_graph), leaves)
        outcomes.append((outputs, first, with_graph, second))
    torch.testing.assert_close(*outcomes)
