from collections import Counter

import numpy as np
import pytest
import torch

from data_modules import DataError, FolderFewShot, FolderFewShotDomains, GeneratedDomains, Omniglot
from data_modules.sampling.augmentation import Augmentation
from data_modules.sampling.loading import BatchSlice
from tests.data_modules import trees

SHAPE = {"ways": 3, "shots": 2, "queries": 2, "image_size": 8}


def identify(data):
    """A function from images to their names, found by their pixels."""
    pixels = data.cache[np.arange(len(data.index.names))]
    names = {image.numpy().tobytes(): name for image, name in zip(pixels, data.index.names, strict=True)}
    return lambda images: [tuple(names[image.numpy().tobytes()].split("/")) for image in images]


def test_labels_match_classes_and_no_image_is_in_both_sets(tmp_path):
    data = FolderFewShot(trees.tree(tmp_path, classes=16, images=5), **SHAPE)
    names_of, seen = identify(data), {split: Counter() for split in ("train", "val", "test")}
    for split, counts in seen.items():
        for episode in map(data.sampler(split), range(340)):
            names = names_of(torch.cat([episode.support_images, episode.query_images]))
            labels = torch.cat([episode.support_labels, episode.query_labels]).tolist()
            assert len(set(names)) == len(names) == 12
            assert len({(name[0], label) for name, label in zip(names, labels, strict=True)}) == 3
            counts.update(names)
    classes = [{name[0] for name in counts} for counts in seen.values()]
    assert [len(names) for names in classes] == [8, 4, 4]
    assert len(set.union(*classes)) == 16
    assert all(102 * 0.65 < count < 102 * 1.35 for count in seen["train"].values())  # 340 × 12 draws of 40 images


def test_training_follows_the_seed_and_evaluation_its_own(tmp_path):
    def first(split, **options):
        return FolderFewShot(trees.tree(tmp_path, classes=16, images=5), **SHAPE, **options).sampler(split)(5)

    assert torch.equal(first("train").query_images, first("train", eval_seed=1).query_images)
    assert not torch.equal(first("train").query_images, first("train", seed=1).query_images)
    assert torch.equal(first("test").query_images, first("test", seed=1, train_ways=4).query_images)
    assert not torch.equal(first("test").query_images, first("test", eval_seed=1).query_images)
    assert first("train", train_ways=6, train_queries=1).query_labels.tolist() == [0, 1, 2, 3, 4, 5]


def test_the_draws_are_the_same_in_every_release(tmp_path):
    """Stored scores are paired by episode number, so a change here would break them."""
    data = FolderFewShot(trees.tree(tmp_path, classes=16, images=5), **SHAPE)
    drawn = [f"{name[-2:]}/{file[0]}" for name, file in identify(data)(data.sampler("test")(0).support_images)]
    assert drawn == ["06/3", "06/4", "13/2", "13/0", "00/1", "00/0"]


@pytest.mark.parametrize(("sources", "support_size"), [(None, 2), (["b"], 1)])
def test_across_domains(tmp_path, sources, support_size):
    root = trees.tree(tmp_path, "abcd", classes=12, images=4)
    data = FolderFewShotDomains(root, target="c", sources=sources, **SHAPE)
    names_of, all_sources, query_domains = identify(data), set(sources or "abd"), set()
    for split in ("train", "val", "test"):
        for episode in map(data.sampler(split), range(20)):
            support, queries = names_of(episode.support_images), names_of(episode.query_images)
            (query_domain,) = {name[0] for name in queries}
            cells = Counter(name[:2] for name in support)
            assert set(cells.values()) == {2}
            assert not set(support) & set(queries)
            if split == "test":
                assert (query_domain, {domain for domain, _ in cells}) == ("c", all_sources)
                continue
            query_domains.add(query_domain)
            assert {domain for domain, _ in cells} == (all_sources - {query_domain} or all_sources)
            if support_size > 1:
                assert len({*zip([name[0] for name in support], episode.support_domains.tolist(), strict=True)}) == 2
    assert query_domains == all_sources


def test_a_class_too_small_in_one_domain_is_left_out_of_the_draws_that_need_it(tmp_path):
    root = trees.tree(tmp_path, "ab", classes=16, images=4)
    small = FolderFewShotDomains(root, target="b", **SHAPE).class_names("test")[0]
    for number in (1, 2, 3):
        (root / "b" / small / f"{number}.png").unlink()
    data = FolderFewShotDomains(root, target="b", **SHAPE)
    data.setup("fit")
    assert data.protocol().left_out == {"test": {small: "has 1 images in b and needs 2"}}
    assert small in data.describe()[2]
    drawn = {name[1] for n in range(20) for name in identify(data)(data.sampler("test")(n).query_images)}
    assert drawn == set(data.class_names("test")) - {small}
    with pytest.raises(DataError, match=f"test split has 4 classes, of which 3 .* {small} has 1 images in b"):
        FolderFewShotDomains(root, target="b", **SHAPE | {"ways": 4}).setup("fit")


def test_domain_batches_are_balanced_rotate_the_meta_target_and_use_each_image_once_a_round():
    data = GeneratedDomains(target="ink", classes=3, images_per_class=10, image_size=8, batch_size=9, augment=False)
    draw = data.training_batches()
    batches = [draw(BatchSlice(step, range(9 * step, 9 * step + 9))) for step in range(9)]
    assert [batch.meta_target for batch in batches] == [0, 1, 2] * 3
    assert sorted(torch.cat([batch.ids for batch in batches]).tolist()) == sorted(data.contents.splits["train"])
    for batch in batches:
        names = identify(data)(batch.images)
        assert batch.domains.bincount().tolist() == [3, 3, 3]
        assert [data.spec["sources"][domain] for domain in batch.domains] == [name[0] for name in names]
        assert [data.spec["classes"][label] for label in batch.labels] == [name[1] for name in names]

    data.augmentation = Augmentation(True)
    whole, half = (data.training_batches()(BatchSlice(0, items)).images for items in (range(9), range(4, 9)))
    assert torch.equal(whole[4:], half)
    assert not torch.equal(whole, batches[0].images)


@pytest.mark.slow
def test_omniglot_is_split_before_rotation(real_data):
    data = Omniglot(real_data)
    characters = {split: {label for label, _ in classes} for split, classes in data.classes.items()}
    assert [len(labels) for labels in characters.values()] == [1100, 100, 423]
    assert len(set.union(*characters.values())) == 1623
    assert [len(classes) for classes in data.classes.values()] == [4400, 400, 1692]

    episode, names_of = Omniglot(real_data, ways=40, queries=2).sampler("test")(0), identify(data)
    assert episode.query_images.shape == (80, 1, 28, 28)
    assert episode.query_images.float().mean() < 40  # light ink on black
    turns_seen = set()
    for images in torch.cat([episode.support_images, episode.query_images[::2], episode.query_images[1::2]], 1):
        for turns in range(4):
            try:
                names = names_of(images.rot90(-turns, (1, 2)).unsqueeze(1))
            except KeyError:
                continue
            assert len({name[:2] for name in names}) == 1
            turns_seen.add(turns)
            break
        else:
            pytest.fail("the images of a class are not all turned alike")
    assert turns_seen == {0, 1, 2, 3}
    with pytest.raises(DataError, match="has 20 images and needs 21"):
        Omniglot(real_data, shots=5, queries=16).setup("fit")


@pytest.mark.slow
def test_vinyals_lists(real_data):
    data = Omniglot(real_data, lists=real_data / "lists" / "omniglot_vinyals")
    assert [len(classes) for classes in data.classes.values()] == [4112, 688, 1692]
    assert "Gurmukhi/character42" in data.class_names("test")


def test_a_shortage_is_stated_for_every_split_that_has_it(tmp_path):
    root = trees.tree(tmp_path, classes=12, images=4)
    with pytest.raises(DataError, match="^The val split has 3 .* The test split has 3 .* needs 5.*--data.ways"):
        FolderFewShot(root, 8, queries=1).setup("fit")
    with pytest.raises(DataError, match="^The train split .* has 4 images and needs 16.*--data.train_queries"):
        FolderFewShot(root, 8, ways=3, queries=1, train_queries=15).setup("fit")
    FolderFewShot(root, 8, ways=3, queries=1, train_queries=15).setup("test")


def test_seven_classes_are_the_fewest_for_episodes(tmp_path):
    with pytest.raises(DataError, match="needs 7"):
        FolderFewShot(trees.tree(tmp_path, classes=6), 8, ways=2, queries=1).setup("fit")
    FolderFewShot(trees.tree(tmp_path, classes=7), 8, ways=2, queries=1).setup("fit")
