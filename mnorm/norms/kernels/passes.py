"""The two things that every norm does to a whole map, with gradients written out to save passes over it.

Each has a plain twin, which says what it computes. torch.compile and export get the twin, and fuse it themselves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _is_under_torch_func

MaxPool = Callable[[Tensor], Tensor]


def mean_and_var(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and biased variance over `dims`, which stay with size 1."""
    if torch.compiler.is_compiling():
        return plain_mean_and_var(activations, dims)
    return _MeanAndVar.apply(activations, dims)


def plain_mean_and_var(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    mean = activations.mean(dims, keepdim=True)
    return mean, (activations - mean).square().mean(dims, keepdim=True)


def affine_and_pool(activations: Tensor, scale: Tensor, shift: Tensor, max_pool: MaxPool) -> Tensor:
    """max_pool(activations · scale + shift). A rising map keeps the maximum in place, so the pooling may come first."""
    # A GPU would have to stop for the look at the signs.
    may_look = scale.is_cpu and not torch.compiler.is_compiling() and not _is_under_torch_func()
    if may_look and scale.shape[2:] == shift.shape[2:] == (1, 1) and (scale > 0).all():
        return affine(max_pool(activations), scale, shift)
    return max_pool(affine(activations, scale, shift))


def affine(activations: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """activations · scale + shift. All three have 4 dimensions."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return plain_affine(activations, scale, shift)
    return _Affine.apply(activations, scale, shift)


def plain_affine(activations: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift, activations, scale)


def squared_distance(activations: Tensor, centre: Tensor) -> Tensor:
    """(activations − centre)², in one pass."""
    return torch.nn.functional.mse_loss(activations, centre.expand_as(activations), reduction="none")


def mean_over(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Example by example first, which a CPU does in half the time."""
    if dims == (0, 2, 3):
        return values.mean((2, 3), keepdim=True).mean(0, keepdim=True)
    return values.mean(dims, keepdim=True)


class _MeanAndVar(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        mean = mean_over(activations, dims)
        return mean, mean_over(squared_distance(activations, mean), dims)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(context: Any, of_mean: Tensor, of_var: Tensor) -> tuple[Tensor, None]:
        activations, mean = context.saved_tensors
        share = mean.numel() / activations.numel()
        slope = 2 * share * of_var
        return affine(activations, slope, share * of_mean - slope * mean), None


class _Affine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return plain_affine(activations, scale, shift)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs[:2])
        context.shift_shape = inputs[2].shape

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (activations, scale), needed = context.saved_tensors, context.needs_input_grad
        is_per_channel = scale.shape == context.shift_shape == (1, activations.shape[1], 1, 1)
        if is_per_channel and not torch.is_grad_enabled():
            # Batch norm's own kernel, for a layer in evaluation mode whose moments are 0 and 1.
            zero, one = torch.zeros_like(scale.flatten()), torch.ones_like(scale.flatten())
            of_input, *sums = torch.ops.aten.native_batch_norm_backward(
                gradient, activations, scale.flatten(), zero, one, zero, one, False, 0.0, list(needed)
            )
            return of_input, *(None if total is None else total.view_as(scale) for total in sums)
        of_scale = (gradient * activations).sum_to_size(scale.shape) if needed[1] else None
        of_shift = gradient.sum_to_size(context.shift_shape) if needed[2] else None
        return gradient * scale if needed[0] else None, of_scale, of_shift
