"""Writes settings.md from the classes' signatures and docstrings: python docs/write_settings.py"""

import inspect
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from statistics import mode
from typing import Any

import docstring_parser

from data_modules import DATASETS
from data_modules.limits import LIMITS as DATA_LIMITS
from mnorm.algorithms import ALGORITHMS
from mnorm.config.request import as_text
from mnorm.errors import LIMITS
from mnorm.norms import NORMS, option_names

PAGE = Path(__file__).with_name("settings.md")
GIVEN_BY_THE_RUN = ("self", "spec", "seed", "batch_norm")
INTRODUCTION = """# Settings

Every key of `model` and `data`, generated from the docstrings. Where a default or a meaning varies with the data set,
`mnorm fit --config FILE --help_all` has the one that applies. [A config](configs.md) also has `algorithm`, `dataset`,
`seed_everything` (0), `save_minutes` (10, the longest time between two saves), `by_norm` and `trainer`.
"""


def page() -> str:
    return "\n".join(
        [
            INTRODUCTION,
            *_sections("model", "algorithm", ALGORITHMS),
            *_norm_options(),
            *_sections("data", "data set", DATASETS),
            "## Limits\n\nThey turn a typing error or a damaged file into a message.\n",
            _table(["At most", ""], [[f"{most:,}", what] for what, most in (LIMITS | DATA_LIMITS).items()]),
        ]
    )


def _arguments(kind: type) -> dict[str, tuple[str, str]]:
    """The default and the help of each argument of a class. `**kwargs` stands for those of its parent."""
    helps = {p.arg_name: p.description for owner in reversed(kind.__mro__[:-1]) for p in _documented(owner)}
    defaults: dict[str, Any] = {}
    for owner in (owner for owner in kind.__mro__ if "__init__" in vars(owner)):
        parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        defaults = defaults | {
            p.name: p.default for p in parameters if p.name not in defaults and p.kind < p.VAR_KEYWORD
        }
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return {
        name: ("" if default is inspect.Parameter.empty else f"`{as_text(default)}`", " ".join(helps[name].split()))
        for name, default in defaults.items()
        if name not in GIVEN_BY_THE_RUN
    }


def _documented(owner: Any) -> list[Any]:
    return docstring_parser.google.parse(owner.__doc__ or "").params


def _rows_by_users(classes: Mapping[str, type]) -> dict[tuple[str, ...], list[list[str]]]:
    """Each key once, under the names of the classes that take it."""
    uses: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for name, kind in classes.items():
        for key, described in _arguments(kind).items():
            uses[key][name] = described
    rows = defaultdict(list)
    for key, by_name in uses.items():
        defaults, helps = zip(*by_name.values(), strict=True)
        rows[tuple(by_name)].append([f"`{key}`", defaults[0] if len(set(defaults)) == 1 else "varies", mode(helps)])
    return dict(sorted(rows.items(), key=lambda item: -len(item[0])))


def _sections(section: str, noun: str, classes: Mapping[str, type]) -> Iterator[str]:
    yield f"## `{section}`\n"
    for users, rows in _rows_by_users(classes).items():
        others = [name for name in classes if name not in users]
        but = f" but {_names(others)}" if others else ""
        yield f"For every {noun}{but}:\n" if len(others) < len(users) else f"For {_names(users)}:\n"
        yield _table(["Key", "Default", "Meaning"], rows)


def _norm_options() -> Iterator[str]:
    with_options = {name: kind for name, kind in NORMS.items() if option_names(kind)}
    rows = [[*row, _names(users)] for users, of_users in _rows_by_users(with_options).items() for row in of_users]
    yield "## `model.norm_options`\n"
    yield _table(["Option", "Default", "Meaning", "Norms"], rows)


def _names(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return re.sub(r"`.*?`|<", lambda found: "&lt;" if found[0] == "<" else found[0], table)  # but not in code


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
