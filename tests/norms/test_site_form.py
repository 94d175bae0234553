"""`metanorm_site`: what the contract tests do not reach."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.testing.networks import as_if_trained, perturbed
from tests.norms import formulas


def layer():
    return mnorm.convert(as_if_trained(nn.BatchNorm2d(3)).double(), "metanorm_site", hidden=4).train()


def maps(count, mean=2.0, std=3.0):
    return mean + std * torch.randn(count, 3, 6, 6, dtype=torch.float64)


def test_it_tracks_the_mean_of_the_training_sites_and_the_variance_within_them():
    network, sites = layer(), torch.arange(8) // 4
    frozen = network.running_mean.clone(), network.running_var.clone()
    batches = [torch.cat([maps(4, mean=-5), maps(4, mean=9)]) for _ in range(12)]
    mean = var = 0
    for count, batch in enumerate(batches, 1):
        network.domains(batch, sites)
        network.query(maps(3), network.support(maps(3)))  # episodes change nothing
        momentum = max(1 / count, 0.1)
        mean += momentum * (batch.mean((0, 2, 3)) - mean)
        var += momentum * (sum(half.var((0, 2, 3), correction=0) for half in batch.chunk(2)) / 2 + network.eps - var)
    _, _, mean_s, sigma_s = formulas.site_moments(network, maps(1))
    assert_close((mean_s.flatten(), sigma_s.flatten() ** 2), (mean, var))
    assert_close((network.running_mean, network.running_var), frozen, rtol=0, atol=0)


@pytest.mark.parametrize(("count", "share"), [(1, 0.27), (4, 0.6), (400, 0.99)])
def test_untrained_it_undoes_more_of_a_shift_the_more_images_it_sees(count, share):
    network, source = layer(), maps(400)
    network.domains(source, torch.zeros(400))
    network.eval()
    site = source + 30
    frozen = formulas.normalize(network, torch.stack([source, site]), *formulas.running(network)).mean((1, 3, 4))
    adapted = network.query(site, network.support(site[:count])).features.mean((0, 2, 3))
    assert ((frozen[1] - adapted) / (frozen[1] - frozen[0])).tolist() == pytest.approx([share] * 3, abs=0.05)


def test_without_a_support_set_each_image_is_its_own():
    network, batch = perturbed(layer(), 0.1), maps(4)
    network.domains(maps(8, mean=1), torch.zeros(8))
    network.eval()
    assert_close(network(batch), torch.cat([formulas.site(network, own, own, False) for own in batch.split(1)]))


def test_the_kl_compares_the_layers_output_with_what_the_queries_own_moments_would_give():
    network, support, queries = perturbed(layer(), 0.1), maps(3, mean=5), maps(9, mean=4, std=1)
    network.domains(maps(8, mean=1), torch.zeros(8))
    mean, sigma, mean_s, sigma_s = formulas.site_moments(network, support)
    true_mean, true_var = formulas.moments(queries, formulas.BATCH)
    frozen_mean, frozen_var = formulas.running(network)

    def gaussian(mean, sigma):
        """The moments that the frozen layer and the map before it amount to."""
        ratio = sigma / sigma_s
        return torch.distributions.Normal(mean - (mean_s - frozen_mean) * ratio, (frozen_var + 1e-5).sqrt() * ratio)

    p = gaussian(true_mean, (true_var + 1e-5 + 0.01 * sigma_s**2).sqrt())
    expected = torch.distributions.kl_divergence(gaussian(mean, sigma), p).mean()
    assert_close(network.query(queries, network.support(support)).kl, expected)
