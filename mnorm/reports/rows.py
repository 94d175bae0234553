"""The tables as one flat list, with a row for each cell, for further analysis and the CSV file."""

from collections.abc import Sequence
from typing import NamedTuple

from mnorm.analysis.comparison import Summary
from mnorm.reports.published import published_for
from mnorm.reports.sheets import accuracy, difference, validation_accuracy
from mnorm.reports.tables import Table
from mnorm.spreadsheets import as_csv


class Row(NamedTuple):
    """One cell of a table. Figures are fractions of 1, and a `ci95` is half the width of a 95% interval."""

    table: str
    row: str
    column: str
    norm: str
    transductive: bool
    pretraining_saw_test_classes: bool
    n: int
    unit: str
    seeds: int
    accuracy: float | None = None
    ci95: float | None = None
    seed_ci95: float | None = None
    val_accuracy: float | None = None
    baseline: str | None = None
    difference: float | None = None
    difference_ci95: float | None = None
    difference_seed_ci95: float | None = None
    published: float | None = None
    published_ci95: float | None = None
    published_source: str | None = None


def rows_of(table: Table, baseline: str | None, with_scores: bool) -> list[Row]:
    """Without scores, a row has only its validation accuracy."""
    cells = [(row, column) for row in table.rows for column in table.columns if (row, column) in table.cells]
    rows = [_described(table, *cell) for cell in cells]
    return [_scored(row, table, baseline) for row in rows] if with_scores else rows


def rows_as_csv(rows: Sequence[Row]) -> str:
    return as_csv(Row._fields, [[round(v, 6) if isinstance(v, float) else v for v in row] for row in rows])


def _described(table: Table, row: str, column: str) -> Row:
    records = table.cells[row, column]
    first = records[0]
    validated = None if first.source else validation_accuracy(records)
    return Row(
        table.title,
        row,
        column,
        first.norm,
        transductive=any(record.result.transductive for record in table.runs(records)),
        pretraining_saw_test_classes=bool(first.protocol.pretraining_saw_test_classes),
        n=len(first.ids),
        unit=first.result.unit,
        seeds=len(records),
        val_accuracy=validated.mean if validated else None,
    )


def _scored(row: Row, table: Table, baseline: str | None) -> Row:
    mean, ci95, seed_ci95 = _figures(accuracy(table, row.row, row.column))
    row = row._replace(accuracy=mean, ci95=ci95, seed_ci95=seed_ci95)
    if baseline is not None:
        mean, ci95, seed_ci95 = _figures(difference(table, row.row, row.column, baseline))
        row = row._replace(baseline=baseline, difference=mean, difference_ci95=ci95, difference_seed_ci95=seed_ci95)
    if paper := published_for(table.cells[row.row, row.column][0]):
        ci95 = None if paper.ci95 is None else paper.ci95 / 100
        row = row._replace(published=paper.accuracy / 100, published_ci95=ci95, published_source=paper.source)
    return row


def _figures(summary: Summary | None) -> tuple[float | None, ...]:
    return (None, None, None) if summary is None else (summary.mean, summary.ci95, summary.seed_ci95)
