"""Builds the white blood cells of four labs, as <lab>/<class>/<image> at 112 px, from their public sources.

    git clone --depth 1 https://github.com/AuralinACC/Blood-Cell-Classification sources/Blood-Cell-Classification
    git clone --depth 1 https://github.com/apple2373/BCCD sources/BCCD
    git clone --depth 1 https://github.com/zxaoyou/segmentation_WBC sources/segmentation_WBC
    python white_cells.py sources labs

The images are from Acevedo et al. 2020 (Barcelona), from BCCD, and from Zheng et al. 2018, with Jiangxi Tecom Science
Corporation and the CellaVision blog, whose authors labelled some images themselves. Use them for research only.
"""

import argparse
import csv
import random
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

CLASSES = ("neutrophil", "lymphocyte", "monocyte", "eosinophil")  # Zheng's labels 1 to 4. Basophils are left out
CENTRE = {"barcelona": 200, "cellavision": 260}  # pixels to keep, so that a cell fills about as much in each lab


def cells(sources: Path) -> Iterator[tuple[str, str, Path]]:
    """The lab, class and file of each image."""
    rng = random.Random(0)
    for name in CLASSES:
        folder = sources / "Blood-Cell-Classification" / "PBC_dataset_normal_DIB" / name
        rng.shuffle(files := sorted(path for path in folder.iterdir() if not path.name.startswith(".")))
        yield from (("barcelona", name, path) for path in files[:500])
        yield from (("bccd", name, path) for path in (sources / "BCCD" / "BCCD_cropped" / name.title()).iterdir())
    for lab, part in {"jiangxi": "Dataset 1", "cellavision": "Dataset 2"}.items():
        with (sources / "segmentation_WBC" / f"Class Labels of {part}.csv").open(newline="") as file:
            for number, label in list(csv.reader(file))[1:]:
                if int(label) <= len(CLASSES):
                    yield lab, CLASSES[int(label) - 1], sources / "segmentation_WBC" / part / f"{int(number):03}.bmp"


def build(sources: Path, labs: Path) -> None:
    found = list(cells(sources))
    labs.mkdir(parents=True)  # a new folder, so that no file is replaced
    for lab, name, path in found:
        image = Image.open(path).convert("RGB")
        if side := CENTRE.get(lab):
            left, top = (image.width - side) // 2, (image.height - side) // 2
            image = image.crop((left, top, left + side, top + side))
        image = image.resize((112, 112), Image.Resampling.BICUBIC)
        (labs / lab / name).mkdir(parents=True, exist_ok=True)
        image.save(labs / lab / name / f"{path.stem}.jpg", quality=92)
    print(f"Wrote {len(found):,} images to {labs}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", type=Path, help="the folder of the three clones")
    parser.add_argument("labs", type=Path, help="a new folder for the images")
    try:
        build(**vars(parser.parse_args()))
    except OSError as error:
        parser.error(f"{error}. --help shows how to get the sources, and the folder for the images must be new.")
