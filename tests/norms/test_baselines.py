"""MixStyle, DSU, InstCal and IABN: what the contract tests do not reach."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from scipy import stats
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.backbones.convnet import DESIGNS, ConvNet
from mnorm.backbones.film import FilmResNet
from mnorm.norms import NORMS, Moments
from mnorm.norms.styles import draw_beta
from mnorm.testing import RULES, check_norm
from mnorm.testing.networks import TinyResNet, as_if_trained, converted, images, isolated
from tests.norms.formulas import BATCH, FORMULAS, INSTANCE, sample_moments

STYLES = ["mixstyle", "dsu"]
ALL = [*STYLES, "instcal", "iabn"]


def mixstyle(a, p=1):
    """Like `dsu` below, it draws in the product's order, so that one seed gives both the same numbers."""
    is_chosen = torch.rand(()) < p
    share, partner = draw_beta(0.1, a.new_empty(len(a), 1, 1, 1)), torch.randperm(len(a))
    mean, var = sample_moments(a.detach(), INSTANCE)
    std = (var + 1e-6).sqrt()
    mixed = (share * std + (1 - share) * std[partner]) * (a - mean) / std + share * mean + (1 - share) * mean[partner]
    return mixed if is_chosen else a


def dsu(a, p=1):
    is_chosen = torch.rand(()) < p
    mean, var = sample_moments(a, INSTANCE)
    std = (var + 1e-6).sqrt()
    new_mean, new_std = (x + torch.randn_like(x) * (sample_moments(x, BATCH)[1] + 1e-6).sqrt() for x in (mean, std))
    return new_std * (a - mean) / std + new_mean if is_chosen else a


RESTYLE = {"mixstyle": mixstyle, "dsu": dsu}


def assert_same_with_gradients(product, formula, batch):
    outcomes, batch = [], batch.requires_grad_()
    for function in (product, formula):
        with isolated(1):
            output = function(batch)
        outcomes.append((output, torch.autograd.grad(output.sin().sum(), batch)))
    assert_close(*outcomes)


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(("count", "size"), [(6, (4, 3)), (1, (4, 3)), (6, (1, 1))])
def test_the_change_of_style_is_the_formula(name, count, size):
    layer = as_if_trained(nn.BatchNorm2d(3)).double().eval()
    network = mnorm.convert(layer, name, p=1).train()
    assert_same_with_gradients(network, lambda a: RESTYLE[name](layer(a)), images(count, size))


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(torchvision.models.resnet18, marks=pytest.mark.slow),
        pytest.param(lambda: timm.create_model("resnet26d"), marks=pytest.mark.slow),
        lambda: timm.create_model("test_resnet"),
    ],
)
def test_the_places_in_a_resnet(name, build):
    resnet = as_if_trained(build()).double().eval()
    network = mnorm.convert(nn.Sequential(nn.Identity(), resnet), name, p=0.8).train()

    def formula(maps):
        only_dsu = (lambda a: dsu(a, 0.8)) if name == "dsu" else (lambda a: a)
        maps = only_dsu(resnet.maxpool(resnet.bn1(only_dsu(resnet.conv1(maps))).relu()))
        for stage in (resnet.layer1, resnet.layer2, resnet.layer3):
            maps = RESTYLE[name](stage(maps), 0.8)
        return resnet.fc(only_dsu(resnet.layer4(maps)).mean((2, 3)))

    assert_same_with_gradients(network, formula, images(3, (40, 40)))


@pytest.mark.slow
@pytest.mark.parametrize("name", STYLES)
def test_the_resnet_of_cnaps_has_the_same_places(name):
    resnet = as_if_trained(timm.create_model("resnet18", num_classes=0)).double()
    networks = (mnorm.convert(backbone, name, p=1) for backbone in (FilmResNet(resnet), resnet))
    assert_same_with_gradients(*networks, images(3, (40, 40)))


@pytest.mark.parametrize("name", STYLES)
def test_the_places_in_another_network(name):
    convnet = as_if_trained(ConvNet(DESIGNS["conv4"], 3, 4, 16)).double().eval()

    def formula(maps):
        for number, block in enumerate(list(convnet)[:4], 1):
            maps = block.norm(block.conv(maps))
            maps = block.pool((RESTYLE[name](maps) if number <= 2 else maps).relu())
        return maps.flatten(1)

    assert_same_with_gradients(mnorm.convert(convnet, name, p=1, stages=2).train(), formula, images(4, (16, 16)))


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("base", ["frozen", "cbn"])
def test_at_test_and_in_a_batch_that_is_not_chosen_it_is_its_base(name, base):
    resnet, batch = as_if_trained(TinyResNet()), images(4, dtype=torch.float32)
    for training, p in ((True, 0), (False, 1)):
        networks = mnorm.convert(resnet, name, base=base, p=p), mnorm.convert(resnet, base)
        assert torch.equal(*(network.train(training)(batch) for network in networks))
        ours, of_base = (network.state_dict() for network in networks)
        assert_close({key: ours[key] for key in of_base}, of_base, rtol=0, atol=0)


def test_a_copy_changes_styles_in_its_own_mode():
    network, batch = converted("dsu", p=1), images(4)
    for other in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert torch.equal(other(batch), network(batch))
        assert not torch.allclose(other.train()(batch), network(batch))


@pytest.mark.parametrize("alpha", [0.1, 0.3, 1, 5])
def test_the_shares_are_beta_distributed(alpha):
    with isolated():
        shares = draw_beta(alpha, torch.empty(100_000))
    points = torch.tensor([1e-4, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1 - 1e-4])
    assert 0 <= shares.min() <= shares.max() <= 1
    below = (shares[:, None] < points).double().mean(0)
    assert below.tolist() == pytest.approx(stats.beta.cdf(points, alpha, alpha).tolist(), abs=0.006)


@pytest.mark.parametrize("name", ["instcal", "iabn"])
@pytest.mark.parametrize("base", ["frozen", "cbn"])
def test_gradients_are_the_formulas(name, base):
    network = converted(name, nn.BatchNorm2d(3), base=base).train()
    layer = network.backbone
    if name == "instcal":
        layer.var_share.data = torch.tensor([-0.2, 0.5, 1.3]).double()  # two are out of bounds
    assert_same_with_gradients(network, lambda a: FORMULAS[name](layer, None, a, True), 2 * images(5, (8, 8)))


@pytest.mark.parametrize("name", ALL)
def test_a_layer_from_scratch_trains_as_cbn_and_resumes_so(name):
    options, batch = {"p": 0} if name in STYLES else {}, images(4, dtype=torch.float32)
    fresh, trained = nn.BatchNorm2d(3, momentum=None), as_if_trained(nn.BatchNorm2d(3, momentum=None))
    trained.num_batches_tracked += 7
    for start, other, base in ((fresh, trained, "cbn"), (trained, fresh, "frozen")):
        network, expected = mnorm.convert(start, name, **options), mnorm.convert(start, name, base=base, **options)
        for step in range(1, 4):
            assert torch.equal(network(step * batch), expected(step * batch))
            state, network = network.state_dict(), mnorm.convert(other, name, **options)
            network.load_state_dict(state)
        assert_close(dict(network.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)
        assert torch.equal(network.running_var, start.running_var) == (base == "frozen")


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("base", ["frozen", "cbn"])
def test_the_contract_holds_over_both_bases_with_every_batch_changed(name, base):
    check_norm(name, base=base, **{"p": 1} if name in STYLES else {})


def test_a_gradient_that_is_stopped_without_saying_so_still_breaks_the_rule():
    class Detaching(NORMS["instcal"]):
        def moments(self, activations, context):
            mean, var = super().moments(activations, context)
            return Moments(mean + activations.detach().mean((2, 3), keepdim=True), var)

    with pytest.raises(AssertionError, match="finite differences give.*stop_gradient"):
        check_norm(Detaching, skip_rules=RULES.keys() - {"gradients"})


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("instcal", "base", "tbn"), ("dsu", "p", 2), ("dsu", "stages", 0), ("mixstyle", "alpha", 0), ("iabn", "k", -1)],
)
def test_a_bad_option_is_refused(name, option, value):
    with pytest.raises(mnorm.ConfigError, match=f"The norm option {option} "):
        mnorm.convert(nn.BatchNorm2d(3), name, **{option: value})
