"""Checks the items of a torch Dataset, and converts their images to pictures."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from data_modules.errors import DataError
from data_modules.storage.decoding import Picture, exif_orientation

CHANNELS = (1, 3, 4)  # grey, RGB, RGBA
DEEP = (np.uint16, np.int16)
ROUNDING = 1e-3  # float pixels may exceed 0..1 by this much, which is less than half of an 8-bit level


class Item(NamedTuple):
    image: Picture
    label: int | str
    domain: int | str | None


def parse_item(item: Any, where: str) -> Item:
    """Raises a `DataError`, which calls the item `where`, unless it is (image, label) or (image, label, domain)."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        found = f"{len(item)} values" if isinstance(item, tuple | list) else _describe(item)
        raise DataError(f"{where} returned {found}. Return (image, label) or (image, label, domain) from __getitem__.")
    domain = _int_or_str(item[2], "domain", where) if len(item) == 3 else None
    return Item(_to_image(item[0], where), _int_or_str(item[1], "label", where), domain)


def content_hash(image: Picture) -> str:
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


def _to_image(value: Any, where: str) -> Picture:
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
            f"The image of {where} is {_describe(value)}. Return a PIL image, a tensor of shape (C, H, W) or (H, W), "
            "or a NumPy array of shape (H, W, C) or (H, W)."
        )
    if pixels.dtype.kind == "f":
        pixels = _to_uint8(pixels, where)
    elif pixels.dtype not in (np.uint8, *DEEP):
        raise DataError(f"The image of {where} has dtype {pixels.dtype}. Return uint8, uint16, or floats from 0 to 1.")
    if pixels.dtype in DEEP or np.atleast_3d(pixels).shape[2] not in CHANNELS:
        return np.atleast_3d(pixels)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _to_uint8(pixels: np.ndarray, where: str) -> np.ndarray:
    low, high = float(pixels.min()), float(pixels.max())
    if not (low >= -ROUNDING and high <= 1 + ROUNDING):  # also true for NaN
        raise DataError(
            f"The image of {where} has float values from {low:.3g} to {high:.3g}, outside 0..1. Remove any Normalize "
            "transform, since the model standardizes its input itself. Return uint8, or floats from 0 to 1."
        )
    return (pixels.astype(np.float32) * 255).round().astype(np.uint8)
