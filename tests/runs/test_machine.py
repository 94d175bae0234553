"""Machines that are not what they seem, by stand-ins for a GPU and for SLURM's commands."""

import os
import sys
from pathlib import Path

import pytest
import torch

from mnorm.algorithms import ProtoNet
from mnorm.errors import Stopped
from mnorm.runs.process import launched_as_ranks
from mnorm.sweeps.launchers import SlurmLauncher
from mnorm.sweeps.steps import Step
from mnorm.text import command_line
from mnorm.writing import atomic_write
from tests.command import FEW_SHOT, results


@pytest.fixture
def old_driver(monkeypatch):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: os.environ["CUDA_VISIBLE_DEVICES"] != "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(os.environ["CUDA_VISIBLE_DEVICES"]))
    monkeypatch.setattr(torch.cuda, "init", start)


@pytest.mark.usefixtures("old_driver")
def test_a_gpu_that_cannot_start_is_refused_if_asked_for_and_else_passed_over(mnorm):
    assert "too old" in mnorm.refused("fit", FEW_SHOT, "--trainer.accelerator gpu")
    mnorm("fit", FEW_SHOT, "--trainer.accelerator auto --run_dir run")
    assert results("run")["hardware"]["device"] == "cpu"


def test_a_checkpoint_from_a_gpu_opens_without_one(mnorm, monkeypatch):
    mnorm.trained(FEW_SHOT)
    content = torch.load("run/checkpoints/best.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr("torch.serialization.location_tag", lambda storage: "cuda:0")
        torch.save(content, "from_a_gpu.ckpt")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.testing.assert_close(ProtoNet.load_from_checkpoint("from_a_gpu.ckpt").state_dict(), content["state_dict"])


@pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")
def test_a_sweep_inside_an_allocation_does_not_pass_it_on_to_its_jobs(tmp_path, monkeypatch):
    for command in ("sbatch", "srun", "squeue"):
        (tmp_path / command).write_text(f"#!/bin/sh\nenv > {tmp_path}/{command}.env\necho Submitted batch job 12\n")
        (tmp_path / command).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("SLURM_CPU_BIND", "SLURM_CONF", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "given")
    SlurmLauncher(tmp_path / "logs", None, [1], {}).start(Step("fit", tmp_path / "run", "mnorm fit", print, 1, 1))
    passed_on = {line for line in Path(tmp_path, "sbatch.env").read_text().splitlines() if line.endswith("=given")}
    assert passed_on == {"SLURM_CONF=given", "SBATCH_ACCOUNT=given"}
    assert os.environ["SLURM_CPU_BIND"] == "given"


def test_only_srun_makes_the_tasks_of_a_batch_script_ranks(mnorm, monkeypatch):
    for name, value in {"NTASKS": "2", "NTASKS_PER_NODE": "1", "JOB_NAME": "train.sh"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert not launched_as_ranks()
    assert "srun" in mnorm.refused("fit", FEW_SHOT, "--trainer.num_nodes 2 --run_dir run")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert launched_as_ranks()


@pytest.mark.parametrize(
    ("variables", "status"),
    [({}, 124), ({"LOCAL_RANK": "1"}, 0), ({"LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "a"}, 124)],
)
def test_a_stopped_rank_does_not_look_like_a_crash_to_the_one_that_started_it(mnorm, monkeypatch, variables, status):
    def stop(*arguments):
        raise Stopped(124)

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("mnorm.cli.commands.run_list", stop)
    assert mnorm.run("list").status == status


def test_a_torch_without_cuda_beside_an_nvidia_driver_is_named(mnorm, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("mnorm.runs.trainer.shutil.which", lambda name: name if name == "nvidia-smi" else None)
    with pytest.warns(UserWarning, match="without CUDA"):
        mnorm("fit", FEW_SHOT, "--trainer.accelerator auto --trainer.fast_dev_run true")


def test_on_windows_a_held_file_is_waited_for_and_commands_get_double_quotes(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def held(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(Path, "replace", held)
        atomic_write(tmp_path / "last.ckpt", b"new")
        command = command_line("mnorm", "my run")
    assert (tmp_path / "last.ckpt").read_bytes() == b"new"
    assert command == 'mnorm "my run"'
