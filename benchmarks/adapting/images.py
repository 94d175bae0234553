"""The images of the benchmark: real sites, and ImageNet's under made corruptions. All are (N, 3, S, S) uint8."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional

IMAGENET = "imagenet"  # a folder with one image of each class, in label order when sorted
IMAGENET_SOURCE_IMAGES = 500  # these stay clean, and the others are corrupted


class Images(NamedTuple):
    """Labelled images, in an order that is random but always the same."""

    pixels: Tensor
    labels: Tensor

    def take(self, which: Tensor | slice) -> "Images":
        return Images(self.pixels[which], self.labels[which])


def class_names(folder: Path) -> list[str]:
    return sorted({path.parent.name for path in folder.rglob("*.*")})


@cache
def site_folder(folder: Path, source_folder: Path, size: int) -> Images:
    """The <class>/<image> files below `folder`, labelled by the classes of the source."""
    classes = class_names(source_folder)
    paths = sorted(folder.rglob("*.*"))
    pixels = [_read(path, [size, size]) for path in paths]
    labels = [classes.index(path.parent.name) for path in paths]
    return _shuffled(Images(torch.stack(pixels), torch.tensor(labels)))


@cache
def imagenet(folder: Path, size: int, corruption: str | None) -> Images:
    """Without a corruption, the source's half of the images. With one, the other half."""
    images = _imagenet_sample(folder, size)
    if corruption is None:
        return images.take(slice(IMAGENET_SOURCE_IMAGES))
    images = images.take(slice(IMAGENET_SOURCE_IMAGES, None))
    corrupted = CORRUPTIONS[corruption](images.pixels / 255)
    return Images(_as_bytes(corrupted), images.labels)


@cache
def _imagenet_sample(folder: Path, size: int) -> Images:
    paths = sorted(folder.glob("n*.JPEG"))
    pixels = [functional.center_crop(_read(path, [size * 8 // 7]), [size]) for path in paths]
    return _shuffled(Images(torch.stack(pixels), torch.arange(len(paths))))


def _read(path: Path, size: list[int]) -> Tensor:
    with Image.open(path) as image:
        resized = functional.resize(image.convert("RGB"), size, functional.InterpolationMode.BICUBIC)
    return functional.pil_to_tensor(resized)


def _shuffled(images: Images) -> Images:
    return images.take(torch.randperm(len(images.labels), generator=torch.Generator().manual_seed(0)))


def _as_bytes(values: Tensor) -> Tensor:
    return (255 * values.clamp(0, 1)).round().to(torch.uint8)


def _noise(values: Tensor) -> Tensor:
    return values + 0.15 * torch.randn(values.shape, generator=torch.Generator().manual_seed(0))


def _blur(values: Tensor) -> Tensor:
    return functional.gaussian_blur(values, [15, 15], [values.shape[-1] / 75] * 2)


def _low_contrast(values: Tensor) -> Tensor:
    return torch.lerp(values.mean((2, 3), keepdim=True), values, 0.1)


def _jpeg(values: Tensor) -> Tensor:
    return functional.jpeg(_as_bytes(values), 8) / 255


def _pixelate(values: Tensor) -> Tensor:
    size = values.shape[-1]
    small = torch.nn.functional.interpolate(values, size // 4, mode="area")
    return torch.nn.functional.interpolate(small, size, mode="nearest")


def _dim_and_yellow(values: Tensor) -> Tensor:
    return values**1.5 * torch.tensor([0.35, 0.28, 0.1]).view(3, 1, 1)


# Each takes and returns (N, 3, S, S) values from 0 to 1. They are like ImageNet-C's, but are not the same.
CORRUPTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "noise": _noise,
    "blur": _blur,
    "low_contrast": _low_contrast,
    "jpeg": _jpeg,
    "pixelate": _pixelate,
    "dim_and_yellow": _dim_and_yellow,
}
