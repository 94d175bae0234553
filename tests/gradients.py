"""Assertions about gradients."""

import torch

from mnorm.testing.gradients import gradient_problem


def assert_gradients_match(loss_of, tensors, **options):
    assert gradient_problem(loss_of, tensors, **options) is None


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
