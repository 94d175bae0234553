"""`mnorm data`. Downloads come from a server of the test's own, on loopback."""

import hashlib
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torchvision

from data_modules.datasets.domainnet import CHECKSUMS
from data_modules.datasets.pacs import PACSDataSet
from tests.data_modules import trees


@pytest.fixture
def server(monkeypatch):
    """Serves `files`: for each name, its bytes and the length that is announced."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if (file := files.get(self.path[1:])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(file[1]))
            self.end_headers()
            return file[0]

        def do_GET(self):
            self.wfile.write(self.do_HEAD() or b"")

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        running.files, running.url = files, f"http://127.0.0.1:{running.server_port}"
        yield running
        running.shutdown()


def test_fit_names_the_command_that_gets_the_data_and_bad_downloads_leave_nothing(mnorm, server, tmp_path, monkeypatch):
    whole = trees.zipped(trees.pacs(tmp_path / "origin" / "kfold")).read_bytes()
    archive = PACSDataSet.archive._replace(url=f"{server.url}/PACS.zip", md5=hashlib.md5(whole).hexdigest())
    monkeypatch.setattr(PACSDataSet, "archive", archive)
    root = Path("my data")
    command = shlex.split(mnorm.refused("fit --config pacs_metanorm.yaml --data.root", root).splitlines()[-1])
    assert command[0] == "mnorm"
    get = [*map(Path, command[1:]), "--data.image_size 8"]

    assert "could not be downloaded" in mnorm.refused(*get)
    for served in ((b"<html>Too many downloads</html>", 31), (whole[:500], len(whole))):
        server.files["PACS.zip"] = served
        assert "Nothing was kept" in mnorm.refused(*get)
        assert list(root.iterdir()) == []
    server.files["PACS.zip"] = (whole, len(whole))
    assert "The data is ready" in mnorm(*get)
    assert [path.name for path in root.iterdir()] == ["PACS.zip"]
    server.files.clear()
    assert "Downloading" not in mnorm(*get)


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
    assert lines[5] == "Sets of duplicates across splits or domains: 1"
    assert "photo/dog/1.png" in lines[6]
    assert "sketch/giraffe/copy.png (test)" in lines[6]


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
