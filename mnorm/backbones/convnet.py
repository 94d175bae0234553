"""The small convolutional networks of the few-shot papers."""

import math
from typing import NamedTuple

from torch import Tensor, nn

from mnorm.backbones.dropout import Dropout
from mnorm.backbones.task_convolution import TaskConv2d
from mnorm.errors import ConfigError
from mnorm.norms import Norm


class Design(NamedTuple):
    """How one paper's network differs from the usual blocks of convolution, norm, ReLU and max-pooling."""

    blocks: int
    strided: bool = False  # a stride of 2 instead of pooling
    round_up: bool = False
    dropout: float = 0.0
    spatial_mean: bool = False
    tensorflow: bool = False  # TensorFlow's defaults: Xavier weights, and a norm without γ
    eps: float = 1e-5
    last_relu: bool = True


DESIGNS = {
    "conv4": Design(4),
    "conv5": Design(5),
    "conv4_no_last_relu": Design(4, last_relu=False),
    "conv5_no_last_relu": Design(5, last_relu=False),
    "conv4_finn": Design(4, strided=True, round_up=True, spatial_mean=True, tensorflow=True, eps=1e-3),
    "conv4_versa": Design(4, round_up=True, dropout=0.1, tensorflow=True),
    "conv5_versa": Design(5, dropout=0.5, tensorflow=True),
}


class ConvNet(nn.Sequential):
    """Blocks of 3×3 convolutions, each halving the map: (B, channels, S, S) -> (B, num_features)."""

    def __init__(self, design: Design, channels: int, filters: int, image_size: int) -> None:
        super().__init__()
        shrink = 2**design.blocks
        side = math.ceil(image_size / shrink) if design.round_up else image_size // shrink
        if side < 1:
            raise ConfigError(
                f"The network halves its input {design.blocks} times. Set --data.image_size to {shrink} or more."
            )
        for number in range(1, design.blocks + 1):
            self.add_module(f"block{number}", _block(design, channels if number == 1 else filters, filters))
        if not design.last_relu:
            self[-1].relu = nn.Identity()
        if design.spatial_mean:
            self.add_module("mean", nn.AdaptiveAvgPool2d(1))
        self.add_module("flatten", nn.Flatten())
        self.num_features = filters if design.spatial_mean else filters * side * side


class PoolingBlock(nn.Sequential):
    """Convolution, norm, pooling and ReLU. An mnorm layer does the pooling itself, which can be faster."""

    def forward(self, maps: Tensor) -> Tensor:
        conv, norm, pool, relu = self
        return relu(norm(conv(maps), pool) if isinstance(norm, Norm) else pool(norm(conv(maps))))


def _block(design: Design, channels: int, filters: int) -> nn.Sequential:
    # No bias: normalization would subtract it, and β takes its place.
    conv = TaskConv2d(channels, filters, stride=2 if design.strided else 1)
    norm = nn.BatchNorm2d(filters, design.eps)
    if design.tensorflow:
        nn.init.xavier_normal_(conv.weight)
        norm.register_parameter("weight", None)

    block = nn.Sequential() if design.dropout or design.strided else PoolingBlock()
    block.add_module("conv", conv)
    block.add_module("norm", norm)
    if design.dropout:
        block.add_module("dropout", Dropout(design.dropout))
    if not design.strided:
        block.add_module("pool", nn.MaxPool2d(2, ceil_mode=design.round_up))
    # ReLU commutes with dropout and pooling, and has a quarter of the values to process after them.
    block.add_module("relu", nn.ReLU(inplace=True))
    return block
