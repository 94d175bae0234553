"""Signals, kills, full disks and NaN lose nothing."""

import errno
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

from mnorm import Stopped
from mnorm.runs.process import StopRequest, call_in_worker
from tests.command import FEW_SHOT, assert_same_run, checkpoint
from tests.runs.faults import fault
from tests.runs.processes import Process, run_process

FIT = f"fit {FEW_SHOT} --trainer.accelerator cpu --trainer.max_steps 6 --data.batch_size 2"
slow = pytest.mark.slow


@slow
@pytest.mark.parametrize(
    ("number", "devices", "whole_group"),
    [
        (signal.SIGINT, 1, True),  # as a terminal sends it
        (signal.SIGTERM, 2, False),  # as kill does
        (signal.SIGINT, 2, True),
        (signal.SIGTERM, 1, False),
        (signal.SIGTERM, 2, True),  # as a scheduler does
    ],
)
def test_a_signal_saves_and_leaves_no_process(mnorm, number, devices, whole_group):
    flags = f"--run_dir run --trainer.devices {devices} --data.num_workers 1 --trainer.max_steps 1000"
    with Process(FIT, flags, fault("Announce", step=2, pause=2)) as process:
        process.wait_for("started")
        assert "Another process" in mnorm.refused(FIT, "--run_dir run --trainer.max_steps 1000")
        (os.killpg if whole_group else os.kill)(process.popen.pid, number)
        output = process.finish(status=128 + number)
    step = checkpoint("run")["global_step"]
    assert 3 <= step < 1000
    assert output.count(f"Stopped and saved at step {step}.") == 1
    assert "Traceback" not in output
    assert not Path("run/results.json").exists()


def waits_for_a_stop():
    with (stop := StopRequest()).listening():
        os.kill(os.getppid(), signal.SIGTERM)
        while not stop.status:
            time.sleep(0.01)
    raise Stopped(stop.status, step=7)


@slow
def test_a_worker_can_save_where_terminating_it_would_kill_it(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)  # as on Windows
    with pytest.raises(Stopped) as stopped:
        call_in_worker(waits_for_a_stop)
    assert (stopped.value.status, stopped.value.step) == (143, 7)


@slow
def test_twenty_kills_at_random_moments(mnorm):
    # Saving before every step puts many of the kills in the middle of a write.
    command = f"{FIT} --algorithm versa --trainer.max_steps 400 --trainer.val_check_interval 7 --save_minutes 0"
    moments, steps = random.Random(0), [0]
    for _ in range(20):
        Path("started").unlink(missing_ok=True)
        with Process(command, "--run_dir run --data.num_workers 1", fault("Announce", step=1)) as process:
            process.wait_for("started")
            time.sleep(moments.uniform(0, 0.4))
            process.popen.kill()
            process.finish(status=-signal.SIGKILL)
        steps.append(checkpoint("run")["global_step"])
    assert steps == sorted(steps)
    run_process(command, "--run_dir run")
    run_process(command, "--run_dir unbroken --save_minutes 10")
    assert_same_run("run", "unbroken")


@slow
@pytest.mark.parametrize("first_to_fail", ["checkpoint", "events"])
def test_a_write_that_fails_halfway_leaves_the_earlier_checkpoint(mnorm, first_to_fail):
    mnorm(FIT, "--run_dir run")
    before = {path: path.read_bytes() for path in Path("run/checkpoints").iterdir()}
    limit = len(before[Path("run/checkpoints/last.ckpt")]) // 2 if first_to_fail == "checkpoint" else 1500

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    output = run_process(
        "fit --run_dir run --trainer.max_steps 19 --trainer.log_every_n_steps 1", status=1, preexec_fn=no_room
    )
    assert "mnorm: error: Cannot write run" in output
    assert "Traceback" not in output
    assert {path: path.read_bytes() for path in Path("run/checkpoints").iterdir()} == before
    assert not Path("run/results.json").exists()


@pytest.mark.parametrize("code", [errno.EACCES, errno.ENOSPC])
def test_a_refused_write_is_fatal(mnorm, monkeypatch, code):
    replace = Path.replace

    def refuse_checkpoints(path, target):
        if Path(target).suffix == ".ckpt":
            raise OSError(code, os.strerror(code))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refuse_checkpoints)
    assert f"Cannot write run/checkpoints/best.ckpt: {os.strerror(code)}" in mnorm.refused(FIT, "--run_dir run")


def test_a_folder_that_cannot_be_made_is_refused_before_training(mnorm):
    Path("file").touch()
    assert "Cannot write file/run" in mnorm.refused(FIT, "--run_dir file/run")


@pytest.mark.parametrize("flags", ["", "--save_minutes 0"])
def test_nan_stops_the_run_before_it_replaces_a_checkpoint(mnorm, flags):
    assert "stopped being finite" in mnorm.refused(FIT, "--run_dir run", flags, fault("Poison", step=2))
    for name in ("best", "last"):
        assert checkpoint("run", name)["global_step"] == 2
        assert all(value.isfinite().all() for value in checkpoint("run", name)["state_dict"].values())
    assert not Path("run/results.json").exists()
