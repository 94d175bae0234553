"""`mnorm data`. Downloads come from a server of the test's own, on loopback."""

import gzip
import hashlib
import shlex
import shutil
import struct
from pathlib import Path

import pytest
import torchvision
from torchvision.datasets import MNIST

from data_modules import DataError, MetaDataset
from data_modules.datasets.domainnet import CHECKSUMS
from data_modules.datasets.named_domains import PACSDataSet
from data_modules.storage.downloading import Download, fetch
from tests.data_modules import trees


def test_fit_names_the_command_that_gets_the_data_and_bad_downloads_leave_nothing(mnorm, server, tmp_path, monkeypatch):
    whole = trees.zipped(trees.pacs(tmp_path / "origin" / "kfold")).read_bytes()
    archive = PACSDataSet.archive._replace(url=f"{server.url}/PACS.zip", checksum=hashlib.md5(whole).hexdigest())
    monkeypatch.setattr(PACSDataSet, "archive", archive)
    root = Path("my data")
    command = shlex.split(mnorm.refused("fit --config pacs_metanorm.yaml --data.root", root).splitlines()[-1])
    assert command[0] == "mnorm"
    get = [*map(Path, command[1:]), "--data.image_size 8"]

    assert "could not be downloaded" in mnorm.refused(*get)
    for served in ((b"<html>Too many downloads</html>", 31), (whole[:500], 500)):
        server.files["PACS.zip"] = served
        assert "Nothing was kept" in mnorm.refused(*get)
        assert list(root.iterdir()) == []
    server.files["PACS.zip"] = (whole, len(whole))
    assert "The data is ready" in mnorm(*get)
    assert [path.name for path in root.iterdir()] == ["PACS.zip"]
    server.files.clear()
    assert "Downloading" not in mnorm(*get)


CONTENT = bytes(range(250)) * 4


def download(server, folder):
    fetch([Download(f"{server.url}/file", "file", hashlib.md5(CONTENT).hexdigest())], folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_connection_that_keeps_breaking_is_resumed_each_time(server, tmp_path):
    server.files["file"], server.per_request = (CONTENT, 1000), 400
    assert download(server, tmp_path) == {"file": CONTENT}
    assert server.starts == [0, 400, 800]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_silent_server_times_out_and_the_next_command_resumes(server, tmp_path, monkeypatch, has_ranges):
    server.files["file"], server.stalls, server.has_ranges = (CONTENT[:300], 1000), True, has_ranges
    with monkeypatch.context() as patch:
        patch.setattr("data_modules.storage.downloading.TIMEOUT", 0.5)
        with pytest.raises(DataError, match="timed out.*resume after the first 300 bytes"):
            download(server, tmp_path)
    server.files["file"], server.stalls = (CONTENT, 1000), False
    assert download(server, tmp_path) == {"file": CONTENT}
    assert server.starts[-1] == 300 * has_ranges


def test_a_download_that_was_stopped_after_its_last_byte_is_kept(server, tmp_path):
    server.files["file"] = (CONTENT, 1000)
    (tmp_path / ".file.partial").write_bytes(CONTENT)
    assert download(server, tmp_path) == {"file": CONTENT}
    assert server.starts == [1000]


def test_meta_datasets_test_sets_come_through_the_same_downloader(server, tmp_path, monkeypatch):
    images, labels = struct.pack(">4I", 2051, 1, 28, 28) + bytes(784), struct.pack(">2I", 2049, 1) + b"\7"
    files = {name: gzip.compress(images if "images" in name else labels) for name, _ in MNIST.resources}
    server.files.update({name: (content, len(content)) for name, content in files.items()})
    monkeypatch.setattr(MNIST, "resources", [(name, hashlib.md5(own).hexdigest()) for name, own in files.items()])
    monkeypatch.setattr(MNIST, "mirrors", [f"{server.url}/absent/"])
    MetaDataset(tmp_path, test_sources=["mnist"]).download(mirror=server.url)
    assert MNIST(tmp_path, train=False).targets.tolist() == [7]


@pytest.mark.slow
def test_omniglot_from_a_mirror(mnorm, server, real_data, monkeypatch):
    for part in torchvision.datasets.Omniglot.zips_md5:
        content = (real_data / f"omniglot_{part}.zip").read_bytes()
        server.files[f"{part}.zip"] = (content, len(content))
        monkeypatch.setitem(torchvision.datasets.Omniglot.zips_md5, part, hashlib.md5(content).hexdigest())
    assert "1,623 classes have 20 images each" in mnorm(f"data omniglot --mirror {server.url}")


@pytest.mark.slow
def test_domainnet_downloads_only_the_domains_in_use(mnorm, server, domainnet_root, tmp_path, monkeypatch):
    for domain in ("painting", "real"):
        archive = Path(shutil.make_archive(tmp_path / domain, "zip", domainnet_root, domain))
        files = [archive, *(domainnet_root / f"{domain}_{part}.txt" for part in ("train", "test"))]
        server.files.update({file.name: (file.read_bytes(), file.stat().st_size) for file in files})
        monkeypatch.setitem(CHECKSUMS, domain, [hashlib.md5(file.read_bytes()).hexdigest() for file in files])
    trees.tree(tmp_path / "data" / "PACS", ["art_painting", "real"])  # another data set's folder of that name
    out = mnorm(f"data domainnet --mirror {server.url} --data.sources [real] --data.queries 2 --data.image_size 8")
    assert out.count("Downloading") == 6
    assert "140 / 20 / 40 classes" in out


def test_what_cannot_be_downloaded_says_what_to_bring(mnorm):
    message = mnorm.refused("data miniimagenet --download")
    assert "derived from ImageNet" in message
    assert "train.csv" in message


def test_a_check_counts_images_and_finds_a_planted_copy(mnorm, tmp_path):
    root = trees.pacs(tmp_path / "pacs")
    shutil.copy(root / "photo" / "dog" / "1.png", root / "sketch" / "giraffe" / "copy.png")
    lines = mnorm("data pacs --data.image_size 8 --data.root", root).splitlines()
    assert lines[0].split() == ["class", *trees.PACS_DOMAINS]
    assert lines[3].split() == ["giraffe", "10", "10", "10", "11"]
    assert lines[5] == "Groups and sets of copies: 1"
    assert "photo/dog/1.png (unused)" in lines[6]
    assert "sketch/giraffe/copy.png (test)" in lines[6]


def test_a_check_names_files_by_their_real_paths(mnorm):
    trees.tree(Path("mine"), ["train", "test"], classes=["cat", "dog"], images=8)
    shutil.copy("mine/train/cat/1.png", "mine/test/cat/copy.png")
    Path("mine/train/dog/broken.png").write_text("<html>")
    trees.save(Path("mine/train/dog/plot.png"))
    flags = "--data.image_size 8 --data.skip_broken true --data.ignore [plot.png]"
    out = mnorm("data --config folder_classes.yaml --data.root mine", flags)
    for shown in ("test/cat/copy.png (test)", "data.ignore: train/dog/plot.png.", "mine/train/dog/broken.png."):
        assert shown in out


def test_a_check_fails_on_episodes_that_do_not_fit_and_on_unreadable_files(mnorm, tmp_path):
    root = trees.tree(tmp_path / "mine", classes=20, images=6)
    check = ("data --config folder_fewshot.yaml --data.image_size 8 --data.root", root)
    assert "The data is ready" in mnorm(*check)
    assert "has 6 images and needs 7" in mnorm.refused(*check, "--data.shots 2")
    (root / "class 03" / "1.png").write_text("<html>")
    assert "class 03/1.png" in mnorm.refused(*check)


@pytest.mark.slow
def test_a_check_of_meta_dataset(mnorm, meta_dataset_root):
    assert "fungi: 994 / 200 / 200 classes" in mnorm("data metadataset --data.root", meta_dataset_root)


def test_a_check_lists_the_copies_that_empty_a_split_and_does_not_call_leaking_data_ready(mnorm):
    shutil.copytree(trees.tree(Path("mine"), "ab", classes=3, images=7) / "a", "mine/copy")
    check = "data --config folder_domains.yaml --data.root mine --data.image_size 8 --data.target copy"
    status, out, err = mnorm.run(check)
    assert status != 0
    assert "domain a" in err
    assert out.count("(unused), copy/") == 21
    assert "ready" in mnorm(check, "--data.sources [b]")
    assert "ready" not in mnorm(check, "--data.keep_apart false")
