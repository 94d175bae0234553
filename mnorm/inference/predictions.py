"""The CSV file that `mnorm predict` writes."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from mnorm.errors import ConfigError
from mnorm.inference.classifier import Labelled
from mnorm.spreadsheets import as_csv, path_text
from mnorm.writing import atomic_write

HEADER = re.compile(rb"path,label,probability(,label_\d+,probability_\d+)*")


def check_predictions_path(path: Path) -> None:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ConfigError(f"--output {path} must be a file that ends in .csv.")
    if path.is_file() and (old := path.read_bytes()) and not HEADER.fullmatch(old.splitlines()[0]):
        raise ConfigError(f"{path} holds something other than predictions. Choose another --output, or delete it.")


def write_predictions(path: Path, rows: Sequence[Labelled]) -> None:
    if not rows:
        raise ConfigError("None of the images could be read. Give others.")
    lines = [
        [path_text(image), *(value for row in own for value in (row.label, round(row.probability, 6)))]
        for image, own in groupby(rows, lambda row: row.path)
    ]
    runners_up = [f"{name}_{rank}" for rank in range(2, len(lines[0]) // 2 + 1) for name in Labelled._fields[1:]]
    atomic_write(path, as_csv([*Labelled._fields, *runners_up], lines).encode(errors="surrogateescape"))
