"""`mnorm predict` and `mnorm export`: put a checkpoint to use."""

import argparse
import sys
import warnings
from pathlib import Path

from data_modules.errors import truncated_list
from mnorm.cli.parsing import StrictParser, user_path
from mnorm.errors import ConfigError
from mnorm.inference.classifier import Classifier, Labelled
from mnorm.inference.exporting import check_export_path
from mnorm.runs.folder import atomic_write
from mnorm.spreadsheets import FORMULA_STARTS, as_csv


def predict(args: list[str]) -> int:
    parser = _parser("predict", "Classifies images, with the checkpoint's own preprocessing.")
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--output", type=user_path, required=True, help="A .csv file: path, label, probability.")
    parser.add_argument("--batch_size", type=int, default=64, help="Images in memory at a time.")
    parser.add_argument("--device", default="cpu", help="Such as cpu or cuda.")
    parser.add_argument("--skip_broken", action="store_true", help="Leave out images that cannot be read.")
    options = parser.parse_intermixed_args(args)
    _refuse_to_overwrite(options.output)

    classifier = Classifier(options.ckpt_path, options.support, options.device)
    with warnings.catch_warnings(record=True, action="always") as notes:
        rows = classifier.predict(*options.images, batch_size=options.batch_size, skip_broken=options.skip_broken)
    for note in notes or ():
        print(f"Note: {note.message}", file=sys.stderr)
    if not rows:
        raise ConfigError("None of the images could be read. Give others.")
    table = as_csv(Labelled._fields, [(_spelled(row.path), row.label, round(row.probability, 6)) for row in rows])
    atomic_write(options.output, table.encode(errors="surrogateescape"))
    print(
        f"Classified {len(rows):,} image(s) as {truncated_list(classifier.classes)}. The table is in {options.output}."
    )
    return 0


def export(args: list[str]) -> int:
    parser = _parser("export", "Writes a classifier that runs without mnorm.")
    parser.add_argument("--output", type=user_path, required=True, help="A .onnx file, or .pt2 for torch.export.")
    options = parser.parse_args(args)
    check_export_path(options.output)
    classifier = Classifier(options.ckpt_path, options.support)
    classifier.export(options.output)
    print(
        f"Wrote {options.output}, for the classes {truncated_list(classifier.classes)}. Its outputs match the checkpoint's."
    )
    return 0


def _parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = StrictParser(prog=f"mnorm {command}", description=description, allow_abbrev=False)
    parser.add_argument("--ckpt_path", required=True, help="Such as <run>/checkpoints/best.ckpt.")
    parser.add_argument("--support", help="For a few-shot checkpoint: a folder with a folder of images per class.")
    return parser


def _refuse_to_overwrite(output: Path) -> None:
    if output.suffix.lower() != ".csv" or output.is_dir():
        raise ConfigError(f"--output {output} must be a file that ends in .csv.")
    header = ",".join(Labelled._fields).encode()
    if output.is_file() and (old := output.read_bytes()) and old.splitlines()[0] != header:
        raise ConfigError(f"{output} holds something other than predictions. Choose another --output, or delete it.")


def _spelled(path: Path) -> str:
    """Still a path that opens, where an apostrophe in front would not be."""
    return f"./{path}" if str(path).lstrip(" ").startswith(FORMULA_STARTS) else str(path)
