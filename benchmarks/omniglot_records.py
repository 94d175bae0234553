"""Writes the real Omniglot as Meta-Dataset records, so that the reader can be tried without the official conversion."""

import argparse
import io
import json
import shutil
from collections import defaultdict
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

from PIL import Image, ImageOps
from tfrecord import TFRecordWriter


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.omniglot_records", description=__doc__)
    parser.add_argument("spec", type=Path, help="Meta-Dataset's omniglot_dataset_spec.json.")
    parser.add_argument("output", type=Path, help="The folder to give as --data.root.")
    parser.add_argument("archives", type=Path, nargs="+", help="Omniglot's two zip files of images.")
    options = parser.parse_args()

    drawings = _drawings_by_class(options.archives)
    names = json.loads(options.spec.read_bytes())["class_names"]
    if missing := [name for name in names.values() if name not in drawings]:
        parser.error(f"The archives lack {missing[0]}. Give both the background and the evaluation images.")
    folder = options.output / "omniglot"
    folder.mkdir(parents=True, exist_ok=True)
    for label, name in names.items():
        writer = TFRecordWriter(str(folder / f"{label}.tfrecords"))
        for drawing in drawings[name]:
            writer.write({"image": (_inverted_jpeg(drawing), "byte"), "label": (int(label), "int")})
        writer.close()
    shutil.copyfile(options.spec, folder / "dataset_spec.json")


def _drawings_by_class(archives: list[Path]) -> dict[str, list[bytes]]:
    """By the spec's class names, such as Angelic-character01."""
    drawings = defaultdict(list)
    for path in archives:
        with ZipFile(path) as archive:
            for name in sorted(name for name in archive.namelist() if name.endswith(".png")):
                drawings["-".join(PurePosixPath(name).parts[-3:-1])].append(archive.read(name))
    return drawings


def _inverted_jpeg(drawing: bytes) -> bytes:
    ImageOps.invert(Image.open(io.BytesIO(drawing)).convert("RGB")).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


if __name__ == "__main__":
    main()
