"""Fast paths with hand-written gradients, which save passes over the feature map.

Each equals the function of the same name in operations.py, or returns None to leave the work to that.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active as _is_under_torch_func

LARGE_MAP = 2**18  # values. A smaller map stays in the CPU's cache, where a further pass costs little.
LOG2_E = math.log2(math.e)


def is_captured() -> bool:
    """Whether a compiler or an exporter is recording the operations. They need plain ones, and fuse them themselves."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def mean_and_var(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
    if is_captured():
        return None
    needs_gradient = activations.requires_grad or _is_under_torch_func()
    return (_MeanAndVar.apply if needs_gradient else _MeanAndVar.forward)(activations, dims)  # apply costs 0.1 ms


def affine_and_pool(
    activations: Tensor, scale: Tensor, shift: Tensor, max_pool: Callable[[Tensor], Tensor]
) -> Tensor | None:
    """Max-pooling commutes with a positive scale. Pooling first leaves a quarter of the values to scale."""
    # CPU only: checking the signs would make a GPU synchronize.
    can_check_signs = scale.is_cpu and not is_captured() and not _is_under_torch_func()
    if can_check_signs and scale.shape[2:] == shift.shape[2:] == (1, 1) and (scale > 0).all():
        return torch.addcmul(shift, max_pool(activations), scale)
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


def squared_distance(values: Tensor, centre: Tensor) -> Tensor | None:
    """One pass each way, where the plain operations take two and five."""
    return None if is_captured() else _SquaredDistance.apply(values, centre)


def elu(values: Tensor) -> Tensor | None:
    """On a CPU, torch's ELU uses expm1, and takes longer than all of a ResNet's convolutions. This one uses exp2."""
    return _EluThroughExp.apply(values) if values.is_cpu and not is_captured() else None


def cell_means(activations: Tensor, centre: Tensor, grid: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pools by a matrix product. Unlike adaptive pooling, that exports to ONNX for every map size."""
    height, width = activations.shape[2:]
    rows, columns = _cell_weights(height, grid, activations), _cell_weights(width, grid, activations)
    if is_captured():
        centred = activations - centre
        maps, cuts = (centred, centred.square()), list(range(height + 1))
        row_weights = rows
    else:
        # Neighbouring cells may overlap by a row. Cutting at every cell edge gives a few bands that do not.
        cuts = sorted({edge for cell in range(grid + 1) for edge in (cell * height // grid, -(-cell * height // grid))})
        maps = _BandMeans.apply(activations, centre, tuple(end - start for start, end in pairwise(cuts)))
        row_weights = torch.stack([rows[:, start:end].sum(1) for start, end in pairwise(cuts)], dim=1)
    cells = (row_weights[:grid, None, :, None] * columns[None, :grid, None, :]).flatten(0, 1)
    whole = row_weights[grid:, :, None] * columns[grid:, None, :]
    weights = torch.cat([cells, whole]).flatten(1)  # (grid² + 1, bands · W)
    with torch.autocast(activations.device.type, enabled=False):
        first, second = (
            torch.bmm(weights.expand(means.shape[0], -1, -1), means.permute(0, 2, 3, 1).flatten(1, 2)).transpose(1, 2)
            for means in maps
        )
    return first[..., :-1], second[..., :-1], first[..., -1:], second[..., -1:]


def _cell_weights(size: int, grid: int, like: Tensor) -> Tensor:
    """(grid + 1, size): each position's weight in each cell's mean. The last row is for the overall mean."""
    position, cell = torch.arange(size, device=like.device), torch.arange(grid + 1, device=like.device)[:, None]
    inside = ((position + 1) * grid > cell * size) & (position * grid < (cell + 1) * size) | (cell == grid)
    return inside.to(like.dtype) / inside.sum(1, keepdim=True)


def _takes_batch_norm_kernels(maps: Tensor) -> bool:
    # Before torch 2.14, the kernel of MPS crashes or gives wrong gradients on channels-last maps.
    is_eager = not is_captured() and not _is_under_torch_func()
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


def _mean_over(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Averages each example first, which halves the time on a CPU."""
    if dims == (0, 2, 3):
        return values.mean((2, 3), keepdim=True).mean(0, keepdim=True)
    return values.mean(dims, keepdim=True)


def _squared_distance(activations: Tensor, centre: Tensor) -> Tensor:
    """(activations − centre)², in one pass."""
    return torch.nn.functional.mse_loss(activations, centre.expand_as(activations), reduction="none")


class _MeanAndVar(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        is_large = activations.is_cpu and activations.numel() >= LARGE_MAP and activations.stride(1) == 1
        if dims == (0, 2, 3) and is_large and _takes_batch_norm_kernels(activations):
            return _batch_mean_and_var(activations)
        mean = _mean_over(activations, dims)
        return mean, _mean_over(_squared_distance(activations, mean), dims)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(context: Any, mean_grad: Tensor, var_grad: Tensor) -> tuple[Tensor, None]:
        activations, mean = context.saved_tensors
        share = mean.numel() / activations.numel()
        slope = 2 * share * var_grad
        return torch.addcmul(share * mean_grad - slope * mean, activations, slope), None


class _SquaredDistance(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, centre: Tensor) -> Tensor:
        return _squared_distance(values, centre)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        values, centre = context.saved_tensors
        no_reduction = 0
        of_values = torch.ops.aten.mse_loss_backward(gradient, values, centre.expand_as(values), no_reduction)
        return of_values, -of_values.sum_to_size(centre.shape)


class _EluThroughExp(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor) -> Tensor:
        # In bfloat16, exp(x) − 1 would round every small x to zero.
        negative = values.clamp(max=0).to(torch.promote_types(values.dtype, torch.float32))
        return negative.mul_(LOG2_E).exp2_().sub_(1).to(values.dtype).clamp_min_(values)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.elu_backward(gradient, 1, 1, 1, True, *context.saved_tensors)


class _BandMeans(torch.autograd.Function):
    """(B, C, H, W) -> the means of a − centre and of its square over bands of rows, each (B, C, bands, W)."""

    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, centre: Tensor, heights: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        def means(values: Tensor) -> Tensor:
            bands = values.permute(0, 2, 3, 1).split(heights, dim=1)
            return torch.stack([band.mean(1) for band in bands], dim=1).permute(0, 3, 1, 2)

        return means(activations) - centre, means(_squared_distance(activations, centre))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(*inputs[:2])
        context.heights = inputs[2]

    @staticmethod
    def backward(context: Any, first_grad: Tensor, second_grad: Tensor) -> tuple[Tensor, None, None]:
        (activations, centre), heights = context.saved_tensors, context.heights
        slopes = 2 * second_grad
        offsets = first_grad - slopes * centre
        by_band = zip(heights, activations.split(heights, 2), offsets.split(1, 2), slopes.split(1, 2), strict=True)
        terms = [(offset / height, band, slope / height) for height, band, offset, slope in by_band]
        if torch.is_grad_enabled():  # a second derivative is needed, and out= does not support one
            return torch.cat([torch.addcmul(*term) for term in terms], dim=2), None, None
        gradient = torch.empty_like(activations)
        for term, band in zip(terms, gradient.split(heights, 2), strict=True):
            torch.addcmul(*term, out=band)
        return gradient, None, None
