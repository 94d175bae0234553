"""The episodes of the sites setting, made sites, and the even sampling of classes."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from data_modules import DataError, FolderDomains, FolderSites
from data_modules.sampling.loading import BatchSlice
from data_modules.sampling.made_sites import as_made_site
from tests.data_modules import trees


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """Each lab has 30 images of one class, and 10 of each of two others."""
    root = trees.tree(tmp_path_factory.mktemp("labs"), "abc", ["rare", "scarce"], images=10)
    return trees.tree(root, "abc", ["common"], images=30)


def sites(root, **settings):
    return FolderSites(
        str(root), **{"image_size": 8, "target": "c", "site_images": 6, "eval_batch_size": 16} | settings
    )


def numbers_of(images, data):
    """Finds unchanged images among all of the data's, by their pixels."""
    every = data.cache[np.arange(len(data.index.names))]
    return np.array([int((every == image).flatten(1).all(1).nonzero()[0]) for image in images], int)


@pytest.mark.parametrize("count", [0, 1, 6, 45])
def test_each_test_image_is_scored_once_with_other_images_of_its_site(labs, count):
    data = sites(labs, site_images=count)
    batches = list(data.evaluation_batches("test"))
    scored = torch.cat([batch.ids for batch in batches]).tolist()
    assert sorted(scored) == [n for n, name in enumerate(data.index.names) if name.startswith("c/")]
    draws = [set(numbers_of(batch.site_images, data).tolist()) for batch in batches]
    for batch, drawn in zip(batches, draws, strict=True):
        assert len(drawn) == count
        assert drawn <= set(scored) - set(batch.ids.tolist())
    assert len(set(map(frozenset, draws))) > 3 or count < 2
    assert data.protocol().site_images == count


@pytest.mark.parametrize(("target", "split"), [("c", "val"), ("none", "val"), ("none", "test")])
def test_site_images_are_of_the_same_site_and_no_later_split(labs, target, split):
    data = sites(labs, target=target)
    allowed = np.concatenate([data.contents.splits["train"], data.contents.splits[split]])
    for batch in data.evaluation_batches(split):
        drawn = numbers_of(batch.site_images, data)
        assert len(drawn) == 6
        assert set(drawn) <= set(allowed) - set(batch.ids.tolist())
        assert len(set(data.index.domains[np.concatenate([drawn, batch.ids])])) == 1


def test_site_images_are_never_copies_of_scored_images_nor_of_their_group(labs, tmp_path):
    shutil.copytree(labs, root := tmp_path / "labs")
    shutil.copy(root / "c/rare/0.png", root / "c/rare/copy.png")
    paths = [path.relative_to(root) for path in sorted(root.rglob("*.png"))]
    rows = [f"{p.as_posix()},{p.parts[1]},{p.parts[0]},{p.parts[0]}{p.stem[-1]}" for p in paths]
    (root / "labels.csv").write_text("\n".join(["path,label,domain,group", *rows]))
    data = sites(root / "labels.csv", site_images=20)
    groups = np.array(data.index.groups)
    for batch in data.evaluation_batches("test"):
        assert not set(groups[numbers_of(batch.site_images, data)]) & set(groups[batch.ids.numpy()])
        assert not (batch.site_images[:, None] == batch.images).flatten(2).all(2).any()


def test_the_stress_test_takes_the_classes_that_have_enough_images_in_turn(labs):
    def classes(count):
        data = sites(labs, site_images=count, site_of_one_class=True)
        return [set(data.index.labels[numbers_of(b.site_images, data)]) for b in data.evaluation_batches("test")]

    assert classes(3) == [{0}, {1}, {2}, {0}]
    assert classes(12) == [{0}] * 4


@pytest.mark.parametrize("settings", [{"site_images": 50}, {"site_images": 31, "site_of_one_class": True}])
def test_a_target_with_too_few_images_is_refused_before_training(labs, settings):
    with pytest.raises(DataError, match=r"--data\.site_images"):
        sites(labs, **settings).setup("fit")


def test_training_episodes_have_even_classes_and_a_skewed_sample_of_their_site(labs):
    data = sites(labs, made_sites=0, augment=False, even_classes=True)
    episodes = data.training_batches()(BatchSlice(0, range(12 * 60)))
    sizes, largest_shares = set(), []
    for number, episode in enumerate(episodes):
        drawn = numbers_of(episode.site_images, data)
        used = np.concatenate([drawn, episode.ids])
        assert set(used) <= set(data.contents.splits["train"])
        assert set(data.index.domains[used]) == set(episode.domains.tolist()) == {number % 2}
        assert episode.labels.bincount().tolist() == [4, 4, 4]
        sizes.add(len(drawn))
        largest_shares += [np.bincount(data.index.labels[drawn]).max() / 16] if len(drawn) == 16 else []
    assert sizes == {2, 4, 8, 16}
    assert np.mean(largest_shares) > 0.6  # an even draw gives 0.46


def test_an_episode_depends_only_on_its_number(labs):
    whole, alone = (sites(labs).training_batches()(BatchSlice(1, items)) for items in (range(48, 96), range(72, 84)))
    torch.testing.assert_close(whole[2], alone[0], rtol=0, atol=0)
    with pytest.raises(DataError, match="multiple of 36"):
        sites(labs).check_shares(ranks=3, passes=1)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("size", [1, 48])
def test_all_images_of_a_made_site_get_the_same_change(channels, size):
    images = torch.randint(20, 200, (2, channels, size, size), dtype=torch.uint8)
    made = [as_made_site(images[[0, 1, 0]], np.random.RandomState(seed)) for seed in range(6)]
    for seed, site in enumerate(made):
        assert (site.shape, site.dtype) == ((3, *images.shape[1:]), torch.uint8)
        assert torch.equal(site[0], site[2])
        assert (site[1].int() - as_made_site(images[1:], np.random.RandomState(seed))[0]).abs().max() <= 1
    assert len({site.numpy().tobytes() for site in [images[[0, 1, 0]], *made]}) > 5


def test_even_classes_are_drawn_equally_often_and_each_class_goes_through_all_its_images(labs):
    data = FolderDomains(str(labs), image_size=8, target="c", even_classes=True)
    batch = data.training_batches()(BatchSlice(0, range(2 * 3 * 30)))
    assert set(Counter(zip(batch.domains.tolist(), batch.labels.tolist(), strict=True)).values()) == {30}
    assert set(batch.ids.tolist()) == set(data.contents.splits["train"])
