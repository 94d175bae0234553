"""The public data sets: their layouts, lists and published counts."""

import json
import shutil
import zipfile

import pytest

from data_modules import PACS, DataError, FewShotDomainNet, MiniImageNet, OfficeHome, Omniglot
from tests.data_modules import trees

SPLITS = ("train", "val", "test")


@pytest.mark.slow
def test_pacs_with_the_official_lists(real_data):
    data = PACS(real_data, target="Art Painting", image_size=32)
    assert data.protocol().images == {"train": 1499 + 2107 + 3531, "val": 171 + 237 + 398, "test": 2048}
    assert data.describe()[1] == "Split: the official lists"
    assert data.spec["classes"] == ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]


def test_pacs_without_lists_says_so_and_splits_a_source_alike_for_every_target(tmp_path):
    first, second = (PACS(trees.pacs(tmp_path), target=target, image_size=8) for target in ("photo", "sketch"))
    assert "no official lists found" in first.describe()[1]
    assert first.protocol().images == {"train": 81, "val": 9, "test": 30}
    assert first.images_by_domain("val")[0].tolist() == second.images_by_domain("val")[0].tolist()
    assert not set(first.contents.splits["train"]) & set(first.contents.splits["val"])


def test_pacs_is_found_from_its_folder_from_above_and_in_its_archive(tmp_path):
    folder = trees.pacs(tmp_path / "datasets" / "PACS" / "kfold")
    archive = trees.zipped(folder.parent)
    (tmp_path / "downloads").mkdir()
    shutil.copy(archive, tmp_path / "downloads")
    roots = (folder, folder.parent, tmp_path / "datasets", archive, tmp_path / "downloads")
    assert len({PACS(root, target="photo", image_size=8).protocol().fingerprint for root in roots}) == 1
    trees.pacs(folder.with_name("copy"))
    with pytest.raises(DataError, match="more than once"):
        _ = PACS(folder.parent, target="photo").scanned


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("/", "\\").replace(" ", "\t") + "\n\n",
        lambda text: "".join(f"kfold/{line}\n" for line in reversed(text.splitlines())),
    ],
)
def test_lists_as_people_save_them(tmp_path, resave):
    root, lists = trees.pacs(tmp_path / "images"), trees.pacs_lists(tmp_path / "splits")
    expected = PACS(root, lists, target="photo", image_size=8).protocol()
    for path in lists.iterdir():
        path.write_bytes(resave(path.read_text()).encode())
    assert PACS(tmp_path, target="photo", image_size=8).protocol() == expected
    assert expected.images == {"train": 63, "val": 27, "test": 30}


@pytest.mark.parametrize(
    ("line", "message"),
    [("sketch/dog/99.png 1", "does not have: sketch/dog/99.png"), ("sketch/dog/0.png 1", "both list")],
)
def test_wrong_lists_are_refused(tmp_path, line, message):
    with (trees.pacs_lists(trees.pacs(tmp_path)) / "sketch_train_kfold.txt").open("a") as file:
        file.write(line)
    with pytest.raises(DataError, match=message):
        PACS(tmp_path, target="photo").setup("fit")


@pytest.mark.slow
def test_omniglot_as_folders_equals_its_zips(real_data, tmp_path):
    for part, inside in (("images_background", ""), ("images_evaluation", "images_evaluation")):
        with zipfile.ZipFile(real_data / f"omniglot_{part}.zip") as archive:
            archive.extractall(tmp_path / "python" / inside)
    assert Omniglot(tmp_path).scanned.names == Omniglot(real_data).scanned.names


def test_officehome(real_data, tmp_path):
    data = OfficeHome(trees.officehome(tmp_path, real_data / "lists"), target="Real_World", image_size=8)
    assert (len(data.spec["classes"]), data.spec["sources"]) == (65, ["art", "clipart", "product"])


@pytest.mark.slow
def test_miniimagenet_as_split_folders_or_with_the_csv_files(real_data, tmp_path):
    folders = MiniImageNet(real_data / "miniimagenet_sample.zip", image_size=16)
    assert [len(folders.class_names(split)) for split in SPLITS] == [64, 16, 20]
    assert "4,000 images, not the published" in folders.describe()[1]

    (tmp_path / "images").mkdir()
    present = {shutil.copy(source, tmp_path / "images").rpartition("/")[2] for source in folders.scanned.sources}
    for split, (separator, end) in zip(SPLITS, ((",", "\n"), (",", "\r\n"), (";", "\n")), strict=True):
        header, *rows = (real_data / "lists" / "miniimagenet" / f"{split}.csv").read_text().splitlines()
        kept = [header, *(row for row in rows if row.partition(",")[0] in present)]
        (tmp_path / f"{split}.csv").write_bytes(end.join(kept).replace(",", separator).encode("utf-8-sig"))
    assert MiniImageNet(tmp_path, image_size=16).protocol() == folders.protocol()
    with pytest.raises(DataError, match="lists images that are not in"):
        _ = MiniImageNet(tmp_path / "images", real_data / "lists" / "miniimagenet").scanned


@pytest.mark.parametrize("split", ["disjoint", "printed"])
@pytest.mark.slow
def test_few_shot_domainnet(real_data, domainnet_root, split):
    data = FewShotDomainNet(domainnet_root, target="painting", split=split, queries=3, image_size=16)
    data.setup("fit")
    expected = json.loads((real_data / "lists" / "domainnet" / "few_shot_classes.json").read_text())[split]
    assert {s: sorted(data.class_names(s)) for s in SPLITS} == {s: sorted(expected[s]) for s in SPLITS}
    assert ("WARNING: it leaks" in data.describe()[1]) == (split == "printed")
    assert data.spec["sources"] == ["clipart", "infograph", "quickdraw", "real", "sketch"]
    assert data.protocol().left_out["test"] == {"toe": "has 2 images in painting and needs 3"}
    assert not any("not_in_the_lists" in name for name in data.index.names)
    assert data.sampler("test")(0).support_images.shape == (25, 3, 16, 16)
