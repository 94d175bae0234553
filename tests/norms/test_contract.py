"""What every registered norm must do."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.norms import NORMS
from mnorm.testing import check_norm
from mnorm.testing.networks import WIDTH, converted, images, run
from tests.norms.formulas import FORMULAS

pytestmark = pytest.mark.parametrize("name", NORMS)


def test_it_meets_the_contract(name):
    check_norm(NORMS[name], **{"hidden": 8} if name.startswith("metanorm") else {})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(1, 1), (5, 7), *(pytest.param(s, marks=pytest.mark.slow) for s in [(3, 2), (8, 8)])])
def test_every_layer_gives_the_formula(name, training, size):
    network = converted(name, size=size).train(training)
    for layer in network.layers().values():
        layer.num_batches_tracked += 12_000  # on BRN's ramp
    before = copy.deepcopy(network).layers()
    seen = {path: [] for path in before}
    for path, layer in network.layers().items():
        layer.register_forward_hook(lambda _, args, out, path=path: seen[path].append((args[0], out.clone())))

    run(network, images(4, size), images(7, size))

    for path, calls in seen.items():
        layer, queries, output = before[path], *calls[-1]
        if NORMS[name].needs_domains and not training:  # later layers get another input in each branch
            if path != "bn1":
                continue
            output = torch.stack([out for _, out in calls]).mean(0)
        if name == "brn" and training:  # the support's pass has moved the running statistics
            layer.track(calls[0][0])
        expected = FORMULAS[name](layer, calls[0][0], queries, training)
        assert_close(output, expected if layer.fused is None else layer.fused(expected), rtol=1e-7, atol=1e-7)


def test_a_failed_call_leaves_no_frame_behind(name):
    network = converted(name)
    untouched = copy.deepcopy(network)
    with network.layer2.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run(network, images(2), images(2))
    maps = images(2, channels=WIDTH)
    if NORMS[name].needs_support or NORMS[name].needs_domains:
        with pytest.raises(RuntimeError, match="outside a call"):
            network.bn1(maps)
    else:
        assert torch.equal(network.bn1(maps), untouched.bn1(maps))


def test_a_plain_call_works_or_asks_for_a_support_set(name):
    network = converted(name).eval()
    if NORMS[name].needs_support:
        with pytest.raises(mnorm.ConfigError, match=r"net\.support"):
            network(images(2))
    else:
        assert network(images(2)).shape == (2, WIDTH * 9)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
