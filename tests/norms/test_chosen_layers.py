"""The option `layers`, which gives a norm to some layers and leaves the others `frozen` or `metabn`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.norms import NORMS
from mnorm.testing import check_norm
from mnorm.testing.networks import TinyResNet, as_if_trained, images, run, with_domains

STAGE_1, STAGE_2 = ["layer1.0.bn1", "layer1.0.bn2"], ["layer2.0.bn1", "layer2.0.bn2"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (2, ["bn1", "layer1.0.bn1"]),
        (99, ["bn1", *STAGE_1, *STAGE_2]),
        ("bn1", ["bn1"]),
        ("layer2", STAGE_2),
        ("layer[12]", [*STAGE_1, *STAGE_2]),
        (["*.bn2", "bn1"], ["bn1", "layer1.0.bn2", "layer2.0.bn2"]),
    ],
)
def test_layers_are_chosen_by_number_name_or_pattern(layers, expected):
    network = mnorm.convert(TinyResNet(), "gn", layers=layers)
    assert [name for name, layer in network.layers().items() if isinstance(layer, NORMS["gn"])] == expected


@pytest.mark.parametrize("layers", [0, 1.5, True, [], [1, "bn1"], "layer", ["bn1", "conv1"]])
def test_a_choice_that_selects_nothing_is_refused(layers):
    with pytest.raises(mnorm.ConfigError, match="option layers"):
        mnorm.convert(TinyResNet(), "gn", layers=layers)


@pytest.mark.parametrize("name", NORMS)
def test_the_other_layers_are_metabn_beside_a_norm_that_uses_the_support_set_and_else_frozen(name):
    original, task = as_if_trained(TinyResNet(depth=1)).double(), (images(6), images(6))  # it never runs layer2
    control = "metabn" if name.startswith(("meta", "tasknorm", "rn")) and name != "metanorm_site" else "frozen"
    options = {"p": 0} if name in ("mixstyle", "dsu") else {}
    networks = mnorm.convert(original, with_domains(name, layers="layer2", **options)), mnorm.convert(original, control)
    for training in (True, False):
        assert_close(*(run(network.train(training), *task)[0] for network in networks))


@pytest.mark.parametrize("name", ["metanorm", "metanorm_gated"])
@pytest.mark.parametrize(("scope", "control"), [("support", "metabn"), ("example", "frozen")])
def test_metanorm_starts_as_the_other_layers_and_only_its_own_have_weights_and_a_kl(name, scope, control):
    original, support, queries = as_if_trained(TinyResNet()).double(), images(6), images(5)
    network = mnorm.convert(original, name, layers=2, scope=scope, hidden=4)
    assert_close(*(run(net, support, queries)[0] for net in (network, mnorm.convert(original, control))))

    task = network.support(support)
    assert {*task.layer_kl, *network.query(queries, task).layer_kl} == {"bn1", "layer1.0.bn1"}
    assert [len(list(layer.parameters())) > 2 for layer in network.layers().values()] == [True] * 2 + [False] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("metanorm_gated", {"scope": "example"}), ("tasknorm_i", {}), ("gn", {})]
)
def test_the_contract_holds(name, options):
    check_norm(name, layers=3, **options)


def test_from_scratch_the_other_layers_are_batch_norm():
    original, batch = nn.Sequential(nn.BatchNorm2d(3), nn.Tanh(), nn.BatchNorm2d(3)).double(), images(5)
    network = mnorm.convert(original, "cbn", layers=1)
    for training in (True, False):
        assert_close(network.train(training)(batch), original.train(training)(batch))
    assert torch.allclose(network[2].running_var, original[2].running_var)
