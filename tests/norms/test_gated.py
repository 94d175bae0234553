"""MetaNorm's options `gated` and `layers`, against formulas written out channel by channel."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import mnorm
from mnorm.testing import check_norm
from mnorm.testing.networks import TinyResNet, as_if_trained, converted, images, run
from tests.norms import formulas
from tests.norms.formulas import BATCH, moments

IDS = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1, 2])


def layer_alone(**options):
    return converted("metanorm", nn.BatchNorm2d(4), gated=True, hidden=8, **options).train()


def activations(count):
    return images(count, (5, 5), channels=4)


def inferred(layer, sample, anchor):
    """The Gaussian that the layer infers from a sample of images."""
    f, stored_var = layer.hypernetwork, layer.running_var + layer.eps
    mean, var = (values.flatten() for values in moments(sample, BATCH))
    u = torch.cat([(mean - layer.running_mean) / stored_var.sqrt(), (var / stored_var + 0.01).sqrt().log()])
    hidden = f.first.weight @ u + f.first.bias
    output = 10 * f.gate * u + f.last.weight @ torch.where(hidden > 0, hidden, hidden.exp() - 1) + f.last.bias
    sigma = (anchor[1] + layer.eps).sqrt()
    return Normal(anchor[0] + sigma * formulas.column(output[:4]), sigma * formulas.column(output[4:]).exp())


def true_moments(layer, sample):
    mean, var = moments(sample, BATCH)
    return Normal(mean, (var + layer.eps + 0.01 * formulas.running(layer)[1]).sqrt())


@pytest.mark.parametrize("options", [{"gated": True, "layers": 3}, {"gated": True, "scope": "example"}, {"layers": 1}])
def test_it_meets_the_contract(options):
    check_norm("metanorm", hidden=8, **options)


def test_each_example_is_normalized_alone_and_pulled_toward_the_rest_of_its_domain():
    network, batch = layer_alone(kl_target="computed"), activations(len(IDS))
    layer, output = network.backbone, network.domains(batch, IDS, meta_target=1)
    own = [inferred(layer, one, formulas.running(layer)) for one in batch.split(1)]
    standardized = torch.cat([(one - q.mean) / q.stddev for one, q in zip(batch.split(1), own, strict=True)])
    assert_close(output.features, formulas.affine(layer, standardized))
    terms = [
        kl_divergence(own[i], true_moments(layer, batch[(domain == IDS) & (torch.arange(len(IDS)) != i)])).mean()
        for i, domain in enumerate(IDS)
        if domain != 1
    ]
    assert_close(output.kl, torch.stack(terms).mean())


@pytest.mark.parametrize("kl_target", ["inferred", "computed"])
def test_the_support_sets_moments_normalize_the_queries(kl_target):
    network, support, queries = layer_alone(kl_target=kl_target), activations(3), activations(6)
    layer, output = network.backbone, network.query(queries, network.support(support))
    q = inferred(layer, support, moments(support, BATCH))
    p = inferred(layer, queries, moments(queries, BATCH)) if kl_target == "inferred" else true_moments(layer, queries)
    assert_close(output.features, formulas.affine(layer, (queries - q.mean) / q.stddev))
    assert_close(output.kl, kl_divergence(q, p).mean())


def test_open_gates_give_instance_norm_apart_from_the_floor():
    original, batch = as_if_trained(nn.BatchNorm2d(4)).double(), activations(3)
    network = mnorm.convert(original, "metanorm", gated=True)
    nn.init.constant_(network.backbone.hypernetwork.gate, 0.1)
    mean, var = moments(batch, formulas.INSTANCE)
    floor = 0.01 * (formulas.running(original)[1] + original.eps)
    assert_close(network(batch), formulas.affine(original, (batch - mean) / (var + floor).sqrt()))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("scope", "control"), [("support", "metabn"), ("example", "frozen")])
def test_it_starts_as_its_control_and_the_later_layers_stay_so(gated, scope, control):
    original, support, queries = as_if_trained(TinyResNet()).double(), images(6), images(5)
    network = mnorm.convert(original, "metanorm", gated=gated, layers=2, scope=scope, hidden=4).train()
    expected = run(mnorm.convert(original, control).train(), support, queries)[0]
    assert_close(run(network, support, queries)[0], expected)

    task = network.support(support)
    assert {*task.layer_kl, *network.query(queries, task).layer_kl} == {"bn1", "layer1.0.bn1"}
    counts = [len(list(layer.parameters())) for layer in network.layers().values()]
    assert min(counts[:2]) > 2
    assert counts[2:] == [2, 2, 2]  # γ and β alone, so DDP meets no unused weight


def test_from_scratch_the_support_sets_update_the_running_moments_as_in_torch():
    reference = nn.BatchNorm2d(4).double()
    network = mnorm.convert(reference, "metanorm", gated=True)
    for _ in range(3):
        support = activations(3)
        network.query(activations(5), network.support(support))
        reference(support)
    assert_close(formulas.running(network.backbone), formulas.running(reference))
    before = copy.deepcopy(network.eval().state_dict())
    network.support(activations(3))
    assert_close(network.state_dict(), before)


def test_pretrained_running_moments_stay():
    network = layer_alone()
    before = copy.deepcopy(network.state_dict())
    network.query(activations(5), network.support(activations(3)))
    network.domains(activations(len(IDS)), IDS)
    assert_close(network.state_dict(), before)


def test_activations_far_from_the_stored_moments_stay_finite():
    network = layer_alone().float()
    assert network(1e4 * activations(3).float()).isfinite().all()


@pytest.mark.parametrize("options", [{"layers": 0}, {"layers": 1.5}, {"gated": "no"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(mnorm.ConfigError, match=next(iter(options))):
        mnorm.convert(nn.BatchNorm2d(4), "metanorm", **options)
