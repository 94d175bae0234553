"""Describes a trained norm, layer by layer: the distance of its moments from the true ones, and TaskNorm's α."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from data_modules.batches import ImageBatch
from data_modules.sampling.loading import EvaluationBatches
from mnorm.algorithms.base import Algorithm
from mnorm.norms import Moments, Role, batch_moments
from mnorm.norms.core.frame import Context
from mnorm.norms.tasknorm import TaskNorm

PROBED = {"episode": 10, "image": 16}  # episodes, or batches of images


def describe_layers(model: Algorithm, batches: EvaluationBatches) -> dict[str, dict[str, float]]:
    """The `layers` entry of results.json, from batches spread evenly over a split. Call `model.eval()` first."""
    if not model.network.layers():
        return {}
    sets = defaultdict(list)
    for number in np.unique(np.linspace(0, len(batches) - 1, PROBED[model.unit]).round()):
        batch = batches[int(number)]
        sets[int(batch.domains[0]) if isinstance(batch, ImageBatch) else number].append(batch)
    distances = [moment_distances(model, of_set) for of_set in sets.values()]
    layers = {name: {"moment_kl": fmean(of_set[name] for of_set in distances)} for name in distances[0]}
    for name, layer in model.network.layers().items():
        if isinstance(layer, TaskNorm) and name in layers:
            layers[name] |= {"alpha_scale": layer.scale.item(), "alpha_offset": layer.offset.item()}
    return layers


def moment_distances(model: Algorithm, batches: Iterable[Any]) -> dict[str, float]:
    """KL(q‖p) by layer, over one episode's queries or one domain's images, as a mean over examples and channels.

    q has the moments with which an example is normalized, and p the sample moments of all those images together.
    """
    # p is known only after the last batch. The KL is linear in six means, so each call records just those.
    seen: dict[tuple[str, int, int], list[tuple[int, Tensor]]] = defaultdict(list)
    layers = model.network.layers()

    def observe(context: Context, activations: Tensor, given: Moments) -> None:
        if context.role is not Role.SUPPORT:
            plain = batch_moments(activations)
            mean, var, true_mean, true_var = (values.cpu().double() for values in (*given, *plain))
            terms = (true_mean, true_var + true_mean.square(), mean, mean.square(), var, var.log())
            padded = (term[(None,) * (4 - term.ndim)] for term in terms)  # moments need only broadcast to 4-D
            means = torch.broadcast_tensors(*(term.mean((0, 2, 3)) for term in padded))
            seen[context.layer, context.visit, context.branch].append((len(activations), torch.stack(means)))

    with torch.no_grad(), torch.compiler.set_stance("force_eager"), model.network.observed(observe):
        for batch in batches:
            model.scores(move_data_to_device(batch, model.device))

    by_layer = defaultdict(list)
    for (name, _, _), calls in seen.items():
        pooled = torch.stack([count * means for count, means in calls]).sum(0) / sum(count for count, _ in calls)
        true_mean, true_square, mean, mean_square, var, log_var = pooled
        true_var = (true_square - true_mean.square()).clamp(min=0) + layers[name].eps
        squared_gap = mean_square - 2 * mean * true_mean + true_mean.square()
        kl = 0.5 * ((var + squared_gap) / true_var - 1 - log_var + true_var.log())
        by_layer[name].append(max(kl.mean().item(), 0.0))
    return {name: fmean(values) for name, values in by_layer.items()}
