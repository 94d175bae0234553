"""The code and commands that the README and docs show."""

import re
import shlex
from pathlib import Path

import pytest

from mnorm.norms import NORMS
from tests.data_modules import trees

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PREDICTING = ROOT / "docs" / "predicting.md"  # its code goes on from its commands


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each mnorm command, up to any comment."""
    lines = "\n".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    return [shlex.split(found[1], comments=True) for line in lines if (found := re.search(r"\bmnorm (.*)", line))]


@pytest.mark.parametrize(
    "code",
    [code for page in PAGES if page != PREDICTING for code in blocks(page, "python")],
    ids=lambda code: code[:30],
)
def test_python_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(code, names)
    assert names.get("logits", names.get("features")).isfinite().all()


def test_the_walk_through_a_run(mnorm):
    outputs = [mnorm(*map(Path, command)) for command in commands(ROOT / "docs" / "runs.md")]
    assert "resumed at step 20" in outputs[1]
    assert "10-way" in outputs[2]
    Path("shown.yaml").write_text(blocks(ROOT / "docs" / "runs.md", "yaml")[0])
    assert "hidden: 64" in mnorm("fit --config shown.yaml --print_config")


def test_the_walk_from_photos_to_predictions_and_onnx(mnorm):
    trees.tree(Path("photos"), classes=20, images=6)
    trees.tree(Path("examples"), classes=["cat", "dog"], images=2)
    trees.save(Path("new_photos", "one.jpg"))
    fit, *others = commands(PREDICTING)
    small = "--trainer.max_steps 1 --data.image_size 32 --data.val_episodes 1 --data.test_episodes 1"
    mnorm(*map(Path, fit), small, "--model.pretrained null --model.backbone conv4 --model.filters 4")
    for command in others:
        mnorm(*map(Path, command))
    names = {}
    for code in blocks(PREDICTING, "python"):
        exec(code, names)
    _, label, probability = Path("predictions.csv").read_text().splitlines()[1].split(",")
    assert label == names["label"] == names["rows"][0].label
    for probabilities in (names["probabilities"], names["same"]):
        assert float(probabilities.max()) == pytest.approx(float(probability), abs=1e-4)


def test_the_walk_from_a_sweep_to_its_report(mnorm, sweeps_in_process):
    page = ROOT / "docs" / "sweeps.md"
    Path("shots.yaml").write_text(blocks(page, "yaml")[0])
    small = "--trainer.max_steps 1 --data.image_size 16 --model.filters 4 --data.val_episodes 1 --data.test_episodes 2"
    outputs = [mnorm(*map(Path, command), small) for command in commands(page) if "shots.yaml" in command]
    assert "6 new" in outputs[0]
    assert "6 done" in outputs[-1]
    for command in commands(ROOT / "docs" / "reports.md"):
        assert "metanorm, kl_weight=0" in mnorm(*map(Path, command))
    assert "<img" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_readme_on_real_images(mnorm, real_data, resnet_weights, sweeps_in_process):
    Path("data").symlink_to(real_data)
    trees.tree(Path("my_photos"), classes=20, images=6)
    small = "--trainer.max_steps 1 --data.image_size 32 --trainer.limit_val_batches 1 --trainer.limit_test_batches 1"
    flags = {"fit": [small, "--model.pretrained", resnet_weights]}
    flags["sweep"] = [*flags["fit"], "--index 0"]
    for command in commands(ROOT / "README.md"):
        if "--download" not in command:  # which has its own tests, against a local server
            mnorm(*map(Path, command), *flags.get(command[0], []))
    assert "difference from frozen" in Path("report.html").read_text()


def test_every_shipped_sweep_command_parses(mnorm):
    shown = [command for page in PAGES for command in commands(page) if command[0] == "sweep"]
    for command in shown:
        if "shots.yaml" not in command:
            words = [Path(word.replace("$SLURM_ARRAY_TASK_ID", "0")) for word in command]
            assert "1 new" in mnorm(*words, "--index 0 --dry_run")


def test_every_fit_and_data_command_parses(mnorm):
    shown = [c for page in PAGES for c in commands(page) if c[0] == "data" or (c[0] == "fit" and "--config" in c)]
    assert len(shown) > 10
    for command in shown:
        assert "dataset:" in mnorm(*map(Path, command), "--print_config")


def test_links_lead_somewhere_and_every_norm_is_described():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert [name for name in NORMS if f"`{name}`" not in (ROOT / "docs" / "norms.md").read_text()] == []
