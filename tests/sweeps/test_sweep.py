import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import mnorm as library
from mnorm.config.files import PRESETS
from tests.command import DOMAINS, FEW_SHOT, assert_same_run, checkpoint, results, words
from tests.data_modules import trees
from tests.runs.processes import Process

NORMS = "grid: {model.norm: [metabn, tbn]}\n"
HOME = Path("lightning_logs", "grid")


def sweep(text):
    Path("grid.yaml").write_text(text)
    return "sweep grid.yaml"


def test_a_cell_is_the_run_that_fit_would_give_and_is_not_run_twice(mnorm, sweeps_in_process):
    command = sweep("model: {lr: 1e-2}\ngrid: {model: {norm: [metabn, tbn]}, kl: {'off': {model.kl_weight: 0}}}")
    assert "2 new" in mnorm(command, FEW_SHOT, "--dry_run")
    assert not HOME.exists()
    mnorm(command, FEW_SHOT, "--index 1")
    mnorm("fit", FEW_SHOT, "--model.norm tbn --model.lr 0.01 --model.kl_weight 0 --run_dir alone")
    assert_same_run(HOME / "kl=off,norm=tbn", "alone")
    assert "1 new, 1 done" in mnorm(command, FEW_SHOT)
    assert "2 done" in mnorm(command, FEW_SHOT)
    assert len(sweeps_in_process) == 2


def test_further_tests_follow_an_extension(mnorm, sweeps_in_process):
    command = sweep("grid: {model.norm: [metabn]}\ntests: {data.shots: [1, 2]}")
    mnorm(command, FEW_SHOT, "--model.lr 0")  # all validations tie, so the latest is the best
    run, test = HOME / "norm=metabn", HOME / "norm=metabn" / "tests" / "shots=2"
    assert list(test.parent.iterdir()) == [test]
    assert (results(test)["protocol"]["shots"], results(test)["trained_with"]) == (2, {"data.shots": 1})
    mnorm(command, FEW_SHOT, "--model.lr 0 --trainer.max_steps 6")
    assert results(test)["checkpoint"]["step"] == results(run)["checkpoint"]["step"] == 6

    assert "model.lr: 0.0 -> 0.1" in mnorm.refused(command, FEW_SHOT, "--model.lr 0.1 --dry_run")


@pytest.mark.slow
def test_an_extension_that_finds_nothing_better_stays_one_row(mnorm, sweeps_in_process):
    command, run = sweep("grid: {model.norm: [metabn]}\ntests: {data.shots: [2]}"), HOME / "norm=metabn"
    mnorm(command, FEW_SHOT)
    for name in ("best", "last"):
        saved = checkpoint(run, name)
        saved["mnorm_run"]["best_accuracy"] = 2.0  # not to be bettered
        torch.save(saved, run / "checkpoints" / f"{name}.ckpt")
    mnorm(command, FEW_SHOT, "--trainer.max_steps 6")
    assert results(run)["checkpoint"]["step"] <= 4
    assert "1 done" in mnorm(command, FEW_SHOT, "--trainer.max_steps 6 --dry_run")
    assert sweeps_in_process == ["fit", "test"] * 2
    out = mnorm("report", HOME)
    assert "extended_at" not in out
    assert "All runs: max_steps=6" in out


def test_a_finished_sweep_does_not_pass_for_one_on_other_images(mnorm, sweeps_in_process):
    command = sweep(f"config: folder_domains.yaml\nmodel.pretrained: null\ndata.target: a\n{NORMS}")
    small = "--model.norm cbn --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1 --data.root"
    for root, images in (("first", 4), ("moved", 4), ("other", 5)):
        trees.tree(Path(root), "abc", classes=2, images=images)
        status, _, err = mnorm.run(command, small, root)
        assert (status, "began with" in err) == ((2, True) if root == "other" else (0, False))
    assert results(HOME / "norm=cbn")["config"]["model"]["pretrained"] is None
    trees.save(Path("first/b/class 00/0.png"), "replaced")
    assert "began with" in mnorm.refused(command, small, "first")
    assert sweeps_in_process == ["fit"]


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_continues_past_failures_and_names_them(mnorm, request, in_process):
    if in_process:
        request.getfixturevalue("sweeps_in_process")
    command = sweep("grid: {x: {typo: {model.norm: nope}, wide: {data.ways: 99}, fine: {}}}")
    status, out, err = mnorm.run(command, FEW_SHOT.replace("--data.ways 3", ""), "--data.classes 25")
    assert status == 1
    assert "2 failed, 1 done" in out
    assert "Failed: 0 x=typo" in err
    assert "Failed: 1 x=wide: The train split has" in err
    assert results(HOME / "x=fine")["n"] == 7
    status = mnorm.run(command, FEW_SHOT.replace("--data.ways 3", ""), "--data.classes 25 --dry_run").out
    assert "1 refused, 1 failed, 1 done" in status
    assert "The train split has" in status


@pytest.mark.parametrize("in_process", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_that_is_out_of_time_stops_the_sweep(mnorm, request, in_process):
    if in_process:
        request.getfixturevalue("sweeps_in_process")
    status, _, err = mnorm.run(sweep(NORMS), FEW_SHOT, "--trainer.max_time 00:00:00:00")
    assert (status, "The sweep is stopped" in err) == (124, True)
    assert "1 resume, 1 new" in mnorm("sweep grid.yaml", FEW_SHOT, "--dry_run")


def test_the_tasks_of_one_slurm_job_never_take_different_cells_as_ranks(mnorm, sweeps_in_process, monkeypatch):
    for name, value in {
        "NTASKS": "2",
        "NTASKS_PER_NODE": "2",
        "PROCID": "1",
        "STEP_ID": "0",
        "JOB_NAME": "sweep",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "--launcher slurm" in mnorm.refused(sweep(NORMS), FEW_SHOT, "--trainer.devices 2")
    assert not sweeps_in_process


def test_a_new_axis_finds_the_runs_that_are_there(mnorm, sweeps_in_process):
    command = sweep("grid: {model.norm: [metabn]}")
    mnorm(command, FEW_SHOT, "--model.lr 0.02")
    assert "1 new, 1 done" in mnorm(command, FEW_SHOT, "--model.lr [0.01,0.02]")
    assert {run.name: results(run)["config"]["model"]["lr"] for run in HOME.iterdir()} == {
        "lr=0.01,norm=metabn": 0.01,
        "norm=metabn": 0.02,
    }


def test_a_sweep_keeps_its_recipe_when_the_preset_changes(mnorm, sweeps_in_process, monkeypatch):
    shutil.copytree(PRESETS, "presets")
    for module in ("files", "request"):
        monkeypatch.setattr(f"mnorm.config.{module}.PRESETS", Path("presets").absolute())
    Path("presets/own.yaml").write_text("extends: generated_fewshot.yaml\nmodel: {lr: 0.02}")
    command = sweep("grid: {seed_everything: [0, 1], x: {plain: {}, slow: {model.lr: 0.001}}}")
    flags = FEW_SHOT.replace("{configs}/fewshot.yaml", "own.yaml") + " --model.norm metabn --trainer.max_steps 1"
    mnorm(command, flags, "--index 0")
    Path("presets/own.yaml").write_text("extends: generated_fewshot.yaml\nmodel: {lr: 0.05}")
    assert "model.lr=0.02" in mnorm(command, flags, "--seed_everything 1")
    assert "3 done, 1 new" in mnorm(command, flags, "--dry_run")
    rates = [results(HOME / f"seed_everything=1,x={x}")["config"]["model"]["lr"] for x in ("plain", "slow")]
    assert rates == [0.02, 0.001]


@pytest.mark.slow
def test_a_sweep_of_format_1_keeps_its_data_settings_after_its_started_cells_are_rewritten(mnorm, sweeps_in_process):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "d9cd579.zip", ".")
    command = f"sweep {json.loads(Path('commands.json').read_text())['sweep']} --sweep_dir sweep --trainer.max_steps 5"
    mnorm(command, "--index 0")
    mnorm(command, "--model.norm [metabn,metanorm,metanorm_gated]")
    assert "2 done" in mnorm(command, "--dry_run")
    started, later = (results(f"sweep/norm={norm}")["config"] for norm in ("metabn", "metanorm"))
    assert (later["model"]["norm"], later["data"]) == ("metanorm", started["data"])  # a new cell follows today's names


class Noise:
    def __init__(self, strength):
        self.strength = strength

    def __call__(self, image):
        return image


def test_objects_that_differ_only_in_their_state_are_different_cells(mnorm, sweeps_in_process):
    small = {"flags": words([DOMAINS, "--model.norm cbn --trainer.max_steps 1"]), "sweep_dir": "runs"}
    Path("grid.yaml").write_text("grid: {seed_everything: [0]}")
    weak, strong = library.sweep("grid.yaml", grid={"data.transform": [Noise(1), Noise(900)]}, **small)
    assert weak.run_dir != strong.run_dir
    assert library.sweep("grid.yaml", grid={"data.transform": [Noise(900)]}, **small) == [strong]
    small["sweep_dir"] = "shared"
    library.sweep("grid.yaml", data={"transform": Noise(1)}, **small)
    for other in ({"transform": Noise(900)}, {}):
        with pytest.raises(library.ConfigError, match=r"data\.transform"):
            library.sweep("grid.yaml", data=other, **small)


def test_a_cell_that_another_sweep_holds_is_left_to_it(mnorm, sweeps_in_process):
    with FileLock(HOME / "norm=metabn" / ".sweep.lock"):
        assert "1 running elsewhere, 1 done" in mnorm(sweep(NORMS), FEW_SHOT)
    assert not (HOME / "norm=metabn" / "config.yaml").exists()


@pytest.mark.slow
def test_a_sweep_on_omniglot_that_is_cut_and_resumed_gives_the_report(mnorm, real_data):
    command = sweep("config: omniglot_protonet.yaml\n" + NORMS)
    flags = "--trainer.max_steps 40 --trainer.val_check_interval 4 --data.train_ways 5 --data.val_episodes 2"
    flags = [flags, "--model.filters 8 --data.test_episodes 10 --data.root", real_data]
    with Process(command, *flags) as process:
        process.wait_for(HOME / "norm=metabn" / "checkpoints" / "last.ckpt")
        process.popen.send_signal(signal.SIGTERM)
        assert "The sweep is stopped" in process.finish(143)
    assert not (HOME / "norm=tbn").exists()
    with Process(command, *flags) as process:
        assert "resumed at step" in process.finish()
    report = mnorm("report", HOME, "--baseline metabn")
    assert f"{100 * results(HOME / 'norm=tbn')['accuracy']:.2f}" in report
    assert "98.4 ± 0.2" in report


def test_names_from_users_reach_the_run_and_stay_inside_the_sweep(mnorm, sweeps_in_process):
    trees.tree(Path("images"), ["2019", "a b,c=d", "x"], classes=2, images=4)
    command = sweep("config: folder_domains.yaml\ngrid: {data.target: ['2019', 'a b,c=d'], ../x: {../..: {}}}")
    small = "--model.pretrained null --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1"
    mnorm(command, small, "--data.root images --model.filters 4")
    assert sorted(results(run)["protocol"]["target"] for run in HOME.iterdir()) == ["2019", "a b,c=d"]
