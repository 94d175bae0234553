"""The named augmentations and a user's transform."""

import random

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from torchvision.transforms import v2

from data_modules import DataError, GeneratedDomains, GeneratedFewShot
from data_modules.sampling import augmentation, styles
from data_modules.sampling.loading import Part

GLYPHS = {"classes": 10, "images_per_class": 3, "image_size": 16}


def noisy(image):
    """Draws from all three global generators."""
    return image.roll((random.randrange(16), np.random.randint(16)), (1, 2)) ^ torch.randint(8, (), dtype=torch.uint8)


def training_images(setting, items, **options):
    if setting == "domains":
        return GeneratedDomains(target="ink", **GLYPHS, **options).training_batches()(Part(0, items)).images
    episodes = GeneratedFewShot(ways=2, queries=2, **GLYPHS, **options).training_batches()(Part(0, items))
    return torch.stack([torch.cat([episode.support_images, episode.query_images]) for episode in episodes])


@pytest.mark.parametrize("setting", ["domains", "few_shot"])
@pytest.mark.parametrize("options", [{"augment": name} for name in augmentation.AUGMENTATIONS] + [{"transform": noisy}])
def test_an_image_depends_only_on_its_place_in_the_run(setting, options):
    options, state = {"augment": False} | options, torch.get_rng_state()
    whole, plain = training_images(setting, range(8), **options), training_images(setting, range(8), augment=False)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert torch.equal(training_images(setting, range(5, 8), **options), whole[5:])
    assert (whole != plain).flatten(-3).any(-1).float().mean() > 0.8


def test_evaluation_is_never_augmented():
    for kind, options in ((GeneratedDomains, {"target": "ink"}), (GeneratedFewShot, {"ways": 2, "queries": 2})):
        modules = [kind(**GLYPHS, **options, **more) for more in ({"augment": "styles", "transform": noisy}, {})]
        for split in ("val", "test"):
            batches = [module.evaluation_batches(split)[0] for module in modules]
            assert torch.equal(*(batch[0] if kind is GeneratedDomains else batch[0].query_images for batch in batches))


def test_the_jitter_has_the_distribution_of_torchvisions():
    image, rng = torch.randint(40, 200, (3, 4, 4), dtype=torch.uint8), np.random.RandomState(0)
    ours = torch.stack([augmentation.colour_jitter(image, rng) for _ in range(400)]).float()
    theirs = torch.stack([v2.ColorJitter(0.3, 0.3, 0.3, 0.3)(image) for _ in range(400)]).float()
    for statistic in (lambda x: x.mean((1, 2, 3)), lambda x: x.std((1, 2, 3)), lambda x: x[:, 0, 0, 0] - x[:, 1, 0, 0]):
        assert stats.ks_2samp(statistic(ours), statistic(theirs)).pvalue > 0.01


def test_edges_are_darkest_where_the_sobel_gradient_is_largest():
    image = torch.randint(256, (1, 9, 9), dtype=torch.uint8)
    strength = np.hypot(*(ndimage.sobel(image[0].double().numpy(), axis, mode="nearest") for axis in (0, 1)))
    drawn = styles.edges(image, np.random.RandomState(0))[0].numpy()
    by_strength = drawn.flatten()[strength.flatten().argsort()].astype(int)
    assert (np.diff(by_strength) <= 0).all()
    assert (by_strength[0] > 170, by_strength[-1]) == (True, 0)


@pytest.mark.parametrize("style", styles.STYLES)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_style_keeps_a_flat_image_flat(style, channels):
    for seed in range(5):
        output = style(torch.full((channels, 6, 6), 200, dtype=torch.uint8), np.random.RandomState(seed))
        assert (output.shape, output.dtype) == ((channels, 6, 6), torch.uint8)
        assert (output == output[:, :1, :1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": "stiles"}, "basic, jitter, styles"),
        ({"transform": v2.ToDtype(torch.float32, scale=True)}, "returned torch.float32"),
        ({"transform": v2.Resize(8)}, r"of shape \(3, 8, 8\)"),
        ({"transform": lambda image: image.convert("L")}, "AttributeError.*must take a uint8 tensor"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(DataError, match=message):
        training_images("domains", range(1), **options)
