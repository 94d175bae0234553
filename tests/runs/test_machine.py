"""Machines that are not what they seem, by stand-ins for a GPU and for SLURM's commands."""

import os
from pathlib import Path

import pytest
import torch

from mnorm.algorithms import ProtoNet
from mnorm.sweeps.launchers import SlurmLauncher
from mnorm.sweeps.steps import Step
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
