"""Prototypical networks (Snell et al., NeurIPS 2017)."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from data_modules.batches import DataSpec
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction, class_means
from mnorm.errors import ConfigError, check_number
from mnorm.norms import Output


class Prototypes(NamedTuple):
    means: Tensor  # (ways, D)
    support: Output


class ProtoNet(EpisodicAlgorithm[Prototypes]):
    """Prototypical networks: a query takes the class whose mean support feature is nearest.

    Transductive only if its norm is.

    Args:
        cosine_scale: If set, a logit is this times the cosine similarity to a class's mean, instead of the negative
            squared distance. Use it with pretrained weights: their distances are so large that training would
            begin by destroying the features.
        distance_scale: If set, the squared distance is divided by the number of features, and multiplied by a
            learned scale that starts at this value.
    """

    def __init__(
        self,
        spec: DataSpec,
        query_mode: Literal["all", "example", "class"] = "all",
        cosine_scale: float | None = None,
        distance_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, query_mode, **kwargs)
        if cosine_scale is not None:
            check_number("model.cosine_scale", cosine_scale, minimum=1)
        self.cosine_scale = cosine_scale
        self.log_scale: nn.Parameter | None = None  # as a logarithm, so that the scale stays positive
        if distance_scale is not None:
            check_number("model.distance_scale", distance_scale, minimum=1e-3)
            if cosine_scale is not None:
                raise ConfigError("Choose one classifier: set --model.cosine_scale or --model.distance_scale to null.")
            self.log_scale = nn.Parameter(torch.tensor(math.log(distance_scale)))

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Prototypes:
        support = self.embed_support(images, domains)
        return Prototypes(class_means(support.features, labels, ways), support)

    def classify(self, images: Tensor, task: Prototypes) -> Prediction:
        query = self.embed_queries(images, task.support)
        # Distances are small differences of large sums, which half precision would lose.
        with torch.autocast(self.device.type, enabled=False):
            logits = self._similarities(query.features.to(task.means.dtype), task.means)
        return Prediction.of(logits, task.support, query)

    def _similarities(self, features: Tensor, means: Tensor) -> Tensor:
        """(Q, D) and (ways, D) -> (Q, ways)."""
        if self.cosine_scale is not None:
            return self.cosine_scale * normalize(features) @ normalize(means).T
        centre = means.mean(0)
        features, means = features - centre, means - centre
        distances = features.square().sum(1, keepdim=True) - 2 * features @ means.T + means.square().sum(1)
        return -distances if self.log_scale is None else -self.log_scale.exp() * distances / features.shape[1]
