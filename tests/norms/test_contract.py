"""What every registered norm must do."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mnorm
from mnorm.norms import NORMS
from tests.gradients import assert_gradients_match, keeping_buffers
from tests.norms.formulas import FORMULAS
from tests.norms.networks import TinyResNet, converted, options_for, run

pytestmark = pytest.mark.parametrize("name", NORMS)


def images(count, size=(3, 3), dtype=torch.float64):
    return (torch.randn(count, 3, *size) + torch.randn(count, 3, 1, 1)).to(dtype)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("size", [(1, 1), (3, 2), (8, 8), (5, 7)])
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


def test_gradients_match_finite_differences_and_reach_every_parameter(name):
    network = converted(name, TinyResNet(width=16)).train()
    support, queries, weights = images(4), images(6).requires_grad_(), torch.randn(6, 16 * 9)

    def loss():
        features, kl = run(network, support, queries)
        return (features * weights).mean() + kl

    assert_gradients_match(keeping_buffers(network, loss), {"queries": queries, **dict(network.named_parameters())})


def test_a_query_depends_on_the_others_only_if_the_norm_says_so(name):
    network, support, queries = converted(name).eval(), images(4), images(6)
    together = run(network, support, queries)[0][:1]
    alone = run(network, support, queries[:1])[0]
    among_noise = run(network, support, torch.cat([queries[:1], 10 * images(3)]))[0][:1]
    for other in (alone, among_noise):
        assert torch.allclose(together, other, rtol=1e-9, atol=1e-9) != NORMS[name].transductive


def test_evaluation_leaves_no_trace(name):
    network, first, second = converted(name).eval(), (images(4), images(6)), (images(2), images(3))
    state, fresh = copy.deepcopy(network.state_dict()), run(copy.deepcopy(network), *second)[0]
    run(network, *first)
    assert torch.equal(run(network, *second)[0], fresh)
    assert_close(network.state_dict(), state, rtol=0, atol=0)


def test_an_exception_leaves_no_trace(name):
    network, task = converted(name).eval(), (images(4), images(6))
    expected = run(network, *task)[0]
    hook = network.backbone.layer3.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(network, images(2), images(2))
    hook.remove()
    with pytest.raises(RuntimeError, match="outside a call"):
        network.backbone(task[0])
    assert torch.equal(run(network, *task)[0], expected)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize(("count", "size", "constant"), [(1, 3, False), (3, 3, True), (1, 1, False), (1, 1, True)])
def test_stays_finite_with_next_to_no_data(name, precision, count, size, constant):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    backbone = TinyResNet()
    for stage in (backbone.layer2, backbone.layer3, backbone.layer4):
        stage.forward = lambda maps: maps  # a zero variance multiplies gradients by 1/√ε in each layer
    network = converted(name, backbone, (size, size), dtype).train()
    batch = images(count, (size, size), dtype)
    batch = (torch.ones_like(batch) if constant else batch).requires_grad_()

    with torch.autocast("cpu", enabled=precision == "autocast"):
        features, kl = run(network, batch, batch)
    (gradient,) = torch.autograd.grad(features.float().square().mean() + kl, batch, create_graph=True)
    gradient.float().sum().backward()

    assert features.dtype == (torch.float32 if precision == "float32" else torch.bfloat16)
    second = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    assert all(value.isfinite().all() for value in [features, kl, gradient, *second, *network.buffers()])


def test_a_saved_state_gives_the_same_network(name):
    network, task = converted(name).eval(), (images(4), images(6))
    fresh = mnorm.convert(TinyResNet().double(), name, **options_for(name)).eval()
    fresh.load_state_dict(network.state_dict())
    assert torch.equal(run(fresh, *task)[0], run(network, *task)[0])


def test_a_plain_call_works_or_asks_for_a_support_set(name):
    network = converted(name).eval()
    if NORMS[name].needs_support:
        with pytest.raises(mnorm.ConfigError, match=r"net\.support"):
            network(images(2))
    else:
        assert network(images(2)).shape == (2, 16 * 9)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
