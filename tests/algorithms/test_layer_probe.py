"""The distance of a norm's moments from the true ones, against torch's own KL on the first layer's input."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from mnorm.algorithms.measurements import moment_distances
from tests.algorithms.tasks import batch_for, episode, model_for


def first_layer(model):
    """Its name, itself, and the function from images to its input."""
    name, layer = next(iter(model.network.layers().items()))
    convolution = next(module for module in model.network.modules() if isinstance(module, torch.nn.Conv2d))
    return name, layer, lambda images: convolution(model.standardize(images))


def gaussian(activations, dims=(0, 2, 3)):
    return Normal(activations.mean(dims, keepdim=True), (activations.var(dims, False, keepdim=True) + 1e-5).sqrt())


@pytest.mark.parametrize("mode", ["all", "example"])
@pytest.mark.parametrize("norm", ["metabn", "in"])
def test_on_an_episode(norm, mode):
    model, task = model_for("protonet", norm, query_mode=mode).eval(), episode()
    name, _, inputs = first_layer(model)
    queries = inputs(task.query_images)
    given = gaussian(inputs(task.support_images)) if norm == "metabn" else gaussian(queries, (2, 3))
    expected = kl_divergence(given, gaussian(queries)).mean().item()
    assert moment_distances(model, [[task]])[name] == pytest.approx(expected, rel=1e-6)


def test_a_domain_is_pooled_over_its_batches():
    model = model_for("domain_generalization", "frozen").eval()
    batches = [batch_for(model), batch_for(model)]
    batches[1].images.mul_(0.3)
    name, layer, inputs = first_layer(model)
    stored = Normal(layer.running_mean.view(1, -1, 1, 1), (layer.running_var.view(1, -1, 1, 1) + 1e-5).sqrt())
    expected = kl_divergence(stored, gaussian(inputs(torch.cat([batch.images for batch in batches])))).mean().item()
    assert moment_distances(model, batches)[name] == pytest.approx(expected, rel=1e-6)


def test_transductive_batch_norm_has_the_true_moments_in_every_layer():
    distances = moment_distances(model_for("protonet", "tbn").eval(), [[episode()]])
    assert list(distances.values()) == pytest.approx([0] * 4, abs=1e-9)
