import os
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.command import FEW_SHOT

ROOT = Path(__file__).parents[1]


def test_a_wheel_runs_its_presets_outside_the_checkout(tmp_path):
    # Built from the sdist, so that a file missing from either is noticed.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {
            "mnorm",
            "data_modules",
        }
        data = ("data_modules/datasets/domainnet_classes.yaml", "mnorm/reports/published.yaml")
        assert {*data, "mnorm/presets/sweeps/pacs_norms.yaml"} <= set(wheel.namelist())
    code = "import mnorm.cli.config_files as files, mnorm.cli.main as cli; print(files.PRESETS); cli.run()"
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    output = subprocess.check_output([sys.executable, "-c", code, "fit", *FEW_SHOT.split()], **options)
    assert output.startswith(str(tmp_path / "site"))
    assert "Test accuracy" in output


def test_help_does_not_wait_for_torch():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mnorm", "--help"], capture_output=True, text=True
    )
    assert "fit" in imports.stdout
    assert "torch" not in imports.stderr
