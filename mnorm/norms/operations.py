"""The tensor operations that norms are built from. Each is defined here plainly, and has a fast path in kernels.py."""

import functools
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from mnorm.norms import kernels

Pooling = Callable[[Tensor], Tensor]
Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

GRID = 4  # maps are pooled to GRID × GRID cells, so that one set of weights serves any image size


def with_fast_path(
    fast: Callable[..., object],
) -> Callable[[Callable[Arguments, Returned]], Callable[Arguments, Returned]]:
    """Runs `fast` in place of the decorated plain function, unless `fast` declines by returning None.

    The plain function defines the result. Tests reach it as `__wrapped__`, and compare the two.
    """

    def decorate(plain: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        @functools.wraps(plain)
        def fast_or_plain(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
            result = fast(*args, **kwargs)
            return plain(*args, **kwargs) if result is None else result  # type: ignore[return-value]

        return fast_or_plain

    return decorate


@with_fast_path(kernels.mean_and_var)
def mean_and_var(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and biased variance over `dims`, which are kept with size 1."""
    mean = activations.mean(dims, keepdim=True)
    return mean, (activations - mean).square().mean(dims, keepdim=True)


@with_fast_path(kernels.affine_and_pool)
def affine_and_pool(activations: Tensor, scale: Tensor, shift: Tensor, max_pool: Pooling) -> Tensor:
    """activations · scale + shift, then max-pooling: (B, C, H, W) -> (B, C, H′, W′)."""
    return max_pool(torch.addcmul(shift, activations, scale))


@with_fast_path(kernels.normalize)
def normalize(
    activations: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, max_pool: Pooling | None
) -> Tensor:
    """γ·(a − μ)/√v + β, in one pass over the activations, followed by `max_pool` if that is given."""
    scale = var.rsqrt() if weight is None else weight * var.rsqrt()
    shift = -mean * scale if bias is None else bias - mean * scale
    if max_pool is None:
        return torch.addcmul(shift, activations, scale)
    return affine_and_pool(activations, scale, shift, max_pool)


@with_fast_path(kernels.squared_distance)
def squared_distance(values: Tensor, centre: Tensor) -> Tensor:
    return (values - centre).square()


@with_fast_path(kernels.elu)
def elu(values: Tensor) -> Tensor:
    """The ELU activation, element by element."""
    return torch.nn.functional.elu(values)


class Cells(NamedTuple):
    """Means of a − centre (`first`) and of its square (`second`): (B, C, GRID²) by cell, (B, C, 1) for the whole."""

    first: Tensor
    second: Tensor
    whole_first: Tensor
    whole_second: Tensor

    def shifted(self, offset: Tensor) -> tuple[Tensor, Tensor]:
        """`first` and `second` around centre + offset, for an offset of shape (1, C, 1)."""
        return self.first - offset, self.second - offset * (2 * self.first - offset)


@with_fast_path(lambda activations, centre: Cells(*kernels.cell_means(activations, centre, GRID)))
def cell_means(activations: Tensor, centre: Tensor) -> Cells:
    """Pools activations, (B, C, H, W), around a centre, (1, C, 1, 1), which must not need a gradient."""
    centred = activations - centre
    powers = (centred, centred.square())
    by_cell = [adaptive_avg_pool2d(power, GRID).flatten(2) for power in powers]
    of_whole_map = [adaptive_avg_pool2d(power, 1).flatten(2) for power in powers]
    return Cells(*by_cell, *of_whole_map)
