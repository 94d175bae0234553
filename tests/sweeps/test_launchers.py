"""Real jobs, each in a process of its own."""

import os
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl

from mnorm import RunError
from mnorm.runs.process import call_in_worker
from mnorm.sweeps.launchers import LocalLauncher
from mnorm.sweeps.steps import Note
from tests.command import FEW_SHOT, assert_same_run, results
from tests.data_modules import trees
from tests.runs.processes import REPOSITORY, Process
from tests.slurm import command, wait_until
from tests.sweeps.test_sweep import HOME, NORMS, sweep

HOLD = "--trainer.callbacks tests.sweeps.test_launchers.Hold"
TWO_RANKS = f"{FEW_SHOT} --trainer.accelerator cpu --trainer.precision 64-true --data.batch_size 2"


class Hold(pl.Callback):
    """In its third update, writes the file `held_<norm>` and waits for the file `go`."""

    def on_before_backward(self, trainer, model, loss):
        if trainer.global_step == 2:
            Path(f"held_{model.norm.name}").touch()
            wait_until(Path("go").exists)


def log_of(folder):
    return (folder / Note.read(folder).log).read_text()


def assert_as_if_alone(mnorm, folder, flags):
    assert "resumed at step" in "".join(log.read_text() for log in HOME.glob("logs/*.out"))
    mnorm("fit", flags, f"--run_dir alone/{folder.name}")
    assert_same_run(folder, Path("alone", folder.name))


@pytest.mark.parametrize(
    ("gpus", "devices", "jobs", "shares", "threads"),
    [
        ("", 1, None, [""] * 4, "4"),
        ("4,6,7", 1, None, ["4", "6", "7"], "5"),
        ("0,1,2,3", 2, None, ["0,1", "2,3"], "8"),
        ("a,b", 1, 4, ["a", "b", "a", "b"], "4"),
        ("0,1", "auto", None, ["0,1"], "16"),
    ],
)
def test_each_local_job_gets_its_share_of_the_machine(monkeypatch, gpus, devices, jobs, shares, threads):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(gpus.split(",")) if gpus else 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    launcher = LocalLauncher(Path("logs"), jobs, [devices])
    expected = [{"CUDA_VISIBLE_DEVICES": share, "OMP_NUM_THREADS": threads} for share in shares]
    assert [launcher.share_of(slot) for slot in range(launcher.jobs)] == expected


@pytest.mark.slow
def test_a_worker_that_returns_nothing_has_not_failed_and_one_that_dies_has():
    assert call_in_worker([].clear) is None
    with pytest.raises(RunError, match="status 0"):
        call_in_worker(partial(os._exit, 0))


@pytest.mark.slow
def test_local_jobs_run_side_by_side_and_save_on_ctrl_c(mnorm):
    arguments = (sweep(NORMS), FEW_SHOT, HOLD, "--launcher local --jobs 2")
    with Process(*arguments) as process:
        process.wait_for("held_metabn")
        process.wait_for("held_tbn")
        assert "2 running" in mnorm(*arguments, "--dry_run")
        os.killpg(process.popen.pid, signal.SIGINT)  # as a terminal does
        with pytest.raises(subprocess.TimeoutExpired):  # it waits for its jobs, and gives them time for the signal
            process.popen.wait(3)
        Path("go").touch()
        process.finish(130)
    assert "2 resume" in mnorm(*arguments, "--dry_run")
    assert "2 done" in mnorm(*arguments)
    assert_as_if_alone(mnorm, HOME / "norm=tbn", f"{FEW_SHOT} --model.norm tbn")


@pytest.mark.slow
def test_local_jobs_outlive_their_sweep_and_a_failure_has_its_log(mnorm):
    grid = "grid: {x: {two: {trainer.devices: 2, model.norm: metabn}, broken: {model.pretrained: absent.pth}}}"
    arguments = (sweep(grid), TWO_RANKS, HOLD, "--jobs 1")
    with Process(*arguments) as killed:
        killed.wait_for("held_metabn")
        killed.popen.kill()
        with Process(*arguments) as process:
            wait_until(lambda: "1 running" in process.output)
            Path("go").touch()
            output = process.finish(1)
    assert "[0] mnorm fit" not in output
    assert results(HOME / "x=two")["hardware"]["devices"] == 2
    assert f"{HOME}/logs/{Note.read(HOME / 'x=broken').job_id}" in mnorm(*arguments, "--dry_run")
    assert "absent.pth" in log_of(HOME / "x=broken")


@pytest.mark.slow
def test_slurm_jobs_survive_a_cancel_the_time_limit_and_a_killed_sweep(mnorm, slurm):
    arguments = (sweep(NORMS), FEW_SHOT, HOLD, "--launcher slurm --slurm.partition main --slurm.minutes 30")
    cancelled, warned = HOME / "norm=metabn", HOME / "norm=tbn"
    with Process(*arguments) as killed:
        killed.wait_for("held_metabn")
        killed.wait_for("held_tbn")
    first, second = (Note.read(folder).job_id for folder in (cancelled, warned))
    assert command("squeue", "--noheader", "--format=%P %l", f"--job={first}").split() == ["main", "30:00"]
    with Process(*arguments) as process:
        wait_until(lambda: "2 running" in process.output)
        command("scancel", first)
        command("scontrol", "update", f"JobId={second}", "TimeLimit=1")  # within the warning's 90 s
        wait_until(lambda: "time limit" in log_of(warned) and "CANCELLED" in log_of(cancelled))
        Path("go").touch()
        wait_until(lambda: "Requeued" in log_of(warned) or "REQUEUE" in log_of(warned))
        command("scontrol", "update", f"JobId={second}", "TimeLimit=30")
        assert "2 done" in process.finish()
    assert Note.read(cancelled).job_id != first
    assert Note.read(warned).job_id == second
    for norm in ("metabn", "tbn"):
        assert "resumed at step" in log_of(HOME / f"norm={norm}")
        assert_as_if_alone(mnorm, HOME / f"norm={norm}", f"{FEW_SHOT} --model.norm {norm}")


@pytest.mark.slow
def test_a_preempted_slurm_job_of_two_devices_resumes_exactly(mnorm, slurm):
    arguments = (sweep("grid: {model.norm: [metabn]}"), TWO_RANKS, HOLD, "--trainer.devices 2 --launcher slurm")
    assert "partition" in mnorm.refused(*arguments, "--slurm.partition absent")
    with Process(*arguments) as process:
        process.wait_for("held_metabn")
        command("scontrol", "requeue", Note.read(folder := HOME / "norm=metabn").job_id)  # as pre-emption does
        wait_until(lambda: "REQUEUE" in log_of(folder))
        Path("go").touch()
        process.finish()
    assert "resumed at step" in log_of(folder)
    assert results(folder)["hardware"]["devices"] == 2
    mnorm("fit", TWO_RANKS, "--model.norm metabn --run_dir alone")
    assert results(folder)["cross_entropy"] == pytest.approx(results("alone")["cross_entropy"], rel=1e-6)


@pytest.mark.slow
def test_the_batch_script_of_the_docs_requeues_and_finishes(mnorm, slurm, monkeypatch):
    """The script is unchanged. Its `mnorm` adds flags that shrink the run, and leave its first start no time."""
    (script,) = re.findall(r"^#!/bin/bash\n.*?(?=^```)", (REPOSITORY / "docs/runs.md").read_text(), re.S | re.M)
    Path("job.sh").write_text(script)
    trees.pacs(Path("data"))
    small = (
        "--model.pretrained null --model.backbone conv4 --model.filters 4 --model.norm_options.layers 2 "
        "--data.image_size 16 --data.num_workers 0 --trainer.max_steps 3 --trainer.accelerator cpu "
        "--trainer.num_nodes 1 --trainer.devices 2 --trainer.max_time 00:0${SLURM_RESTART_COUNT:-0}:00:00"
    )
    Path("bin").mkdir()
    Path("bin/mnorm").touch(0o755)
    Path("bin/mnorm").write_text(f'#!/bin/sh\nexec {sys.executable} -m mnorm "$@" {small}\n')
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    one_node = ["--nodes=1", "--ntasks-per-node=2", "--gres=none", "--cpus-per-task=1"]
    job = command("sbatch", "--parsable", *one_node, "job.sh").strip()
    wait_until(lambda: not command("squeue", "--noheader"))
    assert "resumed at step" in Path(f"slurm-{job}.out").read_text()
    assert (results(f"runs/{job}")["steps_trained"], results(f"runs/{job}")["hardware"]["devices"]) == (3, 2)
