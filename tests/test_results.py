"""The records in results/, against the sweeps that are said to make them and the pages that quote them."""

import json
import re
import shlex
import shutil
from collections import defaultdict
from glob import glob
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
RECORDS = ROOT / "results"
SECTIONS = [
    text
    for page in ("results.md", "tuning.md")
    for text in re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    if "\nmnorm report results/" in text
]
# As a report prints a figure, and its interval over seeds. Published figures have one decimal or no interval.
MEASURED = r"(?:[+-]?\d+\.\d\d|seeds:) ± \d+\.\d\d"

POOLED_PRECISIONS = ("pacs_224px", "office31/targets")  # a flag gave some of their seeds another precision


def figures(text):
    return re.findall(MEASURED, text.replace("−", "-"))


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def reported(mnorm, text):
    """What a text's own report commands give: for each row, its norm, whether its KL is off, and its figures."""
    rows = defaultdict(list)
    for command in re.findall(r"^mnorm report (results/.*?)(?: --output \S+)?$", text, re.MULTILINE):
        if "--validation" not in command:
            words = [found for word in shlex.split(command) for found in sorted(glob(word)) or [word]]
            mnorm("report", *map(Path, words), "--output report.md")
            for table in re.findall(r"^\| Norm .*?\n\n", Path("report.md").read_text(), re.MULTILINE | re.DOTALL):
                header, _, *lines = table.strip().splitlines()
                for line in lines:
                    settings = {
                        key: value for key, value in zip(cells(header), cells(line), strict=True) if "n = " not in key
                    }
                    name = tuple(value for key, value in settings.items() if key not in ("Mean", "Rank"))
                    rows[name[0].split()[0], settings.get("kl_weight") == "0", name, command] += figures(line)
    return [(norm, has_no_kl, own) for (norm, has_no_kl, *_), own in rows.items()]


def unsupported(rows, text):
    """The lines of `text` whose figures are not, in their order, those of one reported row of the norm they name."""

    def is_supported(line):
        if not line.startswith("| `"):
            return set(figures(line)) <= {figure for *_, own in rows for figure in own}
        name = (line.split("`")[1], "no KL" in cells(line)[0])
        candidates = [iter(own) for *theirs, own in rows if tuple(theirs) == name]
        return any(all(figure in own for figure in figures(line)) for own in candidates)

    return [line for line in text.splitlines() if figures(line) and not is_supported(line)]


@pytest.fixture(autouse=True)
def _records_at_hand(mnorm):
    Path("results").symlink_to(RECORDS)
    Path("docs").mkdir()  # for the figure


@pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section.partition("\n")[0])
def test_each_figure_is_what_the_records_give(mnorm, section):
    rows = reported(mnorm, section)
    assert unsupported(rows, section) == []
    names, rests = zip(
        *(line.split(" | ", 1) for line in section.splitlines() if line[:3] == "| `" and figures(line)), strict=True
    )
    swapped = [f"{name} | {rest}" for name, rest in zip(names[1:] + names[:1], rests, strict=True)]
    assert unsupported(rows, "\n".join(swapped))


def test_the_readme_only_repeats_figures():
    repeated = set(figures((ROOT / "README.md").read_text()))
    assert repeated
    assert repeated - set(figures("".join(SECTIONS))) == set()


@pytest.mark.parametrize(
    ("sweep", "folder"),
    [
        ("measured_pacs_224px.yaml", "pacs_224px"),
        ("measured_pacs_seeds.yaml", "pacs_112px"),
        ("measured_omniglot_protonet.yaml", "omniglot_protonet"),
        ("measured_omniglot_maml_tuned.yaml", "omniglot_maml"),
        ("measured_office31_targets.yaml", "office31/targets"),
        ("measured_miniimagenet_tuned.yaml", "miniimagenet"),
        ("measured_miniimagenet_learning.yaml", "miniimagenet_learning"),
        ("measured_cnaps_learning.yaml", "cnaps_learning"),
        ("measured_office31_maml_learning.yaml", "office31/maml_learning"),
        ("measured_omniglot_versa.yaml", "omniglot_versa"),
    ],
)
def test_a_shipped_sweep_takes_the_records_for_its_own_finished_runs(mnorm, sweep, folder):
    shutil.copytree(RECORDS / folder, "runs")
    runs, seeds = list(Path("runs").iterdir()), set()
    for run in runs:  # a sweep refuses a run whose config.yaml differs from its cell
        config = json.loads((run / "results.json").read_text())["config"]
        seeds.add(str(config["seed_everything"]))
        if folder in POOLED_PRECISIONS:
            config["trainer"].pop("precision", None)
        (run / "config.yaml").write_text(yaml.safe_dump(config))
    summary = mnorm("sweep", sweep, f"--sweep_dir runs --dry_run --seed_everything [{','.join(sorted(seeds))}]")
    assert re.search(rf"run\(s\) in runs: .*\b{len(runs)} done", summary)  # the rest are the tables' "not run"
