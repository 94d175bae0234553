"""The opening of a report: its contents, with what beats the baseline in each table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mnorm.analysis.ranks import tied_with_best
from mnorm.reports.sheets import accuracies, differences, marked
from mnorm.reports.tables import Table

METHOD = "Better or worse means by more than the 95% intervals over test items and over seeds, taken together."


class Contents(NamedTuple):
    """A table's title, and a sentence for each finding."""

    title: str
    findings: list[str]


def contents_of(table: Table, baseline: str | None) -> Contents:
    """Judges by the mean where a table has one for all rows, and otherwise column by column."""
    grid = accuracies(table)
    titles = [*table.columns, *["Mean"] * table.has_mean]
    by_mean = table.has_mean and all(own[-1] for own in grid.values())
    findings = []
    for place in [len(titles) - 1] if by_mean else range(len(table.columns)):
        if rows := [row for row in table.rows if grid[row][place]]:
            if baseline in rows and len(rows) > 1:
                finding = _against(table, rows, place, str(baseline))
            else:
                finding = _best(table, rows, place)
            findings.append(f"{titles[place]}. {finding}")
    return Contents(table.title, findings)


def _against(table: Table, rows: Sequence[str], place: int, baseline: str) -> str:
    verdicts = defaultdict(list)
    for row in rows:
        if gain := differences(table, row, baseline)[place]:
            sign = 0 if abs(gain.mean) <= gain.margin else 1 if gain.mean > 0 else -1
            verdicts[sign].append(f"{marked(table, row)} ({100 * gain.mean:+.1f})")
    words = {1: f"Better than {marked(table, baseline)}", 0: "No clear difference", -1: "Worse"}
    verdicts[1] = verdicts[1] or ["none"]
    return " ".join(f"{word}: {'; '.join(verdicts[sign])}." for sign, word in words.items() if verdicts[sign])


def _best(table: Table, rows: Sequence[str], place: int) -> str:
    grid = accuracies(table)
    figures = {n: (own.mean, own.margin) for n, row in enumerate(rows) if (own := grid[row][place])}
    tied = sorted(tied_with_best(figures), key=lambda number: -figures[number][0])
    first, *others = (f"{marked(table, rows[number])} ({figures[number][0]:.1%})" for number in tied)
    return f"{'Best' if len(rows) > 1 else 'Only'}: {first}." + f" Tied with it: {'; '.join(others)}." * bool(others)
