"""`mnorm list`: what there is to choose from."""

from pathlib import Path

import yaml

from mnorm.config.presets import SWEEPS, presets


def listing() -> str:
    catalog = yaml.safe_load(Path(__file__).with_name("catalog.yaml").read_bytes())
    sections = {
        "Start here (mnorm fit --config NAME)": catalog["start"],
        "More presets": {name: _first_line(path) for name, path in presets().items() if name not in catalog["start"]},
        "Sweeps (mnorm sweep NAME)": {name: _first_line(path) for name, path in presets(SWEEPS).items()},
        "Norms (--model.norm)": catalog["norms"],
        "Algorithms (--algorithm)": catalog["algorithms"],
        "Data sets (--dataset)": catalog["datasets"],
    }
    lines = []
    for title, rows in sections.items():
        width = max(map(len, rows))
        lines += [title, *(f"  {name:{width}}  {summary}" for name, summary in rows.items()), ""]
    return "\n".join([*lines, "Your own norm, backbone, algorithm or data set goes by its import path: mine.MyNorm."])


def _first_line(path: Path) -> str:
    return path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
