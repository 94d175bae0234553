"""A user's own norm, backbone and algorithm."""

import copy
import functools
import sys
import types

import pytest
import pytorch_lightning as pl
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from mnorm import ConfigError
from mnorm.algorithms import ALGORITHMS, MAML, CNAPs, EpisodicAlgorithm, Prediction, ProtoNet
from mnorm.algorithms.measurements import describe_layers
from mnorm.algorithms.optimization import parameter_groups
from mnorm.norms import NORMS
from tests.algorithms.tasks import (
    EVERY_ALGORITHM,
    batch_for,
    episode,
    for_training,
    images,
    is_episodic,
    is_refused,
    loss_of,
    spec_for,
)
from tests.norms.plugins import Branched, Penalized, SupportMeanNorm


class Viewing(nn.Module):
    """Calls .view, which fails on channels-last tensors, and has a layer that it never uses."""

    def __init__(self, channels=3):
        super().__init__()
        self.conv, self.norm, self.unused = nn.Conv2d(channels, 8, 4, stride=4), nn.BatchNorm2d(8), nn.Linear(2, 2)

    def forward(self, images):
        images.view(images.shape[0], -1)
        return self.norm(self.conv(images)).relu().view(images.shape[0], -1)


class NearestNeighbour(EpisodicAlgorithm):
    def adapt(self, images, labels, ways, domains=None):
        return self.embed_support(images, domains), nn.functional.one_hot(labels, ways)

    def classify(self, images, task):
        support, classes = task
        query = self.embed_queries(images, support)
        return Prediction.of(query.features @ support.features.T @ classes.to(query.features), support, query)


class Logits(nn.Module):
    def __init__(self, model, batch):
        super().__init__()
        self.model, self.task = model, None
        if isinstance(model, EpisodicAlgorithm):
            self.task = model.adapt(batch[0].support_images, batch[0].support_labels, batch[0].ways)
        elif batch.site_images is not None:
            self.task = model.adapt(batch.site_images)

    def forward(self, images):
        if isinstance(self.model, EpisodicAlgorithm):
            return self.model.classify(images, self.task).logits
        return self.model(images) if self.task is None else self.model(images, self.task)


def build(algorithm, **options):
    if algorithm == "nearest":
        return NearestNeighbour(spec_for("protonet"), **options).double()
    options |= {"inner_lr": 0.01, "test_inner_steps": 1} if algorithm == "maml" else {}
    return ALGORITHMS[algorithm](spec_for(algorithm), **{"pretrained": None, "filters": 4} | options).double()


@pytest.mark.parametrize("algorithm", [*EVERY_ALGORITHM, "nearest"])
@pytest.mark.parametrize("export", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_users_norm_and_backbone_train_are_probed_and_export(algorithm, export):
    own = Branched if algorithm == "domain_generalization" else SupportMeanNorm
    for norm, backbone in ((own, None if algorithm == "cnaps" else Viewing), (Penalized, None)):
        model = build(algorithm, norm=norm, backbone=backbone)
        batch = batch_for(model)
        loss_of(model, batch).backward()
        assert describe_layers(model.eval(), [batch]).keys() == model.network.layers().keys()
        if export:
            queries = images(3, model.spec["preprocessing"]["size"])
            with torch.no_grad():
                module = Logits(model.requires_grad_(False), batch)
                shapes = ({0: torch.export.Dim("batch", min=1)},)
                program = torch.export.export(module, (queries[:2].clone(),), dynamic_shapes=shapes)
                assert_close(program.module()(queries), module(queries))


@pytest.mark.parametrize("algorithm", EVERY_ALGORITHM)
@pytest.mark.parametrize("tasks", [1, 2])
def test_kl_terms_are_summed_within_and_over_passes(algorithm, tasks):
    model = build(algorithm, norm=Penalized)
    batch = batch_for(model) * tasks if is_episodic(algorithm) else for_training(batch_for(model))
    layer_kl = {name: float(kl) for name, kl in model.losses(batch).layer_kl.items()}
    assert layer_kl == dict.fromkeys(model.network.layers(), 6 if is_episodic(algorithm) else 3)


@pytest.mark.parametrize("norm", [name for name in NORMS if not name.startswith("ibn")])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_backbone_may_call_view_under_every_norm(norm, channels):
    for algorithm in (name for name in ("protonet", "domain_generalization") if not is_refused(name, norm)):
        spec = spec_for(algorithm) | {"preprocessing": {"size": 16, "channels": channels}}
        model = ALGORITHMS[algorithm](spec, norm=norm, backbone=Viewing(channels))
        pixels = torch.rand(6, 16, 16, channels).permute(0, 3, 1, 2)
        if is_episodic(algorithm):
            batch = [episode()._replace(support_images=pixels, query_images=pixels)]
        else:
            batch = batch_for(model)._replace(images=pixels)
        assert loss_of(model, batch).isfinite()
        assert model.eval().scores(batch).cross_entropy.isfinite().all()


def test_an_instance_is_copied_with_its_weights_and_gets_floats_from_0_to_1():
    backbone, pixels = Viewing().eval(), torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    state = copy.deepcopy(backbone.state_dict())
    model = ProtoNet(spec_for("protonet"), norm="frozen", backbone=backbone)
    assert_close(model.network(model.standardize(pixels)), backbone(pixels / 255))
    nn.init.zeros_(model.network.conv.weight)
    assert_close(backbone.state_dict(), state, rtol=0, atol=0)
    assert (backbone.training, model.network.training, model.num_features) == (False, True, 128)


def test_a_function_is_called_where_the_built_in_is_built_and_timms_config_applies():
    states = []
    for backbone in ("test_resnet", functools.partial(timm.create_model, "test_resnet", num_classes=0)):
        torch.manual_seed(1)
        states.append(MAML(spec_for("maml", 32), norm="tbn", backbone=backbone).state_dict())
    assert_close(*states, rtol=0, atol=0)
    assert states[1]["standardize.mean"].all()


def test_pretrained_weights_load_into_a_users_backbone(tmp_path, resnet_weights, monkeypatch):
    source = Viewing()
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    model = build("protonet", backbone=Viewing, pretrained=str(tmp_path / "weights.pth"))
    assert_close(model.network.conv.weight, source.conv.weight.double())

    weights = torch.load(resnet_weights)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: weights)
    model = ProtoNet(spec_for("protonet"), norm="cbn", backbone=torchvision.models.resnet18, pretrained="torchvision")
    assert_close(model.network.conv1.weight, weights["conv1.weight"])


def test_maml_does_not_adapt_a_frozen_layer():
    backbone, task = Viewing(), episode()
    backbone.conv.requires_grad_(False)
    model = build("maml", backbone=backbone)
    loss_of(model, [task]).backward()
    adapted = model.eval().adapt(task.support_images, task.support_labels, task.ways).weights
    assert "head.weight" in adapted
    assert "network.conv.weight" not in adapted


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (nn.BatchNorm2d(3), r"must return one tensor of shape \(batch, features\).*\(2, 3, 16, 16\)"),
        (nn.AdaptiveMaxPool2d(1, return_indices=True), "returned a tuple"),
        (nn.Conv2d(3, 3, 20), "failed on a batch of shape .* --data.image_size"),
        (lambda: "resnet18", "returned a str. Give an nn.Module"),
        (nn.Conv2d, "could not be built .* without arguments"),
        (3, "could not be built"),
        (nn.Flatten(), "no batch norm"),
        ("os.system", "is unknown"),
    ],
)
def test_an_unusable_backbone_is_refused(backbone, message):
    with pytest.raises(ConfigError, match=message):
        ProtoNet(spec_for("protonet"), backbone=backbone)


def test_cnaps_refuses_a_users_backbone():
    with pytest.raises(ConfigError, match="CNAPs cannot use your own backbone"):
        CNAPs(spec_for("cnaps"), backbone=Viewing)


@pytest.mark.filterwarnings("error:Attribute")  # Lightning's warning about modules among the hyperparameters
def test_a_checkpoint_holds_names_and_asks_for_the_classes(tmp_path):
    model, path = ProtoNet(spec_for("protonet"), norm=Penalized, backbone=Viewing()), tmp_path / "model.ckpt"
    trainer = pl.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(path)
    saved = torch.load(path, weights_only=True)["hyper_parameters"]
    assert (saved["norm"], saved["backbone"]) == ("Penalized", f"{__name__}.Viewing")

    with pytest.raises(ConfigError, match=r"the norm Penalized, .*\(path, norm=...\)"):
        ProtoNet.load_from_checkpoint(path)
    with pytest.raises(ConfigError, match=r"Viewing, .*\(path, backbone=...\)"):
        ProtoNet.load_from_checkpoint(path, norm=Penalized)
    with pytest.raises(ConfigError, match="Choose one of"):
        ProtoNet.load_from_checkpoint(path, norm="metanrom")
    loaded = ProtoNet.load_from_checkpoint(path, norm=Penalized, backbone=Viewing)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_loading_a_checkpoint_never_calls_the_function_that_it_names(tmp_path, monkeypatch):
    calls, model, path = [], ProtoNet(spec_for("protonet"), norm="cbn", filters=2), tmp_path / "model.ckpt"
    planted = types.ModuleType("planted")
    planted.build = lambda kind, arguments: calls.append(kind) or kind(**arguments)
    monkeypatch.setitem(sys.modules, "planted", planted)
    # Later versions of Lightning have a list of allowed names. The earliest that mnorm admits has none.
    monkeypatch.setattr("pytorch_lightning.core.saving._ALLOWED_INSTANTIATORS", {"planted.build"}, raising=False)
    checkpoint = {"state_dict": model.state_dict(), "pytorch-lightning_version": pl.__version__}
    model.on_save_checkpoint(checkpoint)
    torch.save(checkpoint | {"hyper_parameters": {**model.hparams, "_instantiator": "planted.build"}}, path)
    assert_close(ProtoNet.load_from_checkpoint(path).state_dict(), model.state_dict())
    assert calls == []
    pl.LightningModule.load_from_checkpoint.__func__(ProtoNet, path)
    assert calls == [ProtoNet]


def test_a_users_norm_gets_its_own_learning_rate_its_logs_and_its_summary():
    class Declaring(SupportMeanNorm):
        hypernet_parts = ("gain",)

        def __init__(self, batch_norm):
            super().__init__(batch_norm)
            self.gain = nn.Parameter(torch.tensor(2.0))

        def logs(self, support_size):
            return {"gain": self.gain * support_size}

        def summary(self):
            return {"gain": self.gain.item()}

    model, batch = build("protonet", norm=Declaring, norm_options={"layers": 1}, hypernet_lr=0.5), [episode()]
    groups = parameter_groups(model, model.network, model.optimization.learning_rates, 0)
    assert [group["params"] for group in groups if group["lr"] == 0.5] == [[model.network.block1.norm.gain]]
    assert model.norm_logs(batch) == {"gain/block1.norm": 12}
    assert describe_layers(model.eval(), [batch])["block1.norm"]["gain"] == 2


@pytest.mark.parametrize("algorithm", ["protonet", "maml", "domain_generalization"])
def test_a_backbone_may_use_the_names_of_a_converted_networks_methods(algorithm):
    backbone = Viewing()
    backbone.layers, backbone.query, backbone.support, backbone.domains = nn.Identity(), nn.Identity(), 1, 2
    model = build(algorithm, norm="metanorm_gated", backbone=backbone)
    assert list(model.losses(batch_for(model)).layer_kl) == ["norm"]
