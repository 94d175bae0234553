"""Packs MAML's tasks into the channel dimension, so that an update runs a few large kernels, not many small ones.

Each task gets its own channels and its own copy of the weights. This is what vmap does, without its copies between
memory layouts. The result is exact as long as the network never mixes the channels of different tasks.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from data_modules.batches import Episode
from mnorm.algorithms.learner import Learner, SupportSet, Weights
from mnorm.backbones.convnet import ConvNet
from mnorm.norms import Norm, NormalizedNetwork
from mnorm.norms.native import Native


class PackedTasks(NamedTuple):
    """T tasks as one."""

    support: SupportSet
    queries: Tensor  # (Q, T·C, H, W), standardized
    weights: Weights  # T copies of the weights to adapt
    fixed: Weights  # T copies of the norms' γ, β and running statistics, and of any frozen convolutions


def can_pack(network: NormalizedNetwork, episodes: list[Episode]) -> bool:
    """Whether packing these episodes gives the same result as running them one by one."""
    shapes = {(episode.support_images.shape, episode.query_images.shape, episode.ways) for episode in episodes}
    return (
        len(episodes) > 1
        and len(shapes) == 1
        and isinstance(network.backbone, ConvNet)
        and network.norm.kind is not Native
        and all(layer.is_channelwise() for layer in network.layers().values())
        and not any(isinstance(module, nn.Dropout) for module in network.modules())  # it is seeded by each task
    )


def pack(
    episodes: list[Episode], standardize: Callable[[Tensor], Tensor], learner: Learner, weights: Weights
) -> PackedTasks:
    """Packs the episodes, with a copy of the learner's `weights` for each."""
    tasks = len(episodes)
    per_channel = {name: value for name, value in _per_channel_tensors(learner).items() if name not in weights}
    copies, fixed = _repeated(weights, tasks), _repeated(per_channel, tasks)
    support = _packed_images([standardize(episode.support_images) for episode in episodes])
    queries = _packed_images([standardize(episode.query_images) for episode in episodes])
    labels = torch.stack([episode.support_labels for episode in episodes], dim=1)
    return PackedTasks(SupportSet(support, labels), queries, copies, fixed)


def _packed_images(images: list[Tensor]) -> Tensor:
    """T × (B, C, H, W) -> (B, T·C, H, W)."""
    return torch.cat(images, dim=1).contiguous(memory_format=torch.channels_last)


def _repeated(weights: Weights, tasks: int) -> Weights:
    """A copy of each weight for each task, along its first dimension."""
    copies = {name: torch.cat([weight] * tasks) for name, weight in weights.items()}
    return {name: w.contiguous(memory_format=torch.channels_last) if w.ndim == 4 else w for name, w in copies.items()}


def _per_channel_tensors(learner: Learner) -> Weights:
    """All tensors whose first dimension runs over output channels, by their names in the learner."""
    return {
        f"{path}.{name}": value
        for path, layer in learner.named_modules()
        if isinstance(layer, Norm | nn.Conv2d)
        for name in ("weight", "bias", "running_mean", "running_var")
        if (value := getattr(layer, name, None)) is not None
    }
