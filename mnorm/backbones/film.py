"""A ResNet-18 whose blocks take a scale and a shift from outside (FiLM; Perez et al., AAAI 2018)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

STAGE_WIDTHS = (64, 128, 256, 512)
VECTORS_PER_STAGE = 8  # 2 blocks × 2 norms × (scale, shift)


class FilmResNet(nn.Module):
    """timm's ResNet-18, with FiLM after both norms of each block, and none on the stem and the shortcuts."""

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        for name in ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4"):
            self.add_module(name, getattr(resnet, name))

    def forward(self: Any, images: Tensor, film: Sequence[Tensor] | None = None) -> Tensor:
        """(B, 3, H, W) -> (B, 512). `film` has a tensor (8, width) for each stage; zeros change nothing."""
        maps = self.maxpool(self.act1(self.bn1(self.conv1(images))))
        for number, stage in enumerate((self.layer1, self.layer2, self.layer3, self.layer4)):
            vectors = maps.new_zeros(VECTORS_PER_STAGE, 1) if film is None else film[number]
            per_block = vectors[..., None, None].unflatten(0, (2, 4))
            for block, (scale1, shift1, scale2, shift2) in zip(stage, per_block, strict=True):
                inner = block.act1(block.bn1(block.conv1(maps)) * (1 + scale1) + shift1)
                inner = block.bn2(block.conv2(inner)) * (1 + scale2) + shift2
                maps = block.act2(inner + (maps if block.downsample is None else block.downsample(maps)))
        return maps.mean((2, 3))
