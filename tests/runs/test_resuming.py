"""A run that is cut and resumed ends as an unbroken one does."""

import json
import multiprocessing
import shutil
import time
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning.callbacks import LambdaCallback

import mnorm as library
from mnorm.algorithms.optimization import rate_factor
from mnorm.runs.curves import RunLogger
from mnorm.runs.experiment import Experiment
from mnorm.runs.folder import RunFolder
from tests.command import DOMAINS, FEW_SHOT, assert_same_run, checkpoint, curve, results
from tests.data_modules import trees
from tests.runs.faults import fault

STEPS = "--trainer.accelerator cpu --trainer.max_steps 7 --trainer.val_check_interval 3 --trainer.log_every_n_steps 2"
VERSA = f"{FEW_SHOT} {STEPS} --algorithm versa --model.backbone conv4_versa"  # it samples, and has dropout
VERSA += " --data.val_episodes 2 --data.test_episodes 2"
SAMPLING = f"fit {VERSA}"
AUGMENTED = f"{DOMAINS} {STEPS} --data.augment true --trainer.accumulate_grad_batches 2 --data.eval_batch_size 11"
QUICK_CUTS = [(VERSA, 1, "train", 2), (VERSA, 6, "val", 3), (AUGMENTED, 6, "train", 7)]
# The moment of the signal, and the step that is saved by then. A validation stops without saving.
CUTS = [(0, "train", 1), (1, "train", 2), (2, "train", 3), (3, "val", None), (3, "train", 4), (6, "val", 3)]
CUTS += [(6, "train", 7), (7, "val", 6), (7, "test", 7)]


def cuts():
    for name, flags in {"versa": VERSA, "domains": AUGMENTED}.items():
        for cut in CUTS:
            marks = () if (flags, *cut) in QUICK_CUTS else pytest.mark.slow
            yield pytest.param(flags, *cut, marks=marks, id=f"{name}-{cut[0]}-{cut[1]}")


@pytest.mark.parametrize(("flags", "step", "during", "saved"), list(cuts()))
def test_a_cut_anywhere_changes_nothing(mnorm, flags, step, during, saved):
    mnorm.trained(flags, "unbroken")
    command = f"fit {flags} --run_dir run --data.num_workers {2 if step == 3 else 0}"
    status, _, err = mnorm.run(command, fault("Signal", step=step, during=during))
    assert status == 143, err
    assert (checkpoint("run")["global_step"] if Path("run/checkpoints").exists() else None) == saved
    assert not Path("run/results.json").exists()
    assert not multiprocessing.active_children()
    mnorm(command)
    assert_same_run("run", "unbroken")


def test_events_are_read_in_the_order_in_which_they_were_written(tmp_path):
    """TensorBoard orders the files of one second by process and by a counter, in which 10 comes before 9."""
    Path(tmp_path, f"events.out.tfevents.{int(time.time())}.~host.9.9").touch()
    with RunLogger(tmp_path, 0).opened() as logger:
        logger.log_metrics({"loss": 1.0}, 1)
    assert [path.stat().st_size > 0 for path in sorted(tmp_path.iterdir())] == [False, True]


def test_a_resume_from_the_folder_stays_deterministic(mnorm):
    mnorm("fit", FEW_SHOT, "--trainer.max_steps 1 --trainer.deterministic true --run_dir run")
    seen = []
    watch = LambdaCallback(on_train_start=lambda *_: seen.append(torch.are_deterministic_algorithms_enabled()))
    library.fit(run_dir="run", trainer={"max_steps": 2, "callbacks": [watch]})
    assert seen == [True]
    assert not torch.are_deterministic_algorithms_enabled()


def test_lost_steps_are_trained_again_and_the_curve_does_not_double_back(mnorm):
    mnorm.trained(VERSA, "unbroken")
    for step, saved in ((2, None), (5, 3)):
        assert mnorm.run(SAMPLING, "--run_dir run", fault("Crash", step=step)).status == 9
        assert (checkpoint("run")["global_step"] if saved else None) == saved
    shutil.move("run", "moved")
    assert "resumed at step 3" in mnorm("fit --ckpt_path moved/checkpoints/last.ckpt")
    assert_same_run("moved", "unbroken")
    assert sorted(path.name for path in Path("moved/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


def test_last_is_saved_by_time_too(mnorm):
    mnorm.run(SAMPLING, "--run_dir run --save_minutes 0", fault("Crash", step=5))
    assert checkpoint("run")["global_step"] == 5


@pytest.mark.slow
def test_a_time_limit_stops_a_run_that_can_resume(mnorm):
    status, _, err = mnorm.run(SAMPLING, "--run_dir run --trainer.max_time 00:00:00:00")
    assert (status, checkpoint("run")["global_step"]) == (124, 0)
    mnorm(err.splitlines()[-1].partition("To resume: mnorm ")[2], "--trainer.max_time 01:00:00:00")
    mnorm.trained(VERSA, "unbroken")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_validation_does_not_change_training(mnorm):
    for interval in (1, 100):
        mnorm(SAMPLING, f"--run_dir every{interval} --trainer.val_check_interval {interval}")
    torch.testing.assert_close(checkpoint("every1")["state_dict"], checkpoint("every100")["state_dict"], rtol=0, atol=0)


def test_a_finished_run_prints_its_result_and_can_only_be_extended(mnorm):
    mnorm.trained(VERSA)
    files = {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}
    assert f"Test accuracy: {results('run')['accuracy']:.2%}" in mnorm(SAMPLING, "--run_dir run")
    assert "Crash" in mnorm.refused(SAMPLING, "--run_dir run", fault("Crash", step=1))
    message = mnorm.refused(SAMPLING, "--run_dir run --model.lr 0.1 --data.shots 2")
    assert message.splitlines()[1:] == ["  model.lr: 0.003 -> 0.1", "  data.shots: 1 -> 2"]
    assert "trainer.max_steps: 7 -> 5" in mnorm.refused(SAMPLING, "--run_dir run --trainer.max_steps 5")
    assert {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")} == files

    mnorm(SAMPLING, "--run_dir run --trainer.max_steps 12")
    assert results("run")["extensions"] == [{"step": 7, "from": 7, "to": 12}]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["max_steps"] == 12
    assert [step for step, _ in curve("run", "val/accuracy")] == [3, 6, 7, 9, 12]
    assert dict(curve("run", "lr/backbone"))[8] == pytest.approx(0.003 * rate_factor(7, "one_cycle", 12, 1))


@pytest.mark.slow
def test_a_worse_model_never_becomes_the_best_after_a_resume(mnorm):
    mnorm.trained(VERSA)
    for name in ("best", "last"):
        content = checkpoint("run", name)
        content["mnorm_run"]["best_accuracy"] = 1.0
        torch.save(content, f"run/checkpoints/{name}.ckpt")
    best = Path("run/checkpoints/best.ckpt").read_bytes()
    shutil.move("run", "moved")
    mnorm("fit --run_dir moved --trainer.max_steps 9")
    assert Path("moved/checkpoints/best.ckpt").read_bytes() == best


@pytest.mark.slow
def test_any_other_checkpoint_resumes_in_a_new_folder(mnorm):
    mnorm.trained(VERSA, "unbroken")
    mnorm.run(SAMPLING, "--run_dir cut", fault("Signal", step=4))
    shutil.copy("cut/checkpoints/last.ckpt", "alone.ckpt")
    mnorm("fit --ckpt_path cut/checkpoints/last.ckpt --run_dir copy")
    mnorm("fit --ckpt_path cut/checkpoints/best.ckpt")
    assert "a new best is chosen" in mnorm("fit --ckpt_path alone.ckpt --run_dir from_alone")
    for run in ("copy", next(Path("lightning_logs").glob("*/version_0")), "from_alone"):
        torch.testing.assert_close(checkpoint(run)["state_dict"], checkpoint("unbroken")["state_dict"], rtol=0, atol=0)
    assert results("copy")["checkpoint"] == results("unbroken")["checkpoint"]
    assert checkpoint("cut")["global_step"] == 5
    assert "would overwrite" in mnorm.refused("fit --ckpt_path alone.ckpt --run_dir unbroken")


@pytest.mark.slow
def test_a_command_that_names_a_checkpoint_can_be_run_again(mnorm):
    mnorm.trained(VERSA, "first")
    branch = "fit --ckpt_path first/checkpoints/last.ckpt --trainer.max_steps 12 --run_dir"
    mnorm(branch, "unbroken")
    mnorm.run(branch, "run", fault("Signal", step=9))
    assert "resumed at step 10" in mnorm(branch, "run")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_without_last_the_run_resumes_from_best(mnorm):
    mnorm.trained(VERSA, "unbroken")
    mnorm.run(SAMPLING, "--run_dir run", fault("Signal", step=4))
    Path("run/checkpoints/last.ckpt").write_bytes(b"damaged")
    assert "best.ckpt" in mnorm.refused(SAMPLING, "--run_dir run")
    Path("run/checkpoints/last.ckpt").unlink()
    assert "resumed at step 3" in mnorm(SAMPLING, "--run_dir run")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_an_extension_keeps_the_earlier_result_and_can_be_shortened(mnorm):
    mnorm.trained(VERSA)
    first = Path("run/results.json").read_text()
    mnorm.run("fit --run_dir run --trainer.max_steps 9000", fault("Signal", step=7))
    assert Path("run/results_7.json").read_text() == first
    assert "9000 -> 8" in mnorm.refused("fit --run_dir run --trainer.max_steps 8")
    mnorm("fit --run_dir run --trainer.max_steps 9")
    assert checkpoint("run")["global_step"] == 9


@pytest.mark.slow
def test_a_run_that_came_and_went_during_the_start_is_not_overwritten(mnorm, monkeypatch):
    prepare = Experiment.prepare

    def slowly(experiment, *args):
        monkeypatch.setattr(Experiment, "prepare", prepare)
        mnorm(SAMPLING, "--run_dir run --model.norm cbn")
        prepare(experiment, *args)

    monkeypatch.setattr(Experiment, "prepare", slowly)
    assert "while this one was starting" in mnorm.refused(SAMPLING, "--run_dir run")
    assert results("run")["config"]["model"]["norm"] == "cbn"


@pytest.mark.slow
def test_a_saved_config_repeats_the_run(mnorm):
    mnorm(SAMPLING, "--run_dir run --seed_everything true")
    mnorm("fit --config run/config.yaml --run_dir again")
    assert_same_run("again", "run")


def test_changed_images_are_refused(mnorm, tmp_path):
    trees.tree(tmp_path / "mine", "ab")
    small = "--model.pretrained null --model.backbone conv4 --data.image_size 16 --trainer.max_steps 1"
    mnorm("fit --config folder_domains.yaml --data.root mine --data.target a --run_dir run", small)
    trees.save(tmp_path / "mine" / "b" / "class 00" / "1.png", "another picture")
    assert "began with" in mnorm.refused("fit --run_dir run --trainer.max_steps 2")
    assert Path("run/results.json").exists()


def test_a_folder_in_use_is_refused(mnorm):
    with RunFolder(Path("run")).locked():
        assert "Another process is using run" in mnorm.refused(SAMPLING, "--run_dir run")


@pytest.mark.slow
def test_under_slurm_another_runs_checkpoint_is_not_picked_up(mnorm, monkeypatch):
    mnorm.trained(VERSA, "unbroken")
    shutil.copy("unbroken/checkpoints/last.ckpt", "hpc_ckpt_1.ckpt")
    slurm = {"NTASKS": 1, "JOB_NAME": "job", "JOB_ID": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for key, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{key}", str(value))
    mnorm(SAMPLING, "--run_dir run")
    assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_a_run_from_before_a_key_was_added_resumes_and_is_pooled_with_new_ones(mnorm):
    command = f"fit {FEW_SHOT} {STEPS} --model.norm metabn"
    mnorm(command, "--run_dir runs/unbroken")
    assert mnorm.run(command, "--run_dir old", fault("Signal", step=3, during="train")).status == 143
    for name in ("last", "best"):
        saved = torch.load(path := f"old/checkpoints/{name}.ckpt")
        del saved["hyper_parameters"]["cosine_scale"], saved["mnorm_run"]["config"]["model"]["cosine_scale"]
        torch.save(saved, path)
    config = Path("old/config.yaml")
    config.write_text(config.read_text().replace("  cosine_scale: null\n", ""))
    mnorm("test --ckpt_path old/checkpoints/best.ckpt")
    mnorm(command, "--run_dir old")
    assert_same_run("old", "runs/unbroken")

    mnorm(command, "--seed_everything 1 --run_dir runs/old")
    record = results("runs/old")
    del record["config"]["model"]["cosine_scale"]
    Path("runs/old/results.json").write_text(json.dumps(record))
    assert "(2 seeds" in mnorm("report runs")
