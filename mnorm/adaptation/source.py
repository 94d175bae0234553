"""What is normal for a network: the moments of its layers on the images that it was trained on, class by class."""

import math
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from mnorm.adaptation.layers import ImageMoments, Layer, visiting
from mnorm.adaptation.outputs import AnswerSummary, Outputs, run
from mnorm.errors import ConfigError

MOST_GROUPS = 16  # a network with more classes gets this many clusters of similar ones
IMAGES_PER_GROUP = 4  # on average, at least
USUAL_CONFIDENCE = 0.9  # of a trained network on its source, where that was not measured
ADDS_TO_ONE = 1e3  # the weight of that condition on a mix of groups


class LayerSource(NamedTuple):
    """One layer's output on the source, for G groups of images and C channels. A group is a predicted class.

    Attributes:
        means, squares: (G, C), the mean of the values and of their squares.
        spread: (C,), the standard deviation of an image's mean within its group.
    """

    means: Tensor
    squares: Tensor
    spread: Tensor

    def moments_of(self, mix: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance, each (C,), of source images whose groups have the shares `mix`, (G,)."""
        mean = mix @ self.means
        return mean, (mix @ self.squares - mean.square()).clamp(min=0) + 1e-12

    def nearest_mix(self, site_mean: Tensor) -> Tensor:
        """(G,): the shares of the groups that come nearest to a site's mean, by least squares."""
        centre = self.means.mean(0)
        groups, site = (self.means - centre) / self.spread, (site_mean - centre) / self.spread
        equations = np.vstack([groups.T.numpy(), np.full(len(groups), ADDS_TO_ONE)])
        shares, _ = nnls(equations, np.append(site.numpy(), ADDS_TO_ONE), maxiter=2000)
        return torch.from_numpy(shares / shares.sum()).float()

    def distance(self, site_mean: Tensor, mix: Tensor) -> float:
        """The squared distance of a site's mean from that mix, in units of `spread`. Chance gives 1 / site images."""
        return ((site_mean - mix @ self.means) / self.spread).square().mean().item()


class Source(NamedTuple):
    """All that adapting needs to know of the source. It holds no image.

    Attributes:
        layers: By name.
        images: How many were measured. 0 if the moments are a network's running statistics.
        contrast: That of a typical image. 0 if it is not known.
        answers: How the network answers on them.
    """

    layers: dict[str, LayerSource]
    images: int
    contrast: float
    answers: AnswerSummary

    def as_dict(self) -> dict[str, Any]:
        """Only tensors and plain values, as a checkpoint holds them."""
        layers = {name: layer._asdict() for name, layer in self.layers.items()}
        return self._asdict() | {"layers": layers, "answers": self.answers._asdict()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Source":
        layers = {
            name: LayerSource(*(tensors[field].cpu() for field in LayerSource._fields))
            for name, tensors in stored["layers"].items()
        }
        return cls(layers, stored["images"], stored["contrast"], AnswerSummary(**stored["answers"]))


def contrast_of(images: Tensor) -> Tensor:
    """(N, C, ...) -> (N,): the standard deviation within an image, as a mean over its channels."""
    values = images.flatten(2) if images.ndim > 2 else images[:, None]
    return values.float().std(2, correction=0).mean(1).cpu()


def observe(
    model: nn.Module, layers: list[Layer], head: str | None, images: Tensor
) -> tuple[Outputs, dict[str, ImageMoments]]:
    """The model's answers, and each image's moments in each layer."""
    by_batch: dict[str, list[ImageMoments]] = defaultdict(list)
    with visiting(model, layers, lambda layer, values: by_batch[layer.name].append(layer.moments(values))):
        outputs = run(model, images, head)
    if not outputs.logits.isfinite().all():
        raise ConfigError("The model's outputs are not finite for these images. Check their scale, and its weights.")
    return outputs, {name: ImageMoments(*map(torch.cat, zip(*parts, strict=True))) for name, parts in by_batch.items()}


def measure_source(model: nn.Module, layers: list[Layer], head: str | None, images: Tensor) -> tuple[Source, Outputs]:
    """The summary of these source images, and the model's answers on them."""
    outputs, moments = observe(model, layers, head, images)
    groups = _groups(outputs.logits)
    by_layer = {name: _by_group(of_layer, groups) for name, of_layer in moments.items()}
    contrast = contrast_of(images).median().item()
    return Source(by_layer, len(images), contrast, AnswerSummary.of(outputs.logits)), outputs


def _groups(logits: Tensor) -> Tensor:
    """(N, classes) -> (N,), numbered from 0: the predicted classes, or if those are too many, clusters of them."""
    groups, most = logits.argmax(1), min(MOST_GROUPS, max(len(logits) // IMAGES_PER_GROUP, 1))
    if len(groups.unique()) > most:
        points = normalize(logits - logits.mean(0)).numpy()
        with warnings.catch_warnings(action="ignore"):  # a cluster may end empty
            groups = torch.from_numpy(kmeans2(points, most, minit="points", seed=0)[1]).long()
    return groups.unique(return_inverse=True)[1]


def _by_group(moments: ImageMoments, groups: Tensor) -> LayerSource:
    members = one_hot(groups).T.float()  # (G, N)
    averaging = members / members.sum(1, keepdim=True)
    means, squares = averaging @ moments.means, averaging @ moments.squares
    variance = squares.mean(0) - means.mean(0).square()
    return LayerSource(means, squares, _spread(moments.means - means[groups], len(means), variance))


def _spread(deviations: Tensor, group_count: int, variance: Tensor) -> Tensor:
    """(N, C) -> (C,). The floor keeps a channel that hardly varies between images from ruling the distance."""
    within = deviations.square().sum(0) / max(len(deviations) - group_count, 1)
    return (within + 1e-3 * variance.clamp(min=1e-6)).sqrt()


def source_of_batch_norms(model: nn.Module, site: dict[str, ImageMoments], classes: int) -> Source:
    """What running statistics remember of the source: after each batch norm, a mean of β and a variance of γ².

    They know nothing of classes, nor of how images differ from each other. So the spread is that of the site.
    """
    layers = {}
    for name, moments in site.items():
        module: Any = model.get_submodule(name)
        if getattr(module, "running_var", None) is not None:
            tensors = (module.weight, module.bias, module.running_var)
            gamma, beta, running_var = (tensor.detach().float().cpu() for tensor in tensors)
            variance = gamma.square() * running_var / (running_var + getattr(module, "eps", 1e-5))
            spread = _spread(moments.means - moments.means.mean(0), 1, variance)
            layers[name] = LayerSource(beta[None], (beta.square() + variance)[None], spread)
    information = USUAL_CONFIDENCE * math.log(classes)
    return Source(layers, images=0, contrast=0, answers=AnswerSummary(USUAL_CONFIDENCE, information, 1 / classes))
