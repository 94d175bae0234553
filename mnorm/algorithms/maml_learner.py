"""The machinery of MAML's inner loop: the network as a function of its weights, for one task or several at once.

Tasks are packed into the channel dimension, each with its own copy of the weights, so that an update runs a few large
kernels. This is what vmap does, without its copies between memory layouts. The result is exact as long as the network
never mixes the channels of different tasks.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from data_modules.batches import Episode
from mnorm.algorithms.base import is_float16
from mnorm.backbones.convnet import ConvNet
from mnorm.norms import Norm, NormalizedNetwork, Output, norm_layers
from mnorm.norms.batch import TransductiveBatchNorm
from mnorm.norms.moments import at_least_float32

Weights = dict[str, Tensor]  # by their names in `Learner`


class SupportSet(NamedTuple):
    """The support sets of T tasks. T is 1 unless the tasks are packed into channels."""

    images: Tensor  # (S, T·C, H, W), standardized
    labels: Tensor  # (S, T)
    domains: Tensor | None = None  # (S,)


class Learner(nn.Module):
    """The network and its head as a function of their weights. It shares both with the model.

    Attributes:
        fixed: Tensors that replace the model's own in every call, but that the inner loop does not adapt.
    """

    def __init__(self, network: NormalizedNetwork, head: nn.Linear, domain_count: int | None, with_kl: bool) -> None:
        super().__init__()
        self.network = network
        self.head = head
        self.domain_count = domain_count
        self.with_kl = with_kl
        self.fixed: Weights = {}

    def support_loss(self, weights: Weights, support: SupportSet) -> Tensor:
        """Each task's mean cross-entropy, summed over the tasks."""
        # On copies of the running statistics, which should be updated once per episode, not once per inner step.
        buffers = self.named_buffers() if self.network.training else ()
        copies = {name: self.fixed.get(name, buffer).clone() for name, buffer in buffers}
        logits, _ = self._support(self.fixed | copies | weights, support, with_kl=False)
        # One row for each image and task. On CUDA, the loss of 3-D logits has no deterministic kernel.
        return cross_entropy(logits.mT.flatten(0, 1), support.labels.flatten(), reduction="sum") / len(support.labels)

    def support_output(self, weights: Weights, support: SupportSet) -> Output:
        """The support set's moments and KL terms under these weights."""
        kinds = {type(layer) for layer in norm_layers(self.network).values()}
        if kinds == {TransductiveBatchNorm}:  # which keeps nothing of the support set, so the pass can be saved
            return Output(support.images.new_empty(0), support.images.new_zeros(()), {}, {}, len(support.images))
        tensors = self.fixed | weights
        output = self._support(tensors, support, self.with_kl)[1]
        self.fixed = {name: tensors[name] for name in self.fixed}  # a compiled layer replaces its buffers
        return output

    def query(self, weights: Weights, images: Tensor, support: Output) -> tuple[Tensor, Output]:
        """Standardized queries, (Q, T·C, H, W) -> logits, (Q, ways, T), and the network's output."""
        return functional_call(self, self.fixed | weights, ("query", images, support), {"with_kl": self.with_kl})

    def keep_mean_statistics(self) -> None:
        """The running statistics become the mean of where the packed tasks left their copies."""
        for path, layer in norm_layers(self).items():
            for name in ("running_mean", "running_var") if layer.tracks_statistics else ():
                layer.get_buffer(name).copy_(self.fixed[f"{path}.{name}"].view(-1, layer.num_features).mean(0))

    def _support(self, weights: Weights, support: SupportSet, with_kl: bool) -> tuple[Tensor, Output]:
        options = {"with_kl": with_kl, "domain_count": self.domain_count}
        return functional_call(self, weights, ("support", support.images, support.domains), options)

    def forward(self, call: str, *args: Any, **options: Any) -> tuple[Tensor, Output]:
        """Runs the network's `support` or `query`, then the head. `functional_call` can only call forward."""
        output, head = getattr(NormalizedNetwork, call)(self.network, *args, **options), self.head
        features = output.features.unflatten(1, (-1, head.in_features))
        weight, bias = (values.unflatten(0, (-1, head.out_features)) for values in (head.weight, head.bias))
        return at_least_float32(torch.einsum("btd,twd->bwt", features, weight) + bias.T), output


def run_with_gradients(
    inner_loop: Callable[[Weights, SupportSet], Weights], weights: Weights, support: SupportSet
) -> Weights:
    """Runs `inner_loop` with autograd on. If the caller has it off, as in evaluation, the result is detached."""
    is_meta_training = torch.is_grad_enabled()
    device = support.images.device
    without_float16 = torch.autocast(device.type, enabled=False) if is_float16(device) else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), without_float16:  # only the outer loss is scaled
        # Autograd cannot use tensors that were made in inference mode, but it can use copies of them.
        domains = None if support.domains is None else support.domains.clone()
        support = SupportSet(support.images.clone(), support.labels.clone(), domains)
        if is_meta_training:
            return inner_loop(weights, support)
        copies = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
        adapted = inner_loop(copies, support)
    return {name: weight.detach() for name, weight in adapted.items()}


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
        and isinstance(network, ConvNet)
        and network.conversion.norm.kind.replaces_layers
        and all(layer.takes_packed_tasks() for layer in norm_layers(network).values())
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
    copies = {}
    for name, weight in weights.items():
        copies[name] = torch.cat([weight] * tasks)
        if weight.ndim == 4:
            copies[name] = copies[name].contiguous(memory_format=torch.channels_last)
    return copies


def _per_channel_tensors(learner: Learner) -> Weights:
    """All tensors whose first dimension runs over output channels, by their names in the learner."""
    return {
        f"{path}.{name}": value
        for path, layer in learner.named_modules()
        if isinstance(layer, Norm | nn.Conv2d)
        for name in ("weight", "bias", "running_mean", "running_var")
        if (value := getattr(layer, name, None)) is not None
    }
