"""Averages a feature map and its square over a grid of cells. MetaNorm's hypernetworks read these averages."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from mnorm.norms.kernels import cells, with_fast_path

GRID = 4  # maps are pooled to GRID × GRID cells, so that one set of weights serves any image size


class Cells(NamedTuple):
    """Means of a − centre (`first`) and of its square (`second`): (B, C, GRID²) by cell, (B, C, 1) for the whole."""

    first: Tensor
    second: Tensor
    whole_first: Tensor
    whole_second: Tensor


@with_fast_path(lambda activations, centre: Cells(*cells.cell_means(activations, centre, GRID)))
def cell_means(activations: Tensor, centre: Tensor) -> Cells:
    """Pools activations, (B, C, H, W), around a centre, (1, C, 1, 1), which must not need a gradient."""
    centred = activations - centre
    powers = (centred, centred.square())
    return Cells(*(adaptive_avg_pool2d(power, grid).flatten(2) for grid in (GRID, 1) for power in powers))
