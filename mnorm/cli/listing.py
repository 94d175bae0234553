"""`mnorm list`: what there is to choose from."""

import argparse
import inspect
from pathlib import Path

from data_modules import DATASETS
from mnorm.algorithms import ALGORITHMS
from mnorm.cli.config_files import PRESETS, SWEEPS, presets
from mnorm.norms import NORMS, Norm


def show(args: list[str]) -> int:
    argparse.ArgumentParser(prog="mnorm list", description=__doc__).parse_args(args)
    sections = {
        "Presets (--config)": _first_lines(PRESETS),
        "Sweeps (mnorm sweep)": _first_lines(SWEEPS),
        "Norms (--model.norm)": {name: _summary(norm) + _traits(norm) for name, norm in NORMS.items()},
        "Algorithms (--algorithm)": {name: _summary(kind) for name, kind in ALGORITHMS.items()},
        "Data sets (--dataset)": {name: _summary(kind) for name, kind in DATASETS.items()},
    }
    for title, rows in sections.items():
        width = max(map(len, rows))
        print(title, *(f"  {name:{width}}  {summary}" for name, summary in rows.items()), "", sep="\n")
    return 0


def _first_lines(folder: Path) -> dict[str, str]:
    files = presets(folder).items()
    return {name: path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ") for name, path in files}


def _summary(kind: type) -> str:
    return (inspect.getdoc(kind) or "").partition("\n")[0]


def _traits(norm: type[Norm]) -> str:
    traits = {
        "transductive": norm.transductive,
        "few-shot only": norm.needs_support,
        "domains only": norm.needs_domains,
    }
    return "".join(f" [{trait}]" for trait, holds in traits.items() if holds)
