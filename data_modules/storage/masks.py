"""Finds the segmentation masks among a user's images. They are no examples of their class."""

import os
import re

import numpy as np

from data_modules.storage.decoding import BrokenImage, open_picture, opened, pixel_limit
from data_modules.storage.files import normalize_name
from data_modules.storage.folders import WRAPPERS, Found
from data_modules.storage.options import SPLIT_NAMES

MASK = r"masks?|segs?|segmentations?|gt|ground[ _-]?truths?|labels?|annos?|annotations?"
MASK_FOLDER = re.compile(rf"(.+[ _-])?({MASK})")
MASK_IN_NAME = re.compile(rf"[ _.-]({MASK})([ _-]?\d+)?$|^({MASK})[ _-]")
IMAGE_IN_NAME = re.compile(r"[ _.-](image|img)$|^(image|img)[ _-]")
PAIRS_OPENED = 7
LEVELS = 32  # of each channel, within which colours count as one
MASK_COLOURS, THEIR_SHARE = 8, 0.9  # the rest are edges, which JPEG and resizing blur


def find_masks(images: list[Found]) -> set[str]:
    """The paths of the files that are named as the mask of another image, if they also look like masks."""
    originals: dict[tuple[str, ...], str] = {}
    candidates = {}
    for folders, entry in images:
        stem = os.path.splitext(entry.name)[0].casefold()
        kept_folders = [folder for folder in folders if not MASK_FOLDER.fullmatch(folder.casefold())]
        place = [folder for folder in kept_folders if normalize_name(folder) not in (*WRAPPERS, *SPLIT_NAMES)]
        subject = (*place, IMAGE_IN_NAME.sub("", MASK_IN_NAME.sub("", stem)))
        if len(kept_folders) < len(folders) or MASK_IN_NAME.search(stem):
            candidates[entry.path] = subject
        else:
            originals[subject] = entry.path

    pairs = [(mask, originals[subject]) for mask, subject in candidates.items() if subject in originals]
    sample = pairs[:: len(pairs) // PAIRS_OPENED + 1]
    confirmed = sum(_flat_share(mask) >= max(THEIR_SHARE, _flat_share(image)) for mask, image in sample)
    if 2 * confirmed <= len(sample):
        return set()
    masks = {mask for mask, _ in pairs}
    return masks | {path for path in candidates.keys() - masks if _flat_share(path) >= THEIR_SHARE}


def _flat_share(path: str) -> float:
    """The share of the pixels that have one of the image's few most common colours."""
    try:
        with pixel_limit(), opened(open_picture, path) as picture:
            pixels = np.atleast_3d(np.asarray(picture, np.float32))
    except BrokenImage:
        return 0
    step = max(pixels.shape) // 128 + 1
    pixels = np.nan_to_num(pixels[::step, ::step].reshape(-1, pixels.shape[-1]))
    levels = (LEVELS * pixels / max(pixels.max(), 1)).round()
    _, counts = np.unique(levels, axis=0, return_counts=True)
    return float(np.sort(counts)[-MASK_COLOURS:].sum() / counts.sum())
