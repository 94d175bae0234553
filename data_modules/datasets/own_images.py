"""The user's own images: folders, an archive, a table, a data set on the Hub, or a torch Dataset."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from data_modules.datasets.base import DataSet
from data_modules.datasets.splits import (
    ClassSplit,
    ImageSplit,
    SourceSplit,
    in_domain_split,
    marked_class_split,
    seeded_source_split,
)
from data_modules.errors import DataError
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.index import ImageIndex
from data_modules.storage.pixel_scale import fit_pixels
from data_modules.storage.reading import Needs, ReadingOptions, read_images
from data_modules.storage.torch_datasets import check_map_style, name_of

FEW_CLASSES = (
    "To recognize only these classes, train an ordinary classifier with --config folder_classes.yaml, or label images "
    "without training: mnorm predict --support FOLDER."
)
NO_DOMAINS = (
    "{} has classes, and no domains to hold out. {}, with two domains or more. Or use folder_classes.yaml or "
    "folder_fewshot.yaml."
)


class OwnImages(DataSet):
    """Whatever `read_images` reads.

    Args:
        value_range: The pixel values that become black and white, in images deeper than 8 bits, such as [0, 4095].
            By default they are found from the images.
    """

    def __init__(self, source: Any, needs: Needs, options: ReadingOptions, value_range: list[float] | None) -> None:
        if value_range is not None and not (len(value_range) == 2 and value_range[0] < value_range[1]):
            raise DataError(f"data.value_range is {value_range}. Give a low and a higher value, such as [0, 4095].")
        self.source, self.needs, self.options, self.value_range = source, needs, options, value_range

    def scan(self, cache_dir: Path) -> ImageIndex:
        return read_images(self.source, cache_dir, self.options, self.needs, self.stored)

    def fit_pixels(
        self, preprocessing: Preprocessing, index: ImageIndex, cache_dir: Path, trained: bool = False
    ) -> Preprocessing:
        if self.value_range is not None:
            preprocessing = replace(preprocessing, bit_depth=None, value_range=[[*map(float, self.value_range)]])
        return preprocessing if self.options.literal else fit_pixels(preprocessing, index, cache_dir, trained)

    def more_classes_advice(self, index: ImageIndex) -> str:
        advice = super().more_classes_advice(index)
        if set(index.splits) == {"train", "test"}:
            advice = "Add classes: with --data.ways 2, the test folder needs 2, and the train folder 6."
        return f"{advice} {FEW_CLASSES}"


class FolderImages(OwnImages):
    """Files, which keep the splits that they are marked with.

    Args:
        root: The folder above the classes or domains, an archive of it, a table of paths and labels, or parquet files.
        split_folders: Whether train, val and test folders, or a table's split column, give the split. If not, they
            are pooled.
    """

    title = "Image folders"

    def __init__(
        self,
        root: str = "data",
        *,
        needs: Needs,
        split_folders: bool = True,
        options: ReadingOptions,
        value_range: list[float] | None = None,
        keep_apart: bool = True,
    ) -> None:
        super().__init__(root, needs, options, value_range)
        self.split_folders = split_folders
        self.keep_apart = keep_apart

    def _keeps_marks(self, are_complete: bool) -> bool:
        return self.split_folders and (self.keep_apart or are_complete)

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        marks = set(index.splits)
        if self._keeps_marks(len(marks) > 1) and marks not in ({""}, {"train"}):
            return marked_class_split(index, seed, self.source)
        return super().split_classes(index, seed)

    def split_sources(self, index: ImageIndex, sources: list[int], seed: int, cache_dir: Path) -> SourceSplit:
        are_complete = all({"train", "val"} <= _marks(index, [source]) for source in sources)
        return seeded_source_split(index, sources, seed, self._keeps_marks(are_complete))

    def split_within(self, index: ImageIndex, sources: list[int], seed: int) -> ImageSplit:
        return in_domain_split(index, sources, seed, self._keeps_marks(bool(_marks(index, sources) & {"train", ""})))

    def no_domains_message(self) -> str:
        return NO_DOMAINS.format(self.source, "Arrange it as <domain>/<class>/<image>, or give a table a domain column")


class TorchImages(OwnImages):
    """A torch Dataset, which is split by seed.

    Args:
        dataset: A map-style Dataset of (image, label) or (image, label, domain), without random transforms.
        literal: Look for no scale: read images deeper than 8 bits on the scale of their type.
    """

    def __init__(
        self, dataset: Dataset[Any], *, needs: Needs, literal: bool = False, value_range: list[float] | None = None
    ) -> None:
        check_map_style(dataset)
        super().__init__(dataset, needs, ReadingOptions(literal=literal), value_range)
        self.title = name_of(dataset)

    def no_domains_message(self) -> str:
        return NO_DOMAINS.format(self.title, "Return (image, label, domain) from __getitem__")


def _marks(index: ImageIndex, domains: list[int]) -> set[str]:
    return {mark for mark, domain in zip(index.splits, index.domains.tolist(), strict=True) if domain in domains}
