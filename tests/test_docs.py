"""The code and commands that the README and docs show."""

import contextlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from torchvision.transforms import ToTensor

import mnorm as library
from mnorm.norms import NORMS
from tests.adaptation import sites
from tests.command import assert_example_runs
from tests.data_modules import trees

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]}
WALKS = ("predicting.md", "tutorial.md")  # their code continues from their commands
TINY = "--trainer.max_steps 1 --data.image_size 16 --model.filters 4 --data.val_episodes 1 --data.test_episodes 2"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each mnorm command, up to any comment. As paths, so that they are not split again."""
    lines = "\n".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    found = [match[1] for line in lines if (match := re.search(r"\bmnorm (.*)", line))]
    return [[Path(word) for word in shlex.split(command, comments=True)] for command in found]


def commands_named(*names):
    return [command for page in PAGES.values() for command in commands(page) if command[0].name in names]


@pytest.mark.usefixtures("mnorm")
def test_python_runs():
    codes = [code for name, page in PAGES.items() if name not in WALKS for code in blocks(page, "python")]
    assert len(codes) >= 3
    for code in codes:
        if "mnorm.adapt(" not in code:  # which needs a model
            assert_example_runs(code)


def two_labs():
    sites.save_folder("old_lab", *sites.stripes(30, seed=1))
    images, labels = sites.stripes(33, seed=2)
    sites.save_folder("new_lab", sites.foggy(images), labels)
    return sites.foggy(images), labels


@pytest.mark.usefixtures("mnorm")
@pytest.mark.parametrize("page", ["README.md", "adapting.md"])
def test_the_lines_that_adapt_a_model(page):
    site, names = two_labs(), {"model": sites.trained(), "transform": ToTensor()}
    exec(blocks(PAGES[page], "python")[0], names)
    assert sites.accuracy(names["result"].model, *site) > sites.accuracy(sites.trained(), *site) + 0.3


@pytest.mark.slow
def test_the_walk_from_the_example_to_a_checked_model(mnorm):
    script = [sys.executable, ROOT / "examples" / "adapt_a_model.py", "trial"]
    printed = subprocess.run(script, capture_output=True, text=True, check=True).stdout
    before, after = map(int, re.findall(r"(\d+)% (?:before|after)", printed))
    assert after > before + 30

    adapt, check = commands(PAGES["adapting.md"])
    with contextlib.chdir("trial"):
        assert "was adapted" in mnorm(*adapt)
        to_label = pd.read_csv("adapted/to_label.csv")
        to_label["label"] = [Path(path).parent.name for path in to_label.path]
        to_label.to_csv("adapted/to_label.csv", index=False)
        mnorm(*check)
        checked = pd.read_csv("checked/labels.csv")
    assert (checked.label == [Path(path).parent.name for path in checked.path]).mean() > 0.8


def test_the_walk_through_a_run(mnorm):
    small = "--data.image_size 16 --model.filters 2 --data.classes 50 --data.val_episodes 1 --data.images_per_class 4"
    fit, *others = commands(PAGES["runs.md"])[:3]
    mnorm(*fit, small, "--data.test_episodes 1")
    resumed, tested = [mnorm(*command) for command in others]
    assert "resumed at step 20" in resumed
    assert "10-way" in tested
    Path("shown.yaml").write_text(blocks(PAGES["configs.md"], "yaml")[0])
    assert "hidden: 64" in mnorm("fit --config shown.yaml --print_config")


@pytest.mark.slow
def test_the_walk_from_photos_to_predictions_and_onnx(mnorm):
    trees.tree(Path("photos"), classes=20, images=6)
    trees.tree(Path("my_examples"), classes=["cat", "dog"], images=2)
    trees.save(Path("new_photos", "one.jpg"))
    for command in commands(PAGES["predicting.md"]):
        mnorm(*command, *[TINY, "--model.pretrained null --model.backbone conv4"] * (command[0].name == "fit"))
    names = {}
    for code in blocks(PAGES["predicting.md"], "python"):
        exec(code, names)
    _, label, probability = Path("predictions.csv").read_text().splitlines()[1].split(",")
    assert label == names["label"] == names["rows"][0].label
    for probabilities in (names["probabilities"], names["same"]):
        assert float(probabilities.max()) == pytest.approx(float(probability), abs=1e-4)


@pytest.mark.slow
def test_the_walk_from_a_sweep_to_its_report(mnorm, sweeps_in_process):
    Path("shots.yaml").write_text(blocks(PAGES["sweeps.md"], "yaml")[0])
    small = f"{TINY} --data.classes 25 --data.images_per_class 4"
    outputs = [mnorm(*command, small) for command in commands(PAGES["sweeps.md"]) if Path("shots.yaml") in command]
    assert "2 done" in outputs[1]
    assert "6 done" in outputs[-1]
    for command in commands(PAGES["reports.md"]):
        assert "no_kl" in mnorm(*command)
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
def test_the_readme_on_real_images(mnorm, real_data, resnet_weights):
    Path("data").symlink_to(real_data)
    trees.tree(Path("my_photos"), classes=20, images=6)
    trees.tree(Path("my_examples"), classes=2)
    trees.save(Path("new_photos", "one.jpg"))
    small = "--trainer.max_steps 1 --data.image_size 32 --trainer.limit_val_batches 1 --trainer.limit_test_batches 1"
    flags = {"fit": [small, "--model.pretrained", resnet_weights]}
    for command in commands(PAGES["README.md"]):
        if Path("--download") not in command and command[0].name != "adapt":  # these have their own tests
            mnorm(*command, *flags.get(command[0].name, []))
    assert "difference from frozen" in Path("report.html").read_text()


@pytest.mark.parametrize("name", ["settings", "api"])
def test_a_generated_page_is_current(name):
    assert PAGES[f"{name}.md"].read_text() == runpy.run_path(ROOT / "docs" / f"write_{name}.py")["page"](), "make docs"


def test_the_reference_has_every_public_name():
    assert [name for name in library.__all__ if f"`mnorm.{name}`" not in PAGES["api.md"].read_text()] == []


def test_every_fit_and_data_command_parses(mnorm):
    shown = [c for c in commands_named("fit", "data") if c[0].name == "data" or Path("--config") in c]
    assert len(shown) > 10
    for command in shown:
        assert "dataset:" in mnorm(*(word for word in command if word.name != "--help_all"), "--print_config")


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
    assert [name for name in NORMS if f"`{name}`" not in PAGES["methods.md"].read_text()] == []
