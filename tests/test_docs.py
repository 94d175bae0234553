"""The code and commands that the README and docs show: today's, and those of the first release."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from mnorm.norms import NORMS
from tests.data_modules import trees

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
WALKS = ("predicting.md", "tutorial.md")  # their code continues from their commands
TINY = "--trainer.max_steps 1 --data.image_size 16 --model.filters 4 --data.val_episodes 1 --data.test_episodes 2"


@pytest.fixture(scope="module")
def released_pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(ROOT / "tests" / "released" / "v1.zip", folder)
    return {page.name: page for page in (folder / "docs").iterdir()}


@pytest.fixture(params=["today", "released"])
def pages(request, released_pages):
    return PAGES if request.param == "today" else released_pages


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each mnorm command, up to any comment. As paths, so that they are not split again."""
    lines = "\n".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    found = [match[1] for line in lines if (match := re.search(r"\bmnorm (.*)", line))]
    return [[Path(word) for word in shlex.split(command, comments=True)] for command in found]


def commands_named(pages, *names):
    return [command for page in pages.values() for command in commands(page) if command[0].name in names]


@pytest.mark.usefixtures("mnorm")
def test_python_runs(pages):
    codes = [code for name, page in pages.items() if name not in WALKS for code in blocks(page, "python")]
    assert len(codes) >= 3
    for code in codes:
        names = {"__name__": "example"}
        exec(code, names)
        if "report" in names:
            assert pytest.approx(names["result"].accuracy) in [row.accuracy for row in names["report"].rows]
        else:
            assert names.get("logits", names.get("features")).isfinite().all()


def test_the_walk_through_a_run(mnorm, pages):
    small = "--data.image_size 16 --model.filters 2 --data.classes 50 --data.val_episodes 1 --data.images_per_class 4"
    fit, *others = commands(pages["runs.md"])
    mnorm(*fit, small, "--data.test_episodes 1")
    resumed, tested = [mnorm(*command) for command in others]
    assert "resumed at step 20" in resumed
    assert "10-way" in tested
    Path("shown.yaml").write_text(blocks(pages["runs.md"], "yaml")[0])
    assert "hidden: 64" in mnorm("fit --config shown.yaml --print_config")


@pytest.mark.slow
def test_the_walk_from_photos_to_predictions_and_onnx(mnorm, pages):
    trees.tree(Path("photos"), classes=20, images=6)
    trees.tree(Path("examples"), classes=["cat", "dog"], images=2)
    trees.save(Path("new_photos", "one.jpg"))
    for command in commands(pages["predicting.md"]):
        mnorm(*command, *[TINY, "--model.pretrained null --model.backbone conv4"] * (command[0].name == "fit"))
    names = {}
    for code in blocks(pages["predicting.md"], "python"):
        exec(code, names)
    _, label, probability = Path("predictions.csv").read_text().splitlines()[1].split(",")
    assert label == names["label"] == names["rows"][0].label
    for probabilities in (names["probabilities"], names["same"]):
        assert float(probabilities.max()) == pytest.approx(float(probability), abs=1e-4)


@pytest.mark.parametrize("pages", ["today", pytest.param("released", marks=pytest.mark.slow)], indirect=True)
def test_the_walk_from_a_sweep_to_its_report(mnorm, pages, sweeps_in_process):
    Path("shots.yaml").write_text(blocks(pages["sweeps.md"], "yaml")[0])
    small = f"{TINY} --data.classes 25 --data.images_per_class 4"
    outputs = [mnorm(*command, small) for command in commands(pages["sweeps.md"]) if Path("shots.yaml") in command]
    assert "6 new" in outputs[0]
    assert "6 done" in outputs[-1]
    for command in commands(pages["reports.md"]):
        assert re.search(r"Norm +kl_weight.*\nmetanorm +0 ", mnorm(*command), re.DOTALL)
    assert "<img" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_tutorial(mnorm, sweeps_in_process):
    page, names = PAGES["tutorial.md"], {}
    Path("norms.yaml").write_text(blocks(page, "yaml")[0].replace("max_steps: 100", "max_steps: 2"))
    outputs = [mnorm(*command) for command in commands(page)]
    assert "difference from cbn" in outputs[-1]
    exec(blocks(page, "python")[0], names)
    assert [row.difference is None for row in names["report"].rows] == [True, False, False]
    assert len(sweeps_in_process) == 6


@pytest.mark.slow
def test_the_readme_on_real_images(mnorm, pages, real_data, resnet_weights, sweeps_in_process):
    Path("data").symlink_to(real_data)
    trees.tree(Path("my_photos"), classes=20, images=6)
    trees.tree(Path("examples"), classes=2)
    trees.save(Path("new_photos", "one.jpg"))
    small = "--trainer.max_steps 1 --data.image_size 32 --trainer.limit_val_batches 1 --trainer.limit_test_batches 1"
    flags = {"fit": [small, "--model.pretrained", resnet_weights]}
    flags["sweep"] = [*flags["fit"], "--index 0"]
    for command in commands(pages["README.md"]):
        if Path("--download") not in command:  # which has its own tests, against a local server
            mnorm(*command, *flags.get(command[0].name, []))
    assert "difference from frozen" in Path("report.html").read_text()


def test_every_shipped_sweep_command_parses(mnorm, pages):
    for command in commands_named(pages, "sweep"):
        if command[1].name not in ("shots.yaml", "norms.yaml"):
            words = [Path(str(word).replace("$SLURM_ARRAY_TASK_ID", "0")) for word in command]
            assert "1 new" in mnorm(*words, "--index 0 --dry_run")


def test_every_fit_and_data_command_parses(mnorm, pages):
    shown = [c for c in commands_named(pages, "fit", "data") if c[0].name == "data" or Path("--config") in c]
    assert len(shown) > 10
    for command in shown:
        assert "dataset:" in mnorm(*command, "--print_config")


def test_links_lead_somewhere_and_every_norm_is_described():
    for page in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / (target or page.name)
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                    page.name
                )
    assert [name for name in NORMS if f"`{name}`" not in PAGES["norms.md"].read_text()] == []
