"""VERSA (Gordon et al., ICLR 2019)."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_modules.batches import DataSpec
from mnorm.algorithms.episodic import EpisodicAlgorithm, Prediction, class_means, mlp
from mnorm.errors import check_count, check_limit
from mnorm.norms import Output
from mnorm.norms.moments import at_least_float32

HIDDEN = 256


class Posterior(NamedTuple):
    """Independent Gaussians over a linear classifier's weights, (ways, D), and biases, (ways,)."""

    weight_mean: Tensor
    weight_var: Tensor
    bias_mean: Tensor
    bias_var: Tensor
    noise: Tensor  # (samples, 1, ways): at evaluation one draw serves all queries, which keeps it inductive
    support: Output


class VERSA(EpisodicAlgorithm[Posterior]):
    """VERSA: each class's mean feature is mapped to a Gaussian over its classifier weights.

    Transductive only if its norm is.

    Args:
        samples: How many times the logits are sampled, in training and test.
    """

    def __init__(self, spec: DataSpec, samples: int = 10, **kwargs: Any) -> None:
        super().__init__(spec, **kwargs)
        check_count("model.samples", samples)
        check_limit("model.samples", samples, "samples")
        self.samples = samples
        features = self.num_features
        self.weight_mean = mlp(features, HIDDEN, HIDDEN, features)
        self.weight_log_var = mlp(features, HIDDEN, HIDDEN, features)
        self.bias_mean = mlp(features, HIDDEN, HIDDEN, 1)
        self.bias_log_var = mlp(features, HIDDEN, HIDDEN, 1)

    def adapt(self, images: Tensor, labels: Tensor, ways: int, domains: Tensor | None = None) -> Posterior:
        support = self.embed_support(images, domains)
        means = class_means(support.features, labels, ways).to(support.features.dtype)
        return Posterior(
            weight_mean=self.weight_mean(means),
            weight_var=at_least_float32(self.weight_log_var(means)).exp(),
            bias_mean=self.bias_mean(means).flatten(),
            bias_var=at_least_float32(self.bias_log_var(means)).flatten().exp(),
            noise=torch.randn(self.samples, 1, ways, device=means.device),
            support=support,
        )

    def classify(self, images: Tensor, task: Posterior) -> Prediction:
        query = self.embed_queries(images, task.support)
        mean = at_least_float32(query.features @ task.weight_mean.T + task.bias_mean)
        with torch.autocast(self.device.type, enabled=False):  # a sum of squares overflows in float16
            std = (at_least_float32(query.features).square() @ task.weight_var.T + task.bias_var).sqrt()
        if self.training:
            # The log of the mean softmax, so that its cross-entropy is VERSA's loss.
            draws = (mean + std * torch.randn(self.samples, *mean.shape, device=mean.device)).log_softmax(-1)
        else:
            draws = mean + std * task.noise  # the published code predicts from the raw logits
        return Prediction.of(draws.logsumexp(0) - math.log(self.samples), task.support, query)
