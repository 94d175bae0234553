"""Prototypical networks (Snell et al., NeurIPS 2017)."""

from typing import NamedTuple

import torch
from torch import Tensor

from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction, class_means
from mnorm.norms import Output


class Prototypes(NamedTuple):
    means: Tensor  # (ways, D)
    support: Output


class ProtoNet(EpisodicAlgorithm[Prototypes]):
    """Prototypical networks: a query takes the class whose mean support feature is nearest.

    Transductive only if its norm is.
    """

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Prototypes:
        support = self.embed_support(images, domains)
        return Prototypes(class_means(support.features, labels, ways), support)

    def classify(self, images: Tensor, task: Prototypes) -> Prediction:
        query = self.embed_queries(images, task.support)
        # Distances are small differences of large sums, which half precision would lose.
        with torch.autocast(self.device.type, enabled=False):
            centre = task.means.mean(0)
            features, means = query.features.to(centre.dtype) - centre, task.means - centre
            squared_distances = features.square().sum(1, keepdim=True) - 2 * features @ means.T
            squared_distances = squared_distances + means.square().sum(1)
        return Prediction.of(-squared_distances, task.support, query)
