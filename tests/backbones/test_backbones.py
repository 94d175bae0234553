import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch.testing import assert_close

import mnorm
from mnorm.backbones.factory import choose_architecture, create_backbone


@pytest.mark.parametrize(
    ("name", "size", "features"),
    [
        ("conv4", 28, 64),
        ("conv4", 84, 1600),
        ("conv4_finn", 28, 64),
        ("conv4_versa", 28, 256),
        ("conv5_versa", 84, 256),
    ],
)
def test_the_small_networks_have_their_published_sizes(name, size, features):
    backbone = create_backbone(name, None, 1, size, 64)
    assert backbone.network(torch.zeros(2, 1, size, size)).shape == (2, features) == (2, backbone.num_features)


def assert_gives_torchvisions_features(pretrained, weights):
    original, images = torchvision.models.resnet18().eval(), torch.randn(2, 3, 32, 32)
    original.load_state_dict(weights)
    original.fc = torch.nn.Identity()
    assert_close(create_backbone("resnet18", str(pretrained), 3, 32, 0).network.eval()(images), original(images))


def test_weights_from_files(resnet_weights, tmp_path):
    weights = torch.load(resnet_weights)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, tmp_path / "wrapped.pt")
    for path in (resnet_weights, tmp_path / "model.safetensors", tmp_path / "wrapped.pt"):
        assert_gives_torchvisions_features(path, weights)


def test_torchvisions_weights_or_an_error(resnet_weights, monkeypatch):
    def download(url, **_):
        assert url == torchvision.models.ResNet18_Weights.IMAGENET1K_V1.url
        return torch.load(resnet_weights)

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", download)
    assert_gives_torchvisions_features("torchvision", torch.load(resnet_weights))
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: open("no/network"))  # noqa: SIM115
    with pytest.raises(mnorm.ConfigError, match="could not be loaded"):
        create_backbone("resnet18", "torchvision", 3, 32, 0)


@pytest.mark.slow
@pytest.mark.usefixtures("real_data")  # like the real images, the real weights are not there on every machine
def test_the_presets_weights_keep_their_outputs_under_metanorm():
    original, images = (
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(),
        torch.randn(2, 3, 64, 64),
    )
    backbone = create_backbone("resnet18", "timm/resnet18.a1_in1k", 3, 64, 0).network
    for norm in ("frozen", "metanorm"):
        assert_close(mnorm.convert(backbone, norm).train()(images), original(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["resnet34", "resnet10t", "conv4"])
def test_weights_of_another_network_are_refused(resnet_weights, architecture):
    with pytest.raises(mnorm.ConfigError, match=f"do not fit {architecture}"):
        create_backbone(architecture, str(resnet_weights), 3, 32, 8)


def test_the_weights_imply_the_architecture():
    assert choose_architecture(None, "timm/resnet50.a1_in1k", "conv4") == "resnet50"
    assert choose_architecture(None, "torchvision", "conv4") == "resnet18"
    assert choose_architecture(None, None, "conv4") == "conv4"
    backbone = create_backbone("mobilenetv3_small_050", None, 1, 32, 0)
    assert backbone.network(backbone.standardize(torch.zeros(2, 1, 32, 32))).shape == (2, backbone.num_features)


def test_pretrained_colour_filters_are_repeated_over_more_channels(resnet_weights):
    colour, six = (create_backbone("resnet18", str(resnet_weights), channels, 32, 0) for channels in (3, 6))
    images = torch.randn(2, 3, 32, 32)
    assert_close(six.network.eval()(images.repeat(1, 2, 1, 1)), colour.network.eval()(images), rtol=1e-4, atol=1e-4)
    assert_close(six.standardize.mean, colour.standardize.mean.mean().expand(1, 6, 1, 1))
    with pytest.raises(mnorm.ConfigError, match="5 channel"):
        create_backbone(torchvision.models.resnet18, None, 5, 32, 0)
