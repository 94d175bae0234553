"""MetaNorm's scopes and its KL term, against torch.distributions and plain loops."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

import mnorm
from mnorm.norms.domains import Domains
from mnorm.testing.networks import as_if_trained, converted
from tests.gradients import assert_gradients_match
from tests.norms import formulas
from tests.norms.formulas import BATCH, moments

FORMS = {"metanorm": formulas.anchored, "metanorm_direct": formulas.direct, "metanorm_gated": formulas.gated}
every_form = pytest.mark.parametrize("name", FORMS)
IDS = torch.tensor([0, 1, 2, 0, 1, 2, 0, 1, 3])  # domain 3 has one example


def layer_alone(name, **options):
    return converted(name, nn.BatchNorm2d(4), size=(5, 5), hidden=8, **options).train()


def activations(count):
    return (torch.randn(count, 4, 5, 5) + torch.randn(count, 4, 1, 1)).double()


def computed(layer, x):
    mean, var = moments(x, BATCH)
    floor = 0.01 * formulas.running(layer)[1] if hasattr(layer.form, "gate") else 0
    return Normal(mean, (var + layer.eps + floor).sqrt())


def per_example(name, layer, batch):
    return [Normal(*FORMS[name](layer, one, formulas.running(layer))) for one in batch.split(1)]


def example_kl(name, layer, batch, ids, kl_target, meta_target=None, meta_target_batch=None):
    own, terms = per_example(name, layer, batch), []
    for i, domain in enumerate(ids.tolist()):
        rest = [j for j in range(len(ids)) if ids[j] == domain and j != i]
        if domain == meta_target or not rest:
            continue
        if kl_target == "inferred" and name == "metanorm_direct":  # Algorithm 2: the whole domain, as one set
            p = Normal(*formulas.direct(layer, batch[ids == domain]))
        elif kl_target == "inferred":
            var = sum(own[j].variance for j in rest) / len(rest)
            p = Normal(sum(own[j].mean for j in rest) / len(rest), var.sqrt())
        else:
            p = computed(layer, batch[rest] if kl_target == "computed" else meta_target_batch)
        terms.append(kl_divergence(own[i], p))
    return total(name, torch.stack(terms))


def total(name, kl):
    """Eq. 10 sums over examples, and factorized Gaussians over channels. The project's own forms take the mean."""
    return kl.sum() if name == "metanorm_direct" else kl.mean()


@every_form
@pytest.mark.parametrize("kl_target", ["inferred", "computed", "meta_target"])
def test_support_scope_kl_runs_from_the_support_to_the_queries(name, kl_target):
    network, support, queries = layer_alone(name, kl_target=kl_target), activations(3), activations(6)
    layer, task = network.backbone, network.support(support)
    q = Normal(*FORMS[name](layer, support, moments(support, BATCH)))
    inferred = Normal(*FORMS[name](layer, queries, moments(queries, BATCH)))
    p = inferred if kl_target == "inferred" else computed(layer, queries)

    kl = network.query(queries.requires_grad_(), task).kl
    assert task.kl == 0
    assert_close(kl, total(name, kl_divergence(q, p)))
    assert (torch.autograd.grad(kl, queries, allow_unused=True)[0] is not None) == (kl_target == "inferred")


@every_form
@pytest.mark.parametrize("kl_target", ["inferred", "computed", "meta_target"])
def test_domains_normalize_each_example_alone_and_spare_the_meta_target(name, kl_target):
    network, batch = layer_alone(name, kl_target=kl_target), activations(len(IDS))
    layer, output = network.backbone, network.domains(batch, IDS, meta_target=1)
    own = per_example(name, layer, batch)
    standardized = torch.cat([(one - q.mean) / q.stddev for one, q in zip(batch.split(1), own, strict=True)])
    assert_close(output.features, formulas.affine(layer, standardized))
    assert_close(network.eval()(batch), output.features)
    assert_close(output.kl, example_kl(name, layer, batch, IDS, kl_target, 1, batch[IDS == 1]))


@every_form
@pytest.mark.parametrize("kl_target", ["inferred", "computed", "meta_target"])
def test_example_scope_in_an_episode(name, kl_target):
    network = layer_alone(name, scope="example", kl_target=kl_target)
    support, ids, queries = activations(6), IDS[:6], activations(4)
    task = network.support(support, ids)
    output = network.query(queries, task)
    assert_close(output.features, network.eval()(queries))
    assert_close(task.kl + output.kl, example_kl(name, network.backbone, support, ids, kl_target, None, queries))


@pytest.mark.parametrize("ids", [None, IDS[:6]], ids=["Algorithm 1", "Algorithm 3"])
def test_the_papers_algorithms_for_tasks_through_two_layers(ids):
    original = nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4))
    network = converted("metanorm_direct", original, size=(5, 5), hidden=8).train()
    support, queries = activations(6)[:, :3], activations(5)[:, :3]
    a_s, a_q, kl = support, queries, 0
    for layer in network:
        if isinstance(layer, nn.Conv2d):
            a_s, a_q = layer(a_s), layer(a_q)
            continue
        (mu_s, sigma_s), (mu_q, sigma_q) = formulas.direct(layer, a_s), formulas.direct(layer, a_q)
        kl += kl_divergence(Normal(mu_s, sigma_s), Normal(mu_q, sigma_q)).sum()
        a_s, a_q = (formulas.affine(layer, (a - mu_s) / sigma_s) for a in (a_s, a_q))
    task = network.support(support, ids)
    output = network.query(queries, task)
    assert_close((task.features, output.features, task.kl + output.kl), (a_s, a_q, kl))
    assert_close(network.eval().query(queries[:1], network.support(support, ids)).features, a_q[:1])


def test_the_papers_form_keeps_a_deep_pretrained_network_bounded_at_the_main_rate():
    def batch():
        return 2 * torch.rand(12, 1, 1, 1) * torch.randn(12, 3, 24, 24) + torch.randn(12, 3, 1, 1)

    blocks = [nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU()) for _ in range(8)]
    original = nn.Sequential(*blocks[:-1], blocks[-1][:2])
    for _ in range(30):
        original(batch())
    network = mnorm.convert(original, "metanorm_direct")
    start = network.eval()(batch()).abs().max()
    optimizer = torch.optim.Adam(network.train().parameters(), 1e-3)
    for _ in range(30):
        output = network.domains(images := batch(), torch.arange(12) % 3)
        assert output.features.abs().max() < 10 * start
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(output.features.mean((2, 3)), images.mean((2, 3)).argmax(1))
        (loss + 1e-3 * output.kl).backward()
        optimizer.step()


def test_a_lone_source_gets_the_kl_even_as_meta_target():
    network, batch, ids = layer_alone("metanorm"), activations(4), torch.zeros(4, dtype=torch.long)
    assert_close(network.domains(batch, ids, 0).kl, example_kl("metanorm", network.backbone, batch, ids, "inferred"))


@pytest.mark.parametrize("autocast", [False, True])
def test_one_huge_variance_leaves_the_mean_of_the_rest_exact(autocast):
    variances = torch.tensor([1e13, 7.0, 130.3, 5.0, 150.1, 9.0]).view(-1, 1, 1, 1)
    with torch.autocast("cpu", enabled=autocast):
        rest = Domains(torch.tensor([0, 1, 0, 1, 0, 2]), count=3).mean_of_rest(variances)
    assert_close(rest.flatten(), torch.tensor([140.2, 5.0, 5e12, 7.0, 5e12, 9.0]))


def test_the_kl_is_never_left_out_in_silence():
    network, batch = layer_alone("metanorm"), activations(3)
    for options in ({}, {"domain_count": 5}):
        with pytest.raises(mnorm.ConfigError, match="with_kl=False"):
            network.domains(batch, torch.arange(3), **options)
    with pytest.warns(UserWarning, match=r"no KL.*net\.domains"):
        network(batch)
    with warnings.catch_warnings(action="error"):
        assert network.domains(batch, torch.arange(3), with_kl=False).kl == 0
        with torch.no_grad():
            network(batch)
        network.eval()(batch)


@pytest.mark.parametrize("name", ["metanorm", "metanorm_direct"])  # the gated form stops a gradient on purpose
def test_the_domain_kl_has_the_gradient_of_finite_differences(name):
    network, batch = layer_alone(name), activations(len(IDS)).requires_grad_()
    tensors = {"batch": batch, **{k: p for k, p in network.named_parameters() if k.endswith("first.weight")}}
    assert_gradients_match(lambda: network.domains(batch, IDS, 1).kl, tensors, tolerance=1e-4)


def test_the_kl_is_the_sum_of_its_layers_and_is_skipped_when_not_wanted():
    network, support, queries = converted("metanorm").train(), *torch.randn(2, 4, 3, 3, 3).double()
    output = network.query(queries, network.support(support))
    assert list(output.layer_kl) == list(network.layers())
    assert_close(output.kl, torch.stack(list(output.layer_kl.values())).sum())
    assert network.query(queries, network.support(support), with_kl=False).layer_kl == {}
    assert network.eval().query(queries, network.support(support)).layer_kl == {}


def test_a_new_layer_is_metabn_and_its_domain_kl_starts_at_zero():
    original, support, queries = as_if_trained(nn.BatchNorm2d(4)).double(), activations(3), activations(len(IDS))
    metanorm, metabn = mnorm.convert(original, "metanorm"), mnorm.convert(original, "metabn")
    assert_close(*(net.query(queries, net.support(support)).features for net in (metanorm, metabn)))
    assert metanorm.domains(queries, IDS).kl.abs() < 1e-12


def test_stored_moments_stay_frozen_unless_they_never_saw_data():
    pretrained, scratch = (
        mnorm.convert(layer, "metanorm", hidden=2) for layer in (as_if_trained(nn.BatchNorm2d(4)), nn.BatchNorm2d(4))
    )
    stored = pretrained.backbone.running_mean.clone()
    reloaded = copy.deepcopy(scratch)
    reloaded.load_state_dict(pretrained.state_dict())
    for _ in range(60):
        for network in (pretrained, reloaded, scratch):
            network.domains(5 + 2 * torch.randn(64, 4, 5, 5), torch.zeros(64))
    assert torch.equal(pretrained.backbone.running_mean, stored)
    assert torch.equal(reloaded.backbone.running_mean, stored)
    assert_close(scratch.backbone.running_mean, torch.full((4,), 5.0), rtol=0.02, atol=0)
    assert_close(scratch.backbone.running_var, torch.full((4,), 4.0), rtol=0.05, atol=0)


def test_only_the_direct_form_is_tied_to_one_size():
    other_size = torch.randn(2, 4, 9, 6).double()
    assert layer_alone("metanorm").eval()(other_size).shape == other_size.shape
    with pytest.raises(mnorm.ConfigError, match="tied to the image size"):
        layer_alone("metanorm_direct").eval()(other_size)


def test_open_gates_give_instance_norm_apart_from_the_floor():
    original, batch = as_if_trained(nn.BatchNorm2d(4)).double().eval(), activations(3)
    network = mnorm.convert(original, "metanorm_gated")
    nn.init.constant_(network.form.gate, 0.1)
    mean, var = moments(batch, formulas.INSTANCE)
    floor = 0.01 * (formulas.running(original)[1] + original.eps)
    assert_close(network(batch), formulas.affine(original, (batch - mean) / (var + floor).sqrt()))


def test_gated_activations_far_from_the_stored_moments_stay_finite():
    assert layer_alone("metanorm_gated").float().eval()(1e4 * activations(3).float()).isfinite().all()


@every_form
def test_pretrained_running_moments_stay(name):
    network = layer_alone(name)
    before = copy.deepcopy(network.state_dict())
    network.query(activations(5), network.support(activations(3)))
    network.domains(activations(len(IDS)), IDS)
    assert_close(network.state_dict(), before)
