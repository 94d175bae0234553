"""Measurements of a trained model: whether it is transductive, and what its norm does in each layer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from data_modules.batches import ImageBatch
from data_modules.sampling.loading import EvaluationBatches
from mnorm.norms import Context, Moments, Role, batch_moments, norm_layers

if TYPE_CHECKING:
    from mnorm.algorithms.base import Algorithm

DEPENDENCE_TOLERANCE = 1e-4
PROBED = {"episode": 10, "image": 16}  # episodes, or batches of images


def dependence_on_others(logits_of: Callable[[Tensor], Tensor], images: Tensor) -> float:
    """The change in the first image's logits when all others become noise, relative to their size.

    The batch keeps its shape, so that the same kernels run and an inductive model gives exactly 0.
    """
    noise = torch.randint(256, images.shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    among_noise = images.clone()
    among_noise[1:] = (noise / 255 if images.is_floating_point() else noise)[1:].to(images)
    before, after = logits_of(images)[0], logits_of(among_noise)[0]
    return float((after - before).abs().max() / before.abs().max().clamp(min=1e-12))


def describe_layers(model: "Algorithm", batches: EvaluationBatches) -> dict[str, dict[str, float]]:
    """The `layers` entry of results.json, from batches spread evenly over a split. Call `model.eval()` first."""
    if not (layers := norm_layers(model.network)):
        return {}
    sets = defaultdict(list)
    for number in np.unique(np.linspace(0, len(batches) - 1, PROBED[model.unit]).round()):
        batch = batches[int(number)]
        sets[int(batch.domains[0]) if isinstance(batch, ImageBatch) else number].append(batch)
    distances = [moment_distances(model, of_set) for of_set in sets.values()]
    return {
        name: {"moment_kl": fmean(of_set[name] for of_set in distances), **layers[name].summary()}
        for name in distances[0]
    }


def moment_distances(model: "Algorithm", batches: Iterable[Any]) -> dict[str, float]:
    """KL(q‖p) by layer, over one episode's queries or one domain's images, as a mean over examples and channels.

    q has the moments with which an example is normalized, and p the sample moments of all those images together.
    """
    # p is known only after the last batch. The KL is linear in six means, so each call records just those.
    seen: dict[tuple[str, int, int], list[tuple[int, Tensor]]] = defaultdict(list)
    layers = norm_layers(model.network)

    def observe(context: Context, activations: Tensor, given: Moments) -> None:
        if context.role is not Role.SUPPORT:
            plain = batch_moments(activations)
            mean, var, true_mean, true_var = (values.cpu().double() for values in (*given, *plain))
            terms = (true_mean, true_var + true_mean.square(), mean, mean.square(), var, var.log())
            padded = (term[(None,) * (4 - term.ndim)] for term in terms)  # moments need only broadcast to 4-D
            means = torch.broadcast_tensors(*(term.mean((0, 2, 3)) for term in padded))
            seen[context.layer, context.visit, context.branch].append((len(activations), torch.stack(means)))

    slot = model.network.conversion.current
    slot.observer = observe
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for batch in batches:
                model.scores(move_data_to_device(batch, model.device))
    finally:
        slot.observer = None

    by_layer = defaultdict(list)
    for (name, _, _), calls in seen.items():
        images = sum(count for count, _ in calls)
        pooled = torch.stack([count * means for count, means in calls]).sum(0) / images
        true_mean, true_square, mean, mean_square, var, log_var = pooled
        true_var = (true_square - true_mean.square()).clamp(min=0) + layers[name].eps
        squared_gap = mean_square - 2 * mean * true_mean + true_mean.square()
        kl = 0.5 * ((var + squared_gap) / true_var - 1 - log_var + true_var.log())
        by_layer[name].append(max(kl.mean().item(), 0.0))
    return {name: fmean(values) for name, values in by_layer.items()}
