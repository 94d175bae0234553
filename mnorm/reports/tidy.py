"""The tables as one CSV file, with a line for each cell, for further analysis."""

from collections.abc import Sequence

from mnorm.analysis.comparison import Summary
from mnorm.reports.published import published_for
from mnorm.reports.sheets import accuracy, difference, validation_accuracy
from mnorm.reports.tables import Table
from mnorm.spreadsheets import as_csv

HEADER = (
    *("table", "row", "column", "norm", "transductive", "pretraining_saw_test_classes", "n", "unit", "seeds"),
    *("accuracy", "ci95", "seed_ci95", "val_accuracy", "baseline", "difference", "difference_ci95"),
    *("difference_seed_ci95", "published", "published_ci95", "published_source"),
)


def as_tidy_csv(tables: Sequence[tuple[Table, str | None]]) -> str:
    """Each table comes with its baseline's row, if it has one. Figures are fractions of 1."""
    lines = [
        _line(table, row, column, baseline)
        for table, baseline in tables
        for row in table.rows
        for column in table.columns
        if (row, column) in table.cells
    ]
    return as_csv(
        HEADER, [[round(value, 6) if isinstance(value, float) else value for value in line] for line in lines]
    )


def _line(table: Table, row: str, column: str, baseline: str | None) -> list[object]:
    records = table.cells[row, column]
    first, published = records[0], published_for(records[0])
    validated = None if first.source else validation_accuracy(records)
    return [
        *(table.title, row, column, first.norm, any(record.results["transductive"] for record in records)),
        *(first.protocol["pretraining_saw_test_classes"], len(first.ids), first.results["unit"], len(records)),
        *_figures(accuracy(table, row, column)),
        validated and validated.mean,
        baseline,
        *_figures(difference(table, row, column, baseline) if baseline else None),
        *(
            [None] * 3
            if published is None
            else [*(p if p is None else p / 100 for p in published[:2]), published.source]
        ),
    ]


def _figures(summary: Summary | None) -> list[float | None]:
    return [None] * 3 if summary is None else [summary.mean, summary.ci95, summary.seed_ci95]
