"""Labelling by examples alone. A file of random weights stands in for the pretrained ones."""

import csv
import zipfile
from pathlib import Path

import numpy as np
import pytest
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


def test_leaving_one_out_equals_starting_anew_without_it():
    features = torch.nn.functional.normalize(torch.randn(7, 5, dtype=torch.float64))
    labels = torch.tensor([0, 0, 1, 1, 1, 2, 2])
    for left, got in enumerate(nearest_mean.leave_one_out(features, labels)):
        means = [features[(labels == label) & (torch.arange(7) != left)].mean(0) for label in range(3)]
        cosines = torch.stack([torch.cosine_similarity(features[left], mean, 0) for mean in means])
        torch.testing.assert_close(got, (nearest_mean.SCALE * cosines).softmax(0))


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
