"""What is past a stated limit is refused before it fills the memory or the disk."""

import os
import shutil
import tarfile
import zipfile

import pytest
import torch

from data_modules import DataError, FolderFewShot, GeneratedDomains, GeneratedFewShot, MetaDataset
from tests.command import DOMAINS
from tests.data_modules import trees


@pytest.mark.parametrize("suffix", ["zip", "tar.gz"])
def test_an_archive_of_zeros_is_not_unpacked(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("data_modules.storage.archives.ALWAYS_ALLOWED", 10**6)
    (zeros := tmp_path / "zeros").write_bytes(bytes(900_000))
    path, cache = tmp_path / f"small.{suffix}", tmp_path / "cache"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) if suffix == "zip" else tarfile.open(path, "w:gz") as archive:
        for name in ("a/0.png", "b/0.png"):
            (archive.write if suffix == "zip" else archive.add)(zeros, name)
    with pytest.raises(DataError, match="more than 200 times its size"):
        FolderFewShot(path, cache_dir=cache).scan()
    assert not list(cache.rglob("*.png"))
    assert len(FolderFewShot(trees.zipped(trees.tree(tmp_path / "real")), cache_dir=cache).scan().names) == 12


@pytest.mark.parametrize("module", ["archives", "index"])
def test_the_number_of_files(tmp_path, monkeypatch, module):
    monkeypatch.setattr(f"data_modules.storage.{module}.MAX_FILES", 10)
    with pytest.raises(DataError, match="more than 10 files"):
        FolderFewShot(trees.zipped(trees.tree(tmp_path / "mine")), cache_dir=tmp_path / "cache").scan()


def test_deep_folders_and_links_that_multiply(tmp_path, monkeypatch):
    monkeypatch.setattr("data_modules.storage.index.MAX_VISITS", 20)
    tmp_path.joinpath("deep", *["a"] * 101).mkdir(parents=True)
    with pytest.raises(DataError, match="more than 100 levels deep"):
        FolderFewShot(tmp_path / "deep").scan()
    for level in range(30):  # a billion paths
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    with pytest.raises(DataError, match="more than 20 times"):
        FolderFewShot(tmp_path / "0").scan()


def test_a_pipe_with_an_images_name_is_not_read(tmp_path):
    os.mkfifo(trees.tree(tmp_path) / "class 00" / "pipe.png")
    assert FolderFewShot(tmp_path).scan().ignored_files == 1


@pytest.mark.parametrize(
    ("module", "key"),
    [
        *((GeneratedFewShot, key) for key in ("image_size", "batch_size", "ways", "test_episodes", "classes")),
        *((GeneratedDomains, key) for key in ("batch_size", "num_workers", "bit_depth")),
        *((MetaDataset, key) for key in ("batch_size", "train_max_support", "val_episodes")),
    ],
)
def test_a_huge_setting_is_refused_by_name(module, key):
    with pytest.raises(DataError, match=f"data.{key} .*must be at most"):
        module(**{key: 300_000_000_000})


def test_a_batch_or_cache_that_cannot_fit_is_refused_before_any_image_is_decoded(tmp_path, monkeypatch):
    data = GeneratedFewShot(20, 2, image_size=1024, batch_size=16, cache_dir=tmp_path)
    data.check_shares(ranks=2, passes=1)
    with pytest.raises(DataError, match="1,280 images of 1024 px, which is 4.0 GB"):
        data.check_shares(ranks=1, passes=1)
    usage = shutil.disk_usage(tmp_path)._replace(free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(DataError, match="160 images of 1024 px need 0.5 GB"):
        data.setup("fit")


def test_a_batch_within_the_limits_that_exhausts_the_memory_gets_a_message(mnorm, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *args: torch.empty(2**60, dtype=torch.uint8))
    assert mnorm.refused("fit", DOMAINS).startswith("There is not enough memory. Use a smaller batch size")
    monkeypatch.setattr(torch.nn.Conv2d, "forward", lambda *args: torch.empty(-1))
    with pytest.raises(RuntimeError, match="negative dimension"):
        mnorm.run("fit", DOMAINS)
