"""Norms that combine conventional BN with instance norm: switchable norm and IBN-Net (Pan et al., ECCV 2018)."""

import torch
from torch import Tensor, nn

from mnorm.errors import ConfigError
from mnorm.norms.base import Norm
from mnorm.norms.context import Context
from mnorm.norms.moments import Moments, instance_moments, merge, mix
from mnorm.norms.operations import Pooling


class SwitchableNorm(Norm):
    """A learned mixture of instance, layer and batch moments (Luo et al., ICLR 2019)."""

    tracks_statistics = True

    def __init__(self, batch_norm: nn.BatchNorm2d) -> None:
        super().__init__(batch_norm)
        self.mean_logits = nn.Parameter(torch.zeros(3))
        self.var_logits = nn.Parameter(torch.zeros(3))

    def moments(self, activations: Tensor, context: Context) -> Moments:
        instance = instance_moments(activations)
        sources = [instance, merge(instance, dim=1), self.conventional(activations)]
        return mix(sources, self.mean_logits, self.var_logits)


class InstanceBatchNorm(Norm):
    """Instance norm for the first `instance_channels`, set after conversion, and conventional BN for the rest."""

    tracks_statistics = True
    instance_channels = 0

    def moments(self, activations: Tensor, context: Context) -> Moments:
        split = self.instance_channels
        if split == self.num_features:
            return instance_moments(activations)
        batch = self.conventional(activations)
        if split == 0:
            return batch
        is_instance = (torch.arange(self.num_features, device=activations.device) < split).view(1, -1, 1, 1)
        pairs = zip(instance_moments(activations), batch, strict=True)
        return Moments(*(torch.where(is_instance, of_image, shared) for of_image, shared in pairs))


class IBNa(InstanceBatchNorm):
    """IBN-a: instance norm on half the channels of each block's first norm, in a ResNet's stages 1 to 3."""

    @classmethod
    def after_conversion(cls, backbone: nn.Module) -> None:
        for stage in _stages(backbone)[:3]:
            for block in stage:
                if isinstance(first := _layer(block, "bn1"), cls):  # `layers` may have left it out
                    first.instance_channels = first.num_features // 2


class IBNb(InstanceBatchNorm):
    """IBN-b: instance norm in a ResNet's stem, and after the last residual sum of stages 1 and 2."""

    visits_to_skip = 0

    @classmethod
    def after_conversion(cls, backbone: nn.Module) -> None:
        stages, stem = _stages(backbone), _layer(backbone, "bn1")
        if isinstance(stem, cls):  # `layers` may have left it out
            stem.instance_channels = stem.num_features
        for block in (stage[-1] for stage in stages[:2]):
            depth = 3 if hasattr(block, "bn3") else 2
            if not isinstance(last := _layer(block, f"bn{depth}"), cls):
                continue
            extra = cls(nn.BatchNorm2d(last.num_features, last.eps)).to(last.running_mean).train(last.training)
            extra.instance_channels = extra.num_features
            # The extra norm wraps the activation after the sum. timm has a separate module for that activation.
            # torchvision reuses one ReLU throughout the block, so only its last call is normalized.
            name = f"act{depth}" if hasattr(block, f"act{depth}") else "relu"
            extra.visits_to_skip = depth - 1 if name == "relu" else 0
            extra.fused = block.get_submodule(name)
            block.add_module(name, extra)

    def transform(self, activations: Tensor, context: Context, max_pool: Pooling | None) -> Tensor:
        if self.visits_to_skip and context.visit <= self.visits_to_skip:
            return activations
        return super().transform(activations, context, max_pool)


_NOT_A_RESNET = "IBN-Net is defined only for ResNets, and this network is not one. Use a ResNet, such as resnet18."


def _stages(backbone: nn.Module) -> list[nn.Sequential]:
    stages = [getattr(backbone, f"layer{number}", None) for number in (1, 2, 3, 4)]
    if len(found := [stage for stage in stages if isinstance(stage, nn.Sequential)]) < 4:
        raise ConfigError(_NOT_A_RESNET)
    return found


def _layer(module: nn.Module, name: str) -> Norm:
    if not isinstance(layer := getattr(module, name, None), Norm):
        raise ConfigError(_NOT_A_RESNET)
    return layer
