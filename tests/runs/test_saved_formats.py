"""Run folders that a release wrote, kept as they were. Never write these again: migrate them in the code."""

import shutil
from pathlib import Path

import pytest

from mnorm.algorithms import ProtoNet
from tests.command import checkpoint, results


@pytest.mark.parametrize("saved", sorted(Path(__file__).parent.glob("saved_v*")), ids=lambda path: path.name)
def test_a_saved_run_opens_tests_and_goes_on(mnorm, saved):
    shutil.copytree(saved, "run")
    before = results("run")
    assert f"{before['accuracy']:.2%}" in mnorm("fit --config run/config.yaml --run_dir run")
    mnorm("test --ckpt_path run/checkpoints/best.ckpt --run_dir again")
    assert results("again")["cross_entropy"] == pytest.approx(before["cross_entropy"], rel=1e-2)
    assert ProtoNet.load_from_checkpoint("run/checkpoints/best.ckpt").norm.name == "metanorm"
    mnorm("fit --run_dir run --trainer.max_steps 6")
    assert checkpoint("run")["global_step"] == 6
