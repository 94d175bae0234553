"""CSV and parquet files give what the same images give in folders. The parquet files are written by `datasets`."""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path

import pytest

from data_modules import PACS, DataError, FolderClasses, FolderDomains
from data_modules.datasets.pacs import PACSDataSet
from tests.data_modules import trees

CLASSES = ["dog", "elephant", "giraffe"]


def contents(data):
    """Each split's images, as (domain, class, pixels)."""
    index = data.index
    return {
        split: sorted(
            (
                index.domain_names[index.domains[n]],
                index.class_names[index.labels[n]],
                data.cache[[n]].numpy().tobytes(),
            )
            for n in numbers
        )
        for split, numbers in data.images_by_split().items()
    }


def domains(root):
    return contents(FolderDomains(root=str(root), target="sketch", image_size=8))


@pytest.fixture
def folder(tmp_path):
    return trees.pacs(tmp_path / "images", images=4)


def lines_of(folder, separator=","):
    files = sorted(path.relative_to(folder.parent) for path in folder.rglob("*.png"))
    return [separator.join([str(file), file.parts[2], file.parts[1]]) for file in files]


def write_parquet(folder, target, shards=1, label_names=True, split="train", **renamed):
    import datasets

    files = sorted(folder.rglob("*.png"))
    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "domain": [file.parts[-3] for file in files],
        "label": [file.parts[-2] for file in files],
    }
    label = datasets.ClassLabel(names=CLASSES[::-1]) if label_names else datasets.Value("string")
    features = datasets.Features({"image": datasets.Image(), "domain": datasets.Value("string"), "label": label})
    table = datasets.Dataset.from_dict(columns, features).rename_columns(renamed)
    target.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        table.shard(shards, shard).to_parquet(target / f"{split}-{shard:05}-of-{shards:05}.parquet")
    return target


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: "\n".join(["path,label,domain", *lines_of(folder)]).encode(),
        lambda folder: "\r\n".join(["Path;Label;Domain", *lines_of(folder, ";")[::-1], ";;"]).encode("utf-8-sig"),
        lambda folder: "\n".join(["path\tlabel\tdomain", *lines_of(folder, "\t")]).encode(),
        lambda folder: "\n".join(["sep=,", "path, label, domain,notes", *lines_of(folder)]).replace("/", "\\").encode(),
    ],
    ids=["plain", "excel", "tabs", "windows paths"],
)
def test_a_csv_file_gives_the_folders_splits(folder, save):
    (table := folder.with_name("list.csv")).write_bytes(save(folder))
    assert domains(table) == domains(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("images/photo/dog/0.png,dog", "must name its columns"),
        ("path,label\nabsent.png,dog", r"1 files that do not exist: absent.png \(line 2\)"),
        ("path,label\nimages/photo/dog/0.png,", "Line 2 .* has no label"),
        ("path,label\nimages/photo/dog/0.png,dog\nimages/photo/dog/0.png,cat", "Lines 2 and 3 .* disagree"),
        ("path,label\nimages/photo/dog/0.png,dog, small", "Quote a name"),
        ("path,label,split\nimages/photo/dog/0.png,dog,later", "Write train, val or test"),
        ("path,label\nimages/photo/dog/0.png,dog\nimages/photo/dog/1.png,Dog", "'dog' in line 2 and 'Dog' in line 3"),
        ("path,label", "lists no images"),
    ],
)
def test_an_unclear_csv_file_is_refused_by_its_line(folder, text, message):
    (table := folder.with_name("list.csv")).write_text(text)
    with pytest.raises(DataError, match=message):
        contents(FolderClasses(root=str(table)))


def test_a_csv_file_from_a_mac_finds_files_with_accents(tmp_path):
    folder = trees.tree(tmp_path / "images", ["sketch", "d\u00eda"])
    text = "\n".join(["path,label,domain", *lines_of(folder)]).replace("\u00ed", "i\u0301")
    (table := folder.with_name("list.csv")).write_text(text)
    assert domains(table) == domains(folder)


@pytest.mark.parametrize("label_names", [True, False])
def test_parquet_files_give_the_folders_splits(folder, tmp_path, label_names):
    write_parquet(folder, tmp_path / "hub" / "data", shards=2, label_names=label_names)
    assert domains(tmp_path / "hub") == domains(folder)


def test_parquet_files_that_are_not_whole_are_refused(folder, tmp_path):
    first, second = sorted(write_parquet(folder, tmp_path / "cut", shards=2).iterdir())
    second.write_bytes(second.read_bytes()[:-9])
    with pytest.raises(DataError, match="incomplete download"):
        domains(first.parent)
    second.unlink()
    with pytest.raises(DataError, match="has 1 of the 2 parquet files"):
        domains(first.parent)
    with pytest.raises(DataError, match="one called label"):
        domains(write_parquet(folder, tmp_path / "other", label="kind"))


def publish(server, name, folder, revision=None):
    """Answers as the Hub does: a listing with each file's SHA-256, and the files by commit."""
    listing = []
    for file in sorted(folder.rglob("*.parquet")):
        path, content = file.relative_to(folder).as_posix(), file.read_bytes()
        server.files[f"datasets/{name}/resolve/abc/{path}"] = (content, len(content))
        large = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        listing.append({"rfilename": path, "size": len(content), "lfs": large})
    about = json.dumps({"id": name, "sha": "abc", "siblings": [*listing, {"rfilename": "README.md"}]}).encode()
    server.files[f"api/datasets/{name}" + f"/revision/{revision}" * bool(revision)] = (about, len(about))


def test_a_data_set_is_read_by_its_name_through_cut_downloads_and_then_offline(folder, tmp_path, server):
    publish(server, "lab/animals", write_parquet(folder, tmp_path / "hub" / "data").parent)
    server.per_request = 4000
    assert domains("hf://datasets/lab/animals") == domains(folder)
    assert server.starts[1:4] == [0, 4000, 8000]
    server.files.clear()
    assert domains("hf://datasets/lab/animals") == domains(folder)
    with pytest.raises(DataError, match="could not be listed"):
        domains("hf://datasets/lab/absent")


def test_pacs_comes_from_the_hub_first_and_takes_the_official_lists(mnorm, folder, tmp_path, server, monkeypatch):
    monkeypatch.setattr(PACSDataSet, "archive", PACSDataSet.archive._replace(url=f"{server.url}/absent"))
    name, revision = PACSDataSet.on_hub.removeprefix("hf://datasets/").split("@")
    publish(server, name, write_parquet(folder, tmp_path / "hub" / "data").parent, revision)
    assert "The data is ready" in mnorm("data pacs --download --data.root got --data.image_size 8")
    lists = str(trees.pacs_lists(tmp_path / "lists", images=4))
    got, original = (
        contents(PACS(root=str(root), target="photo", lists=lists, image_size=8)) for root in (Path("got"), folder)
    )
    assert got == original
    assert len(got["val"]) == 27


def test_without_a_target_each_class_of_each_domain_gives_all_three_splits(tmp_path):
    data = FolderDomains(root=str(trees.pacs(tmp_path, images=20)), target="none", image_size=8)
    splits = contents(data)
    assert [len(own) for own in splits.values()] == [14 * 12, 3 * 12, 3 * 12]
    assert len({image for own in splits.values() for image in own}) == 240
    assert list(Counter(image[:2] for image in splits["test"]).values()) == [3] * 12


def test_a_given_test_folder_stays_the_test_set(tmp_path):
    trees.tree(tmp_path, ["train", "test"], classes=2, images=10)
    data = FolderClasses(root=str(tmp_path), image_size=8)
    folders = {
        split: [Path(os.path.relpath(data.index.sources[n], tmp_path)).parts[0] for n in numbers]
        for split, numbers in data.images_by_split().items()
    }
    assert folders == {"train": ["train"] * 16, "val": ["train"] * 4, "test": ["test"] * 20}
