"""The tensor operations that norms are built from. Each is defined here plainly, and has a fast path in kernels/."""

from collections.abc import Callable

import torch
from torch import Tensor

from mnorm.norms.kernels import activation, passes, with_fast_path

MaxPool = Callable[[Tensor], Tensor]


@with_fast_path(passes.mean_over)
def mean_over(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The mean over `dims`, which are kept with size 1."""
    return values.mean(dims, keepdim=True)


@with_fast_path(passes.mean_and_var)
def mean_and_var(activations: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and biased variance over `dims`, which are kept with size 1."""
    mean = activations.mean(dims, keepdim=True)
    return mean, (activations - mean).square().mean(dims, keepdim=True)


@with_fast_path(passes.affine)
def affine(activations: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """activations · scale + shift. Scale and shift broadcast against the activations, (B, C, H, W)."""
    return torch.addcmul(shift, activations, scale)


@with_fast_path(passes.affine_and_pool)
def affine_and_pool(activations: Tensor, scale: Tensor, shift: Tensor, max_pool: MaxPool) -> Tensor:
    """`affine`, then max-pooling: (B, C, H, W) -> (B, C, H′, W′)."""
    return max_pool(affine(activations, scale, shift))


@with_fast_path(passes.normalize)
def normalize(
    activations: Tensor, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, max_pool: MaxPool | None
) -> Tensor:
    """γ·(a − μ)/√v + β, in one pass over the activations, followed by `max_pool` if that is given."""
    scale = var.rsqrt() if weight is None else weight * var.rsqrt()
    shift = -mean * scale if bias is None else bias - mean * scale
    if max_pool is None:
        return affine(activations, scale, shift)
    return affine_and_pool(activations, scale, shift, max_pool)


@with_fast_path(activation.elu)
def elu(values: Tensor) -> Tensor:
    """The ELU activation, element by element."""
    return torch.nn.functional.elu(values)
