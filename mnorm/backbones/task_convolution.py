"""The convolution of the small networks. It accepts several tasks packed into the channel dimension, as MAML does."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d


class TaskConv2d(nn.Conv2d):
    """A 3×3 convolution without bias. Its weight may be swapped for the stacked weights of several tasks."""

    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__(channels, filters, 3, stride, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        if self.weight.shape[0] == self.out_channels:
            return super().forward(maps)
        if torch.is_autocast_enabled(maps.device.type) or torch.compiler.is_compiling():
            return _convolve(maps, self.weight, self.stride[0])
        return _Convolution.apply(maps, self.weight, self.stride[0])


def _convolve(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolves each of T tasks with its own weights, (T·F, C, 3, 3): (B, T·C, H, W) -> (B, T·F, H′, W′)."""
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
