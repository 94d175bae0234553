import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import mnorm
from mnorm.testing.networks import as_if_trained
from tests.norms.formulas import renorm


@pytest.mark.parametrize("momentum", [0.1, None])
def test_cbn_is_torchs_layer_with_its_running_statistics(momentum):
    original = as_if_trained(nn.BatchNorm2d(4, eps=1e-3, momentum=momentum)).double()
    network = mnorm.convert(original, "cbn")
    for training in (True, True, True, False):
        batch = 2 * torch.randn(5, 4, 3, 3).double() + 1
        assert_close(network.train(training)(batch), original.train(training)(batch))
    assert_close(network.state_dict(), original.state_dict(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "layer"),
    [
        ("tbn", {}, lambda a, w, b: functional.batch_norm(a, None, None, w, b, training=True)),
        ("in", {}, lambda a, w, b: functional.instance_norm(a, weight=w, bias=b)),
        ("ln", {}, lambda a, w, b: functional.group_norm(a, 1, w, b)),
        ("gn", {"groups": 3}, lambda a, w, b: functional.group_norm(a, 3, w, b)),
        ("gn", {}, lambda a, w, b: functional.group_norm(a, 4, w, b)),  # gcd(8, 12)
    ],
)
def test_stateless_norms_are_torchs_layers(name, options, layer):
    original, batch = as_if_trained(nn.BatchNorm2d(12)).double(), torch.randn(5, 12, 3, 4).double()
    network = mnorm.convert(original, name, **options).eval()
    assert_close(network(batch), layer(batch, original.weight, original.bias))


def test_dsbn_is_one_torch_layer_for_each_domain_present():
    original = as_if_trained(nn.BatchNorm2d(4)).double()
    network, layers = mnorm.convert(original, "dsbn", domains=3), [copy.deepcopy(original) for _ in range(3)]
    batch, ids = torch.randn(7, 4, 3, 3).double(), torch.tensor([2, 0, 0, 2, 2, 0, 2])
    output = network.domains(batch, ids).features
    for domain in (0, 2):
        assert_close(output[ids == domain], layers[domain](batch[ids == domain]))
    for key in ("running_mean", "running_var", "num_batches_tracked"):
        assert_close(getattr(network.backbone, key), torch.stack([getattr(layer, key) for layer in layers]))


def test_brn_passes_no_gradient_through_its_corrections():
    network = mnorm.convert(as_if_trained(nn.BatchNorm2d(4)).double(), "brn", ramp=0)
    layer = copy.deepcopy(network)
    layer.num_batches_tracked += 40_000
    batch, weights = (2 * torch.randn(5, 4, 3, 3).double() + 1).requires_grad_(), torch.randn(5, 4, 3, 3)
    outputs = network(batch), renorm(layer, None, batch, training=True)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad((output * weights).sum(), batch) for output in outputs))
