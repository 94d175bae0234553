"""What is past a stated limit is refused before it fills the memory or the disk."""

import os
import shutil
import tarfile
import zipfile

import pytest
import torch

from data_modules import DataError, FolderFewShot, GeneratedDomains, GeneratedFewShot, MetaDataset
from data_modules.errors import truncated_list
from data_modules.limits import LIMITS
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
    with pytest.raises(DataError, match="200 times"):
        _ = FolderFewShot(path, cache_dir=cache).scanned
    assert not list(cache.rglob("*.png"))
    assert len(FolderFewShot(trees.zipped(trees.tree(tmp_path / "real")), cache_dir=cache).scanned.names) == 12


@pytest.mark.parametrize("packed", [trees.zipped, str])
def test_the_number_of_files(tmp_path, monkeypatch, packed):
    monkeypatch.setitem(LIMITS, "files in a folder tree or an archive", 10)
    with pytest.raises(DataError, match="10 files"):
        _ = FolderFewShot(packed(trees.tree(tmp_path / "mine")), cache_dir=tmp_path / "cache").scanned


def test_deep_folders_and_links_that_multiply(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "links to one folder", 20)
    tmp_path.joinpath("deep", *["a"] * 101).mkdir(parents=True)
    with pytest.raises(DataError, match="100 folders"):
        _ = FolderFewShot(tmp_path / "deep").scanned
    for level in range(30):  # a billion paths
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    with pytest.raises(DataError, match="20 links"):
        _ = FolderFewShot(tmp_path / "0").scanned


def test_a_pipe_with_an_images_name_is_not_read(tmp_path):
    os.mkfifo(trees.tree(tmp_path) / "class 00" / "pipe.png")
    assert len(FolderFewShot(tmp_path).scanned.ignored_files) == 1


@pytest.mark.parametrize(
    ("module", "key"),
    [
        *((GeneratedFewShot, key) for key in ("image_size", "batch_size", "ways", "test_episodes", "classes")),
        *((GeneratedDomains, key) for key in ("batch_size", "num_workers", "bit_depth")),
        *((MetaDataset, key) for key in ("batch_size", "train_max_support", "val_episodes")),
    ],
)
def test_a_huge_setting_is_refused_by_name(module, key):
    with pytest.raises(DataError, match=f"data.{key} .*limit"):
        module(**{key: 300_000_000_000})


def test_a_batch_or_cache_that_cannot_fit_is_refused_before_any_image_is_decoded(tmp_path, monkeypatch):
    data = GeneratedFewShot(20, 2, image_size=1024, batch_size=16, cache_dir=tmp_path)
    data.check_shares(ranks=2, passes=1)
    with pytest.raises(DataError, match="1,280 images of 1024 px .*--data.batch_size"):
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


@pytest.mark.parametrize(
    ("names", "expected"),
    [("", ""), ("ab", "a, b"), ("abc", "a, b, c"), ("abcd", "a, b and 2 more"), ("a" * 1002, "a, a and 1,000 more")],
    ids=["none", "at the limit", "one over", "two over", "many"],
)
def test_a_list_is_cut_only_where_that_saves_two_names_or_more(names, expected):
    assert truncated_list(iter(names), limit=2) == expected
