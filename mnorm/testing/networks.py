"""Tiny networks for testing norms. No weight or running statistic is left at its initial value, which hides bugs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from data_modules.seeding import seeded_generators
from mnorm.norms import NormalizedNetwork, NormFactory, NormLike, convert

DOMAINS = 3
WIDTH = 16

AnyModule = TypeVar("AnyModule", bound=nn.Module)


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Seeds torch, NumPy and Python, and switches autograd on. All of that is undone when the block ends."""
    with seeded_generators(seed), torch.inference_mode(False), torch.enable_grad():
        yield


class Block(nn.Module):
    """A residual block with torchvision's names. Its activation is smooth, for finite differences."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH)
        self.conv2, self.bn2 = nn.Conv2d(WIDTH, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH)
        self.relu = nn.Softplus()

    def forward(self, maps: Tensor) -> Tensor:
        return self.relu(maps + self.bn2(self.conv2(self.relu(self.bn1(self.conv1(maps))))))


class TinyResNet(nn.Module):
    """(B, 3, H, W) -> (B, WIDTH·H·W). It has a ResNet's four stages, as IBN-Net needs, but the last two are empty.

    Args:
        depth: The number of stages that the forward pass runs.
    """

    def __init__(self, depth: int = 2) -> None:
        super().__init__()
        self.depth = depth
        self.conv1, self.bn1 = nn.Conv2d(3, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH)
        self.layer1, self.layer2 = nn.Sequential(Block()), nn.Sequential(Block())
        self.layer3, self.layer4 = nn.Sequential(), nn.Sequential()

    def forward(self, images: Tensor) -> Tensor:
        maps = self.bn1(self.conv1(images))
        for stage in (self.layer1, self.layer2)[: self.depth]:
            maps = stage(maps)
        return maps.flatten(1)


def as_if_trained(network: AnyModule) -> AnyModule:
    """Gives the BatchNorm2d layers random weights and running statistics."""
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            tensors = layer.state_dict()
            tensors["weight"].uniform_(0.5, 1.5)
            tensors["bias"].normal_(0, 0.3)
            tensors["running_mean"].normal_(0, 0.3)
            tensors["running_var"].uniform_(0.5, 1.5)
    return network


def perturbed(module: AnyModule, amount: float) -> AnyModule:
    """Adds Gaussian noise to every parameter."""
    with torch.no_grad():
        for parameter in module.parameters():
            if not nn.parameter.is_lazy(parameter):
                parameter.add_(amount * torch.randn_like(parameter))
    return module


def with_domains(norm: NormLike, **options: Any) -> NormFactory:
    """The norm with its options, and with a number of source domains if it needs one."""
    factory = NormFactory(norm, **options)
    return (
        NormFactory(factory, domains=factory.options.get("domains", DOMAINS)) if factory.kind.needs_domains else factory
    )


def converted(
    norm: NormLike,
    backbone: nn.Module | None = None,
    size: tuple[int, int] = (3, 3),
    dtype: torch.dtype = torch.float64,
    **options: Any,
) -> NormalizedNetwork:
    """A `TinyResNet`, or `backbone`, converted to `norm`, for images of `size` and in evaluation mode."""
    backbone = as_if_trained(TinyResNet() if backbone is None else backbone).to(dtype)
    network = convert(backbone, with_domains(norm, **options)).eval()
    channels = backbone.num_features if isinstance(backbone, nn.BatchNorm2d) else 3
    call = network.forward if network.conversion.norm.kind.needs_domains else network.support
    with torch.no_grad():
        call(images(2, size, dtype, channels))  # gives lazy weights their size
    return perturbed(network, 0.05)


def images(count: int, size: tuple[int, int] = (3, 3), dtype: torch.dtype = torch.float64, channels: int = 3) -> Tensor:
    """(count, channels, *size): noise whose mean differs by image and channel."""
    return (torch.randn(count, channels, *size) + torch.randn(count, channels, 1, 1)).to(dtype)


def run(network: NormalizedNetwork, support: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The queries' features and the KL term, from the calls with which this norm is trained or tested."""
    if network.conversion.norm.kind.needs_domains:
        return run_without_support(network, queries)
    with isolated():  # so that a norm that draws noise is repeatable
        task = network.support(support)
        output = network.query(queries, task)
    return output.features, task.kl + output.kl


def run_without_support(network: NormalizedNetwork, batch: Tensor) -> tuple[Tensor, Tensor]:
    """A batch's features and the KL term, from the calls of domain generalization."""
    with isolated():
        if not network.training:
            return network(batch), torch.zeros(())
        ids = torch.arange(len(batch)) % network.conversion.norm.options.get("domains", DOMAINS)
        output = network.domains(batch, ids, meta_target=0)
    return output.features, output.kl
