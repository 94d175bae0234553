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
        (clean / name).write_bytes(b'a,b\n"\n1,2,3' if name.endswith("csv") else b"\0\5\26\7")
    for name in ("__MACOSX/clip art/class 00/0.png", "clip art/.ipynb_checkpoints/0-checkpoint.png"):
        trees.save(clean / name)
    (clean / "clip art" / "empty").mkdir()
    assert summary(clean) == expected
    assert len(FolderDomains(clean, target="été").scanned.ignored_files) == 2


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
    root = trees.tree(tmp_path, "xy", ["a", "A", "猫", "12", "1-2"])
    assert FolderDomains(root, target="x").spec["classes"] == ["12", "1-2", "A", "a", "猫"]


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


def test_a_domains_own_train_and_val_folders_are_used(tmp_path):
    trees.tree(
        tmp_path,
        "abc",
        rename=lambda path: path.replace("/class ", "/val/Class_" if "0.png" in path else "/train/class ", 1),
    )
    data = FolderDomains(tmp_path, target="a", image_size=8)
    assert len(data.spec["classes"]) == 4
    assert data.protocol().images == {"train": 16, "val": 8, "test": 12}
    assert all(data.index.names[number].endswith("0.png") for number in data.contents.splits["val"])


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
        _ = FolderFewShot(tmp_path / "climbs.tar", cache_dir=cache).scanned
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "climbs.tar", "climbs.zip"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
@pytest.mark.parametrize("content", ["page", "half"])
def test_a_false_archive_is_an_error_and_nothing_of_it_is_kept(clean, tmp_path, kind, content):
    archive = trees.zipped(clean, kind)
    whole = archive.read_bytes()
    archive.write_bytes(b"<!DOCTYPE html><title>Quota exceeded" if content == "page" else whole[: len(whole) // 2])
    with pytest.raises(DataError, match="incomplete download, or a web page"):
        _ = FolderFewShot(archive, cache_dir=tmp_path / "cache").scanned
    assert not [path for path in (tmp_path / "cache" / "unpacked").iterdir() if path.is_dir()]


def shoots(root, name=lambda label, shoot: f"c{label:02}_shoot{shoot}"):
    for label in range(20):
        trees.tree(root, [f"c{label:02}"], [name(label, shoot) for shoot in range(2)], images=1)
    return root


def test_folders_that_share_no_class_are_not_domains(tmp_path):
    root = shoots(tmp_path)
    for data in (FolderFewShot(root), FolderDomains(root, target="c00"), FolderFewShotDomains(root, target="c00")):
        with pytest.raises(DataError, match="share none of their 40 .* --data.subfolders same_class"):
            data.setup("fit")
    assert len(FolderFewShot(root, subfolders="own_class").scanned.class_names) == 40

    trees.tree(root, ["c00", "c01"], ["misc"], images=1)
    with pytest.raises(DataError, match="share only 1 of their 41"):
        FolderFewShot(root).setup("fit")
    trees.save(root / "c02" / "loose.png")
    with pytest.raises(DataError, match="do not fit the layout: c02/loose.png.*--data.subfolders same_class"):
        FolderFewShot(root).setup("fit")

    data = FolderFewShot(root, subfolders="same_class", image_size=8)
    assert data.protocol().classes == {"train": 10, "val": 5, "test": 5}
    assert len(set(data.index.names)) == 43
    assert [f"c{label:02}" for label in data.index.labels] == [name[:3] for name in data.index.names]


def test_subfolders_of_a_domains_classes(clean):
    trees.save(clean / "été" / "class 01" / "more" / "1.png")
    data = FolderDomains(clean, target="été", subfolders="same_class", image_size=8)
    assert (data.protocol().images["test"], len(data.spec["classes"])) == (13, 4)
    assert data.index.labels[data.index.names.index("été/class 01/more/1.png")] == 1


def test_vlcs_has_crossval_for_validation_and_a_full_folder_that_repeats_the_others(tmp_path):
    for split, images in (("train", 3), ("crossval", 2), ("test", 1)):
        for folder in (split, "full"):
            for name in (f"{domain}/{label}/{split}{n}" for domain in "abc" for label in "xy" for n in range(images)):
                trees.save(tmp_path / f"{name.replace('/', f'/{folder}/', 1)}.png", name)
    data = FolderDomains(tmp_path, target="a", image_size=8)
    assert data.protocol().images == {"train": 12, "val": 8, "test": 12}
    assert all("crossval" in data.index.names[number] for number in data.contents.splits["val"])
    assert any("36 images" in line and "a/full" in line for line in data.describe())
    assert FolderFewShot(trees.tree(tmp_path / "cups", classes=["full", "half"])).scanned.class_names == [
        "full",
        "half",
    ]
