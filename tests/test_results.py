"""The records in results/, against the sweeps that are said to make them and the pages that quote them."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "results"
SECTIONS = [
    text for text in re.split(r"^## ", (ROOT / "docs" / "results.md").read_text(), flags=re.MULTILINE) if "```" in text
]
MEASURED = r"[+-]?\d+\.\d\d ± \d+\.\d\d"  # as a report prints it. Published figures have one decimal or no interval


def figures(text):
    return set(re.findall(MEASURED, text.replace("−", "-")))


def reported(mnorm, text):
    """The figures that a text's own report commands print."""
    commands = re.findall(r"^mnorm report (results/.*)", text, re.MULTILINE)
    return figures("".join(mnorm("report", *map(Path, shlex.split(command))) for command in commands))


@pytest.fixture(autouse=True)
def _records_at_hand(mnorm):
    Path("results").symlink_to(RECORDS)
    Path("docs").mkdir()  # for the figure


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_each_figure_is_what_the_records_give(mnorm, section):
    assert figures(section)
    assert figures(section) - reported(mnorm, section) == set()


def test_the_readme_only_repeats_figures():
    repeated = figures((ROOT / "README.md").read_text())
    assert repeated
    assert repeated - figures("".join(SECTIONS)) == set()


@pytest.mark.parametrize(
    ("sweep", "folder"),
    [
        ("measured_pacs.yaml", "pacs_112px/lr_1.0e-3"),
        ("measured_omniglot_protonet.yaml", "omniglot_protonet"),
        ("measured_omniglot_maml.yaml", "omniglot_maml"),
        ("measured_office31.yaml", "office31/cosine"),
        ("measured_miniimagenet.yaml", "miniimagenet/cosine"),
        ("measured_omniglot_versa.yaml", "omniglot_versa"),
    ],
)
def test_a_shipped_sweep_takes_the_records_for_its_own_finished_runs(mnorm, sweep, folder):
    shutil.copytree(RECORDS / folder, "runs")
    runs = list(Path("runs").iterdir())
    for run in runs:  # a sweep refuses a run whose config.yaml differs from its cell
        config = json.loads((run / "results.json").read_text())["config"]
        (run / "config.yaml").write_text(yaml.safe_dump(config))
    summary = mnorm("sweep", sweep, "--sweep_dir runs --dry_run")
    assert re.search(rf"run\(s\) in runs: .*\b{len(runs)} done", summary)  # the rest are the tables' "not run"
