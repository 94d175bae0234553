"""Layers are found in networks of any make, and a correction that is written into them is the one that was meant."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from mnorm.adaptation.layers import ImageMoments, find_layers, visiting
from mnorm.adaptation.outputs import find_head, run
from mnorm.adaptation.source import observe
from tests.adaptation.sites import Stripes


class TokensFirst(nn.Module):
    """torch's own transformer, whose batch is the second axis."""

    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 8, 16, 16), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 8)

    def forward(self, images):
        return self.head(self.block(self.patches(images).flatten(2).permute(2, 0, 1)).mean(0))


def hugging_face(name, **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(num_labels=3, **settings)
    return getattr(transformers, f"{name}ForImageClassification")(config)


VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 32}
NETWORKS = {
    "group norm": lambda: Stripes(lambda channels: nn.GroupNorm(2, channels)),
    "frozen batch norm": lambda: Stripes(torchvision.ops.FrozenBatchNorm2d),
    "tokens first": TokensFirst,
    "timm, with the activation inside the norm": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "timm, group norm with activation": lambda: timm.create_model("test_efficientnet_gn", num_classes=3),
    "timm convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "timm vit": lambda: timm.create_model("test_vit", num_classes=3, img_size=32),
    "timm swin": lambda: timm.models.SwinTransformer(
        32, 4, 3, 3, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4
    ),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 8, num_classes=3),
}
SLOW_TO_IMPORT = {
    "transformers resnet": lambda: hugging_face("ResNet", embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
    "transformers convnext": lambda: hugging_face("ConvNext", num_stages=2, hidden_sizes=[8, 8], depths=[1, 1]),
    "transformers vit": lambda: hugging_face("ViT", **VIT),
}
EACH = [*NETWORKS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TO_IMPORT)]


@pytest.mark.parametrize("name", EACH)
@torch.no_grad()
def test_every_norm_is_found_and_a_correction_stays_in_its_weights(name):
    model, images = (NETWORKS | SLOW_TO_IMPORT)[name]().eval(), torch.randn(5, 3, 32, 32)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    head = find_head(model, images)
    assert head is not None
    layers = [layer for layer in find_layers(model, images[0]) if layer.name != head]
    norms = [path for path, module in model.named_modules() if "Norm" in type(module).__name__]
    norms = [path for path in norms if hasattr(model.get_submodule(path), "weight")]
    assert {layer.name for layer in layers if layer.is_norm} == set(norms)

    together, alone = (observe(model, layers, head, part)[1] for part in (images, images[3:4]))
    for layer in layers:  # so each row is that of one image
        assert_close(together[layer.name].only([3]), alone[layer.name], rtol=1e-3, atol=1e-3)

    def correct(layer, values):
        channels = values.shape[layer.channel_axis]
        return layer.correct(model, values, 0.5 + torch.rand(channels), 0.3 * torch.randn(channels))

    before = run(model, images, head).logits
    with visiting(model, layers, correct):
        while_correcting = run(model, images, head).logits
    assert_close(run(model, images, head).logits, while_correcting, rtol=1e-3, atol=1e-3)
    assert not torch.allclose(before, while_correcting, atol=1e-2)


@torch.no_grad()
def test_the_moments_are_those_before_a_built_in_activation():
    layer = timm.layers.BatchNormAct2d(3).eval()
    model, images = nn.Sequential(layer, nn.Flatten()), torch.randn(4, 3, 5, 5)
    values = images.double() / (1 + layer.eps) ** 0.5
    expected = ImageMoments(values.mean((2, 3)).float(), values.square().mean((2, 3)).float())
    assert_close(observe(model, find_layers(model, images[0]), None, images)[1]["0"], expected)


def test_layers_that_a_correction_would_not_fit_are_left_out():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.twice, self.unused = (nn.BatchNorm2d(3) for _ in range(3))
            self.without_weights, self.other_formula = (
                nn.BatchNorm2d(3, affine=False),
                timm.layers.grn.GlobalResponseNorm(4),
            )

        def forward(self, images):
            return self.other_formula(self.without_weights(self.twice(self.twice(self.plain(images))))).flatten(1)

    assert [layer.name for layer in find_layers(Odd(), torch.randn(3, 4, 4))] == ["plain"]


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
@pytest.mark.parametrize("has_head", [True, False])
@torch.no_grad()
def test_logits_probabilities_and_their_logarithms_give_the_same_answers(ending, has_head):
    body, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 3, bias=has_head)), torch.randn(6, 3, 2, 2)
    model = nn.Sequential(body, ending)
    head = find_head(model, images)
    assert head == ("0.1" if has_head else None)
    assert_close(run(model, images, head).logits.softmax(1), body(images).softmax(1))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
@torch.no_grad()
def test_one_logit_is_two_classes(ending):
    body, images = nn.Sequential(nn.Flatten(), nn.Linear(12, 1)), torch.randn(6, 3, 2, 2)
    model = nn.Sequential(body, ending)
    assert_close(run(model, images, find_head(model, images)).logits.softmax(1)[:, 1:], body(images).sigmoid())
