"""A run keeps its reading of the user's files, for as long as those stay the same."""

import json
import shutil
from pathlib import Path

import pytest

from data_modules.errors import DataError
from tests.command import results
from tests.data_modules import trees

FIT = (
    "fit --config folder_domains.yaml --model.pretrained null --model.backbone conv4 --model.filters 2 "
    "--model.norm cbn --model.probe_images null --data.image_size 16 --data.batch_size 4 --data.target c "
    "--trainer.max_steps 1 --run_dir run --data.root"
)
TEST = "test --ckpt_path run/checkpoints/best.ckpt --run_dir again"


def photos_and_their_table():
    trees.tree(Path("photos"), domains="abc", classes=["cat", "dog"], images=5)
    rows = [f"{path.relative_to('photos')},{path.parts[2]},{path.parts[1]}" for path in Path("photos").rglob("*.*")]
    shutil.copytree("photos", "listed")
    Path("listed/images.csv").write_text("\n".join(["path,label,domain", *sorted(rows)]))


def refuse(*args, **kwargs):
    raise DataError("A later reader would do something else here.")


@pytest.mark.parametrize("root", ["photos", "listed/images.csv"])
def test_a_later_reader_changes_neither_a_test_nor_a_resume_of_moved_data(mnorm, monkeypatch, root):
    photos_and_their_table()
    mnorm(FIT, root)
    before, stored = results("run"), json.loads(Path("run/images.json").read_text())
    for path, _, label, domain, *_ in stored["images"]:
        assert Path(path).parts[:2] == (stored["domain_names"][domain], stored["class_names"][label])
    assert {split: len(images) for split, images in stored["splits"].items()} == before["protocol"]["images"]

    Path("moved").mkdir()
    shutil.move(Path(root).parts[0], "moved")
    for step in ("storage.reading.add_folder", "storage.reading.add_table", "settings.base.find_duplicate_groups"):
        monkeypatch.setattr(f"data_modules.{step}", refuse)
    monkeypatch.setattr("data_modules.datasets.own_images.seeded_source_split", refuse)
    mnorm(TEST, f"--data.root moved/{root}")
    assert (results("again")["protocol"], results("again")["accuracy"]) == (before["protocol"], before["accuracy"])
    assert "resumed at step 1" in mnorm(f"fit --run_dir run --trainer.max_steps 2 --data.root moved/{root}")
    assert results("run")["protocol"] == before["protocol"]


def test_a_corrected_label_is_not_overruled(mnorm):
    photos_and_their_table()
    mnorm(FIT, "listed/images.csv")
    table = Path("listed/images.csv")
    table.write_text(table.read_text().replace(",dog,c", ",cat,c", 1))
    assert "began with" in mnorm.refused("fit --run_dir run --trainer.max_steps 2")
    mnorm(TEST)
    assert [line.split(",")[2] for line in Path("again/predictions.csv").read_text().splitlines()].count("cat") == 6


def test_a_damaged_index_is_refused_with_the_fix(mnorm):
    photos_and_their_table()
    mnorm(FIT, "photos")
    index = Path("run/images.json")
    index.write_bytes(index.read_bytes()[:200])
    assert "images.json is damaged" in mnorm.refused(TEST)
    index.unlink()
    mnorm(TEST)
    assert results("again")["protocol"] == results("run")["protocol"]
