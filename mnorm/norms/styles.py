"""MixStyle and DSU, which give each training image's feature maps another style."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mnorm.errors import check_count, check_number
from mnorm.norms.batch import Base, FrozenOrCBN
from mnorm.norms.context import Context
from mnorm.norms.moments import Moments, at_least_float32, batch_moments, unbiased_instance_moments
from mnorm.norms.operations import Pooling

STYLE_EPS = 1e-6  # both papers' own, whatever the layer's ε
_STAGES = ("layer1", "layer2", "layer3", "layer4")


class Style(NamedTuple):
    """Each image's mean and standard deviation in each channel: (B, C, 1, 1)."""

    mean: Tensor
    std: Tensor


class StyleNorm(FrozenOrCBN):
    """A base norm, and a random change of style after the first stages. A subclass supplies `draw_style`.

    Args:
        p: The probability that a batch is changed, drawn anew at each place.
        stages: How many of a ResNet's stages are followed by a change. In other networks, how many norm layers.
    """

    restyles_output = False  # set by `after_conversion`, in a network that is not a ResNet

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base, p: float, stages: int) -> None:
        super().__init__(batch_norm, base)
        check_number("The norm option p", p, maximum=1)
        check_count("The norm option stages", stages)
        self.p, self.stages = p, stages

    def style_moments(self, maps: Tensor) -> Moments:
        """(B, C, H, W) -> (B, C, 1, 1)."""
        return unbiased_instance_moments(maps)

    def draw_style(self, style: Style) -> Style:
        """A new style for each image, from torch's global generator."""
        raise NotImplementedError

    def restyle(self, maps: Tensor) -> Tensor:
        """(B, C, H, W) -> the same: σ′·(a − μ)/σ + μ′ with probability p, else a."""
        activations = at_least_float32(maps)
        is_chosen = torch.rand((), device=maps.device) < self.p  # stays a tensor: an `if` would wait for the device
        mean, var = self.style_moments(activations)
        style = Style(mean, (var + STYLE_EPS).sqrt())
        new = self.draw_style(style)
        scale = torch.where(is_chosen, new.std / style.std, 1)
        shift = torch.where(is_chosen, new.mean - style.mean * scale, 0)
        return torch.addcmul(shift, activations, scale).to(maps.dtype)

    @classmethod
    def after_conversion(cls, backbone: nn.Module) -> None:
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

    def transform(self, activations: Tensor, context: Context, max_pool: Pooling | None) -> Tensor:
        if not (self.training and self.restyles_output):
            return super().transform(activations, context, max_pool)
        output = self.restyle(super().transform(activations, context, None))
        return output if max_pool is None else max_pool(output)


class MixStyle(StyleNorm):
    """In training, mixes each image's style with that of a random image of its batch (Zhou et al., ICLR 2021).

    Args:
        alpha: An image keeps the share λ ~ Beta(alpha, alpha) of its own style.
    """

    def __init__(
        self, batch_norm: nn.BatchNorm2d, base: Base = "frozen", p: float = 0.5, stages: int = 3, alpha: float = 0.1
    ) -> None:
        super().__init__(batch_norm, base, p, stages)
        check_number("The norm option alpha", alpha, minimum=0.001)
        self.alpha = alpha

    def style_moments(self, maps: Tensor) -> Moments:
        return self.stop_gradient(super().style_moments(maps))

    def draw_style(self, style: Style) -> Style:
        share = draw_beta(self.alpha, like=style.mean[:, :1])
        partner = torch.randperm(share.shape[0], device=share.device)
        mean = share * style.mean + (1 - share) * style.mean[partner]
        std = share * style.std + (1 - share) * style.std[partner]
        return Style(mean, std)


def draw_beta(alpha: float, like: Tensor) -> Tensor:
    """Draws from Beta(alpha, alpha), in the shape of `like`. torch's own sampler does not run on every device.

    Bailey's polar method turns two uniform draws into Student's t with ν = 2·alpha, and (1 + t/√(ν + t²))/2 has
    this distribution. The terms are arranged so that none overflows for a small alpha.
    """
    radial = torch.rand_like(like) ** (1 / alpha)
    projected = (1 - radial).sqrt() * (2 * math.pi * torch.rand_like(like)).cos()
    return (1 + projected / (radial + projected.square()).sqrt()) / 2


class DSU(StyleNorm):
    """In training, adds Gaussian noise to each image's style, as wide as the batch's spread (Li et al., ICLR 2022)."""

    def __init__(self, batch_norm: nn.BatchNorm2d, base: Base = "frozen", p: float = 0.5, stages: int = 4) -> None:
        super().__init__(batch_norm, base, p, stages)

    def places(self, resnet: nn.Module) -> list[nn.Module]:
        stem = [module for name, module in resnet.named_children() if name in ("conv1", "maxpool")]
        return stem + super().places(resnet)

    def draw_style(self, style: Style) -> Style:
        mean = style.mean + _spread(style.mean) * torch.randn_like(style.mean)
        std = style.std + _spread(style.std) * torch.randn_like(style.std)
        return Style(mean, std)


def _spread(values: Tensor) -> Tensor:
    """The standard deviation over the batch: (B, C, 1, 1) -> (1, C, 1, 1)."""
    return (batch_moments(values).unbiased(values.shape[0]).var + STYLE_EPS).sqrt()


def _is_resnet(module: nn.Module) -> bool:
    return all(isinstance(getattr(module, name, None), nn.Sequential) for name in _STAGES)


def _end_of(stage: nn.Module) -> nn.Module:
    """A module whose output is the stage's. In timm it is the last activation, since CNAPs calls no stage whole."""
    block = [stage, *stage.children()][-1]
    if type(block).__module__ != "timm.models.resnet":
        return stage
    return block.get_submodule("act3" if hasattr(block, "act3") else "act2")
