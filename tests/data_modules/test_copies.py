"""Copies and groups never stand on both sides of a split or an episode. The tests know them from how they made them."""

import io
import json
from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
import torch
from PIL import Image

from data_modules import (
    PACS,
    DataError,
    FolderClasses,
    FolderDomains,
    FolderFewShot,
    FolderFewShotDomains,
    MetaDataset,
    Omniglot,
    TorchDomains,
)
from data_modules.batches import SPLITS
from data_modules.copies import find_duplicate_groups, find_resaved, pixel_hashes
from tests.data_modules import trees

FORMATS = ("png", "bmp", "tiff")


def table(folder, rows):
    """Rows of (picture, label, domain, group, split). A picture that comes again is saved in another format."""
    lines, uses = ["path,label,domain,group,split"], Counter()
    for picture, *cells in rows:
        name = f"{picture}_{uses[picture]}.{FORMATS[uses[picture] % 3]}"
        uses[picture] += 1
        trees.picture(str(picture)).save(folder / name)
        lines.append(",".join(map(str, [name, *cells])))
    used = [any(row[column] != "" for row in rows) for column in range(5)]
    text = "\n".join(",".join(cell for cell, keep in zip(line.split(","), used) if keep) for line in lines)  # noqa: B905
    (folder / "list.csv").write_text(text)
    return folder / "list.csv"


def pictures(data, split):
    return [data.index.names[number].rpartition("/")[2].rpartition("_")[0] for number in data.contents.splits[split]]


def pictures_in(images, rows):
    """Which picture each of a batch's images is, by its pixels."""
    known = {np.asarray(trees.picture(str(row[0]))).tobytes(): row[0] for row in rows}
    return [known[image.permute(1, 2, 0).numpy().tobytes()] for image in images]


def assert_apart(data, group_of=lambda picture: picture):
    for first, second in combinations(SPLITS, 2):
        assert not set(map(group_of, pictures(data, first))) & set(map(group_of, pictures(data, second)))


def test_units_follow_chains_of_hashes_and_groups():
    hashes = np.array([[1, 10], [2, 10], [3, 30], [4, 40], [4, 50], [10, 60]])
    duplicate_groups = find_duplicate_groups(hashes, ["", "p", "p", "", "", ""])
    assert [np.flatnonzero(duplicate_groups == unit).tolist() for unit in dict.fromkeys(duplicate_groups)] == [
        [0, 1, 2],
        [3, 4],
        [5],
    ]


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_split_takes_copies_whole_and_loses_no_image(tmp_path, seed):
    rows = [(f"{label}{n}", label, "", "", "") for label in "ab" for n in range(20) for _ in range(1 + n % 3)]
    data = FolderClasses(table(tmp_path, rows), 8, split_seed=seed)
    assert_apart(data)
    counts = data.protocol().images
    assert sum(counts.values()) == len(rows) == 78
    assert all(10 <= counts[split] <= 14 for split in ("val", "test"))  # 15% of 39, twice
    assert data.protocol().test_images_trained_on is None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target", ["none", "z"])
def test_patients_who_span_classes_and_domains_are_drawn_whole(tmp_path, seed, target):
    rows = [(f"p{p}-{c}{d}", c, d, f"p{p}", "") for p, c, d in product(range(10), "ab", "xy")]
    rows += [(f"q{q}-{c}z", c, "z", f"q{q}", "") for q, c in product(range(4), "ab")]
    data = FolderDomains(table(tmp_path, rows), 8, target=target, split_seed=seed)
    data.setup("fit")
    assert_apart(data, lambda picture: picture.partition("-")[0])
    assert sum(data.protocol().images.values()) == len(rows)


@pytest.mark.parametrize("seed", range(4))
def test_a_group_with_most_of_the_images_is_trained_on(tmp_path, seed):
    rows = [(f"{c}{n}", c, "", f"{c}{min(n, 2)}", "") for c in "ab" for n in range(20)]
    data = FolderClasses(table(tmp_path, rows), 8, split_seed=seed)
    assert data.protocol().images == {"train": 36, "val": 2, "test": 2}


def test_where_given_splits_overlap_the_later_split_keeps_the_image(tmp_path):
    given = {"train": "0 1 2 3 v t", "val": "4 v t u", "test": "t t u 5"}
    rows = [(f"{c}{name}", c, "", "", split) for c in "ab" for split in SPLITS for name in given[split].split()]
    data = FolderClasses(table(tmp_path, rows), 8)
    assert [sorted(p[1] for p in pictures(data, split) if p[0] == "a") for split in SPLITS] == [
        ["0", "1", "2", "3"],
        ["4", "v"],
        ["5", "t", "t", "u"],
    ]
    assert data.protocol().copies_left_out == {"train": 4, "val": 4}

    leaking = FolderClasses(tmp_path / "list.csv", 8, keep_apart=False).protocol()
    assert (leaking.images["train"], leaking.test_images_trained_on) == (12, 6)
    assert leaking.test_set() == data.protocol().test_set()


def test_a_training_split_of_nothing_but_copies_is_refused(tmp_path):
    rows = [(f"{c}{n}{split == 'test'}", c, "", "", split) for c, n, split in product("ab", range(3), SPLITS)]
    with pytest.raises(DataError, match="train split.*copies"):
        FolderClasses(table(tmp_path, rows), 8).setup("fit")


def test_images_marked_as_held_out_are_never_trained_on(tmp_path):
    marks = {"x": ["train"] * 5 + ["test"], "y": ["train", "val", "test"], "z": ["train", "test"]}
    rows = [(f"{mark}{d}{c}{n}", c, d, "", mark) for d in marks for c in "ab" for n, mark in enumerate(marks[d])]
    data = FolderDomains(table(tmp_path, rows), 8, target="z")
    assert {picture[:5] for picture in pictures(data, "train")} == {"train"}
    assert [picture[:4] for picture in pictures(data, "val")] == ["trai", "valy", "valy"]
    assert len(pictures(data, "test")) == 4

    held_out = table(tmp_path, [(f"{c}{n}", c, "", "", "test") for c in "abcdefg" for n in range(3)])
    for module in (FolderClasses, FolderFewShot):
        with pytest.raises(DataError, match="--data.split_folders false"):
            module(held_out, 8).protocol()
        assert "split_seed" in module(held_out, 8, split_folders=False).protocol().split_rule


def test_a_datasets_copies_of_the_target_leave_the_sources():
    items = [(trees.picture(f"{d}{n}"), n % 2, d) for d in "xy" for n in range(10)]
    data = TorchDomains([*items, (items[-1][0].copy(), 1, "x")], 8, target="y")
    assert 20 not in np.concatenate(list(data.contents.splits.values()))
    assert data.protocol().images["test"] == 10


def assert_episodes_apart(data, rows, queries, group_of=lambda picture: picture):
    """Returns the support sets that were drawn."""
    label_of, supports = {row[0]: row[1] for row in rows}, set()
    for split in SPLITS:
        for episode in map(data.sampler(split), range(30)):
            support, asked = pictures_in(episode.support_images, rows), pictures_in(episode.query_images, rows)
            assert not set(map(group_of, support)) & set(map(group_of, asked))
            assert episode.query_labels.bincount().tolist() == [queries] * episode.ways
            labels = torch.cat([episode.support_labels, episode.query_labels]).tolist()
            assert len({*zip(map(label_of.get, support + asked), labels, strict=True)}) == episode.ways
            supports.add(frozenset(map(group_of, support)))
    return supports


def test_no_query_is_a_copy_of_a_support_image(tmp_path):
    """Only the two single pictures, as the support set, leave five queries."""
    rows = [(f"{c}-{n}", c, "", "", "") for c in range(8) for n in (0, 1, 2, 2, 2, 2, 2)]
    assert_episodes_apart(FolderFewShot(table(tmp_path, rows), 8, ways=2, shots=2, queries=5), rows, 5)
    with pytest.raises(DataError, match="copies"):
        FolderFewShot(tmp_path / "list.csv", 8, ways=2, shots=3, queries=1).setup("fit")


def test_groups_that_span_the_classes_of_an_episode_take_turns_as_support(tmp_path):
    rows = [
        (f"{split}{p}-{c}{n}", f"{split}{c}", "", f"{split}{p}", split)
        for split, c, p, n in product(SPLITS, "abc", range(3), range(3))
    ]
    data = FolderFewShot(table(tmp_path, rows), 8, ways=3, shots=3, queries=4)
    assert len(assert_episodes_apart(data, rows, 4, lambda picture: picture.partition("-")[0])) == 9


def test_across_domains_no_query_shows_an_object_of_the_support_set(tmp_path):
    rows = [(f"{c}{n}-{d}", c, d, f"{c}{n}", "") for c, d, n in product(range(8), "xyz", range(3))]
    data = FolderFewShotDomains(table(tmp_path, rows), 8, target="z", ways=2, queries=2)
    assert_episodes_apart(data, rows, 2, lambda picture: picture.partition("-")[0])


def test_a_copy_in_a_test_class_leaves_the_training_class(tmp_path):
    rows = [(f"{split}{c}{n}", f"{split}{c}", "", "", split) for split, c, n in product(SPLITS, "ab", range(2))]
    rows.insert(0, ("testa0", "traina", "", "", "train"))
    data = FolderFewShot(table(tmp_path, rows), 8, ways=2, queries=1)
    assert_apart(data)
    assert (data.protocol().copies_left_out, len(pictures(data, "test"))) == ({"train": 1}, 4)
    assert "testa0" not in {p for n in range(20) for p in pictures_in(data.sampler("train")(n).query_images, rows)}


def test_an_episode_without_a_conflict_is_drawn_as_if_there_were_no_copies(tmp_path):
    rows = [(f"{c}-{min(n, 6)}", c, "", "", "") for c in range(8) for n in range(8)]
    modules = [FolderFewShot(table(tmp_path, rows), 8, ways=2, queries=2, keep_apart=keep) for keep in (True, False)]
    conflicts = 0
    for ours, plain in zip(*(map(module.sampler("test"), range(40)) for module in modules), strict=True):
        has_conflict = bool(set(pictures_in(plain.support_images, rows)) & set(pictures_in(plain.query_images, rows)))
        assert torch.equal(ours.query_images, plain.query_images) != has_conflict
        conflicts += has_conflict
    assert 0 < conflicts < 20
    assert modules[0].protocol().test_set() != modules[1].protocol().test_set()


def test_copies_that_no_episode_can_part_leave_the_test_set_as_it_is(tmp_path):
    rows = [(f"{c}{d}{min(n, 1)}", c, d, "", "") for c, d, n in product(range(8), "xyz", range(3))]
    ours, plain = (
        FolderFewShotDomains(table(tmp_path, rows), 8, target="z", ways=2, queries=2, keep_apart=keep)
        for keep in (True, False)
    )
    assert ours.protocol().copies
    assert ours.protocol().test_set() == plain.protocol().test_set()
    assert all(
        torch.equal(ours.sampler("test")(n).query_images, plain.sampler("test")(n).query_images) for n in range(9)
    )


def test_a_rotated_image_is_no_copy(tmp_path):
    for part, characters in (("images_background", "ab"), ("images_evaluation", "c")):
        trees.tree(tmp_path / part, ["Greek"], list(characters), images=2)
    for split, character in zip(SPLITS, "abc", strict=True):
        (tmp_path / f"{split}.txt").write_text("".join(f"Greek/{character}/rot{turn:03}\n" for turn in (0, 90, 180)))
    sampler = Omniglot(tmp_path, lists=tmp_path, ways=3, queries=1).sampler("test")
    plain = Omniglot(tmp_path, lists=tmp_path, ways=3, queries=1, keep_apart=False).sampler("test")
    assert all(torch.equal(sampler(number).query_images, plain(number).query_images) for number in range(10))
    assert len({sampler(number).support_images.sum().item() for number in range(20)}) == 4  # 0 to 3 first drawings


def test_broken_images_are_no_copies_of_each_other(tmp_path):
    root = trees.tree(tmp_path, classes=2, images=6)
    for path in root.glob("*/0.png"):
        path.write_text("<html>")
    Image.new("RGB", (8, 8)).save(root / "class 00" / "black.png")
    assert FolderClasses(root, 8, skip_broken=True).protocol().copies is None


def photo(name):
    return trees.picture(str(name), 6).resize((128, 128), Image.Resampling.BICUBIC)


def as_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def resaved_among(images):
    """Of (S, S, C) arrays."""
    pixels = np.clip(images, 0, 255).round().astype(np.uint8)
    return find_resaved(torch.from_numpy(pixels).permute(0, 3, 1, 2), pixel_hashes(pixels)[:, 0])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_saved_and_resized_versions_are_linked_in_any_order(mode):
    versions = [
        (number, np.atleast_3d(version.resize((64, 64))))
        for number, image in enumerate(photo(number).convert(mode) for number in range(12))
        for version in (image, as_jpeg(image, 95), as_jpeg(image, 75), image.resize((90, 70)), image.resize((300, 300)))
    ]
    for seed in range(2):
        numbers, images = zip(*(versions[n] for n in np.random.default_rng(seed).permutation(60)), strict=True)
        duplicate_groups = find_duplicate_groups(pixel_hashes(images), pairs=resaved_among(images))
        assert np.array_equal(np.equal.outer(duplicate_groups, duplicate_groups), np.equal.outer(numbers, numbers))


@pytest.mark.parametrize("case", ["defect", "hue", "noise", "fixed camera", "dark", "dot", "tiny"])
def test_distinct_images_that_are_nearly_alike_are_not_linked(case):
    rng, scene = np.random.default_rng(0), np.asarray(photo("scene").resize((64, 64)), float)
    part, spot, dots = np.full((64, 64, 3), 40.0), np.zeros((64, 64, 1)), np.zeros((2, 64, 64, 1))
    part[16:48, 16:48], spot[30:33, 30:33], dots[:, 30:36, 30:36], dots[1, 36, 30:33] = 180, 1, 255, 50
    images = {
        "defect": [part, part - 50 * spot],
        "hue": [part, part + np.roll(spot, 2, (0, 1)) * [60, -30, 0]],  # as bright as before
        "noise": part + rng.normal(0, 2, (3, 64, 64, 3)),
        "fixed camera": scene + rng.normal(0, 1, (30, 64, 64, 3)),
        "dark": [scene / 40, scene / 40 + 3 * spot],
        "dot": dots,
        "tiny": [scene[:16, :16], scene[:16, :16] + 1],
    }
    assert resaved_among(images[case]) == []


def test_a_resaved_target_image_leaves_the_sources_but_not_those_of_a_benchmark(tmp_path):
    for domain, label, number in product(trees.PACS_DOMAINS, ["dog", "elephant", "giraffe"], range(3)):
        (tmp_path / domain / label).mkdir(parents=True, exist_ok=True)
        photo((domain, label, number)).save(tmp_path / domain / label / f"{number}.png")
    photo(("sketch", "dog", 0)).resize((100, 100)).save(tmp_path / "photo/dog/again.jpg", quality=85)
    for _ in ("found", "cached"):
        data = FolderDomains(tmp_path, 32, target="sketch")
        used = [data.index.names[number] for split in SPLITS for number in data.contents.splits[split]]
        assert set(data.index.names) - set(used) == {"photo/dog/again.jpg"}
    assert FolderDomains(tmp_path, 32, target="sketch", keep_apart=False).protocol().copies is None
    assert PACS(tmp_path, image_size=32, target="sketch").protocol().copies is None


def test_meta_dataset_drops_copied_queries_and_training_classes(tmp_path):
    (folder := tmp_path / "dtd").mkdir()
    spec = {
        "__class__": "DatasetSpecification",
        "class_names": {number: f"c{number}" for number in range(16)},
        "images_per_class": dict.fromkeys(range(16), 6),
        "classes_per_split": {"TRAIN": 6, "VALID": 5, "TEST": 5},
        "file_pattern": "{}.tfrecords",
    }
    (folder / "dataset_spec.json").write_text(json.dumps(spec))
    for number in range(16):  # the first class is the last again
        images = [trees.picture(f"{number % 15}/{min(n, 3)}") for n in range(6)]
        trees.write_records(folder / f"{number}.tfrecords", images, label=1)
    data = MetaDataset(tmp_path, image_size=8, **{f"{split}_sources": ["dtd"] for split in SPLITS})
    assert data.protocol().copies_left_out == {"train": 6}
    assert data.sampler("train").groups == {"dtd": [[1, 2, 3, 4, 5]]}
    episodes = [data.evaluation_batches("test")[number][0] for number in range(5)]
    for episode in episodes:
        assert not (episode.query_images[:, None] == episode.support_images).flatten(2).all(2).any()
    assert min(len(episode.query_labels) for episode in episodes) < 15
