"""Which images of a site's episode each kind of norm is trained on, and with what."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from mnorm.algorithms import SiteAdaptation
from tests.algorithms.tasks import batch_for, model_for, spec_for


def two_episodes(model):
    return [batch_for(model)._replace(domains=torch.full((6,), source)) for source in (2, 0)]


@pytest.mark.parametrize(("norm", "unadapted"), [("frozen", 6), ("metanorm_site", 2), ("metabn", 0)])
@pytest.mark.parametrize("jointly", [True, False])
def test_each_image_counts_once_with_its_own_site_images_or_with_none(norm, unadapted, jointly, monkeypatch):
    monkeypatch.setattr(SiteAdaptation, "runs_episodes_jointly", jointly)
    model = model_for("site_adaptation", norm).eval()
    batch = two_episodes(model)
    logits = [
        model(image, None if place < unadapted else model.adapt(episode.site_images))
        for episode in batch
        for place, image in enumerate(episode.images.split(1))
    ]
    expected = cross_entropy(torch.cat(logits), torch.cat([episode.labels for episode in batch]))
    assert_close(model.losses(batch).cross_entropy, expected)


@pytest.mark.parametrize(("stage", "unadapted"), [("fit", [0, 2, 4]), ("validate", []), ("test", [])])
def test_only_the_calibration_gets_features_without_the_site_images(stage, unadapted):
    model = model_for("site_adaptation", "metanorm_site").eval()
    model.trainer = SimpleNamespace(state=SimpleNamespace(fn=stage))
    batch = batch_for(model)
    expected = model.features(batch)
    without_site = model.features(batch._replace(site_images=None))
    assert not torch.allclose(expected, without_site)
    expected[unadapted] = without_site[unadapted]

    scores = model.validation_step(batch, 0)["scores"]
    assert_close(scores.features, expected)
    assert_close(scores.logits, model.logits(batch))


def test_episodes_run_jointly_only_where_that_is_known_to_change_nothing():
    spec, own = spec_for("site_adaptation"), torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Flatten())
    assert SiteAdaptation(spec, norm="metabn", backbone="conv4").runs_episodes_jointly
    assert not SiteAdaptation(spec, norm="metabn", backbone=own).runs_episodes_jointly
    assert not SiteAdaptation(spec, norm="tasknorm_r", backbone="conv4").runs_episodes_jointly


def test_the_ranks_matter_only_from_scratch():
    assert not model_for("site_adaptation", "metanorm_site").depends_on_ranks
    assert SiteAdaptation(spec_for("site_adaptation"), norm="metanorm_site", backbone="conv4").depends_on_ranks


def test_adabn_is_trained_as_cbn():
    losses = []
    for norm in ("cbn", "adabn"):
        torch.manual_seed(0)
        model = model_for("site_adaptation", norm).train()
        losses.append((model.losses(two_episodes(model)).cross_entropy, model.state_dict()))
    assert_close(*losses, rtol=0, atol=0)


def test_a_penalty_on_the_features_gets_each_images_label_and_source():
    class Penalized(SiteAdaptation):
        def feature_penalty(self, features, labels, domains):
            assert features.shape == (12, self.num_features)
            return (labels * domains).sum()

    model = Penalized(spec_for("site_adaptation"), norm="metanorm_site", backbone="conv4", filters=2).double()
    first, second = two_episodes(model)
    assert model.losses([first, second._replace(labels=torch.zeros(6, dtype=torch.long))]).penalty == 2 * 6
