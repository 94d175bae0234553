"""The oldest versions that pyproject.toml admits. It downloads them, which is several GB with torch."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image

import data_modules.storage.decoding  # noqa: F401  (lets Pillow write HEIC)
from tests.data_modules import trees

ROOT = Path(__file__).parents[1]
SWEEP = """
config: folder_domains.yaml
model: {backbone: conv4, filters: 4, pretrained: null}
data: {root: photos, target: a, image_size: 16, num_workers: 1}
trainer: {max_steps: 2, accelerator: cpu}
grid: {model.norm: [metanorm]}
"""


def lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *project["optional-dependencies"]["onnx"]]


def test_every_dependency_has_a_lower_bound():
    assert [requirement for requirement in lower_bounds() if ">=" not in requirement] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="some of these versions have no wheels for a newer Python")
def test_the_oldest_versions_train_report_predict_and_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "oldest"], check=True)

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.check_output([tmp_path / "oldest/bin/python", *words], env=environment, text=True)

    def mnorm(command):
        return python("-m", "mnorm", *command.split())

    python("-m", "pip", "install", "--no-compile", *(bound.replace(">=", "==") for bound in lower_bounds()))
    photos = trees.tree(Path("photos"), "abc", classes=["cat", "dog"], images=4)
    for number, suffix in enumerate(("tif", "webp", "avif", "heic")):
        Image.new("RGB", (16, 16), (50 * number, 0, 0)).save(photos / "a" / "cat" / f"other.{suffix}")
    Path("sweep.yaml").write_text(SWEEP)

    assert "n = 12 images" in mnorm("sweep sweep.yaml --sweep_dir runs")
    assert "resumed at step 2" in mnorm("fit --run_dir runs/norm=metanorm --trainer.max_steps 3")
    mnorm("report runs --output report.html")
    assert "<img" in Path("report.html").read_text()
    best = "--ckpt_path runs/norm=metanorm/checkpoints/best.ckpt"
    assert "Classified 12 image(s)" in mnorm(f"predict {best} --output labels.csv photos/a")
    assert "Its outputs match" in mnorm(f"export {best} --output classifier.onnx")
