"""Prototypical networks (Snell et al., NeurIPS 2017)."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from data_modules.batches import DataSpec
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction, class_means
from mnorm.errors import check_number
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
    """

    def __init__(
        self,
        spec: DataSpec,
        query_mode: Literal["all", "example", "class"] = "all",
        cosine_scale: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, query_mode, **kwargs)
        if cosine_scale is not None:
            check_number("model.cosine_scale", cosine_scale, minimum=1)
        self.cosine_scale = cosine_scale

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
        return -(features.square().sum(1, keepdim=True) - 2 * features @ means.T + means.square().sum(1))
