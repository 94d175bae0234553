"""The thirteen sources: ten of converted records, and three test sets that torchvision reads."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torchvision
from PIL import Image
from tqdm import tqdm

from data_modules.datasets.meta_dataset.records import RecordFile
from data_modules.datasets.meta_dataset.specs import SourceSpec, read_spec
from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.decoding import open_picture
from data_modules.storage.downloading import Download, fetch
from data_modules.storage.files import short_hash

TRAINING = ("ilsvrc_2012", "omniglot", "aircraft", "cu_birds", "dtd", "quickdraw", "fungi", "vgg_flower")
VALIDATION = (*TRAINING, "mscoco")
TORCHVISION = {
    "mnist": torchvision.datasets.MNIST,
    "cifar10": torchvision.datasets.CIFAR10,
    "cifar100": torchvision.datasets.CIFAR100,
}
TEST = (*TRAINING, "traffic_sign", "mscoco", *TORCHVISION)
_LEAVE_OUT = "Or leave it out of data.train_sources, data.val_sources and data.test_sources."


class Source:
    spec: SourceSpec

    def images(self, class_id: int, numbers: np.ndarray) -> Iterator[Image.Image]:
        raise NotImplementedError

    def content_hash(self, class_id: int) -> int:
        raise NotImplementedError

    def stamp(self) -> list[Any]:
        """Values that identify this copy of the source without reading every image."""
        return sorted(self.spec.sizes.items())

    def verify(self) -> None:
        """Checks the files, without decoding the images."""


class RecordSource(Source):
    """Converted records. The official reader ignores EXIF, and so does this."""

    def __init__(self, folder: Path, cache_dir: Path) -> None:
        if not (folder / "dataset_spec.json").is_file():
            raise DataNotFound(
                f"{folder / 'dataset_spec.json'} was not found. Convert {folder.name} with the scripts at "
                f"https://github.com/google-research/meta-dataset, and set --data.root to their output. {_LEAVE_OUT}"
            )
        self.spec = read_spec(folder / "dataset_spec.json")
        self.files = {
            class_id: RecordFile(folder / self.spec.file_pattern.replace("{}", str(class_id)), size, cache_dir)
            for class_id, size in sorted(self.spec.sizes.items())
        }
        if missing := [file.path.name for file in self.files.values() if not file.path.is_file()]:
            raise DataError(f"{folder} lacks {truncated_list(missing)}. Copy them, or convert this source again.")
        self._unverified = [file for file in self.files.values() if file.count]

    def images(self, class_id: int, numbers: np.ndarray) -> Iterator[Image.Image]:
        file = self.files[class_id]
        for encoded in file.read(numbers):
            try:
                image = open_picture(io.BytesIO(encoded))
                image.load()
            except (OSError, ValueError) as error:
                raise file.damaged(f"an image cannot be decoded ({error})") from error
            yield image

    def content_hash(self, class_id: int) -> int:
        return self.files[class_id].content_hash()

    def stamp(self) -> list[Any]:
        return [*super().stamp(), *(file.path.stat().st_size for file in self.files.values())]

    def verify(self) -> None:
        for file in tqdm(self._unverified, desc="Indexing records", unit=" files", leave=False, delay=1):
            file.offsets()
        self._unverified = []


class TorchvisionSource(Source):
    """An official test set, all of whose classes are test classes."""

    def __init__(self, name: str, root: Path) -> None:
        try:
            self.dataset = TORCHVISION[name](root, train=False)
        except RuntimeError as error:
            raise DataNotFound(
                f"{name} was not found at {root}, where torchvision would put it. {_LEAVE_OUT}"
            ) from error
        labels = np.asarray(self.dataset.targets)
        self.members = {int(label): np.flatnonzero(labels == label) for label in np.unique(labels)}
        names = {label: self.dataset.classes[label] for label in self.members}
        sizes = {label: len(members) for label, members in self.members.items()}
        self.spec = SourceSpec(names, sizes, {"train": [], "val": [], "test": [list(self.members)]})

    def images(self, class_id: int, numbers: np.ndarray) -> Iterator[Image.Image]:
        return (self.dataset[int(number)][0] for number in self.members[class_id][numbers])

    def content_hash(self, class_id: int) -> int:
        return short_hash(np.asarray(self.dataset.data)[self.members[class_id]].tobytes())


def download_test_set(name: str, root: Path, mirror: str | None) -> None:
    """torchvision's downloader has no timeout and cannot resume, so it is left only the unpacking."""
    official = TORCHVISION[name]
    try:
        official(root, train=False)
    except RuntimeError:
        if name == "mnist":
            files = [Download(f"{official.mirrors[0]}{file}", file, md5) for file, md5 in official.resources]
            fetch(files, root / "MNIST" / "raw", mirror)
        else:
            fetch([Download(official.url, official.filename, official.tgz_md5)], root, mirror)
        official(root, train=False, download=True)
