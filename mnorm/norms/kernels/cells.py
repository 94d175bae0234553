"""The fast path of `cell_means` in core/cells.py: all four averages from one set of passes over the feature map."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mnorm.norms.kernels.passes import squared_distance


def cell_means(activations: Tensor, centre: Tensor, grid: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Pools by a matrix product. Unlike adaptive pooling, that exports to ONNX for every map size."""
    height, width = activations.shape[2:]
    rows, columns = _cell_weights(height, grid, activations), _cell_weights(width, grid, activations)
    if torch.compiler.is_compiling():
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
            torch.bmm(weights.expand(means.shape[0], -1, -1), means.permute(0, 2, 3, 1).flatten(1, 2)).mT
            for means in maps
        )
    return first[..., :-1], second[..., :-1], first[..., -1:], second[..., -1:]


def _cell_weights(size: int, grid: int, like: Tensor) -> Tensor:
    """(grid + 1, size): each position's weight in each cell's mean. The last row is for the overall mean."""
    position, cell = torch.arange(size, device=like.device), torch.arange(grid + 1, device=like.device)[:, None]
    inside = ((position + 1) * grid > cell * size) & (position * grid < (cell + 1) * size) | (cell == grid)
    return inside.to(like.dtype) / inside.sum(1, keepdim=True)


class _BandMeans(torch.autograd.Function):
    """(B, C, H, W) -> the means of a − centre and of its square over bands of rows, each (B, C, bands, W)."""

    generate_vmap_rule = True

    @staticmethod
    def forward(activations: Tensor, centre: Tensor, heights: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        def means(values: Tensor) -> Tensor:
            bands = values.permute(0, 2, 3, 1).split(heights, dim=1)
            return torch.stack([band.mean(1) for band in bands], dim=1).permute(0, 3, 1, 2)

        return means(activations) - centre, means(squared_distance(activations, centre))

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        context.save_for_backward(*inputs[:2])
        context.heights = inputs[2]

    @staticmethod
    def backward(context: Any, first_grad: Tensor, second_grad: Tensor) -> tuple[Tensor, None, None]:
        (activations, centre), heights = context.saved_tensors, context.heights
        slopes = 2 * second_grad
        offsets = first_grad - slopes * centre
        terms = [
            (offset / height, band, slope / height)
            for height, band, offset, slope in zip(
                heights, activations.split(heights, 2), offsets.split(1, 2), slopes.split(1, 2), strict=True
            )
        ]
        if torch.is_grad_enabled():  # a second derivative is needed, and out= does not support one
            return torch.cat([torch.addcmul(*term) for term in terms], dim=2), None, None
        gradient = torch.empty_like(activations)
        for term, band in zip(terms, gradient.split(heights, 2), strict=True):
            torch.addcmul(*term, out=band)
        return gradient, None, None
