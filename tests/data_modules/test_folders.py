"""Folders as people have them give the same data as clean ones, or a message that names the cause."""

import io
import shutil
import tarfile
import unicodedata
import zipfile

import pytest

from data_modules import DataError, FolderDomains, FolderFewShot, FolderFewShotDomains
from tests.data_modules import trees

DOMAINS = ("Real World", "clip art", "été")


def summary(root):
    """All that a run sees of the data."""
    domains = FolderDomains(root, target="real_world", image_size=8)
    few_shot = FolderFewShotDomains(root, target="REAL-WORLD", image_size=8)
    keys = ("fingerprint", "training_split")
    return [getattr(data.protocol(), key) for data in (domains, few_shot) for key in keys]


@pytest.fixture
def clean(tmp_path):
    return trees.tree(tmp_path / "clean", DOMAINS)


RENAMES = {
    "wrapper": lambda path: f"kfold/{path}",
    "wrappers of any name": lambda path: f"my data/v2/{path.replace('/', '/jpg/', 1)}",
    "images in one domain": lambda path: path.replace("clip art/", "clip art/images/"),
    "unzipped twice": lambda path: path.replace("clip art/", "clip art/clip art/"),
    "spelling of a domain": lambda path: path.replace("Real World", "real_world"),
    "spelling of classes in one domain": lambda path: path.replace("clip art/class ", "clip art/Class_"),
    "upper-case extensions": lambda path: path.replace(".png", ".PNG"),
    "decomposed accents": lambda path: unicodedata.normalize("NFD", path),
}


@pytest.mark.parametrize("rename", RENAMES)
def test_names(clean, tmp_path, rename):
    assert summary(trees.tree(tmp_path / "other", DOMAINS, rename=RENAMES[rename])) == summary(clean)


def test_system_files_are_skipped_and_other_files_are_counted(clean):
    expected = summary(clean)
    for name in (".DS_Store", "clip art/class 00/._0.png", "clip art/class 00/Thumbs.db", "notes.txt", "été/a.csv"):
        (clean / name).write_bytes(b"\0\5\26\7")
    for name in ("__MACOSX/clip art/class 00/0.png", "clip art/.ipynb_checkpoints/0-checkpoint.png"):
        trees.save(clean / name)
    (clean / "clip art" / "empty").mkdir()
    assert summary(clean) == expected
    assert "Ignored 2 files without an image extension." in FolderDomains(clean, target="été").describe()


def test_links_are_followed_but_not_in_circles(clean, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    for domain in DOMAINS:
        (linked / domain).symlink_to(clean / domain)
    expected = summary(clean)
    (clean / "été" / "class 00" / "up").symlink_to(linked)
    assert summary(linked) == expected


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archives(clean, kind):
    assert summary(trees.zipped(clean, kind)) == summary(clean)


def test_nothing_is_written_into_the_root(clean):
    before = {path: path.stat().st_mtime_ns for path in [clean, *clean.rglob("*")]}
    summary(clean)
    assert {path: path.stat().st_mtime_ns for path in [clean, *clean.rglob("*")]} == before


def test_a_class_missing_from_one_domain_shifts_no_label(clean):
    shutil.rmtree(clean / "clip art" / "class 01")
    data = FolderDomains(clean, target="été", image_size=8)
    assert all(
        name.split("/")[1] == f"class {label:02}"
        for name, label in zip(data.index.names, data.index.labels, strict=True)
    )
    assert "clip art has no images of: class 01" in data.describe()


def test_classes_that_differ_only_in_case_stay_apart(tmp_path):
    root = trees.tree(tmp_path, "xy", ["a", "A", "猫", "1-2", "12"])
    assert FolderDomains(root, target="x").spec["classes"] == ["1-2", "12", "A", "a", "猫"]


def test_split_folders_are_used(tmp_path):
    for folder, classes in (("Train", "abcdef"), ("validation", "gh"), ("test", "ij")):
        trees.tree(tmp_path / folder, classes=list(classes))
    assert ["".join(FolderFewShot(tmp_path).class_names(s)) for s in ("train", "val", "test")] == ["abcdef", "gh", "ij"]

    shutil.rmtree(tmp_path / "validation")
    data = FolderFewShot(tmp_path)
    assert sorted(data.class_names("train") + data.class_names("val")) == list("abcdef")
    assert (len(data.class_names("val")), data.class_names("test")) == (2, ["i", "j"])

    trees.tree(tmp_path / "test", classes=["A"])
    with pytest.raises(DataError, match="train and test share the classes a.*split_folders false"):
        FolderFewShot(tmp_path).class_names("test")
    assert len(FolderFewShot(tmp_path, split_folders=False).class_names("train")) == 4


def test_a_folder_beside_the_split_folders_is_refused(tmp_path):
    trees.tree(tmp_path, ["train", "val", "test", "unlabeled"])
    with pytest.raises(DataError, match="beside them unlabeled"):
        FolderFewShot(tmp_path).scan()
    classes = ["car", "test", "train"]
    assert FolderFewShot(trees.tree(tmp_path / "things", classes=classes)).scan().class_names == classes


def test_a_domains_own_train_and_val_folders_are_used(tmp_path):
    trees.tree(
        tmp_path,
        "abc",
        rename=lambda path: path.replace("/class ", "/val/Class_" if "0.png" in path else "/train/class ", 1),
    )
    data = FolderDomains(tmp_path, target="a", image_size=8)
    assert len(data.spec["classes"]) == 4
    assert data.protocol().images == {"train": 16, "val": 8, "test": 12}
    assert all(data.index.names[number].endswith("0.png") for number in data.images_by_split()["val"])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("cover.png", "do not fit the layout: cover.png"),
        ("été/class 00/more/1.png", "do not fit the layout: été/class 00/more/1.png"),
        ("real_world/class 00/1.png", "name the same domain"),
    ],
)
def test_an_ambiguous_folder_is_refused(clean, extra, message):
    trees.save(clean / extra)
    with pytest.raises(DataError, match=message):
        summary(clean)


def test_missing_domains_are_explained(clean):
    with pytest.raises(DataError, match="and no domains"):
        summary(clean / "été")
    with pytest.raises(DataError, match="needs a domain to hold out. Set --data.target to one of: clip art, Real"):
        FolderDomains(clean).setup("fit")


def test_archives_unpack_only_inside_their_target(tmp_path):
    cache, picture = tmp_path / "cache", io.BytesIO()
    trees.picture("x").save(picture, "PNG")
    with zipfile.ZipFile(tmp_path / "climbs.zip", "w") as archive:
        for name in ("../../../a/0.png", "..\\..\\..\\b\\0.png"):
            archive.writestr(name, picture.getvalue())
    assert FolderFewShot(tmp_path / "climbs.zip", cache_dir=cache).scanned.class_names == ["a", "b"]

    with tarfile.open(tmp_path / "climbs.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../../../../outside.png"), io.BytesIO())
    with pytest.raises(DataError, match="reaches outside"):
        FolderFewShot(tmp_path / "climbs.tar", cache_dir=cache).scan()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "climbs.tar", "climbs.zip"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("content", ["page", "half"])
def test_a_false_archive_is_an_error_and_nothing_of_it_is_kept(clean, tmp_path, kind, content):
    archive = trees.zipped(clean, kind)
    whole = archive.read_bytes()
    archive.write_bytes(b"<!DOCTYPE html><title>Quota exceeded" if content == "page" else whole[: len(whole) // 2])
    with pytest.raises(DataError, match="incomplete download, or a web page"):
        FolderFewShot(archive, cache_dir=tmp_path / "cache").scan()
    assert not [path for path in (tmp_path / "cache" / "unpacked").iterdir() if path.is_dir()]
