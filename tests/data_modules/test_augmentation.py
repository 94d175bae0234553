"""The named augmentations and a user's transform."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from scipy import ndimage, stats
from torch.utils._pytree import tree_leaves
from torchvision.transforms import v2

from data_modules import DataError, GeneratedDomains, GeneratedFewShot
from data_modules.sampling import augmentation, transforms
from data_modules.sampling.augmentation import Unaugmented
from data_modules.sampling.loading import BatchSlice
from tests.devices import ON_META, staying_on_the_device

GLYPHS = {"classes": 10, "images_per_class": 3, "image_size": 16}


def noisy(image):
    """Draws from all three global generators."""
    return image.roll((random.randrange(16), np.random.randint(16)), (1, 2)) ^ torch.randint(8, (), dtype=torch.uint8)


def training_images(setting, items, **options):
    if setting == "domains":
        return GeneratedDomains(target="ink", **GLYPHS, **options).training_batches()(BatchSlice(0, items)).images
    episodes = GeneratedFewShot(ways=2, queries=2, **GLYPHS, **options).training_batches()(BatchSlice(0, items))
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


def changed(image, *steps):
    for function, values in steps:
        image = function(image[None], torch.tensor([values]).float())[0]
    return image


def cropped(image, top, left, height, width, flip):
    box = v2.functional.resized_crop(image.double(), top, left, height, width, [9, 9])
    return box.flip(2) if flip else box


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("function", "reference", "values", "tolerance"),
    [
        (transforms.crop_and_flip, cropped, [(0, 0, 9, 9, 1), (1, 2, 8, 6, 0), (3, 0, 6, 7, 1)], 0.501),
        (transforms.brightness, v2.functional.adjust_brightness, [[0.7], [1.0], [1.3]], 0),
        (transforms.contrast, v2.functional.adjust_contrast, [[0.7], [1.0], [1.3]], 1),
        (transforms.saturation, v2.functional.adjust_saturation, [[0.7], [1.0], [1.3]], 1),
        (transforms.hue, v2.functional.adjust_hue, [[-0.3], [0.0], [0.17]], 1),
        (transforms.solarize, v2.functional.solarize, [[64], [128], [191]], 0),
        (transforms.posterize, v2.functional.posterize, [[2], [3], [2]], 0),
    ],
)
def test_a_change_of_a_batch_is_torchvisions_of_each_image(function, reference, values, tolerance, channels):
    images = torch.randint(256, (3, channels, 9, 9), dtype=torch.uint8)
    images[..., 0, 0] = 128  # a grey pixel, at a threshold
    expected = torch.stack([reference(image, *own) for image, own in zip(images, values, strict=True)])
    assert (function(images, torch.tensor(values).float()).double() - expected).abs().max() <= tolerance


def test_a_random_convolution_is_scipys_stretched_to_the_full_range():
    images, kernels = torch.randint(256, (2, 3, 7, 7), dtype=torch.uint8), torch.randn(2, 3, 3, 5, 5)
    outputs = transforms.random_convolution(images, kernels.flatten(1))
    for image, kernel, output in zip(images.double().numpy(), kernels.double().numpy(), outputs.numpy(), strict=True):
        maps = np.stack([sum(map(partial(ndimage.correlate, mode="nearest"), image, row)) for row in kernel])
        assert abs(output - 255 * (maps - maps.min()) / np.ptp(maps)).max() < 0.51


@pytest.mark.parametrize("setting", ["domains", "few_shot"])
@pytest.mark.parametrize("name", augmentation.AUGMENTATIONS)
def test_a_gpus_whole_batches_get_the_loaders_changes(setting, name, monkeypatch):
    kind, options = (GeneratedDomains, {"target": "ink"}) if setting == "domains" else (GeneratedFewShot, {"ways": 2})
    options |= {"batch_size": 96} if setting == "domains" else {"batch_size": 16, "queries": 2}
    module = kind(**GLYPHS, **options, augment=name)
    module.trainer = pl.Trainer(accelerator="cpu", max_steps=1, logger=False, precision="bf16-true")
    (expected,) = module.train_dataloader()
    monkeypatch.setattr(kind, "_feeds_a_gpu", True)
    with warnings.catch_warnings(action="ignore"):  # there is no memory to pin
        (loaded,) = module.train_dataloader()
    assert isinstance(loaded, Unaugmented)
    loaded = module.trainer.precision_plugin.convert_input(loaded)

    on_meta = move_data_to_device(loaded, ON_META)
    with staying_on_the_device():
        on_meta.augmented()
    batch = module.transfer_batch_to_device(loaded, torch.device("cpu"), 0)
    for ours, theirs in zip(tree_leaves(batch), tree_leaves(expected), strict=True):
        if isinstance(ours, torch.Tensor) and ours.ndim == 4:  # a threshold can enlarge a difference in rounding
            assert (ours.float() - theirs).abs().mean((1, 2, 3)).max() < 2
        else:
            assert np.array_equal(ours, theirs)


def test_the_jitter_has_the_distribution_of_torchvisions():
    image, rng = torch.randint(40, 200, (3, 4, 4), dtype=torch.uint8), np.random.RandomState(0)
    ours = torch.stack([changed(image, *augmentation.colour_jitter(rng, 3, 4)) for _ in range(400)]).float()
    theirs = torch.stack([v2.ColorJitter(0.3, 0.3, 0.3, 0.3)(image) for _ in range(400)]).float()
    for statistic in (lambda x: x.mean((1, 2, 3)), lambda x: x.std((1, 2, 3)), lambda x: x[:, 0, 0, 0] - x[:, 1, 0, 0]):
        assert stats.ks_2samp(statistic(ours), statistic(theirs)).pvalue > 0.01


def test_edges_are_darkest_where_the_sobel_gradient_is_largest():
    image = torch.randint(256, (1, 9, 9), dtype=torch.uint8)
    strength = np.hypot(*(ndimage.sobel(image[0].double().numpy(), axis, mode="nearest") for axis in (0, 1)))
    drawn = changed(image, (transforms.edges, [2, 0.8]))[0].numpy()
    by_strength = drawn.flatten()[strength.flatten().argsort()].astype(int)
    assert (np.diff(by_strength) <= 0).all()
    assert (by_strength[0] > 170, by_strength[-1]) == (True, 0)


@pytest.mark.parametrize("style", augmentation.STYLES)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_style_keeps_a_flat_image_flat(style, channels):
    for seed in range(5):
        output = changed(torch.full((channels, 6, 6), 200).byte(), style(np.random.RandomState(seed), channels))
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


@pytest.mark.parametrize("name", augmentation.AUGMENTATIONS)
def test_channels_that_are_no_colours_are_only_cropped_and_flipped(name):
    image = torch.arange(0, 250, 50, dtype=torch.uint8)[:, None, None].expand(5, 8, 8)
    for seed in range(20):
        assert torch.equal(augmentation.Augmentation(name).apply(image, np.random.RandomState(seed)), image)
