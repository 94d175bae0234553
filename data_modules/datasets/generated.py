"""A synthetic data set that needs no download: glyphs in four visual domains."""

from pathlib import Path

from data_modules.datasets import drawing
from data_modules.datasets.base import DataSet
from data_modules.datasets.splits import ClassSplit, seeded_class_split
from data_modules.errors import DataError, check_at_least
from data_modules.storage.index import ImageFile, ImageIndex

MAX_IMAGES = 1_000_000  # in each domain


class GeneratedDataSet(DataSet):
    """Glyphs in the domains chalk, ink, neon and paint. The few-shot split is 60/20/20% of the classes."""

    title = "Generated glyphs (synthetic)"

    def __init__(self, classes: int, images_per_class: int) -> None:
        check_at_least(2, classes=classes, images_per_class=images_per_class)
        if classes * images_per_class > MAX_IMAGES:
            raise DataError(f"data.classes × data.images_per_class must be at most {MAX_IMAGES:,}. Lower one of them.")
        self.class_count = classes
        self.images_per_class = images_per_class

    def scan(self, cache_dir: Path) -> ImageIndex:
        files = []
        for style in drawing.STYLES:
            for class_name in (f"glyph{label:03}" for label in range(self.class_count)):
                for name in (f"{style}/{class_name}/{number:03}" for number in range(self.images_per_class)):
                    files.append(ImageFile(style, class_name, name, source=name, stamp=drawing.VERSION))
        return ImageIndex.of(files, open=drawing.draw, identify=drawing.identify)

    def more_classes_advice(self, index: ImageIndex) -> str:
        return "Set --data.classes 10 or more."

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        return seeded_class_split(index, seed, train=self.class_count * 3 // 5, val=self.class_count // 5)
