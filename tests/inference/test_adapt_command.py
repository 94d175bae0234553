"""`mnorm adapt`, and the same path through `predict --site` and `export --site`. The sites are synthetic."""

import csv
import io
import json
import shutil
from datetime import date
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch.testing import assert_close

import mnorm as library
from mnorm.backbones.classifiers import load_classifier
from tests.adaptation.sites import CLASSES, save_folder, stripes, trained
from tests.command import checkpoint, results
from tests.data_modules import trees

MINE = "mine.pth --architecture tests.adaptation.sites.Stripes --image_size 16 --mean 0 --std 1"
FIT = (
    "--config folder_domains.yaml --model.pretrained null --model.backbone conv4 --model.filters 8 --model.norm cbn "
    "--data.image_size 16 --data.target none --data.augment false --model.lr 0.02 --model.head_lr 0.02 "
    "--trainer.max_steps 30 --trainer.val_check_interval 30"
)
BEST = "run/checkpoints/best.ckpt"


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    root = tmp_path_factory.mktemp("labs")
    save_folder(root / "old_lab", *stripes(90, seed=1))
    images, labels = stripes(45, seed=2)
    save_folder(root / "new_lab", 0.25 * images, labels)  # a dim lamp
    save_folder(root / "blank", torch.zeros(8, 3, 16, 16), [0] * 8)
    return root


@pytest.fixture
def run(mnorm, labs):
    mnorm.trained(f"{FIT} --data.root {labs}/old_lab")


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def accuracy(path):
    return np.mean([row["label"] == Path(row["path"]).parent.name for row in table(path)])


@pytest.mark.slow
def test_from_a_file_of_weights_to_a_checked_onnx_file(mnorm, labs):
    torch.save({"model": trained().state_dict()}, "mine.pth")
    command = f"adapt {MINE} --site {labs}/new_lab --source {labs}/old_lab"
    assert "was adapted" in mnorm(command, "--output adapted")
    assert accuracy("adapted/labels.csv") > 0.95

    session, rows = onnxruntime.InferenceSession("adapted/model.onnx"), table("adapted/labels.csv")
    about = json.loads(session.get_modelmeta().custom_metadata_map["mnorm"])
    named = {"classes": CLASSES, "site": "new_lab", "source_model": "mine.pth", "date": date.today().isoformat()}
    assert about | named == about
    images = np.stack([Image.open(row["path"]) for row in rows] + [np.eye(16, dtype=np.uint8)[..., None] * [255, 0, 0]])
    probabilities, unlike = session.run(None, {"images": images.transpose(0, 3, 1, 2).astype(np.uint8)})
    assert probabilities.max(1)[:-1] == pytest.approx([float(row["probability"]) for row in rows], abs=1e-4)
    assert (unlike > 1).tolist() == [row["doubt"] == "unlike" for row in rows] + [True]
    for name in ("model.onnx", "report.html"):
        assert str(labs).encode() not in Path("adapted", name).read_bytes()

    # As Excel saves it in much of Europe, with one row left empty.
    asked = [row["path"] for row in table("adapted/to_label.csv")]
    assert len(asked) == 20
    filled = ["path;label", f"{asked[0]};", *(f"{path};{Path(path).parent.name.title()} " for path in asked[1:])]
    Path("adapted/to_label.csv").write_text("\r\n".join(filled), encoding="utf-8-sig")
    assert "to_label.csv" in mnorm.refused(command, "--output adapted")  # the labels are not lost
    assert "From 19 labelled images" in mnorm(command, "--output adapted --labelled adapted/to_label.csv")
    assert "95% interval" in Path("adapted/report.html").read_text(encoding="utf-8")
    assert Path("adapted/to_label.csv").read_text(encoding="utf-8-sig").splitlines() == filled


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("mine.pth", "--architecture"),
        ("mine.pth --architecture resnet18", "--image_size"),
        ("mine.pth --architecture resnet18 --image_size 16", "do not fit resnet18"),
        ("mine.pth --architecture resnot --image_size 16", "unknown"),
        (f"{MINE} --mean 0 0", "3 channel"),
        (f"{MINE} --classes a b", "3 classes"),
        ("absent.ckpt", "no checkpoint"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(mnorm, labs, model, cause):
    torch.save(trained().state_dict(), "mine.pth")
    assert cause in mnorm.refused(f"adapt {model} --site {labs}/new_lab --output adapted")
    assert not Path("adapted").exists()


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_a_timm_folder_keeps_its_head_its_classes_and_its_preprocessing(mnorm, crop_mode):
    inputs = {"input_size": (3, 32, 32), "crop_pct": 0.8, "crop_mode": crop_mode, "mean": (0.1, 0.2, 0.3)}
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=inputs).eval()
    timm.models.save_for_hf(model, "folder", model_config={"label_names": CLASSES})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photos = [trees.picture(str(size)).resize(size) for size in ((90, 61), (47, 120), (20, 20))]
    expected = model(torch.stack([*map(transform, photos)])).softmax(1).max(1)
    rows = library.Classifier("folder").predict(photos)
    assert [row.label for row in rows] == [CLASSES[label] for label in expected.indices]
    assert [row.probability for row in rows] == pytest.approx(expected.values.tolist(), abs=1e-5)


@pytest.mark.slow
def test_a_file_gets_the_network_of_that_name_which_it_fits(tmp_path):
    model, images = torchvision.models.efficientnet_b0(num_classes=5).eval(), torch.randn(2, 3, 32, 32)
    torch.save({f"module.{key}": value for key, value in model.state_dict().items()}, tmp_path / "mine.pth")
    loaded = load_classifier(str(tmp_path / "mine.pth"), "efficientnet_b0", {"image_size": 32})  # timm has one too
    assert_close(loaded.network(images), model(images))


@pytest.mark.usefixtures("run")
def test_any_checkpoint_adapts_by_what_it_stores(mnorm, labs):
    predict = f"predict --ckpt_path {BEST} {labs}/new_lab --output"
    mnorm(predict, "plain.csv")
    assert "was adapted" in mnorm(predict, f"adapted.csv --site {labs}/new_lab")
    assert accuracy("plain.csv") < 0.7 < 0.9 < accuracy("adapted.csv")
    for site, reason in (("blank", "blank"), ("old_lab", "like the source")):
        assert reason in mnorm(predict, f"same.csv --site {labs}/{site}")
        assert table("same.csv") == table("plain.csv")

    result = library.adapt(BEST, labs / "new_lab")
    loaded = library.adapt(library.algorithms.DomainGeneralization.load_from_checkpoint(BEST), labs / "new_lab")
    assert_close(result.model.state_dict(), loaded.model.state_dict())
    assert library.adapt(BEST, labs / "new_lab", labs / "old_lab").shift == pytest.approx(result.shift, rel=0.3)


@pytest.mark.usefixtures("run")
def test_a_checkpoint_without_a_summary_asks_for_the_source(mnorm, labs):
    torch.save({key: value for key, value in checkpoint("run", "best").items() if key != "source"}, "bare.ckpt")
    predict = f"predict --ckpt_path bare.ckpt {labs}/new_lab --site {labs}/new_lab --output adapted.csv"
    assert "--source" in mnorm.refused(predict)
    mnorm(predict, f"--source {labs}/old_lab")
    assert accuracy("adapted.csv") > 0.9


def test_the_stored_summary_is_that_of_the_averaged_weights(mnorm, labs):
    mnorm(f"fit {FIT} --data.root {labs}/old_lab --model.average_decay 1 --trainer.max_steps 6 --run_dir run")
    assert library.adapt("run/checkpoints/last.ckpt", labs / "old_lab").shift < 0.01


@pytest.mark.usefixtures("run")
def test_predict_takes_images_in_memory_as_it_takes_their_files(labs):
    classifier, files = library.Classifier(BEST), sorted((labs / "old_lab").rglob("*.png"))[::40]
    expected = [(row.label, pytest.approx(row.probability, abs=1e-6)) for row in classifier.predict(*files)]
    pictures = [Image.open(file) for file in files]
    arrays = np.stack(pictures)
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    mixed = [pictures[0], files[1], arrays[2]]
    for given in (files, pictures, arrays, [*arrays], tensors, tensors / 255, map(Path.read_bytes, files), mixed):
        assert [row[1:] for row in classifier.predict(given)] == expected
    assert [row.path for row in classifier.predict(mixed)] == [None, files[1], None]

    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    pictures[0].transpose(Image.Transpose.ROTATE_90).save(turned := io.BytesIO(), "PNG", exif=exif)
    assert [row[1:] for row in classifier.predict(turned.getvalue(), Image.open(turned))] == expected[:1] * 2
    for bad, cause in ((b"<html>", "cannot be read"), (3, "PIL image"), (arrays[0].astype(np.uint16), "bit_depth")):
        with pytest.raises(library.DataError, match=cause):
            classifier.predict(bad)


@pytest.mark.usefixtures("run")
def test_a_checkpoint_for_sharing_is_the_same_model_without_training_state_or_paths(mnorm, labs):
    mnorm(f"export --ckpt_path {BEST} --output shared.ckpt")
    assert str(labs.parent).encode() in Path(BEST).read_bytes()
    assert str(labs.parent).encode() not in Path("shared.ckpt").read_bytes()
    assert "optimizer_states" not in torch.load("shared.ckpt")
    original, shared = (library.Classifier(path, site=labs / "new_lab") for path in (BEST, "shared.ckpt"))
    assert shared.predict(labs / "new_lab") == original.predict(labs / "new_lab")
    mnorm(f"test --ckpt_path shared.ckpt --data.root {labs}/old_lab --run_dir again")
    assert results("again")["accuracy"] == results("run")["accuracy"]
    assert "cannot resume" in mnorm.refused(f"fit --ckpt_path shared.ckpt --data.root {labs}/old_lab")
    shutil.copy(BEST, "other.ckpt")
    assert "other.ckpt" in mnorm.refused(f"export --ckpt_path {BEST} --output other.ckpt")
    assert "--ckpt_path" in mnorm.refused(f"export --ckpt_path {BEST} --site {labs}/new_lab --output new.ckpt")


def test_a_file_gives_its_head_to_an_architecture_that_is_published_without_one(tmp_path, monkeypatch):
    def without_a_head_by_default(name, num_classes=0, **options):  # as DINOv2 is
        return create_model(name, num_classes=num_classes, **options)

    create_model = timm.create_model
    trained = create_model("test_vit", num_classes=4, img_size=32).eval()
    torch.save(trained.state_dict(), tmp_path / "vit.pt")
    monkeypatch.setattr(timm, "create_model", without_a_head_by_default)
    network = load_classifier(str(tmp_path / "vit.pt"), "test_vit", {"image_size": 32}).network
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(network(images), trained(images))
