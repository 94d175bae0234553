"""The installed package, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.command import FEW_SHOT, words

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # Built from the sdist, so that a file missing from either is noticed.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def python(site, tmp_path):
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    return lambda *words: subprocess.check_output([sys.executable, *words], **options)


def test_a_wheel_holds_the_two_packages_and_runs_its_presets(site, python):
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"mnorm", "data_modules"}
    for package in ("mnorm", "data_modules"):
        assert all((site / path.relative_to(ROOT)).is_file() for path in (ROOT / package).rglob("*.yaml"))
    assert python("-c", "from mnorm.config.files import PRESETS; print(PRESETS)").startswith(str(site))
    assert "pacs_norms.yaml" in python("-m", "mnorm", "list", "sweeps")
    assert "Test accuracy" in python("-m", "mnorm", "fit", *words([FEW_SHOT]))


def test_the_example_of_a_new_norm(python, tmp_path):
    shutil.copy(ROOT / "examples" / "new_norm.py", tmp_path)
    output = python("new_norm.py", "--trainer.max_steps=2", "--data.test_episodes=4", "--data.val_episodes=2")
    differences = output.partition("difference from metabn")[2]
    assert "new_norm.MixNorm" in differences
    assert "tasknorm_i" in differences
    # A class from the script is stored under the script's name, so the command can import it.
    (best,) = tmp_path.glob("lightning_logs/new_norm/*MixNorm*/checkpoints/best.ckpt")
    assert python("-m", "mnorm", "test", "--ckpt_path", best, "--trust", "new_norm").splitlines()[-1] in output


def test_the_example_of_a_users_backbone_and_dataset(python, tmp_path):
    shutil.copy(ROOT / "examples" / "own_backbone_and_data.py", tmp_path)
    output = python("own_backbone_and_data.py")
    assert float(output.partition("Validation accuracy: ")[2].partition("%")[0]) > 70  # chance is 33
    assert "A square at night is classified as" in output
