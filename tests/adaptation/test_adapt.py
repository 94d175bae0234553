"""`mnorm.adapt` on a user's own module. The sites are synthetic, except in the last test."""

import copy
import io
import subprocess
import sys
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision import datasets, transforms

import mnorm as library
from mnorm.adaptation.adapting import MOST_SOURCE_IMAGES
from mnorm.adaptation.correction import VARIANCE_FLOOR, scale_and_offset
from mnorm.adaptation.heads import move_head
from mnorm.adaptation.labelling import stratified_accuracy
from mnorm.adaptation.layers import ImageMoments
from mnorm.adaptation.source import LayerSource
from mnorm.adaptation.verdict import Verdict
from tests.adaptation.sites import CLASSES, Stripes, accuracy, as_picture, foggy, save_folder, stripes, trained

SOURCE = stripes(60, seed=1)[0]
SITE, SITE_LABELS = foggy(stripes(33, seed=2)[0]), stripes(33, seed=2)[1]
TEST = foggy(stripes(90, seed=3)[0]), stripes(90, seed=3)[1]
NOISE = torch.rand(32, 3, 16, 16, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.usefixtures("mnorm")


@pytest.mark.parametrize("source", [SOURCE, None], ids=["with source", "from running statistics"])
def test_it_mends_a_site_and_returns_a_plain_copy(source):
    model = trained().train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = library.adapt(model, SITE, source=source)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.training
    assert_close(model.state_dict(), before, rtol=0, atol=0)

    assert accuracy(model.eval(), *TEST) < 0.5
    assert result.is_adapted
    assert result.shift > 2
    assert accuracy(result.model, *TEST) > 0.95
    assert type(result.model) is Stripes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in result.model.modules())
    again = Stripes().eval()
    again.load_state_dict(result.model.state_dict())
    assert_close(again(SITE), result.model(SITE))


def test_the_model_opens_without_mnorm():
    model = nn.Sequential(*trained().body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), trained().head)
    torch.save(library.adapt(model, SITE, SOURCE).model, saved := io.BytesIO())
    assert b"mnorm" not in saved.getvalue()


@pytest.mark.parametrize(
    ("site", "verdicts"),
    [
        (stripes(32, seed=4)[0], [Verdict.LIKE_SOURCE]),
        (stripes(16, seed=4, labels=[1] * 16)[0], [Verdict.LIKE_SOURCE]),
        (torch.zeros(8, 3, 16, 16), [Verdict.BLANK]),
        (0.5 + 0.004 * NOISE[:8], [Verdict.BLANK]),
        (SITE[:1], [Verdict.ONE_IMAGE]),
        (SITE[:1].repeat(16, 1, 1, 1), [Verdict.ALL_ALIKE]),
        (foggy(stripes(16, seed=4, labels=[2] * 16)[0]), [Verdict.ONE_CLASS, Verdict.ALL_ALIKE]),
        (NOISE, [Verdict.SOMETHING_ELSE, Verdict.ALL_ALIKE, Verdict.ONE_CLASS]),
    ],
    ids=["source", "one class of it", "black", "grey with noise", "one image", "copies", "one class", "noise"],
)
def test_images_that_cannot_be_trusted_change_nothing(site, verdicts):
    result = library.adapt(model := trained(), site, SOURCE)
    assert result.verdict in verdicts
    assert not result.is_adapted
    assert result.model is not model
    assert_close(result.model(SITE), model(SITE), rtol=0, atol=0)


def test_blank_frames_among_good_ones_are_left_out():
    clean = library.adapt(trained(), SITE, SOURCE)
    mixed = library.adapt(trained(), torch.cat([SITE, torch.zeros(8, 3, 16, 16)]), SOURCE)
    assert_close(mixed.model.state_dict(), clean.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert max(mixed.to_label) < len(SITE)


def test_a_correction_follows_its_formula():
    rng = np.random.default_rng(0)
    group_means, group_variances = rng.normal(size=(2, 50)), rng.uniform(1, 2, (2, 50))
    shares, trust = np.array([0.25, 0.75]), 0.5
    source_mean = shares @ group_means
    source_variance = shares @ (group_variances + group_means**2) - source_mean**2
    # Of an offset that no mix of the groups can explain, all is the site's.
    offset, between = rng.normal(size=50), group_means[0] - group_means[1]
    offset -= between * (offset @ between) / (between @ between)
    site_mean, site_variance = source_mean + offset, 4 * source_variance

    def floats(values):
        return torch.tensor(values).float()

    source = LayerSource(floats(group_means), floats(group_variances + group_means**2), torch.ones(50))
    site = ImageMoments(floats(site_mean).expand(8, 50), floats(site_variance + site_mean**2).expand(8, 50))
    scale, shift = scale_and_offset(site, source, trust, doubt=0)
    variance_ratio = (4 + VARIANCE_FLOOR) / (1 + VARIANCE_FLOOR)
    trust *= 1 - 1 / (8 * max(np.mean(offset**2), np.log(variance_ratio) ** 2))
    expected_scale = variance_ratio ** (-trust / 2)
    assert_close(scale, torch.full((50,), expected_scale).float())
    assert_close(shift, floats(source_mean - expected_scale * (source_mean + trust * offset)), rtol=1e-3, atol=1e-4)


def test_a_site_that_differs_only_in_contrast_is_corrected():
    source = LayerSource(torch.zeros(1, 5), torch.ones(1, 5), spread=torch.ones(5))
    faded = ImageMoments(torch.zeros(32, 5), torch.full((32, 5), 0.2**2))
    scale, shift = scale_and_offset(faded, source, trust=1, doubt=0)
    assert_close(scale, torch.full((5,), 5.0), rtol=0.05, atol=0)
    assert_close(shift, torch.zeros(5))


def forms_of(images, labels, folder):
    """The same images, in each form that a user may have them."""
    save_folder(folder, images, labels)
    files = sorted(Path(folder).rglob("*.png"))
    data_set = datasets.ImageFolder(folder, transforms.ToTensor())
    batch = torch.stack([image for image, _ in data_set])
    return {
        "batch": batch,
        "batch and labels": [batch, labels],
        "batches": batch.split(7),
        "generator": ({"pixel_values": part} for part in batch.split(7)),
        "array": batch.numpy(),
        "Dataset": data_set,
        "Dataset of PIL images": datasets.ImageFolder(folder),
        "TensorDataset": TensorDataset(batch),
        "DataLoader": DataLoader(data_set, batch_size=5, shuffle=True),
        "folder": folder,
        "files": files,
        "bytes": [file.read_bytes() for file in files],
        "PIL images": [as_picture(image) for image in batch],
        "uint8 arrays": np.stack([np.array(as_picture(image)) for image in batch]),
    }


def test_every_form_of_the_images_gives_the_same_model():
    sites, sources = forms_of(SITE, SITE_LABELS, "site"), forms_of(*stripes(60, seed=1), "source")
    results = {
        form: library.adapt(trained(), sites[form], sources[form], transform=transforms.ToTensor()) for form in sites
    }
    for form, result in results.items():
        assert result.is_adapted, form
        assert_close(result.model(SITE), results["batch"].model(SITE), rtol=1e-3, atol=1e-3, msg=form)
    assert results["folder"].classes == CLASSES


def test_a_large_source_is_drawn_from_evenly_and_is_not_kept():
    images, labels = stripes(1500, seed=5, labels=[0] * 500 + [1] * 500 + [2] * 500)
    alive, most_alive = weakref.WeakSet(), []

    def batches():
        for batch in images.split(50):
            alive.add(batch := batch.clone())
            most_alive.append(len(alive))
            yield batch

    for source in (batches(), DataLoader(TensorDataset(images, labels), batch_size=64)):
        drawn = library.adapt(trained(), SITE, source).source_sample
        assert (len(drawn.images), drawn.total) == (MOST_SOURCE_IMAGES, 1500)
        assert labels[drawn.names].bincount().min() > MOST_SOURCE_IMAGES / 5
        assert_close(drawn.images, images[drawn.names])
    assert max(most_alive) <= 2
    part = DataLoader(TensorDataset(images), sampler=SubsetRandomSampler(range(450, 550)))
    assert library.adapt(trained(), SITE, part).source_sample.names == list(range(450, 550))


def test_autocast_inference_mode_and_half_precision_change_little():
    expected = library.adapt(trained(), SITE, SOURCE).model(SITE)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = library.adapt(trained(), SITE, SOURCE)
        library.adapt(trained(), SITE, SOURCE, labelled=(SITE, SITE_LABELS))
    assert_close(result.model(SITE).detach(), expected)
    half = library.adapt(trained().bfloat16(), SITE, SOURCE).model
    assert accuracy(half, TEST[0].bfloat16(), TEST[1]) > 0.95


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": nn.Sequential(nn.Conv2d(3, 2, 16), nn.Flatten())}, "no norm layer"),
        ({"model": Stripes(lambda channels: nn.GroupNorm(2, channels)), "source": None}, "as --source"),
        ({"model": Stripes().body}, "Give a classifier"),
        ({"model": Stripes().state_dict()}, "nn.Module"),
        ({"site": [as_picture(image) for image in SITE]}, "transform="),
        ({"site": SITE[:, :1]}, r"shape \(1, 16, 16\)"),
        ({"site": []}, "no images"),
        ({"site": "absent"}, "does not exist"),
        ({"site": SITE * torch.nan}, "not finite"),
        ({"source": SOURCE[:3]}, "only 3"),
        ({"classes": ["a", "b"]}, "3 classes"),
        ({"labelled": SITE}, "have a label"),
        ({"labelled": (SITE[:2], ["0", "cat"])}, "cat"),
        ({"labelled": (SITE[:3], [0, 1])}, "3 images and 2 labels"),
    ],
)
def test_a_refusal_names_its_cause(arguments, cause):
    with pytest.raises((library.ConfigError, library.DataError), match=cause):
        library.adapt(**{"model": trained(), "site": SITE, "source": SOURCE} | arguments)


def test_labels_choose_the_model_move_its_head_and_measure_it():
    first = library.adapt(trained(), SITE, SOURCE, classes=CLASSES)
    assert len(set(first.to_label)) == 20
    images, labels = SITE[first.to_label], SITE_LABELS[first.to_label]
    checked = library.adapt(trained(), SITE, SOURCE, labelled=(images, [CLASSES[n] for n in labels]), classes=CLASSES)
    assert checked.verdict == Verdict.ADAPTED_BY_LABELS
    for estimate, model in ((checked.accuracy, checked.model), (checked.original_accuracy, trained())):
        assert estimate.interval[0] <= accuracy(model, *TEST) <= estimate.interval[1]
    assert checked.accuracy.interval[0] > checked.original_accuracy.interval[1]
    assert not torch.equal(checked.model.head.weight, trained().head.weight)

    as_the_original_says = trained()(images).argmax(1)
    kept = library.adapt(trained(), SITE, SOURCE, labelled=(images, as_the_original_says))
    assert (kept.verdict, kept.is_adapted) == (Verdict.KEPT_BY_LABELS, False)
    assert len(as_the_original_says.unique()) == 1  # which gives the head nothing to learn
    assert ["last layer" in str(result) for result in (first, checked, kept)] == [False, True, False]


def test_labels_that_were_learned_by_heart_do_not_raise_the_expected_accuracy():
    wide = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(768, 3))
    site, labels = 10 * torch.randn(30, 3, 16, 16), torch.randint(3, (30,))
    result = library.adapt(wide, site, 10 * torch.randn(30, 3, 16, 16), labelled=(site, labels))
    assert accuracy(result.model, site, labels) == 1
    assert result.accuracy.interval[0] < 1 / 3 < result.accuracy.interval[1]


def test_the_interval_allows_for_drawing_hard_images_more_often():
    from mnorm.analysis.intervals import wilson_interval
    from mnorm.inference.adapting import _estimate

    rng, estimates = np.random.default_rng(0), []
    shares, accuracies, counts = np.array([0.1, 0.2, 0.7]), np.array([0.3, 0.6, 0.95]), [8, 6, 6]
    strata, truth = np.repeat(range(3), counts), shares @ accuracies
    for _ in range(400):
        is_right, site_strata = rng.random(20) < accuracies[strata], rng.choice(3, 100, p=shares)
        estimates.append(_estimate(stratified_accuracy(is_right, strata, site_strata), [""] * 20))
    assert np.mean([estimate.mean for estimate in estimates]) == pytest.approx(truth, abs=0.015)  # a plain mean: 0.585
    assert np.mean([estimate.interval[0] <= truth <= estimate.interval[1] for estimate in estimates]) >= 0.95
    # With labels of only the hard tenth of the site, the rest is unknown.
    low, high = _estimate(
        stratified_accuracy(np.ones(8, bool), strata[:8], np.repeat([0, 2], [10, 90])), [""] * 8
    ).interval
    assert (low < 0.1, high) == (True, 1)
    # Twenty images of two patients say as little as two images.
    all_right = stratified_accuracy(np.ones(20, bool), strata, strata)
    assert _estimate(all_right, ["a", "b"] * 10).interval == pytest.approx(wilson_interval(2, 2).interval)


def test_a_head_with_one_logit_moves_as_its_twin_with_two():
    one, two, features, labels = nn.Linear(4, 1), nn.Linear(4, 2), torch.randn(10, 4), torch.arange(10) % 2
    two.load_state_dict({key: torch.cat([0 * value, value]) for key, value in one.state_dict().items()})
    logits = two(features).detach()
    for head in (one, two):
        move_head(head, features, logits, labels)
    assert_close(one(features), two(features).diff(dim=1))


def test_the_report_has_the_verdict_and_keeps_names_as_text():
    classes = ["<script>", "a&b", "c"]
    result = library.adapt(trained(), SITE, SOURCE, classes=classes)
    result.save_report("site.html")
    page = Path("site.html").read_text(encoding="utf-8")
    changed = (trained()(SITE).argmax(1) != result.model(SITE).argmax(1)).sum()
    assert "The model was adapted" in page
    assert f"{changed} of 33 changed" in page
    assert "<script>" not in page
    assert page.count("data:image/jpeg") == 2 * 12 + min(changed, 24)
    library.adapt(trained(), torch.zeros(4, 3, 16, 16)).save_report("site.html")  # its own file may be replaced
    assert "blank" in Path("site.html").read_text(encoding="utf-8")
    Path("mine.html").write_text("mine")
    with pytest.raises(library.ConfigError, match="mine.html"):
        result.save_report("mine.html")


@pytest.mark.slow
def test_the_package_needs_neither_lightning_nor_timm():
    code = "import sys, mnorm.adaptation.labelling; sys.exit(bool({'timm', 'pytorch_lightning'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(library.__file__).parents[1])


@pytest.mark.slow
@pytest.mark.parametrize("maker", ["timm", "transformers"])
def test_a_published_classifier_gets_its_answers_back_on_spoiled_real_photos(real_data, maker):
    with zipfile.ZipFile(real_data / "miniimagenet_sample.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.lower().endswith((".jpg", ".png")))[::30]
        photos = [Image.open(archive.open(name)).convert("RGB") for name in names]
    if maker == "timm":
        model = timm.create_model("resnet18.tv_in1k", pretrained=True).eval()
        transform, as_input = None, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        spoiled = [photo.point(lambda level: 110 + level / 10) for photo in photos[64:]]
    else:
        transformers = pytest.importorskip("transformers")
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        transform = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50")

        def as_input(photo):
            return torch.as_tensor(transform(photo)["pixel_values"][0])

        # Fog hardly troubles this network, and coarse pixels do.
        spoiled = [photo.resize((56, 56)).resize((224, 224), Image.Resampling.NEAREST) for photo in photos[64:]]
    result = library.adapt(model, spoiled[:32], photos[:64], transform=transform)
    assert result.classes[1].startswith("goldfish")

    @torch.no_grad()
    def labels(network, images):
        output = network(torch.stack([as_input(image) for image in images]))
        return getattr(output, "logits", output).argmax(1)

    unspoiled = labels(model, photos[96:])
    before, after = ((labels(network, spoiled[32:]) == unspoiled).float().mean() for network in (model, result.model))
    assert after > before + 0.1, result
