"""The code and commands that the README and docs show."""

import re
import shlex
from pathlib import Path

import pytest

from mnorm.norms import NORMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each mnorm command, up to any comment."""
    lines = "\n".join(blocks(page, "(?:sh|bash)")).replace("\\\n", " ").splitlines()
    return [shlex.split(found[1], comments=True) for line in lines if (found := re.search(r"\bmnorm (.*)", line))]


@pytest.mark.parametrize(
    "code", [code for page in PAGES for code in blocks(page, "python")], ids=lambda code: code[:30]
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
