"""Conversion of batch norms of every kind and state, in networks with any inputs and outputs."""

import copy
import random
import warnings

import pytest
import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d, EvoNorm2dB0, convert_sync_batchnorm, freeze_batch_norm_2d
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import mnorm
from mnorm.norms import NORMS, Norm, norm_layers
from mnorm.testing.networks import run, with_domains

C = 4


class OwnFrozen(nn.Module):
    """As detection libraries write it: no base class, no `eps` and no `num_features`."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(C))

    def forward(self, maps):
        standardized = (maps.movedim(1, -1) - self.running_mean) / (self.running_var + 1e-5).sqrt()
        return (standardized * self.weight + self.bias).movedim(-1, 1).contiguous()


class Casting(nn.BatchNorm2d):
    def forward(self, maps):
        return super().forward(maps.to(torch.float64))


def fused():
    return BatchNormAct2d(C, act_layer=nn.PReLU)


def called_once(layer):
    layer(torch.randn(3, C, 2, 2))
    return layer


# The layer, and the numbers of dimensions that it takes.
KINDS = {
    "1d": (lambda: nn.BatchNorm1d(C), (2, 3)),
    "2d": (lambda: nn.BatchNorm2d(C), (4,)),
    "3d": (lambda: nn.BatchNorm3d(C), (5,)),
    "sync": (lambda: nn.SyncBatchNorm(C), (2, 3, 4, 5, 6)),
    "no affine": (lambda: nn.BatchNorm2d(C, affine=False), (4,)),
    "no statistics": (lambda: nn.BatchNorm1d(C, track_running_stats=False), (2, 3)),
    "no tensors": (lambda: nn.BatchNorm2d(C, affine=False, track_running_stats=False), (4,)),
    "lazy": (lambda: called_once(nn.LazyBatchNorm2d()), (4,)),
    "subclass": (lambda: Casting(C), (4,)),
    "torchvision frozen": (lambda: FrozenBatchNorm2d(C), (4,)),
    "own frozen": (OwnFrozen, (4,)),
    "timm": (fused, (4,)),
    "timm sync": (lambda: convert_sync_batchnorm(fused()), (4,)),
    "timm frozen": (lambda: freeze_batch_norm_2d(fused()), (4,)),
}


def weight_as_buffer(layer):
    weight = layer.weight.detach()
    del layer.weight
    layer.register_buffer("weight", weight)


def without_statistics(layer):
    layer.running_mean = layer.running_var = None


# What libraries and users do to torch's layers. At most one of the changes to γ applies to a layer.
CHANGES = [
    lambda layer: setattr(layer, "track_running_stats", False),
    lambda layer: setattr(layer, "num_batches_tracked", None),
    lambda layer: setattr(layer, "momentum", None),
    lambda layer: setattr(layer, "eps", 0.3),
    lambda layer: setattr(layer, "bias", None),
    lambda layer: layer.requires_grad_(False),
    lambda layer: layer.register_buffer("note", torch.ones(2)),
    lambda layer: layer.register_forward_hook(lambda _, args, output: output + 1),
    lambda layer: layer.register_forward_pre_hook(lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True),
    without_statistics,
]
CHANGES_TO_WEIGHT = [
    lambda layer: None,
    weight_as_buffer,
    lambda layer: setattr(layer, "weight", None),
    lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    lambda layer: parametrize.register_parametrization(layer, "weight", nn.Softplus()),
    parametrizations.weight_norm,
]


def randomized(module):
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("_mask"):
                tensor.uniform_(0.5, 1.5)
    return module


class Odd(nn.Module):
    """Takes and returns containers, reaches its layer by three routes, and views its output."""

    def __init__(self, layer):
        super().__init__()
        self.backbone = nn.Sequential(layer)
        self.alias, self.unregistered = layer, [layer]

    def forward(self, batch, factor, *, offset):
        first = self.backbone(batch["x"][0] * factor)
        return {"sum": self.alias(first.tanh()) + offset, "rest": (self.unregistered[0](batch["x"][0]), None, 3)}


def random_case(kind, seed):
    draw, (build, ranks) = random.Random(f"{kind} {seed}"), KINDS[kind]
    torch.manual_seed(seed)
    layer = build().double()
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        for change in draw.sample(CHANGES, draw.randrange(4)):
            change(layer)
        if layer.weight is not None and kind != "subclass":
            draw.choice(CHANGES_TO_WEIGHT)(layer)
    shape = [draw.randint(3, 5), C, *(draw.randint(1, 4) for _ in range(draw.choice(ranks) - 2))]
    order = draw.sample(range(len(shape)), len(shape))  # of the dimensions in memory
    batch = torch.randn([shape[axis] for axis in order], dtype=torch.float64)
    return randomized(Odd(layer)).eval(), batch.permute([order.index(axis) for axis in range(len(shape))])


def outputs_and_gradients(network, batch):
    batch = batch.detach().requires_grad_()
    output = network({"x": [batch]}, 2, offset=1)
    weights = sorted((name.rpartition(".")[2], p) for name, p in network.named_parameters() if name.endswith("bias"))
    leaves = [batch, *(parameter for _, parameter in weights if parameter.requires_grad)]
    return output, torch.autograd.grad(output["sum"].sin().sum(), leaves)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.slow)])
def test_frozen_changes_no_output_of_any_batch_norm_in_any_state(kind, seeds):
    for seed in seeds:
        original, batch = random_case(kind, seed)
        network = mnorm.convert(original, "frozen")
        assert isinstance(network.alias, Norm)
        assert network.alias is network.unregistered[0] is network.backbone[0]
        assert network.transductive == (original.alias.running_var is None)
        for training in (False, True):
            assert_close(*(outputs_and_gradients(net, batch) for net in (network.train(training), original)))
        trainable = [sum(p.numel() for p in net.parameters() if p.requires_grad) for net in (network, original)]
        assert trainable[0] == trainable[1]

        before = outputs_and_gradients(network, batch)
        randomized(original)
        assert_close(outputs_and_gradients(network, batch), before)  # the two share no tensor
        for state in (original.state_dict(), network.state_dict()):
            network.load_state_dict(state)
            assert_close(*(outputs_and_gradients(net, batch) for net in (network, original)))


def test_a_transposed_input_may_be_viewed_afterwards_and_integers_are_not_truncated():
    layer, sequence = randomized(nn.BatchNorm1d(C)).eval(), torch.randn(2, 5, C).mT
    assert_close(mnorm.convert(layer, "frozen")(sequence).view(2, -1), layer(sequence).view(2, -1))
    layer, pixels = randomized(FrozenBatchNorm2d(C)), torch.randint(256, (2, C, 3, 3), dtype=torch.uint8)
    assert_close(mnorm.convert(layer, "frozen")(pixels), layer(pixels))


@pytest.mark.parametrize("shape", [(6, C), (6, C, 5), (6, C, 2, 3, 4)])
def test_cbn_trains_as_torchs_layer_of_any_dimension(shape):
    layer = randomized((nn.BatchNorm3d if len(shape) == 5 else nn.BatchNorm1d)(C))
    network, batch = mnorm.convert(layer, "cbn"), torch.randn(shape)
    assert_close(network(batch), layer(batch))
    assert_close(network.state_dict(), layer.state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in NORMS if not name.startswith("ibn")), ("metanorm_gated", {"scope": "example"})],
)
def test_every_norm_takes_vectors_sequences_and_volumes_or_names_the_layer(name, options):
    options = options | ({"hidden": 2} if name.startswith("metanorm") else {})
    for shape in ((C,), (C, 5), (C, 2, 3, 2)):
        original = randomized(nn.Sequential(nn.SyncBatchNorm(C))).eval()
        network, (support, queries) = mnorm.convert(original, with_domains(name, **options)), torch.randn(2, 6, *shape)
        with warnings.catch_warnings(record=True, action="always") as notes:
            features = run(network, support, queries)[0]
        assert features.shape == queries.shape
        assert features.std(0).min() > 0.01  # the examples are not erased
        is_left = name in ("in", "gn") and len(shape) == 1
        assert {str(note.message)[:13] for note in notes} == ({"The layer '0'"} if is_left else set())
        if is_left:
            assert_close(features, original(queries))


def test_instance_norm_of_a_volume_is_torchs():
    volume = torch.randn(2, C, 2, 3, 4)
    assert_close(mnorm.convert(nn.BatchNorm3d(C), "in")(volume), nn.InstanceNorm3d(C)(volume))


def test_a_layer_whose_rows_are_not_the_images():
    original, batch = nn.Sequential(nn.Flatten(0, 1), randomized(nn.BatchNorm1d(C))), torch.randn(4, 3, C)
    network, ids = mnorm.convert(original, "metanorm", hidden=2), torch.arange(4) % 2
    with pytest.raises(mnorm.ConfigError, match="'1' gets 12 rows for 4 images.*with_kl=False"):
        network.domains(batch, ids)
    assert_close(network.domains(batch, ids, with_kl=False).features, original.eval()(batch))
    network = mnorm.convert(original, "tasknorm_i")
    network.layers()["1"].scale.data.fill_(0.1)
    support = network.support(batch)
    assert_close(network.query(batch, support).features, support.features)  # the same α in both calls


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(C)

    def forward(self, pictures, with_labels=False):
        maps = self.norm(torch.stack(pictures))
        return {"maps": maps, "labels": maps.argmax(1) if with_labels else None}


def test_lists_of_images_and_dicts_of_outputs_in_every_call():
    original, pictures = Detector(), list(torch.randn(6, C, 2, 2))
    network = mnorm.convert(original, "metabn")
    support = network.support(pictures)
    assert support.size == 6
    assert_close(network.query(pictures, support, with_labels=True).features, copy.deepcopy(original)(pictures, True))
    network = mnorm.convert(original.eval(), "dsbn", domains=2)
    assert_close(network(pictures=pictures), original(pictures))
    assert_close(network.domains(pictures, torch.arange(6) % 2, with_labels=True).features, original(pictures, True))
    with pytest.raises(mnorm.ConfigError, match="averages the outputs"):
        network(pictures, True)


class Checkpointed(nn.Sequential):
    def forward(self, maps):
        return checkpoint(super().forward, maps, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:.*no KL")
@pytest.mark.parametrize("name", ["frozen", "cbn", "metanorm", "brn"])
def test_activation_checkpointing_gives_the_gradients_or_is_refused(name):
    original, batch = Checkpointed(randomized(nn.BatchNorm2d(C)), nn.Tanh()), torch.randn(3, C, 2, 2).requires_grad_()
    loss = mnorm.convert(original, name)(batch).sum()
    if name in ("metanorm", "brn"):
        with pytest.raises(RuntimeError, match="leave activation checkpointing off"):
            loss.backward()
    else:
        expected = original.train(name == "cbn")(batch).sum()
        assert_close(*(torch.autograd.grad(value, batch) for value in (loss, expected)))


class Transposing(nn.BatchNorm1d):
    def forward(self, sequence):
        return super().forward(sequence.mT).mT


class NoisyInTraining(nn.BatchNorm2d):
    def forward(self, maps):
        return nn.functional.dropout(super().forward(maps), 0.5, self.training)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "build", [lambda: Transposing(C), lambda: EvoNorm2dB0(C), lambda: torch.jit.trace(OwnFrozen(), torch.ones(1, C))]
)
def test_a_layer_that_cannot_be_converted_is_named(build):
    layer = build()
    named = f"The layer '1', a {type(layer).__name__}, cannot be converted"
    original = nn.Sequential(nn.BatchNorm2d(C), layer)
    with pytest.raises(mnorm.ConfigError, match=f"{named}.*option layers"):
        mnorm.convert(original, "gn")
    network = mnorm.convert(original, "gn", layers="0")
    assert list(network.layers()) == ["0"]
    assert_close(network[1].state_dict(), layer.state_dict())


def test_refusals_name_the_layer_and_their_advice_works():
    with pytest.raises(mnorm.ConfigError, match="'1', a NoisyInTraining.*own forward"):
        mnorm.convert(nn.Sequential(nn.BatchNorm2d(C), NoisyInTraining(C)), "gn")
    original = nn.Sequential(nn.LazyBatchNorm2d())
    with pytest.raises(mnorm.ConfigError, match="'0', a LazyBatchNorm2d.*Call the network once"):
        mnorm.convert(original, "gn")
    prune.l1_unstructured(called_once(original)[0], "weight", 0.5)
    with pytest.raises(mnorm.ConfigError, match="weight of the layer '0' is pruned.*prune.remove"):
        mnorm.convert(original, "dsbn", domains=2)
    prune.remove(original[0], "weight")
    assert mnorm.convert(original, "dsbn", domains=2).backbone[0].weight.count_nonzero() == C


TORCHVISION = """resnet18 resnext50_32x4d vgg11_bn densenet121 googlenet inception_v3 mobilenet_v2 mobilenet_v3_small
mnasnet0_5 shufflenet_v2_x0_5 efficientnet_b0 regnet_y_400mf maxvit_t r3d_18 lraspp_mobilenet_v3_large
fasterrcnn_mobilenet_v3_large_320_fpn ssdlite320_mobilenet_v3_large"""
TIMM = """resnet10t resnest14d res2net50_48w_2s resnetv2_50 skresnet18 densenet121 dla34 dpn68 cs3darknet_s
efficientnet_b0 mobilenetv4_conv_small ghostnet_050 rexnet_100 regnetx_002 repvgg_a0 hrnet_w18_small ese_vovnet19b_dw
legacy_xception mobileone_s0 mobilevit_xxs fastvit_t8 efficientvit_b0 levit_128s tiny_vit_5m_224 coatnet_pico_rw_224"""
SIZES = {"inception_v3": 96, "maxvit_t": 224, "levit_128s": 224, "coatnet_pico_rw_224": 224}


def build_family(library, name):
    if library == "timm":
        return timm.create_model(name)
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if "_large" in name:
        options = {"weights_backbone": None, "num_classes": 3}
    network = torchvision.models.get_model(name, **options)
    return freeze_batch_norm_2d(network) if "rcnn" in name else network  # as with pretrained weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name"), [*(("torchvision", n) for n in TORCHVISION.split()), *(("timm", n) for n in TIMM.split())]
)
def test_frozen_changes_no_output_of_the_main_families(library, name):
    original, size = build_family(library, name).eval(), SIZES.get(name, 64)
    batch = torch.rand(2, 3, 4, 32, 32) if name == "r3d_18" else torch.rand(2, 3, size, size)
    with warnings.catch_warnings(action="error"):
        network = mnorm.convert(original, "frozen")
    layers = {path: layer for path, layer in original.named_modules() if hasattr(layer, "running_var")}
    assert norm_layers(network).keys() == layers.keys()
    for layer in layers.values():
        for tensor, mean in ((layer.weight, 1), (layer.bias, 0), (layer.running_mean, 0), (layer.running_var, 1)):
            tensor.data.uniform_(mean - 0.2, mean + 0.2)
    network.load_state_dict(original.state_dict())
    outcomes = []
    for net, norms in ((network, norm_layers(network)), (original, layers)):
        seen = []  # layer by layer too, since an early difference may fade in a network with random weights
        for layer in norms.values():
            layer.register_forward_hook(lambda _, args, output, seen=seen: seen.append(output.norm()))
        with torch.no_grad():
            output = net.double()(batch.double())
        # SSD's scores tie, so rounding decides the order of its boxes.
        outcomes.append((seen, [image["scores"] for image in output] if name.startswith("ssd") else output))
    assert_close(*outcomes)
