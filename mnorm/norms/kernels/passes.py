"""Fast paths for the moments and the affine step, with gradients written out to save passes over the feature map.

Each equals the function of the same name in core/operations.py, or returns None to leave the work to that.
No hand-written gradient is used under torch.compile and export, which fuse plain operations themselves.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _is_under_torch_func

LARGE_MAP = 2**18  # values. A smaller map stays in the CPU's cache, where a further pass costs little.


def mean_over(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Averages each example first, which halves the time on a CPU."""
    if dims == (0, 2, 3):
        return values.mean((2, 3), keepdim=True).mean(0, keepdim=True)
    return values.mean(dims, keepdim=True)


def mean_and_var(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
    return None if torch.compiler.is_compiling() else _MeanAndVar.apply(activations, dims)


def affine(activations: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return torch.addcmul(shift, activations, scale)
    return _Affine.apply(activations, scale, shift)


def affine_and_pool(
    activations: Tensor, scale: Tensor, shift: Tensor, max_pool: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """Max-pooling commutes with a positive scale. Pooling first leaves a quarter of the values to scale."""
    # CPU only: checking the signs would make a GPU synchronize.
    can_check_signs = scale.is_cpu and not torch.compiler.is_compiling() and not _is_under_torch_func()
    if can_check_signs and scale.shape[2:] == shift.shape[2:] == (1, 1) and (scale > 0).all():
        return affine(max_pool(activations), scale, shift)
    return None


def normalize(
    activations: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, max_pool: object
) -> Tensor | None:
    """With constant moments for each channel, this is torch's batch norm in evaluation mode: one kernel each way."""
    if max_pool is not None or mean.requires_grad or var.requires_grad or not _takes_batch_norm_kernels(activations):
        return None
    # torch's second derivative fails without a weight.
    layout = ((1, activations.shape[1], 1, 1), activations.dtype)
    terms = [term for term in (weight, bias, mean, var) if term is not None and (term.shape, term.dtype) == layout]
    if len(terms) < 4:
        return None
    return torch.ops.aten.native_batch_norm(activations, *(term.flatten() for term in terms), False, 0.0, 0.0)[0]


def _takes_batch_norm_kernels(maps: Tensor) -> bool:
    # Before torch 2.14, the kernel of MPS crashes or gives wrong gradients on channels-last maps.
    is_eager = not torch.compiler.is_compiling() and not _is_under_torch_func()
    return is_eager and (maps.is_cpu or maps.is_cuda) and maps.numel() > 0


def _batch_mean_and_var(activations: Tensor) -> tuple[Tensor, Tensor]:
    """For channels-last maps: two reads and no write. Summing each column apart keeps float32's precision."""
    _, channels, _, width = activations.shape
    rows = activations.permute(0, 2, 3, 1).reshape(-1, width * channels)
    means, variances = (
        by_column.view(width, channels) for by_column in torch.batch_norm_update_stats(rows, None, None, 0.0)
    )
    mean = means.mean(0)
    var = (variances + (means - mean).square()).mean(0)
    return mean.view(1, -1, 1, 1), var.view(1, -1, 1, 1)


def squared_distance(activations: Tensor, centre: Tensor) -> Tensor:
    """(activations − centre)², in one pass."""
    return torch.nn.functional.mse_loss(activations, centre.expand_as(activations), reduction="none")


class _MeanAndVar(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        is_large = activations.is_cpu and activations.numel() >= LARGE_MAP and activations.stride(1) == 1
        if dims == (0, 2, 3) and is_large and _takes_batch_norm_kernels(activations):
            return _batch_mean_and_var(activations)
        mean = mean_over(activations, dims)
        return mean, mean_over(squared_distance(activations, mean), dims)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(context: Any, mean_grad: Tensor, var_grad: Tensor) -> tuple[Tensor, None]:
        activations, mean = context.saved_tensors
        share = mean.numel() / activations.numel()
        slope = 2 * share * var_grad
        return affine(activations, slope, share * mean_grad - slope * mean), None


class _Affine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return torch.addcmul(shift, activations, scale)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs[:2])
        context.shift_shape = inputs[2].shape

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (activations, scale), needed = context.saved_tensors, context.needs_input_grad
        is_per_channel = scale.shape == context.shift_shape == (1, activations.shape[1], 1, 1)
        if is_per_channel and _takes_batch_norm_kernels(gradient) and not torch.is_grad_enabled():
            # Batch norm in evaluation mode, with mean 0 and variance 1, is this very map. Reuse its fused kernel.
            zero, one = torch.zeros_like(scale.flatten()), torch.ones_like(scale.flatten())
            input_grad, *sums = torch.ops.aten.native_batch_norm_backward(
                gradient, activations, scale.flatten(), zero, one, zero, one, False, 0.0, list(needed)
            )
            return input_grad, *(None if total is None else total.view_as(scale) for total in sums)
        scale_grad = (gradient * activations).sum_to_size(scale.shape) if needed[1] else None
        shift_grad = gradient.sum_to_size(context.shift_shape) if needed[2] else None
        return gradient * scale if needed[0] else None, scale_grad, shift_grad
