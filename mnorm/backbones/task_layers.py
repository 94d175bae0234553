"""The small networks' layers, made quick for MAML: tasks side by side as channels, and second derivatives."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, conv_transpose2d, max_pool2d


class TaskConv2d(nn.Conv2d):
    """3×3 and without bias. Given T tasks' weights (T·F, C, 3, 3), it maps (B, T·C, H, W) to (B, T·F, H′, W′)."""

    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__(channels, filters, 3, stride, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        if self.weight.shape[0] == self.out_channels:
            return super().forward(maps)
        if torch.is_autocast_enabled(maps.device.type) or torch.compiler.is_compiling():
            return _convolve(maps, self.weight, self.stride[0])
        return _Convolution.apply(maps, self.weight, self.stride[0])


def _convolve(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    return conv2d(maps, weight, None, stride, 1, groups=maps.shape[1] // weight.shape[1])


def _input_gradient(gradient: Tensor, weight: Tensor, stride: int, maps: Tensor) -> Tensor:
    unreached = [(side - 1) % stride for side in maps.shape[2:]]
    return conv_transpose2d(gradient, weight, None, stride, 1, unreached, groups=maps.shape[1] // weight.shape[1])


class _Convolution(torch.autograd.Function):
    """torch takes a grouped convolution's second derivative one group at a time. These two take all at once."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
        context.save_for_backward(maps, weight)
        context.stride = stride
        return _convolve(maps, weight, stride)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        (maps, weight), stride = context.saved_tensors, context.stride
        of_maps = _input_gradient(gradient, weight, stride, maps) if context.needs_input_grad[0] else None
        return of_maps, _WeightGradient.apply(maps, gradient, weight.detach(), stride), None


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
        of_maps = _input_gradient(gradient, direction, stride, maps) if context.needs_input_grad[0] else None
        return of_maps, _convolve(maps, direction, stride), None, None


class MaxPool(nn.MaxPool2d):
    """2×2. torch's second derivative leaves the channels-last layout, which slows every kernel after it."""

    def __init__(self, round_up: bool) -> None:
        super().__init__(2, ceil_mode=round_up)

    def forward(self, maps: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not maps.requires_grad:
            return super().forward(maps)
        return _MaxPool.apply(maps, self.ceil_mode)[0]


class _MaxPool(torch.autograd.Function):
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
        maps, places = context.saved_tensors
        if not torch.is_grad_enabled():
            window = ([2, 2], [2, 2], [0, 0], [1, 1], context.round_up)
            return torch.ops.aten.max_pool2d_with_indices_backward(gradient, maps, *window, places), None
        zeros, places, gradient = (values.flatten(2).mT for values in (torch.zeros_like(maps), places, gradient))
        return zeros.scatter(1, places, gradient).mT.view_as(maps), None
