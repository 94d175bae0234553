"""Patients, sites, masks and storage folders: what the reader makes of them, and when it asks."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from PIL import Image

from data_modules import DataError, FolderClasses, FolderDomains, FolderSites
from data_modules.storage.reading import ReadingOptions, read_images
from tests.data_modules import trees
from tests.data_modules.test_copies import photo


@pytest.fixture
def read(tmp_path):
    """Makes the images, and a table if there is a header. Each row starts with its image's path."""

    def read(rows, header=None, needs="classes", root="", **options):
        for row in rows:
            trees.save(tmp_path / "root" / row.split(",")[0], row)
        if header:
            (tmp_path / "root" / "table.csv").write_text("\n".join([header, *rows]))
        return read_images(tmp_path / "root" / root, tmp_path / "cache", ReadingOptions(**options), needs)

    return read


def paths(pattern, *values):
    return [pattern.format(*chosen) for chosen in product(*values)]


def group_sizes(index):
    return sorted(Counter(filter(None, index.groups)).values())


@pytest.mark.parametrize(
    ("pattern", "options", "sizes"),
    [
        ("{0}/patient_{0}{1}/{2}.png", {"subfolders": "same_class"}, [2] * 8),
        ("{0}/patient_{1}/{2}.png", {"subfolders": "same_class"}, [4] * 4),  # each has both classes
        ("{0}/view{2}/{0}{1}{2}/a.png", {"subfolders": "same_class"}, [1] * 16),
        ("{0}/view{1}/{2}.png", {"subfolders": "same_class"}, []),
        ("{0}/patient_{1}/{2}.png", {"subfolders": "same_class", "columns": {"group": None}}, []),
        ("886{1}/{0}/{2}.png", {"subfolders": "own_class"}, [4] * 4),
        ("name{1}/{0}/{2}.png", {"levels": ["group", "class"]}, [4] * 4),
        ("{0}/slide{0}{1}_x{2}.png", {}, [2] * 8),
        ("{0}/case_{2}{1}.png", {}, []),
        ("{0}/P{1}/{2}.png", {"subfolders": "same_class"}, [4] * 4),
        ("{0}/{0}_{2}0x/patient{0}{1}/a.png", {"subfolders": "same_class"}, [2] * 8),
        ("{0}/patient{0}{1}_{2}_jpg.rf.0123456789abcdef.png", {}, [2] * 8),
    ],
)
def test_folders_and_names_mark_groups(read, pattern, options, sizes):
    index = read(paths(pattern, "xy", range(4), range(2)), **options)
    assert (index.class_names, index.domain_names, group_sizes(index)) == (["x", "y"], [""], sizes)


def test_patient_folders_stay_whole_in_a_drawn_split(read, tmp_path):
    with pytest.raises(DataError, match="data.levels"):
        read(paths("{0}/patient_{0}{1}/{2}.png", "xy", range(7), range(3)))
    data = FolderClasses(tmp_path / "root", 8, subfolders="same_class")
    patients = [{data.index.names[n].split("/")[1] for n in images} for images in data.contents.splits.values()]
    assert sum(map(len, patients)) == len(set.union(*patients)) == 14
    assert data.group_unit == "patient"


@pytest.mark.parametrize("options", [{"subfolders": "same_class"}, {"levels": ["domain", "class", "group"]}])
@pytest.mark.parametrize(("sites", "domains"), [("ab", ["a", "b"]), ("a", [""])])
def test_patient_folders_within_sites(read, sites, domains, options):
    index = read(paths("{0}/{1}/{0}{1}{2}/{3}.png", sites, "xy", range(3), range(2)), needs="domains", **options)
    assert (index.domain_names, index.class_names, group_sizes(index)) == (domains, ["x", "y"], [2] * 6 * len(sites))


def test_a_tables_paths_mark_its_patients(read):
    rows = paths("patient{1}{0}/study1/view{2}.png,{0}", "01", range(3), range(2))
    assert group_sizes(read(rows, "Path,label", root="table.csv")) == [2] * 6


@pytest.mark.parametrize(
    ("site", "group"), [("site", "patient"), ("Hospital", "case"), ("center_id", "slide"), ("lab", "Patient Name")]
)
def test_usual_columns_give_the_sites_and_the_groups(read, site, group):
    rows = paths("{0}{1}{2}.png,{1},{0},{0}{2}", "ab", "xy", range(3))
    index = read(rows, f"path,label,{site},{group}", "domains", "table.csv")
    assert (index.domain_names, group_sizes(index)) == (["a", "b"], [2] * 6)
    assert read(rows, f"path,label,{site},{group}", "classes", "table.csv").domain_names == [""]


def test_a_table_beside_class_folders_gives_their_sites(read):
    index = read(paths("{1}/{0}{2}.png,{0}", "ab", "xy", range(2)), "file,hospital", "domains")
    assert (index.domain_names, index.class_names) == (["a", "b"], ["x", "y"])


def test_a_column_of_zeros_and_ones_called_lab_is_a_class(read):
    assert read(["a.png,1,0", "b.png,0,1"], "path,lab,poodle", root="table.csv").class_names == ["lab", "poodle"]


NUMBERED_AT_EACH_SITE = paths("{0}{1}{2}.png,{1},{0},{2}", "abc", "xy", range(1, 5))


@pytest.mark.parametrize("needs", ["domains", "classes"])
def test_each_hospital_numbers_its_own_patients(read, needs):
    assert group_sizes(read(NUMBERED_AT_EACH_SITE, "path,label,hospital,patient", needs, "table.csv")) == [2] * 12


@pytest.mark.parametrize(
    "header",
    ["path,label,site,patient", "path,label,scanner,patient", "path,label,lab,slide", "path,label,domain,group"],
)
def test_groups_that_may_have_travelled_are_asked_about_before_a_site_is_held_out(read, tmp_path, header):
    read(NUMBERED_AT_EACH_SITE, header, "domains", "table.csv")
    FolderDomains(tmp_path / "root/table.csv", 8, target="none").setup("fit")
    with pytest.raises(DataError, match="groups_span_domains"):
        FolderDomains(tmp_path / "root/table.csv", 8, target="a").setup("fit")
    for span, sizes in ((True, [6] * 4), (False, [2] * 12)):
        assert (
            group_sizes(read(NUMBERED_AT_EACH_SITE, header, "domains", "table.csv", groups_span_domains=span)) == sizes
        )


def test_a_patient_who_went_to_two_hospitals_is_kept_out_of_training(read, tmp_path):
    rows = [*paths("{0}{1}{2}.png,{1},{0},{0}{2}", "ab", "xy", range(4)), "again.png,x,a,b1"]
    read(rows, "path,label,hospital,patient", "domains", "table.csv")
    assert sum(FolderDomains(tmp_path / "root/table.csv", 8, target="b").contents.left_out().values()) == 1


STORED = [f"images_00{n // 4}/{n}.png,{'xy'[n % 2]},{n // 2}" for n in range(8)]


def test_a_tables_labels_outrank_the_folders(read, tmp_path):
    index = read(STORED, "file,diagnosis,patient")
    assert [index.class_names[index.labels[n]] for n in np.argsort(index.sources)] == list("xy" * 4)


@pytest.mark.parametrize("root", ["", "table.csv"])
def test_an_unknown_label_column_is_asked_for_and_the_test_list_kept(read, tmp_path, root):
    with pytest.raises(DataError, match="data.columns"):
        read(STORED, "file,Finding,patient", root=root)
    (tmp_path / "root/test_list.txt").write_text("6.png\n7.png\n")
    index = read(STORED, root=root, columns={"label": "Finding"})
    assert (index.class_names, index.splits.count("test")) == (["x", "y"], 2)


def test_storage_folders_are_classes_only_if_the_user_says_so(read):
    with pytest.raises(DataError, match="data.levels"):
        read(paths("images_00{}/{}.png", "12", range(2)))
    assert read([], levels=["class"]).class_names == ["images_001", "images_002"]


@pytest.mark.parametrize("folders", [("cat", "dog"), ("grade1", "grade2")])
def test_class_folders_beside_a_table_of_other_facts(read, folders):
    agrees = [f"{folder}/{n}.png,{n % 2},{folder[-1]}" for folder in folders for n in range(4)]
    assert read(agrees, "file,sex,kind").class_names == list(folders)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{0}/{0} ({1}).png", "{0}/{0} ({1})_mask_1.png"),
        ("{0}/images/{1}.png", "{0}/masks/{1}.png"),
        ("images/{0}/{1}.png", "ground_truth/{0}/{1}_seg.jpg"),
    ],
)
def test_masks_are_left_out_and_counted(read, tmp_path, image, mask):
    for name in paths(mask, "xy", range(3)):
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.pad(np.full((20, 30), 255, np.uint8), 17)).save(path)
    index = read(paths(image, "xy", range(3)))
    assert (len(index.names), index.class_names) == (6, ["x", "y"])
    assert "6 masks" in index.notes[0]


def test_photos_of_masks_stay(read):
    assert len(read(paths("{}/{}{}.png", ["mask", "no_mask"], range(3), ["", "_mask"])).names) == 12


@pytest.mark.parametrize("pair", [("-1", "1"), ("HER2-", "HER2"), ("1-2", "12"), ("grade -1", "grade 1")])
def test_signs_and_digits_keep_classes_apart(read, pair):
    index = read(
        [f"a/{pair[0]}/0.png", f"b/{pair[1]}/0.png", "a/Some Thing/0.png", "b/some-thing/0.png"], needs="domains"
    )
    assert len(index.class_names) == 3
    assert set(pair) < set(index.class_names)


@pytest.mark.parametrize("versions", [10, 40])
def test_many_versions_of_a_photo_are_one_duplicate_group(tmp_path, versions):
    for number, version in product(range(8), range(versions)):
        (folder := tmp_path / "xy"[number % 2]).mkdir(exist_ok=True)
        photo(number).save(folder / f"{number}_{version}.jpg", quality=95 - version // 2, subsampling=2 * (version % 2))
    data = FolderClasses(tmp_path, 32)
    photos = [name.split("/")[1].partition("_")[0] for name in data.index.names]
    assert (
        len(set(zip(photos, data.contents.duplicate_groups, strict=True)))
        == len(set(data.contents.duplicate_groups))
        == 8
    )


def test_the_shots_of_a_fixed_camera_are_no_versions(tmp_path):
    rng = np.random.default_rng(0)
    for label, shot in product("xy", range(30)):
        (tmp_path / label).mkdir(exist_ok=True)
        pixels = np.asarray(photo(label).resize((64, 64)), float) + rng.normal(0, 1, (64, 64, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / label / f"{shot}.png")
    assert FolderClasses(tmp_path, 64).protocol().copies is None


@pytest.mark.parametrize("module", [FolderClasses, FolderDomains, FolderSites])
def test_a_users_classes_are_neither_mirrored_nor_made_grey_by_default(tmp_path, module):
    trees.tree(tmp_path, "ab", classes=2, images=20)
    augmentation, rng = module(tmp_path, 8, target="a").augmentation, np.random.RandomState(0)
    changes = [change for _ in range(50) for change in augmentation.draw(rng, 3, 16) if change]
    assert {(change.function.__name__, change.values[-1]) for change in changes} == {("crop_and_flip", False)}


def test_a_large_sites_images_are_drawn_from_a_sample_and_never_from_the_scored_patient(read, tmp_path, monkeypatch):
    monkeypatch.setattr("data_modules.settings.sites.LARGE_SITE", 40)
    read(paths("{0}{1}{2}_{3}.png,{1},{0},{0}{2}", "ab", "xy", range(12), range(2)), "path,label,site,patient")
    data = FolderSites(tmp_path / "root/table.csv", 8, target="b", site_images=8, eval_batch_size=4)
    groups, draws = np.array(data.index.groups), data._draws("test")
    assert sorted(np.concatenate([scored for _, scored, _ in draws])) == data.contents.splits["test"].tolist()
    for _, scored, site in draws:
        assert (len(set(site)), site.base) == (8, None)
        assert set(groups[site]).isdisjoint(groups[scored])


@pytest.mark.parametrize(("kind", "share"), [("colour", 0), ("size", 0), ("direction", 0.75)])
def test_training_changes_nothing_that_tells_the_classes_apart(tmp_path, kind, share):
    rng = np.random.default_rng(0)
    for site, label, number in product("ab", (0, 1), range(30)):
        pixels = rng.normal(100 + rng.normal(0, 3), 5, (16, 16, 3))
        height, width = {"colour": (6, 6), "size": (6 + 4 * label,) * 2, "direction": (4 + 8 * label, 12 - 8 * label)}[
            kind
        ]
        pixels[:height, :width] += (120, 60 * label if kind == "colour" else 0, 0)
        (path := tmp_path / site / str(label) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    episodes = FolderSites(tmp_path, 16, target="b").training_batches()
    assert (episodes.made_sites, episodes.augmentation.name) == (share, "zoom" if share else False)
    assert FolderSites(tmp_path, 16, target="b", made_sites=0.5).training_batches().made_sites == 0.5


def test_a_site_on_the_body_does_not_divide_a_patient(read):
    assert group_sizes(read(NUMBERED_AT_EACH_SITE, "path,label,site,patient", root="table.csv")) == [6] * 4


@pytest.mark.parametrize("person", ["case", "patient_code", "donor_id"])
def test_the_patient_goes_before_the_slide(read, person):
    rows = paths("{0}{1}{2}.png,{0},{0}{1}{2},{0}{1}", "xy", range(3), range(2))
    assert group_sizes(read(rows, f"path,label,slide_id,{person}", root="table.csv")) == [2] * 6


def test_a_column_of_a_few_kinds_is_no_group_and_an_unneeded_site_may_be_blank(read):
    index = read(
        ["a.png,x,mole,Canon", "b.png,y,mole,CANON", "c.png,y,wart,"], "path,label,lesion,camera", root="table.csv"
    )
    assert (group_sizes(index), index.domain_names) == ([], [""])


def test_a_few_files_without_a_patient_leave_the_others_grouped(read):
    rows = [
        *paths("x/patient{}_{}.png", range(3), range(2)),
        *paths("y/control{}_{}.png", range(3), range(2)),
        "x/IMG_1.png",
    ]
    index = read(rows)
    assert (group_sizes(index), index.group_unit) == ([2] * 6, "patient")


def test_two_levels_that_may_be_the_patients_are_asked_about(read):
    rows = paths("{0}/{0}type{1}/SOB_{0}{1}{2}/{3}0X/a.png", "xy", "ab", range(2), range(1, 3))
    with pytest.raises(DataError, match="data.levels"):
        read(rows, subfolders="same_class")
    assert group_sizes(read(rows, levels=["class", "part", "group"])) == [2] * 8


def test_levels_that_the_folders_lack_are_refused(read):
    with pytest.raises(DataError, match="fewer levels"):
        read(paths("{}/{}/0.png", "ab", "xy"), levels=["domain", "class", "group"])


def test_videos_that_each_split_numbers_anew_are_asked_about(read):
    rows = paths("{}/{}/video{}_frame{}.png", ["train", "test"], "xy", range(2), range(2))
    with pytest.raises(DataError, match="groups_span_domains"):
        read(rows)
    assert group_sizes(read(rows, groups_span_domains=False)) == [4] * 4


def test_a_table_that_repeats_the_classes_keeps_the_patient_folders(read):
    index = read(paths("{0}/{0}name{1}/{2}.png,{0}", "xy", range(4), range(2)), "path,label")
    assert (index.class_names, group_sizes(index)) == (["x", "y"], [2] * 8)


def test_a_table_that_corrects_a_label_keeps_all_else_of_the_folders(read):
    read(paths("{}/test/{}/0.png", "ab", "xy"), needs="images")
    rows = paths("{0}/train/{1}/{2}.png,{1}", "ab", "xy", range(4))
    index = read(["a/train/x/0.png,y", *rows[1:]], "path,label", "domains")
    assert (index.domain_names, index.splits.count("test"), index.labels.tolist().count(1)) == (["a", "b"], 4, 11)


def test_a_column_of_coordinates_does_not_outrank_class_folders(read):
    with pytest.raises(DataError, match="data.ignore"):
        read(paths("{0}/{0}{1}.png,{1},{1}", ["benign", "malignant"], range(4)), "filename,x,y")


def test_a_table_finds_the_image_and_not_its_mask(read, tmp_path):
    for name in paths("{0}/masks/{0}{1}.png", "xy", range(5)):  # the last has no image
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(path)
    rows = [f"{label}{n}.png,{label}{n // 2}" for label, n in product("xy", range(4))]
    (tmp_path / "root/patients.csv").write_text("\n".join(["filename,patient_id", *rows]))
    (tmp_path / "root/costs.csv").write_bytes("Käse,Preis\nGouda,5".encode("cp1252"))
    index = read(paths("{0}/images/{0}{1}.png", "xy", range(4)))
    assert (len(index.names), group_sizes(index)) == (8, [2] * 4)
