"""What commit 8e0a8b7 stored (version 1 of every format) opens, scores the same, resumes and reports."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close

import mnorm as library
from mnorm.algorithms import ALGORITHMS
from mnorm.config.presets import SUPERSEDED, as_released, presets, written_settings
from tests.command import checkpoint, curve, results
from tests.data_modules import trees

PLACES = {"domains": "--data.root photos", "fewshot_domains": "--data.root photos"}
pytestmark = pytest.mark.usefixtures("released")


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def assert_same_scores(run, other):
    ours, theirs = table(f"{run}/scores.csv"), table(f"{other}/scores.csv")
    assert [float(row.pop("cross_entropy")) for row in ours] == pytest.approx(
        [float(row.pop("cross_entropy")) for row in theirs], rel=1e-4
    )
    assert ours == theirs
    for key in ("accuracy", "ci95", "n", "unit", "transductive", "checkpoint"):
        assert results(run)[key] == results(other)[key], key
    added = {"split_fingerprint": None}  # a new run has it, and the release's has not
    assert results(run)["protocol"] | added == results(other)["protocol"] | added


def assert_same_training(run, other):
    assert_same_scores(run, other)
    for name in ("best", "last"):
        states = [checkpoint(folder, name)["state_dict"] for folder in (run, other)]
        assert_close(*states, rtol=1e-5, atol=1e-6, check_dtype=False)  # the release saved `from_scratch` as a bool
    for tag in ("train/loss", "val/accuracy", "lr/backbone"):
        assert dict(curve(run, tag)) == pytest.approx(dict(curve(other, tag)), rel=1e-5)


def command_of(name):
    return json.loads(Path("commands.json").read_text())["runs"][name]


@pytest.mark.parametrize("name", ["protonet", "maml", "domains", "fewshot_domains"])
def test_a_finished_run_tests_to_the_same_scores_and_its_command_reports_it(mnorm, name):
    run, before = f"runs/{name}", results(f"runs/{name}")
    mnorm(f"test --ckpt_path {run}/checkpoints/best.ckpt --run_dir again", PLACES.get(name, ""))
    assert_same_scores("again", run)
    assert f"Test accuracy: {before['accuracy']:.2%}" in mnorm("fit", command_of(name), f"--run_dir {run}")
    assert results(run) == before
    model = ALGORITHMS[before["config"]["algorithm"]].load_from_checkpoint(f"{run}/checkpoints/best.ckpt")
    assert model.state_dict().keys() == checkpoint(run)["state_dict"].keys()


@pytest.mark.parametrize(("name", "with_command"), [("protonet", True), ("maml", False), ("domains", True)])
def test_a_cut_run_resumes_to_the_end_that_the_release_reached(mnorm, name, with_command):
    assert "resumed at step" in mnorm("fit", command_of(name) * with_command, f"--run_dir cut/{name}")
    assert_same_training(f"cut/{name}", f"runs/{name}")


def test_a_stored_config_repeats_its_run_and_stores_the_same_keys(mnorm):
    mnorm("fit --config runs/fewshot_domains/config.yaml --data.root photos --run_dir again")
    assert_same_training("again", "runs/fewshot_domains")
    assert results("again").keys() >= results("runs/fewshot_domains").keys()


def test_a_finished_run_can_be_extended(mnorm):
    mnorm("fit --run_dir runs/protonet --trainer.max_steps 5")
    assert results("runs/protonet")["extensions"] == [{"step": 4, "from": 4, "to": 5}]


def test_half_a_sweep_is_finished_and_gives_the_releases_report(mnorm, sweeps_in_process):
    assert "1 done, 1 new" in mnorm(
        "sweep", json.loads(Path("commands.json").read_text())["sweep"], "--sweep_dir sweep"
    )
    mnorm("report runs sweep --baseline metabn --output again.csv")
    ours, theirs = table("again.csv"), table("report.csv")
    assert [{key: row[key] for key in theirs[0]} for row in ours] == theirs


def test_predictions_and_the_exported_program(mnorm):
    expected = table("predictions.csv")
    best = "runs/float32/checkpoints/best.ckpt"
    mnorm(f"predict --ckpt_path {best} --support photos/day --output predictions.csv photos/night")
    ours = table("predictions.csv")
    assert [row["path"] for row in ours] == [row["path"] for row in expected]
    assert [float(row["probability"]) for row in ours] == pytest.approx(
        [float(row["probability"]) for row in expected], abs=1e-3
    )

    images, about = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8), {"mnorm": ""}
    before = torch.export.load("model.pt2", extra_files=about).module()(images)
    classifier = library.Classifier(best, "photos/day")
    assert json.loads(about["mnorm"])["classes"] == classifier.classes
    classifier.export("model.pt2")  # it is known for an export, and so may be replaced
    assert_close(torch.export.load("model.pt2").module()(images), before, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_onnx_export(mnorm):
    import onnxruntime

    images = {"images": torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8).numpy()}
    (before,) = onnxruntime.InferenceSession("model.onnx").run(None, images)
    mnorm("export --ckpt_path runs/float32/checkpoints/best.ckpt --support photos/day --output model.onnx")
    assert onnxruntime.InferenceSession("model.onnx").run(None, images)[0] == pytest.approx(before, abs=1e-3)


def test_a_converted_network_that_was_saved_whole():
    saved = torch.load("network.pt", weights_only=False)
    assert_close(saved["network"](saved["images"]), saved["output"])


def test_every_preset_keeps_its_name_its_keys_and_its_released_recipe(mnorm):
    """A preset that has a better recipe now keeps the released one in configs/superseded/1."""
    for preset in Path("presets").iterdir():
        before = yaml.safe_load(re.sub(r"root: .*", f"root: {Path('data').absolute()}", preset.read_text()))
        kept = as_released(preset.name, SUPERSEDED / "1")
        today = yaml.safe_load(mnorm(f"fit --config {preset.name} --print_config"))
        released = yaml.safe_load(mnorm("fit --print_config --config", kept)) if kept else today
        for section in ("model", "data"):
            assert today[section].keys() >= before[section].keys(), preset.name
            released[section] = {key: released[section][key] for key in before[section]}
        assert {key: released[key] for key in before} == before, preset.name


def test_the_command_of_a_run_whose_preset_has_changed_keeps_the_runs_recipe(mnorm):
    """In a new folder the same command takes today's recipe, and a changed flag is still refused."""
    command = command_of("domains")
    mnorm("fit", command, "--run_dir cut/domains")
    mnorm("fit", command, "--run_dir today")
    assert results("cut/domains")["config"]["model"]["lr"] == 3e-4
    assert results("today")["config"]["model"]["lr"] == written_settings(presets()["folder_domains.yaml"])["model.lr"]
    assert results("today")["config"]["model"]["lr"] != 3e-4
    message = mnorm.refused("fit", command, "--run_dir cut/domains --model.head_lr 0.5")
    assert "model.head_lr" in message
    assert "model.lr" not in message


@pytest.mark.parametrize(
    ("preset", "key", "then", "now"),
    [("pacs_metanorm.yaml", "lr", 5e-5, 5e-4), ("folder_domains.yaml", "norm", "metanorm", "instcal")],
)
def test_a_run_of_the_second_release_keeps_its_recipe_too(mnorm, preset, key, then, now):
    trees.pacs(Path("pacs"))
    small = "--model.pretrained null --model.backbone conv4 --model.filters 4 --data.image_size 16"
    small += " --data.root pacs --data.target sketch"
    mnorm("fit --config", SUPERSEDED / "2" / preset, small, "--trainer.max_steps 1 --run_dir begun")
    for run in ("begun", "new"):
        mnorm("fit --config", preset, small, f"--trainer.max_steps 2 --run_dir {run}")
    assert results("begun")["steps_trained"] == 2
    assert [results(run)["config"]["model"][key] for run in ("begun", "new")] == [then, now]
