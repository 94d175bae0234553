"""Reads any map-style torch Dataset into an index."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset
from tqdm import tqdm

from data_modules.errors import DataError
from data_modules.seeding import digest, preserved_generators
from data_modules.storage.decoding import Picture, exif_orientation, values_of
from data_modules.storage.files import normalize_name
from data_modules.storage.index import ImageIndex

CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
DEEP = (np.uint16, np.int16)
ROUNDING = 1e-3  # float pixels may exceed 0..1 by this much, which is less than half of an 8-bit level
REREADS = 32  # a transform that acts half of the time passes all of them with probability 2^-32


class ItemSummary(NamedTuple):
    """What is kept in memory of one item."""

    content: str  # a hash of the image
    label: int | str
    domain: int | str | None
    is_scientific: bool


class DatasetReader:
    """Reads every item once to hash it, and a second time if the image cache does not have these contents yet.

    After that, batches come from the cache, so loader workers never see the Dataset.
    """

    def __init__(self, dataset: Dataset[Any]) -> None:
        check_map_style(dataset)
        self.dataset: Any = dataset
        self.title = name_of(dataset)
        self._records: dict[str, ItemSummary] = {}
        self._failures: dict[str, str] = {}  # why an item could not be read

    def index(self) -> ImageIndex:
        sources = [f"dataset[{number}]" for number in range(len(self.dataset))]
        with preserved_generators():
            self._read_all(sources)
            readable = list(self._records)
            for attempt in range(REREADS):
                self._reread(readable[attempt * len(readable) // REREADS])

        class_names = self._names({record.label for record in self._records.values()}, "label", "classes")
        domain_names = self._names({record.domain for record in self._records.values()}, "domain", "domains")
        labels = {value: number for number, value in enumerate(class_names)}
        domains = {value: number for number, value in enumerate(domain_names)}
        records = [self._records.get(source) for source in sources]

        # Numbered within a class and domain, so that one domain's seeded split does not depend on the other domains.
        names, counts = list(sources), Counter[str]()
        for number, record in enumerate(records):
            if record:
                folder = "/".join(filter(None, (domain_names[record.domain], class_names[record.label])))
                names[number] = f"{folder}/{counts[folder]}"
                counts[folder] += 1
        return ImageIndex(
            names=names,
            sources=sources,
            splits=[""] * len(sources),
            groups=[""] * len(sources),
            labels=np.array([labels[record.label] if record else -1 for record in records], dtype=np.int64),
            domains=np.array([domains[record.domain] if record else -1 for record in records], dtype=np.int64),
            class_names=list(class_names.values()),
            domain_names=list(domain_names.values()),
            stamp=digest(self._failures.get(source) or self._identify(source) for source in sources),
            open=self._open,
            identify=self._identify,
            domain_aliases={str(value): number for value, number in domains.items()},
            thread_safe=False,  # a Dataset may share one file handle or database connection among its items
            is_8_bit=not any(record.is_scientific for record in self._records.values()),
        )

    def _read(self, source: str) -> tuple[Picture, ItemSummary]:
        number = int(source.removeprefix("dataset[").removesuffix("]"))
        item, where = self.dataset[number], f"{self.title}[{number}]"
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            found = f"{len(item)} values" if isinstance(item, tuple | list) else _describe(item)
            raise DataError(f"{where} returned {found}. Return (image, label) or (image, label, domain).")
        image, label = as_picture(item[0], where), _int_or_str(item[1], "label", where)
        domain = _int_or_str(item[2], "domain", where) if len(item) == 3 else None
        return image, ItemSummary(_content_hash(image), label, domain, values_of(image) is not None)

    def _read_all(self, sources: list[str]) -> None:
        for source in tqdm(sources, desc="Reading the Dataset", unit=" images", leave=False, delay=1):
            try:
                _, self._records[source] = self._read(source)
            except (DataError, MemoryError):
                raise
            except Exception as error:  # the image cache reports it, as it does a broken file
                self._failures[source] = f"{type(error).__name__}: {error}"
                if len(self._failures) == len(sources):
                    raise DataError(
                        f"No item of {self.title} can be read: {source} raised {self._failures[source]}. "
                        "Check its __getitem__ and its files."
                    ) from error

    def _reread(self, source: str) -> Picture:
        """An image that has been read before. It must not have changed, since it is cached under its first hash."""
        try:
            image, record = self._read(source)
        except (DataError, MemoryError):
            raise
        except Exception as error:
            raise DataError(
                f"{self.title} returned {source} once, and then raised {error!r}. Check its files, and try again."
            ) from error
        if record != self._records[source]:
            raise DataError(
                f"{self.title} returned two different items for {source}. Remove its random transforms: images are "
                "cached once, so give them as data.transform, which is applied to each training image."
            )
        return image

    def _open(self, source: str) -> Picture:
        if source in self._failures:
            raise ValueError(self._failures[source])
        with preserved_generators():
            return self._reread(source).copy()  # the cache closes what it opens, and the Dataset may keep its image

    def _identify(self, source: str) -> str:
        return self._records[source].content

    def _names(self, values: set[Any], what: str, attribute: str) -> dict[Any, str]:
        """The name of each label or domain that occurs, in the order in which they are numbered."""
        kinds = {type(value) for value in values}
        if type(None) in kinds:
            if len(values) > 1:
                raise DataError(f"Only some items of {self.title} have a domain. Return one for every item.")
            return {None: ""}
        if int not in kinds:
            return {value: value for value in sorted(values, key=lambda name: (normalize_name(name), name))}
        if len(kinds) > 1:
            raise DataError(f"The {what}s of {self.title} mix ints and strings. Use one of the two for every item.")
        names = _listed_names(_unwrap(self.dataset), attribute)
        if not names:
            return {value: str(value) for value in sorted(values)}
        if unnamed := [value for value in values if not 0 <= value < len(names)]:
            raise DataError(
                f"{self.title} has the {what} {min(unnamed)}, but its `{attribute}` has names only for 0 to "
                f"{len(names) - 1}. Correct `{attribute}` or the {what}s."
            )
        uses = Counter(names[value] for value in values)  # ImageNet, for one, has two classes called "crane"
        return {v: names[v] if uses[names[v]] == 1 else f"{names[v]} ({v})" for v in sorted(values)}


def check_map_style(dataset: Any) -> None:
    name = type(dataset).__name__
    if isinstance(dataset, type):
        raise DataError(f"The dataset is the class {dataset.__name__}. Pass an instance of it.")
    if isinstance(dataset, IterableDataset):
        raise DataError(
            f"{name} is an IterableDataset, but episodes and batches are drawn by index. "
            "Use a map-style Dataset, with __len__ and __getitem__."
        )
    if isinstance(dataset, str) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise DataError(f"The dataset is of type {name}. Pass a map-style Dataset, with __len__ and __getitem__.")
    if not len(dataset):
        raise DataError(f"{name} is empty. Check the path or filter that it was built with.")


def name_of(dataset: Any) -> str:
    return type(_unwrap(dataset)).__name__


def _unwrap(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _listed_names(dataset: Any, attribute: str) -> list[str]:
    """The names in `dataset.classes` or `dataset.domains`. Empty if the attribute holds anything else."""
    names = getattr(dataset, attribute, None)
    if isinstance(names, np.ndarray):
        names = names.tolist()
    if isinstance(names, str) or not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        return []
    is_one_per_item = len(set(names)) < len(names) == len(dataset)
    return [] if is_one_per_item else list(map(str, names))


def _content_hash(image: Picture) -> str:
    """A hash of everything in an image that preprocessing reads."""
    hasher = hashlib.sha256(image.tobytes())
    if isinstance(image, np.ndarray):
        hasher.update(repr((image.dtype.name, image.shape)).encode())
        return hasher.hexdigest()
    orientation = exif_orientation(image)
    palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
    hasher.update(repr((image.mode, image.size, palette, image.info.get("transparency"), orientation)).encode())
    return hasher.hexdigest()


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        kind = "a tensor" if isinstance(value, torch.Tensor) else "an array"
        return f"{kind} of shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"a value of type {type(value).__name__}"


def _int_or_str(value: Any, what: str, where: str) -> int | str:
    is_scalar = isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0
    scalar = value.item() if is_scalar else value
    if not isinstance(scalar, int | str):
        raise DataError(f"The {what} of {where} is {_describe(value)}. Return an int, a 0-d int tensor or a string.")
    return scalar if isinstance(scalar, str) else int(scalar)


def as_picture(value: Any, where: str) -> Picture:
    """A PIL image, a tensor of shape (C, H, W) or an array of shape (H, W, C). Messages say `where` it is from."""
    if isinstance(value, Image.Image) and value.mode != "F":
        value.load()  # a lazily opened file may turn out to be broken
        return value
    if isinstance(value, torch.Tensor):
        tensor = value.detach().cpu()
        pixels = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        pixels = pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels
    else:
        pixels = np.asarray(value) if isinstance(value, np.ndarray | Image.Image) else np.empty(0)
    # Any other number of channels must be the shortest axis, or it is likelier a side of the image.
    has_channels = pixels.ndim == 3 and (pixels.shape[2] in CHANNELS or 3 < min(pixels.shape[:2]) > pixels.shape[2])
    if not pixels.size or not (pixels.ndim == 2 or has_channels):
        raise DataError(
            f"The image of {where} is {_describe(value)}. It must be a PIL image, a tensor of shape (C, H, W) or "
            "(H, W), or a NumPy array of shape (H, W, C) or (H, W)."
        )
    if pixels.dtype.kind == "f":
        pixels = _to_uint8(pixels, where)
    elif pixels.dtype not in (np.uint8, *DEEP):
        raise DataError(
            f"The image of {where} has dtype {pixels.dtype}. It must be uint8, uint16, or floats from 0 to 1."
        )
    if pixels.dtype in DEEP or np.atleast_3d(pixels).shape[2] not in CHANNELS:
        return np.atleast_3d(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _to_uint8(pixels: np.ndarray, where: str) -> np.ndarray:
    low, high = float(pixels.min()), float(pixels.max())
    if not (low >= -ROUNDING and high <= 1 + ROUNDING):  # also true for NaN
        raise DataError(
            f"The image of {where} has float values from {low:.3g} to {high:.3g}, outside 0..1. Remove any Normalize "
            "transform, since the model standardizes its input itself. It must be uint8, or floats from 0 to 1."
        )
    return (pixels.astype(np.float32) * 255).round().astype(np.uint8)
