import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mnorm as library
from data_modules import FolderDomains
from mnorm.algorithms import DomainGeneralization
from tests.command import DOMAINS, FEW_SHOT
from tests.data_modules import trees

BEST = "run/checkpoints/best.ckpt"
PREDICT = f"predict --ckpt_path {BEST} --output out.csv"


def support(sizes):
    for name, count in sizes.items():
        trees.tree(Path("support"), classes=[name], images=count)
    return "--support support"


def written():
    return list(csv.DictReader(Path("out.csv").read_text().splitlines()))


@pytest.mark.parametrize("algorithm", ["protonet", pytest.param("maml", marks=pytest.mark.slow), "versa"])
def test_uneven_classes_and_one_query_give_names_and_match_the_call(mnorm, algorithm):
    mnorm.trained(f"{FEW_SHOT} --algorithm {algorithm}" + " --model.test_inner_steps 2" * (algorithm == "maml"))
    flag, query = support({"owl": 1, "fox": 2, "élan": 5}), "support/owl/0.png"
    mnorm(PREDICT, flag, query)
    classifier = library.Classifier(BEST, "support")
    (row,), (alone,) = written(), classifier.predict(query)
    assert classifier.classes == ["fox", "owl", "élan"]
    assert (row["path"], row["label"]) == (query, alone.label)
    assert float(row["probability"]) == pytest.approx(alone.probability, abs=1e-6)
    among = next(other for other in classifier.predict("support", batch_size=3) if other.path == alone.path)
    assert among.probability == pytest.approx(alone.probability, abs=1e-5)
    if algorithm == "protonet":
        assert alone.label == "owl"  # it is its class's prototype
    if algorithm == "maml":
        assert "ways" in mnorm.refused(PREDICT, support({"fourth": 1}), query)


def test_predictions_are_those_of_the_runs_own_test(mnorm):
    trees.tree(Path("images"), ["a", "b", "c"], classes=["=cat", "dog"], images=5)
    small = "--model.pretrained null --model.backbone conv4 --data.image_size 16 --trainer.max_steps 2"
    mnorm("fit --config folder_domains.yaml --data.root images --data.target c --run_dir run", small)
    mnorm(PREDICT, "images/c --batch_size 4")
    data = FolderDomains(root="images", target="c", image_size=16)
    with torch.no_grad():
        best = DomainGeneralization.load_from_checkpoint(BEST).eval()(data.evaluation_batches("test")[0].images)
    best = (best / torch.load(BEST)["calibration"]["temperature"]).softmax(1).max(1)
    expected = sorted(zip(best.values.tolist(), [["'=cat", "dog"][label] for label in best.indices], strict=True))
    got = sorted((float(row["probability"]), row["label"]) for row in written())
    assert [probability for probability, _ in got] == pytest.approx([p for p, _ in expected], abs=1e-5)
    assert sorted(label for _, label in got) == sorted(label for _, label in expected)


def test_folders_as_users_save_them_and_refusals(mnorm):
    mnorm.trained(FEW_SHOT)
    flag = support({"a": 1, "b": 2})
    trees.save(Path("new/one.png"))
    mnorm(PREDICT, flag, "new")
    clean = written()

    shutil.copytree("support", "unzipped/support")
    for litter in ("new/.DS_Store", "new/notes.txt", "unzipped/support/a/._0.png", "unzipped/support/Thumbs.db"):
        Path(litter).write_text("litter")
    Image.open("new/one.png").convert("RGBA").save("new/one.png")
    mnorm(PREDICT, "--support unzipped new new/one.png")
    assert written() == clean

    Path("new/broken.jpg").write_text("<html>")
    assert "new/broken.jpg" in mnorm.refused(PREDICT, "--support unzipped new")
    assert "Give --support" in mnorm.refused(PREDICT, "new")
    assert "Try cpu" in mnorm.refused(PREDICT, flag, "new --device meta")
    assert "does not exist" in mnorm.refused(PREDICT, "--support unzipped absent")
    assert "run/scores.csv" in mnorm.refused(PREDICT, "--support unzipped new --output run/scores.csv")
    assert written() == clean
    assert "broken.jpg" in mnorm.run(PREDICT, "--support unzipped new --skip_broken").err
    assert written() == clean


def test_a_transductive_norm_warns_and_is_not_exported(mnorm):
    mnorm("fit", DOMAINS, "--model.norm tbn --run_dir run")
    trees.tree(Path("new"))
    assert "transductive" in mnorm.run(PREDICT, "new").err
    assert len(written()) == 12
    assert "transductive" in mnorm.refused("export --output model.onnx --ckpt_path", BEST)
    assert not Path("model.onnx").exists()


def test_every_image_is_classified_whatever_its_name_and_other_files_are_counted(mnorm):
    mnorm.trained(FEW_SHOT)
    flag, kinds = (
        support({"a": 1, "b": 1}),
        {"a.jpg": "JPEG", "b.mpo": "MPO", "c.heif": "HEIF", "d": "PNG", "e.jpe": "JPEG"},
    )
    Path("support/a/0.png").rename("support/a/no extension")
    Path("new").mkdir()
    for name, kind in kinds.items():
        trees.picture(name).save(Path("new", name), kind)
    for name in ("notes.txt", "README"):
        Path("new", name).write_text("P1 is the first page")
    status, out, err = mnorm.run(PREDICT, flag, "new")
    assert (status, [row["path"] for row in written()]) == (0, [f"new/{name}" for name in kinds])
    assert "Classified 5 image(s)" in out
    assert "Ignored 2 file(s) in new" in err


@pytest.mark.slow
def test_the_bit_depth_of_training_reaches_predictions_and_the_export(mnorm):
    mnorm.trained(f"{FEW_SHOT} --data.bit_depth 10")
    flag, grey = support({"a": 1, "b": 1}), np.arange(256).reshape(16, 16)
    Image.fromarray(grey.astype(np.uint8)).save("8.png")
    Image.fromarray((grey * 1023 / 255).round().astype(np.uint16)).save("10.png")
    mnorm(PREDICT, flag, "8.png 10.png")
    shallow, deep = written()
    assert (shallow["label"], shallow["probability"]) == (deep["label"], deep["probability"])
    Image.fromarray((grey * 257).astype(np.uint16)).save("16.png")
    assert "--data.bit_depth 16" in mnorm.refused(PREDICT, flag, "16.png")
    (row,) = library.Classifier(BEST, "support", data={"bit_depth": 16}).predict("16.png")
    assert row.probability == pytest.approx(float(shallow["probability"]), abs=1e-6)

    mnorm("export --output model.pt2 --ckpt_path", BEST, flag)
    torch.export.load("model.pt2", extra_files=(files := {"mnorm": ""}))
    described = json.loads(files["mnorm"])["preprocessing"]
    assert json.loads(files["mnorm"])["format_version"] == 3
    assert described == {"size": 16, "channels": 3, "resample": "bicubic", "bit_depth": 10}


def test_a_model_that_was_trained_on_unscaled_pixels_gets_them_unless_told_otherwise(mnorm):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "d9cd579.zip", ".")
    grey, best = np.arange(256).reshape(16, 16), "runs/float32/checkpoints/best.ckpt"
    deep = (grey * 4095 / 255).round()
    for name, pixels in {"8": grey, "dark": (deep / 257).round()}.items():
        Image.fromarray(pixels.astype(np.uint8)).save(f"{name}.png")
    Image.fromarray(deep.astype(np.uint16)).save("12.png")
    with pytest.warns(UserWarning, match=r"data\.literal"):
        bright, dark, as_trained = library.Classifier(best).predict("8.png", "dark.png", "12.png")
    assert as_trained.probability == pytest.approx(dark.probability, abs=1e-6)
    assert "--data.bit_depth" in mnorm.refused(
        f"predict --ckpt_path {best} --output out.csv --data.literal false 12.png"
    )
    mnorm(f"predict --ckpt_path {best} --output out.csv --data.literal false --data.bit_depth 12 12.png")
    assert float(written()[0]["probability"]) == pytest.approx(bright.probability, abs=1e-6)
    assert abs(bright.probability - dark.probability) > 1e-5


def test_the_readers_flags_reach_the_examples(mnorm):
    mnorm.trained(FEW_SHOT)
    support({"a": 1, "b": 1})
    Path("list.csv").write_text("shot,kind,note\nsupport/a/0.png,x,p\nsupport/b/0.png,y,q")
    mnorm(PREDICT, "--support list.csv --data.columns.path shot support --data.columns.label kind")
    assert [row["label"] for row in written()] == ["x", "y"]
    assert "shots" in mnorm.refused(PREDICT, "--support support --data.shots 1 support")
