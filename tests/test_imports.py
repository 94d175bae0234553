"""Imports run one way, as the data does."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
FLOW = [
    "data_modules",
    *("mnorm.errors", "mnorm.migrations", "mnorm.text", "mnorm.writing", "mnorm.copying", "mnorm.adaptation"),
    *("mnorm.norms", "mnorm.testing", "mnorm.backbones", "mnorm.analysis", "mnorm.algorithms", "mnorm.config"),
    *("mnorm.runs", "mnorm.sweeps", "mnorm.reports", "mnorm.inference", "mnorm.cli", "mnorm.__main__"),
]
SOURCES = [path for folder in ("mnorm", "data_modules") for path in sorted((ROOT / folder).rglob("*.py"))]


def name_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def place_of(module):
    return next((place for place, name in enumerate(FLOW) if f"{module}.".startswith(f"{name}.")), None)


def test_no_import_runs_against_the_flow():
    against = [
        f"{name_of(path)} imports {imported}"
        for path in SOURCES
        if (own := place_of(name_of(path))) is not None
        for imported in imports_of(path)
        if (place_of(imported) or 0) > own
    ]
    assert against == []


def test_every_module_has_a_place_in_the_flow():
    assert [name_of(path) for path in SOURCES if place_of(name_of(path)) is None] == ["mnorm.__init__"]


def test_the_data_modules_import_nothing_from_mnorm_and_the_norms_need_only_torch():
    def packages(folder):
        return {name.partition(".")[0] for path in (ROOT / folder).rglob("*.py") for name in imports_of(path)}

    assert "mnorm" not in packages("data_modules")
    assert packages("mnorm/norms") - sys.stdlib_module_names == {"mnorm", "torch"}


def test_nothing_else_imports_the_command():
    others = [path for folder in ("benchmarks", "examples") for path in (ROOT / folder).glob("*.py")]
    assert [path.name for path in others if any(name.startswith("mnorm.cli") for name in imports_of(path))] == []


@pytest.mark.slow
def test_a_report_in_text_does_not_wait_for_lightning_or_matplotlib():
    code = "import sys, mnorm; mnorm.report('results/omniglot_maml'); print('Imported:', *sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, encoding="utf-8")
    imported = set(printed.partition("Imported:")[2].split())
    assert imported & {"pandas", "pytorch_lightning", "matplotlib", "torchvision"} == {"pandas"}
