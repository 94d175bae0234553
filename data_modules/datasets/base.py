"""The interface between a data set and the settings that use it."""

from pathlib import Path

from data_modules.datasets.splits import (
    ClassSplit,
    ImageSplit,
    SourceSplit,
    in_domain_split,
    seeded_class_split,
    seeded_source_split,
)
from data_modules.errors import DataError
from data_modules.storage.decoding import Preprocessing
from data_modules.storage.index import ImageIndex
from data_modules.storage.stored_index import StoredIndex


class DataSet:
    """Finds a data set's images and splits them. A subclass supplies `scan`, and its official split if it has one.

    Attributes:
        title: The data set's name in messages.
        tests_on_imagenet: Whether the test classes are ImageNet classes, which pretrained weights have usually seen.
        downloadable: What `download` fetches, worded to follow "To download". Empty if it cannot.
        stored: What a started run made of the files. Only a user's own images need it: a benchmark's layout is fixed.
    """

    title = "The data set"
    tests_on_imagenet = False
    downloadable = ""
    stored: StoredIndex | None = None

    def scan(self, cache_dir: Path) -> ImageIndex:
        """Lists the images, or raises a `DataError` that says how to get them. Archives unpack into `cache_dir`."""
        raise NotImplementedError

    def download(self, cache_dir: Path, mirror: str | None) -> None:
        raise DataError(f"{self.title} cannot be downloaded. Set --data.root to your own copy.")

    def preprocessing(self, image_size: int) -> Preprocessing:
        return Preprocessing(image_size)

    def fit_pixels(
        self, preprocessing: Preprocessing, index: ImageIndex, cache_dir: Path, trained: bool = False
    ) -> Preprocessing:
        """Adds the channels and the scale that scientific images need. The benchmarks have none of those."""
        return preprocessing

    def split_classes(self, index: ImageIndex, seed: int) -> ClassSplit:
        """The few-shot split. By default, 50/25/25% of the classes, drawn with `seed`."""
        count = len(index.class_names)
        return seeded_class_split(index, seed, train=count // 2, val=(count + 1) // 4)

    def split_sources(self, index: ImageIndex, sources: list[int], seed: int, cache_dir: Path) -> SourceSplit:
        """The domain generalization split. By default, 10% of each source domain is drawn for validation."""
        return seeded_source_split(index, sources, seed)

    def split_within(self, index: ImageIndex, sources: list[int], seed: int) -> ImageSplit:
        """The split when no domain is held out. By default, validation and test images are drawn from each class."""
        return in_domain_split(index, sources, seed)

    def more_classes_advice(self, index: ImageIndex) -> str:
        """The fix for a few-shot split that has fewer than two classes."""
        return "Add classes. With a random split, 5-way episodes need 20 classes in all, and --data.ways 2 needs 7."

    def no_domains_message(self) -> str:
        """The error message for a setting that needs domains, when the images have fewer than two."""
        return f"{self.title} has fewer than two domains, so none can be held out. Use it for few-shot learning."
