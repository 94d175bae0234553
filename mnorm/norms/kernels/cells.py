"""MetaNorm's view of a map: the means of a and a² over a grid of cells, from one set of passes over it."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnorm.norms.kernels.passes import squared_distance

GRID = 4  # maps are pooled to GRID × GRID cells, so that one set of weights serves any image size


class Cells(NamedTuple):
    """Means of a − centre and of its square: (B, C, GRID²) over the cells, and (B, C, 1) over the whole map."""

    first: Tensor
    second: Tensor
    whole_first: Tensor
    whole_second: Tensor


def cell_means(activations: Tensor, centre: Tensor) -> Cells:
    """(B, C, H, W), and a centre (1, C, 1, 1) that gets no gradient. The cells are adaptive average pooling's."""
    height, width = activations.shape[2:]
    rows, columns = _membership(height, activations), _membership(width, activations)
    if torch.compiler.is_compiling():
        centred = activations - centre
        maps, cuts = (centred, centred.square()), list(range(height + 1))
        row_weights = rows
    else:
        # Cells may share a row. Cut at every cell's edge, the map falls into at most 7 bands that share none.
        cuts = sorted({edge for cell in range(GRID + 1) for edge in (cell * height // GRID, -(-cell * height // GRID))})
        maps = _BandMeans.apply(activations, centre, tuple(end - start for start, end in pairwise(cuts)))
        row_weights = torch.stack([rows[:, start:end].sum(1) for start, end in pairwise(cuts)], dim=1)
    cells = (row_weights[:GRID, None, :, None] * columns[None, :GRID, None, :]).flatten(0, 1)
    whole = row_weights[GRID:, :, None] * columns[GRID:, None, :]
    weights = torch.cat([cells, whole]).flatten(1)  # (GRID² + 1, bands · W)
    with torch.autocast(activations.device.type, enabled=False):
        first, second = (
            torch.bmm(weights.expand(means.shape[0], -1, -1), means.permute(0, 2, 3, 1).flatten(1, 2)).mT
            for means in maps
        )
    return Cells(first[..., :-1], second[..., :-1], first[..., -1:], second[..., -1:])


def _membership(size: int, like: Tensor) -> Tensor:
    """(GRID + 1, size): the weight of each position in each cell's mean, and last in the mean of all."""
    position, cell = torch.arange(size, device=like.device), torch.arange(GRID + 1, device=like.device)[:, None]
    inside = ((position + 1) * GRID > cell * size) & (position * GRID < (cell + 1) * size) | (cell == GRID)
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
    def backward(context: Any, of_first: Tensor, of_second: Tensor) -> tuple[Tensor, None, None]:
        (activations, centre), heights = context.saved_tensors, context.heights
        slopes = 2 * of_second
        offsets = of_first - slopes * centre
        terms = [
            (offset / height, band, slope / height)
            for height, band, offset, slope in zip(
                heights, activations.split(heights, 2), offsets.split(1, 2), slopes.split(1, 2), strict=True
            )
        ]
        if torch.is_grad_enabled():  # a second derivative is wanted, which out= would lose
            return torch.cat([torch.addcmul(*term) for term in terms], dim=2), None, None
        gradient = torch.empty_like(activations)
        for term, band in zip(terms, gradient.split(heights, 2), strict=True):
            torch.addcmul(*term, out=band)
        return gradient, None, None
