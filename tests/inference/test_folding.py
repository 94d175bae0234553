"""A model whose constant moments are folded into its convolutions gives the logits that it gave before."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mnorm.algorithms import SiteAdaptation
from mnorm.inference.trained import FixedClasses
from mnorm.norms import norm_layers
from mnorm.testing.networks import perturbed
from tests.algorithms.tasks import model_for, spec_for

SITE = torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def layers_that_still_normalize(model, site_images):
    """Also checks the folded model against the model itself."""
    model.spec["preprocessing"]["invert"] = False
    size = model.spec["preprocessing"]["size"]
    images, layers = torch.randint(256, (3, 3, size, size), dtype=torch.uint8), []
    with torch.no_grad():
        module = FixedClasses(model, site_images)
        expected = model(images / 255, model.adapt(None if site_images is None else site_images / 255)).softmax(1)
        assert_close(module.copy_on_cpu()(images), expected)
        module.model.network.conversion.slot.observer = lambda context, *_: layers.append(context.layer)
        assert_close(module(images), expected)
    return layers


@pytest.mark.parametrize("backbone", ["conv4", "test_efficientnet"])  # with pooling, and with fused activations
@pytest.mark.parametrize(("norm", "site_images"), [("metanorm_site", SITE), ("metabn", SITE), ("frozen", None)])
def test_constant_moments_cost_nothing(norm, site_images, backbone):
    assert layers_that_still_normalize(model_for("site_adaptation", norm, backbone=backbone), site_images) == []


@pytest.mark.parametrize(
    ("norm", "options", "site_images", "count"),
    [("metanorm_site", {"layers": 2}, None, 2), ("tasknorm_i", {"layers": 1}, SITE, 1), ("tbn", {}, None, 4)],
)
def test_moments_that_depend_on_the_images_stay(norm, options, site_images, count):
    model = model_for("site_adaptation", norm, norm_options=options)
    assert layers_that_still_normalize(model, site_images) == list(norm_layers(model.network))[:count]


def test_a_norm_without_a_weight_is_folded():
    model = perturbed(SiteAdaptation(spec_for("site_adaptation"), norm="metabn", backbone="conv4_finn").double(), 0.1)
    assert layers_that_still_normalize(model, SITE) == []


def test_a_convolution_whose_weight_is_computed_is_left_alone():
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    backbone = nn.Sequential(convolution, nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3), nn.BatchNorm2d(2), nn.Flatten())
    model = SiteAdaptation(spec_for("site_adaptation"), norm="metabn", backbone=backbone).double()
    assert layers_that_still_normalize(model, SITE) == ["1"]


def test_a_convolution_whose_output_is_also_used_elsewhere_is_left_alone():
    class PreActivation(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

        def forward(self, images):
            maps = self.convolution(images)
            return (maps + self.norm(maps).relu()).mean((2, 3))

    model = perturbed(SiteAdaptation(spec_for("site_adaptation"), norm="metabn", backbone=PreActivation).double(), 0.1)
    assert layers_that_still_normalize(model, SITE) == ["norm"]
