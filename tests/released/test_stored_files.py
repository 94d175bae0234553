"""What released commits stored still opens, scores the same, resumes and reports. make_*.py made the archives."""

import csv
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close

import mnorm as library
from mnorm.config.settings import flatten
from mnorm.migrations import FORMAT, read_pickled_networks
from tests.command import checkpoint, curve, results

FINISHED = {
    "v1": ["protonet", "maml", "domains", "fewshot_domains"],
    "d9cd579": ["gated", "frozen", "gated_scratch", "instcal", "gated_tasks", "anchored", "direct", "copies"],
    "781fc87": [
        *("direct", "direct_scratch", "direct_tasks", "direct_maml", "gated", "gated_maml", "anchored"),
        *("site", "site_tasknorm", "site_frozen", "patients", "pooled", "slides", "masks"),
    ],
}
CUT = {
    "v1": ["protonet", "maml", "domains"],
    "d9cd579": ["gated", "gated_scratch", "instcal", "gated_tasks", "copies"],
    "d9cd579_episodes": ["dropout", "gated_maml"],
    "781fc87": ["direct", "direct_tasks", "gated_maml", "site", "patients", "pooled", "slides", "masks"],
}
# Their commands mean something else today, as the changelog says. They resume from the folder alone.
WITHOUT_COMMAND = ("fewshot_domains", "gated_scratch", "site")
QUICK = ("protonet", "gated", "direct", "site", "patients")  # the others are slow tests
pytestmark = pytest.mark.usefixtures("mnorm")


def each(runs):
    cases = [
        pytest.param(archive, name, marks=() if name in QUICK else pytest.mark.slow)
        for archive, names in runs.items()
        for name in names
    ]
    return pytest.mark.parametrize(("archive", "name"), cases)


def unpack(archive):
    shutil.unpack_archive(Path(__file__).with_name(f"{archive}.zip"))
    return json.loads(Path("commands.json").read_text())


def root_of(name):
    """The data has moved since, so the flag that finds it."""
    root = results(f"runs/{name}")["config"]["data"].get("root")
    return f"--data.root {Path(root).name}" if root else ""


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def assert_same_scores(run, stored):
    ours, theirs = table(f"{run}/scores.csv"), table(f"{stored}/scores.csv")
    assert [float(row.pop("cross_entropy")) for row in ours] == pytest.approx(
        [float(row.pop("cross_entropy")) for row in theirs], rel=1e-4
    )
    assert [{key: row[key] for key in theirs[0]} for row in ours] == theirs
    for key in ("accuracy", "ci95", "n", "unit", "transductive"):
        assert results(run)[key] == results(stored)[key], key
    for key in ("checkpoint", "protocol"):
        assert results(run)[key] | results(stored)[key] == results(run)[key]


def assert_same_experiment(run, stored):
    """The same split, test images and length. Training may differ from a release's in its details."""
    ours, theirs = results(run), results(stored)
    assert ours["protocol"] | theirs["protocol"] == ours["protocol"]
    assert ours["n"] == theirs["n"]
    assert ours["steps_trained"] == max(dict(curve(run, "train/loss"))) == theirs["config"]["trainer"]["max_steps"]


@each(FINISHED)
def test_a_finished_run_tests_to_the_same_scores_and_its_command_reports_it(mnorm, archive, name):
    command = command_of(unpack(archive)["runs"][name], name)
    run, before = f"runs/{name}", results(f"runs/{name}")
    mnorm(f"test --ckpt_path {run}/checkpoints/best.ckpt --run_dir again", root_of(name))
    assert_same_scores("again", run)
    assert f"Test accuracy: {before['accuracy']:.2%}" in mnorm("fit", command, f"--run_dir {run}")
    assert results(run) == before


def command_of(command, name):
    return root_of(name) if name in WITHOUT_COMMAND else command


@each(CUT)
def test_a_cut_run_goes_on_to_its_end(mnorm, archive, name):
    command = command_of(unpack(archive)["runs"][name], name)
    assert "resumed at step" in mnorm("fit", command, f"--run_dir cut/{name}")
    assert checkpoint(f"cut/{name}")["mnorm_format_version"] == FORMAT
    assert_same_experiment(f"cut/{name}", f"runs/{name}")


@each({"v1": ["fewshot_domains"], "d9cd579": ["gated", "anchored"], "781fc87": ["direct"]})
def test_a_stored_config_repeats_its_run(mnorm, archive, name):
    unpack(archive)
    mnorm(f"fit --config runs/{name}/config.yaml --run_dir again", root_of(name))
    assert_same_experiment("again", f"runs/{name}")
    assert results("again").keys() >= results(f"runs/{name}").keys()


@each({"v1": ["protonet"], "d9cd579": ["gated"]})
def test_a_finished_run_can_be_extended(mnorm, archive, name):
    unpack(archive)
    mnorm(f"fit --run_dir runs/{name} --trainer.max_steps 5", root_of(name))
    assert results(f"runs/{name}")["extensions"] == [{"step": 4, "from": 4, "to": 5}]


def test_a_run_of_python_objects_knows_them_again(monkeypatch):
    unpack("d9cd579")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    own_objects = importlib.import_module("own_objects")
    assert own_objects.fit("objects/run", max_steps=4).steps_trained == 4
    assert_same_scores("objects/run", "objects/longer")
    assert library.Classifier("objects/longer/checkpoints/best.ckpt", backbone=own_objects.network()).classes


def figures(report):
    """The numbers of a report's rows."""
    keys = ("accuracy", "ci95", "n", "difference", "difference_ci95", "val_accuracy")
    return sorted([row[key] for key in keys if key in row] for row in table(report))


def test_half_a_sweep_of_the_first_release(mnorm, sweeps_in_process):
    assert "1 done, 1 new" in mnorm("sweep", unpack("v1")["sweep"], "--sweep_dir sweep")
    mnorm("report runs sweep --baseline metabn --output again.csv")
    assert figures("again.csv") == figures("report.csv")


def test_half_a_sweep_of_the_second_release_and_its_reports(mnorm, sweeps_in_process):
    assert "1 done, 1 new" in mnorm("sweep", unpack("d9cd579")["sweep"], "--sweep_dir sweep")
    assert_same_experiment("sweep/norm=metanorm", "whole_sweep/norm=metanorm")
    for folders, stored in (("whole_sweep --baseline metabn", "sweep_report.csv"), ("runs", "report.csv")):
        mnorm("report", folders, "--output again.csv")
        assert figures("again.csv") == figures(stored)
        assert table("again.csv")[0].keys() >= table(stored)[0].keys()


@pytest.mark.parametrize(("archive", "support"), [("v1", "photos/day"), ("d9cd579", None)])
def test_predictions_and_the_exported_program(mnorm, archive, support):
    unpack(archive)
    expected, best = table("predictions.csv"), "runs/float32/checkpoints/best.ckpt"
    mnorm(
        f"predict --ckpt_path {best} --output predictions.csv photos/night", f"--support {support}" if support else ""
    )
    ours = table("predictions.csv")
    assert [row["path"] for row in ours] == [row["path"] for row in expected]
    assert [float(row["probability"]) for row in ours] == pytest.approx(
        [float(row["probability"]) for row in expected], abs=1e-3
    )

    images, about = torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8), {"mnorm": ""}
    before = torch.export.load("model.pt2", extra_files=about).module()(images)
    classifier = library.Classifier(best, support)
    assert json.loads(about["mnorm"])["classes"] == classifier.classes
    classifier.export("model.pt2")  # it is known for an export, and so may be replaced
    assert_close(torch.export.load("model.pt2").module()(images), before, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("archive", "support"), [("v1", "--support photos/day"), ("d9cd579", "")])
def test_the_onnx_export(mnorm, archive, support):
    import onnxruntime

    unpack(archive)
    images = {"images": torch.randint(256, (3, 3, 16, 16), dtype=torch.uint8).numpy()}
    (before,) = onnxruntime.InferenceSession("model.onnx").run(None, images)
    mnorm("export --ckpt_path runs/float32/checkpoints/best.ckpt --output model.onnx", support)
    assert onnxruntime.InferenceSession("model.onnx").run(None, images)[0] == pytest.approx(before, abs=1e-3)


def assert_has_the_settings_of(config, printed):
    expected = flatten(yaml.safe_load(Path(printed).read_text()))
    if expected.pop("model.norm_options.gated", False):
        expected["model.norm"] = "metanorm_gated"
    for gone in ("format_version", "model.torch_dropout", "data.upright"):
        expected.pop(gone, None)
    assert {key: config.flat().get(key) for key in expected} == expected, printed


@pytest.mark.parametrize("archive", FINISHED)
def test_printed_configs_keep_their_settings(archive):
    unpack(archive)
    for printed in Path("presets").iterdir():
        assert_has_the_settings_of(library.load_config(printed), printed)


@pytest.mark.parametrize("name", ["site", "site_tasknorm"])
def test_a_site_model_predicts_as_it_did(mnorm, name):
    unpack("781fc87")
    mnorm(f"predict --ckpt_path runs/{name}/checkpoints/best.ckpt --site photos/night --output new.csv photos/night")
    ours, theirs = table("new.csv"), table(f"{name}.csv")
    assert [row["label"] for row in ours] == [row["label"] for row in theirs]
    assert [float(row["probability"]) for row in ours] == pytest.approx(
        [float(row["probability"]) for row in theirs], abs=1e-3
    )


def test_half_a_search_goes_on_and_its_runs_report_the_same(mnorm, sweeps_in_process):
    mnorm("sweep", unpack("781fc87")["search"], "--sweep_dir search")
    assert len(list(Path("search").glob("*/trial=*/results.json"))) >= 2
    assert all(any(cell.rglob("results.json")) for cell in Path("search").glob("norm=*"))
    mnorm("report runs --output again.csv")
    assert figures("again.csv") == figures("report.csv")


@pytest.mark.parametrize("name", ["metanorm", "metanorm_gated", "metanorm_site", "metanorm_direct"])
def test_what_a_users_own_loop_saved_gives_the_same_outputs(name):
    unpack("781fc87")
    saved = torch.load("state_dicts.pt")
    for state in (saved[name]["state_dict"], read_pickled_networks(f"{name}.pt")):
        original = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.Conv2d(3, 3, 1), torch.nn.BatchNorm2d(3))
        network = library.convert(original, name, layers=1, hidden=2)
        network.load_state_dict(state)
        assert_close(network.eval()(saved["images"]), saved[name]["output"])
