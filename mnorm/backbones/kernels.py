"""Fast paths for MAML's second derivatives. Each equals the function of the same name in task_layers.py."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, conv_transpose2d, max_pool2d


def convolve_tasks(maps: Tensor, weight: Tensor, stride: int) -> Tensor | None:
    if torch.is_autocast_enabled(maps.device.type) or torch.compiler.is_compiling():
        return None
    return _Convolution.apply(maps, weight, stride)


def max_pool(maps: Tensor, round_up: bool) -> Tensor | None:
    if torch.compiler.is_compiling() or not maps.requires_grad:
        return None
    return _MaxPool.apply(maps, round_up)[0]


def _convolve(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    return conv2d(maps, weight, None, stride, 1, groups=maps.shape[1] // weight.shape[1])


def _input_gradient(gradient: Tensor, weight: Tensor, stride: int, maps: Tensor) -> Tensor:
    unreached = [(side - 1) % stride for side in maps.shape[2:]]
    return conv_transpose2d(gradient, weight, None, stride, 1, unreached, groups=maps.shape[1] // weight.shape[1])


class _Convolution(torch.autograd.Function):
    """Takes the second derivative for all groups at once, with `_WeightGradient`. torch loops over the groups."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
        context.save_for_backward(maps, weight)
        context.stride = stride
        return _convolve(maps, weight, stride)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (maps, weight), stride = context.saved_tensors, context.stride
        maps_grad = _input_gradient(gradient, weight, stride, maps) if context.needs_input_grad[0] else None
        return maps_grad, _WeightGradient.apply(maps, gradient, weight.detach(), stride), None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, gradient: Tensor, like: Tensor, stride: int) -> Tensor:
        context.save_for_backward(maps, gradient)
        context.stride = stride
        groups = maps.shape[1] // like.shape[1]
        return torch.ops.aten.convolution_backward(
            gradient, maps, like, None, [stride] * 2, [1, 1], [1, 1], False, [0, 0], groups, [False, True, False]
        )[1]

    @staticmethod
    def backward(context: Any, direction: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (maps, gradient), stride = context.saved_tensors, context.stride
        maps_grad = _input_gradient(gradient, direction, stride, maps) if context.needs_input_grad[0] else None
        return maps_grad, _convolve(maps, direction, stride), None, None


class _MaxPool(torch.autograd.Function):
    """Stays channels-last in the second derivative. torch's does not, which slows every kernel after it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, round_up: bool) -> tuple[Tensor, Tensor]:
        return max_pool2d(maps, 2, ceil_mode=round_up, return_indices=True)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(inputs[0], output[1])
        context.round_up = inputs[1]
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: None) -> tuple[Tensor, None]:
        maps, indices = context.saved_tensors
        if not torch.is_grad_enabled():
            window = ([2, 2], [2, 2], [0, 0], [1, 1], context.round_up)
            return torch.ops.aten.max_pool2d_with_indices_backward(gradient, maps, *window, indices), None
        zeros, indices, gradient = (values.flatten(2).mT for values in (torch.zeros_like(maps), indices, gradient))
        return zeros.scatter(1, indices, gradient).mT.view_as(maps), None
