"""Works out which of a user's folders are splits, domains and classes, and which only wrap the others."""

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
    "test": "test",
    "testing": "test",
}
Parts = tuple[str, ...]


def scan_tree(root: Path, scan: FolderScan, domain: str | None = None) -> None:
    """Adds the `<class>/<image>` or `<domain>/<class>/<image>` under `root`. With `domain`, `root` is that domain.

    Split folders and wrapper folders may be at any level.
    """
    images = list(scan.walk(root))
    if not images:
        raise DataNotFound(f"There are no images in {root}. Set --data.root to the folder above the class folders.")
    meaning = _interpret(root, {parts for parts, _ in images})
    depths = Counter(len(meaning[parts][1]) for parts, _ in images)
    allowed = (1,) if domain else (1, 2)
    depth = max(allowed, key=depths.__getitem__)
    if odd := ["/".join((*parts, entry.name)) for parts, entry in images if len(meaning[parts][1]) != depth]:
        expected = "<class>/<image>" if domain else "<class>/<image>, or all as <domain>/<class>/<image>"
        raise DataError(
            f"In {root} these images do not fit the layout: {truncated_list(odd, 4)}. All images must be arranged as "
            f"{expected}, with two classes or more. Move them, or set --data.root to the folder above the classes "
            "or domains."
        )
    for parts, entry in images:
        split, names = meaning[parts]
        image_domain = domain or (names[0] if depth == 2 else "")
        name = "/".join(filter(None, (image_domain, names[-1], split, entry.name)))
        scan.files.append(ImageFile.at(entry, image_domain, names[-1], name, split))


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
        # Only folders of folders count here: a class may well be called train.
        splits = {name for name in below if normalize_name(name) in SPLIT_NAMES and (*parent_parts, name) in children}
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
