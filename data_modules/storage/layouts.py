"""Works out which of a user's folders are splits, domains and classes, and which only wrap the others."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from data_modules.errors import DataError, DataNotFound, truncated_list
from data_modules.storage.files import normalize_name
from data_modules.storage.index import FolderScan, ImageFile

WRAPPERS = ("images", "image", "imgs", "img", "kfold")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "crossval": "val",
    "test": "test",
    "testing": "test",
}
ALL_SPLITS = "full"  # in VLCS, a folder that repeats the images of the split folders beside it
Parts = tuple[str, ...]
Found = tuple[Parts, os.DirEntry[str]]


def scan_tree(
    root: Path, scan: FolderScan, domain: str | None = None, class_depth: int | None = None, advice: str = ""
) -> None:
    """Adds the `<class>/<image>` or `<domain>/<class>/<image>` under `root`. With `domain`, `root` is that domain.

    Split folders and wrapper folders may be at any level.

    Args:
        class_depth: 1 or 2, to take the folders at that level for the classes, with all that is below them.
        advice: Added to the error about images that are deeper than a class.
    """
    images = _without_repeats(list(scan.walk(root)), scan)
    if not images:
        raise DataNotFound(f"There are no images in {root}. Set --data.root to the folder above the class folders.")
    meaning = _interpret(root, {parts for parts, _ in images})
    levels = {parts: len(names[:class_depth]) for parts, (_, names) in meaning.items()}
    depths = Counter(levels[parts] for parts, _ in images)
    depth = class_depth or max((1,) if domain else (1, 2), key=depths.__getitem__)
    if odd := ["/".join((*parts, entry.name)) for parts, entry in images if levels[parts] != depth]:
        expected = "<class>/<image>" if domain else "<class>/<image>, or all as <domain>/<class>/<image>"
        raise DataError(
            f"In {root} these images do not fit the layout: {truncated_list(odd, 4)}. All images must be arranged as "
            f"{expected}, with two classes or more. Move them, or set --data.root to the folder above the classes "
            f"or domains. {advice if max(depths) > 1 and 0 not in depths else ''}".rstrip()
        )
    for parts, entry in images:
        split, names = meaning[parts]
        image_domain, class_name = domain or (names[0] if depth == 2 else ""), names[depth - 1]
        name = "/".join(filter(None, (image_domain, class_name, split, *names[depth:], entry.name)))
        scan.files.append(ImageFile.at(entry, image_domain, class_name, name, split))


def _without_repeats(images: list[Found], scan: FolderScan) -> list[Found]:
    """Leaves out the `full` folders that lie beside split folders."""
    children = _children({parts for parts, _ in images})
    repeats = {
        (*parent, name)
        for parent, below in children.items()
        for name in below
        if normalize_name(name) == ALL_SPLITS and len(_split_folders(parent, children)) > 1
    }
    if not repeats:
        return images
    kept = [(parts, entry) for parts, entry in images if not any(parts[: len(own)] == own for own in repeats)]
    scan.notes.append(f"Ignored {len(images) - len(kept):,} images in `{ALL_SPLITS}` folders beside the split folders.")
    return kept


def _split_folders(parent: Parts, children: dict[Parts, set[str]]) -> set[str]:
    """Only folders of folders count here: a class may well be called train."""
    return {name for name in children[parent] if normalize_name(name) in SPLIT_NAMES and (*parent, name) in children}


def _children(folders: Iterable[Parts]) -> dict[Parts, set[str]]:
    children = defaultdict(set)
    for parts in folders:
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    return children


def _interpret(root: Path, folders: set[Parts]) -> dict[Parts, tuple[str, Parts]]:
    """For each folder with images: its split, if any, and the names in its path that are domains or classes."""
    children, meaning = _children(folders), {}
    for parent_parts, below in children.items():
        splits = _split_folders(parent_parts, children)
        if len(splits) > 1 and (others := sorted(below - splits)):
            place = root.joinpath(*parent_parts)
            raise DataError(
                f"{place} has split folders, and beside them {truncated_list(others)}. Move those elsewhere."
            )
    for parts in folders:
        split, names = "", []
        for depth, name in enumerate(parts):
            siblings, parent = children[parts[:depth]], parts[depth - 1] if depth else ""
            if all(normalize_name(sibling) in SPLIT_NAMES for sibling in siblings):
                split = SPLIT_NAMES[normalize_name(name)]
            elif len(siblings) > 1 or not (
                normalize_name(name) in WRAPPERS or normalize_name(name) == normalize_name(parent)
            ):
                names.append(name)
        meaning[parts] = (split, tuple(names))

    # A level where all images share one folder name is a wrapper, whatever the name.
    levels = zip(*(names for _, names in meaning.values()), strict=False)
    wrapper_levels = {depth for depth, level in enumerate(levels) if len(set(level)) == 1}
    return {
        parts: (split, tuple(name for depth, name in enumerate(names) if depth not in wrapper_levels))
        for parts, (split, names) in meaning.items()
    }
