"""Training that says what it gained, backbones with their own norms, and the mistakes of a test."""

import csv
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

import mnorm as library
from tests.command import DOMAINS, FEW_SHOT, FEW_SHOT_DOMAINS, assert_same_run, checkpoint, curve, events, results
from tests.data_modules import trees

CLASSES = (
    "--config folder_classes.yaml --model.pretrained null --model.backbone conv4 --model.filters 4 --model.norm cbn"
)
SHORT = "--data.root mine --data.image_size 16 --trainer.max_steps 2 --data.batch_size 4 --model.probe_images 8"
PRETRAINED = f"{DOMAINS} --model.norm frozen --model.pretrained start/checkpoints/best.ckpt"


def predictions(run):
    return list(csv.DictReader(Path(run, "predictions.csv").read_text().splitlines()))


def test_a_test_gives_each_images_prediction_as_predict_does_and_shows_the_mistakes(mnorm):
    trees.tree(Path("mine"), classes=["=$cat_$", "<b>dog"], images=20)
    out = mnorm("fit", CLASSES, SHORT, "--run_dir run")
    rows = predictions("run")
    assert len(rows) == 6
    classifier = library.Classifier("run/checkpoints/best.ckpt")
    for row in rows:
        (labelled,) = classifier.predict(Path("mine", row["path"]))
        assert row["label"].lstrip("'") == Path(row["path"]).parent.name
        assert row["prediction"].lstrip("'") == labelled.label
        assert float(row["probability"]) == pytest.approx(labelled.probability, abs=1e-4)
    assert {row["label"] for row in rows} == {"'=$cat_$", "<b>dog"}
    right = sum(row["label"] == row["prediction"] for row in rows if row["label"] == "<b>dog")
    assert f"<b>dog {right / 3:.1%}" in out
    assert curve("run", "test_by_class/<b>dog")[0][1] == pytest.approx(right / 3)
    assert {"test/confusion", "test/mistakes"} <= set(events("run").Tags()["images"])
    assert Image.open("run/mistakes.jpg").format == "JPEG"

    mnorm("test --ckpt_path run/checkpoints/best.ckpt --run_dir again")
    assert predictions("again") == rows


def test_without_a_target_it_trains_on_all_domains_and_says_so(mnorm):
    out = mnorm("fit", DOMAINS, "--data.target none --run_dir run")
    assert results("run")["protocol"]["sources"] == ["chalk", "ink", "neon", "paint"]
    assert "within" in out.splitlines()[-2]


def test_few_classes_are_sent_to_what_takes_them(mnorm):
    trees.tree(Path("mine"), classes=6, images=6)
    message = mnorm.refused("fit --config folder_fewshot.yaml --data.root mine")
    assert "folder_classes.yaml" in message
    assert "mnorm predict --support" in message


def test_training_that_harms_keeps_the_pretrained_weights(mnorm, monkeypatch):
    for name, (red, blue) in {"red": (200, 0), "blue": (0, 200)}.items():
        Path("mine", name).mkdir(parents=True)
        for green in range(10):
            Image.new("RGB", (16, 16), (red, 5 * green, blue)).save(f"mine/{name}/{green}.png")
    mnorm("fit", CLASSES, SHORT, "--model.probe_images 8 --model.norm ln --run_dir start")
    # Each update sets all weights to zero, which leaves one answer for all images.
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self, closure: _wipe(self, closure))
    out = mnorm("fit", CLASSES, SHORT, "--model.norm ln --model.pretrained start/checkpoints/best.ckpt --run_dir run")
    (first, before), *later = curve("run", "val/accuracy")
    assert first == 0
    assert all(accuracy < before for _, accuracy in later)
    assert checkpoint("run", "best")["global_step"] == 0
    assert "Training did not improve" in out
    assert mnorm("test --ckpt_path run/checkpoints/best.ckpt").splitlines()[-1] == out.splitlines()[-2]


@torch.no_grad()
def _wipe(optimizer, closure):
    with torch.enable_grad():
        closure()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.zero_()


@pytest.mark.slow
def test_a_run_resumes_exactly_from_its_first_validation(mnorm):
    mnorm.trained(f"{DOMAINS} --model.norm cbn", "start")
    flags = f"{PRETRAINED} --model.probe_images 24 --model.average_decay 0.5"
    mnorm("fit", flags, "--run_dir whole")
    assert mnorm.run("fit", flags, "--trainer.max_time 00:00:00:00 --run_dir cut").status != 0
    assert checkpoint("cut")["global_step"] == 0
    mnorm("fit", flags, "--run_dir cut")
    assert_same_run("whole", "cut")
    assert mnorm("fit", flags, "--run_dir cut").count("validation score") == 1


def test_another_norm_on_a_network_without_batch_norm_is_refused_first(mnorm):
    message = mnorm.refused("fit", DOMAINS, "--model.backbone test_convnext --model.pretrained absent.pth")
    assert "test_convnext" in message
    assert "--model.norm native" in message


def test_native_leaves_the_network_as_it_is():
    network, images = timm.create_model("test_vit", img_size=32).eval(), torch.randn(2, 3, 32, 32)
    converted = library.convert(network, "native").eval()
    assert torch.equal(converted(images), network(images))


NATIVE = [
    pytest.param(flags, backbone, id=f"{name}-{backbone}")
    for name, flags in (
        {
            "domains": DOMAINS,
            "maml": f"{FEW_SHOT} --algorithm maml --model.inner_steps 1 --model.inner_lr 0.01",
            "protonet": FEW_SHOT,
            "versa": f"{FEW_SHOT} --algorithm versa",
            "across_domains": FEW_SHOT_DOMAINS,
        }.items()
    )
    for backbone in ("test_vit", "test_convnext")
]


def fit_native(mnorm, flags, backbone):
    return mnorm("fit", flags, f"--model.backbone {backbone} --model.norm native --data.image_size 32 --run_dir run")


@pytest.mark.parametrize(("flags", "backbone"), NATIVE)
@pytest.mark.slow
def test_a_modern_backbone_trains_and_tests(mnorm, flags, backbone):
    out = fit_native(mnorm, f"{flags} --trainer.max_steps 1", backbone)
    assert "native, inductive" in out
    assert mnorm("test --ckpt_path run/checkpoints/best.ckpt").splitlines()[-1] == out.splitlines()[-2]
    assert "native" in mnorm("report run")


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "backbone"), NATIVE)
def test_a_modern_backbone_exports(mnorm, flags, backbone):
    fit_native(mnorm, flags, backbone)
    support = None if flags == DOMAINS else trees.tree(Path("examples"), classes=3)
    library.Classifier("run/checkpoints/best.ckpt", support).export("model.onnx")  # it compares the outputs itself
    assert Path("model.onnx").is_file()
