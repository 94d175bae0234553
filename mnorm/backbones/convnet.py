"""The small convolutional networks of the few-shot papers."""

from torch import nn

from mnorm.errors import ConfigError


class ConvNet(nn.Sequential):
    """Blocks of 3×3 convolution, norm, ReLU and 2×2 max-pooling: (B, channels, S, S) -> (B, num_features)."""

    def __init__(self, blocks: int, channels: int, filters: int, image_size: int) -> None:
        super().__init__()
        side = image_size // 2**blocks
        if side < 1:
            raise ConfigError(
                f"conv{blocks} halves its input {blocks} times. Set --data.image_size to {2**blocks} or more."
            )
        for number in range(1, blocks + 1):
            block = nn.Sequential()
            # A bias would only be removed by the norm, which has its own.
            block.add_module("conv", nn.Conv2d(channels, filters, 3, padding=1, bias=False))
            block.add_module("norm", nn.BatchNorm2d(filters))
            # Pooling first gives the same values, and leaves ReLU a quarter of the work.
            block.add_module("pool", nn.MaxPool2d(2))
            block.add_module("relu", nn.ReLU())
            self.add_module(f"block{number}", block)
            channels = filters
        self.add_module("flatten", nn.Flatten())
        self.num_features = filters * side * side
