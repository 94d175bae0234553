"""The opening of a report: its contents, with what beats the baseline in each table."""

from collections import defaultdict
from typing import NamedTuple

from mnorm.analysis.comparison import Summary, difference_margin
from mnorm.analysis.ranks import tied_with_best
from mnorm.reports.sheets import accuracies, differences, marked
from mnorm.reports.tables import Table

METHOD = (
    "Better or worse means by more than the 95% intervals over test items and over seeds, taken together. "
    "A row with one seed has only the first, so another seed may change its verdict."
)


class Contents(NamedTuple):
    """A table's title, and a sentence for each finding."""

    title: str
    findings: list[str]


def contents_of(table: Table, baseline: str | None) -> Contents:
    """Judges by the mean where a table has one for all rows, and otherwise column by column."""
    grid = accuracies(table)
    titles = table.columns_and_mean
    by_mean = table.has_mean and all(own[-1] for own in grid.values())
    findings = []
    for place in [len(titles) - 1] if by_mean else range(len(table.columns)):
        if column := {row: own for row in table.rows if (own := grid[row][place])}:
            if baseline in column and len(column) > 1:
                finding = _against(table, column, place, str(baseline))
            else:
                finding = _best(table, column)
            findings.append(f"{titles[place]}. {finding}")
    return Contents(table.title, findings)


def _against(table: Table, column: dict[str, Summary], place: int, baseline: str) -> str:
    verdicts = defaultdict(list)
    for row, own in column.items():
        if gain := differences(table, row, baseline)[place]:
            margin = difference_margin(gain, own, column[baseline])
            sign = 0 if abs(gain.mean) <= margin else 1 if gain.mean > 0 else -1
            verdicts[sign].append(f"{marked(table, row)} ({100 * gain.mean:+.1f})")
    words = {1: f"Better than {marked(table, baseline)}", 0: "No clear difference", -1: "Worse"}
    verdicts[1] = verdicts[1] or ["none"]
    return " ".join(f"{word}: {'; '.join(verdicts[sign])}." for sign, word in words.items() if verdicts[sign])


def _best(table: Table, column: dict[str, Summary]) -> str:
    rows = list(column)
    figures = {number: (own.mean, own.margin) for number, own in enumerate(column.values())}
    tied = sorted(tied_with_best(figures), key=lambda number: -figures[number][0])
    first, *others = (f"{marked(table, rows[number])} ({figures[number][0]:.1%})" for number in tied)
    return f"{'Best' if len(rows) > 1 else 'Only'}: {first}." + f" Tied with it: {'; '.join(others)}." * bool(others)
