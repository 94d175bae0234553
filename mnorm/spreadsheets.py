"""CSV in which users' names stay text."""

import csv
import io
from collections.abc import Iterable, Sequence

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers are left alone."""
    text = io.StringIO()
    csv.writer(text).writerows([header, *([_as_text(value) for value in row] for row in rows)])
    return text.getvalue()


def path_text(path: object) -> str:
    """Prefixes ./ so that a spreadsheet does not read the path as a formula."""
    return f"./{path}" if str(path).lstrip(" ").startswith(FORMULA_STARTS) else str(path)


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS) else value
