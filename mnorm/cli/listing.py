"""`mnorm list`: what there is to choose from."""

import textwrap
from pathlib import Path

import yaml

from mnorm.config.files import PRESETS, SWEEPS, presets

TITLES = {
    "presets": "Presets (mnorm fit --config NAME)",
    "sweeps": "Sweeps (mnorm sweep NAME)",
    "norms": "Norms (--model.norm)",
    "algorithms": "Algorithms (--algorithm)",
    "datasets": "Data sets (--dataset)",
}
TOPICS = [*TITLES, "all"]


def listing(topic: str | None) -> str:
    """One screen to start from, or every entry of a topic with its summary."""
    catalog = yaml.safe_load(Path(__file__).with_name("catalog.yaml").read_bytes())
    for name, folder in (("presets", PRESETS), ("sweeps", SWEEPS)):
        catalog[name] = {name: _first_line(path) for name, path in presets(folder).items()}
    if topic is not None:
        return "\n\n".join(_table(title, catalog[name]) for name, title in TITLES.items() if topic in (name, "all"))
    names = [
        f"{TITLES[name]}\n{textwrap.fill(', '.join(catalog[name]), 80, initial_indent='  ', subsequent_indent='  ')}"
        for name in ("norms", "algorithms")
    ]
    more = f"For your own class, give its import path: --model.norm mine.MyNorm\nMore: mnorm list {' | '.join(TOPICS)}"
    return "\n\n".join([_table("Start here (mnorm fit --config NAME)", catalog["start"]), *names, more])


def _table(title: str, summaries: dict[str, str]) -> str:
    width = max(map(len, summaries))
    return "\n".join([title, *(f"  {name:{width}}  {summary}" for name, summary in summaries.items())])


def _first_line(path: Path) -> str:
    return path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
