"""Tables as people save them give what the same images give in folders."""

import os
from collections import Counter
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from data_modules import PACS, DataError, FolderClasses, FolderDomains
from data_modules.datasets.named_domains import PACSDataSet
from data_modules.storage.reading import ReadingOptions, read_images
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
        for split, numbers in data.contents.splits.items()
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


def test_a_csv_file_gives_the_folders_splits(folder):
    (table := folder.with_name("list.csv")).write_text("\n".join(["path,label,domain", *lines_of(folder)[::-1]]))
    assert domains(table) == domains(folder)


@pytest.fixture
def read(tmp_path):
    """Saves a table beside photos/0.png to photos/3.png, and reads it."""
    for number in range(4):
        trees.save(tmp_path / "photos" / f"{number}.png")

    def read(content, name="labels.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_images(tmp_path / name, tmp_path / "cache", ReadingOptions(**options))

    return read


def by_file(index, values=None):
    values = values or [index.class_names[label] for label in index.labels]
    return [value for _, value in sorted(zip(index.sources, values, strict=True))]


LABELS = ["big cat", "crème", "big cat", "crème"]


def text(header="path,label", row="photos/{n}.png,{label}", labels=LABELS):
    return "".join(f"{line}\n" for line in [header, *(row.format(n=n, label=own) for n, own in enumerate(labels))])


SAVED = {
    "utf-8 with a mark": text().encode("utf-8-sig"),
    "utf-16 with tabs": text().replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": text("sep=;\nPath,Label").replace(",", ";").encode(),
    "titles": text("Photos, May\nFile,labels.csv\n,\npath,label"),
    "a total": text() + "Total,4\n",
    "joined files": text() + text(),
    "no header": text().partition("\n")[2],
    "an index column": text(",path,label", "{n},photos/{n}.png,{label}"),
    "windows paths": text(row="C:\\Users\\me\\photos\\{n}.PNG,{label}"),
    "the hub's names": text("file_name,label"),
    "kaggle's ids": text("image,level", "{n},{label}"),
    "label studio": text("id,image,choice,annotator", '{n},/data/upload/3/0a1b2c3d-{n}.png,"{label}",1'),
    "label studio's local files": text("id,image,choice", "7{n},/data/local-files/?d=photos%2F{n}.png,{label}"),
    "an unknown name for the files": text("Datei,Class"),
    "notes of several lines": text("path,label,note", 'photos/{n}.png,{label},"dark,\nand, I think, blurred"'),
    "ids that became floats": text("id,label", "{n}.0,{label}"),
    "a class's number beside its name": text("path,class_id,class_name", "{n},{label}", ["7,big cat", "3,crème"] * 2),
    "odd spaces": text(labels=["big  cat", "crème\u200b", " big\xa0cat", "cre\u0300me"]),
}


@pytest.mark.parametrize("case", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(read, case):
    assert by_file(read(SAVED[case])) == LABELS


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["猫", "犬"], "utf-8"),
        (["maçã", "€5"], "utf-8"),
        (["pequeño", "rød"], "cp1252"),
        (["кошка", "собака"], "cp1251"),
        (["żółw", "słoń"], "cp1250"),
        (["γάτα", "σκύλος"], "cp1253"),
        (["蘋果", "香蕉"], "cp950"),
        (["正常", "缺陷"], "gbk"),
    ],
)
def test_encodings_that_are_easily_mistaken(read, labels, encoding):
    content = text(labels=labels * 2).encode(encoding)
    if encoding != "utf-8":
        with pytest.raises(DataError, match="data.encoding"):
            read(content)
    assert by_file(read(content, encoding=encoding)) == labels * 2


def test_a_named_encoding_replaces_no_byte_and_does_not_override_unicode(read):
    assert by_file(read(text(labels=["猫", "犬"] * 2).encode(), encoding="cp1252")) == ["猫", "犬"] * 2
    with pytest.raises(DataError, match="not in gbk"):
        read(text(labels=["caffè", "tè"] * 2).encode("cp1252"), encoding="gbk")


def test_a_workbook_with_a_title_merged_cells_and_a_sheet_for_each_split(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    for name, rows in (("Train", [[0, 1], [1, None], [2, 2.0]]), ("Test", [[3, 2]])):
        sheet = book.create_sheet(name)
        for row in [["My photos"], [], ["Image", "Class"], *rows]:
            sheet.append(row)
    book["Train"].merge_cells("B4:B5")
    book.save(tmp_path / "labels.xlsx")
    index = read(None, "labels.xlsx")
    assert (by_file(index), by_file(index, index.splits)) == (list("1122"), ["train", "train", "train", "test"])


def test_numbers_are_one_class_however_they_are_written_and_gaps_are_counted(read):
    assert by_file(read(text(labels=["1", "1.0", "1.00E+00", "01"]))) == ["1", "1", "1", "01"]
    index = read(text(labels=["cat", "#N/A", "", "None", "#Н/Д", "#¡VALOR!"]))
    assert by_file(index) == ["cat", "None"]
    assert "4 rows" in index.notes[0]
    assert by_file(read(text(labels=["1", "1.0", "#N/A", "NA"]), literal=True)) == ["1", "1.0", "#N/A", "NA"]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("Usage", "Training Training PublicTest PublicTest", "train train test test"),
        ("is_valid", "False False True False", "train train val train"),
        ("is_training_image", "1 0 1 1", "train test train train"),
        ("holdout", "0.0 0.0 1.0 0.0", "train train test train"),
        ("is_test", "FALSCH WAHR FALSCH FALSCH", "train test train train"),
        ("split", "Val validation. ＴＥＳＴ testing", "val val test test"),
        ("split", "test test test test", "test test test test"),
    ],
)
def test_a_column_that_marks_splits_is_obeyed_under_any_name(read, column, values, expected):
    index = read(text(f"path,label,{column}", labels=[f"a,{value}" for value in values.split()]))
    assert by_file(index, index.splits) == expected.split()


def test_a_cross_marks_a_test_image_but_a_tests_result_and_a_class_called_train_do_not(read):
    index = read(text("path,label,test", labels=["a,", "a,x", "b,", "b,x"]))
    assert by_file(index, index.splits) == ["train", "test", "train", "test"]
    assert set(read(text("path,label,test_result", labels=["a,0", "a,1", "b,0", "b,1"])).splits) == {""}
    index = read(text("path,car,train,bus", labels=["1,0,0", "0,1,0", "0,0,1"]))
    assert (by_file(index), set(index.splits)) == (["car", "train", "bus"], {""})


def test_lists_and_exports_of_other_tools(read, tmp_path):
    assert by_file(read("photos/0.png 4\nphotos/1.png 5\n", "list.txt")) == ["4", "5"]
    trees.save(tmp_path / "photos" / "0a1b2c3d-leaf.png")
    trees.save(tmp_path / "photos" / "007.png")
    export = '[{"image": "/data/upload/1/0a1b2c3d-leaf.png", "choice": "oak"}, {"image": 7, "choice": "elm"}]'
    assert by_file(read(export, "export.json")) == ["elm", "oak"]


def test_a_listed_image_in_a_test_folder_is_held_out(read, tmp_path):
    trees.tree(tmp_path, ["train", "test"], ["a", "b"], 1)
    index = read("path,label\ntrain/a/0.png,a\ntrain/b/0.png,b\ntest/a/0.png,a\n")
    assert by_file(index, index.splits) == ["test", "train", "train"]


def test_other_columns_are_chosen_by_a_flag(read):
    content = text("path,kind,donor,patient_id", "photos/{n}.png,{label},d{n},p")
    with pytest.raises(DataError, match="kind, donor.*--data.columns"):
        read(content)
    assert read(content, columns={"label": "Kind"}).groups == ["p"] * 4
    assert read(content, columns={"label": "kind", "group": None}).groups == [""] * 4
    index = read(content, columns={"label": "kind", "group": "donor"})
    assert (by_file(index), by_file(index, index.groups)) == (LABELS, ["d0", "d1", "d2", "d3"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\nabsent.png,dog", r"absent.png \(line 2\)"),
        ("path,label\nother/0.png,dog", r"other/0.png \(line 2\)"),
        ("path,label\nphotos/0.png,", "no image has a label"),
        ("path,label\nphotos/0.png,dog\nphotos/0.png,cat", "Line 2 and line 3"),
        ("path,label\nphotos/0.png,dog, small", "Line 2 .* comma"),
        ("path,label,split\nphotos/0.png,dog,later", "line 2 .*--data.split_names"),
        ("path,label,domain\nphotos/0.png,dog,day\nphotos/1.png,dog,", "no domain in line 3"),
        ("path,label\nphotos/0.png,big dog\nphotos/1.png,Big_Dog", "line 2 and 'Big_Dog' in line 3"),
        ("path,label\nphotos/0.png,dog\nphotos/1.png,dog.", "line 2 and 'dog.' in line 3"),
        ("path,label\nphotos/0.png,dog\nphotos/1.png,\uff44og", "line 2 and .* in line 3"),
        ("path,label\n0,cat\n1,dog\n2,cat|dog", "line 4 .*several"),
        ("path,label,test\n0,cat,ja\n1,dog,nein", "column test .*--data.columns"),
        ("path,label\nphotos/0.png,NA", "line 2 .*--data.literal"),
        ("path,category,species\nphotos/0.png,a,b", "category, species.*--data.columns"),
        ('path,label,note\nphotos/0.png,a,"dark\nphotos/1.png,b,ok', "Line 2 .* quote"),
        ('id,label,note\n0,a,"dark\n1,b,ok\n2,b,5" wide\n3,a,ok', "Line 2 .* quote"),
        ('id,label,note\n0,a,ok\n1,b,"dark\n2,a,ok', "Line 3 .* quote"),
        ("path,label", "lists no images"),
    ],
)
def test_an_unclear_table_is_refused_by_its_line(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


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
    with pytest.raises(DataError, match="--data.columns"):
        domains(write_parquet(folder, tmp_path / "other", label="kind"))


def plain_parquet(path, labels="ab", **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": f"{path}{number}".encode(), "path": f"{number}.png"} for number in range(len(labels))]
    pyarrow.parquet.write_table(pyarrow.table({"image": images, "label": list(labels)} | columns), path)


@pytest.mark.parametrize(
    "names",
    [
        "pets-train pets-test",
        "train_1 train_2 eval",
        "default/train/0000 default/test/0000",
        "data/training data/holdout",
    ],
)
def test_a_parquet_files_name_marks_its_split(read, tmp_path, names):
    for name in names.split():
        plain_parquet(tmp_path / "hub" / f"{name}.parquet")
    assert Counter(read(None, "hub").splits) == {"train": 2 * len(names.split()) - 2, "test": 2}


def test_a_parquet_files_split_column_and_unlabelled_rows(read, tmp_path):
    plain_parquet(tmp_path / "train.parquet", ["a", "b", None], split=["train", "test", "test"])
    index = read(None, "train.parquet")
    assert index.splits == ["train", "test"]
    assert "1 rows" in index.notes[0]
    assert read(None, "train.parquet", literal=True).splits == ["", ""]


def test_a_split_whose_labels_are_all_minus_one_has_none(read, tmp_path):
    plain_parquet(tmp_path / "hub" / "train.parquet", [-1, 1])
    plain_parquet(tmp_path / "hub" / "test.parquet", [-1, -1])
    index = read(None, "hub")
    assert (sorted(index.class_names), index.splits) == (["-1", "1"], ["", ""])
    assert "2 rows" in index.notes[0]


@pytest.mark.parametrize("other", ["id_test", "extra"])
def test_a_parquet_file_of_an_unknown_split_is_not_trained_on(read, tmp_path, other):
    for name in ("train", "test", other):
        plain_parquet(tmp_path / "hub" / f"{name}-00000-of-00001.parquet")
    with pytest.raises(DataError, match=f"{other}.*--data.split_names"):
        read(None, "hub")
    assert Counter(read(None, "hub", split_names={other: "skip"}).splits) == {"train": 2, "test": 2}


def test_a_data_set_is_read_by_its_name_and_then_offline(folder, tmp_path, server):
    server.publish("lab/animals", write_parquet(folder, tmp_path / "hub" / "data").parent)
    assert domains("hf://datasets/lab/animals") == domains(folder)
    server.files.clear()
    assert domains("hf://datasets/lab/animals") == domains(folder)
    with pytest.raises(DataError, match="lab/absent could not be downloaded"):
        domains("hf://datasets/lab/absent")


@pytest.mark.parametrize("written", ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet"])
def test_a_revision_may_have_slashes_and_a_partial_conversion_is_refused(tmp_path, server, written):
    for folder in ("small/train", "large/partial-train"):
        plain_parquet(tmp_path / "hub" / folder / "0000.parquet")
    server.publish("lab/pets", tmp_path / "hub", "refs/convert/parquet")
    assert read_images(f"hf://datasets/lab/pets@{written}/small", tmp_path / "cache").class_names == ["a", "b"]
    for source in (f"hf://datasets/lab/pets@{written}/large", tmp_path / "hub" / "large"):
        with pytest.raises(DataError, match="partial"):
            read_images(source, tmp_path / "cache")


def test_a_data_set_of_plain_images_is_read_from_the_hub_too(tmp_path, server):
    server.publish("lab/plain", trees.tree(tmp_path / "hub", ["train", "test"], classes=2, images=1))
    assert Counter(read_images("hf://datasets/lab/plain", tmp_path / "cache").splits) == {"train": 2, "test": 2}


def test_pacs_comes_from_the_hub_first_and_takes_the_official_lists(mnorm, folder, tmp_path, server, monkeypatch):
    monkeypatch.setattr(PACSDataSet, "archive", PACSDataSet.archive._replace(url=f"{server.url}/absent"))
    name, revision = PACSDataSet.on_hub.removeprefix("hf://datasets/").split("@")
    server.publish(name, write_parquet(folder, tmp_path / "hub" / "data").parent, revision)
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
        for split, numbers in data.contents.splits.items()
    }
    assert folders == {"train": ["train"] * 16, "val": ["train"] * 4, "test": ["test"] * 20}
