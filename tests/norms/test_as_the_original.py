"""A converted network in code that was written for the original."""

import copy
import inspect
import io
import pickle

import pytest
import timm
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

import mnorm
from mnorm.norms import NORMS, NormalizedNetwork
from mnorm.testing.networks import TinyResNet, as_if_trained, images, perturbed, run, with_domains

FORMS_OF_METANORM = [(name, options) for name in ("metanorm", "metanorm_gated") for options in ({}, {"layers": 1})]


def convert(original, name, **options):
    options |= {"hidden": 2} if name.startswith("metanorm") else {}
    return mnorm.convert(original, with_domains(name, **options))


def test_the_backbones_layers_and_methods_are_reached_and_replaced():
    original, batch = as_if_trained(timm.create_model("test_resnet")).eval(), torch.randn(2, 3, 32, 32)
    network = convert(original, "metanorm")
    assert network.fc is network.backbone.fc
    assert_close(network.forward_features(batch), original.forward_features(batch), rtol=1e-4, atol=1e-4)
    network.fc = nn.Linear(network.fc.in_features, 3)
    assert network(batch).shape == (2, 3)
    with pytest.raises(AttributeError, match="classifier"):
        network.classifier  # noqa: B018


@pytest.mark.parametrize(("name", "options"), [*((name, {}) for name in NORMS), *FORMS_OF_METANORM[1::2]])
def test_loading_the_originals_state_dict_equals_converting_it(name, options):
    original, task = as_if_trained(TinyResNet()).double(), (images(4), images(6))
    loaded, expected = convert(TinyResNet().double(), name, **options), convert(original, name, **options)
    loaded.load_state_dict(original.state_dict())
    for training in (True, False):
        assert_close(*(run(network.train(training), *task)[0] for network in (loaded, expected)))
    assert_close(dict(loaded.named_buffers()), dict(expected.named_buffers()))


def test_what_a_norm_has_learned_stays_and_what_is_missing_is_reported():
    network, state = perturbed(convert(TinyResNet(), "tasknorm_i"), 1), TinyResNet().state_dict()
    scale = network.bn1.scale.item()
    network.load_state_dict({key: value for key, value in state.items() if "num_batches" not in key})
    assert network.bn1.scale.item() == scale
    del state["bn1.running_mean"], state["conv1.weight"]
    missing, unexpected = network.load_state_dict(state | {"fc.bias": torch.ones(1)}, strict=False)
    assert (missing, unexpected) == (["conv1.weight", "bn1.running_mean"], ["fc.bias"])


@pytest.mark.parametrize("name", ["cbn", "brn", "sn", "iabn", "instcal", "frozen"])
def test_update_bn_refreshes_the_statistics_that_training_updates(name):
    original = as_if_trained(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))).double().eval()
    original[1].num_batches_tracked += 100
    averaged = AveragedModel(mnorm.convert(original, name, **{"base": "cbn"} if name in ("iabn", "instcal") else {}))
    batches, layer = [images(5) + shift for shift in range(3)], averaged.module.backbone[1]
    update_bn(batches, averaged)
    if name != "frozen":
        update_bn(batches, original)
    for _ in range(2):  # and then training goes on with the layer's own momentum
        assert_close((layer.running_mean, layer.running_var), (original[1].running_mean, original[1].running_var))
        averaged.train()(batches[0])
        original.train(name != "frozen")(batches[0])


@pytest.mark.parametrize(("name", "options"), [("instcal", {}), *FORMS_OF_METANORM])
def test_update_bn_refreshes_only_statistics_that_began_from_scratch(name, options):
    original, batch = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3)).double(), 10 + 3 * images(5)
    pretrained = as_if_trained(copy.deepcopy(original))
    network, new = convert(pretrained, name, **options), convert(original, name, **options)
    update_bn([batch], network)
    assert torch.equal(network[0].running_var, pretrained[0].running_var)

    network.load_state_dict(new.state_dict())
    for net in (network, new, original):
        update_bn([batch], net)
    for net in (network, new):
        assert_close(net.backbone[0].running_var, original[0].running_var)
        # The second layer saw normalized maps, and not those of the statistics that were being replaced.
        assert_close(net.backbone[1].running_mean, original[1].running_mean, rtol=0, atol=0.01)
        assert_close(net.backbone[1].running_var, original[1].running_var, rtol=0.1, atol=0)


@pytest.mark.parametrize("name", ["dsbn", "tasknorm_r"])
def test_update_bn_names_the_call_for_norms_that_it_cannot_train(name):
    original, batches = as_if_trained(nn.BatchNorm2d(3)).double().eval(), [images(5) + shift for shift in range(3)]
    network = convert(original, name)
    with pytest.raises(mnorm.ConfigError, match=r"with net\.refreshing_statistics\(\)"):
        update_bn(batches, network)
    untouched = network.running_var.clone()
    with network.refreshing_statistics():
        for batch in batches:
            network.domains(batch, torch.zeros(5)) if name == "dsbn" else network.support(batch)
    update_bn(batches, original)
    assert_close(network.running_var.view(-1, 3)[0], original.running_var)
    assert torch.equal(network.running_var.view(-1, 3)[1:], untouched.view(-1, 3)[1:])
    assert not any(module.training for module in network.modules())


def test_torchs_conversion_to_sync_batch_norm_leaves_the_norms():
    network, batch = convert(as_if_trained(TinyResNet()).double(), "sn"), images(4)
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(network))
    assert_close(synchronized(batch), network(batch))
    assert_close(synchronized.state_dict(), network.state_dict())


@pytest.mark.parametrize("name", ["tasknorm_i", "metanorm", "cbn"])
def test_highers_inner_loop_takes_the_steps_of_sgd(name):
    higher = pytest.importorskip("higher")
    network, (support, queries) = convert(TinyResNet(depth=1).double(), name), (images(4), images(3))
    optimizer = torch.optim.SGD(network.parameters(), 0.1)

    def loss(net):
        return net.query(queries, net.support(support)).features.sin().mean()

    with higher.innerloop_ctx(network, optimizer) as (fast, inner_optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            assert_close(fast_loss := loss(fast), plain_loss := loss(network))
            inner_optimizer.step(fast_loss)
            plain_loss.backward()
            optimizer.step()


def small():
    return as_if_trained(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))).eval()


@pytest.mark.parametrize("name", ["frozen", "cbn", "metanorm_gated"])
def test_it_has_the_originals_class_children_names_and_signature(name):
    original, batch = small(), torch.randn(2, 3, 4, 4)
    network = convert(original, name)
    for net in (network, copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        assert isinstance(net, nn.Sequential)
        assert isinstance(net, NormalizedNetwork)
        assert [name for name, _ in net.named_children()] == ["0", "1", "2", "3"]
        assert dict(net.named_parameters()).keys() >= dict(original.named_parameters()).keys()
        assert inspect.signature(net.forward) == inspect.signature(original.forward)
        for part in (net[:-1], nn.Sequential(*list(net.children())[:-1])):
            assert_close(part(batch), original[:-1](batch))


class WithOurNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.layers = small(), nn.ModuleList([nn.Tanh()])
        self.query, self.domains = nn.Parameter(torch.ones(())), 3

    def forward(self, pixel_values):
        return self.domains * self.query * self.layers[0](self.backbone(pixel_values))


def test_the_originals_own_names_stay_and_the_class_reaches_ours():
    original, batch = WithOurNames(), torch.randn(3, 3, 4, 4)
    network = pickle.loads(pickle.dumps(convert(original, "metabn")))
    assert (len(network.backbone), len(network.layers), list(NormalizedNetwork.layers(network))) == (
        4,
        1,
        ["backbone.1"],
    )
    assert_close(NormalizedNetwork.query(network, batch, network.support(batch)).features, original.train()(batch))
    assert network.load_state_dict(original.state_dict()).missing_keys == []


@pytest.mark.parametrize("name", ["cbn", "brn", "tasknorm_r", "metanorm_gated", "dsbn"])
def test_running_statistics_move_in_place_so_that_clones_share_them(name):
    network = convert(nn.BatchNorm2d(3).double(), name)
    shared = network.running_mean
    run(network, 5 + images(6), 5 + images(6))
    assert shared is network.running_mean
    assert shared.min() > 0.1


def by_class(network):
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


@pytest.mark.parametrize("freeze", [lambda network: timm.utils.freeze(network, ["1"]), by_class])
def test_a_freeze_that_would_miss_the_statistics_is_refused_and_the_advice_works(freeze):
    network, batch = convert(small(), "cbn").train(), torch.randn(4, 3, 2, 2)
    before = copy.deepcopy(network.state_dict())
    freeze(network)
    with pytest.raises(mnorm.ConfigError, match=r"'1' was frozen.*eval\(\)"):
        network(batch)
    network[1].eval()
    network(batch)
    assert_close(network.state_dict(), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["frozen", "metanorm", "metanorm_gated", "tbn"])
def test_tracing_gives_the_same_outputs_on_other_images(name):
    network, (example, batch) = perturbed(convert(small(), name), 0.1), torch.randn(2, 4, 3, 6, 6)
    torch.jit.save(torch.jit.trace(network, example), saved := io.BytesIO())
    assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(batch[:3]), network(batch[:3]))
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(network, (example,), saved := io.BytesIO(), dynamo=False, input_names=["images"])
    (output,) = onnxruntime.InferenceSession(saved.getvalue()).run(None, {"images": batch.numpy()})
    assert_close(torch.from_numpy(output), network(batch), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_scripting_and_fx_name_the_way_and_it_works():
    original, batch = small(), torch.randn(2, 3, 4, 4)
    with pytest.raises(mnorm.ConfigError, match=r"torch\.export"):
        torch.jit.script(convert(original, "frozen"))
    with pytest.raises(mnorm.ConfigError, match="Trace the original"):
        create_feature_extractor(convert(original, "frozen"), ["2"])
    network = copy.deepcopy(convert(create_feature_extractor(original, ["2"]), "metabn"))
    assert_close(network.query(batch, network.support(batch)).features["2"], original.train()[:3](batch))
    scripted = torch.jit.script(original.eval())
    assert_close(convert(scripted, "native").support(batch).features, original(batch))
