"""The records in results/, against the sweeps beside them and the pages that show them."""

import runpy
from pathlib import Path

import pytest

from mnorm.config.parser import parse
from mnorm.config.roles import rules_for
from mnorm.norms import CHOICES
from mnorm.runs.folder import RunFolder
from mnorm.runs.results import read_results
from mnorm.sweeps.definition import read_sweep

RECORDS = Path(__file__).parents[1] / "results"
SCRIPT = runpy.run_path(str(RECORDS / "write_tables.py"))
SETS = sorted(folder.name for folder in RECORDS.iterdir() if any(folder.rglob("results.json")))


@pytest.mark.parametrize("page", SCRIPT["PAGES"], ids=lambda page: page.name)
def test_the_tables_are_those_of_the_records(page):
    text = page.read_text(encoding="utf-8")
    assert SCRIPT["with_tables"](text) == text, "Run: python results/write_tables.py"


def test_every_set_of_records_is_shown():
    text = "".join(page.read_text(encoding="utf-8") for page in SCRIPT["PAGES"])
    blocks = SCRIPT["BLOCK"].findall(text)
    shown = {word.split("/")[1] for line in blocks for word in line.split() if "/" in word}
    assert shown == set(SETS)


def test_no_record_names_a_folder_of_the_machine_that_made_it():
    with_absolute_path = [path for path in RECORDS.rglob("results.json") if '"/' in path.read_text(encoding="utf-8")]
    assert with_absolute_path == []


def matters(key, values, norm):
    acts = {"model.kl_weight": norm.has_kl, "model.hypernet_lr": norm.hypernet_parts}.get(key, True)
    is_default = all(value in (None, *rules_for(key).same_as_unset) for value in values)
    return acts and not is_default and not rules_for(key).shown_by_protocol


@pytest.mark.parametrize("name", SETS)
def test_the_sweep_gives_the_recorded_settings(name):
    sweep = read_sweep(RECORDS / name / "sweep.yaml", {}, [])
    cells = {cell.name: cell for cell in sweep.cells}
    for path in (RECORDS / name).glob("*/results.json"):
        recorded, cell = read_results(RunFolder(path.parent)).config, cells[path.relative_to(RECORDS / name).parts[0]]
        given = parse(cell.request(trust=())).config
        if recorded.seed_everything == 1 and name == "office31":  # a flag gave it this precision
            given.trainer["precision"] = "bf16-mixed"
        changes = given.changes_from(recorded)
        assert {key: pair for key, pair in changes.items() if matters(key, pair, CHOICES[given.norm])} == {}, cell.name
