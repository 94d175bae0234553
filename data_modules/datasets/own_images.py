"""The user's own images: folders, an archive, a table, a data set on the Hub, or a torch Dataset."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from data_modules.datasets.base import DataSet
from data_modules.errors import DataError
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.index import ImageIndex
from data_modules.storage.levels import fit_pixels
from data_modules.storage.reading import Needs, ReadingOptions, read_images
from data_modules.storage.torch_datasets import check_map_style, name_of

FEW_CLASSES = (
    "For these very classes, train an ordinary classifier with --config folder_classes.yaml, or label images "
    "without training: mnorm predict --support FOLDER."
)


class OwnImages(DataSet):
    """Whatever `read_images` reads.

    Args:
        value_range: The pixel values that become black and white, in images deeper than 8 bits, such as [0, 4095].
            By default they are found from the images.
    """

    title = "Image folders"

    def __init__(
        self, source: Any, needs: Needs, options: ReadingOptions | None = None, value_range: list[float] | None = None
    ) -> None:
        if value_range is not None and not (len(value_range) == 2 and value_range[0] < value_range[1]):
            raise DataError(f"data.value_range is {value_range}. Give a low and a higher value, such as [0, 4095].")
        self.source, self.needs, self.value_range = source, needs, value_range
        self.options = options or ReadingOptions()
        self.is_files = isinstance(source, str | os.PathLike)
        if not self.is_files:
            check_map_style(source)
            self.title = name_of(source)

    def scan(self, cache_dir: Path) -> ImageIndex:
        return read_images(self.source, cache_dir, self.options, self.needs)

    def fit_pixels(
        self, preprocessing: Preprocessing, index: ImageIndex, cache_dir: Path, trained: bool = False
    ) -> Preprocessing:
        if self.value_range is not None:
            preprocessing = replace(preprocessing, bit_depth=None, value_range=[[*map(float, self.value_range)]])
        return preprocessing if self.options.literal else fit_pixels(preprocessing, index, cache_dir, trained)

    def more_classes_advice(self, index: ImageIndex) -> str:
        advice = super().more_classes_advice(index)
        if set(index.splits) == {"train", "test"}:
            advice = "Add classes: the test folder needs 2, and the train folder 6, of which a third validate."
        return f"{advice} {FEW_CLASSES}"

    def no_domains_message(self) -> str:
        fix = "Arrange it as <domain>/<class>/<image>, or give a table with a domain column,"
        if not self.is_files:
            fix = "Return (image, label, domain) from __getitem__,"
        return (
            f"{self.source if self.is_files else self.title} has classes, and no domains to hold out. {fix} with two "
            "domains or more. Or use folder_classes.yaml or folder_fewshot.yaml."
        )
