import io
import json
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from PIL import Image

from data_modules import DataError, MetaDataset
from data_modules.datasets.meta_dataset.records import RecordFile
from data_modules.datasets.meta_dataset.specs import SourceSpec, read_spec
from data_modules.sampling.meta_dataset import LargestEpisode, draw_episode, usable_groups
from tests.data_modules import trees

SPLITS = ("train", "val", "test")
PUBLISHED_CLASSES = {
    "ilsvrc_2012": [712, 158, 130],
    "omniglot": [883, 81, 659],
    "aircraft": [70, 15, 15],
    "cu_birds": [140, 30, 30],
    "dtd": [33, 7, 7],
    "quickdraw": [241, 52, 52],
    "fungi": [994, 200, 200],
    "vgg_flower": [71, 15, 16],
    "traffic_sign": [0, 0, 43],
    "mscoco": [0, 40, 40],
}


def real_spec(real_data, name):
    return read_spec(real_data / "lists" / "meta_dataset" / f"{name}_dataset_spec.json")


@pytest.mark.parametrize("name", PUBLISHED_CLASSES)
def test_episodes_of_the_real_specs_keep_the_rules(real_data, name):
    spec, rng = real_spec(real_data, name), np.random.RandomState(0)
    assert [len(spec.classes(split)) for split in SPLITS] == PUBLISHED_CLASSES[name]
    assert len({class_id for split in SPLITS for class_id in spec.classes(split)}) == sum(PUBLISHED_CLASSES[name])
    groups = usable_groups(spec, "test")
    for _ in range(5 if name == "quickdraw" else 60):
        draws = draw_episode(spec, groups, LargestEpisode(), rng)
        classes = {draw.class_id for draw in draws}
        assert 5 <= len(draws) == len(classes) <= 50
        assert classes <= set(spec.classes("test"))
        assert sum(len(draw.support) for draw in draws) <= 500
        for draw in draws:
            images = [*draw.support, *draw.queries]
            assert len(draw.queries) == min(10, min(spec.sizes[class_id] for class_id in classes) // 2)
            assert len(draw.queries) < len(set(images)) == len(images)
            assert max(images) < spec.sizes[draw.class_id]
        if name == "omniglot":
            assert len({spec.names[class_id].rpartition("-")[0] for class_id in classes}) == 1
        if name == "ilsvrc_2012":
            assert any(classes == set(group) or (len(classes) == 50 and classes < set(group)) for group in groups)


def test_the_hierarchies(real_data):
    assert [len(real_spec(real_data, "ilsvrc_2012").groups[split]) for split in SPLITS] == [113, 18, 15]
    assert [len(real_spec(real_data, "omniglot").groups[split]) for split in SPLITS] == [25, 5, 20]


def test_shots_follow_the_papers_formula_in_a_worked_case():
    class Fixed:
        """b = 0.5; the first class gets u = ln 2 and the others 0."""

        def randint(self, low, high=None):
            return 0 if high is None else low

        def permutation(self, items):
            return np.arange(items) if np.isscalar(items) else np.array(items)

        def uniform(self, low=0, high=1, size=None):
            return 0.5 if size is None else np.array([high, 0, 0, 0, 0])

    spec = SourceSpec({}, dict(enumerate([200, 100, 50, 30, 12])), {})
    draws = draw_episode(spec, [[0, 1, 2, 3, 4]], LargestEpisode(), Fixed())
    # Q = 6. Budget = 51 + 48 + 23 + 13 + 4 = 139. Shares of 134: 400, 100, 50, 30 and 12 in 592.
    assert [(len(draw.support), len(draw.queries)) for draw in draws] == [(91, 6), (23, 6), (12, 6), (7, 6), (3, 6)]


def test_records_of_another_writer_are_read_in_any_order(tmp_path):
    path = tmp_path / "0.tfrecords"
    trees.write_records(path, [Image.new("RGB", (10 + 90 * n, 10), (40 * n, 0, 0)) for n in range(5)], label=3)
    for _ in ("cold", "from saved offsets"):
        images = RecordFile(path, 5, tmp_path / "cache").read([4, 0, 2])
        assert [Image.open(io.BytesIO(image)).width for image in images] == [370, 10, 190]
    (saved,) = (tmp_path / "cache" / "offsets").iterdir()
    saved.write_bytes(bytes(saved.stat().st_size))
    assert RecordFile(path, 5, tmp_path / "cache").read([4, 0, 2]) == images
    with pytest.raises(DataError, match="has 5 records, and dataset_spec.json says 6"):
        RecordFile(path, 6, tmp_path / "cache").read([0])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="middle of a record"):
        RecordFile(path, 5, tmp_path / "cache").read([0])


def test_swapped_record_files_are_noticed(tmp_path):
    (folder := tmp_path / "dtd").mkdir()
    spec = {
        "__class__": "DatasetSpecification",
        "class_names": {number: f"c{number}" for number in range(15)},
        "images_per_class": dict.fromkeys(range(15), 2),
        "classes_per_split": {"TRAIN": 5, "VALID": 5, "TEST": 5},
        "file_pattern": "{}.tfrecords",
    }
    (folder / "dataset_spec.json").write_text(json.dumps(spec))
    for number in range(15):  # flat colours, so that the files have one size
        trees.write_records(folder / f"{number}.tfrecords", [Image.new("L", (8, 8), 140 + number)] * 2, label=1)
    sources = {f"{split}_sources": ["dtd"] for split in SPLITS}
    before = MetaDataset(tmp_path, **sources)
    state, protocol = before.state_dict(), before.protocol()
    trees.swap(folder / "0.tfrecords", folder / "14.tfrecords")
    (after := MetaDataset(tmp_path, **sources)).load_state_dict(state)
    assert after.protocol().fingerprint == protocol.fingerprint
    assert after.protocol().split_fingerprint != protocol.split_fingerprint
    with pytest.raises(DataError, match="2 of the test images .*: dtd/c14"):
        after.refuse_seen_images("test")


@pytest.mark.slow
def test_a_sources_episodes_do_not_depend_on_the_others_and_no_pixels_are_cached(meta_dataset_root, tmp_path):
    options = {"test_episodes": 2, "image_size": 8, "cache_dir": tmp_path}
    every, one = (MetaDataset(meta_dataset_root, test_sources=chosen, **options) for chosen in (None, ["dtd"]))
    assert len(every.test_dataloader()) == 26
    (episode,), (alone,) = (
        every.evaluation_batches("test")[every.parts("test")["dtd"][1]],
        one.evaluation_batches("test")[1],
    )
    assert torch.equal(episode.support_images, alone.support_images)
    assert [path.name for path in tmp_path.iterdir()] == ["offsets"]

    folder, found = meta_dataset_root / "dtd", {}
    for class_id in json.loads((folder / "dataset_spec.json").read_text())["class_names"]:
        for encoded in RecordFile(folder / f"{class_id}.tfrecords", 3, tmp_path).read(range(3)):
            found[Image.open(io.BytesIO(encoded)).tobytes()] = int(class_id)
    images = torch.cat([episode.support_images, episode.query_images]).permute(0, 2, 3, 1)
    labels = torch.cat([episode.support_labels, episode.query_labels]).tolist()
    pairs = {(found[image.numpy().tobytes()], label) for image, label in zip(images, labels, strict=True)}
    assert len(pairs) == episode.ways
    assert min(pairs)[0] >= 33 + 7  # test classes


@pytest.mark.slow
def test_records_of_the_real_omniglot_give_its_drawings(real_data, tmp_path):
    spec = real_data / "lists" / "meta_dataset" / "omniglot_dataset_spec.json"
    archives = [real_data / f"omniglot_images_{part}.zip" for part in ("background", "evaluation")]
    command = [sys.executable, "-m", "benchmarks.omniglot_records", spec, tmp_path, *archives]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)

    numbers = {name: number for number, name in json.loads(spec.read_text())["class_names"].items()}
    (stored,) = RecordFile(tmp_path / "omniglot" / f"{numbers['Angelic-character01']}.tfrecords", 20, tmp_path).read(
        [2]
    )
    with ZipFile(archives[1]) as archive:
        paper = np.array(Image.open(archive.open("images_evaluation/Angelic/character01/0965_03.png")))
    assert np.array_equal(np.array(Image.open(io.BytesIO(stored)).convert("L")) > 127, ~paper)  # white strokes

    sources = {f"{split}_sources": ["omniglot"] for split in SPLITS}
    (episode,) = MetaDataset(tmp_path, image_size=28, cache_dir=tmp_path, **sources).evaluation_batches("test")[0]
    assert 0.02 < episode.query_images.float().mean() / 255 < 0.2
