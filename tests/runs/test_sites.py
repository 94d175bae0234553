"""From labelled sites to an adapted file, through the real command."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mnorm as api
from mnorm.algorithms import SiteAdaptation
from mnorm.norms.forms.site import SiteForm
from tests.adaptation import sites
from tests.command import SITES, assert_same_run, checkpoint, curve, results
from tests.data_modules import trees

CLASSES = {"bright": 140, "dark": 60}
LEARNS = "--model.lr 0.01 --model.head_lr 0.03 --trainer.max_steps 30 --trainer.val_check_interval 15"
LEARNS += " --data.made_sites 0 --model.norm_options.layers 1"


def lab(folder, light, counts=(14, 7), names=CLASSES):
    """A class is a brightness, and a lab adds its own light."""
    for name, level, count in zip(names, CLASSES.values(), counts, strict=True):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            noise = np.asarray(trees.picture(f"{folder.name}/{name}/{number}", 16)) // 16
            Image.fromarray((level + light + noise).astype(np.uint8)).save(folder / name / f"{number}.png")


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    for name, light in {"labs/a": -10, "labs/b": 0, "labs/c": 10, "others/new": 85}.items():
        lab(root / name, light)
    return root


@pytest.fixture
def shipped(mnorm, labs):
    mnorm.trained(f"{SITES} {LEARNS} --data.root {labs}/labs --data.target none")
    return "run/checkpoints/best.ckpt"


def accuracy(rows):
    return np.mean([row.label == row.path.parent.name for row in rows])


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_a_shipped_model_is_scored_at_a_site_that_it_never_saw(mnorm, labs, shipped):
    test = f"test --ckpt_path {shipped} --data.root {labs}/others --data.target new"
    output = mnorm(test, "--data.site_images 12 --run_dir with")
    mnorm(test, "--data.site_images 0 --run_dir without")
    adapted, plain = results("with"), results("without")
    assert "12 site images" in output
    assert "Tested on all of new" in output
    assert [adapted["protocol"][key] for key in ("target", "sources", "site_images")] == ["new", list("abc"), 12]
    assert (adapted["n"], adapted["transductive"], adapted["largest_class_share"]) == (21, False, 14 / 21)
    assert adapted["balanced_accuracy"] == adapted["macro_f1"] == 1
    assert plain["balanced_accuracy"] < 0.7  # the light makes dark images look bright

    report = mnorm("report with without --output report.html --output report.csv")
    rows = [line.split()[:3] for line in report.split("\n\n")[1].splitlines()[2:]]
    assert [row[1:] for row in rows] == [["0", f"{100 * plain['balanced_accuracy']:.1f}"], ["12", "100.0"]]
    assert "number of unlabelled site images" in Path("report.html").read_text(encoding="utf-8")
    assert [(row["site_images"], float(row["balanced_accuracy"])) for row in table("report.csv")] == [
        ("0", pytest.approx(plain["balanced_accuracy"], abs=1e-6)),
        ("12", 1),
    ]


def test_a_new_site_may_lack_classes_but_may_have_no_unknown_class_and_no_seen_image(mnorm, labs, shipped):
    test = f"test --ckpt_path {shipped} --data.site_images 0 --data.root new --data.target"
    lab(Path("new/part"), 0, names=["gone", "Dark"])
    lab(Path("new/other"), 0, names=["gone", "Dark"])
    assert "gone" in mnorm.refused(test, "part")
    shutil.rmtree("new/part/gone")
    mnorm(test, "part --run_dir part")
    assert {(row["label"], row["prediction"]) for row in table("part/predictions.csv")} == {("dark", "dark")}
    assert "part" in mnorm.refused(test, "typo")
    assert "--data.target" in mnorm.refused(test, f"typo --data.root {labs}/others")
    shutil.copytree(labs / "labs/a", "new/renamed")
    shutil.rmtree("new/other")
    assert "trained on" in mnorm.refused(test, "renamed")
    assert "trained on" in mnorm.refused(f"test --ckpt_path {shipped} --data.target b")


def test_any_model_with_fixed_classes_can_be_tested_at_a_new_site(mnorm, labs):
    small = "--model.pretrained null --model.backbone conv4 --model.filters 4 --model.norm cbn --data.image_size 16"
    mnorm(
        f"fit --config folder_domains.yaml {small} --data.root {labs}/labs --data.target c",
        "--trainer.max_steps 1 --run_dir run",
    )
    result = api.evaluate("run/checkpoints/best.ckpt", data={"root": str(labs / "others"), "target": "new"})
    assert (result.n, result.protocol.sources, result.protocol.site_images) == (21, ["a", "b"], None)


def test_predict_and_export_adapt_once_to_the_site(mnorm, labs, shipped, monkeypatch):
    new = labs / "others/new"
    assert "21 image(s) of the site. The model was adapted" in mnorm(
        f"predict --ckpt_path {shipped} --site {new} --output labels.csv {new}"
    )
    rows = table("labels.csv")
    assert all(row["label"] == Path(row["path"]).parent.name for row in rows)
    assert accuracy(api.Classifier(shipped).predict(new)) < 0.8

    classifier = api.Classifier(shipped, site=new)
    monkeypatch.setattr(SiteForm, "infer_from_each", None)  # from here on the moments are constants
    classifier.export("model.pt2")
    exported = torch.export.load("model.pt2", extra_files=(inside := {"mnorm": ""})).module()
    images = torch.stack([torch.tensor(np.array(Image.open(row["path"]))).permute(2, 0, 1) for row in rows])
    assert exported(images).amax(1).tolist() == pytest.approx([float(row["probability"]) for row in rows], abs=1e-5)
    assert json.loads(inside["mnorm"])["site_images"] == 21


@pytest.mark.slow
def test_an_adapted_onnx_file_has_no_more_operations_than_a_frozen_one(mnorm, labs, shipped):
    onnx = pytest.importorskip("onnx")
    mnorm(f"fit {SITES} --data.root {labs}/labs --data.target none --model.norm frozen --run_dir frozen")
    mnorm("export --ckpt_path frozen/checkpoints/best.ckpt --output frozen.onnx")
    mnorm(f"export --ckpt_path {shipped} --site {labs}/others/new --output adapted.onnx")
    assert len(onnx.load("adapted.onnx").graph.node) <= len(onnx.load("frozen.onnx").graph.node)


def test_examples_adapt_the_head(mnorm, labs, shipped):
    lab(Path("examples"), 85, counts=(10, 10), names=["dark", "bright"])  # this site has the names the other way round
    new = labs / "others/new"
    classifier = api.Classifier(shipped, support="examples", site=new)
    assert (classifier.classes, accuracy(classifier.predict(new))) == (["bright", "dark"], 0)
    assert api.Classifier(shipped, support="examples").site_images == 20
    Path("examples/dark").rename("examples/grey")
    assert "grey" in mnorm.refused(f"predict --ckpt_path {shipped} --support examples --output labels.csv {new}")


def test_the_checkpoint_carries_the_calibration_to_results_and_predictions(mnorm, labs, shipped):
    temperature = checkpoint("run", "best")["calibration"]["temperature"]
    assert results("run")["confidence"]["temperature"] == temperature != 1
    image = labs / "labs/a/dark/0.png"
    Image.fromarray(np.full((16, 16, 3), (255, 0, 255), np.uint8)).save("magenta.png")
    mnorm(f"predict --ckpt_path {shipped} --top_k 2 --output labels.csv {image} {labs}/labs magenta.png")
    ordinary, *others, foreign = table("labels.csv")
    assert foreign["doubt"] == "unlike"
    assert np.mean([row["doubt"] == "" for row in others]) > 0.7  # the limit comes from six validation images
    logits = SiteAdaptation.load_from_checkpoint(shipped).eval()(
        torch.tensor(np.array(Image.open(image))).permute(2, 0, 1)[None]
    )
    assert float(ordinary["probability"]) == pytest.approx((logits / temperature).softmax(1).max().item(), abs=1e-5)


def test_a_norm_that_does_not_adapt_itself_is_corrected_in_a_test(mnorm):
    sites.save_folder("labs/home", *sites.stripes(90, seed=1))
    images, labels = sites.stripes(45, seed=2)
    sites.save_folder("labs/dim", 0.3 * images, labels)
    plain = "--model.norm native --model.filters 8 --data.made_sites 0 --data.augment false --model.lr 0.01"
    steps = "--model.head_lr 0.03 --trainer.max_steps 40 --trainer.val_check_interval 40"
    mnorm("fit", SITES, plain, steps, "--data.root labs --data.target dim --data.site_images 16 --run_dir run")
    as_it_is = api.evaluate("run/checkpoints/best.ckpt", data={"site_images": 0})
    assert results("run")["accuracy"] > as_it_is.accuracy + 0.3


@pytest.mark.parametrize("norm", ["frozen", "metanorm_site", "tasknorm_i"])
def test_every_norm_passes_the_same_check_in_a_test_and_at_prediction(mnorm, labs, norm):
    mnorm.trained(
        f"{SITES} {LEARNS} --data.root {labs}/labs --data.target none"
        + f" --model.norm {norm}" * (norm != "metanorm_site")
    )
    best, new = "run/checkpoints/best.ckpt", labs / "others/new"
    if norm != "frozen":  # here a class is a brightness, so its correction takes a brighter lab for another mix of them
        assert accuracy(api.Classifier(best, site=new).predict(new)) == 1
        assert api.evaluate(best, data={"root": str(labs / "others"), "target": "new", "site_images": 12}).accuracy == 1

    at_home, black = api.Classifier(best, site=labs / "labs"), api.Classifier(best, site=torch.zeros(8, 3, 16, 16))
    assert (at_home.site_images, black.site_images) == (0, 0)
    assert black.predict(labs / "labs") == at_home.predict(labs / "labs")
    assert accuracy(black.predict(labs / "labs")) > 0.8  # one answer for all would score 2/3
    if norm == "tasknorm_i":
        assert "--site" in mnorm.refused(f"predict --ckpt_path {best} --output a.csv {new}")
    assert "--ckpt_path" in mnorm.refused(f"predict --support {new} --site {new} --output a.csv {new}")


@pytest.mark.slow
@pytest.mark.parametrize(("backbone", "rate"), [("test_vit", 2e-5), ("test_convnext", 2e-5), ("test_resnet", 2e-4)])
def test_the_preset_gives_each_kind_of_network_its_rate(mnorm, labs, backbone, rate):
    flags = f"--model.backbone {backbone} --model.norm native --data.image_size 32 --model.schedule constant"
    mnorm(f"fit {SITES} {flags} --data.root {labs}/labs --data.target c --run_dir run")
    assert curve("run", "lr/backbone")[-1][1] == pytest.approx(rate)
    assert api.adapt("run/checkpoints/best.ckpt", labs / "others/new").shift >= 0  # its checkpoint knows the source


def test_the_best_checkpoint_is_chosen_by_balanced_accuracy(mnorm):
    for name in "ab":
        lab(Path("uneven", name), 0, counts=(20, 7))
    unlearning = "--model.lr 0 --model.head_lr 0 --trainer.max_steps 2"
    mnorm(f"fit {SITES} --data.root uneven --data.target none {unlearning} --run_dir run")
    balanced, plain = (
        max(value for _, value in curve("run", f"val/{tag}")) for tag in ("balanced_accuracy", "accuracy")
    )
    assert results("run")["checkpoint"]["val_accuracy"] == pytest.approx(balanced) != plain


@pytest.mark.slow
def test_all_leaves_out_each_site_in_turn_and_resumes(mnorm, labs):
    command = f"fit {SITES} --data.root {labs}/labs --trainer.max_steps 2 --trainer.logger false --data.target"
    lines = mnorm(command, "all --run_dir all").splitlines()
    by_site = {}
    for site in "abc":
        run, without = results(f"all/target={site}"), results(f"all/target={site}/tests/site_images=0")
        assert (run["protocol"]["target"], without["protocol"]["site_images"]) == (site, 0)
        by_site[site] = [run["checkpoint"]["val_accuracy"], without["balanced_accuracy"], run["balanced_accuracy"]]
    scores = np.array(list(by_site.values()))
    without_intervals = [re.sub(r"± +\S+", "", line).split() for line in lines]
    for name, values in (by_site | {"Mean": scores.mean(0), "Worst": scores.min(0)}).items():
        assert [name, *(f"{100 * value:.1f}" for value in values)] in without_intervals
    written = {path: path.stat().st_mtime_ns for path in Path("all").rglob("results.json")}
    assert mnorm(command, "all --run_dir all").splitlines()[-9:] == lines[-9:]
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert "--run_dir" in mnorm.refused(command, "all --run_dir all/target=a")


def test_all_works_for_episodes_too(mnorm):
    data = {"classes": 20, "images_per_class": 3, "ways": 2, "shots": 1, "queries": 1, "train_queries": 1}
    data |= {"val_episodes": 2, "test_episodes": 2, "image_size": 16, "sources": ["chalk", "ink"]}
    settings = {"model": {"norm": "metabn", "filters": 2}, "data": data, "trainer": {"max_steps": 1}}
    left_out = api.fit_each_target("generated_fewshot_domains.yaml", **settings)
    assert {name: own.result.protocol.target for name, own in left_out.items()} == {"neon": "neon", "paint": "paint"}


@pytest.mark.slow
def test_a_run_resumes_exactly(mnorm, labs):
    command = f"fit {SITES} --data.root {labs}/labs --data.target c --model.schedule constant"
    command += " --trainer.log_every_n_steps 1"
    mnorm(command, "--run_dir whole")
    mnorm(command, "--run_dir cut --trainer.max_steps 2")
    mnorm(command, "--run_dir cut")
    assert_same_run("whole", "cut")
    assert results("whole")["confidence"] == results("cut")["confidence"]
