"""Writes api.md from the docstrings: python docs/write_api.py"""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import docstring_parser

import data_modules
from mnorm.algorithms import ALGORITHMS

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# Python reference

This page is generated from the docstrings. [extending.md](extending.md) shows these parts in use.
"""
# Each object, with those of its methods that are public.
SECTIONS = {
    "Adapting and predicting": {
        "mnorm.adapt": [],
        "mnorm.Adapted": ["save_report", "save_to_label"],
        "mnorm.Classifier": ["predict", "export"],
    },
    "Runs": {
        "mnorm.fit": [],
        "mnorm.fit_each_target": [],
        "mnorm.evaluate": [],
        "mnorm.load_config": [],
        "mnorm.sweep": [],
        "mnorm.report": [],
        "mnorm.Result": [],
        "mnorm.Report": [],
        "mnorm.Config": [],
    },
    "Norms": {
        "mnorm.convert": [],
        "mnorm.NormalizedNetwork": ["support", "query", "domains", "layers", "refreshing_statistics"],
        "mnorm.norms.Norm": ["moments", "stored_moments", "track", "logs", "summary", "is_channelwise"],
        "mnorm.testing.check_norm": [],
    },
    "Errors": {f"mnorm.{name}": [] for name in ("ConfigError", "DataError", "RunError", "Stopped")},
}
BASES = {
    "mnorm.algorithms.EpisodicAlgorithm": ["adapt", "classify", "embed_support", "embed_queries"],
    "mnorm.algorithms.Algorithm": ["load_from_checkpoint"],
}
MADE_BY_THE_USER = ("Classifier",)  # the other classes here are returned, or subclassed


def page() -> str:
    parts = [INTRODUCTION]
    for title, objects in SECTIONS.items():
        parts += [f"## {title}\n", *_entries(objects)]
    parts += [
        "## LightningModules\n",
        "Import them from `mnorm.algorithms`. Each takes a data module's `spec`, and the "
        "[`model` keys](settings.md#model) as keywords.\n",
        _summaries([*ALGORITHMS.values()]),
        *_entries(BASES),
        "## DataModules\n",
        "Import them from `data_modules`. Each takes its [`data` keys](settings.md#data) as keywords.\n",
        _summaries([kind for kind in map(data_modules.__getattr__, data_modules.__all__) if _is_data_module(kind)]),
        "## Batches\n",
        *_entries({"data_modules.Episode": [], "data_modules.ImageBatch": []}),
    ]
    return "\n".join(parts)


def _is_data_module(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, data_modules.DataModule) and kind is not data_modules.DataModule


def _entries(objects: dict[str, list[str]]) -> Iterator[str]:
    for name, methods in objects.items():
        value = resolve_name(name)
        yield f"### `{name}`\n"
        is_called = not isinstance(value, type) or value.__name__ in MADE_BY_THE_USER or hasattr(value, "_fields")
        yield from _described(value, f"`{_call(name, value)}`\n" if is_called else "")
        for method in methods:
            yield from _described(getattr(value, method), f"**`.{_call(method, getattr(value, method))}`**\n")


def _call(name: str, value: Any) -> str:
    """Without the types, which the descriptions give in words."""
    parameters = inspect.signature(value).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def _described(value: Any, first_line: str) -> Iterator[str]:
    docstring = docstring_parser.google.parse(value.__doc__ or "")
    yield from filter(None, [first_line])
    yield from (f"{_escaped(text)}\n" for text in (docstring.short_description, docstring.long_description) if text)
    for kind, title in (("param", "Argument"), ("attribute", "Attribute")):
        if rows := [[f"`{p.arg_name}`", p.description or ""] for p in docstring.params if p.args[0] == kind]:
            yield _table([title, "Meaning"], rows)
    if docstring.returns:
        yield f"Returns: {docstring.returns.description}\n"


def _summaries(classes: list[type]) -> str:
    rows = [
        [f"`{kind.__name__}`", docstring_parser.google.parse(kind.__doc__ or "").short_description] for kind in classes
    ]
    return _table(["Class", "What it is"], rows)


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [header, ["---"] * len(header), *([" ".join(cell.split()) for cell in row] for row in rows)]
    return _escaped("".join(f"| {' | '.join(line)} |\n" for line in lines))


def _escaped(text: str) -> str:
    return re.sub(r"`.*?`|<", lambda found: "&lt;" if found[0] == "<" else found[0], text)  # but not in code


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
