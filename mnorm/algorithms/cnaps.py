"""Conditional neural adaptive processes (Requeima et al., NeurIPS 2019)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from data_modules.batches import DataSpec, Episode
from mnorm.algorithms.base import Losses
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction, class_means, mlp
from mnorm.backbones.convnet import ConvNet, Design
from mnorm.backbones.film import STAGE_WIDTHS, VECTORS_PER_STAGE, FilmResNet
from mnorm.errors import ConfigError, check_number
from mnorm.norms import NormFactory, Output, convert
from mnorm.norms.moments import at_least_float32
from mnorm.norms.per_example import NoNorm
from mnorm.norms.registry import CONVERSION_OPTIONS
from mnorm.norms.tasknorm import TaskNorm

TASK_FEATURES = 64


class Modulation(NamedTuple):
    film: list[Tensor]  # (8, width) for each stage
    weight: Tensor  # (ways, 512)
    bias: Tensor  # (ways,)
    support: Output


class FilmGenerator(nn.Module):
    """A task's encoding, (64,) -> one stage's FiLM vectors, (8, width), which start near zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(TASK_FEATURES, width), nn.ReLU())
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, width) for _ in range(3)) for _ in range(VECTORS_PER_STAGE)
        )
        self.gain = nn.Parameter(0.001 * torch.randn(VECTORS_PER_STAGE, width))  # the paper's R

    def forward(self, encoding: Tensor) -> Tensor:
        shared, vectors = self.shared(encoding), []
        for head in self.heads:
            vector = shared
            for depth, linear in enumerate(head.children()):
                vector = vector.relu() if depth else vector
                vector = vector + linear(vector)
            vectors.append(vector)
        return self.gain * torch.stack(vectors)


class CNAPs(EpisodicAlgorithm[Modulation]):
    """CNAPs: the support set yields FiLM layers for a frozen ResNet-18, and the classifier on top of it.

    In the backbone, only the norm's extra parameters are trained, not γ and β. Transductive only if its norm is.

    Args:
        pretrained: The ResNet-18's weights: timm/<name>, torchvision, a file, or null for random ones.
        film_penalty: The weight of the penalty ΣR², relative to a task's summed cross-entropy. The default equals
            the published 0.001, which is relative to a sixteenth of that sum.
    """

    default_backbone = "resnet18"

    def __init__(
        self,
        spec: DataSpec,
        pretrained: str | None = "timm/resnet18.a1_in1k",
        film_penalty: float = 0.016,
        **kwargs: Any,
    ) -> None:
        if not isinstance(kwargs.get("backbone"), str | None):
            raise ConfigError(
                "CNAPs cannot use your own backbone, because it inserts FiLM layers into the built-in resnet18. "
                "Leave out model.backbone, or use another algorithm."
            )
        super().__init__(spec, pretrained=pretrained, **kwargs)
        check_number("model.film_penalty", film_penalty)
        self.film_penalty = film_penalty
        channels = self.standardize.mean.shape[1]
        encoder = ConvNet(Design(5, spatial_mean=True), channels, TASK_FEATURES, spec["preprocessing"]["size"])
        # As published: TaskNorm if the backbone has it, else the support set's own moments.
        own_options = {key: value for key, value in self.norm.options.items() if key not in CONVERSION_OPTIONS}
        shares_norm = issubclass(self.norm.kind, TaskNorm)
        self.set_encoder = (
            convert(encoder, self.norm.kind, **own_options) if shares_norm else convert(encoder, "metabn")
        )
        self.film_generators = nn.ModuleList(FilmGenerator(width) for width in STAGE_WIDTHS)
        features = self.num_features
        self.weight_generator = mlp(features, features, features, features)
        self.bias_generator = mlp(features, 1, 1, 1)

    @classmethod
    def check_pairing(cls, norm: NormFactory, setting: str) -> None:
        super().check_pairing(norm, setting)
        if issubclass(norm.kind, NoNorm):
            raise ConfigError(
                f"The norm {norm.name} would take away the running statistics that CNAPs' frozen weights were trained "
                "with. For the TaskNorm paper's 'no normalization' baseline, use --model.norm frozen."
            )

    def prepare_backbone(self, backbone: nn.Module) -> nn.Module:
        if self.architecture != "resnet18":
            raise ConfigError(f"CNAPs is built on resnet18, not {self.architecture}. Leave out model.backbone.")
        return FilmResNet(backbone).requires_grad_(False)

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Modulation:
        encoding = self.set_encoder.support(self.standardize(images)).features.mean(0)
        film = [generator(encoding) for generator in self.film_generators]
        support = self.embed_support(images, domains, film=film)
        means = class_means(support.features, labels, ways).to(support.features.dtype)
        return Modulation(film, means + self.weight_generator(means), self.bias_generator(means).flatten(), support)

    def classify(self, images: Tensor, task: Modulation) -> Prediction:
        query = self.embed_queries(images, task.support, film=task.film)
        return Prediction.of(at_least_float32(query.features @ task.weight.T + task.bias), task.support, query)

    def losses(self, batch: list[Episode]) -> Losses:
        gains = torch.cat([generator.get_parameter("gain").flatten() for generator in self.film_generators])
        # The cross-entropy here is a mean, so the penalty is divided by the number of queries too.
        per_query = sum(1 / len(episode.query_labels) for episode in batch) / len(batch)
        return super().losses(batch)._replace(penalty=self.film_penalty * per_query * gains.square().sum())
