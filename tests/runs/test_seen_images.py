"""Images are known by their content: no renaming or copying hides a test on training images, or a change of data."""

import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from PIL import Image

from data_modules import DataError, FolderDomains, FolderFewShot, Protocol
from mnorm.config.settings import Config
from mnorm.errors import ConfigError
from mnorm.migrations import _data_to_format_2
from mnorm.runs.resuming import refuse_other_images
from tests.command import checkpoint, results
from tests.data_modules import trees

SMALL = "--model.pretrained null --model.backbone conv4 --model.filters 2 --model.norm cbn --data.image_size 16"
FIT = f"fit {SMALL} --trainer.max_steps 1 --data.root mine --run_dir run"
FEW_SHOT = "--config folder_fewshot.yaml --data.ways 2 --data.queries 1 --data.val_episodes 1 --data.test_episodes 1"
BEST = "--ckpt_path run/checkpoints/best.ckpt"
CONFIG = Config(algorithm="protonet", dataset="folder_fewshot", seed_everything=0, model={}, data={}, trainer={})

FIRST_RELEASE_PROTOCOL = {  # what commit 8e0a8b7 gives for `files_that_the_first_release_could_not_read`
    "setting": "domains",
    "fingerprint": "9fd0c799efa66bdd",
    "training_split": "f50817f3216ed606",
    "target": "b",
    "sources": ["a"],
    "images": {"train": 5, "val": 1, "test": 6},
    "absent_classes": {"a": ["b0", "b1"], "b": ["a0", "a1"]},
    "eval_batch_size": 32,
    "preprocessing": {"size": 8, "channels": 3, "resample": "bicubic", "invert": False},
    "split_rule": "10% of each source held out with split_seed 0",
    "eval_seed": 0,
    "ignored_files": 1,
    "skipped_images": ["a/a0/0.heic"],
}


def split_folders(root, train="ab", val="cd", test="ef"):
    for split, classes in (("train", train), ("val", val), ("test", test)):
        trees.tree(root / split, classes=list(classes), images=2)
    return root


def test_a_run_leaves_out_the_copies_of_its_target_and_refuses_a_target_that_it_trained_on(mnorm):
    root = trees.tree(Path("mine"), "abc", classes=2, images=10)
    shutil.copy(root / "c" / "class 00" / "0.png", root / "a" / "class 00" / "copy.png")
    Image.open(root / "c" / "class 01" / "0.png").save(root / "a" / "class 01" / "copy.bmp")
    shutil.copy(root / "a" / "class 01" / "3.png", root / "b" / "class 01" / "copy.png")
    assert "copies" in mnorm(FIT, "--config folder_domains.yaml --data.target c --data.sources [a]")
    protocol = results("run")["protocol"]
    assert (sum(protocol["copies_left_out"].values()), protocol["images"]["test"]) == (2, 20)
    assert "test_images_trained_on" not in protocol
    assert "b/class 01/copy.png" in mnorm.refused("test", BEST, "--data.target b")


def test_a_new_image_of_a_group_that_was_trained_on_is_refused(tmp_path):
    trees.tree(tmp_path, "ab", classes=2)
    rows = ["path,label,domain,group"]
    rows += [f"{d}/class 0{c}/{n}.png,{c},{d},{d}{c}{n}" for d in "ab" for c in range(2) for n in range(3)]
    (table := tmp_path / "list.csv").write_text("\n".join(rows))
    state = FolderDomains(table, 8, target="b").state_dict()
    trees.save(tmp_path / "new.png")
    table.write_text("\n".join([*rows, "new.png,0,b,a11"]))
    (data := FolderDomains(table, 8, target="b")).load_state_dict(state)
    with pytest.raises(DataError, match="1 of the test images .*new.png"):
        data.refuse_seen_images("test")


def test_training_images_cannot_be_moved_into_a_held_out_split(mnorm):
    root = split_folders(Path("mine"))
    assert "WARNING" not in mnorm(FIT, FEW_SHOT)
    assert "test_images_trained_on" not in results("run")["protocol"]

    trees.swap(root / "train" / "a", root / "test" / "e")
    for size in (16, 20):
        message = mnorm.refused("test", BEST, f"--data.image_size {size}")
        assert "2 of the test images were trained on" in message
        assert "test/e/0.png, test/e/1.png" in message
    trees.swap(root / "test" / "e", root / "val" / "c")
    assert "2 of the val images were trained on" in mnorm.refused("validate", BEST)

    split_folders(root)
    Image.open(root / "val" / "c" / "0.png").save(root / "test" / "e" / "other format.bmp")
    assert "1 of the test images" in mnorm.refused("test", BEST)
    trees.save(root / "test" / "e" / "other format.bmp")
    assert "Note: these images are not those" in mnorm("test", BEST)

    torch.save({key: value for key, value in checkpoint("run").items() if key != "FolderFewShot"}, "older.ckpt")
    assert "does not list its training images" in mnorm("test --ckpt_path older.ckpt")


def test_the_count_is_the_checkpoints_even_if_the_training_copy_is_gone(tmp_path):
    copy = shutil.copy(split_folders(tmp_path) / "test" / "e" / "0.png", tmp_path / "train" / "a" / "copy.png")
    state = FolderFewShot(tmp_path, 8, keep_apart=False).state_dict()
    copy.unlink()
    assert FolderFewShot(tmp_path, 8).protocol().test_images_trained_on is None
    (data := FolderFewShot(tmp_path, 8)).load_state_dict(state)
    assert data.protocol().test_images_trained_on == 1


def test_a_run_knows_its_images_at_any_path_and_without_opening_them_again(tmp_path, monkeypatch):
    saved = FolderFewShot(split_folders(tmp_path / "mine"), 8).protocol()
    root = shutil.copytree(tmp_path / "mine", tmp_path / "copied")
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        refuse_other_images(FolderFewShot(root, 8), CONFIG, saved)
        patch.setattr("hashlib.file_digest", None)
        refuse_other_images(FolderFewShot(root, 8), CONFIG, saved)
    trees.save(root / "test" / "f" / "1.png", "another")
    with pytest.raises(ConfigError, match="began with"):
        refuse_other_images(FolderFewShot(root, 8), CONFIG, saved)


def test_a_renaming_that_keeps_the_order_of_the_images_but_not_their_split_is_refused(tmp_path):
    root = split_folders(tmp_path, train="bc", val="de", test="fg")
    saved = FolderFewShot(root, 8).protocol()
    chain = ["test/a", "train/b", "train/c", "val/d", "val/e", "test/f", "test/g"]
    for new, old in pairwise(chain):
        (root / old).rename(root / new)
    assert replace(FolderFewShot(root, 8).protocol(), split_fingerprint=saved.split_fingerprint) == saved
    with pytest.raises(ConfigError, match="began with"):
        refuse_other_images(FolderFewShot(root, 8), CONFIG, saved)


def files_that_the_first_release_could_not_read(root):
    """The others are PPM, whose bytes depend on no encoder. That release accepted domains that share no class."""
    for domain in "ab":
        for name in (f"{domain}/{domain}{label}/{number}.ppm" for label in range(2) for number in range(3)):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(b"P6 1 4 255 " + name.encode().ljust(12))
    Image.new("RGB", (8, 8)).save(root / "a" / "a0" / "0.heic")
    trees.save(root / "b" / "a class of its own" / "0.jpe")
    return root


def test_a_run_of_the_first_release_keeps_its_view_of_the_files(tmp_path):
    root = files_that_the_first_release_could_not_read(tmp_path)
    config = {"data": {"root": root, "image_size": 8, "split_folders": True, "target": "b", "skip_broken": True}}
    config["data"]["eval_seed"] = 0
    _data_to_format_2(config, FIRST_RELEASE_PROTOCOL)
    protocol = FolderDomains(**config["data"]).protocol()
    assert replace(protocol, split_fingerprint=None) == Protocol.from_dict(FIRST_RELEASE_PROTOCOL)
    today = FolderDomains(root, 8, target="b", subfolders="own_class").protocol()
    assert today.images == {"train": 6, "val": 1, "test": 7}


def test_what_any_ancestor_was_trained_on_is_never_scored_as_unseen(mnorm):
    trees.tree(Path("mine"), "abcd", classes=2, images=5)
    fit = f"fit --config folder_domains.yaml {SMALL} --model.probe_images null --data.root mine --trainer.max_steps 1"
    mnorm(fit, "--data.sources [a] --data.target d --run_dir first")
    from_first = f"{fit} --model.pretrained first/checkpoints/best.ckpt --data.sources [b]"
    assert "another split" in mnorm.refused(from_first, "--data.target a --run_dir leaking")

    mnorm(from_first, "--data.target d --run_dir second")
    mnorm("fit --run_dir second --trainer.max_steps 2")  # a resume must not forget the first run
    second = "second/checkpoints/last.ckpt"
    assert "were trained on" in mnorm.refused(f"test --ckpt_path {second} --data.target a")
    assert "another split" in mnorm.refused(fit, f"--model.pretrained {second} --data.sources [c] --data.target a")
    mnorm(f"test --ckpt_path {second} --data.target c")
