"""Several tasks as one: each gets channels of its own, so that an update runs a few large kernels, not many small.

This is what vmap does, without its copies between layouts. It is exact where a network keeps its channels apart.
"""

import torch
from torch import Tensor, nn

from data_modules.batches import Episode
from mnorm.backbones.convnet import ConvNet
from mnorm.norms import NormalizedNetwork


def fit_side_by_side(network: NormalizedNetwork, episodes: list[Episode]) -> bool:
    shapes = {(episode.support_images.shape, episode.query_images.shape, episode.ways) for episode in episodes}
    return (
        len(episodes) > 1
        and len(shapes) == 1
        and isinstance(network.backbone, ConvNet)
        and all(layer.is_channelwise() for layer in network.layers().values())
        and not any(isinstance(module, nn.Dropout) for module in network.modules())  # its noise follows the task
    )


def images_side_by_side(images: list[Tensor]) -> Tensor:
    """T × (B, C, H, W) -> (B, T·C, H, W)."""
    return torch.cat(images, dim=1).contiguous(memory_format=torch.channels_last)


def repeated(weights: dict[str, Tensor], tasks: int) -> dict[str, Tensor]:
    """A copy of each weight for each task, along its first dimension."""
    copies = {name: torch.cat([weight] * tasks) for name, weight in weights.items()}
    return {name: w.contiguous(memory_format=torch.channels_last) if w.ndim == 4 else w for name, w in copies.items()}


def channel_values(model: nn.Module, network: NormalizedNetwork) -> dict[str, Tensor]:
    """The norms' γ, β and stored moments, by their names in `model`."""
    layers = set(network.layers().values())
    return {
        f"{path}.{name}": value
        for path, layer in model.named_modules()
        if layer in layers
        for name in ("weight", "bias", "running_mean", "running_var")
        if (value := getattr(layer, name)) is not None
    }
