"""The layers of the small networks. They accept several tasks packed into the channel dimension, as MAML does."""

from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d

from mnorm.backbones import kernels
from mnorm.norms.kernels import with_fast_path


@with_fast_path(kernels.convolve_tasks)
def convolve_tasks(maps: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Convolves each of T tasks with its own weights, (T·F, C, 3, 3): (B, T·C, H, W) -> (B, T·F, H′, W′)."""
    return conv2d(maps, weight, stride=stride, padding=1, groups=maps.shape[1] // weight.shape[1])


@with_fast_path(kernels.max_pool)
def max_pool(maps: Tensor, round_up: bool) -> Tensor:
    """2×2 max-pooling: (B, C, H, W) -> (B, C, H/2, W/2)."""
    return max_pool2d(maps, 2, ceil_mode=round_up)


class TaskConv2d(nn.Conv2d):
    """A 3×3 convolution without bias. Its weight may be swapped for the stacked weights of several tasks."""

    def __init__(self, channels: int, filters: int, stride: int) -> None:
        super().__init__(channels, filters, 3, stride, padding=1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        if self.weight.shape[0] == self.out_channels:
            return super().forward(maps)
        return convolve_tasks(maps, self.weight, self.stride[0])


class MaxPool(nn.MaxPool2d):
    """2×2 max-pooling. `round_up` keeps the last row and column of a map of odd size."""

    def __init__(self, round_up: bool) -> None:
        super().__init__(2, ceil_mode=round_up)

    def forward(self, maps: Tensor) -> Tensor:
        return max_pool(maps, self.ceil_mode)
