"""Each fast path against its plain function in float64: values, gradients and second derivatives."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool2d
from torch.testing import assert_close

from mnorm.norms import NORMS, joint_calls, kernels, operations
from mnorm.norms.context import Context
from mnorm.testing.networks import DOMAINS, converted
from tests.gradients import assert_same_to_second_order


def maps(*shape):
    return (torch.randn(shape, dtype=torch.float64) + 1).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dims", [(0, 2, 3), (2, 3), (1, 2, 3), (0,)])
def test_mean_and_var(dims):
    def by_torch(values):
        return values.mean(dims, keepdim=True), values.var(dims, keepdim=True, correction=0)

    fast, plain, values = operations.mean_and_var, operations.mean_and_var.__wrapped__, maps(3, 4, 5, 2)
    assert_same_to_second_order(lambda values: fast(values, dims), lambda values: plain(values, dims), values)
    assert_close(plain(values, dims), by_torch(values))


@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (3, 4, 1, 1), (1, 4, 5, 2)])
def test_squared_distance(shape):
    fast, plain = operations.squared_distance, operations.squared_distance.__wrapped__
    assert_same_to_second_order(lambda *x: [fast(*x)], lambda *x: [plain(*x)], maps(3, 4, 5, 2), maps(*shape))


def test_the_moments_of_a_large_batch():
    fast, plain, values = operations.mean_and_var, operations.mean_and_var.__wrapped__, maps(9, 16, 40, 50)
    assert values.numel() > kernels.LARGE_MAP
    assert_same_to_second_order(lambda x: fast(x, (0, 2, 3)), lambda x: plain(x, (0, 2, 3)), values)
    far = (values + 100).float()
    assert_close(fast(far, (0, 2, 3)), plain(far.double(), (0, 2, 3)), rtol=1e-5, atol=0, check_dtype=False)


@pytest.mark.parametrize("has_weight", [True, False])
def test_normalizing_with_constant_moments(has_weight):
    mean, var = maps(1, 4, 1, 1), maps(1, 4, 1, 1).exp()

    def using(normalize):
        return lambda values, bias, weight=None: [normalize(values, mean, var, weight, bias, None)]

    inputs = [maps(3, 4, 5, 6), maps(1, 4, 1, 1), maps(1, 4, 1, 1)][: 2 + has_weight]
    assert (using(kernels.normalize)(*inputs)[0] is not None) == has_weight
    assert_same_to_second_order(using(operations.normalize), using(operations.normalize.__wrapped__), *inputs)


@pytest.mark.parametrize("shape", [(1, 4, 1, 1), (3, 4, 1, 1), (1, 4, 5, 6), (1, 1, 1, 1)])
@pytest.mark.parametrize("signs", ["positive", "mixed"])
def test_affine_and_pool(shape, signs):
    def pool(values):
        return max_pool2d(values, 2)

    scale = maps(*shape).abs()
    scale[:, 0] *= 1 if signs == "positive" else -1
    inputs = maps(3, 4, 5, 6), scale, maps(*shape)
    assert_same_to_second_order(
        lambda *inputs: [operations.affine_and_pool(*inputs, pool)],
        lambda values, scale, shift: [pool(values * scale + shift)],
        *inputs,
    )
    assert_close(operations.affine_and_pool.__wrapped__(*inputs, pool), pool(inputs[0] * scale + inputs[2]))


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 4), (7, 7), (10, 21), (28, 5)])
def test_cell_means(size):
    centre, fast, plain = maps(1, 3, 1, 1), operations.cell_means, operations.cell_means.__wrapped__
    assert_same_to_second_order(lambda x: fast(x, centre), lambda x: plain(x, centre), maps(2, 3, *size))


def test_elu():
    elu = operations.elu.__wrapped__
    assert_same_to_second_order(lambda x: [operations.elu(x)], lambda x: [elu(x)], 5 * maps(2, 3, 4, 5))
    halves = torch.cat([-torch.logspace(-3, 1, 50), torch.rand(5)]).bfloat16()
    assert_close(operations.elu(halves), elu(halves.double()).bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("name", ["tbn", "tasknorm_i", "metanorm"])
def test_torch_func_gives_the_gradients_of_a_loop_over_tasks(name):
    network, tasks = converted(name, size=(5, 5)).train(), torch.randn(2, 4, 3, 5, 5, dtype=torch.float64)

    def loss(images):
        query = network.query(images[2:], network.support(images[:2]))
        return query.features.square().mean() + query.kl

    looped = [torch.autograd.grad(loss(images), images)[0] for images in tasks.clone().requires_grad_()]
    assert_close(torch.func.vmap(torch.func.grad(loss))(tasks), torch.stack(looped))


def loss_and_gradients(network, outputs):
    loss = sum(output.kl + (0 if output.features is None else output.features.sin().sum()) for output in outputs)
    layer_kl = [output.layer_kl for output in outputs]
    return loss, layer_kl, torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)


def of_two_widths():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3), nn.BatchNorm2d(2))


@pytest.mark.parametrize("kl_target", ["inferred", "computed", "meta_target"])
@pytest.mark.parametrize("name", ["metanorm", "metanorm_gated", "metanorm_site"])
def test_the_kl_of_all_layers_at_once_is_each_layers_own(name, kl_target, monkeypatch):
    network = converted(name, of_two_widths(), (5, 5), kl_target=kl_target).train()
    one_by_one, images, ids = copy.deepcopy(network), maps(7, 3, 5, 5), torch.arange(7) % DOMAINS
    jointly = loss_and_gradients(network, [network.domains(images, ids, meta_target=1)])
    monkeypatch.setattr(
        Context, "add_kl_jointly", lambda self, kl, terms, group: self.add_kl(*kl([terms], self.domains))
    )
    assert_close(jointly, loss_and_gradients(one_by_one, [one_by_one.domains(images, ids, meta_target=1)]))
    assert [kl > 0 for kl in jointly[1][0].values()] == [True, True]


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("name", ["metabn", "rn", "tasknorm_i", "tasknorm_l", *(n for n in NORMS if "metanorm" in n)])
def test_joint_calls_are_the_separate_ones(name, layers):
    network = converted(name, of_two_widths(), (5, 5), layers=layers).train()
    support_sets, query_sets = maps(6, 3, 5, 5).split([2, 4]), maps(5, 3, 5, 5).split([3, 2])
    separate = [network.support(images)._replace(features=None) for images in support_sets]
    separate += list(map(network.query, query_sets, separate))
    joint = joint_calls.supports(network, support_sets, with_kl=True)
    joint += joint_calls.queries(network, query_sets, joint, with_kl=True)
    assert_close(loss_and_gradients(network, joint), loss_and_gradients(network, separate))


def test_a_joint_support_call_ends_at_the_last_layer_that_adapts():
    network = converted("metanorm_site", of_two_widths(), (5, 5), layers=1)
    network[2].register_forward_hook(lambda *_: pytest.fail("The pass went on."))
    sites = joint_calls.supports(network, maps(4, 3, 5, 5).split(2), with_kl=False)
    assert [list(site.moments) for site in sites] == [["1"], ["1"]]
    assert network.conversion.current.call is None


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_every_norm_compiles_to_one_graph_and_gives_the_same(name):
    torch.compiler.reset()
    support, queries, outcomes = maps(4, 3, 5, 5), maps(6, 3, 5, 5).requires_grad_(), []
    for compiled in (False, True):
        torch.manual_seed(0)
        backbone = None if name in ("ibn_a", "ibn_b", "mixstyle", "dsu") else torch.nn.BatchNorm2d(3)
        options = {"brn": {"ramp": 0}, "mixstyle": {"p": 1}, "dsu": {"p": 1}}.get(name, {})
        network = converted(name, backbone, (5, 5), **options).train()
        if name == "metanorm":  # like brn and tasknorm_r, it then reads running statistics and moves them
            network.load_state_dict({"from_scratch": torch.tensor(1.0)}, strict=False)
        if compiled:
            network.compile(fullgraph=True, backend="eager" if name.startswith("ibn") else "aot_eager")
        if NORMS[name].needs_support:
            outputs = [network.query(queries, network.support(support))]
        else:
            outputs = [network.domains(queries, torch.arange(6) % DOMAINS, meta_target=0)]
        if name.startswith("metanorm"):
            outputs.append(network.query(queries, network.support(support)))
        loss = sum(output.features.sin().sum() + output.kl for output in outputs)
        gradients = torch.autograd.grad(loss, [queries, *network.parameters()], materialize_grads=True)
        outcomes.append((loss, gradients, network.state_dict()))
    assert_close(*outcomes)
