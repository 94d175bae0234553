"""For fixed classes: each class's accuracy, the confusion matrix and the sheet of errors, from predictions.csv."""

import csv
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mnorm.errors import ConfigError
from mnorm.reports.plotting import Figure, Picture
from mnorm.reports.records import Record
from mnorm.reports.sheets import MISSING, Entry, Sheet, marked
from mnorm.reports.tables import Table
from mnorm.runs.folder import RunFolder
from mnorm.runs.pictures import confusion_picture


class ByClass(NamedTuple):
    """One column of a table, class by class."""

    sheet: Sheet
    figures: list[Figure]


def by_class(table: Table) -> Iterator[ByClass]:
    for column in table.columns:
        cells = {
            marked(table, row): runs
            for row, cell in table.in_column(column).items()
            if (runs := [run for run in table.runs(cell) if RunFolder(run.folder).predictions.is_file()])
        }
        if cells:
            pairs = {name: np.concatenate([_predictions(run) for run in runs]) for name, runs in cells.items()}
            figures = [_pictures(name, pairs[name], runs[0]) for name, runs in cells.items()]
            yield ByClass(_sheet(f"{column}: accuracy by class, and mistakes", pairs), figures)


def _predictions(record: Record) -> np.ndarray:
    """(images, 2): the names of each image's class and of its predicted one."""
    path = RunFolder(record.folder).predictions
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = {int(row["id"]): (row["label"], row["prediction"]) for row in csv.DictReader(file)}
        return np.array([rows[number] for number in record.ids], dtype=str)
    except (KeyError, ValueError, TypeError, csv.Error) as error:
        raise ConfigError(f"{path} is not as the run wrote it. Restore it, or delete it.") from error


def _sheet(title: str, pairs: dict[str, np.ndarray]) -> Sheet:
    rows = []
    for name in np.unique(np.concatenate([own[:, 0] for own in pairs.values()])):
        guesses = [own[own[:, 0] == name, 1] for own in pairs.values()]
        texts = [f"{100 * (own == name).mean():.1f}" if len(own) else MISSING for own in guesses]
        rows.append([*map(Entry, [str(name), *texts])])
    return Sheet(title, ["Class", *pairs], rows, ["Accuracy in %, over all seeds."])


def _pictures(name: str, pairs: np.ndarray, first: Record) -> Figure:
    classes, numbers = np.unique(pairs, return_inverse=True)
    confusion_picture(numbers.reshape(-1, 2).tolist(), classes.tolist()).save(png := io.BytesIO(), "PNG")
    caption, pictures = f"{name}: the confusion matrix over all seeds", [Picture("png", png.getvalue(), "confusion")]
    if (sheet := RunFolder(first.folder).mistakes).is_file():
        caption += f", and the most confident errors of seed {first.seed}"
        pictures.append(Picture("jpeg", sheet.read_bytes(), "errors"))
    return Figure(f"{caption}.", pictures, {})
