import copy
import functools
import pickle
import subprocess
import sys

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.norms.metanorm import MetaNorm
from mnorm.testing.networks import as_if_trained, converted
from tests.norms.plugins import Branched

NETWORKS = {
    "torchvision resnet": torchvision.models.resnet18,
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(dropout=0),
    "timm resnet": lambda: timm.create_model("resnet10t"),
    "timm fused activations": lambda: timm.create_model("mobilenetv3_small_050"),
}


@pytest.mark.parametrize("network", NETWORKS)
def test_frozen_and_untrained_metanorm_give_the_originals_outputs(network):
    original, images = as_if_trained(NETWORKS[network]()).eval(), torch.randn(2, 3, 32, 32)
    state, expected = copy.deepcopy(original.state_dict()), original(images)
    for name in ("frozen", "metanorm", "metanorm_direct"):
        net = mnorm.convert(original, name, **{} if name == "frozen" else {"hidden": 4})
        assert not any(module.training for module in net.layers().values())
        for training in (False, True, True):
            assert_close(net.train(training).domains(images, torch.zeros(2)).features, expected, rtol=1e-4, atol=1e-4)
    assert_close(original.state_dict(), state)
    assert any(isinstance(module, nn.BatchNorm2d) for module in original.modules())


def test_device_dtype_and_frozen_weights_are_kept():
    network = mnorm.convert(nn.BatchNorm2d(4).double().requires_grad_(False), "metanorm")
    assert {parameter.dtype for parameter in network.parameters()} == {torch.float64}
    assert not network.weight.requires_grad
    on_meta = mnorm.convert(nn.BatchNorm2d(4, device="meta"), "tasknorm_i")
    assert {parameter.device.type for parameter in on_meta.parameters()} == {"meta"}


def test_a_layer_without_weights_or_statistics():
    original, batch = nn.BatchNorm2d(4, affine=False, track_running_stats=False), torch.randn(3, 4, 2, 2)
    network = mnorm.convert(original, "tbn")
    assert list(network.parameters()) == []
    assert_close(network(batch), original(batch))


def test_a_layer_that_runs_twice_keeps_moments_for_each_visit():
    shared, support = as_if_trained(nn.BatchNorm2d(4)), torch.randn(3, 4, 2, 2)
    original = nn.Sequential(shared, nn.Softplus(), shared)
    network = mnorm.convert(original, "metabn")
    assert network[0] is network[2]
    assert_close(network.query(support[:1], network.support(support)).features, original(support)[:1])


def test_two_tasks_can_be_open_at_once_and_copies_are_independent():
    network, (first, second, queries) = converted("tasknorm_i"), torch.randn(3, 4, 3, 3, 3).double()
    expected = network.query(queries, network.support(first)).features
    for net in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        task = net.support(first)
        net.support(second)
        assert torch.equal(net.query(queries, task).features, expected)


def test_a_norm_may_be_a_class_or_a_partial():
    network = mnorm.convert(nn.BatchNorm2d(4), functools.partial(MetaNorm, hidden=5), scope="example")
    assert (network.conversion.norm.name, network.scope, network.form.f_mu.second.in_features) == (
        "metanorm",
        "example",
        5,
    )


def test_a_subclass_that_passes_kwargs_on_takes_its_parents_options():
    class Scaled(MetaNorm):
        def __init__(self, batch_norm, gain=1.0, **kwargs):
            super().__init__(batch_norm, **kwargs)
            self.gain = gain

    class Renamed(Scaled):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    layer = mnorm.convert(nn.BatchNorm2d(4), Renamed, gain=2, hidden=5).backbone
    assert (layer.gain, layer.form.f_mu.second.in_features) == (2, 5)
    with pytest.raises(mnorm.ConfigError, match="options are: gain, scope, hidden, kl_target"):
        mnorm.convert(nn.BatchNorm2d(4), Renamed, kwargs=1)


class Doubling(nn.BatchNorm2d):
    def forward(self, batch):
        return 2 * super().forward(batch)


@pytest.mark.parametrize(
    ("backbone", "name", "options", "message"),
    [
        (nn.BatchNorm2d(4), "metanrom", {}, "Choose one of: none, cbn"),
        (nn.BatchNorm2d(4), "metanorm", {"hiden": 4}, "scope, hidden, kl_target"),
        (nn.BatchNorm2d(4), "metanorm", {"scope": "task"}, "support, example"),
        (nn.BatchNorm2d(4), "metanorm", {"gated": True}, "the norm metanorm_gated"),
        (nn.BatchNorm2d(4), "dsbn", {}, "number of source domains"),
        (nn.BatchNorm2d(4), "ibn_a", {}, "ResNet"),
        (nn.BatchNorm2d(4), nn.GroupNorm, {}, "subclass of mnorm.norms.Norm"),
        (nn.BatchNorm2d(4), Branched, {}, "number of source domains"),
        (nn.Linear(2, 2), "cbn", {}, "no batch norm"),
        (nn.Sequential(Doubling(4)), "cbn", {}, "own forward"),
    ],
)
def test_refusals(backbone, name, options, message):
    with pytest.raises(mnorm.ConfigError, match=message):
        mnorm.convert(backbone, name, **options)


@pytest.mark.slow
def test_the_library_loads_neither_lightning_nor_the_data_modules():
    code = "import sys, mnorm; mnorm.convert; print({'pytorch_lightning', 'data_modules', 'timm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
