"""The base class of MixStyle and DSU, which give each training image's feature maps another style."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.errors import check_count, check_number
from mnorm.norms.core.frame import Context
from mnorm.norms.core.moments import Moments, at_least_float32, unbiased_instance_moments
from mnorm.norms.core.operations import MaxPool, affine
from mnorm.norms.running import Base, RunningNorm

STYLE_EPS = 1e-6  # both papers' own, whatever the layer's ε


class Style(NamedTuple):
    """Each image's mean and standard deviation in each channel: (B, C, 1, 1)."""

    mean: Tensor
    std: Tensor


class StyleNorm(RunningNorm):
    """A base norm, and a random change of style after the first stages. A subclass supplies `draw_style`.

    Args:
        p: The probability that a batch is changed, drawn anew at each place.
        stages: How many of a ResNet's stages are followed by a change. In other networks, how many norm layers.
    """

    restyles_output = False  # set by `arrange`, in a network that is not a ResNet

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base, p: float, stages: int) -> None:
        super().__init__(batch_norm, base)
        check_number("The norm option p", p, maximum=1)
        check_count("The norm option stages", stages)
        self.p, self.stages = p, stages

    def style_moments(self, maps: Tensor) -> Moments:
        """(B, C, H, W) -> (B, C, 1, 1)."""
        return unbiased_instance_moments(maps)

    def draw_style(self, own: Style) -> Style:
        """A new style for each image, from torch's global generator."""
        raise NotImplementedError

    def restyle(self, maps: Tensor) -> Tensor:
        """(B, C, H, W) -> the same: σ′·(a − μ)/σ + μ′ with probability p, else a."""
        activations = at_least_float32(maps)
        is_chosen = torch.rand((), device=maps.device) < self.p  # stays a tensor: an `if` would wait for the device
        mean, var = self.style_moments(activations)
        own = Style(mean, (var + STYLE_EPS).sqrt())
        new = self.draw_style(own)
        scale = torch.where(is_chosen, new.std / own.std, 1)
        shift = torch.where(is_chosen, new.mean - own.mean * scale, 0)
        return affine(activations, scale, shift).to(maps.dtype)

    @classmethod
    def arrange(cls, backbone: nn.Module) -> None:
        layers = [layer for layer in backbone.modules() if isinstance(layer, cls)]
        first = layers[0]
        if (resnet := next(filter(_is_resnet, backbone.modules()), None)) is None:
            for layer in layers[: first.stages]:
                layer.restyles_output = True
        else:
            for module in first.places(resnet):  # hooks leave the network's names and state dict as they are
                module.register_forward_hook(first._restyle_hook)

    def places(self, resnet: nn.Module) -> list[nn.Module]:
        """The modules of a ResNet whose outputs are restyled."""
        return [_end_of(resnet.get_submodule(name)) for name in _STAGES[: self.stages]]

    def _restyle_hook(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return self.restyle(output) if self.training else output

    def transform(self, activations: Tensor, context: Context, max_pool: MaxPool | None) -> Tensor:
        if not (self.training and self.restyles_output):
            return super().transform(activations, context, max_pool)
        output = self.restyle(super().transform(activations, context, None))
        return output if max_pool is None else max_pool(output)


_STAGES = ("layer1", "layer2", "layer3", "layer4")


def _is_resnet(module: nn.Module) -> bool:
    return all(isinstance(getattr(module, name, None), nn.Sequential) for name in _STAGES)


def _end_of(stage: nn.Module) -> nn.Module:
    """A module whose output is the stage's. In timm it is the last activation, since CNAPs calls no stage whole."""
    block = [stage, *stage.children()][-1]
    if type(block).__module__ != "timm.models.resnet":
        return stage
    return block.get_submodule("act3" if hasattr(block, "act3") else "act2")
