"""The reader's decisions: what is a split, a class, a domain, a group and junk."""

import shutil
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from data_modules import DataError
from data_modules.storage.reading import ReadingOptions, read_images
from tests.data_modules import trees


@pytest.fixture
def read(tmp_path):
    """Makes two images in each of the folders, and reads them."""

    def read(folders="", needs="classes", root="", **options):
        for folder in folders.split():
            for number in range(2):
                trees.save(tmp_path / "root" / folder / f"{number}.png", f"{folder}/{number}")
        return read_images(tmp_path / "root" / root, tmp_path / "cache", ReadingOptions(**options), needs)

    read.root = tmp_path / "root"
    return read


def cells(index):
    """Each `domain/class/split` that has images."""
    rows = zip(index.domains, index.labels, index.splits, strict=True)
    return {"/".join(filter(None, (index.domain_names[d], index.class_names[c], s))) for d, c, s in rows}


def each(*parents):
    return " ".join(f"{parent}/{name}" for parent in parents for name in ("cat", "dog"))


TRAIN, VAL, TEST = ({f"cat/{split}", f"dog/{split}"} for split in ("train", "val", "test"))


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (each("training_set/training_set", "test_set/test_set"), TRAIN | TEST),
        (each("seg_train/seg_train", "seg_test/seg_test") + " seg_pred/seg_pred", TRAIN | TEST),
        (each("Train", "valid", "holdout"), TRAIN | VAL | TEST),
        (each("pets/TrainImages", "pets/dev", "pets/Held Out".replace(" ", "-")), TRAIN | VAL | TEST),
        (each("train2017", "val2017"), TRAIN | VAL),
        (each("trainset", "eval"), TRAIN | TEST),
        ("cat/train cat/test dog/train dog/test", TRAIN | TEST),
        ("cat/cat_train cat/cat_test dog/train dog/test", TRAIN | TEST),
        ("cat cat/test dog dog/test", {"cat", "dog"} | TEST),
        (each("train") + " test", TRAIN),
        (each("train", "val") + " test/unknown", TRAIN | VAL),
        ("train/cat/images train/dog/images val/images", TRAIN),
        (each("train") + " test/cat", TRAIN | {"cat/test"}),
        (each("train", "test") + " unlabeled single_prediction", TRAIN | TEST),
        (each("test"), TEST),
        (each("my_test_data"), {"cat", "dog"}),
        ("cat dog unlabelled", {"cat", "dog"}),
        ("car train test_tube", {"car", "train", "test_tube"}),
        ("car/images train/images", {"car", "train"}),
        ("freight_train bullet_train", {"freight_train", "bullet_train"}),
        ("valid invalid", {"valid", "invalid"}),
        ("test_positive test_negative", {"test_positive", "test_negative"}),
        ("train/train train/car test/train test/car", {"train/train", "car/train", "train/test", "car/test"}),
        ("cat dog cat/@eaDir/0.png #recycle $RECYCLE.BIN/x __MACOSX/cat .ipynb_checkpoints", {"cat", "dog"}),
    ],
)
def test_layouts_that_need_no_question(read, folders, expected):
    index = read(folders)
    assert cells(index) == expected
    left_out = 2 * len(folders.split()) - len(index.names)
    assert not left_out or "@eaDir" in folders or f"Left out {left_out} images" in index.notes[0]


@pytest.mark.parametrize("layout", ["{split}/{domain}/{name}", "{domain}/{split}/{name}", "{domain}/{name}/{split}"])
def test_splits_may_be_at_any_level(read, layout):
    places = [(domain, name, split) for domain in "ab" for name in ("dog", "train") for split in ("train", "test")]
    folders = " ".join(layout.format(domain=domain, name=name, split=split) for domain, name, split in places)
    assert cells(read(folders, "domains")) == set(map("/".join, places))


@pytest.mark.parametrize(
    ("folders", "answer", "expected"),
    [
        (each("train", "test", "extra"), {"split_names": {"extra": "skip"}}, TRAIN | TEST),
        (each("data", "test"), {"split_names": {"Data": "train"}}, TRAIN | TEST),
        (each("train", "leaderboard"), {"split_names": {"leaderboard": "test"}}, TRAIN | TEST),
        (each("train", "test", "id_test"), {"split_names": {"id_test": "val"}}, TRAIN | VAL | TEST),
        ("cat dog " + each("test"), {"split_names": {"test": "test"}}, {"cat", "dog"} | TEST),
        ("cat dog test_images", {"split_names": {"test_images": "skip"}}, {"cat", "dog"}),
        ("cat dog cat_test", {"split_names": {"cat_test": "skip"}}, {"cat", "dog"}),
        ("control test", {"split_names": {"test": "none"}}, {"control", "test"}),
        ("cat/front cat/back dog/front dog/back", {"subfolders": "same_class"}, {"cat", "dog"}),
        ("cat/monday dog/friday dog/sunday", {"subfolders": "same_class"}, {"cat", "dog"}),
        (each("a", "b"), {"subfolders": "own_class"}, {"a/cat", "a/dog", "b/cat", "b/dog"}),
        ("cat dog cat/masks", {"ignore": ["Masks"]}, {"cat", "dog"}),
    ],
)
def test_an_ambiguous_layout_names_the_flag_that_settles_it(read, folders, answer, expected):
    with pytest.raises(DataError, match=f"--data.{next(iter(answer))}"):
        read(folders)
    assert cells(read(**answer)) == expected


def test_folders_too_few_to_be_the_classes_of_episodes_are_domains(read):
    assert read(each("a", "b"), "episodes").domain_names == ["a", "b"]
    with pytest.raises(DataError, match="--data.subfolders"):
        read(each(*"cdef"), "episodes")


def test_read_literally_only_whole_names_are_splits(read):
    index = read(each("training_set", "test_set"), literal=True)
    assert (index.domain_names, set(index.splits)) == (["test_set", "training_set"], {""})


def test_images_to_label_are_all_listed_whatever_their_folders_and_names(read):
    read(each("train", "test"))
    trees.save(read.root / "unlabeled" / "no extension")
    trees.save(read.root / "@eaDir" / "thumbnail.jpg")
    (read.root / "notes.txt").write_text("hello")
    index = read(needs="images")
    assert (len(index.names), len(index.ignored_files)) == (9, 1)
    packed = read(needs="images", root=trees.zipped(read.root))
    assert packed.location(0) == f"{read.root}.zip/root/test/cat/0.png"
    assert read(needs="images", root="test/cat/0.png").location(0) == str(read.root / "test/cat/0.png")


def test_roboflows_versions_of_a_photo_are_one_group(read):
    for name, photo, version in [(name, photo, version) for name in "ab" for photo in "xy" for version in "123"]:
        trees.save(read.root / "train" / name / f"{photo}_jpg.rf.{version * 32}.jpg")
    trees.save(read.root / "train" / "a" / "plain.jpg")
    assert sorted(Counter(read().groups).values()) == [1, 3, 3, 3, 3]


def test_files_that_are_all_named_after_a_split_keep_it(read):
    for name in ("cat/train_01", "cat/test_01", "dog/train_02", "dog/test_02"):
        trees.save(read.root / f"{name}.jpg")
    assert cells(read()) == TRAIN | TEST
    trees.save(read.root / "cat" / "IMG_03.jpg")
    assert cells(read()) == {"cat", "dog"}


def test_kaggles_folder_is_read_through_its_table(read):
    read("train_images test_images", "images")
    (read.root / "train.csv").write_text("id_code,diagnosis\n0,cat\n1,dog\n")
    (read.root / "test.csv").write_text("id_code\n0\n1\n")
    (read.root / "sample_submission.csv").write_text("id_code,diagnosis\n0,cat\n1,cat\n")
    for index in (read(), read(root="train.csv"), read(root=trees.zipped(read.root))):
        assert index.class_names == ["cat", "dog"]
        assert [source.split("/")[-2:] for source in index.sources] == [["train_images", f"{n}.png"] for n in "01"]
    assert "Left out 2 images" in read().notes[-1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\n0.png,cat\n1.png,dog"),
        ("metadata.jsonl", '{"file_name": "0.png", "label": "cat"}\n{"file_name": "1.png", "label": "dog"}'),
        ("_classes.csv", "filename, cat, dog\n0.png, 1, 0\n1.png, 0, 1"),
    ],
)
def test_a_table_in_each_split_folder_as_the_hub_and_roboflow_write_them(read, name, text):
    read("train valid test", "images")
    for split in ("train", "valid", "test"):
        (read.root / split / name).write_text(text)
    assert cells(read()) == TRAIN | VAL | TEST


def test_a_parquet_file_of_paths_is_a_table_and_a_list_of_the_classes_is_none(read):
    read("photos", "images")
    table = pyarrow.table({"file_name": ["photos/0.png", "photos/1.png"], "label": ["cat", "dog"]})
    pyarrow.parquet.write_table(table, read.root / "metadata.parquet")
    (read.root / "classes.csv").write_text("id,label\nn01,cat\nn02,dog\n")
    assert read().class_names == ["cat", "dog"]


@pytest.mark.parametrize("header", ["", "file\n"])
def test_images_to_label_may_be_listed(read, header):
    read("photos", "images")
    (read.root / "list.txt").write_text(f"{header}photos/0.png\nphotos/1.png\n")
    assert len(read(needs="images", root="list.txt").names) == 2


def test_a_table_beside_class_folders_adds_its_marks_and_must_agree(read):
    read("cat dog")
    table = read.root / "about.csv"
    table.write_text("path,class,patient,set\ncat/0.png,0,p,train\ncat/1.png,0,q,test\ndog/0.png,1,p,train\n")
    index = read()
    assert (index.class_names, index.groups) == (["cat", "dog"], ["p", "q", "p", ""])
    assert index.splits == ["train", "test", "train", ""]
    table.write_text("path,label\ncat/0.png,young\ncat/1.png,old\n")
    with pytest.raises(DataError, match="--data.ignore"):
        read()
    assert read(ignore=["about.csv"]).class_names == ["cat", "dog"]
    table.write_text("path,label,probability\ncat/0.png,dog,0.6\ncat/1.png,cat,0.9\n")
    assert read().labels.tolist() == [0, 0, 1, 1]


def test_a_list_of_test_images_holds_them_out(read):
    read("images/cat images/dog")
    (read.root / "meta").mkdir()
    (read.root / "meta" / "test.txt").write_text("cat/1\ndog/0.png 1\n")
    assert read().splits == ["", "test", "test", ""]
    shutil.copy(read.root / "meta" / "test.txt", read.root / "meta" / "train.txt")
    assert set(read().splits) == {""}


def test_a_validation_list_goes_before_a_training_list_and_a_training_folder(read):
    read(each("train"))
    (read.root / "train_log.txt").write_text('epoch 1\nloss "0.3, acc 0.5, lr 1\na,b,c')
    (read.root / "trainval.txt").write_text("cat/0.png 0\ncat/1.png 0\ndog/0.png 1\ndog/1.png 1")
    (read.root / "val.txt").write_text("cat/1.png 0")
    assert read().splits == ["train", "val", "train", "train"]
    (read.root / "val2.txt").write_text("cat/0.png\ndog/0.png\ndog/1.png")
    with pytest.raises(DataError, match="every image.*--data.ignore"):
        read()


@pytest.mark.parametrize("name", ["train_test_split.txt", "splits.json", "test.json"])
def test_a_file_of_splits_that_cannot_be_read_is_not_passed_over_silently(read, name):
    read("cat dog")
    (read.root / name).write_text("1 1\n2 0")
    with pytest.raises(DataError, match=f"{name}.*--data.ignore"):
        read()
    assert cells(read(ignore=[name])) == {"cat", "dog"}


def test_a_column_that_is_asked_for_must_be_in_a_table_of_the_folder(read):
    read("cat dog")
    (read.root / "about.csv").write_text("path,donor\ncat/0.png,p\ncat/1.png,p")
    assert read(columns={"group": "donor"}).groups == ["p", "p", "", ""]
    with pytest.raises(DataError, match="donor.*group"):
        read(columns={"group": "doner"})


@pytest.mark.parametrize("options", [{"subfolders": "x"}, {"split_names": {"a": "x"}}, {"columns": {"x": "a"}}])
def test_a_wrong_option_is_refused_by_name(options):
    with pytest.raises(DataError, match=f"data.{next(iter(options))}"):
        ReadingOptions(**options)
