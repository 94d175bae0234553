"""The CSV file that `mnorm predict` writes."""

from collections.abc import Sequence
from pathlib import Path

from mnorm.errors import ConfigError
from mnorm.inference.classifier import Labelled
from mnorm.spreadsheets import FORMULA_STARTS, as_csv
from mnorm.writing import atomic_write


def check_predictions_path(path: Path) -> None:
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise ConfigError(f"--output {path} must be a file that ends in .csv.")
    header = ",".join(Labelled._fields).encode()
    if path.is_file() and (old := path.read_bytes()) and old.splitlines()[0] != header:
        raise ConfigError(f"{path} holds something other than predictions. Choose another --output, or delete it.")


def write_predictions(path: Path, rows: Sequence[Labelled]) -> None:
    if not rows:
        raise ConfigError("None of the images could be read. Give others.")
    table = as_csv(Labelled._fields, [(_path_text(row.path), row.label, round(row.probability, 6)) for row in rows])
    atomic_write(path, table.encode(errors="surrogateescape"))


def _path_text(path: Path) -> str:
    """Prefixes ./ so that a spreadsheet does not read the path as a formula."""
    return f"./{path}" if str(path).lstrip(" ").startswith(FORMULA_STARTS) else str(path)
