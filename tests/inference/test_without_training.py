"""Labelling by examples alone. A file of random weights stands in for the pretrained ones."""

import csv
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image

import mnorm as library
from mnorm.inference import nearest_mean
from tests.inference.test_export import assert_onnx_matches

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def paint(folder, count, colours=COLOURS):
    rng = np.random.default_rng(count)
    for name in colours:
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            pixels = np.add(COLOURS[name], rng.integers(-30, 30, (32, 32, 3)))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name, f"{name}{number}.png"))


@pytest.fixture
def network(resnet_weights, monkeypatch):
    monkeypatch.setattr("mnorm.inference.classifier.DEFAULT_WEIGHTS", str(resnet_weights))
    monkeypatch.setattr("mnorm.inference.classifier.DEFAULT_IMAGE_SIZE", 32)
    monkeypatch.setattr(nearest_mean, "choose_architecture", lambda *_: "resnet18")


def test_the_probabilities_are_those_of_the_nearest_mean_by_cosine(mnorm, network, resnet_weights):
    paint("examples", 2)
    paint("new", 3)
    resnet = timm.create_model("resnet18").eval()
    resnet.load_state_dict(torch.load(resnet_weights))

    def unit(vector):
        return vector / np.linalg.norm(vector)

    def features(file):
        pixels = (np.array(Image.open(file)) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        maps = resnet.forward_features(torch.tensor(pixels).permute(2, 0, 1)[None].float())
        return unit(maps.mean((0, 2, 3)).double().detach().numpy())

    means = {name: unit(np.mean([*map(features, Path("examples", name).iterdir())], 0)) for name in COLOURS}
    rows = library.Classifier(support="examples").predict("new", top_k=3)
    assert len(rows) == 27
    for path, label, probability in rows:
        weights = {name: np.exp(nearest_mean.SCALE * features(path) @ mean) for name, mean in means.items()}
        assert probability == pytest.approx(weights[label] / sum(weights.values()), abs=1e-4)


def test_leaving_a_unit_out_equals_starting_anew_without_it():
    features = torch.nn.functional.normalize(torch.randn(9, 5, dtype=torch.float64))
    labels, units = torch.tensor([0, 0, 1, 1, 1, 2, 2, 0, 2]), torch.tensor([7, 1, 2, 2, 4, 5, 7, 3, 0])
    for left, got in enumerate(nearest_mean.leave_one_out(features, labels, units)):
        means = [features[(labels == label) & (units != units[left])].mean(0) for label in range(3)]
        cosines = torch.stack([torch.cosine_similarity(features[left], mean, 0) for mean in means])
        torch.testing.assert_close(got, (nearest_mean.SCALE * cosines).softmax(0))


def blocks(seed):
    return np.random.default_rng(seed).integers(0, 250, (4, 4)).repeat(8, 0).repeat(8, 1)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_groups_do_not_raise_the_expected_accuracy_of_random_labels(mnorm, network):
    rows = ["path,label,group"]
    for photo in range(12):
        for version in range(4):
            save(path := f"{photo}_{version}.png", (0.9 * blocks(photo) + 5 * version).astype(np.uint8))
            rows.append(f"{path},{'abcdef'[photo % 6]},photo {photo}")
    Path("grouped.csv").write_text("\n".join(rows))
    Path("plain.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))
    grouped, plain = (library.Classifier(support=f"{name}.csv").leave_one_out for name in ("grouped", "plain"))
    assert (grouped.n, plain.n) == (12, 48)
    assert grouped.interval[0] < 1 / 6 < plain.interval[0]


def test_examples_as_users_keep_them_give_the_labels_and_estimate_of_a_clean_folder(mnorm, network):
    def outcome(support, images="new"):
        classifier = library.Classifier(support=support)
        rows = [(row.path.name, row.label, round(row.probability, 5)) for row in classifier.predict(images)]
        return classifier.leave_one_out[:3], rows

    for number in range(9):
        folder = f"examples/{'ab'[number % 2]}" if number < 6 else "new"
        save(f"{folder}/{number}.png", blocks(number).astype(np.uint8))
    clean = outcome("examples")
    assert outcome(*(shutil.make_archive(name, "zip", name) for name in ("examples", "new"))) == clean

    shutil.copytree("examples", "kept/train")
    shutil.copytree("new", "kept/test/a")
    shutil.copytree("new", "kept/train/b/@eaDir")
    shutil.copy("examples/a/0.png", "kept/train/a/0 copy.png")
    with pytest.warns(UserWarning, match="3 image.* marked|1 example.* copies"):
        assert outcome("kept") == clean


def test_an_example_that_was_saved_again_counts_once(mnorm, network):
    for number in range(6):
        pixels = np.random.default_rng(number).integers(0, 256, (5, 5, 3), np.uint8)
        for suffix in ("png", "jpg"):
            save(f"examples/{'ab'[number % 2]}/{number}.{suffix}", np.array(Image.fromarray(pixels).resize((128, 128))))
    assert library.Classifier(support="examples").leave_one_out.n == 6


def test_one_scale_comes_from_the_examples(mnorm, network):
    for number in range(8):
        pixels, folder = blocks(number), f"examples/{'ab'[number % 2]}" if number < 4 else "new"
        save(f"8/{folder}/{number}.png", pixels.astype(np.uint8))
        save(f"12/{folder}/{number}.png", (pixels * 4095 / 255).round().astype(np.uint16))
    for bits, top in ((8, 100), (12, 1606)):  # alone, it would pass for an image of 11 bits
        save(f"{bits}/dim.png", (blocks(0) > 99).astype(np.uint8 if bits == 8 else np.uint16) * top)
    found = []
    for bits in (8, 12):
        classifier = library.Classifier(support=f"{bits}/examples")
        found.append([row[1:] for part in ("new", "dim.png") for row in classifier.predict(f"{bits}/{part}")])
    assert found[0] == found[1]


def test_classes_that_differ_only_in_a_fifth_channel(mnorm, network):
    for number in range(6):
        pages = np.stack([blocks(0) + number] * 4 + [blocks(1 + number % 2)]).astype(np.uint8)
        (folder := Path("examples" if number < 4 else "new", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(folder / f"{number}.tif", pages, imagej=True)
    classifier = library.Classifier(support="examples")
    assert [row.label for row in classifier.predict("new")] == ["a", "b"]
    save("grey.png", blocks(0).astype(np.uint8))
    with pytest.raises(library.DataError, match=r"grey\.png"):
        classifier.predict("grey.png")


def test_predictions_serve_as_examples_from_anywhere_and_are_kept_once_they_are_input(mnorm, network, monkeypatch):
    paint("examples", 1)
    mnorm("predict --support examples --output out/labels.csv examples")
    monkeypatch.chdir("out")
    mnorm("predict --support labels.csv --output again.csv ../examples/red")
    assert "\n../examples/red/red0.png,red," in Path("again.csv").read_text()
    assert "labels.csv" in mnorm.refused("predict --support labels.csv --output labels.csv ../examples")
    Path("again.csv").write_bytes(corrected := Path("again.csv").read_bytes().replace(b",red,", b",blue,"))
    assert "again.csv" in mnorm.refused("predict --support labels.csv --output again.csv ../examples")
    assert Path("again.csv").read_bytes() == corrected


def test_predictions_for_an_archive_serve_as_examples(mnorm, network):
    paint("examples", 2)
    shutil.make_archive("photos", "zip", ".", "examples")
    mnorm("predict --support examples --output labels.csv photos.zip")
    mnorm("predict --support labels.csv --output again.csv photos.zip")
    assert "photos.zip/examples/red/red0.png,red," in Path("labels.csv").read_text()
    assert Path("again.csv").read_text() == Path("labels.csv").read_text()


def test_the_command_gives_runners_up_an_estimate_and_the_mislabelled_example(mnorm, network):
    paint("examples", 4)
    paint("new", 1)
    Path("examples/red/red0.png").rename("examples/blue/red0.png")
    out = mnorm("predict --support examples --output labels.csv --top_k 2 new")
    assert "Expected accuracy: 92%" in out
    assert out.count("Mislabelled?") == 1
    assert "red0.png is given as blue, but looks like red" in out
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert [row["label"] for row in rows] == [Path(row["path"]).parent.name for row in rows] == sorted(COLOURS)
    assert all(
        row["label_2"] != row["label"] and float(row["probability_2"]) < float(row["probability"]) for row in rows
    )
    mnorm("predict --support examples --output labels.csv new")  # it may overwrite its own table


def test_two_classes_of_one_image_are_enough_and_a_csv_file_may_list_them(mnorm, network):
    paint("examples", 1, ["red", "green"])
    paint("new", 2, ["green"])
    assert "cannot be estimated" in mnorm("predict --support examples --output a.csv new")
    Path("list.csv").write_text("path,label\nexamples/red/red0.png,red\nexamples/green/green0.png,green")
    mnorm("predict --support list.csv --output b.csv new")
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    assert Path("a.csv").read_text().count(",green,") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --support"),
        ("--support examples --top_k 0", "top_k"),
        ("--support examples --image_size 0", "image_size"),
        ("--ckpt_path a.ckpt --image_size 32", "has its own weights and size"),
    ],
)
def test_refusals(mnorm, network, flags, message):
    paint("examples", 1)
    assert message in mnorm.refused("predict --output labels.csv examples", flags)
    assert not Path("labels.csv").exists()


@pytest.mark.slow
def test_the_default_network_labels_real_photos_and_exports(mnorm, real_data):
    with zipfile.ZipFile(real_data / "pacs_112px.zip") as archive:
        for name in ("dog", "guitar", "house"):
            files = sorted(f for f in archive.namelist() if f"photo/{name}/" in f and not f.endswith("/"))[:12]
            for number, file in enumerate(files):
                (path := Path("examples" if number < 2 else "new", name, Path(file).name)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                path.write_bytes(archive.read(file))
    _, rows = assert_onnx_matches(library.Classifier(support="examples"), "new")
    assert sum(row.label == row.path.parent.name for row in rows) >= 27
